"""How many causes `muonctl explain` names in runs that are broken on purpose, and its false alarms.

    diagnosis.py TEXT [SEED...]

Four small models train healthy and in each broken way that applies to them. A cause counts as named
if a finding has it and its key. Any finding in a healthy run is a false alarm. The shipped examples
that need no download run too, at their full length, with the first seed.
"""

import collections
import random
import sys
from pathlib import Path

import yaml

from support.daemon import ROOT, changed, temporary_daemon

LLAMA = {
    "model": {
        "type": "llama", "hidden_size": 48, "intermediate_size": 128, "num_hidden_layers": 2,
        "num_attention_heads": 2,
    },
    "data": {"validation_fraction": 0.003, "sequence_length": 32},
    "training": {
        "steps": 200, "batch_size": 8, "eval_every": 20, "max_grad_norm": 1.0, "optimizer": "muon",
        "muon": {"lr": 0.02, "schedule": {"type": "cosine", "warmup_steps": 10}},
        "adamw": {"lr": 3e-3, "schedule": {"type": "cosine", "warmup_steps": 10}},
    },
}  # fmt: skip
EXPERTS = {
    "model.type": "qwen3_moe", "model.num_experts": 4, "model.num_experts_per_tok": 2,
    "model.moe_intermediate_size": 32, "model.head_dim": 24, "model.num_key_value_heads": 2,
}  # fmt: skip
TASK = """
import time, torch, muond
from torch import nn

class Data:
    def __init__(self, count, flaw=""):
        self.x, self.flaw = torch.randn(count, 8), flaw
        self.y = (self.x[:, :4] * self.x[:, 4:]).sum(1).tanh() + 0.3 * torch.randn(count)
    def __len__(self):
        return len(self.y)
    def __getitem__(self, index):
        time.sleep(0.001 * (self.flaw == "slow"))
        return self.x[index], self.y[index]

def build(count=6400, flaw=""):
    train = Data(count, flaw)
    if flaw in ("outliers", "nan"):
        train.y[:3] = 40 if flaw == "outliers" else torch.nan
    net = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 1))
    loss = lambda net, batch: (net(batch[0])[:, 0] - batch[1]).square().mean()
    return muond.Task(net, train, Data(256), loss=loss)
"""
MUON, ADAMW = "training.muon.lr", "training.adamw.lr"


def models(daemon, text):
    llama = changed(LLAMA, {"data.train": str(text)})
    daemon.ctl("export", daemon.train(changed(llama, {"training.steps": 600}))["id"], "base")
    (daemon.folder / "other.txt").write_text(text.read_text().upper())
    lora = {"model": {"from": "base", "lora": {"rank": 8}}, "data.train": "other.txt", MUON: 3e-3}
    (daemon.folder / "task.py").write_text(TASK)
    task = {
        "model": {"type": "python", "entry": "task.py:build"}, "data": None,
        "training.batch_size": 32, "training.micro_batch_size": 32, ADAMW: 0.01,
    }  # fmt: skip
    keys = {"Llama": {}, "experts": EXPERTS, "LoRA": lora, "task": task}
    return {name: changed(llama, own) for name, own in keys.items()}


def breaks(daemon, name, job):
    """By a fault's name: its keys, and the cause and the key that a finding should have."""
    muon, adamw = (job["training"][group]["lr"] for group in ("muon", "adamw"))
    found = {
        "Muon's rate times 50": ({MUON: muon * 50}, "rate_too_high", MUON),
        "Both rates over 1,000": ({MUON: muon / 1000, ADAMW: adamw / 1000}, "rate_too_low", MUON),
        "Muon's eps of 100": ({"training.muon.eps": 100}, "collapsed_update", "training.muon.eps"),
    }
    decay = "training.muon.weight_decay"
    found["A decay of 30% a step"] = ({decay: 0.3 / muon}, "decay_too_high", decay)
    alone = {"training.optimizer": "adamw", "training.muon": None, ADAMW: adamw * 50}
    found["AdamW alone, at its rate times 50"] = (alone, "rate_too_high", ADAMW)
    overfits = "overfitting", "training.stop_after_evaluations"
    if name == "task":
        return found | {
            "Bad samples": ({"model.args.flaw": "outliers"}, "spike", "data.skip_steps"),
            "A NaN in the data": ({"model.args.flaw": "nan"}, "not_finite", "data.skip_steps"),
            "A slow loader": ({"model.args.flaw": "slow"}, "slow_data", "data.workers"),
            "Too little data": ({"model.args.count": 96}, *overfits),
        }
    text = (daemon.folder / job["data"]["train"]).read_bytes()
    noise = bytes(random.Random(0).choices(range(128, 256), k=32))
    (daemon.folder / f"{name}-noisy.txt").write_bytes(
        b"".join(text[n * 32 :][:32] if n % 200 != 9 else noise for n in range(1600))
    )
    (daemon.folder / f"{name}-few.txt").write_bytes(text[:300])
    (daemon.folder / f"{name}-rest.txt").write_bytes(text[-3000:])
    own = {"sequence_length": 32, "validation": f"{name}-rest.txt"}
    noisy = {"data": own | {"train": f"{name}-noisy.txt", "format": "text"}}
    found["Bad samples"] = (noisy | {"training.batch_size": 4}, "spike", "data.skip_steps")
    found["Too little data"] = ({"data": own | {"train": f"{name}-few.txt"}}, *overfits)
    if name == "Llama":
        keys = {MUON: 0.1, decay: 0, "training.muon.schedule.type": "constant"}
        found["No decay at a high rate"] = (keys, "growing_logits", "training.muon.qk_clip")
    return found


def findings(daemon, job):
    run_id = daemon.submit(job)
    return lambda: (daemon.ctl("wait", run_id, status=None), daemon.json("explain", run_id))[1]


def examples(daemon, text):
    for path in [*ROOT.glob("configs/*.yaml"), *ROOT.glob("examples/tasks/*.yaml")]:
        if path.stem in ("finetune", "draft_head"):
            continue
        flags = [f"--set=data.train={text}"] * (
            "train" in yaml.safe_load(path.read_text()).get("data", {})
        )
        run = daemon.json("submit", path, *flags, "--wait")
        yield path.name, daemon.json("explain", run["id"])["findings"]


def main(text, seeds):
    named, tried, alarms = collections.Counter(), collections.Counter(), []
    with temporary_daemon() as daemon:
        daemon.configure({"hosts": [{"name": "localhost", "cpus": 2, "gpus": 0}]})
        coming = []
        for name, job in models(daemon, text).items():
            for fault, (keys, *wanted) in {"": ({},), **breaks(daemon, name, job)}.items():
                for seed in seeds:
                    own = changed(job, keys | {"training.seed": seed})
                    coming.append((name, fault, seed, wanted, findings(daemon, own)))
        for name, fault, seed, wanted, result in coming:
            found = [[own["cause"], own["key"]] for own in result()["findings"]]
            tried[fault] += 1
            named[fault] += wanted in found
            if (wanted not in found) if fault else found:
                print(f"{name}, {fault or 'healthy'}, seed {seed}: {found}", flush=True)
                alarms += [] if fault else found
        for fault in filter(None, tried):
            print(f"{fault}: {named[fault]} of {tried[fault]}")
        print(f"{len(alarms)} false alarms in {tried['']} healthy runs", flush=True)
        for name, found in examples(daemon, text):
            print(f"{name}: {[own['evidence'] for own in found] or 'nothing'}", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), [int(seed) for seed in sys.argv[2:]] or [1, 2, 3])
