"""Gives each parameter its route, and on the Muon route its matrices."""

import math
import re
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from muond.optim.settings import Muon, Rule, Settings

Shape = tuple[int, ...]

_NAMES_SHOWN = 12
# Flax's and Keras's layers keep no role beside a parameter, but name theirs alike.
_ROLES = {
    "embedding": "embedding",
    "embeddings": "embedding",
    "bias": "bias",
    "scale": "norm weight",
    "gamma": "norm weight",
    "beta": "bias",
}
# Kernels whose outputs take two dimensions: [inputs, heads, size] and [..., inputs, multiplier].
_ATTENTION_INPUT = re.compile(r"(^|\.)(query|key|value)\.kernel$")
_DEPTHWISE = re.compile(r"(^|\.)depthwise_(conv\w*\.)?kernel$")


@dataclass(frozen=True)
class Parameter:
    name: str
    shape: Shape
    to: str
    reason: str
    # On the Muon route, each matrix's row count, and the column count of all. Rows are outputs.
    matrix_rows: tuple[int, ...] = ()
    cols: int = 0
    # Whether each matrix is stored as [cols, rows].
    transposed: bool = False
    # Whether the matrices are blocks of one, cut by a rule's `split` or `heads`.
    cut: bool = False
    # From its rule: the factor on its group's rate, and a decay in place of the group's.
    lr_scale: float = 1.0
    weight_decay: float | None = None


Routes = tuple[Parameter, ...]


def table(routes: Routes, muon: Muon) -> str:
    """What `explain` returns."""

    def matrices(own: Parameter) -> str:
        return ", ".join(
            f"{count} of " * (count > 1) + f"{rows}x{own.cols} * {muon.scale(rows, own.cols):.4g}"
            for rows, count in Counter(own.matrix_rows).items()
        )

    lines = [("PARAMETER", "SHAPE", "ROUTE", "MATRICES * SCALE", "WHY")]
    lines += [(own.name, str(list(own.shape)), own.to, matrices(own), own.reason) for own in routes]
    layout = "".join(f"{{:{max(map(len, column)) + 2}}}" for column in zip(*lines, strict=True))
    return "\n".join(layout.format(*line).rstrip() for line in lines)


def _leaf_of(name: str) -> str:
    first, *others = name.lower().split(".")
    return next((part for part in reversed(others) if not re.fullmatch("[0-9]+", part)), first)


