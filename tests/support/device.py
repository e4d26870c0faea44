"""The device and the text that the kit's jobs use."""

import os
from pathlib import Path

import torch
import yaml

from support.daemon import ROOT, TINY_JOB, Daemon, changed, made_up_text

DEVICE = os.environ.get("MUOND_TEST_DEVICE", "cpu")
# A hang or a crash must fail its test soon, since time on a GPU is short.
RESOURCES = {
    "resources.device": DEVICE,
    "resources.transfer_timeout_seconds": 60,
    "resources.max_restarts": 1,
}
JOB = changed(TINY_JOB, RESOURCES | {"training.precision": "bf16"})
SHARING = (
    {"MUOND_TEST_SHARE_GPU": "1"} if DEVICE == "cuda" and torch.cuda.device_count() < 3 else {}
)


def device_daemon(folder, ranks=1):
    """With one rank it finds the host's GPUs itself, as a user's daemon does."""
    host = {"name": "localhost", "cpus": 4}
    if ranks > 1:
        host["gpus"] = ranks if DEVICE == "cuda" else 0
    daemon = Daemon(folder, {"hosts": [host]})
    daemon.env |= SHARING if ranks > 1 else {}
    text = os.environ.get("MUOND_TEST_TEXT")
    (daemon.folder / "input.txt").write_bytes(
        Path(text).read_bytes() if text else made_up_text(300_000).encode()
    )
    return daemon


def example(name, keys):
    job = yaml.safe_load((ROOT / f"configs/{name}.yaml").read_text())
    return changed(job, RESOURCES | {"resources.ranks": 1} | keys)
