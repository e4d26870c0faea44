"""The calls that a rank makes to Python. models/python/interpreter.cpp has their schemas."""

import dataclasses
import functools
import json
import os
import pickle
import re
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple

import torch

from muond._worker import failures, probe
from muond._worker.batches import Batches, Listed, Part
from muond._worker.code import Code
from muond._worker.failures import Refusal
from muond._worker.hidden_state import OutsideState
from muond._worker.judging import Judgement
from muond._worker.pretrained import configs_of
from muond._worker.runner import Runner
from muond._worker.samples import digest_samples, text_of
from muond._worker.seeds import seed_all
from muond._worker.task_data import TaskData
from muond.parameters import Description
from muond.tasks import Step, Task

Tensors = list[torch.Tensor]


class Built(NamedTuple):
    parameters: int = 0
    stages: int = 0
    buffer_names: Sequence[str] = ()
    buffers: Sequence[torch.Tensor] = ()
    task_names: Sequence[str] = ()
    train_samples: Sequence[int] = ()
    validation_samples: Sequence[int] = ()
    validation_batches: int = 0
    code_files: Sequence[str] = ()
    code_places: Sequence[str] = ()
    model_config: str = ""
    vocab_size: int = 0
    warnings: Sequence[str] = ()
    key_heads: int = 0
    clipped: Sequence[int] = ()
    heads_by_row: Sequence[torch.Tensor] = ()
    has_after_step: bool = False
    judges: bool = False
    streams_digest: str = ""


class PassResult(NamedTuple):
    loss: torch.Tensor
    targets: float
    data_ms: float
    scalar_names: list[str]
    scalar_means: list[float]
    scalar_counts: list[float]
    changed_buffers: list[int]
    buffer_values: Tensors
    largest_logits: Tensors


def _read_job(text: str) -> dict[str, Any]:
    """A job's maps come in an order that differs from one process to the next."""
    job: dict[str, Any] = json.loads(text, object_pairs_hook=lambda pairs: dict(sorted(pairs)))
    return job


def _as_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _language_part(tokens: Tensors) -> Part:
    from muond._worker.language import as_batch

    return "", as_batch(*tokens), len(tokens[0])


def _refuse_state(reader: str, name: str) -> None:
    if name:
        raise Refusal(
            "model.entry",
            f"{reader} reads {name}, which changes as the run goes and is in no checkpoint, so a "
            "restart would give other results. Keep it in a persistent buffer of the module, or "
            "work it out from `muond.step()`. With `training.deterministic: false`, a job or a "
            "fork trains all the same",
        )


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


