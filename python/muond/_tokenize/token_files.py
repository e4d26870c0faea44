"""Writes tokens as a worker reads them: text as llm.c's shards, conversations as a .chats file."""

import json
import os
import re
import shutil
import struct
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

from muond._tokenize.encoder import ANSWER_BIT
from muond._tokenize.records import RECORD_KINDS, kind_of

Tokens = NDArray[np.uint32]

_SHARD_HEADER_BYTES = 1024
_CHATS_HEADER = struct.Struct("<8s3q")
# In an entry's count of targets: the text is of the same record as the one before it.
_SAME_RECORD_BIT = 1 << 31


def _finish(file: IO[bytes], header: bytes) -> None:
    file.seek(0)
    file.write(header)
    file.flush()
    os.fsync(file.fileno())


class Places:
    """Writes where each record starts, as models/data/record_places.h reads it."""

    def __init__(self, files: Sequence[Path], out: IO[bytes]) -> None:
        self._files = {
            str(path): (number, kind_of(path) not in RECORD_KINDS)
            for number, path in enumerate(files)
        }
        self._out, self._tokens = out, 0

    def add(self, place: str, texts: list[Tokens]) -> None:
        """`place` is a Record's."""
        path, line = re.split(r"(?::|, row )(?=\d+$)", place)
        self._out.write(struct.pack("<qiiq", self._tokens, *self._files[path], int(line)))
        self._tokens += sum(map(len, texts))


def write_shards(texts: Iterator[Tokens], folder: Path, vocab_size: int, shard_tokens: int) -> int:
    """No text is empty. Returns the token count."""
    magic, version, dtype = (20240520, 1, "<u2") if vocab_size <= 1 << 16 else (20240801, 7, "<u4")
    total, rest = 0, next(texts, None)
    while rest is not None:
        with (folder / f"shard-{total // shard_tokens:06}.bin").open("wb") as file:
            file.seek(_SHARD_HEADER_BYTES)
            room = shard_tokens
            while room and rest is not None:
                taken, rest = rest[:room], rest[room:] if len(rest) > room else next(texts, None)
                file.write(taken.astype(dtype).tobytes())
                room -= len(taken)
            _finish(file, struct.pack("<3i", magic, version, shard_tokens - room))
        total += shard_tokens - room
    return total


def write_chats(records: Iterable[list[Tokens]], path: Path, sample: list[tuple[str, bool]]) -> int:
    """As models/data/conversation_file.cpp reads it. Returns the token count."""
    count = total = largest = 0
    # A file that needs nothing of format 2 has the bytes that it had, so its runs see no change.
    magic = b"MUONCHT1"
    with path.open("wb") as file, tempfile.TemporaryFile(dir=path.parent) as entries:
        file.seek(_CHATS_HEADER.size)
        for place, tokens in (text for record in records for text in enumerate(record)):
            answers = np.flatnonzero(tokens[1:] >= ANSWER_BIT) + 1
            targets = len(answers) | (_SAME_RECORD_BIT if place else 0)
            entries.write(struct.pack("<3I", len(tokens), targets, answers[:1].sum()))
            file.write(tokens.astype("<u4").tobytes())
            count, total = count + 1, total + len(tokens)
            largest = max(largest, int((tokens % ANSWER_BIT).max(initial=0)))
            magic = b"MUONCHT2" if place else magic
        entries.seek(0)
        shutil.copyfileobj(entries, file)
        file.write(json.dumps({"sample": sample}).encode())
        _finish(file, _CHATS_HEADER.pack(magic, count, total, largest))
    return total
