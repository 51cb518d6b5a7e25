import json
import shutil
import zlib
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from typer.testing import CliRunner

from ctwm_gym.agents import SpendingCapError
from ctwm_gym.cli import app
from ctwm_gym.errors import InputError
from ctwm_gym.experiments import Cap, Episode, Execution, RunStoppedError, load_run, run_experiment
from ctwm_gym.experiments.planner import make_plan
from ctwm_gym.experiments.studies import (
    STUDIES,
    Ruling,
    Settings,
    accesses,
    forecast_study,
    is_study_folder,
    load_findings,
    run_study,
)
from ctwm_gym.experiments.studies._study import make_world_spec
from ctwm_gym.experiments.studies.rules import PairedMetric
from ctwm_gym.llm.spending import UsageTracker
from tests.envs.alfworld.games import tiny_games  # noqa: F401
from tests.envs.longmemeval.sample import write_questions
from tests.model_server import OVERFLOW, ModelServer, get_prompt, reply_with_first_action

IN_PROCESS = Execution(workers=1)


def get_verdict(findings, substring):
    (claim,) = [each for each in findings.claims if substring in each.claim]
    return claim.verdict


def choose_action_by_hash(request):
    """A model whose action depends on its whole prompt."""
    listed = next(line for line in request["messages"][-1]["content"].splitlines() if line.startswith("Actions: "))
    return f"Action: a{zlib.crc32(get_prompt(request).encode()) % listed.count('toward')}\nPrediction: s0"


def make_model_settings(server, **settings):
    return Settings(**{"quick": True, "model": "m", "base_url": server.base_url, "seeds": 2} | settings)


def test_scripted_comparison_decides_error_claims_but_not_token_claims(tmp_path):
    findings = run_study("memory-comparison", Settings(steps=600, seeds=3), tmp_path, IN_PROCESS)
    assert get_verdict(findings, "ctwm has a lower tail error") == Ruling.HELD
    assert get_verdict(findings, "ctwm-published has a lower tail error") == Ruling.DID_NOT_HOLD
    assert get_verdict(findings, "ctwm keeps full coverage") == Ruling.HELD
    assert get_verdict(findings, "ctwm-published keeps full coverage") == Ruling.DID_NOT_HOLD
    tokens = [claim for claim in findings.claims if "prompt" in claim.claim]
    assert {(claim.verdict, claim.ours.split(":")[0]) for claim in tokens} == {(Ruling.NEEDS_A_MODEL, "estimated")}
    assert all("[" in each.paper for each in findings.claims if each.paper != "-")
    assert any("[2] is from" in note for note in findings.notes)
    assert get_verdict(findings, "ctmc keeps full coverage") == Ruling.HELD
    assert findings.model is None and not findings.paper_size and "scripted, no model" in findings.setup[0]
    steps = {name: load_run(tmp_path / name).episodes[0].metrics["steps"] for name in findings.runs}
    assert steps == {"main": 600, "full-history": 500}
    assert is_study_folder(tmp_path) and load_findings(tmp_path) == findings


def test_one_seed_gives_no_interval_and_so_no_verdict():
    findings = run_study("memory-comparison", Settings(steps=50, seeds=1), None, IN_PROCESS)
    assert get_verdict(findings, "ctwm has a lower tail error") == Ruling.TOO_LITTLE_DATA


def test_one_cap_covers_every_run_and_a_resume_equals_an_uninterrupted_study(tmp_path):
    uncached = replace(IN_PROCESS, cache=False)
    with ModelServer(choose_action_by_hash) as server:
        settings = make_model_settings(server, steps=6)
        assert sum(each.calls for each in forecast_study("memory-comparison", settings)) == 6 * 2 * 6
        assert not server.requests
        uninterrupted = run_study("memory-comparison", settings, tmp_path / "whole", uncached)
        cap = sum(uninterrupted.spent.charged) - 500
        assert sum(load_run(tmp_path / "whole" / "main").spent.charged) < cap
        with pytest.raises(RunStoppedError, match="cap"):
            run_study("memory-comparison", settings, tmp_path / "cut", replace(uncached, cap=Cap(cap)))
        assert sum(sum(load_run(tmp_path / "cut" / name).spent.charged) for name in uninterrupted.runs) <= cap
        with pytest.raises(InputError, match="to completion"):
            load_findings(tmp_path / "cut")
        assert run_study("memory-comparison", settings, tmp_path / "cut", uncached) == uninterrupted
        assert len(server.requests) == 2 * uninterrupted.spent.calls == 2 * 72
    assert Ruling.NEEDS_A_MODEL not in {claim.verdict for claim in uninterrupted.claims}
    assert "prompt tokens (API)" in uninterrupted.tables[0].header


