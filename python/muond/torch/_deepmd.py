"""DeePMD-kit's HybridMuon, from the block of its input file."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from muond.parameters.modules import Model
from muond.torch._optimizer import HybridMuon
from muond.torch._routing import Keys

_MUON_KEYS = {
    "lr": "lr",
    "momentum": "momentum",
    "muon_momentum": "momentum",
    "weight_decay": "weight_decay",
    "lr_adjust": "lr_adjust",
    "lr_adjust_coeff": "lr_adjust_coeff",
    "muon_mode": "muon_mode",
    "enable_gram": "enable_gram",
    "magma_muon": "magma",
}
# `flash_muon` only chooses a kernel upstream.
_OTHER_KEYS = ("type", "adam_beta1", "adam_beta2", "flash_muon")
_ARGUMENTS = ("routes", "max_grad_norm", "group", "heads", "stats_every")


class DeepmdMuon(HybridMuon):
    """Upstream routes by name and shape alone."""

    _has_roles = False


def from_deepmd(
    model: Model,
    block: Keys,
    learning_rate: float | Callable[[int], float],
    **keywords: Any,
) -> HybridMuon:
    """The optimizer that DeePMD-kit builds from `block`, its "optimizer" dict.

    `learning_rate` is a number, which a torch scheduler may then scale, or a function of the step,
    counted from 0. The keywords are further keys of `muon`, and HybridMuon's other arguments.
    """
    arguments = {key: keywords.pop(key) for key in _ARGUMENTS if key in keywords}
    first_rate = learning_rate(0) if callable(learning_rate) else learning_rate
    muon = _muon_keys(block, {"preset": "deepmd", "lr": first_rate}, keywords)
    betas = [block.get("adam_beta1", 0.9), block.get("adam_beta2", 0.95)]
    optimizer = DeepmdMuon(model, muon, {"betas": betas}, **arguments)
    if callable(learning_rate):
        divisors = {"muon": 1, "adamw": optimizer._routing.resolved["adamw_divisor"]}

        def set_rates(own: Any, *_: object) -> None:
            rate = float(learning_rate(own.param_groups[0]["steps"]))
            for group in own.param_groups:
                group["lr"] = rate / divisors[group["name"]]

        optimizer.register_step_pre_hook(set_rates)
    return optimizer


def _muon_keys(block: Keys, fixed: Keys, keywords: Keys) -> Keys:
    if block.get("type") != "HybridMuon":
        raise ValueError(f"the block's type must be HybridMuon, not {block.get('type')!r}")
    known = [*_OTHER_KEYS, *_MUON_KEYS]
    if unknown := [key for key in block if key not in known]:
        raise ValueError(f"{unknown[0]} is not a key of the block; they are {', '.join(known)}")
    muon = dict(fixed)
    given = [(_MUON_KEYS[key], value) for key, value in block.items() if key in _MUON_KEYS]
    for key, value in [*given, *keywords.items()]:
        if key in muon:
            raise ValueError(f"{key} is given twice; keep one")
        muon[key] = value
    # Upstream takes the mode in any case, and a negative decay as none.
    if isinstance(mode := muon.get("muon_mode"), str):
        muon["muon_mode"] = mode.lower()
    if isinstance(decay := muon.get("weight_decay"), int | float):
        muon["weight_decay"] = max(decay, 0)
    return muon
