"""The calls that models/python/python_workload.cpp makes."""

import json
import os
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from muond._worker import failures
from muond._worker.batches import Batches
from muond._worker.code import Code
from muond._worker.failures import Refusal
from muond._worker.runner import Runner
from muond._worker.seeds import seed_all
from muond.tasks import Step, Task

Tensors = list[torch.Tensor]
Reply = tuple[dict[str, Any], Tensors]


def _sorted(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A job's maps come in an order that differs from one process to the next."""
    return dict(sorted(pairs))


def _by_name(built: Any) -> dict[str, Task]:
    tasks = dict(built) if isinstance(built, Mapping) else {"": built}
    if not tasks or not all(isinstance(task, Task) for task in tasks.values()):
        raise Refusal(
            "model.entry",
            f"its function gave a {type(built).__name__}, and must give a muond.Task or a dict",
        )
    for name, task in tasks.items():
        if isinstance(built, Mapping) and not re.fullmatch(
            r"[A-Za-z][\w-]{0,39}", str(name), re.ASCII
        ):
            raise Refusal(
                "model.entry", f"a task's name is up to 40 letters, digits, _ and -, not {name!r}"
            )
        if not isinstance(task.module, torch.nn.Module):
            raise Refusal(
                "model.entry", f"a task takes a torch.nn.Module, not a {type(task.module).__name__}"
            )
    return tasks


class Answers:
    def __init__(self) -> None:
        self._key, self._is_sharded = "model", False
        self._batches: Batches | None = None

    def answer(self, name: str, about: str, tensors: Tensors) -> tuple[str, Tensors]:
        try:
            request = json.loads(about, object_pairs_hook=_sorted)
            reply, results = getattr(self, name)(tensors, **request) or ({}, [])
        except BaseException as error:
            reply, results = {"failure": failures.describe(error, self._key, self._is_sharded)}, []
        return json.dumps(reply), results

    def build(self, _: Tensors, job: dict[str, Any], copy: str | None, trains: bool) -> Reply:
        self._steps = job["training"]["steps"]
        self._is_sharded = job["resources"]["weights"] != "replicated"
        # XLA would take a thread for each core that it sees, and their number moves its bits.
        os.environ["PJRT_NPROC"] = str(torch.get_num_threads())
        if job["resources"]["device"] == "cpu" and torch.get_num_threads() > 1:
            # Threads would add the gradient of `x[indices]` in the order in which they arrive.
            torch.use_deterministic_algorithms(True)
        if job["resources"]["device"] == "cuda" and job["training"].get("deterministic", True):
            # The worker has set this for the operators. From Python it reaches Inductor too, which
            # would otherwise time several forms of a reduction, and keep another on each rank.
            torch.use_deterministic_algorithms(True)
        is_task = job["model"]["type"] == "python"
        about = self._build_tasks(job, copy) if is_task else self._build_language_model(job, trains)
        runner = self._runner
        if wide := [spec.name for spec in runner.specs if spec.tensor.dtype == torch.float64]:
            about["notes"].append(
                f"{wide[0]} is FP64. The module goes on computing in FP64, but muond holds every "
                "weight in FP32, so such weights are rounded"
            )
        fields = ("name", "shape", "role", "aliases", "blocks", "frozen")
        about["parameters"] = [{key: getattr(spec, key) for key in fields} for spec in runner.specs]
        about["stages"] = (
            runner.sharding.stages if runner.sharding else [[*range(len(runner.specs))]]
        )
        about["buffers"] = runner.buffers.names if trains else []
        return about, [buffer.detach() for buffer in runner.buffers.values() if trains]

    def _build_tasks(self, job: dict[str, Any], copy: str | None) -> dict[str, Any]:
        self._key = "model.entry"
        code = Code(job["model"]["entry"], copy)
        seed_all(job["training"]["seed"])
        function = code.function()
        # Again, so that what the imports drew does not matter.
        seed_all(job["training"]["seed"])
        tasks = _by_name(function(**job["model"].get("args", {})))
        if job["training"]["precision"] == "bf16" and not all(t.autocasts for t in tasks.values()):
            raise Refusal("training.precision", "bf16 does not reach a JAX loss; cast within it")
        for task in tasks.values():
            if problem := task.problem_on(job["resources"]["device"]):
                raise Refusal("resources.device", problem)
        self._runner, self._batches = Runner(tasks, job), Batches(tasks, job)
        about = {
            "data": self._batches.sizes(),
            "validation_batches": self._batches.validation_count,
        }
        if copy:
            return about | {"notes": []}
        return about | {
            "code": {"root": str(code.root), "files": code.files()},
            "notes": code.notes(),
        }

    def _build_language_model(self, job: dict[str, Any], trains: bool) -> dict[str, Any]:
        from muond._worker.language import LanguageModel

        seed_all(job["training"]["seed"])
        model = self._language_model = LanguageModel(job, trains)
        self._runner = model.runner
        return {
            "data": [],
            "notes": model.notes,
            "config": model.config,
            "vocab_size": model.vocab_size,
        }

    def check_packing(self, _: Tensors) -> None:
        self._language_model.check_packing()

    def prepare(self, _: Tensors) -> None:
        if self._batches:
            self._batches.start_workers()

    def initial_values(self, _: Tensors, parameter: int, first: int, count: int) -> Reply:
        return {}, [self._runner.weights[parameter].initial_values(first, count)]

    def drop_initial_values(self, _: Tensors) -> None:
        for weight in self._runner.weights:
            weight.drop_initial_values()

    def bind(self, tensors: Tensors, weights: int) -> None:
        self._runner.bind(tensors[:weights], tensors[weights:])

    def run(
        self, tokens: Tensors, kind: str, index: int, step: int, lr_muon: float, lr_adamw: float
    ) -> Reply:
        """`kind` is training, rehearsal or validation."""
        now = Step(step, self._steps, lr_muon, lr_adamw, training=kind != "validation")
        start = time.perf_counter()
        if self._batches is None:
            from muond._worker.language import as_batch

            parts: list[Any] = [("", as_batch(*tokens), len(tokens[0]))]
        elif kind == "rehearsal":
            parts = self._batches.load_training(index)
        else:
            parts = (self._batches.training if now.training else self._batches.validation)(index)
        data_ms = 1000 * (time.perf_counter() - start)

        loss, count, scalars = self._runner.run(parts, index, now, backward=kind == "training")
        changed = self._runner.buffers.changed() if kind == "training" else {}
        about = {"count": count, "data_ms": data_ms, "scalars": [*scalars], "buffers": [*changed]}
        return about, [
            loss,
            torch.tensor([*scalars.values()], dtype=torch.float64),
            *changed.values(),
        ]

    def export(
        self,
        _: Tensors,
        job: dict[str, Any],
        config: str,
        options: dict[str, Any],
        reads_base: bool,
        folder: str,
    ) -> None:
        from muond._worker.language import LanguageModel

        keys = job["model"] | {"config": json.loads(config)}
        if not reads_base:
            keys.pop("from", None)
        model = LanguageModel(job | {"model": keys}, trains=True)
        model.export(Path(folder), options, job["model"])
