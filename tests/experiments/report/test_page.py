import csv
import html
import io
import json
import re
from statistics import fmean

import pytest

from ctwm_gym.errors import InputError
from ctwm_gym.experiments import Execution, Spec, compare, load_run, run_experiment, tables
from ctwm_gym.experiments.report import audits, plot_error_against_tokens, viewer, write_report
from ctwm_gym.experiments.run_audit import audit_run
from ctwm_gym.experiments.studies import Settings, run_study
from tests.envs.alfworld.games import tiny_games  # noqa: F401
from tests.envs.longmemeval.sample import write_questions
from tests.experiments.helpers import invoke_cli
from tests.experiments.report.helpers import (
    SERIAL,
    FreeTextMemory,
    RaisingMemory,
    get_curves,
    get_steps,
    read_cases,
    read_chart_texts,
    read_downloads,
    read_section_ids,
    read_table_rows,
    render_report,
    run_spec,
)
from tests.model_server import ModelServer


def test_command_writes_comparison_tables_and_charts(run, tmp_path):
    out = tmp_path / "new" / "page.html"
    assert invoke_cli("report", run.path, "--out", out, "--baseline", "ctwm") is None
    page = out.read_text(encoding="utf-8")
    expected = tables.build_block_tables(compare(run, "ctwm").blocks[0])
    assert read_table_rows(page) == [row for table in expected for row in (table.header, *table.rows)]
    assert read_section_ids(page) == ["results", "memories", "scores", "ranks", "tau", "steps", "audit", "setup"]
    svg_texts = read_chart_texts(page)
    assert {"ctwm", "graph", "true dynamics", "tail error (lower is better)"} <= svg_texts["tail error against tokens"]
    assert {"head", "tail", "full-history"} <= svg_texts["error of the first hint by visit rank"]
    assert {"tau", "Gini of reads", "ctwm"} <= svg_texts["Gini of reads against tau"]
    assert sum(name.startswith("Lorenz curve") for name in svg_texts) == 4
    assert all(len(texts) > 3 for texts in svg_texts.values())


def test_invalid_arguments_raise_and_write_nothing(run, tmp_path):
    before = (run.path / "run.json").read_bytes()
    with pytest.raises(InputError, match=r"ends in \.html"):
        write_report(run.path, run.path / "run.json")
    with pytest.raises(InputError, match=re.escape(str(tmp_path))):
        write_report(tmp_path)
    with pytest.raises(InputError, match="Unknown baseline 'nope'"):
        write_report(run.path, baseline="nope")
    assert (run.path / "run.json").read_bytes() == before
    assert not list(tmp_path.iterdir())


def test_audit_equals_audit_run(run):
    actual = audits.audit_cell(run, run.plan.cells[0]).result
    expected = audit_run(run.path, "reads", "ctwm")["ctwm"]
    assert (actual.verdict, actual.histogram, actual.reasons) == (
        expected.verdict,
        expected.histogram,
        expected.reasons,
    )


def test_audit_limits_are_reported(run, tmp_path, monkeypatch):
    monkeypatch.setattr(audits, "MAX_BOOTSTRAP_COST", 1)
    monkeypatch.setattr(audits, "MAX_COUNTS", 1)
    page = render_report(run.path, max_audits=1, out=tmp_path / "page.html")
    assert "The counts of 1 of 3 episodes, with 200 resamples" in page


def test_memory_descriptions_do_not_require_stored_notes(tmp_path):
    directory = run_spec(tmp_path, memories=["none", FreeTextMemory], seeds=1, steps=2).path
    pattern = r"</div></dt><dd>(.*?)</dd>"
    assert re.findall(pattern, render_report(directory)) == ["Remembers nothing.", "Writes a sentence."]
    manifest = json.loads((directory / "run.json").read_text())
    del manifest["plan"]["memory_notes"]
    (directory / "run.json").write_text(json.dumps(manifest))
    built_in, user_defined = re.findall(pattern, render_report(directory))
    assert built_in == "Remembers nothing."
    assert user_defined.endswith("FreeTextMemory has no description.")


def test_omitted_charts_audits_and_cases_are_counted(tmp_path, monkeypatch):
    monkeypatch.setattr("ctwm_gym.experiments.report.page.MAX_CHARTED_BLOCKS", 2)
    monkeypatch.setattr(viewer, "MAX_CASES", 2)
    envs = [f"graph-world,n_states={size}" for size in (10, 11, 12)]
    page = render_report(run_spec(tmp_path, envs=envs, memories="ctwm,graph", seeds=1, steps=20).path, max_audits=2)
    for expected in ("charts of 1 more pair", "audits of 4 more rows", "holds 2 of 3 seeds"):
        assert expected in page
    assert re.findall(r"<summary><b>(.*?)</b>", page) == [f"{envs[0]} / ctwm", f"{envs[0]} / graph"]
    assert sum(row[0] == "true dynamics" for row in read_table_rows(page)) == 3


def test_failed_pending_and_corrupt_episodes_are_shown(tmp_path):
    directory = run_spec(tmp_path, memories=["graph", RaisingMemory], seeds=2, steps=10).path
    (directory / "episodes" / "000002.json").unlink()
    (directory / "steps" / "000000.jsonl").write_text("{not json}\n")
    page = render_report(directory)
    assert "2 episodes failed" in page
    assert (
        "RaisingMemory: 2 of 2 episodes failed, and are in no mean or pair: ZeroDivisionError: &lt;b&gt;broken" in page
    )
    assert "1 of 4 episodes have no result yet" in page
    cases = sorted(read_cases(page), key=lambda case: case["name"])
    corrupt, failed, pending, _ = (episode for case in cases for episode in case["episodes"])
    assert [case["category"] for case in cases] == ["did not finish"] * 2
    assert "is corrupt" in corrupt["warning"]
    assert failed["result"][0].startswith("ZeroDivisionError")
    assert any(failed["steps"])
    assert (pending["result"][0], len(pending["actions"])) == ("not finished yet", 10)


