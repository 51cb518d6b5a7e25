import pickle
import sys
from statistics import fmean

import gymnasium as gym
import minigrid  # noqa: F401
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils.env_checker import check_env

from ctwm_gym import wrappers
from ctwm_gym.agents import GoalSeeker
from ctwm_gym.errors import InputError
from ctwm_gym.memory import Policy, Recall, pack, parse
from ctwm_gym.percept import Percept
from ctwm_gym.spaces import AnyText
from ctwm_gym.wrappers import CTWMMemory, DiscreteActions, GraphMemory, MemoryWrapper, TailErrorMonitor, check_memory
from ctwm_gym.wrappers.check import MemoryCheckError
from tests.envs.longmemeval.sample import write_questions
from tests.policy_helpers import format_transitions, make_graph_world, run_walk

MEMORIES = [getattr(wrappers, name) for name in wrappers.__all__ if name.endswith("Memory")]


class EchoEnv(gym.Env):
    """Returns each action as the observation."""

    observation_space = action_space = AnyText()

    def __init__(self, pinned=None):
        self.pinned = pinned

    def reset(self, *, seed=None, options=None):
        return self.step("start")[::4]

    def step(self, action):
        return action, 0, False, False, Percept(action, action, pinned=self.pinned).info() if self.pinned else {}


@pytest.mark.filterwarnings("ignore:.*different from the unwrapped")
@pytest.mark.parametrize("memory", MEMORIES)
def test_gymnasium_contracts(memory):
    env = memory(make_graph_world(20), budget=40, scope="world")
    check_env(env, skip_render_check=True)
    restored = gym.make(EnvSpec.from_json(env.spec.to_json()))
    assert type(restored) is memory
    assert [step.observation for step in run_walk(restored)] == [step.observation for step in run_walk(env)]
    assert pickle.loads(pickle.dumps(env)).step("a0")[0] == env.step("a0")[0]


@pytest.mark.parametrize("memory", MEMORIES)
def test_observation_is_original_plus_memory_context(memory):
    for plain, wrapped in zip(run_walk(make_graph_world(30)), run_walk(memory(make_graph_world(30))), strict=True):
        assert wrapped.observation == plain.observation + wrapped.info["memory_context"]
    assert wrapped.info["memory_shown"]
    assert wrapped.info["memory_tokens_estimated"]


@pytest.mark.parametrize("memory", MEMORIES)
def test_every_policy_passes_check_memory_on_conversations(memory, tmp_path):
    path = write_questions(tmp_path)
    check_memory(memory.default_policy, lambda: gym.make("CTWM-LongMemEval-v0", path=path))


def test_ctwm_has_lower_tail_error_and_fewer_tokens_than_graph_memory():
    results = []
    for memory in (CTWMMemory, GraphMemory):
        env = TailErrorMonitor(memory(make_graph_world(2000)))
        results.append((fmean(step.info["memory_tokens"] for step in run_walk(env)), env.tail_error, env.head_error))
    assert all(np.divide(*results) < (0.55, 0.85, 1))


def test_memory_increases_goal_seeker_reward():
    ctwm, none = (
        sum(
            step.reward for step in run_walk(MemoryWrapper(make_graph_world(1500, task="goal"), name), agent=GoalSeeker)
        )
        for name in ("ctwm", "none")
    )
    assert ctwm > 1.3 * none


@pytest.mark.parametrize(("scope", "is_retained"), [("episode", False), ("world", True)])
def test_scope_controls_persistence_across_resets(scope, is_retained):
    env = CTWMMemory(make_graph_world(20), scope=scope)
    run_walk(env)
    env.reset()
    assert bool(env.policy.held()) == is_retained
    assert env.policy.store.written == []
    env.reset(seed=0)
    assert not env.policy.held()


def test_memory_is_cleared_between_questions(tmp_path):
    env = CTWMMemory(gym.make("CTWM-LongMemEval-v0", path=write_questions(tmp_path)), scope="world")
    env.reset(options={"question_id": "ferret"})
    env.step("next")
    env.reset(options={"question_id": "kites"})
    assert env.policy.store.step == 0


def test_tau_and_budget_can_be_set_between_steps_and_tau_is_logged():
    env = CTWMMemory(make_graph_world())
    run_walk(env)
    env.budget, env.tau = 0, 0.5
    info = env.step("a0")[-1]
    assert (info["memory_context"], info["memory_tau"]) == ("", 0.5)
    env.budget, env.tau = 32, "auto"
    assert len({step.info["memory_tau"] for step in run_walk(env)}) > 10
    with pytest.raises(InputError, match="budget must be"):
        env.budget = -1


@pytest.mark.parametrize("name", ["FrozenLake-v1", "Taxi-v4", "Blackjack-v1", "MiniGrid-Empty-5x5-v0", "CartPole-v1"])
def test_third_party_envs_work_with_defaults(name):
    env = CTWMMemory(gym.make(name), scope="world")
    assert env.action_space == env.unwrapped.action_space
    steps = run_walk(env)
    assert all(step.observation in env.observation_space for step in steps)
    assert format_transitions(env.policy.held())
    check_memory("ctwm", lambda: gym.make(name), steps=30)


