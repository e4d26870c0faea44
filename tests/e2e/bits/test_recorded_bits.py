"""A spread of whole jobs, against the fingerprints in tests/data/fingerprints.json.

After a change that must move bits, and on a machine that has no record, write the record with
`./dev exec python tests/e2e/bits/test_recorded_bits.py`.
"""

import json
import re
import runpy
from pathlib import Path

import pytest
import torch
import transformers

from support import checkpoints
from support.daemon import ROOT, TINY_JOB, changed, temporary_daemon
from support.tasks import task_job

RECORDS = ROOT / "tests/data/fingerprints.json"
PRESET_RATES = {"training.adamw": None}
GPT2 = {"n_embd": 24, "n_layer": 2, "n_head": 4}
DECODERS = {
    "llama": {},
    "llama in bf16": {"training.precision": "bf16", "resources.ranks": 2},
    "wide llama": {"model.hidden_size": 256, "model.intermediate_size": 512},
    "adamw on two lanes": {"training.optimizer": None, "training.muon": None, "training.lanes": 2},
    "deepmd": PRESET_RATES | {"training.muon": {"preset": "deepmd"}, "resources.ranks": 3},
    "burn": PRESET_RATES | {"training.muon": {"preset": "burn", "dampening": 0.2}},
    "dion with NorMuon": PRESET_RATES | {"training.muon": {"preset": "dion", "normuon_beta2": 0.9}},
    "both variants, and an average": {
        "training.muon.magma": True,
        "training.muon.normuon_beta2": 0.9,
        "training.muon.cautious_weight_decay": True,
        "training.ema.decay": 0.9,
        "resources": {"device": "cpu", "ranks": 2, "layout": "rows"},
    },
    "gpt2 with qk_clip": {"model": {"type": "gpt2"} | GPT2, "training.muon.qk_clip": 0.02},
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
    "gpt2 of transformers": {
        "model": {
            "type": "transformers",
            "config": {"model_type": "gpt2", "vocab_size": 256} | GPT2,
        }
    },
}


def replay(folder):
    torch.manual_seed(0)
    shapes = {"matrix": (12, 40), "stack": (3, 8, 16), "bias": (7,)}
    weights, *steps = ({name: torch.randn(s) for name, s in shapes.items()} for _ in range(4))
    return checkpoints.record(folder / "replay", weights, steps, optimizer="muon")


def exported(folder):
    runpy.run_path(ROOT / "examples/exported/classifier.py")["prepare"](folder)
    return TINY_JOB | {
        "model": {"type": "exported", "from": str(folder / "classifier")},
        "data": {"train": str(folder / "bars.safetensors")},
        "training": {"steps": 5, "batch_size": 24, "optimizer": "muon"},
    }


MADE_IN_A_FOLDER = {"replay": replay, "task": task_job, "exported": exported}
NAMES = [*DECODERS, *MADE_IN_A_FOLDER]


def train(daemon, name, folder):
    job = changed(TINY_JOB, DECODERS[name]) if name in DECODERS else MADE_IN_A_FOLDER[name](folder)
    return daemon.train(job)


def machine_of(run):
    """All that chooses the code of a matmul or a sum, beside muond's own source."""
    family = re.search(r"cpu family\s*: (\d+)", Path("/proc/cpuinfo").read_text())[1]
    libraries = re.findall(r"GCC \S+|Library Version [\d.]+", torch.__config__.show())
    return (
        f"{run['environment']['processor']} of family {family}; PyTorch {torch.__version__} "
        f"({', '.join(libraries)}); transformers {transformers.__version__}"
    )


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name == "exported")) for name in NAMES]
)
def test_a_job_has_its_recorded_bits(muond, tmp_path, name):
    run, records = train(muond, name, tmp_path), json.loads(RECORDS.read_text())
    if name not in records.get(machine_of(run), {}):
        pytest.skip(f"there is no record for {machine_of(run)}")
    assert run["fingerprint"] == records[machine_of(run)][name]


if __name__ == "__main__":
    with temporary_daemon() as daemon:
        runs = {name: train(daemon, name, daemon.folder) for name in NAMES}
    record = {machine_of(runs["llama"]): {name: run["fingerprint"] for name, run in runs.items()}}
    RECORDS.write_text(json.dumps(json.loads(RECORDS.read_text()) | record, indent=2) + "\n")
