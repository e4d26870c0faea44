"""Experts across ranks, on a mixture whose 32 experts are 95% of its weights, with 2 for a token.

experts.py bytes     bytes between two hosts a step, against sharded weights and against the plan
experts.py time      steps on a slow link, against sharded weights and transformers under FSDP2
experts.py memory    a rank's peak on 4 ranks, against replicated weights
experts.py price     a product for each rank's rows of an expert, against one for all
experts.py large     computed from the plan: Moonlight on 16 GPUs, and DeepSeek-V3 on 512

The first two need root and `tc`. On a processor without BF16, set PEER_MUON=fp32.
"""

import statistics
import sys
import time

import torch
from network import JOB, cluster, describe_large, planned_bytes

from support.core import muond_core
from support.daemon import changed, temporary_daemon
from support.turns import in_turns, ours, peer, ratios, report, spread

WIDTH, EXPERTS, CHOICES, LENGTH, SEQUENCES = 256, 32, 2, 256, 2
MIXTURE = changed(
    JOB,
    {
        "model": {
            "type": "qwen3_moe", "hidden_size": WIDTH, "intermediate_size": WIDTH,
            "num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 4,
            "head_dim": 64, "num_experts": EXPERTS, "num_experts_per_tok": CHOICES,
            "moe_intermediate_size": WIDTH,
        },
        "data.sequence_length": LENGTH, "training.micro_batch_size": SEQUENCES, "training.steps": 4,
    },
)  # fmt: skip
LATENT = {
    "type": "deepseek_v3", "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}  # fmt: skip
MOONLIGHT = LATENT | {
    "vocab_size": 163840, "hidden_size": 2048, "intermediate_size": 11264, "num_hidden_layers": 27,
    "first_k_dense_replace": 1, "num_attention_heads": 16, "n_routed_experts": 64,
    "n_shared_experts": 2, "num_experts_per_tok": 6, "moe_intermediate_size": 1408,
}  # fmt: skip
DEEPSEEK_V3 = LATENT | {
    "vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432, "num_hidden_layers": 61,
    "first_k_dense_replace": 3, "num_attention_heads": 128, "q_lora_rank": 1536,
    "n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 8, "n_group": 8,
    "topk_group": 4, "moe_intermediate_size": 2048,
}  # fmt: skip


def on(ranks, **resources):
    """Each rank has one micro-batch."""
    keys = {f"resources.{key}": value for key, value in resources.items()}
    return changed(
        MIXTURE, keys | {"resources.ranks": ranks, "training.batch_size": SEQUENCES * ranks}
    )


def bytes_a_step(hosts, daemon, job):
    totals = []
    for steps in (1, 4):
        before = hosts.sent_bytes()
        run = daemon.train(job, f"--set=training.steps={steps}")
        totals.append(hosts.sent_bytes() - before)
    return (totals[1] - totals[0]) / 3, run["fingerprint"]


def count_bytes():
    with cluster(2) as (hosts, daemon, _):
        parameters = daemon.json("plan", daemon.write(on(4)))["parameters"]
        sizes = {p["name"]: torch.Size(p["shape"]).numel() for p in parameters}
        share = sum(size for name, size in sizes.items() if ".experts." in name) / sum(
            sizes.values()
        )
        print(f"the experts are {share:.1%} of the weights")
        sharded = None
        for resources in ({"weights": "sharded"}, {}, {"expert_ranks": 4}, {"expert_ranks": 2}):
            job = on(4, **resources)
            counted, fingerprint = bytes_a_step(hosts, daemon, job)
            sharded = sharded or counted
            print(
                f"{resources}: {counted / 1e6:.1f} MB, {counted / sharded:.2f} of sharded; "
                f"the plan is off by {planned_bytes(daemon, job) / counted - 1:+.1%}; "
                f"{fingerprint}",
                flush=True,
            )


def time_steps():
    """On a link so slow that sharded weights take five times as long as on a fast one."""
    with cluster(1) as (hosts, daemon, namespaces):
        job = on(2, weights="sharded")
        sides = {"sharded": ours(daemon, job), "muond": ours(daemon, on(2, expert_ranks=2))}
        fast_ms = statistics.median(sides["sharded"]()["step_ms"] for _ in range(2))
        rate = 1000 * planned_bytes(daemon, job) / 2 / (4 * fast_ms)
        # Some transfers hide behind the passes, so the rate is set by trial.
        hosts.limit(rate)
        rate *= (sides["sharded"]()["step_ms"] - fast_ms) / (4 * fast_ms)
        hosts.limit(rate)
        about = {"peer": {"namespaces": namespaces, "fsdp": True}}
        with peer(on(2) | about, ["eager"]) as theirs:
            found = in_turns(sides | {"FSDP2": theirs["eager"]}, 3)
    waiting = 1 - fast_ms / found["sharded"].median("step_ms")
    print(f"at {rate / 1e6:.0f} MB/s, sharded weights spend {waiting:.0%} of a step on transfers")
    for name in ("sharded", "FSDP2"):
        report(f"against {name}", found[name], found["muond"], "step_ms")


def memory():
    """On the job of the other parts, and on one of 101M parameters with memory.py's batches."""
    large = {"model.hidden_size": 512, "model.moe_intermediate_size": 512, "model.head_dim": 128}
    large |= {"data.sequence_length": 64}
    saving = {"checkpoint.every": 1, "checkpoint.keep": 1}
    with temporary_daemon() as daemon:
        for name, keys in (("small", {}), ("large", large), ("large, saving", large | saving)):
            peaks = []
            for resources in ({}, {"expert_ranks": 4}):
                job = changed(on(4, **resources), keys)
                ranks = daemon.json("plan", daemon.write(job))["ranks"]
                workers = daemon.train(job)["last_workers"]
                peaks.append(max(w["peak_memory_bytes"] - w["idle_memory_bytes"] for w in workers))
                off = max(rank["memory_bytes"] for rank in ranks) / peaks[-1] - 1
                print(
                    f"{name} {resources}: {peaks[-1] / 1e6:.0f} MB; the plan is off by {off:+.0%}"
                )
            print(
                f"  experts across ranks take {peaks[1] / peaks[0]:.0%} of replicated", flush=True
            )


def price():
    """The three matmuls of each of 8 experts' matrices, forward and backward, on one thread."""
    torch.set_num_threads(1)
    matrices = torch.randn(8, WIDTH, WIDTH, requires_grad=True).unbind()

    def side(parts):
        def measure():
            start = time.perf_counter()
            for matrix in matrices:
                for rows in parts:
                    sums = muond_core.Sums([WIDTH], False)
                    result = muond_core.linear(rows, matrix, sums, None)
                    torch.autograd.grad(result, rows, result)
            return {"seconds": time.perf_counter() - start}

        return measure

    usual = SEQUENCES * LENGTH * CHOICES // EXPERTS
    for ranks, rows in ((2, usual), (4, usual), (16, usual), (4, 8 * usual)):
        apart = [torch.randn(rows, WIDTH, requires_grad=True) for _ in range(ranks)]
        together = [torch.cat(apart).detach().requires_grad_()]
        found = in_turns({"apart": side(apart), "together": side(together)}, 31)
        slower = spread(ratios(found["apart"], found["together"], "seconds"))
        print(f"{ranks} ranks with {rows} rows for an expert each: {slower} times as long")


def compute_large():
    cases = [
        ("Moonlight", MOONLIGHT, 16, [(1, "sharded"), (8, "replicated"), (16, "replicated")]),
        ("DeepSeek-V3", DEEPSEEK_V3, 512, [(1, "sharded"), (64, "sharded"), (256, "sharded")]),
    ]
    length, sequences = 4096, 4
    with temporary_daemon() as daemon:
        (daemon.folder / "zeros.bin").write_bytes(bytes(40 << 20))
        for name, model, ranks, layouts in cases:
            training = {"steps": 1, "micro_batch_size": sequences, "batch_size": sequences * ranks}
            training |= {"precision": "bf16", "optimizer": "muon", "activation_checkpointing": True}
            for group, weights in layouts:
                resources = {
                    "device": "cuda",
                    "ranks": ranks,
                    "expert_ranks": group,
                    "weights": weights,
                }
                data = {"train": "zeros.bin", "sequence_length": length}
                job = {"model": model, "data": data, "training": training, "resources": resources}
                plan = daemon.json("plan", daemon.write(job), "--ranks-per-host=8")
                taken = model["num_experts_per_tok"] / model["n_routed_experts"]
                active = sum(
                    torch.Size(p["shape"]).numel() * (taken if ".experts." in p["name"] else 1)
                    for p in plan["parameters"]
                    if "embed_tokens" not in p["name"]
                )
                print(
                    f"{name}, {resources}: {describe_large(plan, 8 * active * length * sequences)}",
                    flush=True,
                )


if __name__ == "__main__":
    parts = {"bytes": count_bytes, "time": time_steps, "large": compute_large}
    (parts | {"memory": memory, "price": price})[sys.argv[1]]()
