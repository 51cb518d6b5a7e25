"""The record of an agent's action and model calls, which monitors receive before the step."""

from enum import StrEnum
from typing import Any

from msgspec import Struct

Messages = tuple[dict[str, str], ...]


class Role(StrEnum):
    """The component that made a model call."""

    AGENT = "agent"
    MEMORY = "memory"
    EMBEDDER = "embedder"
    JUDGE = "judge"


class Call(Struct, frozen=True, omit_defaults=True):
    """One request to a model. Token counts are the server's own; one that it did not report is None."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    """Includes the reasoning tokens."""
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None
    messages: Messages = ()
    reply: str | None = None
    error: str | None = None
    """Why the call failed, if it did."""
    from_cache: bool = False
    """The reply came from our reply cache: it counts in comparisons, and not in spending."""
    role: Role = Role.AGENT
    cut_off: bool = False
    """The reply reached its token limit."""
    billed_up_to: int | None = None
    """The request's token limit, if it may have been billed in full with no count to show it, as after a timeout."""
    request: str | None = None
    """A digest of the request, by which a resume or a replay finds this call. Retries share it."""
    raised: str | None = None
    """On the last call of a request that failed permanently, the `reason` of its `RequestError`."""
    cache_write_tokens: int | None = None
    """The part of `prompt_tokens` that the server wrote to its prompt cache."""
    tool_calls: tuple[tuple[str, str], ...] = ()
    """The name and the JSON arguments of each native tool call in the reply."""

    @property
    def output(self) -> str:
        """The reply, followed by a line for each tool call."""
        return "\n".join(filter(None, [self.reply, *(f"{name}({arguments})" for name, arguments in self.tool_calls)]))


class Decision(Struct, frozen=True, omit_defaults=True):
    """An action, with the agent's prediction and the model calls that produced it."""

    action: Any
    """Text in our environments; a member of the action space in others."""
    prediction: str | None = None
    """The id of the next state."""
    confidence: float | None = None
    evidence_rank: int | None = None
    """The 1-based index of the shown record on which the prediction is based."""
    thought: str | None = None
    calls: tuple[Call, ...] = ()
    failure: str | None = None
    """Why there is no real action, such as "unparsable reply". The action is then empty text."""


def report_decision(env: Any, decision: Decision) -> None:
    """Pass a decision to every monitor around `env`. Call it just before `env.step(decision.action)`."""
    while env is not None:
        if hasattr(env, "record_decision"):
            env.record_decision(decision)
        env = getattr(env, "env", None)
