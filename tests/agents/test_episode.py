from collections import Counter
from itertools import islice

import gymnasium as gym
import numpy as np
import pytest

from ctwm_gym.agents import Outcome, RandomAgent, iter_steps, run_episode
from tests.agents.corridor import Corridor


def collect_actions(env, seed, **options):
    return [step.decision.action for step in iter_steps(env, RandomAgent(), seed=seed, **options)]


def test_episode_result_has_the_totals():
    env = Corridor(length=3, limit=99)
    result = run_episode(env, RandomAgent(), seed=0, options={"world": "w"})
    assert (result.episode_return, result.steps, result.outcome) == (3, len(env.taken), "terminated")
    assert (result.failures, result.info["state"], result.info["percept"].world) == ({}, "s3", "w")
    assert run_episode(Corridor(limit=2), RandomAgent()).outcome is Outcome.TRUNCATED


def test_step_has_the_preceding_observation_and_monitors_get_its_decision_first():
    class Monitor(gym.Wrapper):
        def record_decision(self, decision):
            received.append(self.unwrapped.room)

    received = []
    steps = list(iter_steps(gym.Wrapper(Monitor(Corridor(2, actions=("forward",)))), RandomAgent()))
    assert [
        (step.index, step.observation, step.info["state"], step.next_info["state"], step.outcome) for step in steps
    ] == [
        (0, "Room s0.", "s0", "s1", None),
        (1, "Room s1.", "s1", "s2", Outcome.TERMINATED),
    ]
    assert received == [0, 1]


@pytest.mark.parametrize("recorded_count", [1, 7, 40])
def test_resumed_scripted_agent_equals_an_uninterrupted_one(recorded_count):
    env = Corridor(length=99, limit=40)
    journal = [step.decision for step in islice(iter_steps(env, RandomAgent(), seed=3), recorded_count)]
    assert collect_actions(env, 3, recorded=journal) == collect_actions(env, 3) != collect_actions(env, 4)


def test_the_random_agent_is_uniform():
    sampled = Counter(collect_actions(Corridor(limit=6000, actions=("a", "b", "c")), 0))
    assert sampled.keys() == {"a", "b", "c"}
    assert all(1850 < count < 2150 for count in sampled.values())


@pytest.mark.parametrize(
    "space", [gym.spaces.Discrete(3, start=-1), gym.spaces.Box(0, 1, dtype=np.float64), gym.spaces.Text(9)]
)
def test_random_agent_samples_any_space_with_its_own_generator(space):
    env = Corridor(limit=30, actions=())
    env.action_space = space
    space.seed(0)
    state = space.np_random.bit_generator.state
    agent = RandomAgent()

    def sample_actions():
        agent.reset(env, 0)
        return [agent.act("", {}).action for _ in range(30)]

    sampled = sample_actions()
    assert all(action in space for action in sampled)
    assert space.np_random.bit_generator.state == state
    assert np.array_equal(sampled, sample_actions())
    assert not np.array_equal(sampled, [space.sample() for _ in sampled])
