"""Traffic and step time between two hosts, which are network namespaces. Needs root and `tc`.

network.py bytes       bytes on the links a step, against DDP's and against the plan
network.py time        steps on a link that `tbf` has slowed, against DDP and FSDP2
network.py hidden      how much of the reduction the backward pass hides on that link
network.py large       computed from the plan: Llama 70B on 64 to 1,024 GPUs

On a processor without BF16, set PEER_MUON=fp32.
"""

import contextlib
import statistics
import sys
import tempfile

from support.daemon import TINY_JOB, Daemon, as_flags, changed, temporary_daemon
from support.network import Hosts
from support.turns import in_turns, ours, peer, report, spread

JOB = changed(
    TINY_JOB,
    {
        "model": {
            "type": "llama", "hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 8,
            "num_attention_heads": 4,
        },
        "data.validation_fraction": None,
        "training.stats_every": 0,
        "training.muon.schedule": None,
        "training.adamw.schedule": None,
    },
)  # fmt: skip
TIMED_JOB = changed(
    JOB,
    {
        "model.num_hidden_layers": 16, "data.sequence_length": 256, "resources.ranks": 2,
        "training.steps": 5, "training.batch_size": 4, "training.micro_batch_size": 2,
    },
)  # fmt: skip
ROUNDS = 3

LLAMA_70B = {
    "model": {
        "type": "llama", "hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80,
        "num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 128256,
    },
    "data": {"train": "zeros.bin", "sequence_length": 8192},
    "training": {
        "steps": 1, "micro_batch_size": 2, "precision": "bf16", "optimizer": "muon",
        "activation_checkpointing": True,
    },
    "resources": {"device": "cuda", "weights": "sharded"},
}  # fmt: skip
# A GPU's achieved FLOP/s, and its bytes a second each way to other hosts and within its own.
FLOPS, NETWORK, NVLINK = 600e12, 50e9, 450e9


@contextlib.contextmanager
def cluster(ranks_each):
    with Hosts(2) as hosts, tempfile.TemporaryDirectory() as folder:
        daemon = Daemon(folder, hosts.config(folder, ranks_each))
        daemon.start(prefix=hosts.inside(0))
        with contextlib.closing(daemon):
            yield hosts, daemon, [name for name in hosts.names for _ in range(ranks_each)]


def planned_bytes(daemon, job):
    ranks = daemon.json("plan", daemon.write(job))["ranks"]
    return sum(rank["sent_between_hosts_bytes"] for rank in ranks)


def count_bytes():
    with cluster(2) as (hosts, daemon, namespaces):

        def sent_by(work, *arguments):
            before = hosts.sent_bytes()
            work(*arguments)
            return hosts.sent_bytes() - before

        base = changed(JOB, {"resources.ranks": 4, "training.micro_batch_size": 1})
        for batches in (16, 64):
            job = changed(base, {"training.batch_size": batches, "training.steps": 1})
            with peer(job | {"peer": {"namespaces": namespaces}}, ["eager"]) as sides:
                for _ in range(2):
                    theirs = sent_by(sides["eager"])
            print(f"{batches} micro-batches, DDP: {theirs / 1e6:.1f} MB a step")
            for keys in (
                {},
                {"training.reduce_precision": "bf16"},
                {"resources.weights": "sharded_per_host"},
            )[: 3 if batches == 16 else 1]:
                own = changed(job, keys)
                few, many = (
                    sent_by(daemon.train, own, f"--set=training.steps={n}") for n in (1, 4)
                )
                counted = (many - few) / 3
                print(
                    f"  muond {keys}: {counted / 1e6:.1f} MB, {counted / theirs:.2f} of DDP's; "
                    f"the plan is off by {planned_bytes(daemon, own) / counted - 1:+.1%}",
                    flush=True,
                )


@contextlib.contextmanager
def slow_link():
    """A link on which the reduction alone would take as long as the passes."""
    with cluster(1) as (hosts, daemon, namespaces):
        own = ours(daemon, TIMED_JOB)
        # Each host sends the half of its gradient that the other owns.
        size = 4 * daemon.json("plan", daemon.write(TIMED_JOB))["parameter_count"] // 2
        passes_ms = statistics.median(own()["forward_backward_ms"] for _ in range(2))
        rate = 1000 * size / passes_ms
        # The link also carries headers and acknowledgements, so its rate is set by trial.
        hosts.limit(rate)
        rate *= 1000 * hosts.exchange_seconds(size) / passes_ms
        hosts.limit(rate)
        reduction_ms = 1000 * hosts.exchange_seconds(size)
        print(f"the passes: {passes_ms:.0f} ms; the reduction's bytes alone: {reduction_ms:.0f} ms")

        def on_a_fast_link():
            hosts.limit(None)
            row = own()
            hosts.limit(rate)
            return row

        yield {"slow": own, "fast": on_a_fast_link}, namespaces, reduction_ms


def time_steps():
    with slow_link() as (own, namespaces, _), contextlib.ExitStack() as stack:
        sides = {"muond": own["slow"]}
        for name in ("DDP", "FSDP2"):
            about = {"peer": {"namespaces": namespaces, "fsdp": name == "FSDP2"}}
            sides[name] = stack.enter_context(peer(TIMED_JOB | about, ["eager"]))["eager"]
        found = in_turns(sides, ROUNDS)
    for name in ("DDP", "FSDP2"):
        report(f"against {name}", found[name], found["muond"], "step_ms")


def measure_hiding():
    """All that comes before the update, beyond the passes' time on a fast link, is not hidden."""
    with slow_link() as (own, _, reduction_ms):
        found = in_turns(own, 2 * ROUNDS + 1)
    waits = [
        slow["step_ms"] - slow["optimizer_ms"] - fast["forward_backward_ms"]
        for slow, fast in zip(found["slow"], found["fast"], strict=True)
    ]
    print(f"hidden of the reduction: {spread([1 - wait / reduction_ms for wait in waits], '.0%')}")


def describe_large(plan, flops):
    """For the fullest rank, and as if no transfer were hidden. `flops` are a rank's: the forward
    pass twice and the backward pass, without attention's matmuls."""
    rows, passes = plan["ranks"], flops / FLOPS
    away = max(max(r["sent_between_hosts_bytes"], r["received_between_hosts_bytes"]) for r in rows)
    near = max(r["sent_bytes"] - r["sent_between_hosts_bytes"] for r in rows)
    transfers = away / NETWORK + near / NVLINK
    return (
        f"{max(r['memory_bytes'] for r in rows) / 1e9:.0f} GB of memory, {away / 1e9:.0f} GB "
        f"between hosts and {near / 1e9:.0f} GB within; {transfers:.1f} s beside {passes:.1f} s of "
        f"passes, {transfers / (passes + transfers):.1%} of the step"
    )


def compute_large():
    with temporary_daemon() as daemon:
        (daemon.folder / "zeros.bin").write_bytes(bytes(40 << 20))
        for ranks in (64, 256, 1024):
            keys = {"resources.ranks": ranks, "training.batch_size": 2 * ranks}
            plan = daemon.json(
                "plan", daemon.write(LLAMA_70B), *as_flags(keys), "--ranks-per-host=8"
            )
            flops = 8 * plan["parameter_count"] * 2 * 8192
            print(f"{ranks} GPUs: {describe_large(plan, flops)}", flush=True)


if __name__ == "__main__":
    parts = {"bytes": count_bytes, "time": time_steps, "hidden": measure_hiding}
    (parts | {"large": compute_large})[sys.argv[1]]()