def _without_ones(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _by_deepmd_rules(name: str, shape: Shape) -> tuple[str, str]:
    leaf = _leaf_of(name)
    if leaf == "b" or "bias" in leaf:
        return "adam", "named as a bias"
    for to in ("adam", "adamw"):
        if leaf.startswith(f"{to}_"):
            return to, f"name starts with {to}_"
    rank = len(_without_ones(shape))
    return "adam" if rank < 2 else "muon", f"effective rank {rank}"


def _by_role(name: str, shape: Shape) -> tuple[str, str]:
    if role := _ROLES.get(_leaf_of(name)):
        return "adamw", role
    if len(shape) < 2:
        return "adamw", "fewer than two dimensions"
    return "muon", "kernel" if _leaf_of(name).endswith("kernel") else "two or more dimensions"


def _matrix_shape(name: str, shape: Shape, preset: str) -> Shape:
    """The shape from which Muon's matrices are cut."""
    if preset == "deepmd":
        return _without_ones(shape) if len(_without_ones(shape)) >= 2 else shape
    if len(shape) == 3 and _ATTENTION_INPUT.search(name):
        return shape[0], shape[1] * shape[2]
    if len(shape) >= 3 and _DEPTHWISE.search(name):
        return *shape[:-2], 1, shape[-2] * shape[-1]
    return shape


def _choose(name: str, shape: Shape, settings: Settings) -> tuple[Rule, str]:
    preset = settings.muon.preset
    to, reason = (_by_deepmd_rules if preset == "deepmd" else _by_role)(name, shape)
    is_stack = len(_matrix_shape(name, shape, preset)) > 2
    if to == "muon" and is_stack and settings.muon.muon_mode == "2d":
        to, reason = "adamw", "more than two dimensions, and muon_mode is 2d"
    for index, rule in enumerate(settings.rules):
        if _matches(rule, name):
            return replace(rule, to=rule.to or to), _name_of(rule, index)
    return Rule(name, to), reason


def _matches(rule: Rule, name: str) -> bool:
    # The C library's fnmatch, which jobs use, also takes [^...], and a backslash as an escape.
    def respell(found: re.Match[str]) -> str:
        sign = found[1]
        return "[!" if sign is None else f"[{sign}]" if sign in "*?[" else sign

    return fnmatchcase(name, re.sub(r"\\(.)|\[\^", respell, rule.match))


def _name_of(rule: Rule, index: int) -> str:
    return f'routes[{index}] ("{rule.match}")'


def _blocks(name: str, rows: int, rule: Rule, reason: str) -> tuple[int, ...]:
    if rule.heads:
        if rows % rule.heads:
            raise ValueError(
                f"{reason}: heads is {rule.heads}, which does not divide the {rows} rows of {name}"
            )
        return (rows // rule.heads,) * rule.heads
    if sum(rule.split) != rows:
        raise ValueError(
            f"{reason}: split {list(rule.split)} adds up to {sum(rule.split)}, "
            f"but {name} has {rows} rows"
        )
    return rule.split


def _route_one(name: str, shape: Shape, settings: Settings) -> Parameter:
    rule, reason = _choose(name, shape, settings)
    own = Parameter(
        name, shape, str(rule.to), reason, lr_scale=rule.lr_scale, weight_decay=rule.weight_decay
    )
    if rule.to != "muon":
        return own
    deepmd = settings.muon.preset == "deepmd"
    sizes = _matrix_shape(name, shape, settings.muon.preset)
    if len(sizes) < 2:
        raise ValueError(
            f"{reason} sends {name} to Muon, but its shape {list(shape)} is not a matrix; "
            "send it to adamw with an earlier rule, or narrow this one"
        )
    elements = math.prod(sizes)
    if elements == 0:
        return own

    is_kernel = not deepmd and _leaf_of(name).endswith("kernel")
    view = rule.view or settings.muon.muon_mode or ("flat" if is_kernel else "slice")
    flat = len(sizes) > 2 and view == "flat"
    if not flat:
        stored = sizes[-2:]
    elif deepmd or is_kernel:
        stored = elements // sizes[-1], sizes[-1]
    else:
        stored = sizes[0], elements // sizes[0]
    rows, cols = reversed(stored) if is_kernel else stored
    matrix_rows = (rows,) * (elements // (rows * cols))

    cut = bool(rule.heads or rule.split)
    if cut:
        if len(matrix_rows) > 1 or (flat and not deepmd):
            raise ValueError(f"{reason} splits {name}, whose shape {list(shape)} is not one matrix")
        matrix_rows = _blocks(name, rows, rule, reason)
    return replace(own, matrix_rows=matrix_rows, cols=cols, transposed=is_kernel, cut=cut)


def route(shapes: Sequence[tuple[str, Shape]], settings: Settings) -> Routes:
    """Raises ValueError, with the names, for a rule that matches nothing or cannot apply."""
    names = [name for name, _ in shapes]
    if not names:
        raise ValueError("there are no parameters")
    taken: set[str] = set()
    for index, rule in enumerate(settings.rules):
        matched = {name for name in names if _matches(rule, name)}
        if not matched:
            shown = ", ".join(names[:_NAMES_SHOWN] + ["..."] * (len(names) > _NAMES_SHOWN))
            raise ValueError(
                f"{_name_of(rule, index)} matches no parameter; "
                f"it must match a whole name, such as {shown}"
            )
        if matched <= taken:
            warnings.warn(
                f"HybridMuon: {_name_of(rule, index)} has no effect, since earlier rules take all "
                "that it matches; the first match wins, so move it up",
                RuntimeWarning,
                stacklevel=1,
            )
        taken |= matched
    return tuple(_route_one(name, tuple(shape), settings) for name, shape in shapes)