def test_stop_without_output_directory_does_not_suggest_resume():
    with ModelServer(choose_action_by_hash) as server, pytest.raises(RunStoppedError) as stop:
        run_study("ablation", make_model_settings(server), None, replace(IN_PROCESS, cap=Cap(2000)))
    assert stop.value.run.path is None and "resume" not in str(stop.value)


@pytest.mark.parametrize("name", ["memory-comparison", "ablation", "topology", "tau-sweep", "retriever-ladder"])
def test_failed_episodes_are_named_and_decide_no_claim(name):
    with ModelServer(OVERFLOW) as server:
        findings = run_study(name, make_model_settings(server, steps=5, seeds=1), None, IN_PROCESS)
    assert {claim.verdict for claim in findings.claims} == {Ruling.TOO_LITTLE_DATA}
    assert any("1 of 1 episodes failed" in note and "context overflow" in note for note in findings.notes)


def test_model_and_control_share_worlds_and_memory(tmp_path):
    with ModelServer(choose_action_by_hash) as server:
        findings = run_study("topology", make_model_settings(server, steps=5, seeds=1), tmp_path, IN_PROCESS)
    run = load_run(tmp_path / "main")
    assert {cell.memory.name for cell in run.plan.cells} == {"reservoir"}
    for env in run.plan.cases:
        control, model = (next(run.steps(run.select(env, agent=agent)[0])) for agent in ("random", "react"))
        assert control.percept == model.percept
    assert {claim.verdict for claim in findings.claims} == {Ruling.TOO_LITTLE_DATA}


def test_scripted_agent_never_decides_the_topology_study():
    findings = run_study("topology", Settings(steps=30, seeds=1), None, IN_PROCESS)
    assert {claim.verdict for claim in findings.claims} == {Ruling.NEEDS_A_MODEL}
    assert all(claim.ours.startswith("the scripted") for claim in findings.claims)


def test_trace_walk_equals_runner_accesses(tmp_path):
    spec = STUDIES["retriever-ladder"].sweep(Settings(steps=500, seeds=[4]))["main"]
    spec = replace(spec, envs=make_world_spec())
    run = run_experiment(replace(spec, journal=True, budget=accesses.NONBINDING_BUDGET), tmp_path, IN_PROCESS)
    assert len(run.episodes) == 4
    for job, episode in zip(make_plan(spec).jobs(), run.episodes, strict=True):
        walk_counts = Counter(record.key for record in accesses.trace_walk(job))
        assert walk_counts == Counter(run.trace(episode, "writes") + run.trace(episode, "reads"))


def test_retriever_study_resumes_and_no_retrieval_only_writes(tmp_path, monkeypatch):
    settings = Settings(quick=True, steps=400)
    findings = run_study("retriever-ladder", settings, tmp_path, IN_PROCESS)
    assert get_verdict(findings, "Retrieval adds") == Ruling.HELD
    assert {sum(each.counts["accesses"]) for each in load_run(tmp_path / "main").select(memory="no retrieval")} == {400}
    monkeypatch.setattr(accesses, "trace_walk", None)
    assert run_study("retriever-ladder", settings, tmp_path, IN_PROCESS) == findings
    with pytest.raises(InputError, match="a different experiment"):
        run_study("random-walk", settings, tmp_path, IN_PROCESS)


def test_random_walk_defaults_to_paper_size():
    spec = STUDIES["random-walk"].sweep(Settings())["main"]
    assert (len(spec.envs) * spec.seeds, spec.steps) == (54, 100_000)


def test_random_walks_rules_can_fail(monkeypatch):
    def make_zipf_trace(job):
        counts = np.minimum(np.random.default_rng(1).zipf(2.2, 400), 10_000)
        return np.repeat(np.arange(400), counts).tolist()

    settings = Settings(quick=True, steps=20)
    assert get_verdict(run_study("random-walk", settings, None, IN_PROCESS), "pure power law") == Ruling.TOO_LITTLE_DATA
    monkeypatch.setattr(accesses, "trace_walk", make_zipf_trace)
    findings = run_study("random-walk", settings, None, IN_PROCESS)
    assert {claim.verdict for claim in findings.claims} == {Ruling.DID_NOT_HOLD}


