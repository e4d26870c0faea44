"""MLflow. Its server gives each metric's last step, so no step is sent twice."""

import functools
import json
import os
import re
import zlib
from pathlib import Path
from typing import Any

from muond._trackers import Step, facts
from muond.client.tables import state
from muond.v1.run_pb2 import Run

_STATUS = {"succeeded": "FINISHED", "failed": "FAILED", "cancelled": "KILLED"}
_LONGEST_KEY, _LONGEST_VALUE = 250, 6000


@functools.cache
def _client() -> Any:
    # A request that the client repeats by itself could create a run twice.
    os.environ["MLFLOW_HTTP_REQUEST_MAX_RETRIES"] = "0"
    os.environ["MLFLOW_ENABLE_ASYNC_LOGGING"] = "false"
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    import mlflow

    return mlflow.MlflowClient()


@functools.cache
def _key(name: str) -> str:
    """MLflow takes few characters in a name, and only one that is a plain relative path."""
    parts = re.sub(r"[^\w.\- :/]", "_", name)[:_LONGEST_KEY].split("/")
    key = "/".join(part if part.strip(".") else "_" for part in parts).replace("..", "__")
    # Two names must not become one.
    return key if key == name else f"{key[: _LONGEST_KEY - 9]}-{zlib.crc32(name.encode()):08x}"


def _experiment() -> str:
    if given := os.environ.get("MLFLOW_EXPERIMENT_ID"):
        return given
    name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "muond"
    found = _client().get_experiment_by_name(name)
    return str(found.experiment_id if found else _client().create_experiment(name))


def _find(experiment: str, tag: str, value: str) -> Any:
    condition = f"tags.`{tag}` = {json.dumps(value)}"
    found = _client().search_runs([experiment], condition, order_by=["start_time ASC"])
    return found[0] if found else None


def _sweep(experiment: str, run: Run) -> str:
    """The parent run that holds a sweep's runs. It has no work of its own, so it has finished."""
    if found := _find(experiment, "muond.sweep_of_runs", run.sweep.id):
        return str(found.info.run_id)
    tags, start = {"muond.sweep_of_runs": run.sweep.id}, run.created_at.ToMilliseconds()
    made = _client().create_run(experiment, start, tags, f"sweep {run.sweep.id}").info.run_id
    _client().set_terminated(made)
    return str(made)


class Tracker:
    @staticmethod
    def problem() -> str | None:
        # MLflow would otherwise write into the helper's working folder.
        return None if os.environ.get("MLFLOW_TRACKING_URI") else "MLFLOW_TRACKING_URI is not set"

    def __init__(self, run: Run, home: Path) -> None:
        experiment = _experiment()
        found = _find(experiment, "muond.id", run.id)
        if found is None:
            tags = {"muond.id": run.id}
            if run.sweep.id:
                tags |= {"muond.sweep": run.sweep.id, "mlflow.parentRunId": _sweep(experiment, run)}
            start, name = run.created_at.ToMilliseconds(), run.name[:_LONGEST_KEY]
            found = _client().create_run(experiment, start, tags, name)
        self._id = found.info.run_id
        data = _client().get_run(self._id).data
        self._params: dict[str, str] = dict(data.params)
        self._tags: dict[str, str] = dict(data.tags)
        self._last_steps = {metric.key: metric.step for metric in data.to_proto().metrics}
        server = os.environ["MLFLOW_TRACKING_URI"].rstrip("/")
        self.url = f"{server}/#/experiments/{experiment}/runs/{self._id}"

    def _tell(self, run: Run) -> None:
        from mlflow.entities import Param, RunTag

        job = {_key(k): v[:_LONGEST_VALUE] for k, v in facts.dotted(facts.job_of(run))}
        news = {key: value for key, value in job.items() if key not in self._params}
        tags = {_key(k): str(v)[:_LONGEST_VALUE] for k, v in facts.standing_of(run).items()}
        # A parameter cannot change in MLflow, and a resume may change resources and paths.
        for key, value in job.items():
            if self._params.get(key, value) != value or _key(f"now.{key}") in self._tags:
                tags[_key(f"now.{key}")] = value
        _client().log_batch(
            self._id,
            params=[Param(*item) for item in news.items()],
            tags=[RunTag(*item) for item in tags.items()],
        )
        self._params |= news
        self._tags |= tags

    def describe(self, run: Run) -> None:
        self._tell(run)
        _client().update_run(self._id, "RUNNING", run.name[:_LONGEST_KEY])

    def send(self, steps: list[Step]) -> None:
        from mlflow.entities import Metric

        metrics = []
        for step in steps:
            for name, value in step.values.items():
                if step.number > self._last_steps.get(key := _key(name), 0):
                    self._last_steps[key] = step.number
                    metrics.append(Metric(key, value, step.time_ms, step.number))
        # The client sends these in order, a thousand at a time.
        if metrics:
            _client().log_batch(self._id, metrics)

    def end(self, run: Run) -> None:
        self._tell(run)
        if status := _STATUS.get(state(run)):
            _client().set_terminated(self._id, status, run.ended_at.ToMilliseconds())
        else:
            _client().update_run(self._id, "SCHEDULED")

    def abandon(self) -> None:
        """Nothing is held for a run."""
