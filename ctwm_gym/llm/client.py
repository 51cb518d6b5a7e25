"""The client of an OpenAI-compatible chat server."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from itertools import starmap
from typing import Any, Self, SupportsFloat

from msgspec.structs import replace

from ctwm_gym.decision import Role
from ctwm_gym.errors import InputError, check_count
from ctwm_gym.llm.adapter import DEFAULT_MAX_TOKENS, ChatAdapter, ModelCapabilities
from ctwm_gym.llm.cache import Recording, ReplyCache, hash_json
from ctwm_gym.llm.endpoint import Endpoint, remove_secrets
from ctwm_gym.llm.errors import ModelError, RequestError
from ctwm_gym.llm.request import Layer, ModelRequest, make_tool_messages
from ctwm_gym.llm.retry import Retry
from ctwm_gym.llm.spending import SpendingLimit
from ctwm_gym.llm.thinking import strip_thinking
from ctwm_gym.llm.transport import Transport, parse_chat_completion, replace_surrogates
from ctwm_gym.meter import Meter, Reply, Scope, ScopeBound

_REQUEST_ID_LENGTH = 16  # Enough to distinguish the requests of an episode.


class BaseClient(ScopeBound):
    """Builds the stack of layers for one model. Threads may share it. It pickles without its credentials."""

    def __init__(
        self,
        model: str,
        base_url: str | None,
        api_key: str | None,
        timeout: float,
        extra_body: Mapping[str, Any] | None = None,
        cache: str | os.PathLike[str] | None = None,
        meter: Meter | None = None,
    ) -> None:
        if not isinstance(model, str) or not model.strip():
            raise InputError(f"model must be the server's name for a model, such as 'gpt-4o-mini', got {model!r}.")
        super().__init__()
        self.model, self.timeout, self.extra_body, self.meter = model, timeout, dict(extra_body or {}), meter
        self._cache_directory = cache
        self._transport = Transport(Endpoint(base_url, api_key, self.extra_body), timeout)
        self.base_url = self._transport.endpoint.address
        if (episode := self.resolve_scope().episode) is None or episode.mode == "live":
            self._transport.endpoint.check_credentials()

    def close(self) -> None:
        """Close the open connections. A later call opens new ones."""
        self._transport.close()

    def _build_stack(self, scope: Scope) -> Layer:
        episode = scope.episode
        tracker = episode.tracker if episode else None
        # The run's tracker is last, so that it reserves nothing for a request that the client's own meter blocks.
        meters = [meter for meter in (None if self.meter is tracker else self.meter, tracker) if meter is not None]
        layer = self._adapt(Retry(SpendingLimit(self._transport, meters, episode)))
        if self._cache_directory is not None:
            layer = ReplyCache(layer, self._cache_directory)
        elif episode and episode.cache is not None:
            layer = ReplyCache(layer, episode.cache, episode.cache_scope)
        return Recording(layer, episode) if episode else layer

    def _adapt(self, inner: Layer) -> Layer:
        return inner

    def _send(self, request: ModelRequest, scope: Scope) -> None:
        """Append the reply to `request.calls`, or raise a `ModelError`."""
        try:
            response = self._build_stack(scope).send(request)
            if category := response.category:
                message = f"The model server at {self.base_url} {response.call.error}. {category.remedy}."
                error = category.error_type(message)
                if isinstance(error, RequestError):  # A resume or a replay repeats this failure.
                    request.calls[-1] = replace(request.calls[-1], raised=error.reason)
                raise error
        except ModelError as error:
            error.calls = tuple(request.calls)
            if scope.episode:
                scope.episode.record_error(error)
            raise

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.model!r}, base_url={self.base_url!r})"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_transport": None, "_scope": None, "extra_body": remove_secrets(self.extra_body)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        ScopeBound.__init__(self)
        self._transport = Transport(Endpoint(self.base_url, None, self.extra_body), self.timeout)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Copies of an agent or a policy share the client's connections, key and meter."""
        return self.bind_scope()


