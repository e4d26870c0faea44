"""Whole steps on one rank of $MUOND_TEST_DEVICE: their rate, their phases and their memory.

On a GPU the models are GPT-2 small and a Llama of 1B. On the CPU it is the example job's.
"""

import contextlib
import statistics
import tempfile

from support.daemon import changed
from support.device import DEVICE, device_daemon, example

PHASES = ["step_ms", "forward_backward_ms", "optimizer_ms", "newton_schulz_ms", "communication_ms"]
STEPS = {"training.steps": 12, "training.stats_every": 0, "data.validation_fraction": None}
GPT2 = {"type": "gpt2", "n_embd": 768, "n_layer": 12, "n_head": 12, "vocab_size": 50257}
GPT2 |= {"attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0}
LLAMA = {
    "type": "llama", "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16,
    "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256,
    "tie_word_embeddings": True,
}  # fmt: skip
MODELS = {
    "cpu": {"the example's Llama": {}},
    "cuda": {
        "GPT-2 small": {"model": GPT2, "data.sequence_length": 1024},
        "Llama 1B": {
            "model": LLAMA,
            "data.sequence_length": 2048,
            "training.micro_batch_size": 2,
            "training.batch_size": 8,
        },
    },
}


def measure(daemon, job):
    predicted = daemon.json("plan", daemon.write(job))["ranks"][0]["memory_bytes"]
    run = daemon.train(job)
    rows = daemon.metrics(run)[2:]
    daemon.ctl("delete", run["id"])
    (worker,) = run["last_workers"]
    peak = (
        worker["peak_gpu_memory_bytes"] or worker["peak_memory_bytes"] - worker["idle_memory_bytes"]
    )
    figures = {
        key: statistics.median(row[key] for row in rows) for key in [*PHASES, "tokens_per_second"]
    }
    print(f"  {job['training']['precision']} on {run['environment']['processor']}:", end=" ")
    print(", ".join(f"{key} {value:.1f}" for key, value in figures.items()), end=", ")
    print(f"peak {peak / 1e9:.2f} GB, {peak / predicted:.2f} of the plan's", flush=True)
    return figures["tokens_per_second"]


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(device_daemon(folder)) as daemon,
    ):
        for name, keys in MODELS[DEVICE].items():
            print(name)
            job = example("shakespeare", STEPS | keys)
            bf16, fp32 = (
                measure(daemon, changed(job, {"training.precision": p})) for p in ("bf16", "fp32")
            )
            print(f"  bf16 is {bf16 / fp32:.2f} times as fast as fp32")