def test_sigma_is_the_spread_of_the_top_tenths_log_counts(monkeypatch):
    monkeypatch.setattr(accesses, "trace_walk", lambda job: [0] * 32 + [1] * 2 + list(range(2, 20)))
    (table,) = run_study("random-walk", Settings(quick=True), None, IN_PROCESS).tables
    assert table.rows[0][table.header.index("sigma")] == pytest.approx(np.log(4))


def test_growth_with_size_is_judged_end_to_end(monkeypatch):
    def make_nonmonotonic_trace(job):
        return [0] * {100: 4, 500: 64, 1000: 16}[job.cell.env.options["n_states"]] + list(range(1, 20))

    monkeypatch.setattr(accesses, "trace_walk", make_nonmonotonic_trace)
    findings = run_study("random-walk", Settings(seeds=1), None, IN_PROCESS)
    assert get_verdict(findings, "grows with size") == Ruling.HELD
    assert findings.claims[-1].ours == "in 6 of 6 families; from each size to the next in 0"


def test_tau_sweep_has_all_three_mechanisms():
    findings = run_study("tau-sweep", Settings(quick=True), None, IN_PROCESS)
    assert get_verdict(findings, "draw (92f7541), the Gini") == Ruling.HELD
    authors, later, ours = findings.tables
    assert authors.curve and [row[0] for row in authors.rows] == [0.25, 1.0, 2.0]
    tokens = [row[ours.header.index("memory tokens")] for row in ours.rows]
    assert tokens[0] > tokens[-1]
    errors = [row[later.header.index("tail error")] for row in later.rows]
    assert errors[0] > errors[-1]


def test_scripted_ablation_decides_replay_claims_but_not_encoding_claims():
    findings = run_study("ablation", Settings(steps=60, seeds=2), None, IN_PROCESS)
    assert get_verdict(findings, "compact ctwm's recorded paths") == Ruling.HELD
    assert get_verdict(findings, "The encoding does not change") == Ruling.NEEDS_A_MODEL
    assert get_verdict(findings, "Compact ctwm has a lower") == Ruling.NEEDS_A_MODEL


def test_alfworld_runs_each_number_of_shots_and_zero_wins_decide_no_claim(tiny_games):  # noqa: F811
    scripted = run_study("alfworld", Settings(quick=True, data=tiny_games), None, IN_PROCESS)
    assert {claim.verdict for claim in scripted.claims} == {Ruling.NEEDS_A_MODEL}
    with ModelServer() as server:
        settings = make_model_settings(server, quick=False, data=tiny_games, episodes=1, steps=2, seeds=1)
        findings = run_study("alfworld", settings, None, IN_PROCESS)
    assert {len(request["messages"]) for request in server.requests} == {2, 4, 6, 8}
    assert get_verdict(findings, "as with graph (3-shot)") == Ruling.TOO_LITTLE_DATA


@pytest.mark.parametrize("word", ["yes", "no"])
def test_longmemeval_is_judged_once(tmp_path, word):
    with ModelServer(lambda request: word if request["model"] == "j" else reply_with_first_action(request)) as server:
        settings = make_model_settings(server, data=write_questions(tmp_path), judge="j", seeds=1)
        findings = run_study("longmemeval", settings, tmp_path / "study", replace(IN_PROCESS, concurrency=1))
        assert findings.spent.calls == len(server.requests)
        assert run_study("longmemeval", settings, tmp_path / "study", IN_PROCESS) == findings
        assert findings.spent.calls == len(server.requests)
    assert get_verdict(findings, "as accurate") == Ruling.TOO_LITTLE_DATA  # Six ties prove nothing.
    assert findings.tables[0].rows[0][-1].mean == (word == "yes")
    assert any("model-labelled, by j" in note for note in findings.notes)


def test_cap_also_stops_the_judge(tmp_path):
    with ModelServer(lambda request: "yes" if request["model"] == "j" else reply_with_first_action(request)) as server:
        settings = make_model_settings(server, data=write_questions(tmp_path), judge="j", seeds=1, episodes=1)
        run_experiment(STUDIES["longmemeval"].sweep(settings)["main"], tmp_path / "study" / "main", IN_PROCESS)
        cap = Cap(sum(load_run(tmp_path / "study" / "main").spent.charged) + 100)
        with pytest.raises(SpendingCapError):
            run_study("longmemeval", settings, tmp_path / "study", replace(IN_PROCESS, cap=cap))
    assert {request["model"] for request in server.requests} == {"m"}


