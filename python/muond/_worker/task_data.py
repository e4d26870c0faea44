"""Finds the data of a new task, which muond does not read itself, so that a backup can have it."""

import ast
import contextlib
import functools
import glob
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

from muond._home import home
from muond._worker.code import is_installed

_KERNELS_OWN = ("/proc/", "/sys/", "/dev/")
_SYSTEM = (*_KERNELS_OWN, "/etc/", "/usr/", "/lib/", "/lib64/", "/run/", "/var/cache/")
_MOST_ELSEWHERE, _MOST_PASSED, _LONGEST_PATH = 5, 100_000, 1024


@functools.cache
def _is_own(file: str) -> bool:
    return not file.startswith("<") and not is_installed(Path(file))


def _texts_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(item)


class TaskData:
    """Its data is what its arguments name, and what its code names, opens or lists under its
    entry's folder. A file elsewhere counts if the code both names and opens it, since libraries
    open files too. Hidden files and those that a variable names may be credentials, and are left.

    Libraries in C open files unseen. That is why names count at all, and why a file counts as read
    once its path passes between the task's code and a library's function.
    """

    def __init__(self, root: Path, arguments: dict[str, Any]) -> None:
        self._root = root
        self._given = {path for text in _texts_in(arguments) for path in self._matches(text, root)}
        self._named: set[Path] = set()
        self._opened: set[str] = set()
        self._written: set[str] = set()
        self._passed: dict[int, Any] = {}
        sys.addaudithook(self._hear)

    def _hear(self, event: str, details: tuple[Any, ...]) -> None:
        if event not in ("open", "os.listdir", "os.scandir"):
            return
        # An exception here would be raised in the task.
        with contextlib.suppress(OSError, TypeError, ValueError):
            path = os.path.abspath(os.fsdecode(details[0]))
            writes = event == "open" and details[2] & os.O_ACCMODE == os.O_WRONLY
            if not sys._getframe(1).f_code.co_filename.startswith("<frozen importlib"):
                (self._written if writes else self._opened).add(path)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """It sees nothing under a debugger, whose place it would take."""
        if sys.gettrace() is None:
            sys.settrace(self._trace)
        try:
            yield
        finally:
            if sys.gettrace() == self._trace:
                sys.settrace(None)

    def _trace(self, frame: FrameType, event: str, result: object) -> Any:
        if event == "call" and not (frame.f_back and _is_own(frame.f_back.f_code.co_filename)):
            return None
        frame.f_trace_lines = False
        for value in frame.f_locals.values() if event == "call" else [result]:
            # No code of the value's may run here: it may be lazy, or only half made.
            is_text = type(value) is str and len(value) < _LONGEST_PATH
            if (is_text or issubclass(type(value), Path)) and len(self._passed) < _MOST_PASSED:
                self._passed[id(value)] = value
        return self._trace

    def _matches(self, text: str, start: Path) -> list[Path]:
        """What a text would name as a path or a glob, but for folders that hold the task itself."""
        if not 0 < len(text) < _LONGEST_PATH or not text.isprintable():
            return []
        path = os.path.join(start, os.path.expanduser(text))
        is_glob = "*" in text and os.path.splitext(text)[1][1:].isalnum()
        found = glob.glob(os.path.expanduser(text), root_dir=start) if is_glob else [path]
        paths = (Path(os.path.abspath(start / match)) for match in found)
        return [p for p in paths if os.path.exists(p) and not self._root.is_relative_to(p)]

    def read_code(self, modules: Iterable[Path]) -> None:
        for module in modules:
            with contextlib.suppress(SyntaxError, ValueError):
                nodes = ast.walk(ast.parse(module.read_bytes()))
                texts = {n.value for n in nodes if isinstance(n, ast.Constant)}
                for start in {self._root, module.parent}:
                    for text in (text for text in texts if isinstance(text, str)):
                        self._named.update(self._matches(text, start))

    def _may_be_data(self, path: Path) -> bool:
        own = path.relative_to(self._root) if path.is_relative_to(self._root) else path
        return not (
            any(part.startswith(".") or part == "__pycache__" for part in own.parts)
            or (own.is_absolute() and str(path).startswith(_SYSTEM))
            or path.suffix in (".py", ".pyc", ".so")
            or is_installed(path)
            or path.is_relative_to(home())
            or self._root.is_relative_to(path)
            or (path.is_file() and str(path) in os.environ.values())
            or not str(path).isprintable()
            or (path / "__init__.py").exists()
        )

    def found(self) -> tuple[list[str], list[str]]:
        """Its data, and a few of the other files that it opened."""
        seen = set(self._opened)
        for passed in self._passed.values():
            # A path whose constructor failed has no parts.
            with contextlib.suppress(AttributeError):
                seen.update([os.path.abspath(passed)] if os.path.isfile(passed) else [])
        opened = {Path(path) for path in seen - self._written if os.path.exists(path)}
        opened = set(filter(self._may_be_data, opened))
        named = {p for p in self._named - {*map(Path, self._written)} if self._may_be_data(p)}
        above_opened = {above for path in opened for above in (path, *path.parents)}
        own = {path for path in opened | named if path.is_relative_to(self._root)}
        own |= {path for path in named & above_opened if len(path.parts) > 2}
        own |= {path for path in self._given if not str(path).startswith(_KERNELS_OWN)}
        others = (p for p in opened - own if own.isdisjoint(p.parents) and p.is_file())
        return (
            sorted(str(path) for path in own if own.isdisjoint(path.parents)),
            sorted(map(str, others))[:_MOST_ELSEWHERE],
        )
