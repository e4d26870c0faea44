"""Reads text, JSON Lines, JSON, Parquet and Arrow as a stream of records, in bounded memory."""

import glob
import io
import json
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

from muond._tokenize import LONGEST_RECORD, TokenizeError

_PIECE = 1 << 18
_BATCH_ROWS = 16
# Where tokenizers start afresh anyway: before a line's first word, or else before a space.
_CUTS = [re.compile(r"(?s).*\S\n(?=\S)"), re.compile(r"(?s).*\S(?= \S)")]
_RECORDS = re.compile(
    r'[\s\[]*\{.{0,200}?"(messages|conversations?|prompt|instruction|text)"\s*:', re.DOTALL
)
RECORD_KINDS = (".jsonl", ".ndjson", ".json", ".parquet", ".pq", ".arrow")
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
    # About how many bytes it takes.
    size: int


def list_files(patterns: Iterable[str], split: str = "") -> list[Path]:
    """As a worker lists them: in the given order, and by name within a folder or glob.

    Of a saved `datasets.DatasetDict` that a pattern names, it takes only that `split`.
    """
    files = []
    for pattern in patterns:
        # The part of the path that exists is taken literally, even if it has brackets.
        path = Path(pattern)
        if split in _splits_in(path):
            path /= split
        start = next(above for above in (path, *path.parents) if above.exists())
        matches = glob.glob(str(glob.escape(str(start)) / path.relative_to(start)))
        found = sorted(file for match in matches for file in _walk(Path(match)))
        if not found:
            raise TokenizeError(f"there is no file at {pattern}")
        files += found
    return files


def _saved_by_datasets(path: Path, key: str) -> list[Any]:
    """The list under `key` in a file that `save_to_disk` wrote, and nothing for any other."""
    try:
        is_small = path.is_file() and path.stat().st_size < LONGEST_RECORD
        return list(json.loads(path.read_bytes())[key]) if is_small else []
    except (ValueError, KeyError, TypeError):
        return []


def _splits_in(folder: Path) -> list[str]:
    return _saved_by_datasets(folder / "dataset_dict.json", "splits")


def _walk(path: Path) -> Iterator[Path]:
    if splits := _splits_in(path.parent if path.name == "dataset_dict.json" else path):
        folder = path if path.is_dir() else path.parent
        raise TokenizeError(
            f"{folder} has the splits {', '.join(splits)}; name one, as in {folder / splits[-1]}"
        )
    if shards := _saved_by_datasets(path / "state.json", "_data_files"):
        # Beside these may lie the results of a later `map` or `filter`.
        for shard in shards:
            if not (file := path / shard["filename"]).is_file():
                raise TokenizeError(f"{path} lacks its file {file.name}")
            yield file
    elif path.name == "state.json" and _saved_by_datasets(path, "_data_files"):
        raise TokenizeError(f"{path} describes a saved data set; name its folder, with no glob")
    elif path.is_file():
        yield path
    elif path.is_dir():
        for child in path.iterdir():
            yield from () if _NO_DATA.fullmatch(child.name) else _walk(child)
    else:
        raise TokenizeError(f"{path} is neither a regular file nor a folder")


def kind_of(path: Path) -> str:
    """Its suffix, before that of any compression, and before the .txt that Notepad adds."""
    name = Path(path.name.lower())
    name = name.with_suffix("") if name.suffix in _COMPRESSED else name
    inner = name.with_suffix("").suffix if name.suffix == ".txt" else ""
    return inner if inner in (".json", ".jsonl", ".ndjson") else name.suffix


def cut_in(text: str) -> int:
    """The last place at which a tokenizer would start afresh, or else the end."""
    return next((found.end() for cut in _CUTS if (found := cut.match(text))), len(text))


def read_records(path: Path) -> Iterator[Record]:
    kind = kind_of(path)
    try:
        if kind in (".parquet", ".pq"):
            yield from _rows(path)
            return
        if kind == ".arrow":
            yield from _arrow_rows(path)
            return
        with path.open("rb") as file, _text_of(path, file, "strict") as text:
            size = max(1, os.fstat(file.fileno()).st_size)
            read = {".jsonl": _lines, ".ndjson": _lines, ".json": _values}.get(kind, _pieces)
            for line, body, length in read(path, text):
                yield Record(f"{path}:{line}", body, file.tell() / size, length)
    except UnicodeDecodeError:
        line = _first_bad_line(path)
        raise TokenizeError(f"{path}:{line}: this is not UTF-8 text; save it as UTF-8") from None
    except (TokenizeError, ImportError):
        raise
    # Each decompressor has errors of its own.
    except Exception as error:
        raise TokenizeError(f"cannot read {path}: {error}") from None


def _text_of(path: Path, file: IO[bytes], errors: str) -> IO[str]:
    from xopen import xopen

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


