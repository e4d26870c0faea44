"""The daemon's helper for one tracker. proto/muond/v1/helper.proto has its request."""

import importlib
import importlib.util
import os
import sys
import time
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

from muond._failure import fail
from muond._helper import cause_of
from muond._lifetime import die_with_parent
from muond._trackers import Tracker
from muond._trackers.follower import Follower
from muond.client import Client
from muond.v1.helper_pb2 import HelperRequest


def _usable(name: str) -> type[Tracker]:
    if importlib.util.find_spec(name) is None:
        fail(f"report_to: {sys.executable} has no {name}; install muond[{name}]", "report_to")
    kind: type[Tracker] = importlib.import_module(f"muond._trackers.{name}").Tracker
    if problem := kind.problem():
        fail(
            f"report_to: for the daemon, {problem}. It has the variables that it was started with; "
            "after `muonctl shutdown`, the next one has your shell's, and live runs train on",
            "report_to",
        )
    return kind


def _follow(path: Path, name: str, kind: type[Tracker], home: Path) -> None:
    # The ranks come first.
    os.nice(10)
    # Through a descriptor, since a socket's path holds only 107 bytes.
    client = Client(f"unix:/proc/self/fd/{os.open(home, os.O_PATH)}/muond.sock")
    followers: dict[str, Follower] = {}
    while True:
        runs = HelperRequest.FromString(path.read_bytes()).report.runs
        for run in followers.keys() - runs.keys():
            followers.pop(run).close()
        has_more = False
        for run in sorted(runs):
            if run not in followers:
                followers[run] = Follower(run, name, kind, home, client)
            has_more |= followers[run].advance(runs[run])
        time.sleep(0 if has_more else 0.2)


def main(folder: Path) -> None:
    die_with_parent()
    os.chdir(folder)
    request = HelperRequest.FromString((folder / "request.pb").read_bytes())
    name = request.check_tracker or request.report.tracker
    kind = _usable(name)
    if request.check_tracker:
        (folder / "reply.pb").write_bytes(b"")
        return
    try:
        # The clients print their servers' addresses, passwords included.
        with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere), redirect_stderr(nowhere):
            _follow(folder / "request.pb", name, kind, Path(request.report.home))
    except Exception as error:
        fail(cause_of(error))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
