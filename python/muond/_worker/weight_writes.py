"""Watches the parameters that some code must leave as they are.

It goes by a few of the values, since a write through `.data` leaves no other trace.
"""

import functools
from collections.abc import Sequence

import torch

from muond._worker.failures import Refusal
from muond._worker.tensors import Weight, differs, spread
from muond.tasks import Step

_sample = functools.partial(spread, most=64)


class WeightWrites:
    """Watches the first call of some code at each step, and at each validation."""

    def __init__(self, weights: Sequence[Weight], problem: str) -> None:
        """`problem` has a place for the name of a weight that was written to."""
        self._weights, self._problem = weights, problem
        self._step: Step | None = None
        self._watched: list[Weight] = []
        self._before: torch.Tensor | None = None
        self._written: torch.Tensor | None = None

    def _values(self) -> torch.Tensor:
        return torch.cat([_sample(weight.parameter) for weight in self._watched])

    def begin(self, step: Step) -> None:
        # A sharded block's weights are empty but while it runs.
        self._watched = self._watched or [w for w in self._weights if w.parameter.numel()]
        self._before = self._values() if step != self._step and self._watched else None
        self._step = step

    def end(self) -> None:
        if self._before is None:
            return
        written = differs(self._values(), self._before)
        self._written = written if self._written is None else self._written | written
        # The host does not wait for a GPU here, so that answer comes at the next save.
        if written.is_cpu:
            self.check()

    def check(self) -> None:
        if self._written is None or not self._written.any():
            return
        names = [w.described.name for w in self._watched for _ in range(len(_sample(w.parameter)))]
        raise Refusal("model.entry", self._problem.format(names[int(self._written.nonzero()[0])]))
