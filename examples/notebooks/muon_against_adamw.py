"""Sweeps the rates of Muon and AdamW, and plots the best runs. Needs pandas and matplotlib.

python muon_against_adamw.py input.txt plot.png [STEPS]
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib import pyplot

import muond


def main(text: Path, plot: Path, steps: int) -> None:
    schedule = {"type": "wsd", "warmup_ratio": 0.1, "decay_phase_ratio": 0.5}
    job = {
        "name": "rates",
        "model": {
            "type": "llama", "hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2,
            "num_attention_heads": 2,
        },
        "data": {"train": text, "validation_fraction": 0.02, "sequence_length": 64},
        "training": {
            "steps": steps, "batch_size": 16, "eval_every": max(1, steps // 10),
            "adamw": {"lr": 0.01, "schedule": schedule},
        },
    }  # fmt: skip
    client = muond.Client()
    sweeps = {
        "adamw": client.sweep(job, {"training.adamw.lr": np.geomspace(0.002, 0.032, 3).round(3)}),
        "muon": client.sweep(
            job,
            {"training.muon.lr": np.geomspace(0.005, 0.08, 3).round(3)},
            set={"training.optimizer": "muon", "training.muon.schedule": schedule},
        ),
    }

    figure, (by_rate, by_step) = pyplot.subplots(1, 2, figsize=(9, 3.5), layout="constrained")
    for name, sweep in sweeps.items():
        ranked, rate = client.rank(sweep, wait=True), f"training.{name}.lr"
        ranking = pd.DataFrame(muond.table(ranked.ranking))
        print(ranking[[rate, "mean", "state"]], *ranked.notes, sep="\n")
        ranking.sort_values(rate).plot(x=rate, y="mean", ax=by_rate, label=name, marker="o")
        best = pd.DataFrame(muond.table(client.metrics(ranked.ranking[0].runs[0])))
        best.dropna(subset="val_loss").plot(x="step", y="val_loss", ax=by_step, label=name)
    by_rate.set(xscale="log", xlabel="Peak rate", ylabel="Validation loss")
    figure.savefig(plot)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]) if sys.argv[3:] else 200)
