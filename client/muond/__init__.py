"""The Python side of muond: a client of its daemon, and an exporter for PyTorch models."""

from muond.client import Client, MuondError
from muond.exporting import ExportError, export, export_tasks

__all__ = ["Client", "ExportError", "MuondError", "export", "export_tasks"]
