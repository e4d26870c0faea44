"""The Python side of muond: a client of its daemon, and the ways to give it a model."""

import importlib
from typing import TYPE_CHECKING

from muond.errors import ExportError, MuondError
from muond.exporting import export, export_tasks
from muond.tasks import Step, Stream, Task, collect, log, step

if TYPE_CHECKING:
    from muond.client import Client
    from muond.client.tables import as_dict, state, table
    from muond.jax_task import JaxTask as JaxTask

__all__ = [
    "Client",
    "ExportError",
    "MuondError",
    "Step",
    "Stream",
    "Task",
    "as_dict",
    "collect",
    "export",
    "export_tasks",
    "log",
    "state",
    "step",
    "table",
]


# Each is imported on first use. gRPC alone takes a tenth of a second, which every start of the
# wheel's muonctl would pay.
_LAZY_MODULES = ("client", "keras", "optax", "torch", "v1")
_LAZY_NAMES = {
    "Client": "client",
    "JaxTask": "jax_task",
    "as_dict": "client.tables",
    "state": "client.tables",
    "table": "client.tables",
}


def __getattr__(name: str) -> object:
    if name in _LAZY_NAMES:
        return getattr(importlib.import_module(f"muond.{_LAZY_NAMES[name]}"), name)
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'muond' has no attribute {name!r}")
    if name == "v1":
        importlib.import_module("muond.client")
    try:
        return importlib.import_module(f"muond.{name}")
    except ImportError as error:
        # pickle asks every module for `torch`, and bears no other error.
        raise AttributeError(f"muond.{name} cannot be imported: {error}") from error