def test_run_without_results_or_journal(tmp_path):
    directory = run_spec(tmp_path, memories="ctwm", seeds=1, steps=5, journal=False).path
    (directory / "episodes" / "000000.json").unlink()
    page = render_report(directory)
    assert "1 of 1 episode" in page
    assert "no steps to show" in page
    with pytest.raises(InputError, match="No finished episode"):
        plot_error_against_tokens(load_run(directory))


def test_alfworld_report(tmp_path, tiny_games):  # noqa: F811
    run = run_spec(tmp_path, envs="alfworld", data=tiny_games, memories="ctwm,none")
    page = render_report(run.path)
    lost = 1 - fmean(episode.metrics["reward"] for episode in run.select(memory="none"))
    assert get_curves(plot_error_against_tokens(run))["none"][0][1] == pytest.approx(lost)
    assert any(row[0] == "success by type" for row in read_table_rows(page))
    steps = [step for case in read_cases(page) for step in get_steps(case).values()]
    assert any(step["tail"] for step in steps)
    assert {name for step in steps for name in step["fields"]} == {"Action", "Reward"}
    assert "ranks" not in read_section_ids(page)
    assert str(tmp_path) not in page


def test_longmemeval_report_requires_no_data_file(tmp_path):
    data = write_questions(tmp_path)
    run = run_spec(tmp_path, envs="longmemeval", data=data, memories="ctwm,budget=20,ctwm,budget=200", episodes=2)
    data.unlink()
    page = render_report(run.path)
    (case,) = (case for case in read_cases(page) if "name of my ferret" in case["strings"][0])
    (step,) = get_steps(case, 1).values()
    assert list(step["fields"]) == ["Question", "Right answer"]
    assert "name of my ferret" in step["observation"]
    assert "Juniper" in step["core"]
    assert read_section_ids(page) == ["results", "memories", "scores", "steps", "setup"]
    missed = [1 - row.metrics["evidence_recall"].mean for row in compare(run).blocks[0].rows]
    assert [y for _, y in get_curves(plot_error_against_tokens(run))["ctwm"]] == missed


def test_finished_and_unfinished_study(tmp_path):
    findings = run_study("tau-sweep", Settings(quick=True, steps=20), tmp_path, SERIAL)
    page = render_report(tmp_path)
    assert read_section_ids(page)[0] == "claims"
    assert {"tau", "Gini"} <= read_chart_texts(page)["Gini against tau"]
    assert {"our ctwm", "the authors' draw (92f7541)"} <= read_chart_texts(page)["tail error against tau"]
    for claim in findings.claims:
        assert f"{claim.verdict}</span></div>\n<div><b>{claim.claim}" in html.unescape(page)
    (tmp_path / "findings.json").unlink()
    page = render_report(tmp_path)
    assert "This study has not ended" in page
    assert "claims" not in read_section_ids(page)


@pytest.mark.parametrize("separate_runs", [False, True])
def test_several_suites_share_one_table_and_one_figure(tmp_path, separate_runs):
    options = {"memories": "ctwm,sliding-window", "budget": "32,128", "seeds": 2, "steps": 20, "journal": False}
    if separate_runs:
        runs = [run_experiment(Spec(envs=env, **options), tmp_path / env, SERIAL) for env in ("graph-world", "logs")]
    else:
        runs = [run_experiment(Spec(envs=["graph-world", "logs"], **options), tmp_path, SERIAL)]
    page = render_report(tmp_path)
    assert read_section_ids(page)[:2] == ["overview", "results"]
    rows = list(csv.DictReader(io.StringIO(read_downloads(page)["0-scores-by-suite.csv"])))
    assert [row["memory"] for row in rows] == ["ctwm", "sliding-window"]
    means = {row.memory: row.metrics["needed_recall"].mean for row in compare(runs[-1]).blocks[-1].rows}
    assert float(rows[0]["logs: needed recall"]) == pytest.approx((means["ctwm@32"] + means["ctwm@128"]) / 2)
    assert "graph-world: tail error (lower is better)" in rows[0]
    assert {"graph-world", "logs", "ctwm", "sliding-window"} <= read_chart_texts(page)["score against tokens by suite"]


def test_model_run_reports_usage_calls_and_failed_decisions(tmp_path):
    with ModelServer("I will not name an action.") as server:
        spec = Spec(memories=["ctwm", RaisingMemory], seeds=1, steps=6, model="mock", base_url=server.base_url)
        run = run_experiment(spec, tmp_path, Execution(workers=1, cache=False))
    page = render_report(tmp_path)
    assert "(model mock)" in page
    assert "prompt (API)" in read_table_rows(page)[0]
    assert f"{run.spent.calls} requests, with {run.spent.prompt_tokens:,} prompt" in page
    assert "ctwm: 6 decisions had no action" in page
    (case,) = read_cases(page)
    step = get_steps(case)[0]
    assert "No action" in step["fields"]
    assert {case["strings"][call["reply"]] for call in step["calls"]} == {"I will not name an action."}
