"""Keeps tokens under a digest of all that decides them."""

import contextlib
import dataclasses
import fcntl
import hashlib
import json
import os
import shutil
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from muond._tokenize import TokenizeError
from muond._tokenize.encoder import Encoder, Options
from muond._tokenize.pipeline import Progress, Summary, write_tokens

# Raise it whenever the same input would give other files.
_VERSION = 1
_SUMMARY = ".summary.json"
# server/runs/intake/intake.cpp keeps a copy with each run, for its exports.
_TEMPLATE = ".chat_template.jinja"


def _digest(files: Sequence[Path], options: Options) -> str:
    about = [_VERSION, options.text_field, options.bos, options.separator]
    for name in ("transformers", "tokenizers"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            about.append(metadata.version(name))
    digest = hashlib.sha256(json.dumps(about).encode())
    named = [(path.name, path) for path in options.tokenizer_files()]
    named += [("template", options.chat_template)] if options.chat_template else []
    # A file's own name does not matter, but its suffixes say how it is read.
    for name, path in named + [("".join(path.suffixes[-2:]), path) for path in files]:
        digest.update(json.dumps([name, path.stat().st_size]).encode())
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()[:32]


def _stamps(files: Sequence[Path]) -> list[tuple[int, int]]:
    return [(status.st_size, status.st_mtime_ns) for status in map(os.stat, files)]


class Cache:
    def __init__(self, root: Path, options: Options, progress: Progress) -> None:
        self._root, self._options, self._progress = root, options, progress
        self._encoder: Encoder | None = None

    def tokens_of(self, files: Sequence[Path]) -> tuple[Path, Summary]:
        """Their folder, which is made unless it is there. Another process may be making it."""
        before = _stamps(files)
        folder = self._root / _digest(files, self._options)
        self._root.mkdir(parents=True, exist_ok=True)
        with folder.with_name(f".{folder.name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (folder / _SUMMARY).exists():
                self._fill(folder, files, before)
        return folder, Summary(**json.loads((folder / _SUMMARY).read_bytes()))

    def _fill(self, folder: Path, files: Sequence[Path], before: list[tuple[int, int]]) -> None:
        self._progress(files[0], 0)
        self._encoder = self._encoder or Encoder(self._options)
        staging = folder.with_name(f".{folder.name}.partial")
        for stale in (staging, folder):
            shutil.rmtree(stale, ignore_errors=True)
        staging.mkdir()
        try:
            summary = write_tokens(files, self._encoder, staging, self._progress)
            for path, then, now in zip(files, before, _stamps(files), strict=True):
                if then != now:
                    raise TokenizeError(f"{path} was written to while it was tokenized")
            if isinstance(template := self._encoder.chat_template, str):
                (staging / _TEMPLATE).write_text(template, "utf-8")
            with (staging / _SUMMARY).open("w") as file:
                json.dump(dataclasses.asdict(summary), file)
                file.flush()
                os.fsync(file.fileno())
            staging.rename(folder)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
