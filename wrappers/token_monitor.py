"""The monitor of the token counts that a model server reports."""

from collections import Counter
from collections.abc import Callable, Iterable
from statistics import fmean
from typing import Any, SupportsFloat

import gymnasium as gym
from msgspec import Struct
from msgspec.structs import replace

from ctwm_gym.decision import Call, Decision, Role
from ctwm_gym.meter import CallLog
from ctwm_gym.wrappers.memory import MemoryProxyWrapper


class Usage(Struct, frozen=True):
    """The totals of some calls, in the server's own counts. A count that no call reported is None."""

    calls: int
    failed_calls: int
    unmeasured_calls: int
    """Replies that came without a prompt or completion count. If there are any, the totals are too low."""
    prompt_tokens: int | None
    completion_tokens: int | None
    cached_tokens: int | None
    """The part of `prompt_tokens` that the server's own prompt cache served."""
    reasoning_tokens: int | None
    """The part of `completion_tokens` that was hidden thinking."""
    prompt_tokens_per_call: float | None
    """The mean over the replies that reported it."""
    completion_tokens_per_call: float | None

    @classmethod
    def from_calls(cls, calls: Iterable[Call]) -> Usage:
        calls = list(calls)
        replies = [call for call in calls if call.error is None]
        return cls(
            calls=len(calls),
            failed_calls=len(calls) - len(replies),
            unmeasured_calls=sum(None in (call.prompt_tokens, call.completion_tokens) for call in replies),
            prompt_tokens=_aggregate(sum, (call.prompt_tokens for call in calls)),
            completion_tokens=_aggregate(sum, (call.completion_tokens for call in calls)),
            cached_tokens=_aggregate(sum, (call.cached_tokens for call in calls)),
            reasoning_tokens=_aggregate(sum, (call.reasoning_tokens for call in calls)),
            prompt_tokens_per_call=_aggregate(fmean, (call.prompt_tokens for call in replies)),
            completion_tokens_per_call=_aggregate(fmean, (call.completion_tokens for call in replies)),
        )


class TokenMonitor(MemoryProxyWrapper, gym.utils.RecordConstructorArgs):
    """Records the token counts that the server reported, for the agent and for the memory. It holds no estimate.

    `run_episode` passes it each decision; in your own loop, call `report_decision(env, decision)` before the step.
    The calls that are made inside its `reset` and `step` are the memory's, so put it outside the memory wrapper.
    The counts accumulate over episodes, and `reset` does not clear them.

    Args:
        env: The environment, with its memory wrapper.

    Attributes:
        calls: The agent's calls in order, without their prompts and replies.
        memory_calls: Likewise, those of the memory and its embedder.
        failures: The number of failed decisions, by reason, such as "unparsable reply".

    Example:
        >>> env = TokenMonitor(gym.make("FrozenLake-v1"))
        >>> env.record_decision(Decision(0, calls=(Call(prompt_tokens=150, completion_tokens=20),)))
        >>> env.usage.prompt_tokens, env.usage.reasoning_tokens
        (150, None)
    """

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)
        gym.Wrapper.__init__(self, env)
        self.calls: list[Call] = []
        self.failures: Counter[str] = Counter()
        self._memory_calls: list[Call] = []
        self._log = CallLog(Role.MEMORY)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        with self._log:
            return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        self._collect_memory_calls()
        with self._log:
            return self.env.step(action)

    def record_decision(self, decision: Decision) -> None:
        """Count the calls of `decision` as the agent's."""
        self.calls += map(_strip_texts, decision.calls)
        if decision.failure is not None:
            self.failures[decision.failure] += 1

    @property
    def memory_calls(self) -> list[Call]:
        self._collect_memory_calls()
        return self._memory_calls

    @property
    def usage(self) -> Usage:
        """The agent's calls, including cached replies."""
        return Usage.from_calls(self.calls)

    @property
    def memory_usage(self) -> Usage:
        """The memory's own calls, including cached replies."""
        return Usage.from_calls(self.memory_calls)

    @property
    def total(self) -> Usage:
        """The agent's calls and the memory's. Compare memories on this."""
        return Usage.from_calls(self.calls + self.memory_calls)

    @property
    def spent(self) -> Usage:
        """The part of `total` that reached the server."""
        return Usage.from_calls(call for call in self.calls + self.memory_calls if not call.from_cache)

    @property
    def from_cache(self) -> Usage:
        """The part of `total` that the reply cache answered, with its originally billed counts."""
        return Usage.from_calls(call for call in self.calls + self.memory_calls if call.from_cache)

    def _collect_memory_calls(self) -> None:
        self._memory_calls += map(_strip_texts, self._log.pop_calls())


def _strip_texts(call: Call) -> Call:
    return replace(call, messages=(), reply=None, request=None, tool_calls=())


def _aggregate[T](function: Callable[[list[int]], T], counts: Iterable[int | None]) -> T | None:
    reported = [count for count in counts if count is not None]
    return function(reported) if reported else None
