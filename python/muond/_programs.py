"""The commands `muond` and `muonctl` of the binary wheel, which become the programs in it."""

import os
import signal
import sys

FOLDER = os.path.join(os.path.dirname(__file__), "bin")


def environment() -> dict[str, str]:
    """Workers will use the PyTorch of this interpreter."""
    return {**os.environ, "MUOND_PYTHON": sys.executable}


def _become(name: str) -> None:
    # Python ignores these two, and a program that it becomes would too.
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored, signal.SIG_DFL)
    os.execve(os.path.join(FOLDER, name), [name, *sys.argv[1:]], environment())


def muond() -> None:
    _become("muond")


def muonctl() -> None:
    _become("muonctl")
