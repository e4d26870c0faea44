"""Resolves the `muon`, `adamw` and `routes` blocks against a preset, as the daemon does a job's."""

import functools
import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from muond.optim import keys
from muond.optim.keys import TABLES, refuse

Block = Mapping[str, Any]

_TRAINING = TABLES["training"]
_SCHEDULE_LENGTHS = {"jordan": None, "you": 5, "polar_express": 5, "two_stage": 10}
_ONLY_IN_JOBS = {
    "schedule": "is for jobs; here, use the framework's own scheduler",
    "qk_clip": "is for jobs, since it needs a model's attention logits",
}


class Keys(SimpleNamespace):
    """A resolved block, with an attribute for each key. One that has no value is None or empty."""

    def given(self) -> dict[str, Any]:
        """A block that resolves to the same."""
        return {
            name: value.given() if isinstance(value, Keys) else value
            for name, value in vars(self).items()
            if value is not None and not (isinstance(value, tuple) and not value)
        }


@dataclass(frozen=True)
class Settings:
    muon: Keys
    adamw: Keys
    rules: tuple[Keys, ...]

    @functools.cached_property
    def conventions(self) -> Keys:
        """The preset's, by the names in core/optim/conventions.h."""
        return Keys(**TABLES["conventions"][self.muon.preset])

    @property
    def adamw_divisor(self) -> float:
        return self.muon.lr_adjust if (self.muon.lr_adjust or 0) > 0 else 1.0

    def scale(self, rows: int, cols: int, as_transposed: bool) -> float:
        """The factor on the update of a matrix with `rows` outputs, or else on its transpose's."""
        if self.muon.hyperball:
            return 1.0
        if as_transposed:
            rows, cols = cols, rows
        scales: dict[str, float] = {
            "original": math.sqrt(max(1, rows / cols)),
            "match_rms_adamw": self.muon.lr_adjust_coeff * math.sqrt(max(rows, cols)),
            "spectral_unclamped": math.sqrt(rows / cols),
            "none": 1.0,
        }
        return scales[self.muon.adjust_lr_fn]


def resolve(muon: Block | None, adamw: Block | None, routes: Sequence[Block] | None) -> Settings:
    """Raises ValueError, with the key, for what a job would be refused for.

    An `lr` that only the framework can evaluate, a schedule or a scalar array, stays as it is.
    """
    resolved = _resolve_muon(_read_group("muon", muon))
    inherited = {}
    if TABLES["conventions"][resolved.preset]["adamw_follows_muon"]:
        inherited = {"lr": resolved.lr, "weight_decay": resolved.weight_decay}
    adam = _with_defaults(
        _TRAINING["adamw"], inherited | _read_group("adamw", adamw), resolved.preset
    )
    rules = read_key("routes", () if routes is None else routes)
    return Settings(
        resolved,
        adam,
        tuple(_resolve_rule(f"routes[{index}]", rule) for index, rule in enumerate(rules)),
    )


def read_key(name: str, value: Any) -> Any:
    """One key of a job's `training`."""
    return keys.read(name, _TRAINING[name], value)


def read_in_block(block: str, title: str, key: str, value: Any) -> Any:
    """One key of `muon` or `adamw`, which stands in what an error calls `title`."""
    return keys.read(f"{title}.{key}", _TRAINING[block]["keys"][key], value)


def deepmd_blocks(block: Block, learning_rate: Any, more: Block) -> tuple[Block, Block]:
    """DeePMD-kit's `optimizer` block as `muon` and `adamw`. `more` has further keys of `muon`."""
    known = TABLES["deepmd"]["keys"]
    given = keys.read("optimizer", TABLES["deepmd"], block)
    if given["type"] != "HybridMuon":
        refuse("optimizer.type", f"takes HybridMuon, not {given['type']!r}")
    if "lr" in given:
        refuse("optimizer.lr", "is the same setting as learning_rate; remove it")
    muon = {"preset": "deepmd", "lr": learning_rate}
    muon |= {known[name]["same_as"]: given[name] for name in given if "same_as" in known[name]}
    if "weight_decay" in muon:
        # DeePMD-kit takes a negative decay as none.
        muon["weight_decay"] = max(0.0, muon["weight_decay"])
    for name in muon.keys() & more.keys():
        refuse(name, "is already set by the optimizer block or learning_rate; keep one")
    beta1, beta2 = keys.defaults(_TRAINING["adamw"], "deepmd")["betas"]
    betas = [given.get("adam_beta1", beta1), given.get("adam_beta2", beta2)]
    return muon | dict(more), {"betas": betas}


