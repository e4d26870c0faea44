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
