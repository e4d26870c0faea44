"""configs/finetune.yaml, in full and with LoRA, with the loss also measured by transformers.

    finetune.py MODEL_FOLDER TEXT

The text's last 4,097 tokens are held out.
"""

import statistics
import sys
from pathlib import Path

import numpy as np
import torch
import transformers
import yaml

from support.daemon import ROOT, changed, temporary_daemon

JOB = yaml.safe_load((ROOT / "configs/finetune.yaml").read_text())
LENGTH = JOB["data"]["sequence_length"]
HELD_OUT = 4097
METHODS = {"full": {}, "lora": {"model.lora": {"rank": 8}, "training.muon.lr": 1e-3}}


@torch.no_grad()
def loss_by_transformers(folder, tokens):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    rows = torch.from_numpy(tokens).unfold(0, LENGTH + 1, LENGTH)
    return statistics.mean(
        torch.nn.functional.cross_entropy(model(row[None, :-1]).logits[0], row[1:]).item()
        for row in rows
    )


def main(model, text):
    tokens = np.array(transformers.AutoTokenizer.from_pretrained(model).encode(text.read_text()))
    validation = tokens[-HELD_OUT:]
    print(f"before: {loss_by_transformers(model, validation):.5f} by transformers")
    with temporary_daemon() as daemon:
        np.save(daemon.folder / "train.npy", tokens[:-HELD_OUT])
        np.save(daemon.folder / "validation.npy", validation)
        inputs = {
            "model.from": str(model),
            "data.tokenizer": None,
            "data.train": "train.npy",
            "data.validation": "validation.npy",
            "data.validation_fraction": None,
        }
        for name, keys in METHODS.items():
            run = daemon.train(changed(JOB, inputs | keys))
            daemon.ctl("export", run["id"], name)
            step = statistics.median(row["step_ms"] for row in daemon.metrics(run))
            state = sum(worker["state_bytes"] for worker in run["last_workers"])
            print(
                f"{name}: {run['val_loss']:.5f}, and on the export "
                f"{loss_by_transformers(daemon.folder / name, validation):.5f} by transformers; "
                f"{step:.0f} ms per step, {state / 1e6:.0f} MB of state",
                flush=True,
            )


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
