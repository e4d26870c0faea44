"""Writes Python's values as the daemon's requests take them."""

import json
import os
import re
import shutil
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from muond.errors import MuondError
from muond.v1 import coordinator_pb2 as messages

Job = str | os.PathLike[str] | Mapping[str, Any]
Settings = Mapping[str, Any]


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if getattr(getattr(value, "dtype", None), "kind", None) == "f" and value.ndim == 0:
        # NumPy's shortest digits, or its float32 0.02 would become 0.0199999995.
        return float(str(value))
    if hasattr(value, "tolist") and value.ndim == 0:
        return value.tolist()
    if isinstance(value, Iterable) and not isinstance(value, bytes):
        return list(value)
    raise TypeError(f"a job cannot hold {value!r:.60}, which is a {type(value).__name__}")


def as_json(value: object) -> str:
    return json.dumps(value, default=_plain, ensure_ascii=False)


def as_word(value: object) -> str:
    """Without the quotes that a plain word does not need, since a sweep's runs are named by it."""
    is_plain = isinstance(value, str) and re.fullmatch(r"(?!null)[a-z]\w*", value)
    return str(value) if is_plain else as_json(value)


def joined(values: Iterable[object]) -> str:
    if isinstance(values, str):
        raise TypeError(f"give a list of values, not the text {values!r:.60}")
    return ",".join(map(as_word, values))


def ranges(given: Mapping[str, tuple[float, float]] | None) -> list[str]:
    return [f"{key}={as_json(low)}..{as_json(high)}" for key, (low, high) in (given or {}).items()]


def overrides(settings: Settings | None) -> messages.Overrides:
    assignments = [f"{key}={as_json(value)}" for key, value in (settings or {}).items()]
    python = shutil.which("python") or shutil.which("python3") or sys.executable
    return messages.Overrides(
        set=assignments, directory=os.getcwd(), python=os.path.abspath(python)
    )


def source(job: Job, settings: Settings | None) -> messages.JobSource:
    path = Path("job" if isinstance(job, Mapping) else job).absolute()
    try:
        text = as_json(job) if isinstance(job, Mapping) else path.read_text(encoding="utf-8")
    except UnicodeError:
        raise MuondError("INVALID_ARGUMENT", f"{path} is not UTF-8 text; save it so") from None
    given = overrides(settings)
    return messages.JobSource(yaml=text, path=str(path), overrides=given, python=given.python)
