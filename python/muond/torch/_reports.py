"""What the optimizer tells its user."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from muond.optim.routes import warn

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
    # The factor on its group's rate, and the decay that it starts with.
    lr_scale: float
    weight_decay: float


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
        for stats in report["health"]:
            if stats["weight_rms"] > 0:
                stats["update_ratio"] = stats["update_rms"] / stats["weight_rms"]
            name = self._names[stats.pop("parameter")]
            self.health[name] = {"step": step} | {k: v for k, v in stats.items() if v is not None}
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
            warn(message)
