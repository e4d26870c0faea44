"""The Python side of muond: a client of its daemon, and an exporter for PyTorch models."""

import importlib
from typing import TYPE_CHECKING

from muond.errors import ExportError, MuondError
from muond.exporting import export, export_tasks

if TYPE_CHECKING:
    from muond.client import Client

__all__ = ["Client", "ExportError", "MuondError", "export", "export_tasks"]


def __getattr__(name: str) -> object:
    if name == "torch":
        return importlib.import_module(f"muond.{name}")
    # gRPC takes a tenth of a second to import, which each start of the wheel's muonctl would pay.
    if name not in ("Client", "client", "v1"):
        raise AttributeError(f"module 'muond' has no attribute {name!r}")
    from muond.client import Client

    globals()["Client"] = Client
    return globals()[name]