def register(operators: torch.library.Library, calls: "Calls") -> None:
    """Makes each public method of `calls` the operator of its name."""

    def call(method: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return method(*arguments)
        except BaseException as error:
            failures.report(error, calls.code_key, calls.is_sharded)
            raise

    for name in vars(Calls):
        if not name.startswith("_"):
            kernel = functools.partial(call, getattr(calls, name))
            operators.impl(name, kernel, "CompositeImplicitAutograd")


class Calls:
    def __init__(self) -> None:
        # The job's key that names the code which runs.
        self.code_key, self.is_sharded = "model", False
        self._batches: Batches | None = None
        self._described: list[Description] = []
        self._tasks: dict[str, Task] = {}
        self._listed: dict[int, list[Listed]] = {}
        self._outside: OutsideState | None = None
        self._next_trial = 0
        self._watching: Callable[[], AbstractContextManager[None]] = nullcontext

    def build(self, job_text: str, copy: str | None, trains: bool) -> Built:
        job = _read_job(job_text)
        self._training = job["training"]
        self._refuses_state = self._training.get("deterministic", True) and "rules_of" not in job
        self.is_sharded = job["resources"]["weights"] != "replicated"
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
        built = self._build_tasks(job, copy) if is_task else self._build_language_model(job, trains)
        runner, warnings = self._runner, list(built.warnings)
        self._described = [weight.described for weight in runner.weights]
        if wide := [w.described.name for w in runner.weights if w.parameter.dtype == torch.float64]:
            warnings.append(
                f"{wide[0]} is FP64. The module goes on computing in FP64, but muond holds every "
                "weight in FP32, so such weights are rounded"
            )
        return built._replace(
            parameters=len(self._described),
            stages=len(runner.stages()),
            buffer_names=runner.buffers.names if trains else [],
            buffers=[buffer.detach() for buffer in runner.buffers.values() if trains],
            warnings=warnings,
            has_after_step=runner.has_after_step,
            judges=runner.judges,
        )

    def _build_tasks(self, job: dict[str, Any], copy: str | None) -> Built:
        self.code_key = "model.entry"
        code = Code(job["model"]["entry"], copy)
        if not copy:
            self._data = TaskData(code.root, job["model"].get("args", {}))
            self._watching = self._data.watching
        seed_all(job["training"]["seed"])
        with self._watching():
            function = code.function()
            # Again, so that what the imports drew does not matter.
            seed_all(job["training"]["seed"])
            tasks = _by_name(function(**job["model"].get("args", {})))
        if job["training"]["precision"] == "bf16" and not all(t.autocasts for t in tasks.values()):
            raise Refusal("training.precision", "bf16 does not reach a JAX loss; cast within it")
        for task in tasks.values():
            if problem := task.problem_on(job["resources"]["device"]):
                raise Refusal("resources.device", problem)
        self._tasks = tasks
        self._runner, self._batches = Runner(tasks, job), Batches(tasks, job)
        names, train, validation = zip(*self._batches.sizes(), strict=True)
        configs, warnings = configs_of(self._runner.root)
        streams = self._batches.streams
        if not all(own.digest for own in streams.values()):
            warnings.append(
                "model.entry: a stream gives other samples when it is opened again, so a restart "
                "cannot go on with it; draw from the generators of torch, NumPy or `random`"
            )
        built = Built(
            model_config=configs,
            warnings=warnings,
            streams_digest="".join(f"{own.digest};" for own in streams.values()),
            task_names=names,
            train_samples=train,
            validation_samples=validation,
            validation_batches=self._batches.validation_count,
        )
        if copy:
            return built
        files = code.files()
        self._data.read_code(files)
        places = [str(code.place_of(file)) for file in files]
        return built._replace(code_files=[*map(str, files)], code_places=places)

    def _build_language_model(self, job: dict[str, Any], trains: bool) -> Built:
        from muond._worker.language import LanguageModel

        seed_all(job["training"]["seed"])
        model = self._language_model = LanguageModel(job, trains)
        self._runner = model.runner
        built = Built(model_config=model.config, vocab_size=model.vocab_size, warnings=model.notes)
        if model.qk_clip is None:
            return built
        numbers = {weight.parameter: number for number, weight in enumerate(model.runner.weights)}
        rows = model.qk_clip.heads_by_row
        return built._replace(
            key_heads=model.qk_clip.key_heads,
            clipped=[numbers[parameter] for parameter in rows],
            heads_by_row=[*rows.values()],
        )

    def describe_as_in_format_2(self, job_text: str, config: str) -> int:
        from muond._worker.language import LanguageModel
        from muond.parameters import release_0_2

        job = _with_config(_read_job(job_text), config, reads_base=False)
        self._described = release_0_2.reordered(LanguageModel(job, trains=False).runner.root)
        return len(self._described)

    def parameter(self, index: int) -> tuple[Any, ...]:
        return dataclasses.astuple(self._described[index])

    def stage(self, index: int) -> list[int]:
        return self._runner.stages()[index]

    def digest_samples(self, most: int) -> tuple[int, str]:
        assert self._batches
        with self._watching():
            return digest_samples(self._batches.given, most)

    def task_data(self) -> tuple[list[str], list[str]]:
        return self._data.found()

    def probe_loss(self) -> str:
        assert self._batches
        for name, task in self._tasks.items():
            read = functools.partial(self._batches.first_samples, name)
            if why := probe.why_batches_stay_whole(task, read, self._training):
                return f"in {name}, {why}" if name else why
        return ""

    def disturb_outside_state(self, disturbs: bool) -> str:
        self._runner.check_writes()
        if self._batches is None:
            return ""
        self._outside = self._outside or OutsideState(self._tasks.values())
        self._outside.restore()
        changed = self._outside.disturb() if disturbs else ""
        # Sharded weights are there only within the worker's own passes.
        can_try = changed and self._refuses_state and not self.is_sharded
        if not can_try or self._rehearsed.number < self._next_trial:
            return changed
        self._outside.restore()
        self._try_outside_state(self._outside, self._batches)
        return self._outside.disturb()

    def _try_outside_state(self, outside: OutsideState, batches: Batches) -> None:
        """What the worker's rehearsal cannot see: the gradients, and the step that comes next."""
        number = self._rehearsed.number
        self._next_trial = 2 * number
        for own in (number, number + 1 if number < self._rehearsed.steps else max(1, number - 1)):
            step = dataclasses.replace(self._rehearsed, number=own)
            work = functools.partial(self._try_pass, batches, step)
            _refuse_state("the loss", outside.read_by(work))

    def _try_pass(self, batches: Batches, step: Step) -> torch.Tensor:
        return self._runner.try_pass(batches.rehearsal(), step)

    def check_packing(self) -> None:
        self._language_model.check_packing()

    def start_loaders(self) -> None:
        if self._batches:
            self._batches.start_workers()

    def initial_values(self, parameter: int, first: int, count: int) -> torch.Tensor:
        return self._runner.weights[parameter].initial_values(first, count)

    def drop_initial_values(self) -> None:
        for weight in self._runner.weights:
            weight.drop_initial_values()

    def bind(self, weights: Tensors, buffers: Tensors) -> None:
        self._runner.bind(weights, buffers)

    def run(
        self,
        index: int,
        step: int,
        lr_muon: float,
        lr_adamw: float,
        is_training: bool,
        goes_back: bool,
        tokens: Tensors,
    ) -> PassResult:
        """A training pass that does not go back is a rehearsal, which keeps nothing."""
        now = self._step(step, lr_muon, lr_adamw, is_training)
        learns = is_training and goes_back
        if is_training and not learns:
            self._rehearsed = now
        start = time.perf_counter()
        if self._batches is None:
            parts = [_language_part(tokens)]
        elif is_training:
            parts = self._batches.training(index) if learns else self._batches.rehearsal()
        else:
            parts = self._batches.validation(index)
        data_ms = 1000 * (time.perf_counter() - start)

        loss, count, scalars = self._runner.run(parts, index, now, backward=learns)
        changed = self._runner.buffers.changed() if learns else {}
        means, counts = ([pair[place] for pair in scalars.values()] for place in (0, 1))
        clip = self._language_model.qk_clip if self._batches is None else None
        logits = [clip.take_largest()] if clip else []
        buffers = [*changed], [*changed.values()]
        return PassResult(loss, count, data_ms, [*scalars], means, counts, *buffers, logits)

    def _step(self, number: int, lr_muon: float, lr_adamw: float, is_training: bool) -> Step:
        return Step(number, self._training["steps"], lr_muon, lr_adamw, is_training)

    def after_step(self, step: int, lr_muon: float, lr_adamw: float) -> None:
        now = self._step(step, lr_muon, lr_adamw, True)
        if self._outside and self._refuses_state and step.bit_count() == 1:
            work = functools.partial(self._runner.try_after_step, now)
            _refuse_state("its after_step", self._outside.read_by(work))
        self._runner.after_step(now)

    def save_streams(self, is_first_rank: bool) -> torch.Tensor:
        assert self._batches
        return _as_tensor(self._batches.save_streams(is_first_rank))

    def load_streams(self, saved: torch.Tensor, micro_batch: int) -> None:
        assert self._batches
        self._batches.load_streams(saved.numpy().tobytes(), micro_batch)

    def take_collected(self) -> torch.Tensor:
        collected, self._runner.collected = self._runner.collected, {}
        return _as_tensor(pickle.dumps(collected))

    def judge(
        self, step: int, lr_muon: float, lr_adamw: float, collected: Tensors, is_of_average: bool
    ) -> Judgement:
        parts = (pickle.loads(part.numpy().data) for part in collected)
        by_batch = {index: own for part in parts for index, own in part.items()}
        return self._runner.judge(
            self._step(step, lr_muon, lr_adamw, False), by_batch, is_of_average
        )

    def next_token(self, tokens: torch.Tensor) -> int:
        return self._language_model.next_token(tokens)

    def list_samples(self, index: int) -> tuple[Any, ...]:
        assert self._batches
        self._listed[index] = found = self._batches.listed(index)
        tasks, streams, places, _ = zip(*found, strict=True)
        texts = [text_of(own.sample, self._tasks[own.task].tokenizer) for own in found]
        return tasks, streams, places, [*map(failures.valid_text, texts)]

    def score_sample(
        self, index: int, sample: int, step: int, lr_muon: float, lr_adamw: float, tokens: Tensors
    ) -> tuple[torch.Tensor, float]:
        """Its micro-batch has been listed."""
        if self._batches is None:
            part = _language_part(tokens)
        else:
            listed = self._listed[index][sample]
            part = self._batches.collate(listed.task, [deepcopy(listed.sample)])
        now = self._step(step, lr_muon, lr_adamw, True)
        try:
            return self._runner.run([part], index, now, backward=False, alone=True)[:2]
        # A loss that joins its samples may need more than one. Any other fault meets the step.
        except Exception:
            return torch.zeros(()), 0

    def save_tokenizer(self, folder: str) -> None:
        for task in self._tasks.values():
            if task.tokenizer is not None:
                task.tokenizer.save_pretrained(folder)

    def export(
        self,
        job_text: str,
        config: str,
        dtype: str,
        max_shard_bytes: int,
        adapter: bool,
        reads_base: bool,
        folder: str,
    ) -> None:
        from muond._worker.language import LanguageModel

        job = _read_job(job_text)
        model = LanguageModel(_with_config(job, config, reads_base), trains=True)
        model.export(Path(folder), job["model"], dtype, max_shard_bytes, adapter)


def _with_config(job: dict[str, Any], config: str, reads_base: bool) -> dict[str, Any]:
    """The job, with the model's config as a checkpoint has it."""
    keys = job["model"] | {"config": json.loads(config), "config_is_whole": True}
    if not reads_base:
        keys.pop("from", None)
    return job | {"model": keys}