def test_scripted_longmemeval_reports_recall_and_no_accuracy(tmp_path):
    findings = run_study("longmemeval", Settings(data=write_questions(tmp_path)), None, IN_PROCESS)
    assert get_verdict(findings, "as accurate") == Ruling.NEEDS_A_MODEL
    assert findings.tables[0].header[-2:] == ["evidence recall", "multi-session recall"]


def make_pair(treatment, baseline, get_cluster=lambda unit: None):
    treatment, baseline = (
        [
            Episode(
                0,
                "env",
                "memory",
                "agent",
                unit,
                0,
                None,
                "terminated",
                metrics={"success": value},
                cluster=get_cluster(unit),
            )
            for unit, value in values.items()
        ]
        for values in (treatment, baseline)
    )
    return PairedMetric(treatment, baseline, "success")


def test_pair_uses_only_shared_units():
    pair = make_pair({"a": 3, "b": 6, "c": 0}, {"a": 4, "b": 8, "d": 100})
    assert (pair.reduction, pair.has_reduction(0.25), pair.has_reduction(0.26)) == (0.25, True, False)
    all_correct = dict.fromkeys(map(str, range(100)), 1.0)
    assert make_pair(all_correct, all_correct).is_non_inferior(0.05) is True
    assert make_pair(dict.fromkeys(all_correct, 0.0), all_correct).is_non_inferior(0.05) is False
    assert make_pair(all_correct | dict.fromkeys("012", 0.0), all_correct).is_non_inferior(0.05) is None


def test_pair_interval_counts_clusters():
    baseline = {f"{cluster}{index}": 1.0 for cluster in "abc" for index in range(20)}
    treatment = {unit: float(unit[0] != "a") for unit in baseline}
    assert make_pair(treatment, baseline).difference.high < 0
    assert make_pair(treatment, baseline, lambda unit: unit[0]).difference.high > 0
    assert make_pair(treatment, baseline, lambda unit: "one").format_with_interval() == "0.667 against 1.000"


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("walk", Settings(), "Choose from random-walk"),
        ("longmemeval", Settings(steps=5), "does not accept steps"),
        ("topology", Settings(data="edges.txt"), "does not accept data"),
        ("longmemeval", Settings(judge="j"), "--model"),
        ("ablation", Settings(steps=0), "steps must be"),
        ("memory-comparison", Settings(steps="many"), "steps must be"),
    ],
)
def test_bad_settings_are_rejected(name, settings, message):
    with pytest.raises(InputError, match=message):
        run_study(name, settings, None, IN_PROCESS)


def test_other_files_and_newer_findings_are_rejected(tmp_path):
    (tmp_path / "findings.json").write_text('{"format": 2}')
    with pytest.raises(InputError, match="Upgrade"):
        load_findings(tmp_path)
    with pytest.raises(InputError, match="is not empty"):
        run_study("ablation", Settings(quick=True), tmp_path, IN_PROCESS)


def test_command_prints_paper_and_measured_values():
    def run(*arguments):
        result = CliRunner().invoke(app, ["study", *arguments], catch_exceptions=False)
        assert result.exit_code == 0
        return result.stdout

    small = ["memory-comparison", "--steps", "40", "--seeds", "2", "--workers", "1"]
    assert "NEEDS A MODEL: ctwm needs fewer prompt tokens than graph\n  paper: 160.7 against 170.7" in run(*small)
    assert json.loads(run(*small, "--json"))["study"] == "memory-comparison"
    assert "Nothing here calls a model" in run("random-walk", "--dry-run", "--quick")
    assert all(name in "".join(run("--help").split()) for name in STUDIES)


def test_cap_counts_an_unfinished_request_of_any_run(tmp_path):
    with ModelServer(choose_action_by_hash) as server:
        settings = make_model_settings(server, steps=2, seeds=1)
        run_study("memory-comparison", settings, tmp_path, IN_PROCESS)
        server.requests.clear()
        next((tmp_path / "main" / "episodes").iterdir()).unlink()
        for name in ("steps", "replies"):
            shutil.rmtree(tmp_path / "main" / name)
        # A killed process leaves the reservation of its request in the usage log.
        tracker = UsageTracker(Cap(), tmp_path / "full-history" / "spending.jsonl")
        tracker.before_call(({"role": "user", "content": "x"},), 100_000)
        with pytest.raises(RunStoppedError, match="cap"):
            run_study("memory-comparison", settings, tmp_path, replace(IN_PROCESS, cap=Cap(100_000)))
        assert not server.requests
