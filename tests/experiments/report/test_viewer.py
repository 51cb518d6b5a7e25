import json
from collections import Counter
from statistics import fmean

import pytest

from ctwm_gym.experiments.report import viewer
from ctwm_gym.memory import parse
from tests.envs.alfworld.games import tiny_games  # noqa: F401
from tests.experiments.custom_components import LatestMemory
from tests.experiments.report.helpers import (
    FreeTextMemory,
    get_steps,
    read_cases,
    render_report,
    run_quiz,
    run_spec,
    serialize_cases,
)


@pytest.mark.parametrize("encoding", ["compact", "plain", "verbose"])
def test_pinned_core_and_tail_concatenate_to_the_memory_text(tmp_path, encoding):
    run = run_spec(tmp_path, memories=f"ctwm,encoding={encoding}", seeds=1, steps=200)
    recorded = list(run.steps(run.episodes[0]))
    steps = get_steps(serialize_cases(run)[0])
    assert list(steps) == list(range(201))
    assert any(step["tail"] for step in steps.values())
    for step, recorded_step in zip(steps.values(), recorded, strict=True):
        assert step["pinned"] + step["core"] + step["tail"] == recorded_step.memory
        assert (parse(step["core"]).transitions, parse(step["core"]).groups) == (recorded_step.shown, ())


def test_hint_badges_agree_with_overall_error(tmp_path):
    run = run_spec(tmp_path, envs="graph-world,n_states=10", memories="ctwm", seeds=1, steps=55)
    fields = [step["fields"] for step in get_steps(serialize_cases(run)[0]).values()]
    is_correct = [step["First hint"][1] == ["right", True] for step in fields if "First hint" in step]
    assert len(is_correct) == 55
    assert 1 - fmean(is_correct) == pytest.approx(run.episodes[0].metrics["overall_error"])


def test_free_text_memory_is_all_core(tmp_path):
    step = get_steps(serialize_cases(run_spec(tmp_path, memories=FreeTextMemory, seeds=1, steps=2))[0])[1]
    assert (step["pinned"], step["core"], step["tail"]) == ("", "\nI recall 1 + 1.", "")


def test_size_limits_keep_the_same_steps_for_all_memories(tmp_path, monkeypatch):
    monkeypatch.setattr(viewer, "MAX_EPISODE_STEPS", 700)
    run = run_spec(tmp_path, memories="full-history,ctwm", seeds=1, steps=1000)
    for max_bytes in (200_000, 20_000):
        monkeypatch.setattr(viewer, "MAX_CASE_BYTES", max_bytes)
        monkeypatch.setattr(viewer, "MAX_TOTAL_BYTES", max_bytes)
        (case,) = serialize_cases(run)
        steps = get_steps(case)
        assert len(json.dumps(case)) < max_bytes + 100
        assert steps.keys() == get_steps(case, 1).keys() >= {0, 699}
        assert "characters left out" in steps[699]["core"]
        assert case["episodes"][0]["warning"] == "Only the first 700 steps of this episode were read."


def test_disagreements_and_failures_rank_first(tmp_path, monkeypatch):
    monkeypatch.setattr(viewer, "MAX_CASES", 3)
    lists = ["+ant"] * 20 + ["unsaid", "+ant +bee +cow"]
    cases = serialize_cases(run_quiz(tmp_path, lists, memories=["full-history", "ctwm", LatestMemory]))
    assert [case["category"] for case in cases] == ["memories disagree", "no memory succeeded", ""]
    assert [case["name"] for case in cases[:2]] == ["21", "20"]
    assert cases[0]["pair"][0] == "LatestMemory"
    assert all(len(case["episodes"]) == 3 for case in cases)


def test_case_limit_keeps_each_category_and_counts_omitted_cases(tmp_path, monkeypatch):
    monkeypatch.setattr(viewer, "MAX_CASES", 2)
    page = render_report(run_quiz(tmp_path, ["+ant"] * 4 + ["unsaid"], memories="ctwm,none").path)
    assert [case["category"] for case in read_cases(page)] == ["memories disagree", "no memory succeeded"]
    assert 'It leaves out 3 more of the kind "memories disagree"' in page


def test_rarest_disagreement_ranks_first(tmp_path, monkeypatch):
    monkeypatch.setattr(viewer, "MAX_CASES", 1)
    lists = ["+ant"] * 5 + ["+ant +bee +cow"]
    assert serialize_cases(run_quiz(tmp_path, lists, memories=["full-history", LatestMemory, "none"]))[0]["name"] == "5"


def test_single_differing_step_is_included(tmp_path):
    tokens = ["+ant", "+bee", "+cow", *["cow"] * 900]
    tokens[613] = "ant"
    (case,) = serialize_cases(run_quiz(tmp_path, [" ".join(tokens)], memories=["full-history", LatestMemory]))
    assert len(case["keys"]) < case["stepCount"]
    assert [get_steps(case, memory)[614]["verdict"][1] for memory in (0, 1)] == [True, False]


def test_chores_are_aligned_and_included_whole(tmp_path, tiny_games):  # noqa: F811
    run = run_spec(tmp_path, envs="alfworld-chores,chores=80", data=tiny_games, memories="ctwm,none", episodes=1)
    (case,) = serialize_cases(run)
    assert len(case["keys"]) < case["stepCount"]
    lengths = []
    for episode in case["episodes"]:
        steps = [(key, step) for key, step in zip(case["keys"], episode["steps"], strict=True) if step]
        for (_, task, index), step in steps:
            assert index or f"Chore {task + 1} of 80" in case["strings"][step["observation"]]
        lengths.append(Counter(task for (_, task, _), _ in steps))
        # Each included chore has every step up to its verdict.
        ends = {task: index + 1 for (_, task, index), step in steps if step["verdict"]}
        assert all(ends[task] == length for task, length in lengths[-1].items() if task < 79)
        assert any(step["verdict"] == ["lost", False] for _, step in steps)
    assert lengths[0] != lengths[1]
