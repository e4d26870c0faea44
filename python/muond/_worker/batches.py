"""A task's batches. Each depends on the job's seed and its number, and not on who loads it."""

import math
import multiprocessing
import pickle
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import default_collate

from muond._lifetime import die_with_parent
from muond._worker.failures import Refusal
from muond._worker.seeds import derive, seed_all
from muond.tasks import Task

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
        split = (len(self.data), self.held_out, self.holds_out_end)
        return self.data[torch.ops.muond_rank.split(self.places[index], *split)]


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
        self.given = [d for t in tasks.values() for d in (t.train, t.validation) if d is not None]
        split = job["data"].get("validation_split", "end" if "rules_of" in job else "hash")
        for name, task in tasks.items():
            self._split(name, task, job["data"].get("validation_fraction", 0), split == "end")
        self.validation_count = sum(map(self._batches_in, self._validation.values()))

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
        parts = []
        for name, data in self._train.items():
            order = derive(self._seed, "order", name) if name else self._seed
            chosen = torch.ops.muond_rank.samples(index * self._size, self._size, len(data), order)
            parts.append(self._load(name, data, chosen, derive(self._seed, "load", name, index)))
        return parts

    def first_samples(self, name: str, count: int) -> list[Any]:
        """From all over a task's training data, and the same for every seed."""
        data = self._train[name]
        seed_all(0)
        return [data[index] for index in torch.ops.muond_rank.samples(0, count, len(data), 0)]

    def validation(self, index: int) -> list[Part]:
        """The tasks' batches follow one another. Each task's last may be short."""
        for name, data in self._validation.items():
            if index < self._batches_in(data):
                chosen = range(index * self._size, min(len(data), (index + 1) * self._size))
                return [
                    self._load(name, data, chosen, derive(self._seed, "load", name, -1 - index))
                ]
            index -= self._batches_in(data)
        raise IndexError(index)

    def _load(self, name: str, data: Any, chosen: Sequence[int], seed: int) -> Part:
        # A sum's rounding depends on the threads, and a worker has one.
        threads = torch.get_num_threads()
        if threads > 1:
            torch.set_num_threads(1)
        seed_all(seed)
        batch = (self._tasks[name].collate or default_collate)([data[i] for i in chosen])
        if threads > 1:
            torch.set_num_threads(threads)
        return name, batch, len(chosen)


_in_worker: list[Batches] = []


def _become_worker(batches: Batches) -> None:
    die_with_parent()
    torch.set_num_threads(1)
    _in_worker.append(batches)


def _load_in_worker(index: int) -> bytes:
    # PyTorch's own way between processes would need room in /dev/shm, which containers lack.
    return pickle.dumps(_in_worker[0].load_training(index))
