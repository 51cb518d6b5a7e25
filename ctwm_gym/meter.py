"""Attribute each model call to an episode and a role, whoever makes it.

A policy uses `ask_model`, `run_model`, `outside_call` and `report_tokens`. A runner executes each episode inside an
`EpisodeMeter`. A context variable connects them. A new thread does not inherit it, so a client also remembers the
scope in which it was created or obtained.
"""

import os
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar, Token
from typing import Any, Literal, NamedTuple, Protocol, Self

from msgspec import Struct
from msgspec.structs import replace

from ctwm_gym.decision import Call, Messages, Role
from ctwm_gym.errors import InputError, check_count
from ctwm_gym.llm.errors import ModelError, NotRecordedError, RequestError, SpendingCapError


class Reply(NamedTuple):
    """A model's text, and all the calls that were made for it."""

    text: str
    calls: tuple[Call, ...]
    cut_off: bool
    """The reply reached its token limit."""

    @property
    def tool_calls(self) -> tuple[tuple[str, str], ...]:
        """The name and the JSON arguments of each native tool call in the reply."""
        return self.calls[-1].tool_calls if self.calls else ()


class ChatModel(Protocol):
    """A chat model, such as `ctwm_gym.agents.ModelClient`."""

    def complete(
        self,
        messages: Sequence[Mapping[str, str]],
        *,
        max_tokens: int = ...,
        response_format: Mapping[str, Any] | None = ...,
    ) -> Reply:
        """Return the reply to chat messages."""

    def ask(self, prompt: str, *, system: str | None = ..., max_tokens: int = ...) -> str:
        """Return the reply to one prompt, without the model's thinking."""


class Meter(Protocol):
    """Observes billed requests. Cached replies never reach it. Many threads may call it at once."""

    def before_call(self, messages: Messages, max_tokens: int) -> None:
        """Raise `SpendingCapError` to block this request."""

    def after_call(self, call: Call) -> None:
        """Receive each request that was sent, failed or not, in the thread that called `before_call`."""


class Scope(Struct, frozen=True):
    """The context of a model call."""

    role: Role = Role.AGENT
    logs: tuple[CallLog, ...] = ()
    episode: EpisodeMeter | None = None
    model: ChatModel | None = None
    run_ended: threading.Event | None = None
    reported_calls: list[Call] | None = None
    """Inside `outside_call`, the usage that `report_tokens` has received."""

    def log_calls(self, calls: Iterable[Call]) -> None:
        calls = list(calls)
        for log in self.logs:
            log.calls.extend(calls)


_EMPTY_SCOPE = Scope()
_current_scope = ContextVar("ctwm_gym.meter", default=_EMPTY_SCOPE)


class ScopeBound:
    """An object whose model calls belong to the scope that created it, when the calling thread has no episode."""

    _role: Role | None = None

    def __init__(self) -> None:
        self._scope = _current_scope.get()

    def bind_scope(self, role: Role | None = None) -> Self:
        """Return a shallow copy that belongs to the current scope. `role` overrides the role of its calls."""
        scope = _current_scope.get()
        if role is None and not scope.logs:
            return self
        bound = object.__new__(type(self))
        vars(bound).update(vars(self), _scope=scope if scope.logs else self._scope, _role=role or self._role)
        return bound

    def resolve_scope(self) -> Scope:
        """Return the scope of a call that is made now, from this thread."""
        current, bound = _current_scope.get(), self._scope
        scope = next((each for each in (current, bound) if each.episode and each.episode.is_active), None)
        if scope is None:
            if current.run_ended is None and bound.run_ended and not bound.run_ended.is_set():
                raise InputError(
                    "A model client was called from a thread that belongs to no running episode, so its tokens can be "
                    "neither counted nor capped. Create the client in the policy's or agent's __init__."
                )
            scope = current if current.logs or bound.episode else bound
            scope = _EMPTY_SCOPE if scope.episode else scope
        return scope if self._role is None else replace(scope, role=self._role)


