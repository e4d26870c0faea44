"""Training time to one validation loss, Muon against AdamW, each at its best of several rates.

    convergence.py TEXT PLOT.png

The job is configs/shakespeare.yaml. The goal is the best AdamW run's last loss. Needs matplotlib.
"""

import itertools
import sys
from pathlib import Path

import yaml
from matplotlib import pyplot

from support.daemon import ROOT, changed, temporary_daemon

RATES = {"adamw": [1.5e-3, 3e-3, 6e-3], "muon": [0.01, 0.02, 0.04]}
LABELS = {"adamw": "AdamW", "muon": "Muon"}
COLOURS = {"adamw": "tab:orange", "muon": "tab:blue"}


def curve(daemon, text, optimizer, rate):
    """Seconds of training, without evaluation, and the validation loss then."""
    keys = {
        "data.train": text,
        "data.validation_fraction": 0.02,
        "training.eval_every": 20,
        "training.optimizer": optimizer,
        f"training.{optimizer}.lr": rate,
    }
    job = yaml.safe_load((ROOT / "configs/shakespeare.yaml").read_text())
    rows = daemon.metrics(daemon.train(changed(job, keys)))
    clock = itertools.accumulate(row["step_ms"] / 1000 for row in rows)
    points = [(at, row["val_loss"]) for at, row in zip(clock, rows, strict=True) if row["val_loss"]]
    print(f"{optimizer} at {rate}: {points[-1][1]:.4f} after {points[-1][0]:.1f} s", flush=True)
    return points


def seconds_to(target, points):
    """Up to the first evaluation at or below `target`."""
    return next((at for at, loss in points if loss <= target), float("inf"))


def main(text, plot):
    with temporary_daemon() as daemon:
        curves = {name: {} for name in RATES}
        for rates in zip(*RATES.values(), strict=True):
            for name, rate in zip(RATES, rates, strict=True):
                curves[name][rate] = curve(daemon, str(Path(text).resolve()), name, rate)
    target = min(points[-1][1] for points in curves["adamw"].values())

    figure, axes = pyplot.subplots(figsize=(7, 3.8), layout="constrained")
    for name, by_rate in curves.items():
        best = min(by_rate, key=lambda rate: seconds_to(target, by_rate[rate]))
        print(f"{name} at {best} reaches {target:.4f} in {seconds_to(target, by_rate[best]):.1f} s")
        for (rate, points), style in zip(by_rate.items(), [":", "-", "--"], strict=True):
            axes.plot(
                *zip(*points, strict=True),
                style,
                color=COLOURS[name],
                label=f"{LABELS[name]} {rate:g}",
            )
    axes.axhline(target, color="grey", linewidth=0.7)
    axes.set(xlabel="Training time, s", ylabel="Validation loss", ylim=(None, target + 0.9))
    axes.legend(ncols=2, frameon=False)
    figure.savefig(plot, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
