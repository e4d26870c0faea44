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
from muond._tokenize.records import Record, read_records
from muond._tokenize.token_files import Places, Tokens, write_chats, write_shards

# Gets a file, and the share of it that has been read.
Progress = Callable[[Path, float], None]

SHARD_TOKENS = 100_000_000
_BATCH_RECORDS = 64
_BATCH_CHARACTERS = 1 << 17
# What may be on its way to the processes. A larger batch goes alone.
_CHARACTERS_IN_FLIGHT = 32 << 20
# After a record that the template cannot train on, this many more are counted.
_COUNTED_RECORDS = 10_000

_encoder: Encoder


@dataclass(frozen=True)
class Summary:
    tokens: int
    vocab_size: int
    # The tokens that end answers.
    stop_tokens: list[int]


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
            characters += record.size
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
        coming: deque[tuple[Future[list[Encoded]], int]] = deque()
        for batch in _batches(files, progress):
            coming.append((pool.submit(_encode, batch), sum(record.size for record in batch)))
            while (
                len(coming) > 2 * cores or sum(size for _, size in coming) > _CHARACTERS_IN_FLIGHT
            ):
                yield from coming.popleft()[0].result()
        while coming:
            yield from coming.popleft()[0].result()


def _rendered(encoded: Iterator[Encoded]) -> Iterator[Encoded]:
    for before, record in enumerate(encoded):
        if not record.problem:
            yield record
            continue
        later = [bool(other.problem) for other in itertools.islice(encoded, _COUNTED_RECORDS)]
        scope = "the first " if len(later) == _COUNTED_RECORDS else ""
        raise TokenizeError(
            f"{record.place}: {record.problem}. It cannot train on {1 + sum(later)} of {scope}"
            f"{before + 1 + len(later)} records; change them, or name another template in "
            "data.chat_template"
        )


def write_tokens(
    files: Sequence[Path],
    encoder: Encoder,
    folder: Path,
    progress: Progress,
    shard_tokens: int = SHARD_TOKENS,
    keeps_places: bool = False,
) -> Summary:
    encoded = _rendered(_encode_all(files, encoder, progress))
    found = (record for record in encoded if record.is_conversation or len(record.texts[0]))
    first = next(found, None)
    if first is None:
        raise TokenizeError(f"{files[0]} holds no text")
    kinds = ["running text", "a conversation"]
    stop_tokens: set[int] = set()

    def texts_of(record: Encoded) -> list[Tokens]:
        if record.is_conversation != first.is_conversation:
            raise TokenizeError(
                f"{record.place}: this is {kinds[record.is_conversation]}, and {first.place} is "
                f"{kinds[first.is_conversation]}; give each kind its own source in data.mixture"
            )
        stop_tokens.update(record.stop_tokens)
        places.add(record.place, record.texts)
        return record.texts

    texts = map(texts_of, itertools.chain([first], found))
    with (folder / ".places" if keeps_places else Path(os.devnull)).open("wb") as out:
        places = Places(files, out)
        if first.is_conversation:
            sample = encoder.sample(first.texts[-1])
            total = write_chats(texts, folder / "conversations.chats", sample)
        else:
            documents = itertools.chain.from_iterable(texts)
            total = write_shards(documents, folder, encoder.vocab_size, shard_tokens)
    return Summary(total, encoder.vocab_size, sorted(stop_tokens))
