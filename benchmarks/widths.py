"""Whether the best rate carries over from one width to the next.

    widths.py TEXT [SETTING...]

It sweeps Muon's rate of configs/muon_recipe.yaml at three widths that span a factor of four, with
heads of one size, and prints each width's losses and its best rate.
"""

import json
import sys
from pathlib import Path

import yaml

from support.daemon import ROOT, changed, temporary_daemon

JOB = yaml.safe_load((ROOT / "configs/muon_recipe.yaml").read_text())
WIDTHS, HEAD = (48, 96, 192), 24
# The keys under `training.muon`, and the middle of five rates that double.
SETTINGS = {
    "original": ({"adjust_lr_fn": "original"}, 0.04),
    "match_rms_adamw": ({"adjust_lr_fn": "match_rms_adamw"}, 0.02),
    "hyperball": ({"hyperball": True, "weight_decay": 0}, 0.08),
}


def sweep(daemon, text, name):
    keys, middle = SETTINGS[name]
    rates = [middle * 2.0**power for power in range(-2, 3)]
    models = [
        json.dumps(
            {"hidden_size": w, "intermediate_size": w * 8 // 3, "num_attention_heads": w // HEAD}
        )
        for w in WIDTHS
    ]
    muon = JOB["training"]["muon"] | {"hyperball": False} | keys
    job = daemon.write(changed(JOB, {"data.train": text, "training.muon": muon}))
    grids = (
        f"--grid=model={','.join(models)}",
        f"--grid=training.muon.lr={','.join(map(str, rates))}",
    )
    losses = {
        tuple(sorted(row["settings"])): row["val_loss"] or float("inf")
        for row in daemon.json("sweep", job, *grids)["ranking"]
    }
    print(f"{name}, at the rates {rates}")
    for width, model in zip(WIDTHS, models, strict=True):
        own = [losses[f"model={model}", f"training.muon.lr={rate}"] for rate in rates]
        row = " ".join(f"{loss:.3f}" for loss in own)
        print(f"  width {width}: {row}; best {rates[own.index(min(own))]}", flush=True)


if __name__ == "__main__":
    text, *names = sys.argv[1:]
    with temporary_daemon() as daemon:
        for name in names or SETTINGS:
            sweep(daemon, str(Path(text).resolve()), name)
