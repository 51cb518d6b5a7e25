"""Token usage, prices and the spending cap."""

import math
import threading
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from msgspec import Struct
from msgspec.structs import astuple

from ctwm_gym.decision import Call, Messages
from ctwm_gym.errors import InputError, check_count
from ctwm_gym.input_cost import CACHE_WRITE_PRICE
from ctwm_gym.io import stored
from ctwm_gym.llm.errors import ModelError, SpendingCapError
from ctwm_gym.llm.request import Layer, ModelRequest, ModelResponse, estimate_prompt_tokens
from ctwm_gym.meter import EpisodeMeter, Meter
from ctwm_gym.tokens import estimate_tokens

_TEMPLATE_TOKENS = 32
"""The allowance for a server's chat template, for each message."""
_ESTIMATE_MARGIN = 1.25
"""The initial bound on the ratio of a server's count to the estimate."""
_ESTIMATE_CACHE_SIZE = 128


class Spent(Struct, frozen=True, omit_defaults=True):
    """The requests that reached a server. Replies from the reply cache are excluded."""

    calls: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    estimated_prompt_tokens: int = 0
    """For requests whose usage is unknown, as after a timeout or a kill. The cap counts these too."""
    estimated_completion_tokens: int = 0
    cached_tokens: int = 0
    """The part of `prompt_tokens` that the server read from its prompt cache."""
    cache_write_tokens: int = 0
    """The part of `prompt_tokens` that the server wrote to its prompt cache."""

    def __add__(self, other: Spent) -> Spent:
        return Spent(*(left + right for left, right in zip(astuple(self), astuple(other), strict=True)))

    def __sub__(self, other: Spent) -> Spent:
        return Spent(*(left - right for left, right in zip(astuple(self), astuple(other), strict=True)))

    @property
    def charged(self) -> tuple[int, int]:
        """The prompt and completion tokens that count against a cap."""
        return (
            self.prompt_tokens + self.estimated_prompt_tokens,
            self.completion_tokens + self.estimated_completion_tokens,
        )

    @classmethod
    def from_call(cls, call: Call) -> Spent:
        """Return the usage of a sent request, with an estimate for what may have been billed but not reported."""
        estimated_prompt = estimated_completion = 0
        if call.error is None or call.billed_up_to is not None:
            if call.prompt_tokens is None:
                estimated_prompt = estimate_prompt_tokens(call.messages)
            if call.completion_tokens is None:
                estimated_completion = call.billed_up_to or estimate_tokens(call.output)
        reported = call.prompt_tokens or 0, call.completion_tokens or 0
        cache_usage = call.cached_tokens or 0, call.cache_write_tokens or 0
        return cls(1, *reported, estimated_prompt, estimated_completion, *cache_usage)


@dataclass(frozen=True)
class Cap:
    """The limit on a run's spending, including all its resumes.

    Attributes:
        tokens: The limit on prompt plus completion tokens.
        cost: The limit on cost, which needs `price`.
        price: The price of a million tokens: (prompt, completion), optionally followed by the prices of cached
            prompt tokens and of cache writes. Those default to 1 and 1.25 times the prompt price.
    """

    tokens: int | None = None
    cost: float | None = None
    price: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        if self.tokens is not None:
            check_count("The cap on tokens", self.tokens)
        if not all(0 <= amount < math.inf for amount in (self.cost or 0, *(self.price or ()))):
            raise InputError(f"cost and price must be finite and >= 0, got cost={self.cost}, price={self.price}.")
        if self.price is not None and not 2 <= len(self.price) <= 4:
            raise InputError(f"price must be prompt,completion[,cached[,cache_write]], got {self.price}.")
        if self.cost is not None and self.price is None:
            raise InputError(f"cost={self.cost} requires the price of a million tokens, as in --price 0.15,0.60.")

    @property
    def is_set(self) -> bool:
        return self.tokens is not None or self.cost is not None

    def compute_cost(self, spent: Spent) -> float | None:
        """Return the cost of `spent`, or None without a price. Estimated tokens get the highest prompt price."""
        if self.price is None:
            return None
        prompt, completion, *cache_prices = self.price
        cached, cache_write = [*cache_prices, *(prompt, CACHE_WRITE_PRICE * prompt)[len(cache_prices) :]]
        return (
            max(spent.prompt_tokens - spent.cached_tokens - spent.cache_write_tokens, 0) * prompt
            + spent.cached_tokens * cached
            + spent.cache_write_tokens * cache_write
            + spent.estimated_prompt_tokens * max(prompt, cached, cache_write)
            + spent.charged[1] * completion
        ) / 1e6

    def allows(self, spent: Spent) -> bool:
        within_tokens = self.tokens is None or sum(spent.charged) <= self.tokens
        return within_tokens and (self.cost is None or (self.compute_cost(spent) or 0) <= self.cost)


