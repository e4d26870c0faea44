"""An mpirun for a daemon's config, under which one machine passes for several hosts or GPUs.

Like a Slurm job's first process, it writes the ranks' places into attempt.json before they start.
"""

import json
import os
import shutil
import sys
from pathlib import Path

# NCCL lets ranks share a card if it takes each for a host of its own.
_AS_A_HOST = (
    'NCCL_HOSTID=rank-$OMPI_COMM_WORLD_RANK NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 exec "$@"'
)


def pretending_mpirun(folder, ranks_per_host=0, shares_gpu=False):
    """Writes the program into `folder`, and returns its path."""
    real = Path(shutil.which("mpirun"))
    program = Path(folder, "pretence/bin/mpirun")
    program.parent.mkdir(parents=True)
    (program.parents[1] / "lib").symlink_to(real.parents[1] / "lib")
    arguments = f"{__file__} {real} {ranks_per_host} {int(shares_gpu)}"
    program.write_text(f'#!/bin/sh\nexec {sys.executable} {arguments} "$@"\n')
    program.chmod(0o755)
    return str(program)


def _launch(mpirun, ranks_per_host, shares_gpu, *arguments):
    arguments = list(arguments)
    if "train" in arguments:
        worker = arguments.index("train") - 1
        path = Path(arguments[worker + 2], "attempt.json")
        attempt = json.loads(path.read_text())
        for rank, place in enumerate(attempt["places"]):
            if int(ranks_per_host):
                place["host"] = f"host-{rank // int(ranks_per_host)}"
            if int(shares_gpu) and "gpu" in place:
                place["gpu"] = 0
        path.write_text(json.dumps(attempt))
        if int(shares_gpu):
            arguments[worker:worker] = ["sh", "-c", _AS_A_HOST, "sh"]
    os.execv(mpirun, [mpirun, *arguments])


if __name__ == "__main__":
    _launch(*sys.argv[1:])
