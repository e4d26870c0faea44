"""DeePMD-kit's HybridMuon, from the block of its input file."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from muond.optim.settings import Block, deepmd_blocks
from muond.parameters.paths import Model
from muond.torch._optimizer import HybridMuon

_ARGUMENTS = (
    "routes",
    "max_grad_norm",
    "group",
    "heads",
    "stats_every",
    "kernels",
    "routes_of",
    "shard_state",
)


class DeepmdMuon(HybridMuon):
    _had_roles_in_0_2 = False


def from_deepmd(
    model: Model,
    block: Block,
    learning_rate: float | Callable[[int], float],
    **keywords: Any,
) -> HybridMuon:
    """The optimizer that DeePMD-kit builds from `block`, its "optimizer" dict.

    `learning_rate` is a number, which a torch scheduler may then scale, or a function of the step,
    counted from 0. The keywords are further keys of `muon`, and HybridMuon's other arguments.
    """
    arguments = {key: keywords.pop(key) for key in _ARGUMENTS if key in keywords}
    first_rate = learning_rate(0) if callable(learning_rate) else learning_rate
    optimizer = DeepmdMuon(model, *deepmd_blocks(block, first_rate, keywords), **arguments)
    if callable(learning_rate):
        divisors = {"muon": 1, "adamw": optimizer._form.settings.adamw_divisor}

        def set_rates(stepping: Any, *_: object) -> None:
            # A checkpointer sets the rates to 0 for the step by which it asks for the state.
            if not (stepping.state or any(group["lr"] for group in stepping.param_groups)):
                return
            rate = float(learning_rate(stepping.param_groups[0]["steps"]))
            for group in stepping.param_groups:
                group["lr"] = rate / divisors.get(group.get("name"), 1)

        optimizer.register_step_pre_hook(set_rates)
    return optimizer
