"""A client of the daemon's gRPC service."""

import builtins
import codecs
import json
import os
import sys
import uuid
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from muond.client import _requests as requests
from muond.client._connection import Connection, Deadline
from muond.client._requests import Job, Settings
from muond.errors import MuondError
from muond.v1 import coordinator_pb2 as messages
from muond.v1.coordinator_pb2 import Sweep
from muond.v1.explanation_pb2 import Explanation
from muond.v1.plan_pb2 import Plan
from muond.v1.run_pb2 import Checkpoint, Evaluation, ParameterStats, Run, StepMetrics, TextSamples

Place = str | os.PathLike[str]
Runs = Iterable[Run | str] | Run | Sweep | str


def _id(thing: Run | Sweep | str) -> str:
    return thing if isinstance(thing, str) else thing.id


def _about(run: Run | str) -> messages.RunRequest:
    return messages.RunRequest(run=_id(run))


def _place(given: Place) -> str:
    text = os.fspath(given)
    return os.path.abspath(text) if text and "://" not in text else text


def _raise_any(problems: Iterable[str]) -> None:
    if text := "; ".join(problems):
        raise MuondError("FAILED_PRECONDITION", text)


def _flags(**given: object) -> list[str]:
    return [
        f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
        for name, value in given.items()
        if value is not None and value is not False
    ]


