import doctest
import pickle

import gymnasium as gym
import pytest
from gymnasium.envs.registration import EnvSpec

from ctwm_gym.agents import ModelClient, RandomAgent, ReActAgent, run_episode
from ctwm_gym.decision import Call, Decision, report_decision
from ctwm_gym.wrappers import CTWMMemory, token_monitor
from ctwm_gym.wrappers.token_monitor import TokenMonitor, Usage
from tests.model_server import ModelServer, count_usage


@pytest.fixture
def env():
    return TokenMonitor(gym.make("FrozenLake-v1"))


def test_totals_means_and_the_split_by_cache(env):
    calls = (Call(100, 10, 64, 4), Call(error="failed"), Call(50, 20, from_cache=True), Call(reply="no usage"))
    report_decision(gym.Wrapper(env), Decision("", calls=calls, failure="unparsable reply"))
    assert env.usage == Usage(4, 1, 1, 150, 30, 64, 4, 75.0, 15.0)
    assert env.spent == Usage(3, 1, 1, 100, 10, 64, 4, 100.0, 10.0)
    assert env.from_cache == Usage(1, 0, 0, 50, 20, None, None, 50.0, 20.0)
    assert env.failures == {"unparsable reply": 1}


def test_failed_call_that_was_billed_counts_in_the_total_and_not_in_the_mean(env):
    env.record_decision(Decision("", calls=(Call(10, 1), Call(4096, 0, error="cut"))))
    assert (env.usage.prompt_tokens, env.usage.prompt_tokens_per_call) == (4106, 10)


def test_scripted_agent_token_counts_are_none(env):
    run_episode(env, RandomAgent(), seed=0)
    assert env.usage == Usage(0, 0, 0, *[None] * 6)


def test_server_counts_accumulate_over_episodes_and_prompts_are_not_stored(env):
    with ModelServer("Action: 1") as server:
        for seed in range(2):
            run_episode(env, ReActAgent("m", base_url=server.base_url), seed=seed)
    reported = [count_usage(request, "")["prompt_tokens"] for request in server.requests]
    assert env.calls == [Call(tokens, 2) for tokens in reported]
    assert env.usage.prompt_tokens == sum(reported) > 0


def test_spec_round_trip_and_pickling(env):
    env.record_decision(Decision(0, calls=(Call(5, 1),)))
    assert isinstance(gym.make(EnvSpec.from_json(env.spec.to_json())), TokenMonitor)
    assert pickle.loads(pickle.dumps(env)).usage == env.usage


def test_docstring_example():
    assert doctest.testmod(token_monitor) == (0, 3)


def test_memory_and_agent_calls_are_counted_separately():
    class ModelCallingWrapper(gym.ObservationWrapper):
        def observation(self, observation):
            ModelClient("m", base_url=server.base_url).ask("three word note")
            return observation

    env = TokenMonitor(ModelCallingWrapper(gym.make("FrozenLake-v1", is_slippery=False, max_episode_steps=2)))
    with ModelServer("Action: 0") as server:
        run_episode(env, ReActAgent("m", base_url=server.base_url), seed=0)
    assert (env.usage.calls, env.memory_usage.calls, env.memory_usage.prompt_tokens) == (2, 3, 9)
    assert env.total == env.spent
    assert env.total.prompt_tokens == sum(count_usage(request, "")["prompt_tokens"] for request in server.requests)


def test_budget_and_tau_reach_the_memory_inside():
    env = TokenMonitor(CTWMMemory(gym.make("FrozenLake-v1")))
    env.budget, env.tau = 17, 2.0
    assert (env.env.budget, env.env.tau) == (17, 2.0)
