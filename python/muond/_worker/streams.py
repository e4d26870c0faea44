"""A task's streams. Each belongs to a lane, so its samples do not depend on who reads them."""

import copy
import itertools
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from muond._worker.failures import Refusal
from muond._worker.samples import digest_of
from muond._worker.seeds import derive, seed_all
from muond.tasks import Stream

# So many samples follow a saved position, and show whether a restart has found it again.
_WITNESSES = 16


@dataclass(frozen=True)
class Mark:
    """A place in a lane's stream, between two micro-batches."""

    # The micro-batches before it, and the passes over the stream that have ended.
    batches: int = 0
    epoch: int = 0
    # The samples before it in this pass.
    samples: int = 0
    # The stream's own `state_dict()` there, if it has one.
    state: Any = None
    # A digest of the samples that follow.
    witnesses: str = ""


class Lane:
    """Gives the micro-batches of one stream by their number, fastest if they are asked in order."""

    def __init__(self, stream: Stream, index: int, count: int, size: int, seed: int) -> None:
        self._stream, self._index, self._count = stream, index, count
        self._size, self._seed = size, seed
        self._iterable: Any = None
        self._samples: Iterator[Any] | None = None
        # After the last micro-batch that was read from the stream.
        self._at = Mark()
        # Those that were read for a mark's witnesses. The last of them ends at `_at`.
        self._ahead: deque[list[Any]] = deque()
        self.mark = Mark()
        # Whether it refuses to go on with other samples than were saved.
        self.is_strict = True

    def batch(self, number: int) -> list[Any]:
        if number < self._at.batches - len(self._ahead) or self._samples is None:
            self._go_to(self.mark if number >= self.mark.batches else Mark())
        while True:
            batch = self._ahead.popleft() if self._ahead else self._read()
            if self._at.batches - len(self._ahead) > number:
                return batch

    def save(self) -> Mark:
        """The newest mark that is not past the next micro-batch."""
        if self._samples is not None and not self._ahead:
            save_state = getattr(self._holder(), "state_dict", lambda: None)
            mark = replace(self._at, state=copy.deepcopy(save_state()))
            self.mark = replace(mark, witnesses=self._read_witnesses())
        return self.mark

    def _holder(self) -> Any:
        return self._iterable if hasattr(self._iterable, "state_dict") else self._samples

    def _open(self, epoch: int) -> Iterator[Any]:
        seed_all(derive(self._seed, "open", self._index, epoch))
        self._iterable = self._stream.open(self._index, self._count)
        if hasattr(self._iterable, "set_epoch"):
            self._iterable.set_epoch(epoch)
        self._samples = iter(self._iterable)
        return self._samples

    def _read(self) -> list[Any]:
        at, batch = self._at, list[Any]()
        epoch, taken = at.epoch, at.samples
        samples = self._open(epoch) if self._samples is None else self._samples
        while True:
            seed_all(derive(self._seed, "read", self._index, at.batches, epoch))
            found = list(itertools.islice(samples, self._size - len(batch)))
            batch, taken = batch + found, taken + len(found)
            if len(batch) == self._size:
                self._at = Mark(at.batches + 1, epoch, taken)
                return batch
            if taken == 0:
                raise Refusal(
                    "model.entry",
                    f"its stream {self._index} of {self._count} gives no sample"
                    + (" when it is opened again" if epoch else "; lower training.lanes"),
                )
            epoch, taken = epoch + 1, 0
            samples = self._open(epoch)

    def _read_witnesses(self) -> str:
        self._ahead = deque(self._read() for _ in range(-(-_WITNESSES // self._size)))
        return digest_of(sample for batch in self._ahead for sample in batch)

    def _go_to(self, mark: Mark) -> None:
        if mark.state is not None and self._restores(mark):
            return
        # Earlier passes are not read again. This one began within some micro-batch, at its end.
        whole, rest = divmod(mark.samples, self._size)
        first = mark.batches - whole
        samples = self._open(mark.epoch)
        if rest:
            seed_all(derive(self._seed, "read", self._index, first - 1, mark.epoch))
            deque(itertools.islice(samples, rest), 0)
        self._at = Mark(first, mark.epoch, rest)
        self._ahead.clear()
        for _ in range(whole):
            self._read()
        if mark.witnesses and self._read_witnesses() != mark.witnesses and self.is_strict:
            raise Refusal(
                "model.entry",
                f"its stream {self._index} gives other samples than before the save; put its data "
                "back, and let it draw only from the generators of torch, NumPy or `random`",
            )

    def _restores(self, mark: Mark) -> bool:
        """Whether the stream's own state brings back the very next samples."""
        self._open(mark.epoch)
        if not hasattr(holder := self._holder(), "load_state_dict"):
            return False
        holder.load_state_dict(copy.deepcopy(mark.state))
        self._samples = iter(holder)
        self._at = Mark(mark.batches, mark.epoch, mark.samples)
        return self._read_witnesses() == mark.witnesses


class Streams:
    """The lanes of one task."""

    def __init__(self, stream: Stream, training: dict[str, Any], seed: int) -> None:
        self._stream, self._seed, self._size = stream, seed, training["micro_batch_size"]
        self._per_step = training["batch_size"] // self._size
        self._lanes = [
            Lane(stream, index, training["lanes"], self._size, seed)
            for index in range(training["lanes"])
        ]
        for lane in self._lanes:
            lane.is_strict = training.get("deterministic", True)
        # The run's micro-batch with which these streams began, which a fork may move.
        self._start = 0
        self._first: list[Any] = []
        self._last: tuple[int, list[Any]] = (-1, [])
        self._read_here: set[int] = set()
        # By this a rank, a restart and a fork know the data. It is empty if it would tell nothing.
        digests = {digest_of(self._read_first(_WITNESSES)) for _ in range(2)}
        self.digest = digests.pop() if len(digests) == 1 else ""

    def _read_first(self, count: int) -> list[Any]:
        lane = Lane(self._stream, 0, 1, 1, 0)
        return [lane.batch(number)[0] for number in range(count)]

    def first(self, count: int) -> list[Any]:
        """The same for any lanes and any seed."""
        if len(self._first) < count:
            self._first = self._read_first(count)
        return copy.deepcopy(self._first[:count])

    def place_of(self, index: int) -> tuple[int, int]:
        """The lane of one of the run's micro-batches, and its number there."""
        step, within = divmod(index - self._start, self._per_step)
        turn, lane = divmod(within, len(self._lanes))
        return lane, step * len(range(lane, self._per_step, len(self._lanes))) + turn

    def batch(self, index: int) -> list[Any]:
        if self._last[0] != index:
            lane, number = self.place_of(index)
            self._read_here.add(lane)
            self._last = index, self._lanes[lane].batch(number)
        return self._last[1]

    def save(self, has_all: bool) -> dict[str, Any]:
        """Without `has_all`, only the lanes that this rank has read."""
        saved = range(len(self._lanes)) if has_all else sorted(self._read_here)
        marks = {index: vars(self._lanes[index].save()) for index in saved}
        return {"digest": self.digest, "start": self._start, "marks": marks}

    def load(self, parts: list[dict[str, Any]], index: int) -> None:
        """The streams of a fork with other data begin at that micro-batch."""
        is_same = bool(parts) and parts[0]["digest"] == self.digest
        self._start = parts[0]["start"] if is_same else index
        for part in parts if is_same else ():
            for lane, mark in part["marks"].items():
                self._lanes[lane].mark = Mark(**mark)