class Client:
    """Finds the daemon as muonctl does, from the same variables, unless it is given an `address`.

    A job is a file's path or a dict, and `set` has dotted keys, as `--set` does. A run is a `Run`,
    an id or a unique name. Calls return the service's own messages, which `muond.table` turns into
    columns, and raise `MuondError`. They wait across a restart of the daemon.

    `timeout` limits each call, in seconds. Calls that wait for runs have their own instead.
    """

    def __init__(
        self,
        address: str | None = None,
        token: str | None = None,
        tls_ca: Place | None = None,
        timeout: float | None = None,
    ) -> None:
        self._connection, self._timeout = Connection(address, token, tls_ca), timeout

    def submit(
        self,
        job: Job,
        set: Settings | None = None,
        until: int | None = None,
        request_id: str | None = None,
    ) -> Run:
        request = messages.SubmitRunRequest(
            job=requests.source(job, set),
            until_step=until,
            request_id=request_id or uuid.uuid4().hex,
        )
        return self._run("SubmitRun", request)

    def plan(self, job: Job, set: Settings | None = None, ranks_per_host: int = 0) -> Plan:
        source = requests.source(job, set)
        source.ranks_per_host = ranks_per_host
        plan: Plan = self._call("PlanJob", source)
        return plan

    def resume(self, run: Run | str, set: Settings | None = None, until: int | None = None) -> Run:
        request = messages.ResumeRunRequest(
            run=_id(run), overrides=requests.overrides(set), until_step=until
        )
        return self._run("ResumeRun", request)

    def fork(
        self,
        run: Run | str,
        set: Settings | None = None,
        step: int | None = None,
        until: int | None = None,
        best: bool = False,
        request_id: str | None = None,
    ) -> Run:
        request = messages.ForkRunRequest(
            run=_id(run),
            overrides=requests.overrides(set),
            step=self._best_step(run) if best else step,
            until_step=until,
            request_id=request_id or uuid.uuid4().hex,
        )
        return self._run("ForkRun", request)

    def sweep(
        self,
        job: Job,
        grid: Mapping[str, Iterable[Any]] | None = None,
        *,
        ranges: Mapping[str, tuple[float, float]] | None = None,
        log_ranges: Mapping[str, tuple[float, float]] | None = None,
        draws: int = 0,
        draw_seed: int = 0,
        seeds: Iterable[int] = (),
        set: Settings | None = None,
        request_id: str | None = None,
    ) -> Sweep:
        """Queues all of its runs, or none. `rank` waits for them."""
        request = messages.StartSweepRequest(
            job=requests.source(job, set),
            grid=[f"{key}={requests.joined(values)}" for key, values in (grid or {}).items()],
            ranges=requests.ranges(ranges),
            log_ranges=requests.ranges(log_ranges),
            draws=draws,
            draw_seed=draw_seed,
            seeds=requests.joined(seeds),
            request_id=request_id or uuid.uuid4().hex,
        )
        sweep: Sweep = self._call("StartSweep", request)
        return sweep

    def rank(self, sweep: Sweep | str, wait: bool = False, timeout: float | None = None) -> Sweep:
        request, deadline = messages.GetSweepRequest(sweep=_id(sweep)), Deadline(timeout)
        for candidate in self._call("GetSweep", request).ranking if wait else []:
            for run in candidate.runs:
                self.wait(run, deadline.left())
        ranked: Sweep = self._call("GetSweep", request)
        return ranked

    def get(self, run: Run | str) -> Run:
        return self._run("GetRun", _about(run))

    def list(
        self,
        state: str | None = None,
        labels: Mapping[str, object] | None = None,
        sort: str | None = None,
        reverse: bool = False,
    ) -> builtins.list[Run]:
        """All that are in that state and have those labels, the newest first.

        With `sort`, such as "val_loss", the lowest come first, and runs without a value last.
        With "best", the best by `training.best` do.
        """
        request = messages.ListRunsRequest(
            page_size=1000,
            state=state and state.lower(),
            labels={name: str(value) for name, value in (labels or {}).items()},
            sort=sort,
            reverse=reverse,
        )
        runs: builtins.list[Run] = []
        while True:
            page = self._call("ListRuns", request)
            runs += page.runs
            if not page.next_page_token:
                return runs
            request.page_token = page.next_page_token

    def pause(self, run: Run | str, timeout: float | None = None) -> Run:
        return self.wait(self._run("PauseRun", _about(run)), timeout)

    def cancel(self, run: Run | str) -> Run:
        return self._run("CancelRun", _about(run))

    def delete(self, run: Run | str) -> Run:
        return self._run("DeleteRun", _about(run))

    def pause_all(self, runs: Runs, timeout: float | None = None) -> builtins.list[Run]:
        """Those of `runs` that are live. None starts in the slots that another leaves."""
        asked = self._for_all("PauseRuns", runs)
        deadline = Deadline(timeout)
        return [self.wait(run, deadline.left()) for run in asked]

    def cancel_all(self, runs: Runs) -> builtins.list[Run]:
        """Those of `runs` that have not ended."""
        return self._for_all("CancelRuns", runs)

    def delete_all(self, runs: Runs) -> builtins.list[Run]:
        """Deletes none if one is live."""
        return self._for_all("DeleteRuns", runs)

    def watch(self, run: Run | str, timeout: float | None = None) -> Iterator[Run]:
        """The run as it changes, until it ends or pauses."""
        return self._connection.answers("WatchRun", _about(run), Deadline(timeout))

    def wait(self, run: Run | str, timeout: float | None = None) -> Run:
        """The run once it has ended or paused. Look at its `state`: a failed run raises nothing."""
        for last in self.watch(run, timeout):  # noqa: B007
            pass
        return last

    def metrics(
        self, run: Run | str, after: int = 0, follow: bool = False, timeout: float | None = None
    ) -> Iterator[StepMetrics]:
        request = messages.ReadMetricsRequest(run=_id(run), after_step=after, follow=follow)
        for page in self._connection.answers("ReadMetrics", request, self._until(follow, timeout)):
            for line in page.damaged:
                warnings.warn(line, stacklevel=2)
            for row in page.rows:
                request.after_step = row.step
                yield row

    def parameter_stats(self, run: Run | str, after: int = 0) -> Iterator[ParameterStats]:
        request = messages.ReadMetricsRequest(run=_id(run), after_step=after)
        # After a restart, the rows of one step come again.
        given: builtins.set[str] = builtins.set()
        for row in self._connection.answers("ReadParameterStats", request, self._deadline()):
            if row.step - 1 > request.after_step:
                request.after_step, given = row.step - 1, builtins.set()
            if row.name not in given:
                given.add(row.name)
                yield row

    def samples(self, run: Run | str, after: int = 0) -> Iterator[TextSamples]:
        """The texts of each evaluation."""
        request = messages.ReadMetricsRequest(run=_id(run), after_step=after)
        for row in self._connection.answers("ReadSamples", request, self._deadline()):
            request.after_step = row.step
            yield row

    def logs(
        self, run: Run | str, follow: bool = False, timeout: float | None = None
    ) -> Iterator[str]:
        """What the workers printed, in pieces."""
        request = messages.ReadLogRequest(run=_id(run), follow=follow)
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        for chunk in self._connection.answers("ReadLog", request, self._until(follow, timeout)):
            request.offset += len(chunk.data)
            yield decoder.decode(chunk.data)

    def checkpoint(self, run: Run | str) -> Checkpoint:
        saved: Checkpoint = self._call("CheckpointRun", _about(run))
        return saved

    def verify(self, run: Run | str) -> builtins.list[Checkpoint]:
        """A damaged one has a `problem`."""
        return [*self._call("VerifyRun", _about(run)).checkpoints]

    def evaluate(
        self,
        run: Run | str,
        set: Settings | None = None,
        step: int | None = None,
        best: bool = False,
        ema: bool = False,
    ) -> Evaluation:
        request = messages.EvaluateRunRequest(
            run=_id(run),
            step=self._best_step(run) if best else step,
            overrides=requests.overrides(set),
            ema=ema,
        )
        found: Evaluation = self._call("EvaluateRun", request)
        return found

    def explain(
        self, run: Run | str, step: int | None = None, recompute: bool = False
    ) -> Explanation:
        """A diagnosis of the run, or the samples of a `step`, with `recompute` each one's loss."""
        request = messages.ExplainRunRequest(run=_id(run), step=step, recompute=recompute)
        answers: Iterator[Explanation] = self._connection.answers(
            "ExplainRun", request, self._deadline()
        )
        for found in answers:
            if found.HasField("recomputed") and not found.samples:
                seconds = found.recomputed.expected_seconds
                print(f"recomputing step {step} takes about {seconds:.0f} s", file=sys.stderr)
        return found

    def report(self, run: Run | str, *trackers: str) -> Run:
        """The sending goes on in the background, and the run's `trackers` tell of it."""
        return self._run("ReportRun", messages.ReportRunRequest(run=_id(run), trackers=trackers))

    def backup(
        self, folder: Place = "", without_data: bool = False, prune: bool = False
    ) -> messages.BackupResponse:
        """`folder` may be a URL, and defaults to the daemon's `backup.to`."""
        request = messages.BackupRequest(
            folder=_place(folder), without_data=without_data, prune=prune
        )
        done: messages.BackupResponse = self._call("Backup", request)
        _raise_any(done.failures)
        return done

    def restore(
        self, folder: Place = "", runs: Iterable[str] = (), without_data: bool = False
    ) -> messages.RestoreResponse:
        """It starts no run. Those in `were_live` are the ones to resume."""
        request = messages.RestoreRequest(
            url=_place(folder), runs=runs, without_data=without_data, python=sys.executable
        )
        done: messages.RestoreResponse = self._call("Restore", request)
        _raise_any(done.failures)
        return done

    def status(self) -> messages.DaemonStatus:
        """It has the dashboard's link too."""
        status: messages.DaemonStatus = self._call("GetStatus", messages.GetStatusRequest())
        return status

    def shutdown(self) -> None:
        self._call("Shutdown", messages.ShutdownRequest())

    # The rest is muonctl's own work, and needs that program.

    def export(self, run: Run | str, folder: Place, **flags: object) -> Path:
        """`flags` are those of `muonctl export`, such as `dtype="bf16"` or `adapter=True`."""
        self._muonctl("export", *_flags(**flags), "--", _id(run), os.fspath(folder))
        return Path(folder).absolute()

    def compare(self, *runs: Run | str) -> Any:
        return json.loads(self._muonctl("compare", "--json", "--", *map(_id, runs)))

    def init(
        self,
        job: Place = "job.yaml",
        data: Place | None = None,
        model: Place | None = None,
        **flags: object,
    ) -> Path:
        """Writes a starter job. `model` is `--from`, and `flags` are others, as `full=True`."""
        self._muonctl("init", *_flags(data=data, **{"from": model}, **flags), "--", os.fspath(job))
        return Path(job).absolute()

    def doctor(self) -> Any:
        """The findings, also where one has failed."""
        done = self._connection.muonctl(["doctor", "--json"], self._deadline())
        if not done.stdout:
            raise MuondError("FAILED_PRECONDITION", done.stderr.strip())
        return json.loads(done.stdout)

    def run_here(self, job: Job, set: Settings | None = None) -> bool:
        """As `muonctl run`, which prints to this process's output. Returns whether it succeeded."""
        words = [
            "run",
            *(f"--set={assignment}" for assignment in requests.overrides(set).set),
            "--",
        ]
        path, text = ("-", requests.as_json(job)) if isinstance(job, Mapping) else (job, None)
        done = self._connection.muonctl([*words, os.fspath(path)], Deadline(None), text, shows=True)
        return done.returncode == 0

    def _for_all(self, method: str, runs: Runs) -> builtins.list[Run]:
        request = messages.RunsRequest(skips_settled=True)
        if isinstance(runs, Sweep):
            request.labels["sweep"] = runs.id
        else:
            request.runs.extend(map(_id, [runs] if isinstance(runs, Run | str) else runs))
        response = self._call(method, request)
        _raise_any(response.refusals)
        return [*response.runs]

    def _best_step(self, run: Run | str) -> int:
        found = self.get(run)
        for saved in found.checkpoints:
            if saved.is_best:
                return int(saved.step)
        metric = found.job.training.best.metric or "validation loss"
        raise MuondError("FAILED_PRECONDITION", f"no checkpoint of run {found.id} has a {metric}")

    def _deadline(self) -> Deadline:
        return Deadline(self._timeout)

    def _until(self, follows: bool, timeout: float | None) -> Deadline:
        return Deadline(timeout) if follows or timeout is not None else self._deadline()

    def _call(self, method: str, request: object) -> Any:
        (response,) = self._connection.answers(method, request, self._deadline())
        return response

    def _run(self, method: str, request: object) -> Run:
        run: Run = self._call(method, request)
        return run

    def _muonctl(self, *words: str) -> str:
        done = self._connection.muonctl(words, self._deadline())
        if done.returncode != 0:
            code = "INVALID_ARGUMENT" if done.returncode == 2 else "FAILED_PRECONDITION"
            raise MuondError(code, done.stderr.strip().removeprefix("muonctl: "))
        return done.stdout
