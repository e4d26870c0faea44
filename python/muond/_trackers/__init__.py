"""Sends runs to MLflow and to Weights & Biases. Each tracker is one module with a `Tracker`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from muond.v1.run_pb2 import Run


@dataclass(frozen=True)
class Step:
    number: int
    # The run's submit, plus its training time so far. It is the same whenever a step is sent.
    time_ms: int
    values: dict[str, float]


class Tracker(Protocol):
    """One run's place in a tracker. It is made anew after any exception.

    Making it finds the tracker's run or creates that, so the tracker itself knows what it has.
    """

    url: str

    def __init__(self, run: Run, home: Path) -> None: ...

    @staticmethod
    def problem() -> str | None:
        """What the daemon's variables lack. It contacts no server."""

    def describe(self, run: Run) -> None:
        """Sends its job, and marks it as live."""

    def send(self, steps: list[Step]) -> None:
        """They come in order, from the run's first. It passes over what the tracker has."""

    def end(self, run: Run) -> None:
        """For a run that has ended or paused. No call follows."""

    def abandon(self) -> None:
        """No call follows."""
