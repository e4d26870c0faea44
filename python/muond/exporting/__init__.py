"""Turns a PyTorch module into a folder that muond's workers train without Python."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from muond.errors import ExportError

if TYPE_CHECKING:
    import torch

    from muond.exporting._compiler import Inputs

__all__ = ["ExportError", "export", "export_tasks"]


def export(
    module: torch.nn.Module,
    example_inputs: Inputs,
    folder: str | os.PathLike[str],
    *,
    heads: Sequence[str] = (),
) -> None:
    """Compiles `module`'s loss and gradients for `model: {type: exported, from: FOLDER}`.

    `forward` returns the mean loss of a batch, or (sum, count) if batches differ in their number
    of targets. `example_inputs` are its arguments, in order or by
    name, with samples along the first dimension; their count becomes `micro_batch_size`. `heads`
    are globs for the names of output layers, which stay on AdamW.
    """
    from muond.exporting._compiler import write_folder

    write_folder(module, {"main": (module, example_inputs)}, folder, heads)


def export_tasks(
    tasks: Mapping[str, tuple[torch.nn.Module, Inputs]],
    folder: str | os.PathLike[str],
    *,
    heads: Sequence[str] = (),
) -> None:
    """Like `export`, for several losses: by name, a module and its example inputs.

    A parameter that modules share has one state and one update. Its name is `TASK.NAME` of the
    first task that has it.
    """
    import torch

    from muond.exporting._compiler import write_folder

    write_folder(
        torch.nn.ModuleDict({name: task[0] for name, task in tasks.items()}), tasks, folder, heads
    )
