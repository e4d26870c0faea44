"""Hugging Face's Llama as a Python task on $MUOND_TEST_DEVICE, which has 2 CPU ranks or one GPU.

`step` is against the same eager model in baseline.py. `start` is the time to the first step,
against that of the task's own imports. `memory` is a rank's peak on 4 CPU ranks, sharded and not.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import whole_job
from cpu import WHOLE

from support.daemon import ROOT, changed
from support.device import DEVICE, device_daemon
from support.turns import against_peer, in_turns, ours, spread

ON_A_GPU = {
    "model": whole_job.LLAMA,
    "data.sequence_length": 2048,
    "training.micro_batch_size": 4,
    "training.precision": "bf16",
    "training.stats_every": whole_job.STATS_EVERY,
    "resources": {"ranks": 1, "device": "cuda"},
}
JOB = changed(WHOLE, ON_A_GPU if DEVICE == "cuda" else {})


def as_task(daemon, job):
    arguments = {
        "keys": job["model"],
        "length": job["data"]["sequence_length"],
        "notes": str(daemon.folder / "first-loss.json"),
    }
    entry = f"{ROOT}/tests/support/llama_task.py:build"
    return changed(
        job, {"model": {"type": "python", "entry": entry, "args": arguments}, "data": None}
    )


def step(daemon, rounds):
    side = whole_job.ours if DEVICE == "cuda" else ours
    against_peer("a task's step", side(daemon, as_task(daemon, JOB)), JOB, rounds, ["eager"])


def start(daemon, rounds):
    task = as_task(daemon, changed(JOB, {"training.steps": 10**9}))
    notes = Path(task["model"]["args"]["notes"])
    code = f"import support.llama_task as t, os; t.model_class({JOB['model']}); os._exit(0)"

    def imports():
        began = time.time()
        ranks = range(JOB["resources"]["ranks"])
        for process in [subprocess.Popen([sys.executable, "-c", code]) for _ in ranks]:
            assert process.wait() == 0
        return {"seconds": time.time() - began}

    def run():
        notes.unlink(missing_ok=True)
        began = time.time()
        run_id = daemon.submit(task)
        queued = time.time()
        daemon.training(run_id)
        daemon.ctl("cancel", run_id)
        daemon.ctl("wait", run_id, status=None)
        return {"submit": queued - began, "seconds": json.loads(notes.read_text()) - queued}

    found = in_turns({"imports": imports, "run": run}, rounds)
    later = [
        a - b for a, b in zip(*(found[n].of("seconds") for n in ("run", "imports")), strict=True)
    ]
    print(
        f"the first step starts {found['run'].median('seconds'):.1f} s after the run is queued, "
        f"{spread(later, '.1f')} s later than its imports alone end; "
        f"submit's check took {found['run'].median('submit'):.1f} s before that"
    )


def memory(daemon, _):
    keys = {
        "model.hidden_size": 1024,
        "model.intermediate_size": 4096,
        "model.num_hidden_layers": 16,
        "data.sequence_length": 16,
        "training": {"steps": 2, "batch_size": 4, "micro_batch_size": 1, "stats_every": 0},
        "resources.ranks": 4,
    }
    job, peaks = changed(WHOLE, keys), {}
    config = job["model"] | {"model_type": "llama", "vocab_size": 256}
    del config["type"]
    job["model"] = {"type": "transformers", "config": config}
    for weights in ("replicated", "sharded"):
        run = daemon.train(changed(job, {"resources.weights": weights}))
        daemon.ctl("delete", run["id"])
        peaks[weights] = max(worker["peak_memory_bytes"] for worker in run["last_workers"])
        print(f"{weights}: {peaks[weights] / 1e6:.0f} MB, fingerprint {run['fingerprint']}")
    print(f"sharded takes {peaks['sharded'] / peaks['replicated']:.0%} of replicated")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (step, start, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; default: all")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(device_daemon(folder)) as own:
        for name in arguments.parts or parts:
            parts[name](own, arguments.rounds)
