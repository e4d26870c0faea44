"""Finds the data of a new task, which muond does not read itself, so that a backup can have it."""

import ast
import contextlib
import glob
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from muond._home import home
from muond._worker.code import is_installed

_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/", "/lib", "/run/", "/var/cache/")
_MOST_ELSEWHERE = 5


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

    Libraries in C open files unseen, which is why names count at all.
    """

    def __init__(self, root: Path, arguments: dict[str, Any]) -> None:
        self._root = root
        self._given = {path for text in _texts_in(arguments) for path in self._matches(text, root)}
        self._named: set[Path] = set()
        self._opened: set[str] = set()
        self._written: set[str] = set()
        sys.addaudithook(self._hear)

    def _hear(self, event: str, details: tuple[Any, ...]) -> None:
        if event not in ("open", "os.listdir", "os.scandir"):
            return
        if not isinstance(details[0], str | os.PathLike):
            return
        if not sys._getframe(1).f_code.co_filename.startswith("<frozen importlib"):
            writes = event == "open" and details[2] & os.O_ACCMODE == os.O_WRONLY
            with contextlib.suppress(OSError):
                path = os.path.abspath(os.fsdecode(details[0]))
                (self._written if writes else self._opened).add(path)

    def _matches(self, text: str, start: Path) -> list[Path]:
        """What a text would name as a path or a glob, but for folders that hold the task itself."""
        if not 0 < len(text) < 4096 or not text.isprintable():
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
        opened = {Path(path) for path in self._opened - self._written if os.path.exists(path)}
        opened = set(filter(self._may_be_data, opened))
        named = {p for p in self._named - {*map(Path, self._written)} if self._may_be_data(p)}
        above_opened = {above for path in opened for above in (path, *path.parents)}
        own = {path for path in opened | named if path.is_relative_to(self._root)}
        own |= {path for path in named & above_opened if len(path.parts) > 2}
        own |= {path for path in self._given if not str(path).startswith(_SYSTEM[:3])}
        others = (p for p in opened - own if own.isdisjoint(p.parents) and p.is_file())
        return (
            sorted(str(path) for path in own if own.isdisjoint(path.parents)),
            sorted(map(str, others))[:_MOST_ELSEWHERE],
        )
