"""A space of arbitrary strings that supports vector environments, and the action names of a `Discrete` space."""

import ctypes
import multiprocessing
from collections.abc import Sequence
from typing import Any

from gymnasium.spaces import Discrete, Text
from gymnasium.vector.utils import create_shared_memory, read_from_shared_memory, write_to_shared_memory

from ctwm_gym.errors import InputError

_SLOT_BYTES = 2**24
_SAMPLE_LENGTH = 16


def map_action_names(space: Discrete[Any], names: Sequence[str] | None) -> dict[int, str]:
    """Map each action of `space` to its entry in `names`, or to its number if `names` is None."""
    numbers = range(int(space.start), int(space.start + space.n))
    texts = list(map(str, numbers if names is None else names))
    if isinstance(names, str) or not len(set(texts)) == len(texts) == len(numbers):
        raise InputError(f"action_names must be {len(numbers)} distinct names, one per action, got {names!r}.")
    return dict(zip(numbers, texts, strict=True))


class AnyText(Text):
    """The space of all strings, including the empty string. Samples are short and alphanumeric."""

    def __init__(self, seed: int | None = None) -> None:
        super().__init__(max_length=_SLOT_BYTES, min_length=0, seed=seed)

    def contains(self, x: Any) -> bool:
        return isinstance(x, str)

    def sample(self, mask: Any = None, probability: Any = None) -> str:
        if mask is None and probability is None:
            mask = (_SAMPLE_LENGTH, None)
        return super().sample(mask, probability)

    @property
    def is_np_flattenable(self) -> bool:
        return False

    def __repr__(self) -> str:
        return "AnyText()"


class _SharedTexts(Sequence[str]):
    """One text for each environment, in shared memory.

    `AsyncVectorEnv` reads shared memory once and then copies the result at each step, so this decodes on copy.
    """

    def __init__(self, n: int, ctx: Any) -> None:
        self._sizes = ctx.RawArray(ctypes.c_int64, n)
        self._slots = [ctx.RawArray(ctypes.c_char, _SLOT_BYTES) for _ in range(n)]

    def __len__(self) -> int:
        return len(self._slots)

    def __getitem__(self, index: Any) -> Any:
        return self._slots[index][: self._sizes[index]].decode(errors="surrogatepass")

    def __setitem__(self, index: int, text: str) -> None:
        data = text.encode(errors="surrogatepass")
        if len(data) > _SLOT_BYTES:
            raise InputError(
                f"An observation of {len(data):,} bytes exceeds the {_SLOT_BYTES:,} of shared memory. "
                'Pass vector_kwargs={"shared_memory": False} to gym.make_vec.'
            )
        self._slots[index].raw = data
        self._sizes[index] = len(data)

    def __deepcopy__(self, memo: dict[int, Any]) -> tuple[str, ...]:
        return tuple(self)


@create_shared_memory.register(AnyText)
def _create_buffer(space: AnyText, n: int = 1, ctx: Any = multiprocessing) -> _SharedTexts:
    return _SharedTexts(n, ctx)


@read_from_shared_memory.register(AnyText)
def _read_buffer(space: AnyText, shared_memory: _SharedTexts, n: int = 1) -> _SharedTexts:
    return shared_memory


@write_to_shared_memory.register(AnyText)
def _write_buffer(space: AnyText, index: int, value: str, shared_memory: _SharedTexts) -> None:
    shared_memory[index] = value
