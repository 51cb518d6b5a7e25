import json
import re

import gymnasium as gym
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ctwm_gym.agents import GoalSeeker, Housekeeper, run_episode
from ctwm_gym.memory import Driver, make_policy
from ctwm_gym.percept import Fact, Percept, measure_parts
from ctwm_gym.wrappers import MemoryWrapper, check_memory
from tests.envs.alfworld.games import make_chores, tiny_games  # noqa: F401
from tests.policy_helpers import make_percept

EXTRACTIVE_RIVALS = ("head-and-tail", "clear-tool-results", "key-value", "last-seen")


def get_context(name, steps, budget):
    """Return the memory's text after `steps`, each an action and a tool result, which follow a user's request."""
    driver, request = Driver(make_policy(name), budget=budget), "Please fix the build."
    recall = driver.start(Percept("0", request, raw=True, digest=True, parts=measure_parts([("user", None, request)])))
    for index, (action, result) in enumerate(steps, 1):
        parts = measure_parts([("tool", action, result)])
        recall = driver.step(action, Percept(str(index), result, raw=True, digest=True, parts=parts))
    return recall.text


def make_call(index):
    return f"read({json.dumps({'page': index})})"


def make_result(index, line_count):
    return "\n".join(f"  row {line} of page {index} has nothing" for line in range(line_count))


@pytest.mark.parametrize("name", EXTRACTIVE_RIVALS)
@settings(max_examples=25, derandomize=True, deadline=None)
@given(line_counts=st.lists(st.integers(1, 9), min_size=1, max_size=5), budget=st.integers(10, 300))
def test_text_is_verbatim_under_its_call_with_omissions_marked(name, line_counts, budget):
    results = [
        [f'    x["id_{page}{line}"] = -1003.25  # shared_name' for line in range(count)]
        for page, count in enumerate(line_counts)
    ]
    steps = [(make_call(page), "\n".join(lines)) for page, lines in enumerate(results)]
    _, *blocks = get_context(name, [*steps, ("wait()", "Find id_00 and shared_name.")], budget).split("\n> ")
    for call, _, shown in (block.partition("\n") for block in blocks if not block.startswith("wait()")):
        source = dict(steps)[call]
        runs = (re.escape(run.strip("\n")) for run in shown.split("…"))
        assert re.fullmatch(".+".join(runs), source, re.DOTALL)
        assert set(shown.split("\n")) <= {"…", *source.split("\n")}


@pytest.mark.parametrize("name", EXTRACTIVE_RIVALS)
def test_passes_check_memory_on_a_log(name):
    check_memory(name, lambda: gym.make("CTWM-Logs-v0"), steps=12)


def test_head_and_tail_keeps_the_request_and_both_ends_of_a_long_result():
    text = get_context("head-and-tail", [(make_call(0), make_result(0, 100)), ("wait()", "Done.")], 120)
    assert all(part in text for part in ("fix the build", "row 0 of", "\n…\n", "row 99 of"))
    assert "row 50 of" not in text


def test_clear_tool_results_keeps_every_call_and_the_latest_results():
    text = get_context("clear-tool-results", [(make_call(page), make_result(page, 3)) for page in range(9)], 200)
    assert all(make_call(page) in text for page in range(9))
    assert "fix the build" in text
    assert [page for page in range(9) if make_result(page, 3) in text][-3:] == [5, 6, 7]
    assert "of page 0" not in text


def test_key_value_keeps_the_latest_line_of_an_old_identifier():
    steps = [(make_call(page), make_result(page, 20)) for page in range(6)]
    steps[:2] = [("status()", "order_id: W1234 is pending"), ("poll()", "order_id: W1234 is shipped")]
    text = get_context("key-value", steps, 60)
    assert "> poll()\norder_id: W1234 is shipped" in text
    assert "pending" not in text


def test_last_seen_shows_the_latest_location_or_else_the_visited_ones():
    driver = Driver(make_policy("last-seen"), budget=32)
    listings = (Fact("", "shelf 1", "searched", "mug 1, pen 1"), Fact("", "shelf 2", "searched", "mug 1"))
    driver.start(Percept("start", "put mug 1 in shelf 1.", facts=listings))
    assert driver.step("look", Percept("start", "put mug 1 in shelf 1.")).text == "\n#memory\nmug 1 is at shelf 2"
    assert driver.step("look", Percept("start", "put egg 1 in shelf 1.")).text == "\n#memory\n+2 visited: shelf 1-2"


def test_last_seen_guesses_the_state_that_had_the_lead_entities():
    driver = Driver(make_policy("last-seen"), budget=32)
    driver.start(make_percept("x", entities=("cat", "dog")))
    assert driver.step("a", make_percept("y", leads=(("b", ("cat", "dog")),))).text == "\n#memory y b>x?"


@pytest.mark.parametrize("facts", [True, False])
def test_last_seen_wins_most_chores(tiny_games, facts):  # noqa: F811
    def count_wins(name):
        env = MemoryWrapper(make_chores(tiny_games, facts=facts), name, budget=64)
        return run_episode(env, Housekeeper(), 0).episode_return

    assert count_wins("last-seen") >= 52 > count_wins("none")


def test_planner_finds_several_times_the_goals_of_one_step_hints():
    def count_goals(name):
        env = gym.make("CTWM-GraphWorld-v0", task="goal", dynamics="deterministic", max_episode_steps=500)
        return run_episode(MemoryWrapper(env, name, budget=12), GoalSeeker(), 0).episode_return

    assert count_goals("planner") > 3 * count_goals("last-seen") > 0
