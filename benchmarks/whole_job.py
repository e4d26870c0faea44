"""Whole steps in bf16 on one rank of the device, with the default statistics and no checkpoint.

On a card the models are GPT-2 small, a Llama of 1B and a mixture of 1B. Elsewhere they are tiny.
"""

import argparse
import collections
import contextlib
import gzip
import json
import statistics
import tempfile
from pathlib import Path

import torch

from support import gpu_counts
from support.daemon import changed
from support.device import DEVICE, IS_SIMULATED, device_daemon, example
from support.turns import WARM_UP_STEPS, against_peer

IS_ON_A_CARD = DEVICE == "cuda" and not IS_SIMULATED
PHASES = ["step_ms", "forward_backward_ms", "optimizer_ms", "newton_schulz_ms", "communication_ms"]
# A job measures one step in so many. Here it measures two early ones, and the second counts.
DEFAULT_STATS_EVERY, STATS_EVERY, STEPS = 100, 4, 8
KEYS = {
    "training.steps": STEPS, "training.precision": "bf16", "training.stats_every": STATS_EVERY,
    "training.lanes": 1, "data.validation_fraction": None, "checkpoint": None,
    "training.muon.schedule": None, "training.adamw.schedule": None,
}  # fmt: skip
GPT2 = gpu_counts.GPT2 | {"n_embd": 768, "n_head": 12, "vocab_size": 50257}
LLAMA = gpu_counts.LLAMA | {
    "hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32,
    "num_key_value_heads": 8, "vocab_size": 128256,
}  # fmt: skip
MIXTURE = LLAMA | {
    "type": "qwen3_moe", "hidden_size": 1024, "num_hidden_layers": 18, "num_attention_heads": 16,
    "head_dim": 64, "vocab_size": 49152, "num_experts": 32, "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
}  # fmt: skip
# The model, the length of a sequence, and the sequences of a micro-batch.
MODELS = {"gpt2": (GPT2, 1024, 16), "llama": (LLAMA, 2048, 4), "mixture": (MIXTURE, 2048, 4)}
if not IS_ON_A_CARD:
    MODELS = {
        "gpt2": (gpu_counts.GPT2 | {"n_layer": 1}, 32, 2),
        "llama": (gpu_counts.LLAMA | {"num_hidden_layers": 1}, 32, 2),
        "mixture": (gpu_counts.mixture(4), 32, 2),
    }
LARGE_BATCH_TOKENS = 1 << (19 if IS_ON_A_CARD else 11)


def job_of(name):
    model, length, sequences = MODELS[name]
    sizes = {"training.micro_batch_size": sequences, "training.batch_size": 4 * sequences}
    return example("shakespeare", KEYS | sizes | {"model": model, "data.sequence_length": length})


def train_without_saving(daemon, job, steps):
    """The run as it last was, and its first rows. A run that ended would write a checkpoint."""
    run_id = daemon.submit(changed(job, {"training.steps": 10**9}))
    run = daemon.when(run_id, lambda run: run["step"] >= steps)
    daemon.ctl("cancel", run_id)
    assert daemon.json("wait", run_id, status=None)["checkpoints"] == []
    return run, daemon.metrics(run)[:steps]


def figures_of(run, rows):
    """The times are means over a hundred steps, of which one is measured."""
    usual = [row for row in rows[WARM_UP_STEPS:STEPS] if row["step"] % STATS_EVERY]
    found = {key: statistics.median(row[key] or 0 for row in usual) for key in [*PHASES, "mfu"]}
    found["statistics_ms"] = rows[STEPS - 1]["step_ms"] - found["step_ms"]
    for key in ("step_ms", "optimizer_ms"):
        found[key] += (rows[STEPS - 1][key] - found[key]) / DEFAULT_STATS_EVERY
    (worker,) = run["workers"]
    return found | {"peak_bytes": worker["peak_gpu_memory_bytes"] or worker["peak_memory_bytes"]}


def ours(daemon, job):
    return lambda: figures_of(*train_without_saving(daemon, job, STEPS))


def profile(daemon, name, traces):
    """The phases, the memory, and the kernels that take the most of one step."""
    job = changed(job_of(name), {"training.profile_steps": STEPS + 1})
    predicted = daemon.json("plan", daemon.write(job))["ranks"][0]["memory_bytes"]
    run, rows = train_without_saving(daemon, job, STEPS + 1)
    found = figures_of(run, rows)
    tokens = job["training"]["batch_size"] * job["data"]["sequence_length"]
    print(f"{name}: {1000 * tokens / found['step_ms']:.0f} tokens/s, mfu {found['mfu']:.0%}")
    print("  " + ", ".join(f"{key} {found[key]:.1f}" for key in PHASES))
    print(f"  a measured step takes {found['statistics_ms']:.0f} ms more")
    print(
        f"  the peak is {found['peak_bytes'] / 1e6:.0f} MB, and the plan {predicted / 1e6:.0f} MB"
    )

    trace = Path(run["run_dir"], f"profiles/step-{STEPS + 1}-rank-0.json").read_bytes()
    if traces:
        (traces / f"profile-{name}.json.gz").write_bytes(gzip.compress(trace))
    totals = collections.Counter()
    for event in json.loads(trace)["traceEvents"]:
        if event.get("cat") == ("kernel" if IS_ON_A_CARD else "cpu_op"):
            totals[event["name"][:100]] += event["dur"] / 1000
    if IS_ON_A_CARD:
        print(f"  its kernels keep the GPU busy for {totals.total():.1f} ms")
    for kernel, milliseconds in totals.most_common(15):
        print(f"  {milliseconds:8.1f} ms  {kernel}")


def kernels(daemon, name, _):
    """What `kernels: plain` and `deterministic: false` change."""
    job = job_of(name)
    default = ours(daemon, job)()
    for key, value in (("training.kernels", "plain"), ("training.deterministic", False)):
        other = ours(daemon, changed(job, {key: value}))()
        print(
            f"{name} with {key}={value}: {default['step_ms'] / other['step_ms']:.2f} times as "
            f"fast, and its update {default['optimizer_ms'] / other['optimizer_ms']:.2f} times"
        )


def cost(daemon, name, _):
    """What Muon adds to AdamW at a large batch."""
    job = job_of(name)
    job["training"]["batch_size"] = LARGE_BATCH_TOKENS // job["data"]["sequence_length"]
    adamw = changed(job, {"training.optimizer": "adamw", "training.muon": None})
    muon, adamw = (train_without_saving(daemon, own, 2)[1][-1] for own in (job, adamw))
    print(
        f"{name} at {LARGE_BATCH_TOKENS} tokens: Muon's update adds "
        f"{(muon['optimizer_ms'] - adamw['optimizer_ms']) / adamw['step_ms']:.1%} to AdamW's step, "
        f"and the steps differ by {muon['step_ms'] / adamw['step_ms'] - 1:.1%}"
    )


def baseline(daemon, name, _):
    """Against baseline.py, compiled."""
    job = job_of(name)
    against_peer(name, ours(daemon, job), job, 2, ["compiled model", "compiled model and Muon"])


if __name__ == "__main__":
    parts = {part.__name__: part for part in (profile, kernels, cost, baseline)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--traces", type=Path, help="the folder for a profile's trace")
    arguments = parser.parse_args()
    print(f"on {torch.cuda.get_device_name() if DEVICE == 'cuda' else 'the CPU'}")
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(device_daemon(folder)) as own:
        parts[arguments.part](own, arguments.model, arguments.traces)
