"""Files of formats 1 and 2, as their releases wrote them. A change that cannot read them needs a new version."""

import json
import shutil
from pathlib import Path
from statistics import fmean

import pytest

from ctwm_gym.errors import InputError
from ctwm_gym.experiments import Spec, compare, load_run, tables
from ctwm_gym.experiments.report import write_report
from ctwm_gym.experiments.studies import load_findings
from ctwm_gym.memory import parse
from tests.experiments.helpers import run_grid

FIXTURE_DIRECTORY = Path(__file__).parent


def test_format_1_run_loads_completely():
    run = load_run(FIXTURE_DIRECTORY / "run_v1")
    assert (run.pending, run.spent.calls) == (0, 24)
    assert [row.memory for row in compare(run).blocks[0].rows] == ["ctwm", "full-history"]
    assert run.to_pandas("calls").prompt_tokens.sum() == run.spent.prompt_tokens
    for episode in run.episodes:
        *steps, last = run.steps(episode)
        assert (len(steps), last.decision) == (12, None)
        assert sum(step.reward for step in steps) == episode.metrics["reward"] > 1
        assert fmean(step.memory_tokens for step in steps) == episode.metrics["memory_tokens"]
        for step in steps:
            assert step.observation.startswith(f"State: {step.percept.state}\n")
            assert step.observation + step.memory in step.decision.calls[0].messages[-1]["content"]
            assert parse(step.memory).transitions == tuple(each for each in step.shown if not each.fact)
            assert all(each.fact.text in step.memory for each in step.shown if each.fact)
        for unit, counts in episode.counts.items():
            ids = run.trace(episode, unit)
            assert sorted(map(ids.count, set(ids)), reverse=True) == counts
    assert any(record.fact for record in last.shown)


@pytest.fixture
def format_1(tmp_path):
    """A copy of the run directories, whose run.json point to the copy's data."""
    directory = shutil.copytree(FIXTURE_DIRECTORY / "format_1", tmp_path / "copy")
    manifest = directory / "questions" / "run.json"
    manifest.write_text(manifest.read_text().replace("/data/", f"{directory.as_posix()}/"))
    return directory


@pytest.mark.parametrize(
    ("name", "unit", "headers"),
    [("games", "game", ["success", "steps"]), ("questions", "question", ["evidence recall", "normalised match"])],
)
def test_games_and_questions_keep_their_means_and_columns(format_1, name, unit, headers):
    run = load_run(format_1 / name)
    (block,) = compare(run).blocks
    assert (block.unit, [metric.header for metric in block.scores]) == (unit, headers)
    means = json.loads((format_1 / "means.json").read_text())[name]
    assert {row.memory: {each: row.metrics[each].mean for each in means[row.memory]} for row in block.rows} == means
    assert any(table.header[0].endswith("by type") for table in tables.build_block_tables(block))
    for episode in run.episodes:
        steps = list(run.steps(episode))
        assert len(steps) == episode.metrics["steps"] + 1
        assert all(step.observation for step in steps)
    assert headers[0] in write_report(run.path).read_text()


def test_an_old_overflow_counts_as_a_wrong_answer(format_1):
    full = compare(load_run(format_1 / "questions")).blocks[0].rows[1]
    assert (full.failed, full.metrics["reward"].n) == ({"context overflow": 1}, 2)


def test_format_1_findings_load_completely(format_1):
    findings = load_findings(format_1 / "study")
    expected = json.loads((format_1 / "study" / "findings.json").read_text())
    assert [(each.claim, each.ours, each.verdict) for each in findings.claims] == [
        (each["claim"], each["ours"], each["verdict"]) for each in expected["claims"]
    ]
    assert [len(table.rows) for table in findings.tables] == [len(table["rows"]) for table in expected["tables"]]
    assert findings.claims[0].claim in write_report(format_1 / "study").read_text().replace("&#39;", "'")


def test_old_directory_rejects_episodes_of_newer_code(format_1):
    before = (format_1 / "games" / "run.json").read_bytes()
    with pytest.raises(InputError, match="version of the software"):
        run_grid(Spec(memories="ctwm", seeds=1, steps=1), format_1 / "games")
    assert (format_1 / "games" / "run.json").read_bytes() == before


@pytest.fixture
def format_2(tmp_path):
    """A copy of the run directories of release 0.2.0, whose run.json point to the copy's data."""
    directory = shutil.copytree(FIXTURE_DIRECTORY / "format_2", tmp_path / "copy")
    shutil.copy(FIXTURE_DIRECTORY / "format_2_sample.jsonl", directory / "sample.jsonl")
    for manifest in directory.glob("*/run.json"):
        manifest.write_text(manifest.read_text().replace('"/data/', f'"{directory.as_posix()}/'))
    return directory


@pytest.mark.parametrize("name", ["sweep", "logs", "questions", "model"])
def test_format_2_keeps_its_means_steps_and_report(format_2, name):
    run = load_run(format_2 / name)
    expected = json.loads((format_2 / "means.json").read_text())[name]
    rows = [row for block in compare(run).blocks for row in block.rows]
    assert {row.memory: {key: row.metrics[key].mean for key in expected[row.memory]} for row in rows} == expected
    assert run.pending == 0
    for episode in run.episodes:
        steps = list(run.steps(episode))
        decided = [step for step in steps if step.decision]
        assert len(decided) == episode.metrics["steps"] * run.plan.trials
        assert sum(step.reward for step in steps) == pytest.approx(episode.metrics["reward"] * run.plan.trials)
        assert max(step.memory_tokens for step in decided) == episode.metrics["memory_tokens_max"]
        assert all(step.observation for step in decided)
    report = write_report(run.path).read_text()
    assert all(memory.partition("@")[0] in report for memory in expected)


def test_format_2_keeps_its_spending_and_calls(format_2):
    run = load_run(format_2 / "model")
    entries = [json.loads(line) for line in (run.path / "spending.jsonl").read_text().splitlines()]
    for field in ("calls", "prompt_tokens", "completion_tokens"):
        assert getattr(run.spent, field) == sum(entry.get(field, 0) for entry in entries) > 0
    logged_count = len((run.path / "calls" / "000001.jsonl").read_text().splitlines())
    assert len(run.other_calls(run.episodes[1])) == logged_count > 0
    for step in run.steps(run.episodes[0]):
        if step.decision:
            assert step.observation + step.memory in step.decision.calls[0].messages[-1]["content"]
