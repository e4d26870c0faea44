"""Finds out whether a task's loss may be taken over a part of the batch at a time."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map
from torch.utils.data import default_collate
from torch.utils.flop_counter import FlopCounterMode

from muond._worker.failures import headline
from muond._worker.losses import summed_loss
from muond._worker.seeds import seed_all
from muond._worker.tensors import send_to, spread
from muond.tasks import Step, Task, running

_FEWEST, _MOST = 4, 256
# What a second, larger trial may take for one pass over its samples.
_MOST_FLOPS = 1e11
_ELEMENTS = 4096
_DROPOUTS = {getattr(functional, name) for name in dir(functional) if "dropout" in name}
_WEIGHTED = {functional.cross_entropy, functional.nll_loss}
_SUMS = {"sum", "mean", "count_nonzero"}
_DIVISIONS = {"div", "div_", "divide", "true_divide", "__truediv__", "__itruediv__"}

Measure = Callable[..., torch.Tensor]


class _JoinsSamples(Exception):
    """The loss divides by weights or a mask of the whole batch, however rarely those differ."""


class _Watch(TorchFunctionMode):
    """Turns off dropout, whose masks depend on the batch's shape, and raises `_JoinsSamples`."""

    def __init__(self, samples: int) -> None:
        super().__init__()
        self._samples = samples
        # The sums over the batch that have no gradient, and what is worked out from them.
        self._totals: set[torch.Tensor] = set()

    def _is_total(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value in self._totals

    def _follow(self, name: str, args: Any, result: Any) -> None:
        if not isinstance(result, torch.Tensor):
            return
        if result.requires_grad:
            if name in _DIVISIONS and any(map(self._is_total, args[1:2])):
                raise _JoinsSamples
        elif result.numel() == 1:
            adds = name in _SUMS and args and isinstance(args[0], torch.Tensor)
            if (adds and args[0].numel() % self._samples == 0) or any(map(self._is_total, args)):
                self._totals.add(result)

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if function in _DROPOUTS:
            return args[0]
        is_weighted = function in _WEIGHTED and kwargs.get("weight") is not None
        if is_weighted and kwargs["reduction"] == "mean" and not args[1].is_floating_point():
            raise _JoinsSamples
        if function is functional.scaled_dot_product_attention and "dropout_p" in kwargs:
            kwargs["dropout_p"] = 0.0
        result = function(*args, **kwargs)
        if self._samples > 1:
            self._follow(getattr(function, "__name__", ""), args, result)
        return result


def _measure(task: Task, step: Step) -> Measure:
    """Gives the count, the summed loss and a part of each gradient, in one vector."""
    weights = [weight for weight in task.module.parameters() if weight.requires_grad]
    device = next(task.module.parameters()).device
    seed_all(0, device)
    # A layer that starts at zero would hide all that comes before it.
    for weight in (weight for weight in weights if not weight.any()):
        weight.data.normal_(0, 0.1)
    buffers = {buffer: buffer.clone() for buffer in task.module.buffers()}
    saved = set(task.module.state_dict(keep_vars=True).values())

    def measure(samples: list[Any], seed: int = 0) -> torch.Tensor:
        for buffer in buffers.keys() & saved:
            buffer.data.copy_(buffers[buffer])
        seed_all(seed, device)
        batch = (task.collate or default_collate)(samples)
        batch = tree_map(lambda leaf: send_to(device, leaf), batch)
        with running(step), torch.enable_grad(), _Watch(len(samples)):
            loss, count = summed_loss(task, batch, len(samples))
        if loss.requires_grad:
            loss.backward()
        parts = [torch.tensor([count, loss.item()], dtype=torch.float64)]
        for weight in weights:
            gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad.to_dense()
            parts.append(spread(gradient, _ELEMENTS).double().cpu())
            weight.grad = None
        return torch.cat(parts)

    return measure


def _agree(a: torch.Tensor, b: torch.Tensor, tolerance: float) -> bool:
    parts = (slice(1), slice(1, 2), slice(2, None))
    return all((a - b)[part].norm() <= tolerance * a[part].norm() for part in parts)


def _is_mean(measure: Measure, samples: list[Any], tolerance: float) -> bool:
    size, whole = len(samples) // 4, measure(samples)
    a, b, c, d = (samples[first : first + size] for first in range(0, 4 * size, size))
    # Two halves may have as many targets by chance, which hides a mean of means.
    cuts = ((a + b, c + d), (a + c, b + d))
    if all(_agree(whole, measure(one) + measure(other), tolerance) for one, other in cuts):
        return True
    if _agree(whole, measure(samples, seed=1), tolerance):
        return False
    # A loss that draws noise gives each place of a batch the same draws under one seed. So an
    # exchange of samples between two batches, at their places, leaves the sum of both as it was.
    if not _agree(measure(a + b) + measure(c + d), measure(a + d) + measure(c + b), tolerance):
        return False
    # A sum that is given for a mean passes that, but grows with the square of the batch.
    sizes = [
        sum(abs(measure(part, seed)[1].item()) for part in parts for seed in range(4))
        for parts in ([samples], cuts[0])
    ]
    return sizes[0] <= 2**0.5 * sizes[1]


def _is_independent(task: Task, read: Callable[[int], list[Any]], step: Step, batch: int) -> bool:
    coarsest = max(torch.finfo(weight.dtype).eps for weight in task.module.parameters())
    measure, tolerance = _measure(task, step), max(1e-4, 8 * coarsest)
    if not _is_mean(measure, read(_FEWEST), tolerance):
        return False
    # Few samples seldom hold a pair of one label. The work is counted, since a clock would make the
    # answer depend on the host.
    with FlopCounterMode(display=False) as counter:
        measure(read(_FEWEST))
    affordable = int(_MOST_FLOPS * _FEWEST / max(1, counter.get_total_flops()))
    count = min(batch, _MOST, affordable) // 4 * 4
    return count <= _FEWEST or _is_mean(measure, read(count), tolerance)


def why_batches_stay_whole(
    task: Task, read: Callable[[int], list[Any]], training: dict[str, Any]
) -> str:
    """Empty if the loss is a mean over independent samples. `read` gives so many of them."""
    # A term may be warmed up or annealed, so neither end of the run will do.
    step = Step(training["steps"] // 2 + 1, training["steps"], 0.0, 0.0, training=True)
    sys.breakpointhook = lambda *_, **__: None
    try:
        if _is_independent(task, read, step, training["batch_size"]):
            return ""
    except _JoinsSamples:
        return (
            "the loss divides by its batch's class weights or mask; with (sum, count) it need not"
        )
    # The run itself reports a loss that always fails, with its traceback.
    except Exception as error:
        return f"the loss could not be tried on a part of the batch ({headline(error):.200})"
    return "the loss is no mean over independent samples"
