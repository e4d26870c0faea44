"""A job's entry that wraps an example's task, to keep its batches and to kill a rank once."""

import importlib
import os
import random
import signal
from pathlib import Path

import numpy as np
import torch

import muond


def build(example, notes, arguments):
    task = importlib.import_module(example).build(**arguments)
    loss, notes = task.loss, Path(notes)

    def watched(module, batch):
        step = muond.step()
        if step.training and (notes / "keep").exists():
            generators = torch.get_rng_state(), np.random.get_state(), random.getstate()
            torch.save((step, batch, generators), notes / f"batch-{len(list(notes.iterdir())):04}")
        is_victim = step.number == 4 and os.environ.get("OMPI_COMM_WORLD_RANK") == "1"
        if is_victim and (notes / "kill").exists():
            (notes / "kill").unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return loss(module, batch)

    task.loss = watched
    return task
