"""Text or JSON Lines to token shards in llm.c's format."""

import itertools
import json
import struct
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

_HEADER_BYTES = 1024
# A long text is cut before a line's first word, where tokenizers start afresh anyway.
_PIECE_CHARACTERS = 1 << 18
_END_OF_TEXT_NAMES = ["<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>"]


class TokenizeError(Exception):
    """Bad input, with its place."""


def load_tokenizer(name: str) -> Tokenizer:
    """From a tokenizer.json, a folder that has one, or a model's name on the Hugging Face Hub."""
    path = Path(name) / "tokenizer.json" if Path(name).is_dir() else Path(name)
    try:
        tokenizer = (
            Tokenizer.from_file(str(path))
            if Path(name).exists()
            else Tokenizer.from_pretrained(name)
        )
    except Exception as error:
        raise TokenizeError(f"cannot load the tokenizer {path}: {error}") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def find_separator(tokenizer: Tokenizer, name: str | None) -> int:
    for candidate in [name] if name else _END_OF_TEXT_NAMES:
        if (token := tokenizer.token_to_id(candidate)) is not None:
            return int(token)
    raise TokenizeError(
        f"the tokenizer has no token {name or 'for the end of a text'}; name one with --separator"
    )


def _pieces(path: Path, field: str) -> Iterator[tuple[str, bool]]:
    """Each with whether it ends a document: a text file, or one line of JSON Lines."""
    with path.open(encoding="utf-8-sig") as lines:
        if path.suffix.lower() not in (".jsonl", ".ndjson", ".json"):
            piece = ""
            for line in lines:
                if (
                    len(piece) > _PIECE_CHARACTERS
                    and not line[0].isspace()
                    and not piece[-2].isspace()
                ):
                    yield piece, False
                    piece = ""
                piece += line
            yield piece, True
            return
        for number, line in enumerate(lines, 1):
            try:
                record = json.loads(line) if line.strip() else {field: ""}
            except ValueError as error:
                raise TokenizeError(
                    f"{path}:{number}: not one JSON object per line: {error}"
                ) from None
            if not isinstance(record, dict) or not isinstance(record.get(field), str):
                raise TokenizeError(
                    f"{path}:{number}: there is no text under {field!r}; name its key with --field"
                )
            yield record[field], True


def encode(
    paths: Sequence[Path], tokenizer: Tokenizer, separator: int, field: str
) -> Iterator[list[int]]:
    for path in paths:
        pieces = (piece for piece in _pieces(path, field) if piece[0])
        try:
            while batch := list(itertools.islice(pieces, 64)):
                encodings = tokenizer.encode_batch(
                    [text for text, _ in batch], add_special_tokens=False
                )
                for encoding, (_, is_end) in zip(encodings, batch, strict=True):
                    yield encoding.ids + [separator] * is_end
        except UnicodeDecodeError as error:
            raise TokenizeError(
                f"{path} is not UTF-8 text ({error.reason}); save it as UTF-8"
            ) from None


def write_shards(
    pieces: Iterable[list[int]], folder: Path, vocab_size: int, shard_tokens: int
) -> int:
    """Returns the token count. The shards appear only once all are written."""
    if folder.exists() and any(folder.iterdir()):
        raise TokenizeError(
            f"{folder} is not empty, and a job would read all that is in it; give a new folder"
        )
    magic, version, dtype = (20240520, 1, "<u2") if vocab_size <= 1 << 16 else (20240801, 7, "<u4")
    folder.parent.mkdir(parents=True, exist_ok=True)
    tokens = itertools.chain.from_iterable(pieces)
    total = 0
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        staging = Path(scratch) / "shards"
        staging.mkdir()
        while len(shard := np.fromiter(itertools.islice(tokens, shard_tokens), dtype)):
            with (staging / f"shard-{total // shard_tokens:06}.bin").open("wb") as file:
                file.write(
                    struct.pack("<3i", magic, version, len(shard)).ljust(_HEADER_BYTES, b"\0")
                )
                shard.tofile(file)
            total += len(shard)
        if total == 0:
            raise TokenizeError("the input holds no text")
        staging.replace(folder)
    return total
