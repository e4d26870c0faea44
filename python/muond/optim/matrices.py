"""How Muon reads a parameter as matrices. It is the twin of core/optim/matrices.cpp."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from itertools import groupby

from muond.optim.settings import Keys, Settings
from muond.parameters import Description, Numbers

_STAY_ON_ADAMW = ("embedding", "head", "router", "table")


@dataclass(frozen=True)
class FullRoute:
    """All that the router decides about a parameter. core/optim/routing.h describes the fields."""

    to: str
    cols: int
    matrix_rows: Numbers = ()
    # The order of the elements, as in core/sharding/element_order.h.
    axes: Numbers = ()
    interleaved_axis: int = 0
    interleaved: Numbers = ()
    neuron_size: int = 1
    neuron_group: int = 0
    scales_as_transposed: bool = False

    def runs(self) -> list[tuple[int, int]]:
        """The row count of neighbouring matrices that have the same, with their number."""
        return [(rows, len(list(same))) for rows, same in groupby(self.matrix_rows)]

    def text(self) -> str:
        """Such as "muon as 3 of 8x8"."""
        cuts = ", ".join(f"{n} of " * (n > 1) + f"{rows}x{self.cols}" for rows, n in self.runs())
        remark = " with its transpose's scale" * self.scales_as_transposed
        return f"{self.to} as {cuts}{remark}" if cuts else self.to

    def encoded(self) -> str:
        """As a saved state holds it, in characters that any file name or key may have."""
        runs = tuple(number for run in self.runs() for number in run)
        values = [runs if f.name == "matrix_rows" else getattr(self, f.name) for f in _NUMBERS]
        lists = (value if isinstance(value, tuple) else (int(value),) for value in values)
        return "_".join([self.to, *("x".join(map(str, numbers)) for numbers in lists)])

    @staticmethod
    def decode(text: str) -> "FullRoute":
        if not re.fullmatch(r"(muon|adamw|adam|frozen)(_[\dx]*){8}", text):
            raise ValueError(f"a saved route is damaged, or of a later release: {text!r:.80}")
        to, *parts = text.split("_")
        (cols,), runs, axes, (axis,), interleaved, (size,), (group,), (scales,) = (
            tuple(map(int, filter(None, part.split("x")))) for part in parts
        )
        pairs = zip(runs[::2], runs[1::2], strict=True)
        rows = tuple(count for count, repeats in pairs for _ in range(repeats))
        return FullRoute(to, cols, rows, axes, axis, interleaved, size, group, bool(scales))


_NUMBERS = fields(FullRoute)[1:]


def are_the_same(some: Sequence[FullRoute], others: Sequence[FullRoute]) -> bool:
    return [full.encoded() for full in some] == [full.encoded() for full in others]


@dataclass(frozen=True)
class _Reading:
    """A tensor's shape, and how matrices lie in it."""

    shape: Numbers
    stack: Numbers
    outputs: Numbers
    inputs: Numbers
    # Its inputs are a filter's channels and places, or whatever `flat` has joined.
    is_flattened: bool = False
    # The description's fused parts apply.
    has_parts: bool = False

    @property
    def order(self) -> Numbers:
        return self.stack + self.outputs + self.inputs

    def size_of(self, axes: Numbers) -> int:
        return math.prod(self.shape[axis] for axis in axes)


def is_routed_by_name(described: Description, settings: Settings) -> bool:
    is_declared = not described.is_inferred and described.role in _STAY_ON_ADAMW
    return settings.conventions.routes_by_name and not is_declared


def is_stack_or_filter(described: Description, settings: Settings) -> bool:
    if len(described.shape) <= 2:
        return False
    reading = _as_described(described, settings)
    return bool(reading.stack) or reading.is_flattened


