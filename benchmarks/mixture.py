"""The mixture of configs/deepseek.yaml under Muon, against AdamW at the best of four rates.

    mixture.py TEXT

AdamW's rate is chosen on seed 0, and both then run on three other seeds.
"""

import sys
from pathlib import Path

import yaml

from support.daemon import ROOT, changed, temporary_daemon
from support.turns import spread

JOB = yaml.safe_load((ROOT / "configs/deepseek.yaml").read_text())
RATES, SEEDS = (0.001, 0.002, 0.004, 0.008), (1, 2, 3)


def adamw(rate):
    return {"training.optimizer": "adamw", "training.muon": None, "training.adamw.lr": rate}


def main(text):
    job = changed(JOB, {"data.train": str(Path(text).resolve())})
    with temporary_daemon() as daemon:

        def loss(keys, seed):
            run = daemon.train(changed(job, keys | {"training.seed": seed}))
            return daemon.metrics(run)[-1]["val_loss"]

        rate = min(RATES, key=lambda rate: loss(adamw(rate), 0))
        for name, keys in {"Muon": {}, f"AdamW at {rate}": adamw(rate)}.items():
            print(f"{name}: {spread([loss(keys, seed) for seed in SEEDS], '.3f')}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
