"""The seam for variants of Muon."""

from abc import ABC, abstractmethod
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
    # Only for a variant that `reads_gradients`.
    gradient: Array = None
    momentum: Array = None
    # The result of Newton-Schulz, once there is one. A variant may replace it.
    update: Array = None
    # A variant may set this to [count, 1] factors on the rate.
    step_factors: Array = None


class Variant(ABC):
    """It keeps one kind of FP32 state. The hooks take that as [count, width], and return it."""

    # The state's name here and in the core, what each of its numbers is for, and their start.
    state: ClassVar[str]
    per: ClassVar[Literal["matrix", "neuron"]]
    start: ClassVar[float] = 0.0
    reads_gradients: ClassVar[bool] = False

    def __init__(self, muon: Keys) -> None:
        self.muon = muon

    @staticmethod
    @abstractmethod
    def is_chosen_by(muon: Keys) -> bool: ...

    def width(self, kind: Kind) -> int:
        return 1 if self.per == "matrix" else kind.rows * kind.cols // kind.neuron_size

    def before_newton_schulz(self, batch: Batch, state: Array) -> Array:
        return state

    def after_newton_schulz(self, batch: Batch, state: Array) -> Array:
        return state
