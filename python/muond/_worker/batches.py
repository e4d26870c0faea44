"""A task's batches. Each depends on the job's seed and its number, and not on who loads it."""

import contextlib
import io
import math
import multiprocessing
import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils.data import default_collate

from muond._lifetime import die_with_parent
from muond._worker.failures import Refusal
from muond._worker.seeds import derive, seed_all
from muond._worker.streams import Streams
from muond.tasks import Stream, Task

# A batch, with its task's name and its count of samples.
Part = tuple[str, Any, int]


@dataclass
class _Share:
    """The samples at some places of a Split, which models/data/sample_order.h describes."""

    data: Any
    places: range
    held_out: int
    holds_out_end: bool

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, index: int) -> Any:
        return self.data[self.index_of(index)]

    def index_of(self, index: int) -> int:
        split = (len(self.data), self.held_out, self.holds_out_end)
        return int(torch.ops.muond_rank.split(self.places[index], *split))


class Listed(NamedTuple):
    task: str
    # A lane's, or -1 for a data set.
    stream: int
    place: int
    sample: Any


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    """A sum's rounding depends on the threads, and a worker has one."""
    threads = torch.get_num_threads()
    if threads > 1:
        torch.set_num_threads(1)
    yield
    if threads > 1:
        torch.set_num_threads(threads)


