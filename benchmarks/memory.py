"""Peak memory with sharded and replicated weights against the plan, and plans of large models."""

import sys
import time

from support.daemon import TINY_JOB, changed, temporary_daemon

LLAMA_70B = {
    "type": "llama",
    "vocab_size": 128256,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
}
QWEN3_235B = {
    "type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 94,
    "num_attention_heads": 64,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 1536,
}


def measured(daemon):
    model = {
        "type": "llama",
        "hidden_size": 512,
        "intermediate_size": 2048,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
    }
    job = changed(
        TINY_JOB,
        {
            "model": model,
            "data": {"train": "text.txt", "sequence_length": 64},
            "resources.ranks": 4,
            "training.steps": 3,
            "checkpoint.every": 1,
            "checkpoint.keep": 1,
            "training.stats_every": 0,
        },
    )
    peaks = {}
    for weights in ("replicated", "sharded"):
        own = changed(job, {"resources.weights": weights})
        plan, run = daemon.json("plan", daemon.write(own)), daemon.train(own)
        predicted = max(rank["memory_bytes"] for rank in plan["ranks"])
        peaks[weights] = max(
            w["peak_memory_bytes"] - w["idle_memory_bytes"] for w in run["last_workers"]
        )
        print(
            f"{plan['parameter_count'] / 1e6:.0f}M parameters, {weights}: "
            f"{peaks[weights] / 1e6:.0f} MB, "
            f"the plan is off by {predicted / peaks[weights] - 1:+.0%}, fingerprint "
            f"{run['fingerprint']}"
        )
    print(f"sharded takes {peaks['sharded'] / peaks['replicated']:.0%} of replicated")


def planned(daemon):
    (daemon.folder / "long.txt").write_bytes(b"x" * 5_000_000)
    print(
        "| Model | Ranks | Memory, GB | State, most / mean | Newton-Schulz, most / mean | Sent "
        "per step, GB | Planning, s |"
    )
    for name, model in (("Llama 70B", LLAMA_70B), ("Qwen3 235B", QWEN3_235B)):
        for ranks in (8, 64, 256, 1024):
            job = {
                "model": model,
                "data": {"train": "long.txt", "sequence_length": 4096},
                "training": {
                    "steps": 1,
                    "batch_size": ranks,
                    "micro_batch_size": 1,
                    "precision": "bf16",
                    "optimizer": "muon",
                    "activation_checkpointing": True,
                },
                "resources": {"ranks": ranks, "device": "cuda", "weights": "sharded"},
            }
            start = time.perf_counter()
            rows = daemon.json("plan", daemon.write(job))["ranks"]
            seconds = time.perf_counter() - start
            most = {key: max(row[key] for row in rows) for key in rows[0]}
            state, work = (
                most[key] * ranks / sum(row[key] for row in rows)
                for key in ("state_bytes", "newton_schulz_flops")
            )
            print(
                f"| {name} | {ranks} | {most['memory_bytes'] / 1e9:.0f} | {state:.2f} | {work:.2f} "
                f"| {most['sent_bytes'] / 1e9:.0f} | {seconds:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    with temporary_daemon() as daemon:
        for part in (measured, planned):
            if sys.argv[1:] in ([], [part.__name__]):
                part(daemon)
