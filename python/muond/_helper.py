"""What the daemon's helpers in Python share. proto/muond/v1/helper.proto has their requests."""

import os
import re
import time
from pathlib import Path

_SECRET_NAMES = re.compile("KEY|TOKEN|SECRET|PASSWORD|CREDENTIAL|CONNECTION_STRING", re.IGNORECASE)
_SHORTEST_SECRET = 6


class Progress:
    """Keeps one line in the helper's folder for whoever waits."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._last_told = folder, 0.0

    def tell(self, line: str) -> None:
        self._last_told = time.monotonic()
        (self._folder / "next").write_text(line + "\n", "utf-8", "replace")
        (self._folder / "next").replace(self._folder / "progress")

    def tell_often(self, line: str) -> None:
        if time.monotonic() - self._last_told > 0.2:
            self.tell(line)


def without_secrets(text: str) -> str:
    """Clients quote addresses and requests in their errors, which end in logs and runs' folders."""
    for name, value in os.environ.items():
        if _SECRET_NAMES.search(name) and len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, f"${name}")
    return re.sub(r"(://)[^/\s]*@", r"\1", re.sub(r"\?\S*=\S*", "", text))


def cause_of(error: BaseException) -> str:
    """One line. Some libraries' errors have no text but their type."""
    text = without_secrets(" ".join(str(error).split()))
    return text.encode(errors="replace").decode()[:600] or type(error).__name__
