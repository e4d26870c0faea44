"""What the optimizer tells its user."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

_MOST_SKIPPED_IN_A_ROW = 10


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


class Monitor:
    """Keeps what the core reports of each step, and speaks up. It is the same on all ranks."""

    def __init__(self, names: Sequence[str], stats_every: int) -> None:
        self.last_step: Step | None = None
        self.health: dict[str, dict[str, float]] = {}
        self._names = names
        self._stats_every = stats_every
        self._skipped_in_a_row = 0
        self._warned: set[str] = set()

    def measures(self, step: int) -> bool:
        return self._stats_every > 0 and (step % self._stats_every == 0 or not self.health)

    def take_in(self, report: dict[str, Any], step: int, may_overflow: bool) -> None:
        non_finite = tuple(self._names[index] for index in report["non_finite"])
        self.last_step = Step(report["grad_norm"], report["clip_factor"], non_finite)
        if report["health"]:
            self.health = {}
        for own in report["health"]:
            if own["weight_rms"] > 0:
                own["update_ratio"] = own["update_rms"] / own["weight_rms"]
            name = self._names[own.pop("parameter")]
            self.health[name] = {"step": step} | {k: v for k, v in own.items() if v is not None}
        for name in (self._names[index] for index in report["collapsed"]):
            self.warn_once(f"the gradient of {name} is so small that eps shrinks its update")

        is_fault = bool(non_finite) and not may_overflow
        self._skipped_in_a_row = self._skipped_in_a_row + 1 if is_fault else 0
        if self._skipped_in_a_row >= _MOST_SKIPPED_IN_A_ROW:
            raise FloatingPointError(
                f"the gradient of {non_finite[0]} is not finite, and {self._skipped_in_a_row} "
                "steps in a row have been skipped; the weights are those from before them"
            )
        if is_fault:
            self.warn_once(f"a step was skipped: the gradient of {non_finite[0]} is not finite")

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(f"HybridMuon: {message}", RuntimeWarning, stacklevel=1)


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
