"""Follows one run, as a client of the daemon, and hands its steps to a tracker."""

import contextlib
import itertools
import os
import time
from pathlib import Path

from google.protobuf import json_format

from muond._helper import cause_of, without_secrets
from muond._trackers import Step, Tracker, facts
from muond.client import Client
from muond.client.tables import state
from muond.errors import MuondError
from muond.v1.run_pb2 import ParameterStats, Run, StepMetrics, TrackerState

# Other runs get their turn after this many.
_STEPS_AT_ONCE = 500
_SECONDS_BETWEEN_LOOKS, _LONGEST_WAIT_SECONDS = 2, 60
_LIVE = ("queued", "starting", "running", "pausing")


class Follower:
    def __init__(
        self, run: str, name: str, kind: type[Tracker], home: Path, client: Client
    ) -> None:
        self._id, self._kind, self._home, self._client = run, kind, home, client
        self._path = home / "runs" / run / f"{name}.json"
        self._state = TrackerState(name=name)
        self._tracker: Tracker | None = None
        self._described = b""
        self._step, self._elapsed_ms = 0, 0.0
        self._next_look, self._wait_seconds = 0.0, 0.0

    def advance(self, ending: str) -> bool:
        """Sends some of what is new, and returns whether more is waiting."""
        is_told = self._path.exists()
        if ending and ending == self._state.ending and is_told:
            return False
        if time.monotonic() < self._next_look and is_told and not (ending and self._tracker):
            return False
        before, has_more = self._state.SerializeToString(), False
        try:
            has_more = self._send_some(ending)
            self._state.problem, self._wait_seconds = "", 0
        # Each tracker's client has errors of its own.
        except Exception as error:
            self.close()
            self._state.problem = cause_of(error)
            self._wait_seconds = min(max(1, 2 * self._wait_seconds), _LONGEST_WAIT_SECONDS)
        pause = self._wait_seconds or (0 if has_more else _SECONDS_BETWEEN_LOOKS)
        self._next_look = time.monotonic() + pause
        if self._state.SerializeToString() != before or not is_told:
            self._write_state()
        return has_more

    def close(self) -> None:
        tracker, self._tracker = self._tracker, None
        if tracker:
            with contextlib.suppress(Exception):
                tracker.abandon()

    def _write_state(self) -> None:
        """A run that has just been deleted has no folder, and a full disk only delays the word."""
        with contextlib.suppress(OSError):
            partial = self._path.with_suffix(".json.new")
            text = json_format.MessageToJson(self._state, preserving_proto_field_name=True)
            partial.write_text(text + "\n")
            os.replace(partial, self._path)

    def _send_some(self, ending: str) -> bool:
        # The state is read before the rows, so that those of a run that has ended are all there.
        run = self._client.get(self._id)
        is_live = state(run) in _LIVE
        if self._tracker is None:
            self._tracker = self._kind(run, self._home)
            self._step, self._elapsed_ms, self._described = 0, 0, b""
            self._state.url, self._state.ending = without_secrets(self._tracker.url), ""
        described = run.job.SerializeToString(deterministic=True) + state(run).encode()
        if described != self._described:
            self._tracker.describe(run)
            self._described = described
        rows = [*itertools.islice(self._client.metrics(run, self._step), _STEPS_AT_ONCE + 1)]
        has_more = len(rows) > _STEPS_AT_ONCE
        # A live run's newest row may yet get the results of an evaluation that was cut short.
        rows = rows[:-1] if has_more or is_live else rows
        if rows:
            if (steps := self._steps_of(run, rows)) is None:
                return True
            self._tracker.send(steps)
            self._state.step = self._step = rows[-1].step
        if ending and not is_live and not has_more:
            self._tracker.end(run)
            self._tracker, self._state.ending = None, ending
        return has_more

    def _steps_of(self, run: Run, rows: list[StepMetrics]) -> list[Step] | None:
        """None if a restart has cut the files meanwhile, which could have cost some statistics."""
        last = rows[-1]
        parameters: dict[int, list[ParameterStats]] = {}
        try:
            for found in self._client.parameter_stats(run, self._step):
                if found.step > last.step:
                    break
                parameters.setdefault(found.step, []).append(found)
        except MuondError as error:
            # A damaged line costs only itself, and is told of after the good ones.
            if error.code != "DATA_LOSS":
                raise
        if next(self._client.metrics(run, last.step - 1), None) != last:
            return None
        steps = []
        for row in rows:
            self._elapsed_ms += row.step_ms
            time_ms = run.created_at.ToMilliseconds() + round(self._elapsed_ms)
            steps.append(
                Step(row.step, time_ms, facts.values_of(row, parameters.get(row.step, [])))
            )
        return steps
