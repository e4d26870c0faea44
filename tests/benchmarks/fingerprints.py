"""Trains a spread of jobs, and compares their fingerprints with tests/data/fingerprints.json.

Run it after a change that should move no bit. After one that must, `--record` rewrites the file.
The record holds for the processor and the PyTorch that it names, so CI does not run this.
"""

import argparse
import json
import runpy
import sys

import torch

from support import checkpoints
from support.daemon import ROOT, TINY_JOB, changed, temporary_daemon

RECORD = ROOT / "tests/data/fingerprints.json"
OWN_RATES = {"training.adamw": None}
DECODERS = {
    "llama": {},
    "llama in bf16": {"training.precision": "bf16", "resources.ranks": 2},
    "wide llama": {"model.hidden_size": 256, "model.intermediate_size": 512},
    "adamw on two lanes": {"training.optimizer": None, "training.muon": None, "training.lanes": 2},
    "deepmd": OWN_RATES | {"training.muon": {"preset": "deepmd"}, "resources.ranks": 3},
    "burn": OWN_RATES | {"training.muon": {"preset": "burn", "dampening": 0.2}},
    "dion with NorMuon": OWN_RATES | {"training.muon": {"preset": "dion", "normuon_beta2": 0.9}},
    "gpt2 with qk_clip": {
        "model": {"type": "gpt2", "n_embd": 24, "n_layer": 2, "n_head": 4},
        "training.muon.qk_clip": 0.02,
    },
    "qwen2 with LoRA": {"model.type": "qwen2", "model.lora": {"rank": 3, "dropout": 0.1}},
    "qwen3, recomputed": {"model.type": "qwen3", "training.activation_checkpointing": True},
    "sharded experts": {
        "model.type": "qwen3_moe",
        "model.num_experts": 6,
        "model.num_experts_per_tok": 2,
        "model.moe_intermediate_size": 8,
        "resources.weights": "sharded",
        "resources.ranks": 2,
    },
    "a target count that is no power of two": {"data.sequence_length": 13},
}


def jobs(folder):
    yield from ((name, changed(TINY_JOB, keys)) for name, keys in DECODERS.items())

    torch.manual_seed(0)
    shapes = {"matrix": (12, 40), "stack": (3, 8, 16), "bias": (7,)}
    weights, *steps = ({name: torch.randn(s) for name, s in shapes.items()} for _ in range(4))
    yield "replay", checkpoints.record(folder / "replay", weights, steps, optimizer="muon")

    runpy.run_path(ROOT / "configs/exported/classifier.py")["prepare"](folder)
    exported = {
        "model": {"type": "exported", "from": "classifier"},
        "data": {"train": "bars.safetensors"},
        "training": {"steps": 5, "batch_size": 24, "optimizer": "muon"},
    }
    yield "exported", TINY_JOB | exported


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--record", action="store_true")
    arguments = parser.parse_args()
    with temporary_daemon() as daemon:
        runs = {name: daemon.train(job) for name, job in jobs(daemon.folder)}
    found = {
        "processor": runs["llama"]["environment"]["processor"],
        "torch": torch.__version__,
        "fingerprints": {name: run["fingerprint"] for name, run in runs.items()},
    }
    if arguments.record:
        RECORD.write_text(json.dumps(found, indent=2) + "\n")
    recorded = json.loads(RECORD.read_text())
    for key in ("processor", "torch"):
        if found[key] != recorded[key]:
            sys.exit(f"the record is for {key} {recorded[key]}; use --record before your change")
    moved = [n for n, own in found["fingerprints"].items() if own != recorded["fingerprints"][n]]
    print(f"{len(runs) - len(moved)} of {len(runs)} fingerprints are as recorded")
    sys.exit(f"moved: {'; '.join(moved)}" if moved else 0)


if __name__ == "__main__":
    main()
