from collections import Counter
from statistics import fmean

import gymnasium as gym
import networkx as nx
import pytest
from gymnasium.envs.registration import EnvSpec

from ctwm_gym.decision import Call, Decision
from ctwm_gym.errors import InputError
from ctwm_gym.experiments import Execution, Spec, run_experiment
from ctwm_gym.memory import Record, parse
from ctwm_gym.wrappers import CTWMMemory, DiscreteActions, GraphMemory, TailErrorMonitor, VisitCountMonitor
from ctwm_gym.wrappers.prediction_metrics import PredictionMetrics, Trust
from tests.policy_helpers import make_graph_world, run_walk


@pytest.mark.parametrize("memory", [CTWMMemory, GraphMemory])
@pytest.mark.parametrize("reader", ["action", "top1"])
def test_errors_match_values_recomputed_from_prompts(memory, reader):
    env = TailErrorMonitor(memory(make_graph_world(500, n_states=30)), reader=reader)
    steps = run_walk(env)
    visits = Counter([steps[0].info["state"], *(step.next_info["state"] for step in steps)])
    tail = sorted(visits, key=lambda state: (visits[state], state))[: len(visits) // 2]
    rows = []
    for step in steps:
        state, next_state, transitions = (
            step.info["state"],
            step.next_info["state"],
            parse(step.observation).transitions,
        )
        if reader == "action":
            transitions = [
                transition
                for transition in transitions
                if (transition.state, transition.action) == (state, step.decision.action)
            ]
        rows.append((state in tail, next_state in tail, not transitions or transitions[0].next_state != next_state))
    assert env.tail_error == pytest.approx(fmean(loss for is_tail, _, loss in rows if is_tail))
    assert env.head_error == pytest.approx(fmean(loss for is_tail, _, loss in rows if not is_tail))
    assert env.errors().landing_tail == pytest.approx(fmean(loss for _, is_tail, loss in rows if is_tail))
    assert env.errors().landing_head == pytest.approx(fmean(loss for _, is_tail, loss in rows if not is_tail))
    assert sum(misses for _, _, misses in env.prediction_metrics.count_by_visit_rank(reader)) == sum(
        loss for *_, loss in rows
    )


def test_error_is_one_without_memory_and_zero_for_true_dynamics():
    env = TailErrorMonitor(DiscreteActions(make_graph_world(dynamics="deterministic")))
    assert env.tail_error is None
    env.reset(seed=0)
    for step in range(60):
        env.step(step % 3)
    assert (env.tail_error, env.errors("truth").overall, env.errors("agent").overall) == (1, 0, None)


def test_prediction_confidence_and_citation_are_scored():
    metrics, shown = PredictionMetrics(), [Record("x", "a", "y"), Record("x", "a", "z")]
    for next_state, prediction, confidence, rank in [("y", "y", 1.0, 1), ("z", "y", 0.5, 2), ("y", "y", 0.5, 9)]:
        metrics.record_transition("", Record("x", "a", next_state), shown, Decision("a", prediction, confidence, rank))
    metrics.record_transition("", Record("x", "a", "w"), shown, Decision("a", calls=(Call(),)))
    assert metrics.compute_errors("agent").overall == 0.5
    assert metrics.shown_rate == 0.75
    assert metrics.compute_trust() == Trust(0.5 / 3, 0, 2 / 3, 1 / 3, 2 / 3)


def test_tried_actions_persist_across_trials(tmp_path):
    (path := tmp_path / "edges.txt").write_text("a b\nb a\n")
    spec = Spec(envs=f"graph-world,graph={path}", memories="ctwm", seeds=1, steps=10, trials=2)
    (episode,) = run_experiment(spec, None, Execution(workers=1)).episodes
    first, second = episode.trials
    assert "unseen_error" in first
    assert "unseen_error" not in second  # The first trial tried both actions.
    assert second["seen_error"] == second["overall_error"]


def test_clear_preserves_tried_actions():
    env = TailErrorMonitor(CTWMMemory(make_graph_world(10, graph=nx.DiGraph(["ab", "ba"]))))
    run_walk(env)
    env.clear()
    env.reset(seed=0, options={"keep_memory": True})
    env.step("a0")
    assert (env.errors().seen_steps, env.errors().unseen_steps) == (1, 0)


def test_change_of_world_clears_tried_actions_despite_keep_memory():
    env = TailErrorMonitor(CTWMMemory(make_graph_world()))
    for seed in (0, 1, 0):
        env.reset(seed=seed, options={"keep_memory": True})
        assert not env.env.policy.held()
        env.step("a0")
    assert env.errors().unseen_steps == 3


def test_counts_and_coverage():
    env = VisitCountMonitor(CTWMMemory(make_graph_world(300), capacity=40))
    steps = run_walk(env)
    infos = [steps[0].info, *(step.next_info for step in steps)]
    assert env.states == Counter(info["state"] for info in infos)
    assert env.reads == Counter(record.key for info in infos for record in info["memory_shown"])
    assert env.writes == env.transitions
    assert env.transitions.total() == 300
    assert env.transition_coverage == 40 / len(env.transitions)
    assert 0 < env.state_coverage < 1


def test_states_are_counted_per_world_until_clear():
    env = VisitCountMonitor(TailErrorMonitor(CTWMMemory(make_graph_world(300, n_states=10))))
    run_walk(env, seed=0)
    run_walk(env, seed=1)
    assert (len(env.states), env.transition_coverage) == (20, 1)
    env.clear()
    assert not env.states


def test_monitor_passes_third_party_observations_through():
    env = VisitCountMonitor(gym.make("FrozenLake-v1", is_slippery=False))
    env.reset(seed=0)
    assert env.step(2)[0] == 1
    assert (env.transitions, env.transition_coverage) == ({"0\t2\t1": 1}, None)


def test_invalid_wrapper_order_is_rejected():
    with pytest.raises(InputError, match="inside"):
        CTWMMemory(TailErrorMonitor(make_graph_world()))
    with pytest.raises(InputError, match="one memory"):
        CTWMMemory(GraphMemory(make_graph_world()))


def test_wrapper_stack_round_trips_through_env_spec():
    env = VisitCountMonitor(TailErrorMonitor(CTWMMemory(make_graph_world(), tau=2), reader="top1"))
    restored = gym.make(EnvSpec.from_json(env.spec.to_json()))
    assert (restored.get_wrapper_attr("reader"), restored.get_wrapper_attr("tau")) == ("top1", 2)
