"""Muon and its variants against AdamW, each tuned with `muonctl sweep`.

    convergence.py TEXT PLOT.png [OPTIMIZER...]

The model and the data are those of configs/muon_recipe.yaml. The search sweeps one setting at a
time between its two neighbours, and goes round until none wins by 0.01, so the best is never at the
edge of what was tried. It uses seed 0, and the winners then run on three other seeds, each judged
at the end of its own schedule. If optimizers are named, or `none`, only they are tuned, and
the others take START, which holds the last search's winners. Needs matplotlib.
"""

import itertools
import json
import statistics
import sys
from pathlib import Path

import yaml
from matplotlib import pyplot

from support.daemon import ROOT, changed, temporary_daemon
from support.turns import spread

JOB = yaml.safe_load((ROOT / "configs/muon_recipe.yaml").read_text())
# Muon's steps take longer, so this is about 40% of AdamW's time.
ADAMW_STEPS, MUON_STEPS = 400, 145
NORMUON = {"normuon_beta2": 0.95}
# The keys under `training.muon`.
VARIANTS = {
    "muon": {},
    "dion2": {"fraction": 0.25},
    "dion3": {"fraction": 0.25} | NORMUON,
    "normuon": NORMUON,
    "normuon_longer": NORMUON | {"normuon_side": "longer"},
    "per_head": {"per_head": True},
    "hyperball": {"hyperball": True},
    "recipe": NORMUON | {"per_head": True},
}
SEEDS = "1,2,3"
# Seeds differ by more than this, so a smaller gain is chance.
LEAST_GAIN = 0.01
RATES = [0.0014, 0.002, 0.003, 0.004, 0.006, 0.009, 0.013, 0.02, 0.03, 0.045, 0.07, 0.1, 0.15, 0.22]
# A setting's values. Those that end a list without ending its range are refused as the best.
LADDERS = {
    "lr": RATES,
    "adamw_lr": RATES[1::2],
    "outer_scale": [0.3, 1, 3, 10, 30],
    "beta2": [0.8, 0.9, 0.95, 0.99, 0.999],
    "warmup": [0, 0.03, 0.08, 0.2, 0.35, 0.5, 0.7],
    # Of the steps after warm-up.
    "decay_phase": [0.1, 0.25, 0.5, 0.75, 1],
    "weight_decay": [0, 0.03, 0.1, 0.3, 0.6, 1, 2],
    "momentum": [0, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95, 0.98],
}
MUON_SETTINGS = ("lr", "adamw_lr", "weight_decay", "momentum", "warmup", "decay_phase")
START = {
    "adamw": {
        "lr": 0.004, "outer_scale": 3, "beta2": 0.95, "weight_decay": 0.3, "momentum": 0.8,
        "warmup": 0.35, "decay_phase": 0.75,
    },
} | {
    name: dict(zip(MUON_SETTINGS, values, strict=True))
    for name, values in {
        "muon": (0.045, 0.02, 0.03, 0.7, 0.03, 0.5),
        "dion2": (0.045, 0.02, 0.03, 0.7, 0.03, 0.5),
        "dion3": (0.045, 0.02, 0, 0.5, 0.03, 0.5),
        "normuon": (0.045, 0.02, 0.03, 0.7, 0, 0.75),
        "normuon_longer": (0.045, 0.02, 0.03, 0.7, 0.08, 0.75),
        "per_head": (0.045, 0.045, 0.03, 0.7, 0.08, 0.75),
        "hyperball": (0.1, 0.009, 0.03, 0.7, 0.08, 0.5),
        "recipe": (0.045, 0.02, 0.03, 0.7, 0, 0.75),
    }.items()
}  # fmt: skip


def training_of(optimizer, own):
    """For AdamW, `momentum` is its first beta, and `outer_scale` the embedding's and the head's."""
    schedule = {
        "type": "wsd",
        "warmup_ratio": own["warmup"],
        "decay_phase_ratio": round(own["decay_phase"] * (1 - own["warmup"]), 4),
    }
    group = {"lr": own["lr"], "weight_decay": own["weight_decay"], "schedule": schedule}
    if optimizer == "adamw":
        routes = [{"match": name, "lr_scale": own["outer_scale"]} for name in ("*embed*", "lm_*")]
        group["betas"] = [own["momentum"], own["beta2"]]
        return {
            "steps": ADAMW_STEPS,
            "optimizer": "adamw",
            "muon": None,
            "adamw": group,
            "routes": routes,
        }
    rest = group | {"lr": own["adamw_lr"], "betas": [0.9, 0.95]}
    muon = group | {"momentum": own["momentum"]} | VARIANTS[optimizer]
    if "hyperball" in muon:
        muon["weight_decay"] = 0
    return {"steps": MUON_STEPS, "optimizer": "muon", "muon": muon, "adamw": rest}


