"""Keeps tokens under a digest of all that decides them, with the tokenizer that made them."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from importlib import metadata
from pathlib import Path

from muond._cache import filling, using
from muond._tokenize import TokenizeError
from muond._tokenize.encoder import Encoder, Options
from muond._tokenize.pipeline import Progress, Summary, write_tokens

# Raise it whenever the same input would give other files.
_VERSION = 3
_SUMMARY = ".summary.json"
# server/runs/store/model_files.cpp gives each run a copy.
TOKENIZER = ".tokenizer"


def _digest(about: list[object], named: Iterable[tuple[str, Path]]) -> str:
    digest = hashlib.sha256(json.dumps(about).encode())
    for name, path in named:
        digest.update(json.dumps([name, path.stat().st_size]).encode())
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()[:32]


def _stamps(files: Sequence[Path]) -> list[tuple[int, int]]:
    return [(status.st_size, status.st_mtime_ns) for status in map(os.stat, files)]


class Source:
    """The files of one source, as they are now."""

    def __init__(self, files: Sequence[Path]) -> None:
        self.files, self._stamps = files, _stamps(files)
        # A file's own name does not matter, but its suffixes say how it is read.
        self.named = [("".join(path.suffixes[-2:]), path) for path in files]
        self.digest = _digest([], self.named)

    def check_unchanged(self) -> None:
        for path, then, now in zip(self.files, self._stamps, _stamps(self.files), strict=True):
            if then != now:
                raise TokenizeError(f"{path} was written to while it was tokenized")


def _contents(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file() and path.name != _SUMMARY)


def _checksum(folder: Path) -> str:
    return _digest([], ((str(path.relative_to(folder)), path) for path in _contents(folder)))


def _is_whole(folder: Path) -> bool:
    try:
        checksum = json.loads((folder / _SUMMARY).read_bytes()).get("checksum")
    except (FileNotFoundError, ValueError):
        return False
    if checksum:
        return bool(checksum == _checksum(folder))
    # Release 0.2.0 kept no checksum, and wrote the summary last.
    times = [path.stat().st_mtime_ns for path in _contents(folder) if path.name[0] != "."]
    return bool(times) and max(times) <= (folder / _SUMMARY).stat().st_mtime_ns


class Cache:
    def __init__(self, root: Path, options: Options, progress: Progress) -> None:
        self._root, self._options, self._progress = root, options, progress

    @functools.cached_property
    def encoder(self) -> Encoder:
        return Encoder(self._options)

    def tokens_of(self, source: Source) -> tuple[Path, Summary]:
        """Their folder, which is made unless it is whole. Another process may be making it."""
        about, named = self._recipe(_VERSION)
        texts = (path for name, path in named if "template" in name or "config" in name)
        if any(b"strftime_now" in path.read_bytes() for path in texts):
            about.append(self._options.date.isoformat())
        folder = self._root / _digest([*about, source.digest], named)
        with using(folder):
            if not _is_whole(folder):
                self._fill(folder, source)
            return folder, Summary(**json.loads((folder / _SUMMARY).read_bytes())["summary"])

    def find(self, name: str) -> Path | None:
        """The folder of that name, if it is whole."""
        with using(folder := self._root / name):
            return folder if _is_whole(folder) else None

    def name_in_release_0_2(self, source: Source) -> str:
        """A run of that release has no other record of what its tokens were made of."""
        about, named = self._recipe(1)
        return _digest(about, named + source.named)

    def _recipe(self, version: int) -> tuple[list[object], list[tuple[str, Path]]]:
        options = self._options
        about: list[object] = [version, options.text_field, options.bos, options.separator]
        for name in ("transformers", "tokenizers"):
            with contextlib.suppress(metadata.PackageNotFoundError):
                about.append(metadata.version(name))
        named = [(path.name, path) for path in options.tokenizer_files()]
        return about, named + (
            [("template", options.chat_template)] if options.chat_template else []
        )

    def _fill(self, folder: Path, source: Source) -> None:
        self._progress(source.files[0], 0)
        encoder = self.encoder
        with filling(folder) as staging:
            encoder.save(staging / TOKENIZER)
            summary = write_tokens(
                source.files, encoder, staging, self._progress, keeps_places=True
            )
            source.check_unchanged()
            record = {"summary": dataclasses.asdict(summary), "checksum": _checksum(staging)}
            (staging / _SUMMARY).write_text(json.dumps(record))
