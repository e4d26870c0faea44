"""Checks for mistakes that would otherwise show late or never."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Sequence
from typing import Any

import torch

from muond.torch._layout import Form, Layout, local

_SAMPLES = 64
# Far above what kernels of unfixed order give, and far below what other data gives.
_MOST_DIFFERENCE = 0.01
# By module: the functions that write rank 0's `state_dict()` alone.
_LONE_SAVERS = {
    "transformers.trainer": "_save_optimizer_and_scheduler",
    "accelerate.checkpointing": "save_accelerator_state",
}


def check_reduced(layout: Layout, gradients: Sequence[torch.Tensor | None]) -> bool:
    """Collective. Ranks read only their own rows of a gradient, so all must have the same one.

    Returns false if it cannot tell, since a gradient is not finite.
    """
    if not layout.has(Form.SHARE):
        return True
    sample = torch.zeros(len(gradients), _SAMPLES, dtype=torch.float64, device=layout.device)
    for row, gradient, place in zip(sample, gradients, layout.places, strict=True):
        if gradient is not None and not place.boxes:
            some = local(gradient).flatten()[:: gradient.numel() // _SAMPLES + 1]
            row[: len(some)] = some
    first, *others = layout.from_all_ranks(sample.cpu())
    if not all(values.isfinite().all() for values in (first, *others)):
        return False
    for rank, theirs in enumerate(others, 1):
        if (theirs - first).norm() > _MOST_DIFFERENCE * first.norm():
            raise ValueError(
                f"ranks 0 and {rank} have different gradients, and HybridMuon does not add them "
                "up. Run the model through DistributedDataParallel; or, if the ranks train apart, "
                "give each a `group=` of its own"
            )
    return True


def check_saving(layout: Layout) -> None:
    """Refuses a trainer that would write one rank's share as if it were the whole state.

    No trainer tells an optimizer about itself, so this looks for one among the callers.
    """
    if layout.group is None:
        return
    if (trainer := _calling("transformers.trainer")) is not None:
        from muond.torch.transformers import GatherState

        saves = trainer.args.save_strategy != "no" and not trainer.args.save_only_model
        is_needed = saves and not trainer.is_fsdp_enabled
        callbacks = trainer.callback_handler.callbacks
        _require(is_needed, GatherState, callbacks)
        # It must come after every callback that may ask for a checkpoint.
        callbacks.sort(key=lambda callback: isinstance(callback, GatherState))
        if getattr(trainer.args, "enable_jit_checkpoint", False) and not trainer.is_fsdp_enabled:
            raise ValueError(
                "enable_jit_checkpoint saves without a call to all ranks, so HybridMuon cannot "
                "gather its state for it; turn it off, or use FSDP"
            )
    if (trainer := _calling("lightning.pytorch.trainer.trainer")) is not None:
        from muond.torch import lightning

        is_needed = layout.has(Form.SHARE) and lightning.gathers_only_dtensors(trainer)
        _require(is_needed, lightning.GatherState, trainer.callbacks)


def check_share_may_be_saved() -> None:
    """Refuses a call of `state_dict` from a framework that would keep one rank's share."""
    frame = inspect.currentframe()
    passes_on = (__name__, "muond.torch._optimizer", "accelerate.optimizer")
    while frame is not None and frame.f_globals.get("__name__") in passes_on:
        frame = frame.f_back
    if frame and _LONE_SAVERS.get(frame.f_globals.get("__name__", "")) == frame.f_code.co_name:
        raise ValueError(
            "this would save only one rank's share of HybridMuon's state; call its "
            "consolidate_state_dict() on all ranks first"
        )


def _calling(module: str) -> Any:
    """The Trainer of that module, if one of its methods is on the stack."""
    kind = getattr(sys.modules.get(module), "Trainer", None)
    frame = inspect.currentframe()
    while kind is not None and frame is not None:
        if frame.f_globals.get("__name__") == module:
            caller = frame.f_locals.get("self")
            if isinstance(caller, kind):
                return caller
        frame = frame.f_back
    return None


def _require(is_needed: bool, kind: type, callbacks: Sequence[object]) -> None:
    if is_needed and not any(isinstance(callback, kind) for callback in callbacks):
        raise ValueError(
            "the Trainer would save only one rank's share of HybridMuon's state; add "
            f"{kind.__module__}.GatherState() to its callbacks"
        )
