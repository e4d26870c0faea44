"""The Python side of muond: a client of its daemon, and the ways to give it a model."""

import importlib
from typing import TYPE_CHECKING

from muond.errors import ExportError, MuondError
from muond.exporting import export, export_tasks
from muond.tables import as_dict, state, table
from muond.tasks import Step, Task, log, step

if TYPE_CHECKING:
    from muond.client import Client
    from muond.jax_task import JaxTask as JaxTask

__all__ = [
    "Client",
    "ExportError",
    "MuondError",
    "Step",
    "Task",
    "as_dict",
    "export",
    "export_tasks",
    "log",
    "state",
    "step",
    "table",
]


def __getattr__(name: str) -> object:
    if name in ("torch", "optax", "keras"):
        try:
            return importlib.import_module(f"muond.{name}")
        except ImportError as error:
            # pickle asks every module for `torch`, and bears no other error.
            raise AttributeError(f"muond.{name} cannot be imported: {error}") from error
    if name == "JaxTask":
        from muond.jax_task import JaxTask

        return JaxTask
    # gRPC takes a tenth of a second to import, which each start of the wheel's muonctl would pay.
    if name not in ("Client", "client", "v1"):
        raise AttributeError(f"module 'muond' has no attribute {name!r}")
    from muond.client import Client

    globals()["Client"] = Client
    return globals()[name]
