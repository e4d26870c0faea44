"""Takes files through the tokenizer on all cores, and into token files in their own order."""

import itertools
import multiprocessing
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from muond._tokenize import TokenizeError
from muond._tokenize.encoder import Encoded, Encoder
from muond._tokenize.records import Piece, Record, read_records
from muond._tokenize.token_files import Tokens, write_chats, write_shards

# Gets a file, and the share of it that has been read.
Progress = Callable[[Path, float], None]

SHARD_TOKENS = 100_000_000
_BATCH_RECORDS = 64
_BATCH_CHARACTERS = 1 << 17

_encoder: Encoder


@dataclass(frozen=True)
class Summary:
    tokens: int
    vocab_size: int
    # The token after each answer, if these are conversations and there is one.
    end_of_turn: int | None


def _start_worker(encoder: Encoder) -> None:
    global _encoder
    _encoder = encoder
    os.environ["TOKENIZERS_PARALLELISM"] = "false"

    def end_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent
        parent.join()
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()


def _encode(records: list[Record]) -> list[Encoded]:
    return list(map(_encoder.encode, records))


def _batches(files: Sequence[Path], progress: Progress) -> Iterator[list[Record]]:
    for path in files:
        batch, characters = [], 0
        for record in read_records(path):
            batch.append(record)
            characters += len(record.body.text if isinstance(record.body, Piece) else record.body)
            if len(batch) == _BATCH_RECORDS or characters > _BATCH_CHARACTERS:
                progress(path, record.done)
                yield batch
                batch, characters = [], 0
        progress(path, 1)
        yield batch


def _encode_all(files: Sequence[Path], encoder: Encoder, progress: Progress) -> Iterator[Encoded]:
    cores = len(os.sched_getaffinity(0))
    context = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(cores, context, _start_worker, (encoder,)) as pool:
        # This forks them now, before a reader has started threads.
        pool.submit(int).result()
        coming: deque[Future[list[Encoded]]] = deque()
        for batch in _batches(files, progress):
            coming.append(pool.submit(_encode, batch))
            if len(coming) > 2 * cores:
                yield from coming.popleft().result()
        while coming:
            yield from coming.popleft().result()


def write_tokens(
    files: Sequence[Path],
    encoder: Encoder,
    folder: Path,
    progress: Progress,
    shard_tokens: int = SHARD_TOKENS,
) -> Summary:
    encoded = _encode_all(files, encoder, progress)
    found = (record for record in encoded if len(record.tokens) or record.is_conversation)
    first = next(found, None)
    if first is None:
        raise TokenizeError(f"{files[0]} holds no text")
    kinds = ["running text", "a conversation"]

    def tokens_of(record: Encoded) -> Tokens:
        if record.is_conversation != first.is_conversation:
            raise TokenizeError(
                f"{record.place}: this is {kinds[record.is_conversation]}, and {first.place} is "
                f"{kinds[first.is_conversation]}; give each kind its own source in data.mixture"
            )
        return record.tokens

    tokens = map(tokens_of, itertools.chain([first], found))
    if first.is_conversation:
        total = write_chats(tokens, folder / "conversations.chats", encoder.sample(first.tokens))
    else:
        total = write_shards(tokens, folder, encoder.vocab_size, shard_tokens)
    return Summary(total, encoder.vocab_size, first.end_of_turn)
