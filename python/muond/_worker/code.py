"""Imports a task's function, from the user's folders or from a run's copy of its modules."""

import ast
import builtins
import contextlib
import functools
import importlib
import importlib.util
import io
import itertools
import math
import os
import pkgutil
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from importlib import machinery
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import torch

from muond._worker.failures import Refusal

# In a copy, this has the modules from outside the entry's folder, under their whole paths.
_ELSEWHERE = ".elsewhere"
_HOMES = (Path(os.__file__).parent, Path(__file__).parents[1], Path(torch.__file__).parent)
_LOADERS = (
    (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
    (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
    (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
)


def _absolute(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.abspath(path))


def is_installed(path: Path) -> bool:
    """An environment, or muond's own checkout, may lie inside the user's folder."""
    in_environment = bool({"site-packages", "dist-packages"} & set(path.parts))
    return in_environment or any(map(path.is_relative_to, _HOMES))


def _mentioned_files(path: Path, bases: list[Path]) -> Iterator[Path]:
    """What the file's imports, those inside functions too, and its paths of modules may mean."""
    yield from _modules_beside(path)
    for node in ast.walk(ast.parse(path.read_bytes())):
        names, starts = [], bases
        if isinstance(node, ast.Import):
            names = [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = node.module.split(".") if node.module else []
            names = [[*module, alias.name] for alias in node.names]
            starts = list(path.parents[node.level - 1 : node.level]) if node.level else bases
        elif isinstance(node, ast.Constant) and str(node.value).endswith(".py"):
            yield from (_absolute(start / str(node.value)) for start in (path.parent, Path()))
        for parts in names:
            for stem in (s.joinpath(*parts[: n + 1]) for s in starts for n in range(len(parts))):
                yield from (Path(f"{stem}.py"), stem / "__init__.py")


def _modules_beside(path: Path) -> Iterator[Path]:
    """Those of the package that this file opens. Its code may list them and load any."""
    if path.name == "__init__.py":
        yield from (*path.parent.glob("*.py"), *path.parent.glob("*/__init__.py"))


def _caller_runs_text() -> bool:
    """Whether the user's nearest function has an `exec`. To any other, source may be data."""
    codes = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    own = (c for c in codes if c.co_filename[0] != "<" and not is_installed(Path(c.co_filename)))
    return any("exec" in code.co_names for code in itertools.islice(own, 1))


class _Finder(machinery.FileFinder):
    """Finds a module of one of the user's folders also once only the copy has it."""

    def __init__(self, folder: Path, copy: Path) -> None:
        super().__init__(str(folder), *_LOADERS)
        self._folder, self._copy = folder, copy
        self._in_copy = machinery.FileFinder(str(copy), *_LOADERS)

    def invalidate_caches(self) -> None:
        super().invalidate_caches()
        self._in_copy.invalidate_caches()

    def modules(self, prefix: str = "") -> Iterator[tuple[str, bool]]:
        """For `pkgutil`, which then lists a package's plug-ins as they were copied."""
        is_package = (self._copy / "__init__.py").exists()
        folder = self._copy if is_package else self._folder
        return _list_modules(machinery.FileFinder(str(folder)), prefix)  # type: ignore[no-any-return]

    def find_spec(self, name: str, target: ModuleType | None = None) -> machinery.ModuleSpec | None:
        kept, present = self._in_copy.find_spec(name, target), super().find_spec(name, target)
        if kept is None or (kept.origin is None and present is not None):
            return present
        if kept.origin is None:
            kept.submodule_search_locations = [str(self._folder / name.rpartition(".")[2])]
        elif isinstance(kept.loader, machinery.SourceFileLoader):
            original = self._folder / Path(kept.origin).relative_to(self._copy)
            return importlib.util.spec_from_file_location(name, original)
        return kept


_list_modules: Any = vars(pkgutil)["iter_importer_modules"]
_list_modules.register(_Finder, _Finder.modules)


class Code:
    """A task's own modules, which are all that are not installed.

    With a `copy`, their code is read from there, and one that it lacks is added as it is first
    loaded. Their `__file__` and the working folder are still the originals', so that the code finds
    the data beside it.
    """

    def __init__(self, entry: str, copy: str | None) -> None:
        place, _, self._function = entry.rpartition(":")
        self.root, self._name = Path(place).parent, Path(place).name
        self._copy = Path(copy) if copy else None
        self._known = set(sys.modules)
        self._loaded: set[Path] = set()

    def place_of(self, path: Path) -> Path:
        """Within a copy."""
        if path.is_relative_to(self.root):
            return path.relative_to(self.root)
        return _ELSEWHERE / path.relative_to("/")

    def function(self) -> Callable[..., Any]:
        with contextlib.suppress(FileNotFoundError):
            os.chdir(self.root)
        self._intercept()
        sys.path.insert(0, str(self.root))
        found = getattr(self._import(), self._function, None)
        if not callable(found):
            raise Refusal("model.entry", f"{self._name} has no function {self._function}")
        return found  # type: ignore[no-any-return]

    def _import(self) -> ModuleType:
        name = self._name.removesuffix(".py")
        if name == self._name:
            return importlib.import_module(name)
        if not ((self._copy or self.root) / self._name).is_file():
            raise Refusal("model.entry", f"there is no {self.root / self._name}")
        if name in sys.modules or "." in name:
            raise Refusal(
                "model.entry", f"Python cannot import {self._name} under that name; rename it"
            )
        return importlib.import_module(name)

    def _intercept(self) -> None:
        """Imports and `spec_from_file_location` use the loader, and `runpy` uses `open_code`."""
        get_code, open_code = machinery.SourceFileLoader.get_code, io.open_code

        @functools.wraps(get_code)
        def get_own_code(loader: machinery.SourceFileLoader, name: str) -> CodeType | None:
            if not self._is_own(path := _absolute(loader.path)):
                return get_code(loader, name)
            # No bytecode is read or kept, which could be of an earlier edit.
            source = self._source_of(path)
            return loader.source_to_code(source.read_bytes(), str(source))

        def open_own_code(path: str) -> Any:
            is_own = path.endswith(".py") and self._is_own(_absolute(path))
            return open_code(str(self._source_of(_absolute(path))) if is_own else path)

        setattr(machinery.SourceFileLoader, "get_code", get_own_code)  # noqa: B010
        io.open_code = open_own_code
        builtins.open = io.open = functools.partial(self._open, io.open)
        if self._copy:
            sys.path_hooks.insert(0, self._find_in)
            sys.path_importer_cache.clear()

    def _open(self, usual: Any, file: Any, mode: str = "r", *more: Any, **keys: Any) -> Any:
        """For code that is read as text and given to `exec`."""
        name = os.fspath(file) if isinstance(file, str | Path) else ""
        if name.endswith(".py") and set(mode) <= set("rbt"):
            path = _absolute(name)
            is_kept = self._copy and (self._copy / self.place_of(path)).is_file()
            if self._is_own(path) and (is_kept or _caller_runs_text()):
                file = self._source_of(path)
        return usual(file, mode, *more, **keys)

    def _is_own(self, path: Path) -> bool:
        return not is_installed(path) and not (self._copy and path.is_relative_to(self._copy))

    def _find_in(self, name: str) -> _Finder:
        """A path hook."""
        folder = _absolute(name)
        if not self._copy or not self._is_own(folder) or folder.is_file():
            raise ImportError("it is no folder of the task's")
        copy = self._copy / self.place_of(folder)
        if not copy.is_dir():
            raise ImportError("the copy has nothing of it")
        return _Finder(folder, copy)

    def _source_of(self, path: Path) -> Path:
        if self._copy is None:
            self._loaded.add(path)
            return path
        kept = self._copy / self.place_of(path)
        if not kept.exists():
            # These come first, so that another rank never lists half a package.
            for module in filter(os.path.isfile, set(_modules_beside(path)) - {path}):
                self._source_of(module)
            # `open` would come back here.
            with io.FileIO(path) as original:
                source = original.readall()
            self._check_age(path, self._copy)
            kept.parent.mkdir(parents=True, exist_ok=True)
            # Of several ranks, the first one's version is everyone's.
            with tempfile.NamedTemporaryFile(dir=kept.parent, buffering=0) as file:
                file.write(source)
                os.fsync(file.fileno())
                with contextlib.suppress(FileExistsError):
                    os.link(file.name, kept)
        return kept

    def _check_age(self, path: Path, copy: Path) -> None:
        """Modules from elsewhere may be ones that a compiler has just written."""
        if not path.is_relative_to(self.root):
            return
        submitted = min((own.stat().st_mtime for own in copy.rglob("*.py")), default=math.inf)
        if path.stat().st_mtime > submitted:
            raise Refusal(
                "model.entry",
                f"it loads {path}, which was written after the submit; `muonctl fork` goes on "
                "with the new code",
            )

    def files(self) -> list[Path]:
        """The modules that the task has loaded, and those that it may yet load."""
        bases = [base for base in map(_absolute, sys.path) if self._is_own(base)]
        found = set(filter(os.path.isfile, self._loaded))
        waiting = list(found)
        while waiting:
            # A module that is never loaded may be anything.
            with contextlib.suppress(SyntaxError, ValueError):
                for file in _mentioned_files(waiting.pop(), bases):
                    if file not in found and os.path.isfile(file) and self._is_own(file):
                        found.add(file)
                        waiting.append(file)
        return sorted(found | set(self._libraries()))

    def _libraries(self) -> Iterator[Path]:
        """Compiled modules under the entry's folder. Others may need what lies beside them."""
        for name, module in list(sys.modules.items()):
            loader = getattr(module, "__dict__", {}).get("__loader__")
            if name not in self._known and isinstance(loader, machinery.ExtensionFileLoader):
                path = _absolute(loader.path)
                if path.is_relative_to(self.root) and self._is_own(path):
                    yield path