class Search:
    def __init__(self, daemon, job, optimizer):
        self.daemon, self.job, self.optimizer = daemon, job, optimizer
        self.losses = {}

    def sweep(self, candidates, *flags):
        blocks = [json.dumps(training_of(self.optimizer, own)) for own in candidates]
        found = self.daemon.json("sweep", self.job, f"--grid=training={','.join(blocks)}", *flags)
        by_setting = {row["settings"][0]: row for row in found["ranking"]}
        return [by_setting[f"training={block}"] for block in blocks]

    def best_of(self, candidates):
        new = [own for own in candidates if str(own) not in self.losses]
        for own, row in zip(new, self.sweep(new) if new else [], strict=True):
            self.losses[str(own)] = row.get("val_loss") or float("inf")
            print(f"{self.optimizer} {own}: {self.losses[str(own)]:.4f}", flush=True)
        return min(candidates, key=lambda own: self.losses[str(own)])

    def tune(self):
        best, at_start = START[self.optimizer], None
        while best != at_start:
            at_start = best
            for name in best:
                ladder, place = LADDERS[name], LADDERS[name].index(best[name])
                neighbours = ladder[max(0, place - 1) : place + 2]
                tried = self.best_of([best | {name: value} for value in neighbours])
                if self.losses[str(tried)] < self.losses[str(best)] - LEAST_GAIN:
                    best = tried
        for name, value in best.items():
            assert value in (*LADDERS[name][1:-1], 0, 1), f"widen the values of {name}"
        return best


def main(text, plot, *tuned):
    figure, axes = pyplot.subplots(figsize=(7, 3.8), layout="constrained")
    with temporary_daemon() as daemon:
        # One run a core, so that all are timed under the same load.
        daemon.configure({"hosts": [{"name": "localhost", "cpus": 2, "gpus": 0}]})
        keys = {"data.train": str(Path(text).resolve()), "training.muon": None}
        job = daemon.write(changed(JOB, keys))
        searches = {name: Search(daemon, job, name) for name in START}
        winners = START | {name: searches[name].tune() for name in tuned or START if name != "none"}
        blocks = {name: json.dumps(training_of(name, best)) for name, best in winners.items()}
        runs = {name: [] for name in START}
        # In turns, and one at a time.
        for seed, (name, block) in itertools.product(SEEDS.split(","), blocks.items()):
            keys = [f"training={block}", f"training.seed={seed}", "training.eval_every=29"]
            run = daemon.json("submit", job, *(f"--set={key}" for key in keys), "--wait")
            runs[name].append(daemon.metrics(run))

    # A busy host only ever adds to a step, so a run's time is its steps at its first decile's pace.
    paces = {
        name: [statistics.quantiles([row["step_ms"] for row in rows], n=10)[0] for rows in own]
        for name, own in runs.items()
    }
    for name, all_rows in runs.items():
        shares = [
            len(rows) * pace / (ADAMW_STEPS * of_adamw)
            for rows, pace, of_adamw in zip(all_rows, paces[name], paces["adamw"], strict=True)
        ]
        print(f"{name}, after {len(searches[name].losses)} trials: {winners[name]}")
        print(f"  loss {spread([rows[-1]['val_loss'] for rows in all_rows], '.3f')}")
        print(f"  time {spread(shares, '.0%')} of AdamW's", flush=True)
        scored = [[row for row in rows if row["val_loss"]] for rows in all_rows]
        seconds = [row["step"] * statistics.median(paces[name]) / 1000 for row in scored[0]]
        means = [
            statistics.mean(row["val_loss"] for row in own) for own in zip(*scored, strict=True)
        ]
        axes.plot(seconds, means, linewidth=1, label=name)
    axes.set(xlabel="Training time, s", ylabel="Validation loss", ylim=(None, 2.6))
    axes.legend(frameon=False)
    figure.savefig(plot, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
