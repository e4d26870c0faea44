"""muond against baseline.py and against itself, in turns, at one thread per rank.

On a processor without BF16 instructions, set PEER_MUON=fp32; see support/peer_muon.py.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import yaml

from support.daemon import AVX2, ROOT, changed, temporary_daemon
from support.turns import against_peer, in_turns, ours, peer, ratios, report, spread

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
WHOLE = {
    "model": {
        "type": "llama",
        "hidden_size": 256,
        "intermediate_size": 768,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
    },
    "data": {"train": "text.txt", "sequence_length": 256},
    "training": {
        "steps": 8,
        "batch_size": 16,
        "micro_batch_size": 8,
        "max_grad_norm": 1.0,
        "optimizer": "muon",
        "stats_every": 0,
    },
    "resources": {"ranks": 2, "device": "cpu"},
}
OPTIMIZER = changed(
    WHOLE,
    {
        "model.hidden_size": 768,
        "model.intermediate_size": 3072,
        "model.num_hidden_layers": 2,
        "data.sequence_length": 64,
        "training.batch_size": 2,
        "training.micro_batch_size": 1,
        "training.steps": 5,
    },
)


def side_by_side(daemon, job):
    """Two runs at once that share nothing but the host. At each step the slower one counts."""

    def measure():
        runs = [daemon.submit(job) for _ in range(2)]
        ended = [daemon.json("wait", run) for run in runs]
        steps = zip(*(daemon.metrics(run)[2:] for run in ended), strict=True)
        key = "forward_backward_ms"
        return {key: statistics.median(max(row[key] for row in own) for own in steps)}

    return measure


def peak(precision):
    """GFLOP/s per core of a large matmul in PyTorch, with both cores busy."""
    command = [sys.executable, Path(__file__).with_name("matmul_peak.py"), precision]
    cores = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(2)]
    return statistics.mean(float(core.communicate()[0]) for core in cores)


def model_flops(job):
    """One rank's matmuls in a forward and a backward pass, causal attention as half."""
    model, length = job["model"], job["data"]["sequence_length"]
    width = model["hidden_size"]
    per_layer = 4 * width**2 + 3 * width * model["intermediate_size"] + length * width
    tokens = job["training"]["batch_size"] * length / job["resources"]["ranks"]
    return 6 * tokens * (model["num_hidden_layers"] * per_layer + 256 * width)


def report_against_peak(daemon, job, own):
    plan = daemon.json("plan", daemon.write(job))
    method = next(m["method"] for p in plan["parameters"] for m in p["matrices"])
    work = {
        "forward_backward_ms": (model_flops(job), "fp32"),
        "newton_schulz_ms": (plan["ranks"][0]["newton_schulz_flops"], method.split()[0]),
    }
    for key, (flops, precision) in work.items():
        rate, most = flops / own.median(key) / 1e6, peak(precision)
        print(
            f"  {key} {own.median(key):.0f}: {flops / 1e9:.1f} GFLOP, {rate / most:.0%} of a large "
            f"{precision} matmul's {most:.0f} GFLOP/s per core"
        )


def optimizer(daemon, rounds):
    for ranks in (2, 1):
        job = changed(OPTIMIZER, {"resources.ranks": ranks})
        with peer(job, ["eager"]) as sides:
            found = in_turns(sides | {"muond": ours(daemon, job)}, rounds)
        report(f"optimizer step, {ranks} ranks", found["eager"], found["muond"], "optimizer_ms")
    held = [
        worker["state_bytes"] for worker in daemon.train(OPTIMIZER, "--until=0")["last_workers"]
    ]
    print(f"the fuller of 2 ranks holds {2 * max(held) / sum(held):.3f} / 2 of the state")


def whole_step(daemon, rounds, precision="fp32"):
    job = changed(WHOLE, {"training.precision": precision})
    against_peer(f"whole step in {precision}", ours(daemon, job), job, rounds)


def smollm(daemon, rounds, lora=None):
    import huggingface_hub

    files = ["config.json", "model.safetensors"]
    folder = huggingface_hub.snapshot_download(SMOLLM, allow_patterns=files)
    keys = {
        "model": {"from": folder},
        "data.sequence_length": 512,
        "data.format": "text",
        "training.steps": 3,
        "training.batch_size": 2,
        "training.micro_batch_size": 1,
    }
    title = f"SmolLM2, {'LoRA' if lora else 'all weights'}"
    job = changed(WHOLE, keys | {"model.lora": lora})
    against_peer(title, ours(daemon, job), job, rounds)