def _read_group(name: str, block: Block | None) -> dict[str, Any]:
    if not isinstance(block, Mapping):
        return dict(read_key(name, {} if block is None else block))
    for key in block.keys() & _ONLY_IN_JOBS.keys() & _TRAINING[name]["keys"].keys():
        refuse(f"{name}.{key}", _ONLY_IN_JOBS[key])
    rate = block.get("lr")
    is_array = not isinstance(rate, numbers.Real) and getattr(rate, "shape", None) == ()
    kept = {"lr": rate} if callable(rate) or is_array else {}
    return dict(read_key(name, {key: block[key] for key in block if key not in kept})) | kept


def _with_defaults(block: keys.Key, given: Block, preset: str) -> Keys:
    values = keys.defaults(block, preset) | dict(given)
    for name, value in given.items():
        if block["keys"][name]["type"] == "block":
            values[name] = _with_defaults(block["keys"][name], value, preset)
    return Keys(**values)


def _read_coefficients(value: Any) -> tuple[Any, int | None]:
    """With their number of steps, unless they repeat one triple `ns_steps` times."""
    name, most = "muon.ns_coefficients", _TRAINING["muon"]["keys"]["ns_steps"]["below"] - 1
    if not keys.is_list(value):
        word = keys.read(name, {"type": "text", "choices": list(_SCHEDULE_LENGTHS)}, value)
        return word, _SCHEDULE_LENGTHS[word]
    triple = {"type": "number", "is_list": True, "length": 3}
    if not any(map(keys.is_list, value)):
        return keys.read(name, triple, value), None
    if len(value) > most:
        refuse(name, f"takes up to {most} triples, not {len(value)}")
    steps = (keys.read(f"{name}[{index}]", triple, step) for index, step in enumerate(value))
    return tuple(steps), len(value)


def _check_variants(muon: Keys) -> None:
    """It refuses what `conflict_in` of core/optim/record.cpp does."""
    is_longer = muon.normuon_side == "longer"
    if muon.fraction < 1 and muon.nesterov:
        refuse("muon.nesterov", "cannot go with a fraction below 1, whose lines are the momentum's")
    if is_longer and muon.normuon_beta2 is None:
        refuse("muon.normuon_side", "needs normuon_beta2")
    if is_longer and muon.fraction < 1:
        refuse(
            "muon.normuon_side", "must be rows with a fraction below 1, since Dion3 chooses rows"
        )
    if muon.hyperball and muon.cautious_weight_decay:
        refuse("muon.hyperball", "cannot go with cautious_weight_decay")


def _resolve_muon(given: dict[str, Any]) -> Keys:
    block = _TRAINING["muon"]
    muon = _with_defaults(block, given, given.get("preset", block["keys"]["preset"]["default"]))
    muon.ns_coefficients, length = _read_coefficients(muon.ns_coefficients)
    if given.get("lr_adjust", 0) > 0 and "adjust_lr_fn" not in given:
        muon.adjust_lr_fn = "original"
    if muon.fraction < 1:
        muon.nesterov = given.get("nesterov", False)
    if muon.hyperball:
        muon.weight_decay = given.get("weight_decay", 0.0)
    _check_variants(muon)
    # The preset's Gram schedule would replace the user's own coefficients on most matrices.
    if "ns_coefficients" in given and muon.ns_coefficients != "two_stage":
        muon.enable_gram = given.get("enable_gram", False)
    if muon.ns_steps is None:
        muon.ns_steps = TABLES["ns_steps"][muon.preset] if length is None else length
    if length not in (None, muon.ns_steps):
        refuse(
            "muon.ns_steps",
            f"is {muon.ns_steps}, but these ns_coefficients have {length} steps; "
            "remove it, or use the ns_coefficients jordan",
        )
    return muon


def _resolve_rule(name: str, given: Block) -> Keys:
    """It refuses what `conflict_in` of core/optim/record.cpp does."""
    rule = _with_defaults(_TRAINING["routes"], given, "")
    cuts = sum(map(bool, (rule.split, rule.heads, rule.view)))
    is_tuned = rule.lr_scale is not None or rule.weight_decay is not None
    if rule.to is None and (cuts or rule.axes or not is_tuned):
        refuse(name, "`to` is missing. The route: muon, adamw, adam or frozen.")
    if rule.to == "frozen" and is_tuned:
        refuse(name, "a frozen parameter takes no lr_scale or weight_decay")
    if rule.to == "adam" and rule.weight_decay is not None:
        refuse(name, "the adam route has no decay; send it to adamw")
    if cuts > 1:
        refuse(name, "takes only one of split, heads and view")
    if rule.axes and rule.view:
        refuse(name, "takes only one of axes and view")
    if rule.axes and not rule.axes.outputs:
        refuse(name, "axes needs its outputs")
    if (cuts or rule.axes) and rule.to != "muon":
        refuse(name, f"split, heads, view and axes go with `to: muon`, not with {rule.to}")
    return rule
