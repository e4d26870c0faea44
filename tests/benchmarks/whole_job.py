"""Whole steps in bf16 on one rank of $MUOND_TEST_DEVICE: against baseline.py, by phase, and with
the trial kernels and without determinism. Then what Muon adds to AdamW at a large batch.

On a GPU the models are GPT-2 small, a Llama of 1B and a mixture of 1B. On the CPU it is the example
job's. Arguments choose models by the start of their names.
"""

import collections
import contextlib
import json
import sys
import tempfile
from pathlib import Path

from support.daemon import changed
from support.device import DEVICE, device_daemon, example
from support.turns import against_peer, in_turns, ours, ratios, spread

ROUNDS = 2
PHASES = ["step_ms", "forward_backward_ms", "optimizer_ms", "newton_schulz_ms", "communication_ms"]
STEPS = {
    "training.steps": 6, "training.precision": "bf16", "training.stats_every": 0,
    "training.lanes": 1, "data.validation_fraction": None,
    "training.muon.schedule": None, "training.adamw.schedule": None,
}  # fmt: skip
GPT2 = {"type": "gpt2", "n_embd": 768, "n_layer": 12, "n_head": 12, "vocab_size": 50257}
GPT2 |= {"attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0}
LLAMA = {
    "type": "llama", "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16,
    "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256,
    "tie_word_embeddings": True,
}  # fmt: skip
MIXTURE = LLAMA | {
    "type": "qwen3_moe", "hidden_size": 1024, "num_hidden_layers": 18, "num_attention_heads": 16,
    "head_dim": 64, "vocab_size": 49152, "num_experts": 32, "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
}  # fmt: skip


def sized(model, length, sequences):
    return {
        "model": model,
        "data.sequence_length": length,
        "training.micro_batch_size": sequences,
        "training.batch_size": 4 * sequences,
    }


MODELS = {
    "cpu": {"example": {}},
    "cuda": {
        "GPT-2 small": sized(GPT2, 1024, 16),
        "Llama 1B": sized(LLAMA, 2048, 4),
        "mixture of 32 experts": sized(MIXTURE, 2048, 4),
    },
}
LARGE_BATCH_TOKENS = {"cpu": 1 << 14, "cuda": 1 << 19}


def print_profile(daemon, job):
    """The kernels, or on the CPU the operators, that take the most of one step."""
    run = daemon.train(changed(job, {"training.steps": 3, "training.profile_steps": 3}))
    trace = json.loads(Path(run["run_dir"], "profiles/step-3-rank-0.json").read_text())
    daemon.ctl("delete", run["id"])
    totals = collections.Counter()
    for event in trace["traceEvents"]:
        if event.get("cat") == {"cpu": "cpu_op", "cuda": "kernel"}[DEVICE]:
            totals[event["name"][:100]] += event["dur"] / 1000
    for name, milliseconds in totals.most_common(12):
        print(f"  {milliseconds:8.1f} ms  {name}", flush=True)


def compare(name, daemon, trial, job):
    predicted = daemon.json("plan", daemon.write(job))["ranks"][0]["memory_bytes"]
    own = against_peer(name, daemon, job, ROUNDS, ["compiled model", "compiled model and Muon"])
    print(
        f"  {own.median('tokens_per_second'):.0f} tokens/s; the plan gave {predicted / 1e6:.0f} MB"
    )
    print("  " + ", ".join(f"{key} {own.median(key):.1f}" for key in PHASES), flush=True)
    loose = changed(job, {"training.deterministic": False})
    sides = {
        "default": ours(daemon, job),
        "not deterministic": ours(daemon, loose),
        "with the trial kernels": ours(trial, job),
    }
    found = in_turns(sides, ROUNDS)
    default = found.pop("default")
    for form, side in found.items():
        print(f"  {form}: {spread(ratios(default, side, 'step_ms'))} times as fast", flush=True)
    print_profile(daemon, job)


def print_muons_cost(daemon, job):
    sequences = LARGE_BATCH_TOKENS[DEVICE] // job["data"]["sequence_length"]
    job = changed(job, {"training.batch_size": sequences, "training.steps": 2})
    adamw = changed(job, {"training.optimizer": "adamw", "training.muon": None})
    found = in_turns({"muon": ours(daemon, job), "adamw": ours(daemon, adamw)}, 1)
    (update,) = ratios(found["muon"], found["adamw"], "optimizer_ms")
    added = (update - 1) * found["adamw"].median("optimizer_ms") / found["adamw"].median("step_ms")
    whole = [ratio - 1 for ratio in ratios(found["muon"], found["adamw"], "step_ms")]
    print(
        f"  at {LARGE_BATCH_TOKENS[DEVICE]} tokens, Muon's update adds {added:.1%} to AdamW's "
        f"step, and the steps differ by {spread(whole, '.1%')}",
        flush=True,
    )


if __name__ == "__main__":
    with contextlib.ExitStack() as stack:
        folders = [stack.enter_context(tempfile.TemporaryDirectory()) for _ in range(2)]
        daemon, trial = (stack.enter_context(contextlib.closing(device_daemon(f))) for f in folders)
        trial.env["MUOND_TRIAL_KERNELS"] = "1"
        for name, keys in MODELS[DEVICE].items():
            if not name.startswith(tuple(sys.argv[1:]) or ""):
                continue
            job = example("shakespeare", STEPS | keys)
            compare(name, daemon, trial, job)
            if name.startswith(("Llama", "example")):
                print_muons_cost(daemon, job)
