"""The loop that steps an agent through an environment."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from itertools import count
from typing import Any, Protocol, runtime_checkable

import gymnasium as gym
from msgspec import Struct
from msgspec.structs import replace

from ctwm_gym.agents.react import ReActAgent
from ctwm_gym.decision import Decision, Role, report_decision
from ctwm_gym.errors import CTWMError
from ctwm_gym.llm.errors import ModelError, RequestError
from ctwm_gym.meter import CallLog, get_current_scope, use_model
from ctwm_gym.step import Outcome, Step

_FATAL_FAILURES = (Outcome.CONTEXT_OVERFLOW, Outcome.REQUEST_FAILED)
"""These failures abort an episode, unless the step is one question of several."""


@runtime_checkable
class Agent(Protocol):
    """The interface of an agent."""

    def reset(self, env: gym.Env[Any, Any], seed: int | None) -> None:
        """Called after `env.reset`. It may read the env's metadata, examples and action space."""

    def act(self, observation: Any, info: dict[str, Any]) -> Decision:
        """Return the decision on this observation."""


@runtime_checkable
class SkippingAgent(Agent, Protocol):
    """An agent that resumes a recorded episode without repeating its `act` calls."""

    def skip(self) -> None:
        """Skip a step whose decision is recorded."""


class RecordedAgent:
    """The agent of an episode whose decisions are all recorded."""

    def reset(self, env: gym.Env[Any, Any], seed: int | None) -> None:
        pass

    def skip(self) -> None:
        pass

    def act(self, observation: Any, info: dict[str, Any]) -> Decision:
        raise CTWMError("A journal ends before its episode does. Restore it, or run the experiment again.")


class EpisodeResult(Struct, frozen=True):
    """The totals of an episode."""

    episode_return: float
    steps: int
    outcome: Outcome
    failures: dict[str, int]
    """The number of failed decisions, by reason."""
    info: dict[str, Any]
    """The environment's last `info`."""


def iter_steps(
    env: gym.Env[Any, Any],
    agent: Agent,
    *,
    seed: int | None = None,
    options: dict[str, Any] | None = None,
    recorded: Iterable[Decision] = (),
    agent_seed: int | None = None,
) -> Iterator[Step]:
    """Reset an environment and an agent, and run one episode. Monitors get each decision before its step.

    An agent's request that would fail again, such as one that overflows the context, ends the episode. Any other
    `ModelError` is raised, once the monitors have its calls.

    Args:
        env: The environment, with its wrappers.
        agent: The agent. Its model calls are put in its decisions, unless it lists them there itself.
        seed: For `env.reset`, and for the agent.
        options: For `env.reset`.
        recorded: The decisions made so far, to resume. Their steps are taken and yielded again. For each, an agent
            with a `skip()` method has that called. Any other acts again, which restores its state.
        agent_seed: For the agent, instead of `seed`.

    Yields:
        Each step.
    """
    observation, info = env.reset(seed=seed, options=options)
    episode = get_current_scope().episode
    log = episode.agent_log if episode else CallLog(Role.AGENT)
    with log:
        agent.reset(env, seed if agent_seed is None else agent_seed)
    accepts_empty = isinstance(env.action_space, gym.spaces.Text) and env.action_space.contains("")
    skip = agent.skip if isinstance(agent, SkippingAgent) else None
    recorded = iter(recorded)
    for index in count():
        if (decision := next(recorded, None)) is None:
            decision = _decide(env, agent, log, observation, info)
        elif skip:
            skip()
        else:
            _decide(env, agent, log, observation, info)
        report_decision(env, decision)
        if decision.failure is not None and (
            failure_outcome := _get_failure_outcome(decision.failure, info, accepts_empty)
        ):
            yield Step(index, observation, info, decision, 0.0, info, failure_outcome, observation)
            return
        next_observation, reward, terminated, truncated, next_info = env.step(decision.action)
        outcome = Outcome.TERMINATED if terminated else Outcome.TRUNCATED if truncated else None
        yield Step(index, observation, info, decision, float(reward), next_info, outcome, next_observation)
        if outcome is not None:
            return
        observation, info = next_observation, next_info


def _decide(env: gym.Env[Any, Any], agent: Agent, log: CallLog, observation: Any, info: dict[str, Any]) -> Decision:
    try:
        with log:
            decision = agent.act(observation, info)
    except RequestError as error:
        return Decision("", calls=log.pop_calls() or error.calls, failure=error.reason)
    except ModelError as error:
        report_decision(env, Decision("", calls=log.pop_calls() or error.calls, failure="model error"))
        raise
    calls = log.pop_calls()
    return replace(decision, calls=calls) if len(calls) > len(decision.calls) else decision


def _get_failure_outcome(failure: str, info: dict[str, Any], accepts_empty: bool) -> Outcome | None:
    """Return the outcome of a failed decision, or None if the episode continues with the empty action."""
    is_aside = "percept" in info and info["percept"].aside
    if failure in _FATAL_FAILURES:
        return None if is_aside and accepts_empty else Outcome(failure)
    return None if accepts_empty else Outcome.NO_ACTION


def run_episode(
    env: gym.Env[Any, Any], agent: Agent, seed: int | None = None, options: dict[str, Any] | None = None
) -> EpisodeResult:
    """Run one episode to its end. A memory that asks for the run's model gets that of a `ReActAgent`.

    Args:
        env: The environment, with its wrappers.
        agent: The agent.
        seed: For `env.reset`, and for the agent.
        options: For `env.reset`.

    Returns:
        The episode's totals.
    """
    episode_return = 0.0
    failures: Counter[str] = Counter()
    has_model = get_current_scope().model is not None
    with use_model(agent.client) if isinstance(agent, ReActAgent) and not has_model else nullcontext():
        for step in iter_steps(env, agent, seed=seed, options=options):
            episode_return += step.reward
            if step.decision.failure is not None:
                failures[step.decision.failure] += 1
    assert step.outcome is not None
    return EpisodeResult(episode_return, step.index + step.taken, step.outcome, dict(failures), step.next_info)
