"""The seam for variants of Muon."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from muond.optim.arrays import Array
from muond.optim.batching import Kind
from muond.optim.settings import Keys


@dataclass
class Batch:
    """Matrices of one kind on their way through a step, as [count, *kind.held] in FP32."""

    # The framework's functions under NumPy's names.
    np: Any
    kind: Kind
    # What goes to Newton-Schulz. A variant may replace it by some of its lines. It then sets
    # `chosen`, a mask that broadcasts, and `put_back`, which undoes that for the update.
    direction: Array
    chosen: Array = None
    put_back: Callable[[Array], Array] = lambda update: update
    # Only for a variant that `reads` them. The weights have decayed.
    gradient: Array = None
    momentum: Array = None
    weight: Array = None
    # The result of Newton-Schulz, once there is one. A variant may replace it.
    update: Array = None
    # A variant may set this to [count, 1] factors on the rate.
    step_factors: Array = None


class Variant(ABC):
    """It may keep one kind of FP32 state. The hooks take that as [count, width], and return it."""

    # The state's name here and in the core, what each of its numbers is for, and their start.
    state: ClassVar[str] = ""
    per: ClassVar[Literal["matrix", "neuron", None]] = None
    start: ClassVar[float] = 0.0
    # Names of a Batch's fields.
    reads: ClassVar[tuple[str, ...]] = ()
    # Whether momentum decays only in the lines that it chooses.
    chooses: ClassVar[bool] = False
    # What is wrong with a weight that it refuses, after its name.
    refusal: ClassVar[str] = ""

    def __init__(self, muon: Keys) -> None:
        self.muon = muon

    @staticmethod
    @abstractmethod
    def is_chosen_by(muon: Keys) -> bool: ...

    def width(self, kind: Kind) -> int:
        return 1 if self.per == "matrix" else kind.rows * kind.cols // kind.neuron_size

    def refuses(self, np: Any, weights: Array) -> Array:
        """Whether it cannot start from these matrices, for its `refusal`."""
        return False

    def before_newton_schulz(self, batch: Batch, state: Array) -> Array:
        return state

    def after_newton_schulz(self, batch: Batch, state: Array) -> Array:
        return state

    def change(self, batch: Batch, step_size: Array) -> Array:
        """The last variant's says what to add to the decayed weights."""
        return batch.update * -step_size
