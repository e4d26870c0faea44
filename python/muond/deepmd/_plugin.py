"""Extends DeePMD-kit's JAX and TF2 back ends. Every `dp` imports it, by the `deepmd.backend` entry
point, so it imports no framework until a back end is used.

`dp --pt` keeps DeePMD-kit's own HybridMuon, whose checkpoints may be in use.
"""

import importlib
from argparse import Namespace
from collections.abc import Callable
from typing import Any

from deepmd.backend.backend import Backend

from muond.deepmd._release import objection

Command = Callable[[Namespace], None]


def _refusing_hybrid_muon(command: Command, why: str) -> Command:
    """Another release stays usable, but must not take HybridMuon and train with Adam."""

    def checked(arguments: Namespace) -> None:
        from deepmd.common import j_loader

        is_training = arguments.command == "train"
        block = j_loader(arguments.INPUT).get("optimizer", {}) if is_training else {}
        if block.get("type") == "HybridMuon":
            raise SystemExit(why)
        command(arguments)

    return checked


def extend(name: str, module: str) -> None:
    """Registers a back end again, to import `module` before it trains or reads a model."""
    backends = Backend.get_backends()
    if (original := backends.get(name)) is None:
        return

    def after_import(hook: str) -> property:
        def get(backend: Any) -> Any:
            why = objection()
            if not why:
                importlib.import_module(module)
            found = getattr(original, hook).fget(backend)
            is_command = hook == "entry_point_hook"
            return _refusing_hybrid_muon(found, why) if why and is_command else found

        return property(get)

    hooks = ("entry_point_hook", "serialize_hook", "deserialize_hook")
    extended = type(original.__name__, (original,), {hook: after_import(hook) for hook in hooks})
    for alias in [alias for alias, backend in backends.items() if backend is original]:
        Backend.register(alias)(extended)


extend("jax", "muond.deepmd._jax")
extend("tf2", "muond.deepmd._tf2")