def smollm_lora(daemon, rounds):
    smollm(daemon, rounds, {"rank": 8})


def itself(daemon, rounds):
    """These ratios are close to the noise and cheap to take, so they get five times the rounds."""
    jobs = {
        "muon": WHOLE,
        "fraction": changed(WHOLE, {"training.muon.fraction": 0.25}),
        "adamw": changed(WHOLE, {"training.optimizer": "adamw"}),
        "alone": changed(WHOLE, {"resources.ranks": 1}),
    }
    sides = {name: ours(daemon, job) for name, job in jobs.items()}
    sides["apart"] = side_by_side(daemon, changed(jobs["alone"], {"training.batch_size": 8}))
    found = in_turns(sides, 5 * rounds)
    step = found["adamw"].median("step_ms")
    for name in ("muon", "fraction"):
        added = [ratio - 1 for ratio in ratios(found[name], found["adamw"], "step_ms")]
        own, adamw = (found[side].median("optimizer_ms") for side in (name, "adamw"))
        print(
            f"{name} adds {spread(added, '.1%')} to AdamW's step of {step:.0f} ms; "
            f"the updates alone differ by {(own - adamw) / step:.1%} of it"
        )
    report("2 ranks against 1", found["alone"], found["muon"], "step_ms")
    report(
        "  the host's limit, from the passes of two unrelated runs at half the batch",
        found["alone"],
        found["apart"],
        "forward_backward_ms",
    )
    for name in ("alone", "muon", "fraction", "adamw"):
        phases = [key for key in found[name][0] if key.endswith("_ms")]
        print(f"  {name}: " + ", ".join(f"{key} {found[name].median(key):.0f}" for key in phases))
    report_against_peak(daemon, WHOLE, found["muon"])


def bf16(daemon, rounds):
    whole_step(daemon, rounds, "bf16")


def first_step(daemon, rounds):
    job = changed(
        yaml.safe_load((ROOT / "configs/shakespeare.yaml").read_text()), {"data.train": "text.txt"}
    )

    def measure():
        daemon.ctl("shutdown")
        start = time.perf_counter()
        run_id = daemon.submit(job)
        daemon.when(run_id, lambda run: run["step"] > 0)
        seconds = time.perf_counter() - start
        daemon.ctl("cancel", run_id)
        return {"seconds": seconds}

    print(
        "submit to first step, starting the daemon too: "
        f"{in_turns({'': measure}, rounds)[''].median('seconds'):.2f} s"
    )


def growth(daemon, _):
    base = changed(
        WHOLE,
        {
            "model.num_hidden_layers": 2,
            "training.batch_size": 4,
            "training.micro_batch_size": 2,
            "training.steps": 5,
        },
    )
    (daemon.folder / "long.txt").write_bytes(os.urandom(500_000_000))
    os.truncate(shutil.copy(daemon.folder / "long.txt", daemon.folder / "short.txt"), 50_000_000)
    cases = {
        "base": {},
        "10 times the layers and tensors": {"model.num_hidden_layers": 20},
        "10 times the parameters, by width": {
            "model.hidden_size": 816,
            "model.intermediate_size": 2448,
        },
        "10 times the data": {"data.train": "long.txt"},
    }
    for name, keys in cases.items():
        job = changed(base, {"data.train": "short.txt"} | keys)
        run = daemon.train(job)
        own = daemon.json("plan", daemon.write(job))["ranks"][0]
        work = model_flops(job) + own["newton_schulz_flops"]
        step = statistics.median(row["step_ms"] for row in daemon.metrics(run)[2:])
        memory = max(w["peak_memory_bytes"] - w["idle_memory_bytes"] for w in run["last_workers"])
        print(
            f"{name}: {work / 1e9:.0f} GFLOP and {step:.0f} ms per step, "
            f"{memory / 1e6:.0f} MB beyond an idle worker",
            flush=True,
        )


if __name__ == "__main__":
    parts = {
        part.__name__: part
        for part in (optimizer, whole_step, itself, bf16, smollm, smollm_lora, first_step, growth)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; default: all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--avx2", action="store_true", help="hold both sides' libraries to AVX2")
    arguments = parser.parse_args()
    os.environ |= AVX2 if arguments.avx2 else {}
    with temporary_daemon() as daemon:
        # Inductor's shared cache would hand code for one vector width to a run at another.
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(daemon.folder / "inductor"))
        for name in arguments.parts or parts:
            parts[name](daemon, arguments.rounds)
