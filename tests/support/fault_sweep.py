"""Fails each file call of one scenario in turn, and holds the outcome against a clean one.

./dev exec python -m support.fault_sweep [--sample N] [--seed N] [--match TEXT] [--part K/N]
"""

import argparse
import errno
import json
import random
import time
import traceback
from collections import Counter
from typing import NamedTuple

from support.daemon import TINY_JOB, changed, eventually, temporary_daemon
from support.faults import ERRORS, with_faults

SEVERAL_SECONDS = 3
JOB = changed(
    TINY_JOB,
    {
        "model.num_hidden_layers": 1,
        "data.train": "data/*.txt",
        "data.validation_fraction": 0.002,
        "training.steps": 8,
        "training.batch_size": 4,
        "training.stats_every": 4,
        "checkpoint": {"every": 2, "keep": 2},
        "resources.ranks": 2,
    },
)
# Its data lies outside the folder in which calls fail.
BYSTANDER = changed(TINY_JOB, {"data.train": __file__, "training.steps": 10**6})


class Case(NamedTuple):
    call: str
    occurrence: int
    error: str
    seconds: int


class Scenario:
    """Submit, save, kill, restart, pause, a new daemon, resume, fork and export."""

    def __init__(self, daemon):
        self.daemon, self.control = daemon, with_faults(daemon)
        self.repeats = self.resumes = 0

    def ctl(self, *words):
        """A command that the fault hits must say so, and must work once the fault has passed."""
        while True:
            before = self.control.failures
            result = self.daemon.ctl(*words, status=None)
            if result.returncode == 0:
                return result.stdout.strip()
            assert self.control.failures > before, f"{words} failed by itself: {result.stderr}"
            assert result.stderr.startswith(("muonctl: ", "\nmuonctl: ")), result.stderr
            self.repeats += 1
            eventually(lambda: time.monotonic_ns() > self.control.failing_until)

    def settled(self, run_id, *until):
        def stopped():
            run = json.loads(self.ctl("inspect", run_id, "--json"))
            return run["state"] in ("paused", "succeeded", "failed") and run

        run = eventually(stopped, f"run {run_id}")
        if run["state"] == "failed":
            self.resumes += 1
            assert self.resumes == 1, run["error"]
            self.ctl("resume", run_id, *until)
            return self.settled(run_id)
        return run

    def play(self, case=None):
        daemon, control = self.daemon, self.control
        (daemon.folder / "data").mkdir()
        text = (daemon.folder / "text.txt").read_text()
        (daemon.folder / "data/a.txt").write_text(text[:9000])
        (daemon.folder / "data/b.txt").write_text(text[9000:])
        bystander = daemon.submit(BYSTANDER)
        control.spared, control.step_microseconds = bystander.encode(), 100_000
        daemon.training(bystander)

        control.fatal, control.kills_left = b".saving-4-", 1
        if case:
            control.fail(case.call, getattr(errno, case.error), case.occurrence, case.seconds)
        else:
            (daemon.folder / "trace").touch()
            control.trace = bytes(daemon.folder / "trace")
        run_id = self.ctl("submit", daemon.write(JOB), "--until=5", "--request-id=first")
        self.settled(run_id, "--until=5")
        self.ctl("shutdown")
        self.ctl("resume", run_id)
        run = self.settled(run_id)
        fork = self.settled(self.ctl("fork", run_id, "--step=6", "--set=resources.ranks=1"))
        exported = daemon.folder / "exported"
        self.ctl("export", fork["id"], exported)
        control.heal()
        control.trace = b""

        beside = daemon.json("inspect", bystander)
        assert (beside["state"], beside["restarts"], beside["warnings"]) == ("running", 0, [])
        assert len(daemon.json("list")["runs"]) == 3
        daemon.ctl("verify", run_id)
        stats = daemon.ctl("metrics", run_id, "--parameters").stdout
        weights = (exported / "model.safetensors").read_bytes()
        return daemon.trajectory(run), daemon.trajectory(fork), stats, weights


def clean_run():
    """The clean outcome, and how often each call was made."""
    with temporary_daemon() as daemon:
        scenario = Scenario(daemon)
        outcome = scenario.play()
        assert scenario.control.kills_left < 1, "no rank was killed"
        assert [row[0] for row in outcome[0][1]] == list(range(1, 9))
        calls = (daemon.folder / "trace").read_text().split(";")[:-1]
        return outcome, Counter(call + ";" for call in calls)


def cases_of(calls, seed):
    """Every case, in a random order in which each kind of call comes before any is repeated."""
    draw, ranked = random.Random(seed), []
    for call, count in sorted(calls.items()):
        own = [
            Case(call, occurrence, error, seconds)
            for occurrence in range(1, count + 1)
            for error in ERRORS
            for seconds in (0, SEVERAL_SECONDS)
        ]
        draw.shuffle(own)
        ranked += [(turn, draw.random(), case) for turn, case in enumerate(own)]
    return [case for *_, case in sorted(ranked)]


def try_case(case, clean):
    """Returns how it ended. Polling varies, so a late occurrence of a call may not come."""
    with temporary_daemon() as daemon:
        scenario = Scenario(daemon)
        try:
            assert scenario.play(case) == clean, f"{case} changed the outcome"
        finally:
            scenario.control.heal()
    if scenario.control.failures == 0:
        return "not reached"
    if scenario.resumes:
        return "after one resume"
    return "after a repeated command" if scenario.repeats else "by itself"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sample", type=int, help="only this many cases")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--match", default="", help="only calls whose name has this text")
    parser.add_argument("--part", default="1/1", help="K/N: every Nth case, from the Kth")
    arguments = parser.parse_args()
    clean, calls = clean_run()
    cases = [case for case in cases_of(calls, arguments.seed) if arguments.match in case.call]
    print(f"{calls.total()} calls of {len(calls)} kinds; {len(cases)} cases", flush=True)
    part, parts = map(int, arguments.part.split("/"))
    endings = Counter()
    for case in cases[part - 1 : arguments.sample : parts]:
        try:
            ending = try_case(case, clean)
        except AssertionError:
            traceback.print_exc()
            ending = "FAILED"
        endings[ending] += 1
        print(f"{ending}: {case}", flush=True)
    print(dict(endings))
    return 1 if endings["FAILED"] else 0


if __name__ == "__main__":
    raise SystemExit(main())
