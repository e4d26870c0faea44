"""Calls a task's loss, and turns what it gives into a sum and a count."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from muond._worker.failures import Refusal
from muond.tasks import Task

_NO_LABEL = -100


def _count_of_targets(module: Any, labels: Any, logits: Any) -> torch.Tensor | None:
    """Where a model gives its mean over those of its places that have a label."""
    if not (torch.is_tensor(labels) and torch.is_tensor(logits)) or labels.is_floating_point():
        return None
    if labels.shape != logits.shape[:-1]:
        return None
    # A causal model of transformers predicts each label from the place before it.
    shifts = (
        hasattr(module, "can_generate")
        and module.can_generate()
        and not module.config.is_encoder_decoder
    )
    count: torch.Tensor = labels[..., int(shifts) :].ne(_NO_LABEL).sum()
    return count


def _default_loss(module: nn.Module, batch: Any, counts_targets: bool) -> Any:
    output = module(**batch) if isinstance(batch, Mapping) else None
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if loss is None:
        raise Refusal(
            "model.entry",
            "without `loss=`, samples must be dicts for which module(**batch).loss is the loss",
        )
    logits = (
        output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    )
    count = _count_of_targets(module, batch.get("labels"), logits) if counts_targets else None
    # The mean over no target is NaN.
    return loss if count is None else (torch.where(count > 0, loss * count, 0), count)


def _sum_and_count(found: Any, samples: int) -> tuple[torch.Tensor, float]:
    loss, count = found if isinstance(found, tuple) and len(found) == 2 else (found, None)
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        what = (
            f"a tensor of shape {list(loss.shape)}"
            if torch.is_tensor(loss)
            else f"a {type(loss).__name__}"
        )
        raise Refusal("model.entry", f"its loss gave {what}, and must give a mean, or (sum, count)")
    loss = loss.reshape(()).to(torch.promote_types(loss.dtype, torch.float32))
    if count is None:
        return loss * samples, samples
    count = float(count.detach() if torch.is_tensor(count) else count)
    if not 0 <= count < float("inf"):
        raise Refusal("model.entry", f"its loss gave a count of {count}")
    return loss, count


def summed_loss(
    task: Task, batch: Any, samples: int, counts_targets: bool = True
) -> tuple[torch.Tensor, float]:
    """Release 0.2.0 did not count the targets of the default loss."""
    if task.loss:
        return _sum_and_count(task.loss(task.module, batch), samples)
    return _sum_and_count(_default_loss(task.module, batch, counts_targets), samples)
