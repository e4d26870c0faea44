"""Reads text, JSON Lines, JSON and Parquet as a stream of records, in bounded memory."""

import glob
import io
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

import ijson
from xopen import xopen

from muond._tokenize import TokenizeError

_LONGEST_RECORD = 64 << 20
_PIECE = 1 << 18
# Where tokenizers start afresh anyway: before a line's first word, or else before a space.
_CUTS = [re.compile(r"(?s).*\S\n(?=\S)"), re.compile(r"(?s).*\S(?= \S)")]
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zstd")
# What a dataset's folder has beside its data. models/data/corpus.cpp passes over the same.
_NO_DATA = re.compile(r"\..*|README\.md|dataset_infos?\.json")


@dataclass(frozen=True)
class Piece:
    """A part of a text file, which is one document."""

    text: str
    is_first: bool
    is_last: bool


class Record(NamedTuple):
    place: str
    # A Piece, a line of JSON as text, or a parsed value in a tuple of one.
    body: Any
    # The share of its file that has been read.
    done: float


def list_files(patterns: Iterable[str]) -> list[Path]:
    """As a worker lists them: in the given order, and by name within a folder or glob."""
    files = []
    for pattern in patterns:
        # The part of the path that exists is taken literally, even if it has brackets.
        path = Path(pattern)
        start = next(above for above in (path, *path.parents) if above.exists())
        matches = glob.glob(str(glob.escape(str(start)) / path.relative_to(start)))
        found = sorted(file for match in matches for file in _walk(Path(match)))
        if not found:
            raise TokenizeError(f"there is no file at {pattern}")
        files += found
    return files


def _walk(path: Path) -> Iterator[Path]:
    if path.is_file():
        yield path
    elif path.is_dir():
        for child in path.iterdir():
            yield from () if _NO_DATA.fullmatch(child.name) else _walk(child)
    else:
        raise TokenizeError(f"{path} is neither a regular file nor a folder")


def kind_of(path: Path) -> str:
    """Its suffix, before that of any compression."""
    name = Path(path.name.lower())
    return (name.with_suffix("") if name.suffix in _COMPRESSED else name).suffix


def read_records(path: Path) -> Iterator[Record]:
    kind = kind_of(path)
    try:
        if kind in (".parquet", ".pq"):
            yield from _rows(path)
            return
        with path.open("rb") as file, _text_of(path, file, "strict") as text:
            size = max(1, os.fstat(file.fileno()).st_size)
            read = {".jsonl": _lines, ".ndjson": _lines, ".json": _values}.get(kind, _pieces)
            for line, body in read(path, text):
                yield Record(f"{path}:{line}", body, file.tell() / size)
    except UnicodeDecodeError:
        line = _first_bad_line(path)
        raise TokenizeError(f"{path}:{line}: this is not UTF-8 text; save it as UTF-8") from None
    except (TokenizeError, ImportError):
        raise
    # Each decompressor has errors of its own.
    except Exception as error:
        raise TokenizeError(f"cannot read {path}: {error}") from None


def _text_of(path: Path, file: IO[bytes], errors: str) -> IO[str]:
    is_compressed = path.suffix.lower() in _COMPRESSED
    unpacked = xopen(file, "rb", threads=0) if is_compressed else file
    return io.TextIOWrapper(unpacked, "utf-8-sig", errors)


def _first_bad_line(path: Path) -> int:
    line = 1
    with path.open("rb") as file, _text_of(path, file, "surrogateescape") as text:
        while (piece := text.read(_PIECE)) and not (bad := re.search("[\udc80-\udcff]", piece)):
            line += piece.count("\n")
    return line + (piece.count("\n", 0, bad.start()) if piece and bad else 0)


def _checked(path: Path, line: int, text: str) -> str:
    if (at := text.find("\0")) >= 0:
        line += text.count("\n", 0, at)
        raise TokenizeError(
            f"{path}:{line}: this has a zero byte, as UTF-16 does; save it as UTF-8 without one"
        )
    return text


def _lines(path: Path, text: IO[str]) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(iter(lambda: text.readline(_LONGEST_RECORD), ""), 1):
        if len(line) == _LONGEST_RECORD:
            raise TokenizeError(f"{path}:{number}: the line is over {_LONGEST_RECORD >> 20} MiB")
        if line.strip():
            yield number, _checked(path, number, line)


class _LineFeed:
    """Gives a parser a line at a time, so that `line` is where the parser is."""

    def __init__(self, path: Path, text: IO[str]) -> None:
        self._path, self._text, self._starts_a_line = path, text, True
        self.line, self.unparsed = 0, 0
        while (first := self._next()).isspace():
            pass
        self.start, self._waiting = first.lstrip()[:1], first

    def _next(self) -> str:
        piece = self._text.readline(_PIECE)
        self.line += bool(piece) and self._starts_a_line
        self._starts_a_line = piece.endswith("\n")
        self.unparsed += len(piece)
        if self.unparsed > _LONGEST_RECORD:
            limit = _LONGEST_RECORD >> 20
            raise TokenizeError(f"{self._path}:{self.line}: the record is over {limit} MiB")
        return _checked(self._path, self.line, piece)

    def read(self, size: int) -> bytes:
        if size == 0:
            return b""
        piece, self._waiting = self._waiting or self._next(), ""
        return piece.encode()


def _values(path: Path, text: IO[str]) -> Iterator[tuple[int, tuple[Any]]]:
    """The records of a JSON array, or records that follow each other, with their last lines."""
    feed = _LineFeed(path, text)
    prefix = "item" if feed.start == "[" else ""
    values = ijson.items(feed, prefix, use_float=True, multiple_values=True) if feed.start else ()
    try:
        for value in values:
            if isinstance(value, list):
                raise TokenizeError(f"{path}:{feed.line}: a record is an object, not a list")
            feed.unparsed = 0
            yield feed.line, (value,)
    except ijson.JSONError as error:
        problem = str(error).partition("\n")[0]
        raise TokenizeError(f"{path}:{feed.line}: this is not JSON: {problem}") from None


def _pieces(path: Path, text: IO[str]) -> Iterator[tuple[int, Piece]]:
    held, line, is_first = text.read(_PIECE), 1, True
    while more := text.read(_PIECE):
        cut = next((found.end() for cut in _CUTS if (found := cut.match(held))), len(held))
        yield line, Piece(_checked(path, line, held[:cut]), is_first, False)
        held, line, is_first = held[cut:] + more, line + held.count("\n", 0, cut), False
    if held:
        yield line, Piece(_checked(path, line, held), is_first, True)


def _rows(path: Path) -> Iterator[Record]:
    from pyarrow import parquet

    with parquet.ParquetFile(path, buffer_size=1 << 20) as file:
        batches = file.iter_batches(64, use_threads=False)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            done = number / file.metadata.num_rows
            yield Record(f"{path}, row {number}", (_without_nulls(row),), done)


def _without_nulls(value: Any) -> Any:
    """Parquet gives every row each key that any row has."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
