"""Reads text, JSON Lines, JSON and Parquet as a stream of records, in bounded memory."""

import bz2
import glob
import gzip
import io
import json
import lzma
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

from muond._tokenize import TokenizeError

_LONGEST_RECORD = 64 << 20
_PIECE = 1 << 18
# Where tokenizers start afresh anyway: before a line's first word, or else before a space.
_CUTS = [re.compile(r"(?s).*\S\n(?=\S)"), re.compile(r"(?s).*\S(?= \S)")]
_BETWEEN_RECORDS = re.compile(r"[\s,\[\]]*")
# What a dataset's folder has beside its data.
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
        start = next(own for own in (path, *path.parents) if own.exists())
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
        for own in path.iterdir():
            yield from () if _NO_DATA.fullmatch(own.name) else _walk(own)
    else:
        raise TokenizeError(f"{path} is neither a regular file nor a folder")


def _open_zstd(file: IO[bytes]) -> Any:
    import pyarrow

    return pyarrow.CompressedInputStream(file, "zstd")


_UNPACKERS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
}


def kind_of(path: Path) -> str:
    """Its suffix, before that of any compression."""
    name = Path(path.name.lower())
    return (name.with_suffix("") if name.suffix in _UNPACKERS else name).suffix


def read_records(path: Path) -> Iterator[Record]:
    kind = kind_of(path)
    try:
        if kind in (".parquet", ".pq"):
            yield from _rows(path)
            return
        with path.open("rb") as file:
            size = max(1, os.fstat(file.fileno()).st_size)
            unpacked = _UNPACKERS.get(path.suffix.lower(), lambda plain: plain)(file)
            text = io.TextIOWrapper(unpacked, "utf-8-sig", "surrogateescape")
            read = {".jsonl": _lines, ".ndjson": _lines, ".json": _values}.get(kind, _pieces)
            for line, body in read(path, text):
                yield Record(f"{path}:{line}", body, file.tell() / size)
    except (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError) as error:
        raise TokenizeError(f"cannot read {path}: {error}") from None


def _checked(path: Path, line: int, text: str) -> str:
    if bad := re.search("[\0\udc80-\udcff]", text):
        line += text.count("\n", 0, bad.start())
        if bad[0] == "\0":
            raise TokenizeError(
                f"{path}:{line}: this has a zero byte, as UTF-16 does; save it as UTF-8 without one"
            )
        raise TokenizeError(f"{path}:{line}: this is not UTF-8 text; save it as UTF-8")
    return text


def _lines(path: Path, text: IO[str]) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(iter(lambda: text.readline(_LONGEST_RECORD), ""), 1):
        if len(line) == _LONGEST_RECORD:
            raise TokenizeError(f"{path}:{number}: the line is over {_LONGEST_RECORD >> 20} MiB")
        if line.strip():
            yield number, _checked(path, number, line)


def _values(path: Path, text: IO[str]) -> Iterator[tuple[int, tuple[Any]]]:
    """The records of a JSON array, or records that follow each other."""
    decoder, held, start, line, depth = json.JSONDecoder(), "", 0, 1, 0
    while True:
        gap = _BETWEEN_RECORDS.match(held, start)
        assert gap
        line, start = line + gap[0].count("\n"), gap.end()
        depth += gap[0].count("[") - gap[0].count("]")
        try:
            value, end = decoder.raw_decode(held, start)
        except RecursionError:
            raise TokenizeError(f"{path}:{line}: the record is nested too deeply") from None
        except json.JSONDecodeError as error:
            rest = held[start:]
            if len(rest) < _LONGEST_RECORD and (more := text.read(max(_PIECE, len(rest)))):
                held, start = rest + _checked(path, line + rest.count("\n"), more), 0
                continue
            if not rest and depth == 0:
                return
            line += held.count("\n", start, error.pos)
            problem = error.msg if rest else "the file ends within its list"
            raise TokenizeError(f"{path}:{line}: this is not JSON: {problem}") from None
        if depth > 1:
            raise TokenizeError(f"{path}:{line}: a record is an object, and this one is a list")
        yield line, (value,)
        line, start = line + held.count("\n", start, end), end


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
        for number, row in enumerate((row for own in batches for row in own.to_pylist()), 1):
            done = number / file.metadata.num_rows
            yield Record(f"{path}, row {number}", (_without_nulls(row),), done)


def _without_nulls(value: Any) -> Any:
    """Parquet gives every row each key that any row has."""
    if isinstance(value, dict):
        return {key: _without_nulls(own) for key, own in value.items() if own is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
