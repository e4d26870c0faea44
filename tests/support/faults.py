"""Makes a real daemon's and its workers' file calls fail, through tests/faults/shim.cpp."""

import ctypes
import mmap
import os
import shutil
import time
from pathlib import Path

ERRORS = ("EIO", "ESTALE", "EACCES", "ENOSPC")
_TEXTS = ("scope", "spared", "trace", "target", "fatal")
_NUMBERS = ("countdown", "error", "nanoseconds", "failing_until", "failures", "kills_left",
            "only_hangs", "wall_clock_lead_seconds", "step_microseconds")  # fmt: skip


class Control(ctypes.Structure):
    """The shim's struct of that name."""

    _fields_ = [(name, ctypes.c_char * 512) for name in _TEXTS] + [
        (name, ctypes.c_int64) for name in _NUMBERS
    ]

    def fail(self, target, error, occurrence=1, seconds=0):
        """Fails that occurrence of a call, and then all calls for `seconds`."""
        self.error, self.nanoseconds, self.countdown = error, int(seconds * 1e9), occurrence
        self.target = target.encode()

    def fail_all(self, error, seconds):
        self.error, self.failing_until = error, time.monotonic_ns() + int(seconds * 1e9)

    def heal(self):
        self.target, self.failing_until = b"", 0


def with_faults(daemon):
    """Call it before the daemon starts. Only paths in its working folder can fail."""
    file = os.open(daemon.folder / "control", os.O_RDWR | os.O_CREAT)
    os.ftruncate(file, ctypes.sizeof(Control))
    control = Control.from_buffer(mmap.mmap(file, 0))
    os.close(file)
    control.scope = bytes(daemon.folder)
    daemon.env["FAULTS_CONTROL"] = str(daemon.folder / "control")
    # The worker's own build, since under the sanitizers it alone is not instrumented.
    build = Path(shutil.which("muon-worker")).resolve().parents[1]
    daemon.env["LD_PRELOAD"] = str(build / "lib/libfaults.so")
    return control
