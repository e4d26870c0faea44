"""The optimizer's keys, and the checks that a job's values pass."""

import contextlib
import difflib
import math
import numbers
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

# Takes a key's full name and its value as written, and returns the value as meant.
Check = Callable[[str, Any], Any]

MOST_NS_STEPS = 99
_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_BOUNDS = {
    "at_least": operator.ge,
    "above": operator.gt,
    "below": operator.lt,
    "at_most": operator.le,
}
# What other optimizers call a key.
_OTHER_NAMES = {
    "learning_rate": "lr",
    "mu": "momentum",
    "beta": "momentum",
    "epsilon": "eps",
    "adjust_lr": "adjust_lr_fn",
    "use_gram_newton_schulz": "enable_gram",
    "flatten": "muon_mode",
    "magma_muon": "magma",
    "cautious_wd": "cautious_weight_decay",
    "split_sizes": "split",
    "num_heads": "heads",
}


def refuse(key: str, why: str) -> NoReturn:
    raise ValueError(f"{key}: {why}")


def _is_list(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str)


def _number(*, whole: bool = False, **bounds: float) -> Check:
    def check(key: str, value: Any) -> float:
        found = math.nan
        # YAML 1.1 reads 1e-4 as text.
        if isinstance(value, numbers.Real | str) and not isinstance(value, bool):
            with contextlib.suppress(ValueError):
                found = float(value)
        if not math.isfinite(found) or (whole and not found.is_integer()):
            refuse(key, f"takes a {'whole' if whole else 'finite'} number, not {value!r}")
        if not all(_BOUNDS[kind](found, bound) for kind, bound in bounds.items()):
            words = (f"{kind.replace('_', ' ')} {bound}" for kind, bound in bounds.items())
            refuse(key, f"must be {' and '.join(words)}, not {value}")
        return int(found) if whole else found

    return check


def _rate(key: str, value: Any) -> Any:
    """A number, or what only the framework can evaluate: a schedule or a scalar array."""
    is_array = not isinstance(value, numbers.Real) and getattr(value, "shape", None) == ()
    return value if callable(value) or is_array else _number(at_least=0)(key, value)


def _switch(key: str, value: Any) -> bool:
    if str(value).lower() not in _SWITCHES:
        refuse(key, f"takes true or false, not {value!r}")
    return _SWITCHES[str(value).lower()]


def _choice(*choices: str) -> Check:
    def check(key: str, value: Any) -> str:
        for choice in choices:
            # Python's None means one scale in PyTorch and another in Dion.
            if isinstance(value, str) and value != "None" and value.lower() == choice.lower():
                return choice
        refuse(key, f"takes {' or '.join(choices)}, not {value!r}")

    return check


def _text(key: str, value: Any) -> str:
    if not isinstance(value, str):
        refuse(key, f"takes text, not {value!r}")
    return value


def _list(item: Check, length: int | None = None) -> Check:
    def check(key: str, value: Any) -> tuple[Any, ...]:
        items = value if _is_list(value) else [value]
        if length not in (None, len(items)):
            refuse(key, f"takes a list of {length} values, not {value!r}")
        return tuple(item(f"{key}[{index}]", each) for index, each in enumerate(items))

    return check


def _coefficients(key: str, value: Any) -> Any:
    if not _is_list(value):
        return _choice("jordan", "you", "polar_express", "two_stage")(key, value)
    triple = _list(_number(), length=3)
    if not any(map(_is_list, value)):
        return triple(key, value)
    if len(value) > MOST_NS_STEPS:
        refuse(key, f"takes up to {MOST_NS_STEPS} triples, not {len(value)}")
    return _list(triple)(key, value)


def _missing(instead: str) -> Check:
    return lambda key, _: refuse(key, f"is not implemented for JAX and Keras; {instead}")


def _block(checks: Mapping[str, Check], required: Sequence[str] = ()) -> Check:
    def check(key: str, value: Any) -> dict[str, Any]:
        if not isinstance(value, Mapping):
            refuse(key, f"takes a dict of keys and values, not {value!r}")
        for name in value:
            if name not in checks:
                close = difflib.get_close_matches(_OTHER_NAMES.get(name, str(name)), checks, 1)
                hint = f"did you mean {close[0]}?" if close else f"known: {', '.join(checks)}"
                refuse(f"{key}.{name}", f"unknown key; {hint}")
        for name in required:
            if name not in value:
                refuse(f"{key}.{name}", "is missing")
        return {name: checks[name](f"{key}.{name}", each) for name, each in value.items()}

    return check


_FACTOR = _number(at_least=0, below=1)
_MODE = _choice("slice", "flat", "2d")
_SCHEDULE = _missing("give the framework's own schedule as lr")

MUON = _block(
    {
        "preset": _choice("torch", "deepmd", "burn", "dion"),
        "lr": _rate,
        "weight_decay": _number(at_least=0),
        "momentum": _FACTOR,
        "momentum_warmup": _block({"from": _FACTOR, "steps": _number(whole=True, at_least=1)}),
        "nesterov": _switch,
        "dampening": _number(at_least=0, at_most=1),
        "adjust_lr_fn": _choice("original", "match_rms_adamw", "spectral_unclamped", "none"),
        "lr_adjust_coeff": _number(at_least=0),
        "lr_adjust": _number(),
        "ns_coefficients": _coefficients,
        "ns_steps": _number(whole=True, at_least=0, at_most=MOST_NS_STEPS),
        "ns_precision": _choice("auto", "fp32", "bf16", "fp16", "reference"),
        "eps": _number(above=0),
        "enable_gram": _switch,
        "muon_mode": _MODE,
        "magma": _switch,
        "cautious_weight_decay": _switch,
        "normuon_beta2": _missing("NorMuon needs PyTorch or the daemon"),
        "qk_clip": _missing("it needs a built-in model's attention logits"),
        "schedule": _SCHEDULE,
    }
)
ADAMW = _block(
    {
        "lr": _rate,
        "betas": _list(_FACTOR, length=2),
        "eps": _number(at_least=0),
        "weight_decay": _number(at_least=0),
        "schedule": _SCHEDULE,
    }
)
ROUTES = _list(
    _block(
        {
            "match": _text,
            "to": _choice("muon", "adamw", "adam", "frozen"),
            "split": _list(_number(whole=True, at_least=1)),
            "heads": _number(whole=True, at_least=1),
            "view": _choice("slice", "flat"),
            "lr_scale": _number(at_least=0),
            "weight_decay": _number(at_least=0),
        },
        required=("match",),
    )
)
DEEPMD = _block(
    {
        "type": _choice("HybridMuon"),
        "momentum": _FACTOR,
        "muon_momentum": _FACTOR,
        "adam_beta1": _FACTOR,
        "adam_beta2": _FACTOR,
        "weight_decay": _number(),
        "lr_adjust": _number(),
        "lr_adjust_coeff": _number(at_least=0),
        "muon_mode": _MODE,
        "enable_gram": _switch,
        "flash_muon": _switch,
        "magma_muon": _switch,
        "lr": lambda key, _: refuse(key, "is the same setting as learning_rate; remove it"),
    },
    required=("type",),
)
