"""Memories and monitors record exactly the transitions that occurred."""

import gymnasium as gym
import pytest

from ctwm_gym.errors import InputError
from ctwm_gym.memory import Record
from ctwm_gym.spaces import AnyText
from ctwm_gym.wrappers import CTWMMemory, DiscreteActions, TailErrorMonitor, VisitCountMonitor
from tests.policy_helpers import format_transitions, make_graph_world, run_walk


class TwoRooms(gym.Env):
    observation_space = action_space = AnyText()

    def reset(self, *, seed=None, options=None):
        self.step_count = 0
        return self.step("go")[::4]

    def step(self, action):
        self.step_count += 1
        room = ("Attic", "Dish-Pit")[self.step_count % 2]
        text = f"You are in the {room}."
        return text, 0.0, False, self.step_count > 20, {"admissible_commands": ["go"]}


@pytest.fixture
def memory_path(tmp_path):
    env = CTWMMemory(make_graph_world(50))
    run_walk(env, seed=0)
    env.save(tmp_path / "memory.json")
    return tmp_path / "memory.json"


def test_text_env_transitions_are_predicted_from_shown_steps():
    errors = TailErrorMonitor(CTWMMemory(TwoRooms()))
    visits = VisitCountMonitor(errors)
    steps = run_walk(visits)
    assert len(visits.states) == 2
    assert errors.errors().overall <= 2 / len(steps)
    assert visits.transition_coverage == 1


def test_discrete_actions_of_text_env_are_recorded():
    env = CTWMMemory(DiscreteActions(TwoRooms(), n=3))
    start = env.reset()[1]["state"]
    info = env.step(0)[4]
    assert format_transitions(info["memory_written"]) == [f"{start} go {info['state']}"]
    assert not format_transitions(env.step(2)[4]["memory_written"])


def test_load_during_episode_continues_from_current_state(memory_path):
    env = CTWMMemory(make_graph_world())
    start = env.reset(seed=0)[1]["state"]
    env.load(memory_path)
    records = set(env.policy.held())
    assert env.policy.store.percept.state != start
    info = env.step("a0")[4]
    assert set(env.policy.held()) == records | {Record(start, "a0", info["state"])}
    assert info["memory_written"] == (Record(start, "a0", info["state"]),)


def test_load_during_episode_rejects_different_world(memory_path):
    env = CTWMMemory(make_graph_world())
    env.reset(seed=1)
    env.load(memory_path)
    with pytest.raises(InputError, match="Reset to the same world"):
        env.step("a0")
    env.reset(seed=0)
    assert len(env.policy.held()) > 20


@pytest.mark.parametrize("options", [{"family": "modular"}, {"n_states": 101}, {"dynamics": "skewed"}])
def test_different_graph_with_same_seed_is_different_world(memory_path, options):
    env = CTWMMemory(make_graph_world(**options))
    env.load(memory_path)
    with pytest.raises(InputError, match="Reset to the same world"):
        env.reset(seed=0)


def test_different_env_id_is_different_world(tmp_path):
    lake, taxi = (CTWMMemory(gym.make(name)) for name in ("FrozenLake-v1", "Taxi-v4"))
    run_walk(lake)
    lake.save(tmp_path / "lake.json")
    taxi.load(tmp_path / "lake.json")
    with pytest.raises(InputError, match="FrozenLake-v1"):
        taxi.reset()


@pytest.mark.parametrize("wrapper", [CTWMMemory, TailErrorMonitor])
def test_inner_autoreset_is_rejected(wrapper):
    with pytest.raises(InputError, match="outermost"):
        wrapper(gym.wrappers.Autoreset(make_graph_world()))


def test_true_dynamics_are_not_scored_with_state_fn():
    for env in (
        TailErrorMonitor(CTWMMemory(make_graph_world(), state_fn=str.upper)),
        TailErrorMonitor(make_graph_world(), state_fn=str.upper),
    ):
        run_walk(env)
        assert env.errors("truth").overall is None
        assert env.errors("action").overall is not None


def test_boolean_action_is_recorded_as_integer():
    env = CTWMMemory(gym.make("Blackjack-v1"))
    env.reset(seed=0)
    assert [record.action for record in env.step(True)[4]["memory_written"]] == ["1"]


@pytest.mark.parametrize("wrapper", [CTWMMemory, TailErrorMonitor])
def test_unnamed_integer_action_is_rejected(wrapper):
    env = wrapper(gym.wrappers.TransformAction(make_graph_world(), "a{}".format, gym.spaces.Discrete(3)))
    env.reset(seed=0)
    with pytest.raises(InputError, match="Use DiscreteActions"):
        env.step(0)
