"""The one configuration of Numba for the text loops. Importing it is slow, so modules import it only on demand."""

from collections.abc import Callable
from typing import Any, cast

import numba
import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]


def compile_function[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` at its first call, and cache the result on disk."""
    return cast(Function, numba.njit(cache=True, error_model="numpy", fastmath=True)(function))


def inline_function[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` as part of each compiled caller."""
    return cast(Function, numba.njit(forceinline=True, error_model="numpy")(function))


def encode_code_points(text: str) -> Array:
    """Return a read-only array of the code points of `text`."""
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)
