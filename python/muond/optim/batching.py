"""Cuts parameters into matrices, and batches those of one shape."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from muond.optim.arrays import Array
from muond.optim.routes import Parameter


class Kind(NamedTuple):
    """What the matrices of a batch share. Rows are outputs, whichever way they are held."""

    rows: int
    cols: int
    # They are held as [cols, rows].
    transposed: bool
    # As in a FullRoute.
    neuron_size: int
    neuron_group: int
    scales_as_transposed: bool

    @property
    def held(self) -> tuple[int, int]:
        return (self.cols, self.rows) if self.transposed else (self.rows, self.cols)


class _Run(NamedTuple):
    """Neighbouring matrices of one parameter: their kind, number and place in the batch."""

    kind: Kind
    length: int
    start: int


Batches = Mapping[Kind, Array]


def kinds_of(parameter: Parameter) -> list[tuple[Kind, int]]:
    """Each run of its matrices, with their number."""
    rest = parameter.neuron_size, parameter.neuron_group, parameter.scales_as_transposed
    transposed = _is_stored_transposed(parameter)
    return [(Kind(rows, parameter.cols, transposed, *rest), n) for rows, n in parameter.runs()]


def _is_stored_transposed(parameter: Parameter) -> bool:
    """The iteration commutes with transposing, so such matrices need no reordering."""
    axes, shape = parameter.axes, parameter.shape
    if not axes or parameter.interleaved:
        return False
    stack = next(place for place, axis in enumerate(axes) if axis != place)
    first_output = axes[stack]
    swapped = (*range(stack), *range(first_output, len(shape)), *range(stack, first_output))
    return axes == swapped and set(parameter.matrix_rows) == {math.prod(shape[first_output:])}


class Batching:
    """Moves values between parameters and batches, so that matmuls do not multiply with depth."""

    def __init__(self, np: Any, parameters: Sequence[Parameter]) -> None:
        self._np, self._parameters = np, parameters
        self._sizes: dict[Kind, int] = defaultdict(int)
        self._runs: list[list[_Run]] = []
        for parameter in parameters:
            runs = []
            for kind, length in kinds_of(parameter):
                runs.append(_Run(kind, length, self._sizes[kind]))
                self._sizes[kind] += length
            self._runs.append(runs)

    def stack(self, values: Sequence[Array]) -> Batches:
        """From an array like each parameter to [count, rows, cols] of each kind."""
        pieces = defaultdict(list)
        for parameter, runs, value in zip(self._parameters, self._runs, values, strict=True):
            parts = [value]
            if _needs_rows(parameter, runs):
                rows = [run.length * run.kind.rows for run in runs]
                parts = _cut(self._to_rows(parameter, value), rows)
            for run, part in zip(runs, parts, strict=True):
                pieces[run.kind].append(self._np.reshape(part, (run.length, *run.kind.held)))
        return {kind: self._join(parts) for kind, parts in pieces.items()}

    def unstack(self, batches: Batches) -> list[Array]:
        np, values = self._np, []
        for parameter, runs in zip(self._parameters, self._runs, strict=True):
            parts = [self._part(batches, run) for run in runs]
            if _needs_rows(parameter, runs):
                rows = self._join([np.reshape(part, (-1, parameter.cols)) for part in parts])
                parts = [self._to_stored(parameter, rows)]
            values.append(np.reshape(parts[0], parameter.shape))
        return values

    def stack_numbers(self, vectors: Sequence[Array], width: Callable[[Kind], int]) -> Batches:
        """From a vector for each parameter to [count, width] of each kind."""
        pieces = defaultdict(list)
        for runs, vector in zip(self._runs, vectors, strict=True):
            sizes = [run.length * width(run.kind) for run in runs]
            for run, part in zip(runs, _cut(vector, sizes), strict=True):
                pieces[run.kind].append(self._np.reshape(part, (run.length, -1)))
        return {kind: self._join(parts) for kind, parts in pieces.items()}

    def unstack_numbers(self, batches: Batches) -> list[Array]:
        return [
            self._join([self._np.reshape(self._part(batches, run), (-1,)) for run in runs])
            for runs in self._runs
        ]

    def _part(self, batches: Batches, run: _Run) -> Array:
        whole = batches[run.kind]
        is_all = run.length == self._sizes[run.kind]
        return whole if is_all else whole[run.start : run.start + run.length]

    def _to_rows(self, parameter: Parameter, value: Array) -> Array:
        np = self._np
        if parameter.interleaved:
            value = np.take(value, np.array(_gathered(parameter)), axis=parameter.interleaved_axis)
        value = np.transpose(value, parameter.axes) if parameter.axes else value
        return np.reshape(value, (-1, parameter.cols))

    def _to_stored(self, parameter: Parameter, rows: Array) -> Array:
        np, axes = self._np, parameter.axes
        if not axes:
            return rows
        ordered = np.reshape(rows, [parameter.shape[axis] for axis in axes])
        value = np.transpose(ordered, _inverse(axes))
        if not parameter.interleaved:
            return value
        lines = np.array(_inverse(_gathered(parameter)))
        return np.take(value, lines, axis=parameter.interleaved_axis)

    def _join(self, parts: Sequence[Array]) -> Array:
        return parts[0] if len(parts) == 1 else self._np.concatenate(parts, axis=0)


def _needs_rows(parameter: Parameter, runs: Sequence[_Run]) -> bool:
    return len(runs) > 1 or (bool(parameter.axes) and not runs[0].kind.transposed)


def _gathered(parameter: Parameter) -> list[int]:
    """The stored lines of the interleaved axis, part by part."""
    parts = [part for part, length in enumerate(parameter.interleaved) for _ in range(length)]
    lines = range(parameter.shape[parameter.interleaved_axis])
    return sorted(lines, key=lambda line: parts[line % len(parts)])


def _inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def _cut(array: Array, sizes: Sequence[int]) -> list[Array]:
    if len(sizes) == 1:
        return [array]
    edges = itertools.accumulate(sizes, initial=0)
    return [array[start:end] for start, end in itertools.pairwise(edges)]
