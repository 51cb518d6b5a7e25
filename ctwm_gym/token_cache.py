"""Memoization of a token counter, for the texts that a memory counts again at every step."""

import re

from ctwm_gym.tokens import TokenCounter, count_joined, estimate_tokens

_MAX_CACHED_TEXTS = 20_000
_MAX_CACHED_LENGTH = 400
"""In characters, as the other lengths. Longer texts rarely recur."""
_MIN_SPLIT_LENGTH, _MAX_SPLIT_LENGTH = 120, 2000
"""A block of such a length rarely recurs, but most of its lines do. A longer one often extends the previous one."""
_LINE_BREAKS_PATTERN = re.compile(r"(\n\n*)")


def cache_counts(count: TokenCounter) -> TokenCounter:
    """Return a memoized `count`. Its texts are freed with it."""
    return _TokenCountCache(count).__getitem__


def get_uncached_counter(count: TokenCounter) -> TokenCounter:
    """Return the counter that `cache_counts` was given, or `count` itself if it is not memoized."""
    owner = getattr(count, "__self__", None)
    return owner.count if isinstance(owner, _TokenCountCache) else count


class _TokenCountCache(dict[str, int]):
    """Its `__getitem__` is the memoized counter, so a hit runs no Python code."""

    def __init__(self, count: TokenCounter) -> None:
        self.count = count
        self._last_long_text = "", 0

    def __missing__(self, text: str) -> int:
        if len(text) > _MAX_SPLIT_LENGTH:
            return self._count_long_text(text)
        if len(text) > _MIN_SPLIT_LENGTH and self.count is estimate_tokens and "\n" in text.strip("\n"):
            return sum(map(self.__getitem__, _LINE_BREAKS_PATTERN.split(text)))  # The estimate is additive by line.
        if len(text) <= _MIN_SPLIT_LENGTH and self.count is estimate_tokens and " " in text and "  " not in text:
            tokens = sum(map(self.__getitem__, text.split(" ")))  # And by word, since a single space counts nothing.
        else:
            tokens = self.count(text)
        if len(text) <= _MAX_CACHED_LENGTH:
            if len(self) >= _MAX_CACHED_TEXTS:
                self.clear()
            self[text] = tokens
        return tokens

    def __reduce__(self) -> tuple[type[_TokenCountCache], tuple[TokenCounter]]:
        return _TokenCountCache, (self.count,)

    def _count_long_text(self, text: str) -> int:
        """Count only the added lines if `text` extends the last long text."""
        prefix, tokens = self._last_long_text
        if text != prefix:
            if prefix[-1:].strip() and text.startswith(prefix) and text[len(prefix)] == "\n":
                added = text[len(prefix) :]
                tokens = count_joined(self.count, prefix, tokens, added, self.count(added))
            else:
                tokens = self.count(text)
            self._last_long_text = text, tokens
        return tokens
