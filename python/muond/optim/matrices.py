"""Cuts parameters into matrices, and batches those of one shape."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from muond.optim.arrays import Array, Arrays
from muond.optim.routing import Parameter


class Kind(NamedTuple):
    """What the matrices of a batch share. Rows are outputs, whichever way they are held."""

    rows: int
    cols: int
    transposed: bool

    @property
    def held(self) -> tuple[int, int]:
        return (self.cols, self.rows) if self.transposed else (self.rows, self.cols)


class _Run(NamedTuple):
    """Neighbouring matrices of one parameter: their kind, number and place in the batch."""

    kind: Kind
    length: int
    start: int


Batches = Mapping[Kind, Array]


class Batching:
    """Moves values between parameters and batches, so that matmuls do not multiply with depth."""

    def __init__(self, arrays: Arrays, parameters: Sequence[Parameter]) -> None:
        self._np, self._parameters = arrays.np, parameters
        self._sizes: dict[Kind, int] = defaultdict(int)
        self._runs: list[list[_Run]] = []
        for parameter in parameters:
            runs = []
            for rows, same in itertools.groupby(parameter.matrix_rows):
                # The iteration commutes with transposing, so only cutting needs the rows first.
                kind = Kind(rows, parameter.cols, parameter.transposed and not parameter.cut)
                runs.append(_Run(kind, len(list(same)), self._sizes[kind]))
                self._sizes[kind] += runs[-1].length
            self._runs.append(runs)

    def stack(self, values: Sequence[Array]) -> Batches:
        """From an array like each parameter to [count, rows, cols] of each kind."""
        pieces = defaultdict(list)
        for parameter, runs, value in zip(self._parameters, self._runs, values, strict=True):
            parts = [value]
            if parameter.cut:
                parts = _cut(
                    self._rows_first(parameter, value), [r.length * r.kind.rows for r in runs]
                )
            for run, part in zip(runs, parts, strict=True):
                pieces[run.kind].append(self._np.reshape(part, (run.length, *run.kind.held)))
        return {kind: self._join(parts) for kind, parts in pieces.items()}

    def unstack(self, batches: Batches) -> list[Array]:
        np, values = self._np, []
        for parameter, parts in zip(self._parameters, self._parts(batches), strict=True):
            whole = parts[0]
            if parameter.cut:
                whole = self._join([np.reshape(part, (-1, parameter.cols)) for part in parts])
                whole = np.transpose(whole) if parameter.transposed else whole
            values.append(np.reshape(whole, parameter.shape))
        return values

    def stack_numbers(self, vectors: Sequence[Array]) -> Batches:
        """The same for a number per matrix."""
        pieces = defaultdict(list)
        for runs, vector in zip(self._runs, vectors, strict=True):
            for run, part in zip(runs, _cut(vector, [run.length for run in runs]), strict=True):
                pieces[run.kind].append(part)
        return {kind: self._join(parts) for kind, parts in pieces.items()}

    def unstack_numbers(self, batches: Batches) -> list[Array]:
        return [self._join(parts) for parts in self._parts(batches)]

    def _parts(self, batches: Batches) -> list[list[Array]]:
        def part(run: _Run) -> Array:
            whole = batches[run.kind]
            is_all = run.length == self._sizes[run.kind]
            return whole if is_all else whole[run.start : run.start + run.length]

        return [[part(run) for run in runs] for runs in self._runs]

    def _rows_first(self, parameter: Parameter, value: Array) -> Array:
        if parameter.transposed:
            return self._np.transpose(self._np.reshape(value, (parameter.cols, -1)))
        return self._np.reshape(value, (-1, parameter.cols))

    def _join(self, parts: Sequence[Array]) -> Array:
        return parts[0] if len(parts) == 1 else self._np.concatenate(parts, axis=0)


def _cut(array: Array, sizes: Sequence[int]) -> list[Array]:
    if len(sizes) == 1:
        return [array]
    edges = itertools.accumulate(sizes, initial=0)
    return [array[start:end] for start, end in itertools.pairwise(edges)]
