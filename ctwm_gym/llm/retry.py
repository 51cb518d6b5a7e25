"""Repeat a request while its failure may be transient."""

import random
from collections import Counter
from time import sleep

from ctwm_gym.llm.errors import OVERLOADED, ErrorCategory
from ctwm_gym.llm.request import Layer, ModelRequest, ModelResponse

_INITIAL_BACKOFF = 0.5
_MAX_BACKOFF = 30.0
_MAX_RETRY_AFTER = 120.0
_MAX_SCHEDULED_RETRIES = 40
"""For a rate limit with a Retry-After header. Under concurrency, a long prompt often loses its slot to short ones."""
_jitter = random.Random()


class Retry:
    """The layer that retries with exponential backoff, or after the delay that the server requests."""

    def __init__(self, inner: Layer) -> None:
        self._inner = inner

    def send(self, request: ModelRequest) -> ModelResponse:
        retry_counts: Counter[ErrorCategory] = Counter()
        while (category := (response := self._inner.send(request)).category) is not None:
            delay, max_retries = response.retry_after, category.max_retries
            if delay is None:
                delay = min(_INITIAL_BACKOFF * 2 ** retry_counts[category], _MAX_BACKOFF)
            elif category is OVERLOADED:
                max_retries = _MAX_SCHEDULED_RETRIES
            if retry_counts[category] >= max_retries or delay > _MAX_RETRY_AFTER:
                break
            retry_counts[category] += 1
            sleep(delay * _jitter.uniform(1, 1.25))  # The jitter spreads out the retries of concurrent episodes.
        return response