class ModelClient(BaseClient):
    """Calls one model on one server. Threads may share it. It pickles as its settings, without a key.

    In an experiment, its calls are capped, cached and recorded, whoever created the client.

    Args:
        model: The server's name for the model.
        base_url: Defaults to `$OPENAI_BASE_URL`, then `$OPENAI_API_BASE`, then OpenAI.
        api_key: Defaults to `$OPENAI_API_KEY`, if `base_url` is the default server. A local server needs none.
        temperature: Omitted when it is None, or when the model rejects it.
        timeout: Seconds to wait for a reply.
        extra_body: More fields for each request, such as `{"reasoning_effort": "low"}`.
        cache: A directory for replies. None uses the experiment's, and no cache outside an experiment.
        meter: Is called before and after each billed request.
    """

    def __init__(
        self,
        model: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        temperature: float | None = 0.0,
        timeout: float = 120.0,
        extra_body: Mapping[str, Any] | None = None,
        cache: str | os.PathLike[str] | None = None,
        meter: Meter | None = None,
    ) -> None:
        if not (isinstance(timeout, SupportsFloat) and 0 < timeout < math.inf):
            raise InputError(f"timeout must be a positive number of seconds, got {timeout!r}.")
        if temperature is not None and not (isinstance(temperature, SupportsFloat) and 0 <= temperature < math.inf):
            raise InputError(f"temperature must be >= 0 or None, got {temperature!r}.")
        if not isinstance(extra_body, Mapping | None):
            raise InputError('extra_body must be a mapping, such as {"reasoning_effort": "low"}.')
        super().__init__(model, base_url, api_key, timeout, extra_body, cache, meter)
        self.temperature = None if temperature is None else float(temperature)
        self._capabilities = ModelCapabilities()

    def ask(self, prompt: str, *, system: str | None = None, max_tokens: int = DEFAULT_MAX_TOKENS) -> str:
        """Send one prompt.

        Args:
            prompt: The user message.
            system: The system message.
            max_tokens: The limit of the reply. A reasoning model gets additional tokens for thinking.

        Returns:
            The reply, without the model's thinking.
        """
        messages = [{"role": "system", "content": system}] if system else []
        reply = self.complete([*messages, {"role": "user", "content": prompt}], max_tokens=max_tokens)
        return strip_thinking(reply.text)

    def complete(
        self,
        messages: Sequence[Mapping[str, str]],
        *,
        max_tokens: int = DEFAULT_MAX_TOKENS,
        key: Sequence[Any] | None = (),
        usable: Callable[[str], bool] = lambda text: True,
        response_format: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] = (),
    ) -> Reply:
        """Get the model's reply to chat messages.

        Args:
            messages: Each has a "role" and a "content".
            max_tokens: The limit of the reply. A reasoning model gets additional tokens for thinking.
            key: JSON values that distinguish equal requests in the cache, such as seed and step. In an experiment,
                the default is the episode and the number of such requests so far. None bypasses the cache.
            usable: Whether a reply that was cut off at its limit is acceptable. If not, a higher limit is tried.
            response_format: The request field of that name, such as `{"type": "json_object"}`.
            tools: The functions that the model may call, in OpenAI's schema. They count as part of the prompt.

        Returns:
            The reply as the model wrote it, with all the calls that were made for it.

        Raises:
            ModelError: If there is no reply. Its `calls` are the requests that failed.
        """
        max_tokens = check_count("max_tokens", max_tokens, minimum=1)
        prompt = make_tool_messages(tools) + tuple(starmap(_normalize_message, enumerate(messages)))
        fields = self.extra_body | ({"response_format": dict(response_format)} if response_format else {})
        fields |= {"tools": list(tools)} if tools else {}
        request_id = hash_json((self.model, prompt, max_tokens))[:_REQUEST_ID_LENGTH]
        scope = self.resolve_scope()
        # Equal answers must get equal verdicts, so a judge's replies are shared between episodes.
        if key == () and scope.episode and scope.role is not Role.JUDGE:
            key = scope.episode.make_cache_key(request_id)
        cache_key = (self.base_url, self.model, prompt, max_tokens, self.temperature, fields, key)
        temperature = {} if self.temperature is None else {"temperature": self.temperature}
        request = ModelRequest(
            path="/chat/completions",
            body={"model": self.model, **temperature, **fields},
            parse=parse_chat_completion,
            messages=prompt,
            max_tokens=max_tokens,
            role=scope.role,
            request_id=request_id,
            cache_key=None if key is None else cache_key,
            dry_run_reply="word " * max_tokens,
            is_usable=usable,
        )
        try:
            self._send(request, scope)
        finally:
            scope.log_calls(request.calls)
        return Reply(request.calls[-1].reply or "", tuple(request.calls), request.calls[-1].cut_off)

    def _adapt(self, inner: Layer) -> Layer:
        return ChatAdapter(inner, self._capabilities)


def _normalize_message(index: int, message: Mapping[str, str]) -> dict[str, str]:
    has_fields = isinstance(message, Mapping) and message.keys() >= {"role", "content"}
    if not (has_fields and all(isinstance(text, str) for text in message.values())):
        raise InputError(f'messages[{index}] must have a "role" and a "content", and only str values.')
    return {name: replace_surrogates(text) for name, text in message.items()}
