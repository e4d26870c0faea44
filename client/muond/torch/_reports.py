"""What the optimizer tells its user."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby


@dataclass(frozen=True)
class Matrix:
    """One matrix that Muon orthogonalizes, with the factor on its update."""

    rows: int
    cols: int
    scale: float
    method: str


@dataclass(frozen=True)
class Route:
    """How one parameter is trained: `to` is muon, adamw, adam or frozen."""

    name: str
    aliases: tuple[str, ...]
    shape: tuple[int, ...]
    to: str
    reason: str
    matrices: tuple[Matrix, ...]


@dataclass(frozen=True)
class Step:
    """The outcome of a step, which is the same on all ranks."""

    # Before clipping.
    grad_norm: float
    clip_factor: float
    # The parameters whose gradient was not finite. If there is one, the step changed nothing.
    non_finite: tuple[str, ...]


def matrices_text(route: Route) -> str:
    runs = ((matrix, len(list(same))) for matrix, same in groupby(route.matrices))
    return ", ".join(
        f"{f'{count} of ' if count > 1 else ''}{own.rows}x{own.cols} * {own.scale:.4g}"
        for own, count in runs
    )


def table(routes: Iterable[Route]) -> str:
    rows = [("PARAMETER", "SHAPE", "ROUTE", "MATRICES * SCALE", "METHOD", "WHY")]
    for route in routes:
        name = " = ".join((route.name, *route.aliases))
        methods = ", ".join(dict.fromkeys(matrix.method for matrix in route.matrices))
        shape = str(list(route.shape))
        rows.append((name, shape, route.to, matrices_text(route), methods, route.reason))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
