"""What the update needs of a framework."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

# A framework's array, traced or not. It has a static `shape`, slices and Python's operators.
Array = Any


@dataclass(frozen=True)
class Arrays:
    # The framework's functions under NumPy's names.
    np: Any
    # To the type of this name, such as "bfloat16".
    cast: Callable[[Array, str], Array]
    # An einsum of two arrays of one type, with its result in FP32.
    matmul: Callable[[str, Array, Array], Array]


def norms_of(np: Any, matrices: Array) -> Array:
    """As [count, 1, 1]. The core sums squares in FP64, and in FP32 they may overflow or vanish."""
    largest = np.maximum(np.max(np.abs(matrices), axis=(1, 2), keepdims=True), 2.0**-100)
    shrunk = matrices / largest
    return largest * np.sqrt(np.sum(shrunk * shrunk, axis=(1, 2), keepdims=True))
