"""The daemon's state folder, found as muonctl finds it."""

import os
from pathlib import Path


def home() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state"
    return Path(os.environ.get("MUOND_HOME") or Path(state) / "muond")