class SpendingLimit:
    """The layer that checks with `meters` before each billed request, and reports its usage to them."""

    def __init__(self, inner: Layer, meters: Sequence[Meter], episode: EpisodeMeter | None) -> None:
        self._inner, self._meters, self._episode = inner, meters, episode

    def send(self, request: ModelRequest) -> ModelResponse:
        if self._episode:
            self._episode.check_live(f"this {request.role}'s request to {request.body['model']!r} was not recorded")
        for meter in self._meters:
            meter.before_call(request.messages, request.max_tokens)
        call = Call(messages=request.messages, role=request.role, error="interrupted", billed_up_to=request.max_tokens)
        try:
            response = self._inner.send(request)
            call = response.call
            return response
        finally:
            for meter in reversed(self._meters):
                meter.after_call(call)


class RunStoppingError(ModelError):
    """The run is stopping, for a reason that is reported elsewhere."""


class UsageTracker:
    """The `Meter` of a run. It blocks a request that could exceed `cap`, and logs usage to `path`.

    The log's lines add up to the total. A request is logged with its upper bound before it is sent, and corrected
    afterwards, so one that was in flight when the process was killed still counts.
    """

    def __init__(self, cap: Cap, path: Path | None = None, *, resume: bool = True) -> None:
        history = []
        if path and resume:
            history = _read_usage_log(path)
            stored.truncate_incomplete_line(path)
        self.spent = sum(history, Spent())
        self.write_error: OSError | None = None
        self.cap, self._path = cap, path
        self._condition = threading.Condition()
        self._in_flight: defaultdict[int, list[tuple[Spent, Spent]]] = defaultdict(list)
        """By thread: the worst case and the logged reservation of each request. Requests of one thread may nest."""
        self._is_stopping = self._has_reply = False
        self._max_completion_tokens = max((usage.completion_tokens for usage in history), default=0)
        self._estimate_margin = _ESTIMATE_MARGIN
        # A prompt is estimated before and after its call, and a system message recurs in every call.
        self._estimate_tokens = lru_cache(_ESTIMATE_CACHE_SIZE)(estimate_tokens)

    def stop(self) -> None:
        with self._condition:
            self._is_stopping = True
            self._condition.notify_all()

    def check_running(self) -> None:
        if self.write_error:
            raise self.write_error
        if self._is_stopping:
            raise RunStoppingError("The run was stopped.")

    def before_call(self, messages: Messages, max_tokens: int) -> None:
        """Requests overlap while one token for each byte would fit. Nearer the cap, they are sent one at a time."""
        template_tokens = _TEMPLATE_TOKENS * len(messages)
        byte_count = sum(len(message["content"].encode(errors="replace")) for message in messages)
        estimate = self._estimate_prompt(messages)

        def make_bound(prompt_tokens: float) -> Spent:
            completion_tokens = max(max_tokens, self._max_completion_tokens)
            return Spent(1, 0, 0, math.ceil(prompt_tokens) + template_tokens, completion_tokens)

        with self._condition:
            self._condition.wait_for(lambda: self._is_stopping or self._can_overlap(make_bound(byte_count)))
            self.check_running()
            reservation = make_bound(min(byte_count, self._estimate_margin * estimate))
            if not self.cap.allows(self.spent + reservation):
                raise SpendingCapError(
                    f"The next call could exceed the cap, after {sum(self.spent.charged):,} tokens. "
                    "Raise the cap to continue."
                )
            self._append_to_log(reservation)
            self.check_running()
            self._in_flight[threading.get_ident()].append((make_bound(byte_count), reservation))

    def after_call(self, call: Call) -> None:
        usage = Spent.from_call(call)
        estimate = self._estimate_prompt(call.messages) if self.cap.is_set else 0
        with self._condition:
            own_requests = self._in_flight[threading.get_ident()]
            self._append_to_log(usage - own_requests.pop()[1] if own_requests else usage)
            self.spent += usage
            self._has_reply |= call.error is None
            # Later requests are assumed to be as costly: some servers think beyond max_tokens, or use more tokens.
            self._max_completion_tokens = max(self._max_completion_tokens, usage.completion_tokens)
            if estimate:
                content_tokens = usage.prompt_tokens - _TEMPLATE_TOKENS * len(call.messages)
                self._estimate_margin = max(self._estimate_margin, 1.1 * content_tokens / estimate)
            self._condition.notify_all()

    def _estimate_prompt(self, messages: Messages) -> int:
        return sum(self._estimate_tokens(message["content"]) for message in messages)

    def _can_overlap(self, bound: Spent) -> bool:
        """Under a cap the first request is sent alone, since only a reply shows how much this server bills."""
        thread_id = threading.get_ident()
        others = [worst for owner, requests in self._in_flight.items() if owner != thread_id for worst, _ in requests]
        if not others or not self.cap.is_set:
            return True
        total = Spent(*map(sum, zip(*map(astuple, [*others, self.spent, bound]), strict=True)))
        return self._has_reply and self.cap.allows(total)

    def _append_to_log(self, usage: Spent) -> None:
        if self._path is None or self.write_error:
            return
        try:
            if not self._has_reply:  # A worker on another machine may lack the directory.
                self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("ab") as file:
                file.write(stored.encode_line(usage))
        except OSError as error:  # Raised later, so that a billed reply still reaches the cache.
            self.write_error = error


def read_spending(path: Path) -> Spent:
    return sum(_read_usage_log(path), Spent())


def _read_usage_log(path: Path) -> list[Spent]:
    return [stored.decode_json(line, Spent, path) for line in stored.read_complete_lines(path)]
