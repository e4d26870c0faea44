"""Reads a block of keys as the daemon does, by the tables that it generates from job.proto."""

import contextlib
import difflib
import json
import math
import numbers
import operator
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any, NoReturn

# A key's entry in the tables. proto/muond/v1/key.proto describes its fields.
Key = Mapping[str, Any]

TABLES: dict[str, Any] = json.loads(
    resources.files("muond.optim").joinpath("tables.json").read_text(encoding="utf-8")
)

_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_BOUNDS = {
    "min": ("at least", operator.ge),
    "above": ("above", operator.gt),
    "below": ("below", operator.lt),
    "max": ("at most", operator.le),
}


def refuse(name: str, why: str) -> NoReturn:
    raise ValueError(f"{name}: {why}")


def is_list(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str)


def read(name: str, key: Key, value: Any) -> Any:
    """The value as it is meant. Raises ValueError, with the key's full `name`."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if not key.get("is_list"):
        return _READERS[key["type"]](name, key, value)
    items = value if is_list(value) else [value]
    if key.get("length", len(items)) != len(items):
        refuse(name, f"takes a list of {key['length']} values, not {value!r}")
    one = {**key, "is_list": False}
    return tuple(read(f"{name}[{index}]", one, item) for index, item in enumerate(items))


def defaults(block: Key, preset: str) -> dict[str, Any]:
    """A value for each of the block's keys, which is None where it has no default."""
    values: dict[str, Any] = {}
    for name, key in block["keys"].items():
        text = key.get("default_for", {}).get(preset, key.get("default"))
        if text is None or key["type"] == "block":
            values[name] = () if key.get("is_list") else None
        else:
            values[name] = read(name, key, json.loads(text) if key.get("is_list") else text)
    return values


def _number(name: str, key: Key, value: Any) -> float:
    found, is_whole = math.nan, key["type"] == "integer"
    # YAML 1.1 reads 1e-4 as text.
    if isinstance(value, numbers.Real | str) and not isinstance(value, bool):
        with contextlib.suppress(ValueError, OverflowError):
            found = float(value)
    if not math.isfinite(found) or (is_whole and not found.is_integer()):
        refuse(name, f"takes a {'whole' if is_whole else 'finite'} number, not {value!r}")
    bounds = [(*_BOUNDS[kind], key[kind]) for kind in _BOUNDS if kind in key]
    if not all(holds(found, bound) for _, holds, bound in bounds):
        wanted = " and ".join(f"{words} {bound:g}" for words, _, bound in bounds)
        refuse(name, f"must be {wanted}, not {value}")
    return int(found) if is_whole else found


def _switch(name: str, _: Key, value: Any) -> bool:
    if str(value).lower() not in _SWITCHES:
        refuse(name, f"takes true or false, not {value!r}")
    return _SWITCHES[str(value).lower()]


def _text(name: str, key: Key, value: Any) -> str:
    if "choices" not in key:
        return value if isinstance(value, str) else refuse(name, f"takes text, not {value!r}")
    for choice in key["choices"]:
        # Python's None means one scale in PyTorch and another in Dion.
        if isinstance(value, str) and value != "None" and value.lower() == choice.lower():
            return str(choice)
    refuse(name, f"takes {' or '.join(key['choices'])}, not {value!r}")


def _block(name: str, block: Key, given: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        refuse(name, f"takes a dict of keys and values, not {given!r}")
    known = block["keys"]
    spellings = {key["alias"]: inner for inner, key in known.items() if "alias" in key}
    values: dict[Any, Any] = {}
    for written, value in given.items():
        inner = spellings.get(written, written)
        if block.get("pasted") and (value is None or str(written).startswith("_")):
            continue
        if inner not in known:
            refuse(f"{name}.{written}", f"unknown key; {_hint(str(written), known)}")
        if inner in values:
            refuse(f"{name}.{inner}", f"also given as {known[inner]['alias']}; keep one")
        values[inner] = read(f"{name}.{written}", known[inner], value)
    for inner, key in known.items():
        if key.get("required") and inner not in values:
            refuse(f"{name}.{inner}", "is missing")
    return values


def _hint(written: str, known: Mapping[str, Key]) -> str:
    meant = [name for name, key in known.items() if written in key.get("mistaken_for", ())]
    meant = meant or difflib.get_close_matches(written, known, 1)
    return f"did you mean {meant[0]}?" if meant else f"known: {', '.join(known)}"


_READERS = {
    "number": _number,
    "integer": _number,
    "switch": _switch,
    "text": _text,
    "block": _block,
    "any": lambda _name, _key, value: value,
}