def as_matrices(described: Description, rule: Keys | None, settings: Settings) -> FullRoute:
    """Raises ValueError, with a message that goes on from the name of what sent it to Muon."""
    name, shape = described.name, described.shape
    if len(shape) < 2:
        raise ValueError(
            f" sends {name} to Muon, but its shape {list(shape)} is not a matrix; send it to "
            "adamw with an earlier rule, or narrow this one"
        )
    if 0 in shape:
        return FullRoute("muon", 1)
    axes, view = rule and rule.axes, (rule and rule.view) or settings.muon.muon_mode
    if described.has_unclear_axes and not (axes or view or is_routed_by_name(described, settings)):
        raise ValueError(
            f": {name} has the shape {list(shape)}, and nothing tells which axes are its outputs; "
            "give it a rule with `to: muon`, and `view: flat` for a convolution or else its axes, "
            "such as `axes: {stack: [0], outputs: [-1]}`"
        )
    if axes:
        reading = _completed(described, axes.stack, axes.outputs)
    else:
        reading = _in_view(_as_described(described, settings), view, settings)

    count, outputs, cols = map(reading.size_of, (reading.stack, reading.outputs, reading.inputs))
    order = _order_of(described, reading)
    parts: Numbers = (outputs,) * count
    if rule and (rule.heads or rule.split):
        if not axes and (count > 1 or reading.is_flattened):
            raise ValueError(f" splits {name}, whose shape {list(shape)} is not one matrix")
        parts = _parts_by_rule(name, rule, outputs) * count
    elif reading.has_parts and described.blocks and not reading.is_flattened:
        parts = _described_parts(described, outputs, count * outputs)
    head, has_own_cuts = described.head_size, rule and (rule.heads or rule.split)
    has_heads = head and reading.has_parts and not reading.is_flattened and not has_own_cuts
    if settings.muon.per_head and has_heads and not any(rows % head for rows in parts):
        parts = (head,) * (count * outputs // head)
    neurons = cols, 0
    if reading.is_flattened:
        *earlier, last = (reading.shape[axis] for axis in reading.inputs)
        neurons = last, earlier[-1] if earlier else 1
    transposes = settings.conventions.scales_layers_as_transposed and described.role == "hidden"
    is_turned = described.is_turned and not axes
    return FullRoute("muon", cols, parts, *order, *neurons, transposes != is_turned)


def _slices(shape: Numbers, outputs_are_last: bool = False) -> _Reading:
    *stack, outputs, inputs = range(len(shape))
    if outputs_are_last:
        outputs, inputs = inputs, outputs
    return _Reading(shape, tuple(stack), (outputs,), (inputs,))


def _completed(described: Description, *lists: Numbers) -> _Reading:
    """From the stack, the outputs and perhaps the inputs."""
    rank = len(described.shape)
    stack, outputs, inputs, *_ = (
        tuple(axis + rank * (axis < 0) for axis in axes) for axes in (*lists, ())
    )
    inputs = inputs or tuple(axis for axis in range(rank) if axis not in stack + outputs)
    if not inputs or sorted(stack + outputs + inputs) != list(range(rank)):
        raise ValueError(
            f": axes must name different axes of {described.name}, whose shape is "
            f"{list(described.shape)}, and leave one for the inputs"
        )
    return _Reading(described.shape, stack, outputs, inputs)


def _as_described(described: Description, settings: Settings) -> _Reading:
    shape = described.shape
    is_declared = not described.is_inferred and described.role == "hidden"
    if settings.conventions.routes_by_name and not is_declared:
        squeezed = tuple(size for size in shape if size != 1)
        reading = _slices(squeezed if len(squeezed) >= 2 else shape)
        return replace(reading, has_parts=not described.is_inferred)
    is_filter = described.role == "convolution" and len(shape) > 2
    if described.outputs:
        reading = _completed(described, described.stack, described.outputs, described.inputs)
    else:
        reading = _completed(described, (), (0,)) if is_filter else _slices(shape)
    return replace(reading, is_flattened=is_filter, has_parts=True)


def _in_view(reading: _Reading, view: str | None, settings: Settings) -> _Reading:
    if view == "slice" and reading.is_flattened and not reading.stack:
        return _slices(reading.shape, reading.outputs[-1] == len(reading.shape) - 1)
    if view != "flat" or not reading.stack:
        return reading
    order = reading.order
    if settings.conventions.routes_by_name:
        return _Reading(reading.shape, (), order[:-1], order[-1:])
    return _Reading(reading.shape, (), order[:1], order[1:], is_flattened=True)


def _order_of(described: Description, reading: _Reading) -> tuple[Numbers, int, Numbers]:
    if reading.has_parts and described.is_interleaved:
        period, outputs = sum(described.blocks), reading.size_of(reading.outputs)
        if len(reading.outputs) != 1 or not period or outputs % period:
            raise ValueError(
                f": the interleaved blocks of {described.name} must fill its one axis of outputs"
            )
        if len(described.blocks) > 1 and outputs > period:
            return reading.order, reading.outputs[0], described.blocks
    long_axes = [axis for axis in reading.order if reading.shape[axis] != 1]
    return () if long_axes == sorted(long_axes) else reading.order, 0, ()


def _described_parts(described: Description, outputs: int, rows: int) -> Numbers:
    parts, period = described.blocks, sum(described.blocks)
    if rows % period:
        raise ValueError(
            f": the blocks {list(parts)} of {described.name} do not add up to its {rows} rows"
        )
    if described.is_interleaved:
        parts = tuple(part * (outputs // period) for part in parts)
    return parts * (rows // sum(parts))


def _parts_by_rule(name: str, rule: Keys, rows: int) -> Numbers:
    if rule.heads and rows % rule.heads:
        raise ValueError(
            f": heads is {rule.heads}, which does not divide the {rows} rows of {name}"
        )
    if not rule.heads and sum(rule.split) != rows:
        raise ValueError(
            f": split {list(rule.split)} adds up to {sum(rule.split)}, but {name} has {rows} rows"
        )
    return (rows // rule.heads,) * rule.heads if rule.heads else tuple(rule.split)
