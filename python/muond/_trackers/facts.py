"""What every tracker is told of a run."""

import json
import math
from collections.abc import Iterable, Iterator
from typing import Any

from google.protobuf.json_format import MessageToDict

from muond.client.tables import as_dict, state
from muond.v1.run_pb2 import ParameterStats, Run, StepMetrics


def _given(value: Any) -> Any:
    """Without the keys that are not set."""
    if isinstance(value, list):
        return [*map(_given, value)]
    if isinstance(value, dict):
        return {key: _given(item) for key, item in value.items() if item not in (None, [], {})}
    return value


def job_of(run: Run) -> dict[str, Any]:
    job: dict[str, Any] = as_dict(run.job)
    for name in ("args", "config"):
        job["model"][name] = MessageToDict(getattr(run.job.model, name))
    return dict(_given(job))


def dotted(block: dict[str, Any], above: str = "") -> Iterator[tuple[str, str]]:
    """As `--set` takes them."""
    for key, value in block.items():
        if isinstance(value, dict):
            yield from dotted(value, f"{above}{key}.")
        else:
            yield above + key, value if isinstance(value, str) else json.dumps(value)


def standing_of(run: Run) -> dict[str, str | float]:
    facts: dict[str, str | float] = {
        "id": run.id,
        "state": state(run),
        "step": run.step,
        "fingerprint": run.fingerprint,
        "restarts": run.restarts,
        "error": run.error,
    }
    if run.forked_from.run:
        facts |= {"forked_from": run.forked_from.run, "forked_at": run.forked_from.step}
    if run.HasField("best"):
        facts |= {f"best_{run.best.metric}": run.best.score, "best_step": run.best.step}
    return {f"muond.{name}": value for name, value in facts.items()}


def _numbers(row: StepMetrics | ParameterStats) -> dict[str, float]:
    fields = as_dict(row)
    fields = fields.pop("scalars", {}) | fields
    del fields["step"]
    return {k: v for k, v in fields.items() if isinstance(v, int | float) and math.isfinite(v)}


def values_of(row: StepMetrics, parameters: Iterable[ParameterStats]) -> dict[str, float]:
    """A parameter's statistic is STATISTIC/PARAMETER, which trackers show as one section each."""
    each = {f"{key}/{p.name}": value for p in parameters for key, value in _numbers(p).items()}
    return each | _numbers(row)