def _lines(path: Path, text: IO[str]) -> Iterator[tuple[int, str, int]]:
    for number, line in enumerate(iter(lambda: text.readline(LONGEST_RECORD), ""), 1):
        if len(line) == LONGEST_RECORD:
            raise TokenizeError(f"{path}:{number}: the line is over {LONGEST_RECORD >> 20} MiB")
        if line.strip():
            yield number, _checked(path, number, line), len(line)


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
        if self.unparsed > LONGEST_RECORD:
            limit = LONGEST_RECORD >> 20
            raise TokenizeError(f"{self._path}:{self.line}: the record is over {limit} MiB")
        return _checked(self._path, self.line, piece)

    def read(self, size: int) -> bytes:
        if size == 0:
            return b""
        piece, self._waiting = self._waiting or self._next(), ""
        return piece.encode()


def _values(path: Path, text: IO[str]) -> Iterator[tuple[int, tuple[Any], int]]:
    """The records of a JSON array, or records that follow each other, with their last lines."""
    import ijson

    feed = _LineFeed(path, text)
    prefix = "item" if feed.start == "[" else ""
    values = ijson.items(feed, prefix, use_float=True, multiple_values=True) if feed.start else ()
    try:
        for value in values:
            if isinstance(value, list):
                raise TokenizeError(f"{path}:{feed.line}: a record is an object, not a list")
            length, feed.unparsed = feed.unparsed, 0
            yield feed.line, (value,), length
    except ijson.JSONError as error:
        problem = str(error).partition("\n")[0]
        raise TokenizeError(f"{path}:{feed.line}: this is not JSON: {problem}") from None


def _pieces(path: Path, text: IO[str]) -> Iterator[tuple[int, Piece, int]]:
    held, line, is_first = text.read(_PIECE), 1, True
    if _RECORDS.match(held):
        raise TokenizeError(
            f"{path} holds records, and its name says text; name it .jsonl or .json"
        )
    while more := text.read(_PIECE):
        cut = cut_in(held)
        yield line, Piece(_checked(path, line, held[:cut]), is_first, False), cut
        held, line, is_first = held[cut:] + more, line + held.count("\n", 0, cut), False
    if held:
        yield line, Piece(_checked(path, line, held), is_first, True), len(held)


def _rows(path: Path) -> Iterator[Record]:
    from pyarrow import parquet

    with parquet.ParquetFile(path, buffer_size=1 << 20) as file:
        number = 0
        for index in range(file.num_row_groups):
            group = file.metadata.row_group(index)
            # A few kilobytes can unpack to gigabytes, so the sizes are looked at first.
            usual = group.total_byte_size // max(1, group.num_rows)
            if usual > LONGEST_RECORD:
                raise _long_row(path, number + 1, number + group.num_rows)
            count = min(_BATCH_ROWS, max(1, _PIECE // max(1, usual)))
            for batch in file.iter_batches(count, [index], use_threads=False):
                for place in range(len(batch) if batch.nbytes > LONGEST_RECORD else 0):
                    if batch.slice(place, 1).nbytes > LONGEST_RECORD:
                        raise _long_row(path, number + place + 1, number + place + 1)
                for row in batch.to_pylist():
                    number += 1
                    body, done = (_as_meant(row, batch.schema),), number / file.metadata.num_rows
                    yield Record(f"{path}, row {number}", body, done, batch.nbytes // len(batch))


def _arrow_rows(path: Path) -> Iterator[Record]:
    """`datasets` writes Arrow's stream format, and Feather its file format."""
    import pyarrow

    with pyarrow.memory_map(str(path)) as file:
        if file.read_at(6, 0) == b"ARROW1":
            reader = pyarrow.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pyarrow.ipc.open_stream(file)
        rows = (batch.slice(place, 1) for batch in batches for place in range(len(batch)))
        for number, row in enumerate(rows, 1):
            if row.nbytes > LONGEST_RECORD:
                raise _long_row(path, number, number)
            body = (_as_meant(row.to_pylist()[0], row.schema),)
            yield Record(f"{path}, row {number}", body, file.tell() / file.size(), row.nbytes)


def _long_row(path: Path, first: int, last: int) -> TokenizeError:
    rows = f"row {first}" if first == last else f"a row from {first} to {last}"
    return TokenizeError(f"{path}, {rows}: the record is over {LONGEST_RECORD >> 20} MiB")


def _as_meant(value: Any, kind: Any) -> Any:
    """Parquet gives a row each key that any row has, and a value of Arrow's JSON type as text."""
    if getattr(kind, "extension_name", "") == "arrow.json" and value is not None:
        return json.loads(value)
    if isinstance(value, dict):
        given = {key: item for key, item in value.items() if item is not None}
        return {key: _as_meant(item, kind.field(key).type) for key, item in given.items()}
    if hasattr(kind, "item_type") and value is not None:
        return {key: _as_meant(item, kind.item_type) for key, item in value}
    if isinstance(value, list):
        return [_as_meant(item, getattr(kind, "value_type", None)) for item in value]
    return value
