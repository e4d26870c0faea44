"""The commands that take an input.json to the daemon, and its run back to DeePMD-kit."""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import muond
from muond._programs import FOLDER, environment

ENTRY = "muond.deepmd.task:build"


def _job(path: Path, options: dict[str, Any]) -> dict[str, Any]:
    import torch
    from deepmd.common import j_loader

    from muond.deepmd import task

    device = "cuda" if torch.cuda.is_available() and os.getenv("DEVICE") != "cpu" else "cpu"
    given = j_loader(path)
    text, folder = json.dumps(given), os.getcwd()
    trainer, config = task.prepare(text, folder, device, options)
    if trainer.opt_type != "HybridMuon":
        raise ValueError(f"optimizer.type is {trainer.opt_type}; the daemon takes HybridMuon")
    validates = task.task_of(trainer).validation is not None
    if config["training"].get("zero_stage"):
        print("warning: training.zero_stage has no effect under the daemon", file=sys.stderr)

    def block(name: str) -> dict[str, Any]:
        """With upstream's defaults, but for those that a job does not have or heed."""
        unwanted = {"num_steps", "scale_by_worker"} - given.get(name, {}).keys()
        return {k: v for k, v in config[name].items() if v is not None and k not in unwanted}

    job: dict[str, Any] = {
        "name": path.stem,
        "model": {
            "type": "python",
            "entry": ENTRY,
            "python": sys.executable,
            # As text, since a job's own numbers do not tell 1.0 from 1.
            "args": {"input": text, "folder": folder, "device": device} | options,
        },
        "training": {
            "steps": trainer.num_steps,
            "batch_size": 1,
            "micro_batch_size": 1,
            "seed": (config["training"].get("seed") or 0) % 2**32,
            "max_grad_norm": trainer.gradient_max_norm or 0,
        }
        | ({"eval_every": trainer.disp_freq} if validates else {})
        | ({"ema": {"decay": trainer.ema_decay}} if trainer.enable_ema else {}),
        "optimizer": block("optimizer"),
        "learning_rate": block("learning_rate"),
        "checkpoint": {"every": trainer.save_freq},
        "resources": {"device": device},
    }
    if validator := task.full_validator(trainer):
        job["model"]["args"]["full_validation"] = True
        job["training"]["eval_every"] = validator.validation_freq
        metric = f"val_{task.FULL}{validator.metric_key}"
        if task.validates_the_average(trainer):
            metric += "_ema"
            if config["validating"]["full_validation"]:
                print(f"warning: a run has one ranking, which goes by {metric}", file=sys.stderr)
        job["training"]["best"] = {"metric": metric, "goal": "min"}
        job["checkpoint"]["keep_best"] = validator.max_best_ckpt if validator.save_best else 0
    return job


def write_job(words: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "python -m muond.deepmd job", description="Writes an input as a job for `muonctl submit`."
    )
    parser.add_argument("input", type=Path)
    parser.add_argument("job", type=Path, help="a new file")
    for flag in ("--init-model", "--finetune", "--model-branch"):
        parser.add_argument(flag, help="as for `dp train`")
    for flag in ("--skip-neighbor-stat", "--use-pretrain-script"):
        parser.add_argument(flag, action="store_true", help="as for `dp train`")
    options = {key: value for key, value in vars(parser.parse_args(words)).items() if value}
    path, destination = options.pop("input"), options.pop("job")
    if destination.exists():
        raise FileExistsError(f"{destination} exists; name a new file")
    destination.write_text(json.dumps(_job(path, options), indent=2) + "\n")


def export(words: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "python -m muond.deepmd export", description="Writes a run's model as `dp` reads it."
    )
    parser.add_argument("run")
    parser.add_argument("checkpoint", type=Path, help="such as model.pt")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--step", type=int, help="default: the newest checkpoint's")
    which.add_argument("--best", action="store_true", help="the best by validation")
    parser.add_argument("--ema", action="store_true", help="the average that enable_ema keeps")
    arguments = parser.parse_args(words)
    destination = arguments.checkpoint.absolute()

    import torch
    from safetensors.torch import load_file

    from muond.deepmd import task

    run = muond.Client().get(arguments.run)
    if not run.job.model.entry.endswith(ENTRY):
        raise ValueError(f"run {run.id} is no job of `python -m muond.deepmd job`")
    flags = ["--best"] * arguments.best + ["--ema"] * arguments.ema
    flags += [] if arguments.step is None else [f"--step={arguments.step}"]
    with tempfile.TemporaryDirectory() as folder:
        command = [shutil.which("muonctl", path=FOLDER) or "muonctl", "export", run.id, folder]
        done = subprocess.run(command + flags, capture_output=True, text=True, env=environment())
        if done.returncode != 0:
            sys.exit(done.stderr.strip())
        state = load_file(Path(folder, "model.safetensors"))
    # The daemon chooses the step, since it alone knows which checkpoints are whole.
    print(done.stderr, end="", file=sys.stderr)
    (step,) = re.findall(r"^exported step (\d+)$", done.stderr, re.MULTILINE)
    given = dict(run.job.model.args.items())
    given.pop("full_validation", None)
    text, folder, _ = (given.pop(key) for key in ("input", "folder", "device"))
    trainer, _ = task.prepare(text, folder, "cpu", given)
    wrapper = trainer.wrapper
    wrapper.load_state_dict(state | {"_extra_state": wrapper.get_extra_state()})
    if trainer.change_bias_after_training and int(step) == run.job.training.steps:
        task.change_bias(trainer)
    torch.save({"model": wrapper.state_dict(), "optimizer": None}, destination)


COMMANDS = {"job": write_job, "export": export}
