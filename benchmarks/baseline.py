"""A job's step in PyTorch at its best: Hugging Face's model with fused attention under DDP and
autocast, fused AdamW and torch.optim.Muon, with peft for LoRA.

    baseline.py JOB_JSON STEPS

The job's own key `peer` may give `namespaces`, the network namespace of each rank, and `fsdp`, for
FSDP2 in the place of DDP.

It prints a line once it has started. Each line of input then names what to compile: any of `model`
and `muon`. It answers with a line of the median `step_ms` and `optimizer_ms`, as muond defines
them, and the peak memory so far.
"""

import contextlib
import json
import os
import resource
import statistics
import sys
import tempfile
import time

import torch
import transformers
from torch import distributed
from torch.distributed.fsdp import fully_shard

from muond._worker.autocast import autocast_experts
from support import peer_muon

# Where a step is this long, no other comes after the first that is timed.
LONG_STEP_SECONDS = 3


def build(keys):
    keys = dict(keys)
    lora = keys.pop("lora", None)
    if "from" in keys:
        model = transformers.AutoModelForCausalLM.from_pretrained(keys["from"], dtype=torch.float32)
    else:
        config = transformers.AutoConfig.for_model(keys.pop("type"), **{"vocab_size": 256} | keys)
        model = transformers.AutoModelForCausalLM.from_config(config)
    model.config.use_cache = False
    autocast_experts()
    if lora:
        import peft

        model = peft.get_peft_model(
            model, peft.LoraConfig(r=lora["rank"], target_modules="all-linear")
        )
    return model.train()


class Either(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model
        self.losses = {False: self.loss, True: torch.compile(self.loss)}

    def loss(self, tokens):
        return self.model(input_ids=tokens, labels=tokens).loss

    def forward(self, tokens, compiled):
        return self.losses[compiled](tokens)


class Trainer:
    def __init__(self, job):
        self.training, self.length = job["training"], job["data"]["sequence_length"]
        self.device, ranks = job["resources"]["device"], job["resources"]["ranks"]
        with torch.device(self.device):
            self.model = Either(build(job["model"]))
        self.is_sharded = job.get("peer", {}).get("fsdp", False)
        if self.is_sharded:
            # It gathers the weights once a step, which is its least traffic.
            for part in (*self.model.model.model.layers, self.model):
                fully_shard(part, reshard_after_forward=False)
        trained = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        hidden = {
            name
            for name, p in trained.items()
            if p.dim() > 1 and (".layers." in name or ".h." in name) and "mlp.gate." not in name
        }
        matrices = [p for name, p in trained.items() if name in hidden]
        self.muon = (peer_muon.ShardedMuon if self.is_sharded else peer_muon.Muon)(matrices)
        rest = [p for name, p in trained.items() if name not in hidden]
        self.adamw = torch.optim.AdamW([{"params": rest}], fused=True)
        self.wrapped = self.model
        if ranks > 1 and not self.is_sharded:
            self.wrapped = torch.nn.parallel.DistributedDataParallel(
                self.model, gradient_as_bucket_view=True
            )
        self.batches = self.training["batch_size"] // self.training["micro_batch_size"] // ranks

    def now(self):
        torch.get_device_module(self.device).synchronize()
        return time.perf_counter()

    def step(self, compiled):
        """The seconds of the step, and of its update."""
        start = self.now()
        shape = (self.training["micro_batch_size"], self.length)
        for index in range(self.batches):
            is_last = index + 1 == self.batches
            if self.is_sharded:
                self.model.set_requires_gradient_sync(is_last)
                self.model.set_reshard_after_backward(is_last)
            waits = self.wrapped is not self.model and not is_last
            with self.wrapped.no_sync() if waits else contextlib.nullcontext():
                is_bf16 = self.training.get("precision") == "bf16"
                with torch.autocast(self.device, torch.bfloat16, enabled=is_bf16):
                    tokens = torch.randint(256, shape, device=self.device)
                    loss = self.wrapped(tokens, "model" in compiled)
                (loss / self.batches).backward()
        reduced = self.now()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.training["max_grad_norm"])
        self.muon.step() if self.is_sharded else self.muon.step("muon" in compiled)
        self.adamw.step()
        self.model.zero_grad()
        end = self.now()
        return end - start, end - reduced


def measure(trainer, compiled, steps):
    times = []
    while len(times) < steps:
        times.append(trainer.step(compiled))
        longest = torch.tensor(times[-1][0])
        distributed.all_reduce(longest, distributed.ReduceOp.MAX)
        if longest > LONG_STEP_SECONDS:
            break
    step, optimizer = (1000 * statistics.median(own) for own in zip(*times, strict=True))
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if trainer.device == "cuda":
        peak = torch.cuda.max_memory_reserved()
        # The other side needs the room for its turn.
        torch.cuda.empty_cache()
    return {"step_ms": step, "optimizer_ms": optimizer, "peak_bytes": peak}


def serve(rank, job, steps, meeting_place, orders):
    torch.set_num_threads(1)
    torch.compiler.config.recompile_limit = 64
    if namespaces := job.get("peer", {}).get("namespaces"):
        with open(f"/run/netns/{namespaces[rank]}") as namespace:
            os.setns(namespace)
        os.environ["GLOO_SOCKET_IFNAME"] = "cable"
    distributed.init_process_group(
        "gloo", f"file://{meeting_place}/store", rank=rank, world_size=job["resources"]["ranks"]
    )
    trainer, warm = Trainer(job), set()
    distributed.barrier()
    if rank == 0:
        print("ready", flush=True)
    while True:
        line = [orders.readline() if rank == 0 else None]
        distributed.broadcast_object_list(line)
        if not line[0]:
            break
        compiled = line[0].split()
        if line[0] not in warm or trainer.device == "cuda":
            warm.add(line[0])
            trainer.step(compiled)
        found = measure(trainer, compiled, steps)
        if rank == 0:
            print(json.dumps(found), flush=True)
    distributed.destroy_process_group()


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    peer_muon.choose_precision()
    # A forked process closes `sys.stdin`, but not another file on its descriptor.
    with tempfile.TemporaryDirectory() as folder, open(0, closefd=False) as orders:
        torch.multiprocessing.start_processes(
            serve,
            (job, int(sys.argv[2]), folder, orders),
            job["resources"]["ranks"],
            start_method="fork",
        )
