"""A job's step in PyTorch: Hugging Face's Llama under DDP, torch.optim.Muon and fused AdamW.

    baseline.py JOB_JSON eager|compile

Prints the median `step_ms` and `optimizer_ms`, as muond defines them.
"""

import contextlib
import json
import statistics
import sys
import tempfile
import time

import torch
import transformers
from torch import distributed

WARM_UP_STEPS = 2
# Where BF16 products are emulated, one step is enough to tell, after that which compiles.
LONG_STEP_SECONDS = 5


def train(rank, job, mode, meeting_place):
    torch.set_num_threads(1)
    ranks, training, length = (
        job["resources"]["ranks"],
        job["training"],
        job["data"]["sequence_length"],
    )
    distributed.init_process_group(
        "gloo", f"file://{meeting_place}/store", rank=rank, world_size=ranks
    )
    keys = {key: value for key, value in job["model"].items() if key != "type"}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=256, use_cache=False, **keys)
    )
    hidden = [p for name, p in model.named_parameters() if "_proj" in name]
    rest = [p for name, p in model.named_parameters() if "_proj" not in name]
    optimizers = [torch.optim.Muon(hidden), torch.optim.AdamW(rest, fused=True)]
    if mode == "compile":
        model.compile()
    wrapped = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    own_batches = training["batch_size"] // training["micro_batch_size"] // ranks

    times = []
    for _ in range(training["steps"]):
        start = time.perf_counter()
        for index in range(own_batches):
            tokens = torch.randint(256, (training["micro_batch_size"], length))
            with wrapped.no_sync() if index + 1 < own_batches else contextlib.nullcontext():
                with torch.autocast("cpu", enabled=training.get("precision") == "bf16"):
                    loss = wrapped(tokens, labels=tokens).loss
                (loss / own_batches).backward()
        reduced = time.perf_counter()
        torch.nn.utils.clip_grad_norm_(model.parameters(), training["max_grad_norm"])
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        times.append((time.perf_counter() - start, time.perf_counter() - reduced))
        longest = torch.tensor(times[-1][0])
        distributed.all_reduce(longest, distributed.ReduceOp.MAX)
        if longest > LONG_STEP_SECONDS and len(times) > (mode == "compile"):
            break
    if rank == 0:
        timed = times[WARM_UP_STEPS:] or times[-1:]
        step, optimizer = (1000 * statistics.median(own) for own in zip(*timed, strict=True))
        print(json.dumps({"step_ms": step, "optimizer_ms": optimizer}))
    distributed.destroy_process_group()


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            train, (job, sys.argv[2], folder), job["resources"]["ranks"], start_method="fork"
        )
