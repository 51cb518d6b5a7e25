"""Helpers that run memory policies in tests."""

import gymnasium as gym

from ctwm_gym.agents import RandomAgent, iter_steps
from ctwm_gym.memory import Budget, make_policy
from ctwm_gym.percept import Percept


def make_graph_world(steps=200, **options):
    return gym.make("CTWM-GraphWorld-v0", max_episode_steps=steps, **options)


def run_walk(env, seed=0, agent=RandomAgent):
    return list(iter_steps(env, agent(), seed=seed))


def make_percept(state, actions=("a", "b"), **fields):
    return Percept(state, state, actions, **fields)


def observe_path(path, policy="ctwm", **options):
    """Return a policy that has observed `path`, alternating states and actions as in "x a y b z"."""
    instance = make_policy(policy, **options)
    instance.reset(0)
    first, *rest = path.split()
    instance.observe(None, make_percept(first))
    for action, state in zip(rest[::2], rest[1::2], strict=True):
        instance.observe(action, make_percept(state))
    return instance


def recall_current_state(policy, budget=200):
    return policy.recall(policy.store.percept, Budget(budget))


def format_transitions(records):
    return [f"{record.state} {record.action} {record.next_state}" for record in records if record.action]
