"""What the optimizer tells its user."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from muond.optim.routes import Parameter, warn
from muond.optim.settings import Settings
from muond.torch._members import Member
from muond.torch._session import Outcome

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
    # The factor on its group's rate, and its decay.
    lr_scale: float
    weight_decay: float


def route_of(route: Parameter, settings: Settings, method: Callable[[int, int], str]) -> Route:
    matrices: list[Matrix] = []
    for rows, count in route.runs():
        scale = route.scale(settings, rows)
        matrices += [Matrix(rows, route.cols, scale, method(rows, route.cols))] * count
    known = route.name, route.described.aliases, route.shape, route.to, route.reason
    return Route(*known, tuple(matrices), route.lr_scale, route.decay(settings))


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

    def __init__(self, stats_every: int) -> None:
        self.last_step: Step | None = None
        self.health: dict[str, dict[str, float]] = {}
        self._stats_every = stats_every
        self._skipped_in_a_row = 0
        self._warned: set[str] = set()

    def measures(self, step: int) -> bool:
        return self._stats_every > 0 and (step % self._stats_every == 0 or not self.health)

    def take_in(
        self, outcome: Outcome, members: Sequence[Member], step: int, may_overflow: bool
    ) -> None:
        non_finite = tuple(members[index].name for index in outcome.non_finite)
        self.last_step = Step(outcome.grad_norm, outcome.clip_factor, non_finite)
        if outcome.health:
            self.health = {}
        for stats in sorted(outcome.health, key=lambda stats: stats["parameter"]):
            if stats["weight_rms"] > 0:
                stats["update_ratio"] = stats["update_rms"] / stats["weight_rms"]
            name = members[stats.pop("parameter")].name
            self.health[name] = {"step": step} | {k: v for k, v in stats.items() if v is not None}
        for name in (members[index].name for index in outcome.collapsed):
            self.warn_once(f"the gradient of {name} is so small that eps shrinks its update")
        if outcome.apart is not None:
            self.warn_once(
                "the ranks have had different gradients, which it does not add up, so each now "
                "updates its own weights and orthogonalizes every matrix itself"
            )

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
