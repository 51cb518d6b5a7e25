"""The interface that every layer of a model client implements."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from msgspec import Struct, field
from msgspec.structs import replace

from ctwm_gym.decision import Call, Messages, Role
from ctwm_gym.llm.errors import ErrorCategory
from ctwm_gym.tokens import estimate_tokens

TOOLS_ROLE = "tools"
"""The role of the pseudo-message that holds a request's tool schemas. It is metered and stored, but never sent."""


class ModelResponse(Struct, frozen=True):
    """The result of a request. A server's failure is a value here, and the client raises it."""

    call: Call = Call()
    """The token counts, with the reply or the error message."""
    category: ErrorCategory | None = None
    """None on success."""
    retry_after: float | None = None
    """The delay in seconds that the server requested."""
    has_thinking: bool = False

    @classmethod
    def from_error(cls, category: ErrorCategory, message: str, call: Call | None = None) -> ModelResponse:
        return cls(replace(call or Call(), reply=None, error=message), category)


class ModelRequest(Struct, frozen=True, kw_only=True):
    """A request to a model server. A layer passes on a modified copy, and all copies share `calls`."""

    path: str
    body: dict[str, Any]
    parse: Callable[[Any], ModelResponse]
    """Converts the JSON of a successful HTTP response."""
    messages: Messages
    """The prompt, as meters measure it and journals store it."""
    max_tokens: int
    """The maximum number of completion tokens that can be billed."""
    role: Role
    request_id: str | None
    """Identifies the request in a journal. None is not looked up there."""
    cache_key: tuple[Any, ...] | None
    """JSON values. None bypasses the cache."""
    dry_run_reply: str
    is_usable: Callable[[str], bool] = lambda text: True
    """Whether a reply that reached `max_tokens` is acceptable."""
    calls: list[Call] = field(default_factory=list)
    """Every attempt so far. The last one holds the reply, and the others have an `error`."""


class Layer(Protocol):
    def send(self, request: ModelRequest) -> ModelResponse:
        """Answer `request`, and append each attempt to `request.calls`."""


def make_tool_messages(tools: Sequence[Mapping[str, Any]]) -> Messages:
    """Return the pseudo-message for `tools`, or nothing if there are none."""
    return ({"role": TOOLS_ROLE, "content": json.dumps(tools)},) if tools else ()


def estimate_prompt_tokens(messages: Messages) -> int:
    return sum(estimate_tokens(message["content"]) for message in messages)