class CallLog:
    """Collects the model calls that are made inside its `with` blocks. Logs nest, and each receives every call.

    Args:
        role: The role of those calls. An embedder and a judge keep their own.
    """

    def __init__(self, role: Role) -> None:
        self.calls: list[Call] = []
        self._role = role
        self._tokens: list[Token[Scope]] = []

    def __enter__(self) -> Self:
        outer = _current_scope.get()
        scope = Scope(self._role, (*outer.logs, self), outer.episode, outer.model, outer.run_ended)
        self._tokens.append(_current_scope.set(scope))
        return self

    def __exit__(self, *_: object) -> None:
        _current_scope.reset(self._tokens.pop())

    def pop_calls(self) -> tuple[Call, ...]:
        """Remove and return the collected calls. The attempts of one request are adjacent."""
        if not self.calls:
            return ()
        calls = tuple(self.calls)
        del self.calls[: len(calls)]  # Another thread may have appended more.
        return calls


class EpisodeMeter(CallLog):
    """Caps, caches and collects every model call of one episode. Create the agent and the memory inside it.

    Calls have the memory's role, except inside `agent_log`.

    Args:
        model: What `run_model` returns.
        tracker: Is called before and after each billed request.
        capped: Whether `tracker` has a cap, which cannot be enforced on tokens that are only reported afterwards.
        cache: The directory of replies, for clients that have none of their own.
        cache_scope: The run's id, which finds its replies in a cache of release 0.2.
        key: JSON values that distinguish this episode in the cache, such as its seed.
        recorded: Calls from a journal. A request among them gets the same reply, or fails in the same way.
        mode: The handling of any other request. "live" sends it. "replay" tries the cache, and then raises
            `NotRecordedError`. "dry" returns filler text, in a call that has `billed_up_to` set.
    """

    def __init__(
        self,
        *,
        model: ChatModel | None = None,
        tracker: Meter | None = None,
        capped: bool = False,
        cache: str | os.PathLike[str] | None = None,
        cache_scope: str | None = None,
        key: Sequence[Any] = (),
        recorded: Iterable[Call] = (),
        mode: Literal["live", "replay", "dry"] = "live",
    ) -> None:
        super().__init__(Role.MEMORY)
        self.model, self.tracker, self.capped = model, tracker, capped
        self.cache, self.cache_scope, self.key, self.mode = cache, cache_scope, tuple(key), mode
        self.agent_log = CallLog(Role.AGENT)
        self.is_active = False
        self.outside_errors: list[Exception] = []
        """The exceptions that were raised inside `outside_call`."""
        self._recorded = _group_by_request(recorded)
        self._request_counts: Counter[str] = Counter()
        self._lock = threading.Lock()
        self._error: ModelError | None = None

    def __enter__(self) -> Self:
        super().__enter__()
        scope = _current_scope.get()
        _current_scope.set(replace(scope, episode=self, model=self.model or scope.model))
        self.is_active = True
        return self

    def __exit__(self, *_: object) -> None:
        self.is_active = False
        super().__exit__()

    def record_error[Error: ModelError](self, error: Error) -> Error:
        """Keep the first error that invalidates the episode, since the user's code may catch it."""
        if not isinstance(error, RequestError):
            self._error = self._error or error
        return error

    def raise_recorded_error(self) -> None:
        if self._error is not None:
            raise self._error

    def check_live(self, reason: str) -> None:
        if self.mode != "live":
            message = f"A replay or a dry run calls no model, and {reason}. Run this memory or agent live."
            raise self.record_error(NotRecordedError(message))

    def make_cache_key(self, request_id: str) -> tuple[Any, ...]:
        """Distinguish this request from equal ones earlier in the episode, and from those of other episodes."""
        with self._lock:
            self._request_counts[request_id] += 1
            return (*self.key, self._request_counts[request_id])

    def pop_recorded_calls(self, request_id: str | None) -> list[Call]:
        """Return the attempts of the next recorded occurrence of a request, if there is one."""
        with self._lock:
            occurrences = self._recorded.get(request_id or "")
            return occurrences.popleft() if occurrences else []


def get_current_scope() -> Scope:
    return _current_scope.get()


@contextmanager
def enter_run() -> Iterator[None]:
    """Mark the duration of a run, so that a client that it created cannot be called outside its episodes."""
    run_ended = threading.Event()
    try:
        with _current_scope.set(replace(_current_scope.get(), run_ended=run_ended)):
            yield
    finally:
        run_ended.set()


