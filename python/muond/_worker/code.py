"""Imports a task's function, from the user's folder or from a run's copy of its modules."""

import ast
import contextlib
import importlib
import os
import sys
from collections.abc import Callable, Iterator
from importlib import machinery
from pathlib import Path
from types import ModuleType
from typing import Any

from muond._worker.failures import Refusal


def _is_installed(path: Path) -> bool:
    """An environment, or muond's own checkout, may lie inside the user's folder."""
    homes = (Path(os.__file__).parent, Path(__file__).parents[1])
    return bool({"site-packages", "dist-packages"} & set(path.parts)) or any(
        map(path.is_relative_to, homes)
    )


def _imported_names(path: Path, package: list[str]) -> Iterator[list[str]]:
    """What the file's import statements may mean, those inside functions too."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            above = package[: len(package) + 1 - node.level] if node.level else []
            module = above + (node.module.split(".") if node.module else [])
            yield from ([*module, alias.name] for alias in node.names)


class Code:
    """The modules under the entry's folder.

    With a `copy`, they are read from there. Their `__file__` and the working folder are still the
    originals', so that the code finds the data beside it.
    """

    def __init__(self, entry: str, copy: str | None) -> None:
        place, _, self._function = entry.rpartition(":")
        self.root, self._name = Path(place).parent, Path(place).name
        self._copy = Path(copy) if copy else self.root
        self._known = set(sys.modules)

    def function(self) -> Callable[..., Any]:
        with contextlib.suppress(FileNotFoundError):
            os.chdir(self.root)
        sys.path_hooks.insert(0, self._find_in)
        sys.path_importer_cache.clear()
        sys.path.insert(0, str(self.root))
        found = getattr(self._import(), self._function, None)
        if not callable(found):
            raise Refusal("model.entry", f"{self._name} has no function {self._function}")
        return found  # type: ignore[no-any-return]

    def _import(self) -> ModuleType:
        name = self._name.removesuffix(".py")
        if name == self._name:
            return importlib.import_module(name)
        if not (self._copy / self._name).is_file():
            raise Refusal("model.entry", f"there is no {self.root / self._name}")
        if name in sys.modules or "." in name:
            raise Refusal(
                "model.entry", f"Python cannot import {self._name} under that name; rename it"
            )
        return importlib.import_module(name)

    def _find_in(self, folder: str) -> machinery.FileFinder:
        """A path hook."""
        root, copy, path = self.root, self._copy, Path(os.path.abspath(folder))
        if not path.is_relative_to(copy):
            if not path.is_relative_to(root) or _is_installed(path):
                raise ImportError("it is no folder of the task's")
            path = copy / path.relative_to(root)

        class Loader(machinery.SourceFileLoader):
            def exec_module(self, module: ModuleType) -> None:
                module.__file__ = str(root / Path(self.path).relative_to(copy))
                super().exec_module(module)

            def path_stats(self, path: str) -> Any:
                raise OSError("no bytecode is read or kept, which could be of an earlier edit")

        extensions = (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES)
        return machinery.FileFinder(str(path), extensions, (Loader, machinery.SOURCE_SUFFIXES))

    def _loaded(self) -> set[Path]:
        files = (
            vars(m).get("__file__")
            for n, m in list(sys.modules.items())
            if n not in self._known and hasattr(m, "__dict__")
        )
        paths = {Path(file) for file in files if isinstance(file, str) and os.path.isabs(file)}
        return {Path(os.path.abspath(p)) for p in paths if not _is_installed(p) and p.is_file()}

    def files(self) -> list[str]:
        """The task's own modules: those that it has imported, and those that it may yet import."""
        bases = [Path(os.path.abspath(folder)) for folder in sys.path]
        bases = [b for b in bases if b.is_relative_to(self.root) and not _is_installed(b)]
        found = {path for path in self._loaded() if path.is_relative_to(self.root)}
        waiting = [path for path in found if path.suffix == ".py"]
        while waiting:
            path = waiting.pop()
            # A module that is never imported may be anything.
            with contextlib.suppress(SyntaxError, ValueError):
                for parts in _imported_names(path, list(path.parent.relative_to(self.root).parts)):
                    stems = [b.joinpath(*parts[: n + 1]) for b in bases for n in range(len(parts))]
                    for file in (f for s in stems for f in (Path(f"{s}.py"), s / "__init__.py")):
                        if file not in found and file.is_file():
                            found.add(file)
                            waiting.append(file)
        return sorted(str(path.relative_to(self.root)) for path in found)

    def notes(self) -> list[str]:
        outside = sorted(path for path in self._loaded() if not path.is_relative_to(self.root))
        if not outside:
            return []
        return [
            f"{outside[0]} is neither installed nor under {self.root}, so the run keeps no copy of "
            "it, and editing it can change the run"
        ]
