"""The entries of the daemon's cache of tokens and downloads.

server/runs/tools/token_cache.cpp takes the same locks, and removes the entries that no run names.
"""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def using(entry: Path) -> Iterator[None]:
    """The time of the lock's file is that of the entry's last use."""
    entry.parent.mkdir(parents=True, exist_ok=True)
    path = entry.with_name(f".{entry.name}.lock")
    while True:
        with path.open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            # Whoever held the lock may have removed the entry, and the lock's file with it.
            if os.fstat(lock.fileno()).st_nlink > 0:
                path.touch()
                yield
                return


@contextlib.contextmanager
def filling(entry: Path) -> Iterator[Path]:
    """Within `using`: an empty folder, which becomes the entry unless an exception is raised."""
    staging = entry.with_name(f".{entry.name}.partial")
    for stale in (staging, entry):
        shutil.rmtree(stale, ignore_errors=True)
    staging.mkdir()
    try:
        yield staging
        staging.rename(entry)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
