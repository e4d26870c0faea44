"""Tells the worker what went wrong."""

import bdb
import os
import re
import sys
import traceback
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import torch

_OWN = str(Path(__file__).parent)
_LONGEST = 8000


class Refusal(Exception):
    """A mistake in the job or the task that muond has found. It needs no traceback."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(key, problem)
        self.key, self.problem = key, problem


def _traceback(error: BaseException) -> str:
    """Without muond's own frames. That of a loading process travels as the cause's text."""
    if type(error.__cause__).__name__ == "_RemoteTraceback":
        return str(error.__cause__).strip('\n"') + "\n"
    summary = traceback.TracebackException.from_exception(error)
    kept = [f for f in summary.stack if not f.filename.startswith((_OWN, "<frozen importlib"))]
    summary.stack = traceback.StackSummary.from_list(kept)
    return "".join(summary.format())


def headline(error: BaseException) -> str:
    return valid_text(f"{type(error).__name__}: {error}".partition("\n")[0][:500])


def report(error: BaseException, key: str, is_sharded: bool) -> None:
    """Gives the worker the cause of a failed call. `key` is the job's key that names the code."""
    worker = torch.ops.muond_rank
    if isinstance(error, KeyboardInterrupt | bdb.BdbQuit) and sys.stdin.isatty():
        os._exit(130)
    if isinstance(error, Refusal):
        worker.fail(valid_text(f"{error.key}: {error.problem}"), error.key, "")
        return
    message = headline(error)
    if isinstance(error, BrokenProcessPool):
        worker.fail_for_now("a process that loads samples was killed")
        return
    if isinstance(error, torch.OutOfMemoryError):
        worker.fail_for_memory(message)
        return
    if isinstance(error, ModuleNotFoundError):
        message += f"; install it for {sys.executable}, or name another interpreter in model.python"
    if is_sharded and isinstance(error, RuntimeError) and re.search(r"[(\[]0[)\]]", message):
        message += (
            "; with resources.weights: sharded, a block's weights are empty outside it, and the "
            "loss may use only what the block returns"
        )
    text = _traceback(error)
    print(text, end="", file=sys.stderr)
    if len(text) > _LONGEST:
        text = "Traceback (most recent call last):\n  ..." + text[-_LONGEST:]
    worker.fail(f"{key} raised {message}", key, valid_text(text))


def valid_text(text: str) -> str:
    """Without lone surrogates, which UTF-8 cannot hold."""
    return text.encode(errors="replace").decode()
