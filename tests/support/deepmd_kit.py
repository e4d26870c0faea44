"""Inputs for DeePMD-kit, and its commands."""

import json
import os
import re
import runpy
import subprocess
import sys

from support.daemon import ROOT, changed

EXAMPLE = ROOT / "examples/deepmd"
INPUT = json.loads((EXAMPLE / "input.json").read_text())
write_system = runpy.run_path(EXAMPLE / "make_system.py")["write_system"]


def prepare(folder, config, frames=1):
    """With one frame, every batch is the same, whatever the trainer's order."""
    folder.mkdir(exist_ok=True)
    (folder / "input.json").write_text(json.dumps(config))
    write_system(folder / "water", frames)
    write_system(folder / "other", frames, seed=1)
    return folder


def python(folder, *words, status=0, env=None):
    """Returns what the command printed."""
    env = os.environ | {"NUM_WORKERS": "0", "OMP_NUM_THREADS": "1"} | (env or {})
    done = subprocess.run(
        [sys.executable, *map(str, words)], cwd=folder, env=env, text=True,
        stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
    )  # fmt: skip
    assert done.returncode == status, done.stdout[-6000:]
    return done.stdout


def energy_error(folder, model):
    """By plain `dp test`, in eV an atom."""
    printed = python(folder, "-m", "deepmd", "test", "--model", model, "--system", "water")
    return float(re.search(r"Energy RMSE/Natoms\s*: (\S+)", printed)[1])


def two_tasks(config):
    """The same input for two systems that share the descriptor."""
    model, tasks = config["model"], {"first": "water", "second": "other"}
    shared = {"types": model["type_map"], "shared": model["descriptor"] | {"type": "dpa4"}}
    branch = model | {"type_map": "types", "descriptor": "shared"}
    data = {
        task: {"training_data": {"systems": [own], "batch_size": 1}} for task, own in tasks.items()
    }
    return changed(
        config,
        {
            "model": {"shared_dict": shared, "model_dict": dict.fromkeys(tasks, branch)},
            "loss": None,
            "loss_dict": dict.fromkeys(tasks, config["loss"]),
            "training.training_data": None,
            "training.data_dict": data,
            "training.model_prob": dict.fromkeys(tasks, 0.5),
        },
    )
