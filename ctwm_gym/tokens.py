"""Counting tokens: an offline estimate, or exactly with a tokenizer."""

import re
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path

from ctwm_gym.errors import InputError, import_extra

TokenCounter = Callable[[str], int]
Tokenizer = str | TokenCounter | None

# Each match is one token. Calibrated against the tokenizers of SmolLM2 and GPT-2.
_TOKEN_PATTERN = re.compile(
    r"""
    (?: (?<![A-Za-z0-9]) | ['>\#*(-] ) (?: [a-z]{1,8} | [A-Z](?![A-Z])[a-z]{0,7} )  # The start of a word.
    | (?<![0-9]) [A-Za-z][a-z]{2,7} (?![0-9])  # Its continuation, or a camelCase component.
    | [A-Z]{2} | [a-z]{2} | [A-Za-z]  # Capitals, and the letters of a random identifier.
    | (?<![0-9]) (?<![A-Za-z0-9]{2}) [0-9]{1,3}  # The start of a number. Further digits count singly.
    | [!-/:-@\[-`{-~]{1,3} | \n{1,4} | [ ]{2,16}
    | (?=[\u2e80-\U0010ffff])  # An empty match: CJK characters and emoji count twice.
    | [^ ]
    """,
    re.VERBOSE,
)
_MIN_COMPILED_LENGTH = 8000
"""In characters. A text of this length is estimated by compiled code."""
_MIN_LOADED_LENGTH = 200
"""The same limit once that code is loaded, which takes longer than thousands of short texts."""
_JOIN_CONTEXT_LENGTH = 64
"""In characters. Joining two texts changes no token further from their boundary than this."""
_GPT2 = "openai-community/gpt2"


def estimate_tokens(text: str) -> int:
    """An estimate that needs no vocabulary. Pass a tokenizer where the count must be exact."""
    if len(text) >= _MIN_LOADED_LENGTH and (
        len(text) >= _MIN_COMPILED_LENGTH or "ctwm_gym._token_scanner" in sys.modules
    ):
        return estimate_slices(text, [len(text)])[0]
    return _TOKEN_PATTERN.subn("", text)[1]


def estimate_slices(text: str, ends: list[int]) -> list[int]:
    """Return the estimated tokens of each of the consecutive slices of `text` that end at the offsets `ends`."""
    from ctwm_gym._token_scanner import count_slices  # Numba is slow to import, and short texts do not need it.

    return count_slices(text, ends)


def make_token_counter(tokenizer: Tokenizer) -> TokenCounter:
    """The counting function for None (the estimate), a tiktoken name, a Hugging Face name or directory, or itself."""
    if tokenizer is None:
        return estimate_tokens
    if isinstance(tokenizer, str):
        return _NamedCounter(tokenizer)
    if not callable(tokenizer):
        raise InputError(f"tokenizer must be a name or a function from text to a count, not {tokenizer!r}.")
    return tokenizer


def count_joined(count: TokenCounter, first: str, first_tokens: int, second: str, second_tokens: int) -> int:
    """The tokens of `first + second`, given those of each, without counting a long text again.

    A real tokenizer's tokens change only near the boundary. A user's function may count in any way, so it gets all.
    """
    if count is not estimate_tokens and not isinstance(count, _NamedCounter):
        return count(first + second)
    end, start = first[-_JOIN_CONTEXT_LENGTH:], second[:_JOIN_CONTEXT_LENGTH]
    return first_tokens + second_tokens + count(end + start) - count(end) - count(start)


class _NamedCounter:
    """Pickles as its name."""

    def __init__(self, name: str) -> None:
        self.name = name
        _load_counter(name)

    def __call__(self, text: str) -> int:
        # A lone surrogate is not UTF-8, which tokenizers need.
        return _load_counter(self.name)(text.encode(errors="replace").decode())


@cache
def _load_counter(name: str) -> TokenCounter:
    on_hub = name == "gpt2" or "/" in name or Path(name).is_dir()
    try:
        return _load_hugging_face(_GPT2 if name == "gpt2" else name) if on_hub else _load_tiktoken(name)
    except ImportError:
        raise
    except Exception as error:  # Both libraries raise bare Exception and their HTTP clients' errors.
        raise InputError(
            f"Cannot load the tokenizer {name!r}: {error}\nPass a tiktoken name (o200k_base), a Hugging Face "
            f"name ({_GPT2}) or a directory with tokenizer.json. A name needs the network once."
        ) from error


def _load_hugging_face(name: str) -> TokenCounter:
    loader = import_extra("tokenizers", "tokenizers").Tokenizer
    local = Path(name, "tokenizer.json")
    encode = (loader.from_file(str(local)) if local.exists() else loader.from_pretrained(name)).compile().encode
    return lambda text: len(encode(text, add_special_tokens=False, padding=None, truncation=None))


def _load_tiktoken(name: str) -> TokenCounter:
    tiktoken = import_extra("tiktoken", "tokenizers")
    known = name in tiktoken.list_encoding_names()
    encoding = tiktoken.get_encoding(name) if known else tiktoken.encoding_for_model(name)
    return lambda text: len(encoding.encode_ordinary(text))