def test_minigrid_mission_is_in_observation():
    assert "get to the green goal square" in CTWMMemory(gym.make("MiniGrid-Empty-5x5-v0")).reset(seed=0)[0]


def test_custom_text_fn_and_state_fn():
    lake = gym.make("FrozenLake-v1", is_slippery=False)
    env = CTWMMemory(lake, text_fn=lambda cell: f"You are on cell {cell}.", state_fn=lambda cell: divmod(cell, 4))
    env.reset(seed=0)
    observation, *_, info = env.step(np.int64(2))
    assert observation.startswith("You are on cell 1.\n#memory")
    assert format_transitions(env.policy.held()) == ["0,0 2 0,1"]
    assert info["state"] == "0,1"


@pytest.mark.parametrize("make_space", [lambda box: box, lambda box: gym.spaces.Dict(view=box, task=AnyText())])
def test_image_observation_requires_text_fn(make_space):
    env = EchoEnv()
    env.observation_space = make_space(gym.spaces.Box(0, 255, (64, 64, 3), np.uint8))
    with pytest.raises(InputError, match="text_fn="):
        CTWMMemory(env)
    assert CTWMMemory(env, text_fn=lambda _: "a room").reset()[0].startswith("a room")


@pytest.mark.parametrize("budget", [0, 200])
def test_memory_header_in_observation_is_escaped(budget):
    env = CTWMMemory(EchoEnv(), budget=budget)
    env.reset()
    for action in ["room\n#memory x a>y", "room", "room\n#memory x a>y"]:
        observation, *_, info = env.step(action)
        assert parse(observation).observation == action.replace("#memory", "*memory")
        assert observation == parse(observation).observation + info["memory_context"]
        assert "x a y" not in format_transitions(parse(observation).transitions)


@pytest.mark.parametrize("name", ["ctwm", "none", "full-history"])
def test_pinned_line_is_shown_by_every_policy(name):
    env = MemoryWrapper(EchoEnv(pinned="Find the key."), name, budget=12)
    env.reset()
    assert env.step("hall")[0].startswith("hall\nFind the key.")


def test_tokenizer_function_gives_exact_count():
    info = run_walk(CTWMMemory(make_graph_world(), budget=40, tokenizer=len))[-1].info
    assert 0 < info["memory_tokens"] == len(info["memory_context"]) <= 40
    assert not info["memory_tokens_estimated"]


class Latest(Policy):
    def recall(self, percept, budget):
        return pack(reversed(self.store.entries), budget)


class OverBudgetPolicy(Policy):
    def recall(self, percept, budget):
        return Recall("\nmany words " * 9, 1)


class MisreportingPolicy(Latest):
    def recall(self, percept, budget):
        recall = super().recall(percept, budget)
        return Recall(recall.text, recall.tokens, tuple(self.store.entries))


class NonResettingPolicy(Latest):
    def reset(self, seed):
        if not hasattr(self, "store"):
            super().reset(seed)


class NondeterministicPolicy(Policy):
    recall_count = 0

    def recall(self, percept, budget):
        NondeterministicPolicy.recall_count += 1
        return pack(list(self.store.entries)[NondeterministicPolicy.recall_count % 7 :], budget)


class UnserializedStatePolicy(Policy):
    def reset(self, seed):
        super().reset(seed)
        self.written_records = []

    def recall(self, percept, budget):
        self.written_records += self.store.written
        return pack(self.written_records, budget)


def test_check_memory_accepts_import_path(monkeypatch):
    monkeypatch.setitem(sys.modules, "mine", sys.modules[__name__])
    check_memory("mine:Latest", steps=30)


@pytest.mark.parametrize(
    ("policy", "invariant"),
    [
        (OverBudgetPolicy, "budget"),
        (MisreportingPolicy, "Shown"),
        (NonResettingPolicy, "Reset"),
        (NondeterministicPolicy, "Determinism"),
        (UnserializedStatePolicy, "Saving"),
    ],
)
def test_check_memory_names_violated_invariant(policy, invariant):
    with pytest.raises(MemoryCheckError, match=invariant):
        check_memory(policy, steps=30)


@pytest.mark.parametrize(
    "stack", [lambda env: DiscreteActions(CTWMMemory(env)), lambda env: CTWMMemory(DiscreteActions(env))]
)
def test_discrete_actions_work_inside_or_outside_memory(stack):
    env, plain = stack(make_graph_world()), CTWMMemory(make_graph_world())
    _, info = env.reset(seed=0)
    plain.reset(seed=0)
    env.action_space.seed(0)
    for _ in range(50):
        assert info["action_mask"].tolist() == [n < len(info["admissible_actions"]) for n in range(3)]
        action = env.action_space.sample(info["action_mask"])
        observation, *_, info = env.step(action)
        assert observation == plain.step(f"a{action}")[0]
