"""Times the sides of a comparison in turns, since a shared host's speed wanders."""

import contextlib
import json
import statistics
import subprocess
import sys

from support.daemon import ROOT

WARM_UP_STEPS = 2
# The first comes first, so that its memory is measured before any compiler has been loaded.
PEER_FORMS = {"eager": "", "compiled model": "model", "compiled model and Muon": "model muon"}


class Rounds(list):
    """One side's figures, by round."""

    def of(self, key):
        return [own[key] for own in self]

    def median(self, key):
        return statistics.median(self.of(key))


def in_turns(sides, rounds):
    results = [{name: side() for name, side in sides.items()} for _ in range(rounds)]
    return {name: Rounds(own[name] for own in results) for name in sides}


def ratios(first, second, key):
    """Each is between two neighbours in time."""
    return [a / b for a, b in zip(first.of(key), second.of(key), strict=True)]


def spread(values, form=".2f"):
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def report(title, baseline, own, key):
    print(
        f"{title}: {own.median(key):.0f} ms against {baseline.median(key):.0f} ms, "
        f"{spread(ratios(baseline, own, key))} times as fast",
        flush=True,
    )


def ours(daemon, job):
    def measure():
        run = daemon.train(job)
        rows = daemon.metrics(run)[min(WARM_UP_STEPS, run["step"] - 1) :]
        daemon.ctl("delete", run["id"])
        keys = [
            key for key in rows[0] if key.endswith("_ms") or key in ("mfu", "tokens_per_second")
        ]
        peaks = (w["peak_gpu_memory_bytes"] or w["peak_memory_bytes"] for w in run["last_workers"])
        return {"peak_bytes": max(peaks)} | {
            key: statistics.median(row[key] or 0 for row in rows) for key in keys
        }

    return measure


@contextlib.contextmanager
def peer(job, forms=PEER_FORMS):
    """By form, a side that times baseline.py. One process serves them all, and compiles once."""
    steps = max(1, job["training"]["steps"] - WARM_UP_STEPS)
    command = [sys.executable, ROOT / "benchmarks/baseline.py", json.dumps(job), str(steps)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as process:
        # Its start would take a core from the side that goes first.
        process.stdout.readline()

        def measure(form):
            print(PEER_FORMS[form], file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield {form: lambda form=form: measure(form) for form in forms}


def against_peer(title, own_side, job, rounds, forms=PEER_FORMS):
    """Prints the whole step against the peer's fastest form, and returns muond's rounds."""

    def first():
        # The peer may fail, or run out of time as it compiles.
        found = own_side()
        print(f"{title}: a turn of muond's takes {found['step_ms']:.0f} ms a step", flush=True)
        return found

    with peer(job, forms) as sides:
        found = in_turns({"muond": first} | sides, rounds)
    own = found.pop("muond")
    fastest = min(found, key=lambda form: found[form].median("step_ms"))
    report(f"{title}, against the {fastest}", found[fastest], own, "step_ms")
    least = min(min(side.of("peak_bytes")) for side in found.values())
    print(
        "  the peer, ms: " + ", ".join(f"{f} {r.median('step_ms'):.0f}" for f, r in found.items())
    )
    for side in (own, *found.values()):
        for row in side:
            row["passes_ms"] = row["step_ms"] - row["optimizer_ms"]
    passes = min(found.values(), key=lambda side: side.median("passes_ms"))
    report("  without the optimizers", passes, own, "passes_ms")
    update = min(found.values(), key=lambda side: side.median("optimizer_ms"))
    report("  the optimizers alone", update, own, "optimizer_ms")
    print(
        f"  a rank's peak memory: {max(own.of('peak_bytes')) / 1e6:.0f} MB against at least "
        f"{least / 1e6:.0f} MB; mfu {own.median('mfu'):.0%}",
        flush=True,
    )
    return own
