"""Runs a test's function on several real processes, which form a Gloo process group."""

import multiprocessing
import os
import runpy
import socket
import tempfile
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import torch
from torch import distributed

# The ranks are forked from one process that has done the imports, which take most of the time.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload([
    "pytest", "muond.torch", "torch._dynamo", "torch.distributed.checkpoint.state_dict",
    "torch.distributed.fsdp", "torch.distributed.tensor.parallel", "transformers.trainer",
    "transformers.models.llama.modeling_llama", "peft", "lightning.pytorch",
])  # fmt: skip


def sharing_a_gpu(rank):
    """NCCL lets ranks share a card if it takes each for a host of its own."""
    return {"NCCL_HOSTID": f"rank-{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


def _rank(rank, ranks, port, folder, file, name, backend):
    os.environ |= {
        "RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port),
        "OMP_NUM_THREADS": "1",
    }  # fmt: skip
    torch.set_num_threads(1)
    if backend == "nccl" and torch.cuda.device_count() < ranks:
        os.environ |= sharing_a_gpu(rank)
    try:
        distributed.init_process_group(
            backend, f"file://{folder}/store", timedelta(minutes=10), ranks, rank
        )
        arguments = torch.load(f"{folder}/arguments", weights_only=False)
        torch.save(runpy.run_path(file)[name](*arguments), f"{folder}/{rank}")
        distributed.barrier()
    except BaseException:
        Path(folder, f"error-{rank}").write_text(f"rank {rank}: {traceback.format_exc(-6)}")
        os._exit(1)
    os._exit(0)


def on_ranks(ranks, function, *arguments, backend="gloo"):
    """Returns each rank's result. `function` stands at the top level of its file."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        torch.save(arguments, f"{folder}/arguments")
        shared = (ranks, port, folder, function.__code__.co_filename, function.__name__, backend)
        live = [_CONTEXT.Process(target=_rank, args=(rank, *shared)) for rank in range(ranks)]
        for process in live:
            process.start()
        try:
            while live:
                wait([process.sentinel for process in live])
                failed = [process.exitcode for process in live if process.exitcode]
                errors = sorted(Path(folder).glob("error-*"), key=os.path.getmtime)
                assert not failed, errors[0].read_text() if errors else f"exit code {failed[0]}"
                live = [process for process in live if process.exitcode != 0]
        finally:
            for process in live:
                process.kill()
        return [torch.load(f"{folder}/{rank}", weights_only=False) for rank in range(ranks)]
