"""Extends DeePMD-kit's JAX and TF2 back ends. Every `dp` imports it, by the `deepmd.backend` entry
point, so it imports no framework until a back end is used.

`dp --pt` keeps DeePMD-kit's own HybridMuon, whose checkpoints may be in use.
"""

import importlib
import json
import re
from argparse import Namespace
from collections.abc import Callable
from typing import Any

from deepmd.backend.backend import Backend

from muond.deepmd._release import objection

Command = Callable[[Namespace], None]

_STARTS = ("restart", "init_model", "init_frz_model", "finetune")


def _input_of(arguments: Namespace) -> dict[str, Any]:
    from deepmd.common import j_loader

    return dict(j_loader(arguments.INPUT)) if arguments.command == "train" else {}


def _needs_muond(arguments: Namespace, given: dict[str, Any]) -> bool:
    """DPA4 needs it, and so may any saved model, since muond may have made it."""
    reads_a_model = not given or any(getattr(arguments, start, None) for start in _STARTS)
    return reads_a_model or bool(re.search("dpa4|sezm", json.dumps(given.get("model")), re.I))


def extend(name: str, module: str, is_always_needed: bool = False) -> None:
    """Registers a back end again, to import `module` for a command that asks for it or needs it."""
    backends = Backend.get_backends()
    if (original := backends.get(name)) is None:
        return

    def command_of(backend: Any) -> Command:
        def command(arguments: Namespace) -> None:
            given, why = _input_of(arguments), objection()
            asks = given.get("optimizer", {}).get("type") == "HybridMuon"
            if asks and why:
                # Another release stays usable, but must not take HybridMuon and train with Adam.
                raise SystemExit(why)
            if not why and (asks or is_always_needed or _needs_muond(arguments, given)):
                importlib.import_module(module)
            original.entry_point_hook.fget(backend)(arguments)

        return command

    def after_import(hook: str) -> property:
        def get(backend: Any) -> Any:
            if not objection():
                importlib.import_module(module)
            return getattr(original, hook).fget(backend)

        return property(get)

    hooks = {hook: after_import(hook) for hook in ("serialize_hook", "deserialize_hook")}
    hooks["entry_point_hook"] = property(command_of)
    extended = type(original.__name__, (original,), hooks)
    for alias in [alias for alias, backend in backends.items() if backend is original]:
        Backend.register(alias)(extended)


extend("jax", "muond.deepmd._jax")
# Upstream's TF2 checkpoints lack the data's statistics, with any model and optimizer.
extend("tf2", "muond.deepmd._tf2", is_always_needed=True)