def run_model() -> ChatModel:
    """Get the model of the current run. The result stays bound to the current episode, so any thread may call it.

    Returns:
        The run's client, or the one given to `use_model`.

    Raises:
        InputError: If there is no such model.
    """
    if (model := _current_scope.get().model) is None:
        raise InputError(
            "This memory or agent needs a model, and the run has none. Pass --model, or in your own loop use "
            "`with ctwm_gym.meter.use_model(ModelClient(...))`. For a thread of your own, call run_model() before "
            "you start it."
        )
    return model.bind_scope() if isinstance(model, ScopeBound) else model


def ask_model(prompt: str, *, system: str | None = None, max_tokens: int = 512) -> str:
    """Send one prompt to the run's model.

    Args:
        prompt: The user message.
        system: The system message.
        max_tokens: The limit of the reply.

    Returns:
        The reply, without the model's thinking.
    """
    return run_model().ask(prompt, system=system, max_tokens=max_tokens)


@contextmanager
def use_model(model: ChatModel) -> Iterator[None]:
    """Set the run's model inside a `with` block, for a loop of your own.

    Args:
        model: What `run_model` returns and `ask_model` calls.
    """
    with _current_scope.set(replace(_current_scope.get(), model=model)):
        yield


@contextmanager
def outside_call(prompt: str, *, max_tokens: int) -> Iterator[None]:
    """Declare a call that another library makes inside a `with` block, so that a cap can block it.

    Call `report_tokens` inside the block. Otherwise the call is charged at its upper bound. An exception from the
    block may be an outage, so in an experiment it leaves the episode pending.

    Args:
        prompt: The text that will be sent.
        max_tokens: The limit of the reply.

    Raises:
        SpendingCapError: If the call could exceed the cap.
        NotRecordedError: In a replay or a dry run, which call no model.
    """
    scope, messages = _current_scope.get(), ({"role": "user", "content": prompt},)
    if episode := scope.episode:
        episode.check_live("a call through another library is not recorded")
        try:
            if episode.tracker:
                episode.tracker.before_call(messages, max_tokens)
        except ModelError as error:
            episode.record_error(error)
            raise
    reported: list[Call] = []
    try:
        with _current_scope.set(replace(scope, reported_calls=reported)):
            yield
    except Exception as error:
        if episode:
            episode.outside_errors.append(error)
        raise
    finally:
        call = Call(messages=messages, billed_up_to=max_tokens)
        if reported:
            prompt_tokens = sum(each.prompt_tokens or 0 for each in reported)
            call = Call(prompt_tokens, sum(each.completion_tokens or 0 for each in reported))
        _charge_call(scope, call)


def report_tokens(prompt_tokens: int, completion_tokens: int) -> None:
    """Count tokens that were spent without `ModelClient`, in the tables and in the run's spending.

    Args:
        prompt_tokens: The server's count of the prompt.
        completion_tokens: The server's count of the reply, including thinking.

    Raises:
        SpendingCapError: If the run has a cap and the call was not declared with `outside_call`.
    """
    scope = _current_scope.get()
    call = Call(check_count("prompt_tokens", prompt_tokens), check_count("completion_tokens", completion_tokens))
    if scope.reported_calls is not None:
        scope.reported_calls.append(call)
        return
    _charge_call(scope, call)
    if episode := scope.episode:
        episode.check_live("a call through another library is not recorded")
        if episode.capped:
            message = (
                "The cap cannot be enforced on tokens that are reported after they were spent. Make the call inside "
                "`with ctwm_gym.meter.outside_call(...)`, or run without a cap."
            )
            raise episode.record_error(SpendingCapError(message))


def _charge_call(scope: Scope, call: Call) -> None:
    call = replace(call, role=scope.role)
    scope.log_calls([call])
    if scope.episode and scope.episode.tracker:
        scope.episode.tracker.after_call(call)


def _group_by_request(calls: Iterable[Call]) -> dict[str, deque[list[Call]]]:
    """Map each request id to its occurrences. An occurrence is the attempts up to a reply or a permanent failure."""
    occurrences: dict[str, deque[list[Call]]] = defaultdict(deque)
    attempts: dict[str, list[Call]] = defaultdict(list)
    for call in calls:
        if call.request is not None:
            attempts[call.request].append(call)
            if call.error is None or call.raised is not None:
                occurrences[call.request].append(attempts.pop(call.request))
    return occurrences
