"""The tables of a history: NumPy record arrays that grow at the end, and the fields of their rows."""

from typing import Any

import numpy as np

from ctwm_gym.compilation import Array

_INITIAL_CAPACITY = 64


def make_dtype(integers: str, flags: str = "", long_integers: str = "", **arrays: int) -> np.dtype[np.void]:
    """Return the dtype of a row with the named fields. `arrays` are of integers, and have the given lengths."""
    fields: list[Any] = [(name, np.int64) for name in long_integers.split()]
    fields += [(name, np.int32, (length,)) for name, length in arrays.items()]
    fields += [(name, np.int32) for name in integers.split()] + [(name, np.bool_) for name in flags.split()]
    return np.dtype(fields, align=True)


class Table:
    """Rows of one dtype, with amortized constant cost for each appended row."""

    def __init__(self, dtype: np.dtype[np.void]) -> None:
        self._buffer = np.zeros(_INITIAL_CAPACITY, dtype)
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, name: str) -> Array:
        """Return a writable view of a column, which is valid until the next `extend`."""
        return self._buffer[name][: self._length]

    @property
    def rows(self) -> Array:
        """A writable view of all rows, which is valid until the next `extend`."""
        return self._buffer[: self._length]

    def extend(self, row_count: int, **values: Any) -> None:
        """Append `row_count` rows. Each of `values` is broadcast to them, and the other fields are 0."""
        start = self._length
        self._length += row_count
        if self._length > len(self._buffer):
            buffer, self._buffer = self._buffer, np.zeros(2 * self._length, self._buffer.dtype)
            self._buffer.view(np.uint8)[: buffer.nbytes] = buffer.view(np.uint8)  # Copying by field is slow.
        rows = self._buffer[start : self._length]
        for name, value in values.items():
            rows[name] = value
