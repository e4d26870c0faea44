"""Resolves the `muon`, `adamw` and `routes` blocks against a preset, as a job's are."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from muond.optim import keys

Block = Mapping[str, Any]


@dataclass(frozen=True)
class Muon:
    """The keys of `training.muon`, with the `torch` preset's values."""

    preset: str = "torch"
    lr: Any = 1e-3
    weight_decay: float = 0.1
    momentum: float = 0.95
    # The first update's momentum, and the updates that it takes to reach `momentum`.
    momentum_warmup: tuple[float, int] | None = None
    nesterov: bool = True
    dampening: float = 0.0
    adjust_lr_fn: str = "original"
    lr_adjust_coeff: float = 0.2
    lr_adjust: float = 0.0
    ns_coefficients: Any = "jordan"
    ns_steps: int = 5
    ns_precision: str = "auto"
    eps: float = 1e-7
    enable_gram: bool = False
    muon_mode: str | None = None
    magma: bool = False
    cautious_weight_decay: bool = False

    def scale(self, rows: int, cols: int) -> float:
        """The factor on the update of a matrix with `rows` outputs."""
        return {
            "original": math.sqrt(max(1, rows / cols)),
            "match_rms_adamw": self.lr_adjust_coeff * math.sqrt(max(rows, cols)),
            "spectral_unclamped": math.sqrt(rows / cols),
            "none": 1.0,
        }[self.adjust_lr_fn]


@dataclass(frozen=True)
class AdamW:
    """The keys of `training.adamw`, with the `torch` preset's values."""

    lr: Any = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.01


@dataclass(frozen=True)
class Rule:
    match: str
    # None leaves the parameters on their default routes.
    to: str | None = None
    split: tuple[int, ...] = ()
    heads: int | None = None
    view: str | None = None
    lr_scale: float = 1.0
    weight_decay: float | None = None


@dataclass(frozen=True)
class Settings:
    muon: Muon
    adamw: AdamW
    rules: tuple[Rule, ...]


_PRESETS = {
    "torch": (Muon(), AdamW()),
    "deepmd": (
        Muon(
            lr=5e-4,
            weight_decay=0.001,
            adjust_lr_fn="match_rms_adamw",
            lr_adjust_coeff=0.18,
            ns_coefficients="two_stage",
            enable_gram=True,
            muon_mode="slice",
            magma=True,
        ),
        AdamW(betas=(0.9, 0.95), eps=1e-20),
    ),
    "burn": (Muon(weight_decay=0.0), AdamW(eps=1e-5, weight_decay=1e-4)),
    "dion": (
        Muon(
            lr=0.01,
            weight_decay=0.01,
            nesterov=False,
            adjust_lr_fn="spectral_unclamped",
            ns_coefficients="polar_express",
            eps=1e-8,
        ),
        AdamW(betas=(0.9, 0.95)),
    ),
}


def _own_length(coefficients: Any) -> int | None:
    """A schedule's number of steps. It has none if it repeats one triple `ns_steps` times."""
    if isinstance(coefficients, str):
        return {"you": 5, "polar_express": 5, "two_stage": 10}.get(coefficients)
    return len(coefficients) if isinstance(coefficients[0], tuple) else None


def _resolve_muon(given: dict[str, Any]) -> Muon:
    if given.get("lr_adjust", 0) > 0:
        given.setdefault("adjust_lr_fn", "original")
    # Otherwise the preset's Gram schedule would replace the user's own on most matrices.
    if given.get("ns_coefficients", "two_stage") != "two_stage":
        given.setdefault("enable_gram", False)
    if (warmup := given.get("momentum_warmup")) is not None:
        given["momentum_warmup"] = warmup.get("from", 0.85), warmup.get("steps", 300)
    muon = dataclasses.replace(_PRESETS[given.get("preset", "torch")][0], **given)
    length = _own_length(muon.ns_coefficients)
    if length is None:
        return muon
    if given.get("ns_steps", length) != length:
        keys.refuse(
            "muon.ns_steps",
            f"is {muon.ns_steps}, but these ns_coefficients have {length} steps; "
            "remove it, or use the ns_coefficients jordan",
        )
    return dataclasses.replace(muon, ns_steps=length)


def _resolve_rule(key: str, given: dict[str, Any]) -> Rule:
    views = sum(bool(given.get(name)) for name in ("split", "heads", "view"))
    if views > 1:
        keys.refuse(key, "takes only one of split, heads and view")
    to, is_tuned = given.get("to"), bool({"lr_scale", "weight_decay"} & given.keys())
    if to is None and (views or not is_tuned):
        keys.refuse(f"{key}.to", "is missing")
    if views and to != "muon":
        keys.refuse(key, f"split, heads and view go with the muon route, not with {to}")
    if to == "frozen" and is_tuned:
        keys.refuse(key, "a frozen parameter takes no lr_scale or weight_decay")
    if to == "adam" and "weight_decay" in given:
        keys.refuse(key, "the adam route has no decay; send it to adamw")
    return Rule(**given)


def resolve(muon: Block | None, adamw: Block | None, routes: Sequence[Block] | None) -> Settings:
    """Raises ValueError, with the key, for what a job would be refused for."""
    own = _resolve_muon(keys.MUON("muon", {} if muon is None else muon))
    adam = keys.ADAMW("adamw", {} if adamw is None else adamw)
    if own.preset in ("deepmd", "dion"):
        adam = {"lr": own.lr, "weight_decay": own.weight_decay} | adam
    rules = keys.ROUTES("routes", () if routes is None else routes)
    return Settings(
        own,
        dataclasses.replace(_PRESETS[own.preset][1], **adam),
        tuple(_resolve_rule(f"routes[{index}]", rule) for index, rule in enumerate(rules)),
    )


def deepmd_blocks(block: Block, learning_rate: Any, more: Block) -> tuple[Block, Block]:
    """DeePMD-kit's `optimizer` block as `muon` and `adamw`. `more` has further keys of `muon`."""
    given = keys.DEEPMD("optimizer", block)
    if {"momentum", "muon_momentum"} <= given.keys():
        keys.refuse("optimizer.momentum", "also given as muon_momentum; keep one")
    if "weight_decay" in given:
        given["weight_decay"] = max(0.0, given["weight_decay"])
    beta1, beta2 = _PRESETS["deepmd"][1].betas
    adamw = {"betas": [given.pop("adam_beta1", beta1), given.pop("adam_beta2", beta2)]}
    del given["type"]
    given.pop("flash_muon", None)  # Upstream, it only chooses a kernel.
    names = {"muon_momentum": "momentum", "magma_muon": "magma"}
    muon = {"preset": "deepmd", "lr": learning_rate}
    muon |= {names.get(name, name): value for name, value in given.items()}
    for name in muon.keys() & more.keys():
        keys.refuse(name, "is already set by the optimizer block or learning_rate; keep one")
    return muon | dict(more), adamw