class Batches:
    def __init__(self, tasks: Mapping[str, Task], job: dict[str, Any]) -> None:
        training = job["training"]
        self._tasks, self._seed, self._size = tasks, training["seed"], training["micro_batch_size"]
        self._per_step = training["batch_size"] // self._size
        self._workers = job["data"]["workers"]
        self._steps_ahead = math.ceil(
            2 * self._workers * job["resources"]["ranks"] / self._per_step
        )
        self._pool: ProcessPoolExecutor | None = None
        self._coming: dict[int, Future[bytes]] = {}
        self._train: dict[str, Any] = {}
        self._validation: dict[str, Any] = {}
        # The data sets as the tasks have them.
        given = [data for task in tasks.values() for data in (task.train, task.validation)]
        self.given = [data for data in given if data is not None and not isinstance(data, Stream)]
        self.streams: dict[str, Streams] = {}
        split = job["data"].get("validation_split", "end" if "rules_of" in job else "hash")
        for name, task in tasks.items():
            if isinstance(task.train, Stream):
                self._add_stream(name, task.train, job)
            else:
                self._split(name, task, job["data"].get("validation_fraction", 0), split == "end")
        self.validation_count = sum(map(self._batches_in, self._validation.values()))

    def _add_stream(self, name: str, stream: Stream, job: dict[str, Any]) -> None:
        if job["data"].get("validation_fraction"):
            raise Refusal("data.validation_fraction", "cannot split a stream; give `validation`")
        if self._workers:
            raise Refusal("data.workers", "cannot load a stream, which its lane's rank reads")
        with _one_thread():
            self.streams[name] = Streams(stream, job["training"], derive(self._seed, name))
        self._train[name], self._validation[name] = (), self._tasks[name].validation

    def _split(self, name: str, task: Task, fraction: float, at_end: bool) -> None:
        data: Any = task.train
        held = int(len(data) * fraction)
        if fraction and (task.validation is not None or held == 0):
            problem = (
                f"leaves none of {len(data)} samples"
                if task.validation is None
                else "stands beside a task's own data"
            )
            raise Refusal("data.validation_fraction", f"{problem} to validate on")
        if len(data) == 0:
            raise Refusal("model.entry", f"{name or 'its task'} has no samples to train on")
        self._train[name], self._validation[name] = data, task.validation
        if held:
            self._train[name] = _Share(data, range(len(data))[:-held], held, at_end)
            self._validation[name] = _Share(data, range(len(data))[-held:], held, at_end)

    def _batches_in(self, data: Any) -> int:
        return 0 if data is None else math.ceil(len(data) / self._size)

    def sizes(self) -> list[tuple[str, int, int]]:
        """Each task's name and its samples to train and to validate on."""
        return [
            (name, len(self._train[name]), 0 if data is None else len(data))
            for name, data in self._validation.items()
        ]

    def start_workers(self) -> None:
        """Forks them now, so that they share the datasets as they were built."""
        if self._workers == 0:
            return
        context = multiprocessing.get_context("fork")
        self._pool = ProcessPoolExecutor(self._workers, context, _become_worker, (self,))
        self._pool.submit(int).result()

    def training(self, index: int) -> list[Part]:
        """One batch of each task."""
        if self._pool is None:
            return self.load_training(index)
        # A rank has the same places in every step.
        for ahead in range(self._steps_ahead + 1):
            number = index + ahead * self._per_step
            if number not in self._coming:
                self._coming[number] = self._pool.submit(_load_in_worker, number)
        parts: list[Part] = pickle.loads(self._coming.pop(index).result())
        return parts

    def load_training(self, index: int) -> list[Part]:
        with _one_thread():
            return [self.collate(name, self._read(name, index)) for name in self._train]

    def rehearsal(self) -> list[Part]:
        """The same at any time, and it moves no stream."""
        with _one_thread():
            return [
                self.collate(name, self.first_samples(name, self._size))
                if name in self.streams
                else self.collate(name, self._read(name, 0))
                for name in self._train
            ]

    def _chosen(self, name: str, index: int) -> Sequence[int]:
        order = derive(self._seed, "order", name) if name else self._seed
        count = len(self._train[name])
        chosen: list[int] = torch.ops.muond_rank.samples(
            index * self._size, self._size, count, order
        )
        return chosen

    def _read(self, name: str, index: int) -> list[Any]:
        """It leaves the generators as `collate` is to find them."""
        streamed = self.streams[name].batch(index) if name in self.streams else None
        seed_all(derive(self._seed, "load", name, index))
        return streamed or [self._train[name][i] for i in self._chosen(name, index)]

    def listed(self, index: int) -> list[Listed]:
        """The samples of a training micro-batch."""
        found = []
        for name, data in self._train.items():
            places: Iterable[int]
            if name in self.streams:
                lane, number = self.streams[name].place_of(index)
                places = range(number * self._size, (number + 1) * self._size)
            else:
                lane, places = -1, self._chosen(name, index)
                places = map(data.index_of, places) if isinstance(data, _Share) else places
            with _one_thread():
                pairs = zip(places, self._read(name, index), strict=True)
            found += [Listed(name, lane, place, sample) for place, sample in pairs]
        return found

    def first_samples(self, name: str, count: int) -> list[Any]:
        """From all over a task's training data, or a stream's start. The same for every seed."""
        streamed = self.streams[name].first(count) if name in self.streams else None
        data = self._train[name]
        seed_all(0)
        return streamed or [data[i] for i in torch.ops.muond_rank.samples(0, count, len(data), 0)]

    def save_streams(self, has_all: bool) -> bytes:
        with _one_thread():
            return pickle.dumps({name: own.save(has_all) for name, own in self.streams.items()})

    def load_streams(self, saved: bytes, index: int) -> None:
        """`saved` has each rank's pickle, one after the other."""
        file, parts = io.BytesIO(saved), []
        while file.tell() < len(saved):
            parts.append(pickle.load(file))
        for name, own in self.streams.items():
            own.load([part[name] for part in parts if name in part], index)

    def validation(self, index: int) -> list[Part]:
        """The tasks' batches follow one another. Each task's last may be short."""
        for name, data in self._validation.items():
            if index < self._batches_in(data):
                chosen = range(index * self._size, min(len(data), (index + 1) * self._size))
                with _one_thread():
                    seed_all(derive(self._seed, "load", name, -1 - index))
                    return [self.collate(name, [data[i] for i in chosen])]
            index -= self._batches_in(data)
        raise IndexError(index)

    def collate(self, name: str, samples: list[Any]) -> Part:
        return name, (self._tasks[name].collate or default_collate)(samples), len(samples)


_in_worker: list[Batches] = []


def _become_worker(batches: Batches) -> None:
    die_with_parent()
    torch.set_num_threads(1)
    _in_worker.append(batches)


def _load_in_worker(index: int) -> bytes:
    # PyTorch's own way between processes would need room in /dev/shm, which containers lack.
    return pickle.dumps(_in_worker[0].load_training(index))
