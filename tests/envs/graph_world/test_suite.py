"""Graph World's metrics: the error on seen and unseen transitions, the suite, and the large world."""

from statistics import fmean

import gymnasium as gym
import networkx as nx
import pytest

from ctwm_gym.agents import RandomAgent, run_episode
from ctwm_gym.envs.graph_world import LargeGraphWorldEnv
from ctwm_gym.memory import Record
from ctwm_gym.suite import suite_of
from ctwm_gym.wrappers import CTWMMemory, GraphMemory, TailErrorMonitor
from ctwm_gym.wrappers.prediction_metrics import PredictionMetrics
from tests.policy_helpers import make_graph_world, run_walk


def test_excess_error_is_relative_to_true_dynamics():
    metrics, hint = PredictionMetrics(), [Record("x", "a", "y")]
    for outcome, shown in [("z", []), ("y", hint), ("z", hint), ("z", hint), ("z", hint)]:
        metrics.record_transition("one world", Record("x", "a", outcome), shown, truth="z")
    metrics.record_transition("another", Record("x", "a", "y"), [], truth="z")
    errors = metrics.compute_errors("action")
    assert (errors.seen_steps, errors.seen, errors.seen_excess) == (4, 0.75, 0.5)
    assert (errors.unseen_steps, errors.unseen, errors.unseen_excess) == (2, 1, 0.5)


def test_long_hint_list_is_scored_after_append_or_change():
    metrics, filler = PredictionMetrics(), (Record("elsewhere", "a", "y"),) * 100
    correct, incorrect = Record("x", "a", "y"), Record("x", "a", "z")
    for shown in [filler, (*filler, incorrect), (*filler, incorrect, correct), (correct, *filler, incorrect), filler]:
        metrics.record_transition("", correct, shown)
    assert (metrics.compute_errors("action").overall, metrics.shown_rate) == (4 / 5, 2 / 5)


def test_excess_error_is_absent_without_true_dynamics():
    env = TailErrorMonitor(gym.make("FrozenLake-v1", is_slippery=False))
    env.reset(seed=0)
    for _ in range(3):
        env.step(0)
    errors = env.errors()
    assert (errors.unseen_steps, errors.seen_steps, errors.seen_excess, errors.unseen_excess) == (1, 2, None, None)


def test_deterministic_errors_occur_only_on_first_attempts():
    env = TailErrorMonitor(GraphMemory(make_graph_world(300, dynamics="deterministic")))
    attempts = {(step.info["state"], step.decision.action) for step in run_walk(env)}
    errors = env.errors()
    assert (errors.seen_excess, errors.unseen_excess, errors.unseen_steps) == (0, 1, len(attempts))


@pytest.mark.parametrize(
    ("scope", "reset", "first_attempts"),
    [
        ("episode", {}, 2),
        ("world", {"seed": 0}, 2),
        ("world", {}, 1),
        ("episode", {"options": {"keep_memory": True}}, 1),
    ],
)
def test_memory_reset_marks_actions_as_unseen(scope, reset, first_attempts):
    env = TailErrorMonitor(CTWMMemory(make_graph_world(graph=nx.DiGraph([("a", "b")])), scope=scope))
    for each in ({"seed": 0}, reset):
        env.reset(**each)
        env.step("a0")
    assert env.errors().unseen_steps == first_attempts


def test_step_verdicts_match_the_monitor():
    env = TailErrorMonitor(CTWMMemory(make_graph_world(200)))
    *verdicts, last = (suite_of(env).verdict(env.unwrapped, step) for step in run_walk(env))
    assert last is None
    assert {verdict.label for verdict in verdicts} == {"right hint", "wrong hint", "no hint"}
    assert fmean(not verdict.success for verdict in verdicts) == pytest.approx(env.errors().overall, abs=1 / 200)


def test_suite_depends_on_task_and_graph_file(tmp_path):
    (path := tmp_path / "edges.txt").write_text("1 2\n2 3\n")
    explore, goal = make_graph_world(graph=path).unwrapped, make_graph_world(50, task="goal").unwrapped
    assert (explore.suite.scripted_agent(explore), explore.suite.data_files(explore)) == ("random", (path,))
    assert (goal.suite.scripted_agent(goal), goal.suite.data_files(goal)) == ("goal-seeker", ())
    steps = run_walk(make_graph_world(300, task="goal", n_states=10))[:-1]
    assert sum(goal.suite.verdict(goal, step) is not None for step in steps) == sum(step.reward for step in steps) > 0


def test_both_capacity_and_budget_bind_in_the_large_world():
    def compute_errors(**options):
        env = TailErrorMonitor(CTWMMemory(gym.wrappers.TimeLimit(LargeGraphWorldEnv(), 5000), **options))
        run_episode(env, RandomAgent(), seed=0)
        return env.errors()

    bound = compute_errors(capacity=500)
    assert compute_errors().seen_excess < bound.seen_excess - 0.02
    assert compute_errors(capacity=500, budget=64).unseen_excess < bound.unseen_excess - 0.02
