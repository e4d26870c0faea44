"""Runs a job's tasks on the worker's weights."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.autograd.function import BackwardCFunction
from torch.utils._pytree import tree_map

from muond._worker.autocast import autocast_experts
from muond._worker.batches import Part
from muond._worker.blocks import Blocks, find_blocks
from muond._worker.failures import Refusal
from muond._worker.judging import Judgement, add_results, joined, shortened
from muond._worker.losses import summed_loss
from muond._worker.seeds import derive, seed_all
from muond._worker.tensors import Buffers, Weight, send_to, spread
from muond._worker.weight_writes import WeightWrites
from muond.parameters import Description
from muond.parameters.modules import describe
from muond.tasks import Step, Task, running

# A job with more shapes than this is better off without `model.compile`.
_MOST_COMPILATIONS = 256
# Each becomes a column and a chart.
_MOST_NAMES = 1024
_LOSS_WROTE = (
    "its loss wrote to the parameter {}, which no other rank would see; keep what the loss changes "
    "in a buffer, or write to a frozen parameter in `after_step`"
)
_AFTER_STEP_WROTE = (
    "its after_step wrote to {}, which trains; it may write to frozen parameters and to buffers"
)
_EVALUATE_WROTE = "its evaluate wrote to the parameter {}, which no other rank would see"


def _runs_python(loss: torch.Tensor) -> bool:
    """Such a step of the backward pass may start another, as reentrant checkpointing does."""
    seen, waiting = {loss.grad_fn}, [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        # A compiled graph is one step, and starts no other.
        if isinstance(node, BackwardCFunction) and node.name() != "CompiledFunctionBackward":
            return True
        for earlier, _ in node.next_functions if node else ():
            if earlier not in seen:
                seen.add(earlier)
                waiting.append(earlier)
    return False


class Runner:
    def __init__(self, tasks: Mapping[str, Task], job: dict[str, Any]) -> None:
        self._tasks, self._job = tasks, job
        modules = {name: task.module for name, task in tasks.items()}
        is_one = len(set(modules.values())) == 1
        self.root = next(iter(modules.values())) if is_one else nn.ModuleDict(modules)
        self._prefixes = {name: "" if is_one else name + "." for name in tasks}
        self.weights = [Weight(n, *entry) for n, entry in enumerate(self._describe().items())]
        self.buffers = Buffers(self.root)
        self.writes = WeightWrites(self.weights, _LOSS_WROTE)
        self.has_after_step = any(task.after_step for task in tasks.values())
        self.judges = any(task.evaluate for task in tasks.values())
        # By a validation batch's number: its task, and its calls of `muond.collect`.
        self.collected: dict[int, tuple[str, list[dict[str, Any]]]] = {}
        self._names: set[str] = set()
        self._blocks = {name: find_blocks(task.module, task.blocks) for name, task in tasks.items()}
        self.sharding = self._shard() if job["resources"]["weights"] != "replicated" else None
        # A pretrained module comes in eval mode. Any other keeps the modes that its parts have.
        for module in modules.values():
            if not module.training:
                module.train()
        self._modes = {module: module.training for module in self.root.modules()}

    def _describe(self) -> dict[torch.Tensor, Description]:
        prefixed = [(self._prefixes[name], task) for name, task in self._tasks.items()]
        try:
            described = describe(
                self.root, [p + head for p, task in prefixed for head in task.heads]
            )
            for _, task in prefixed:
                for tensor, told in task.descriptions().items():
                    names = described[tensor]
                    described[tensor] = replace(told, name=names.name, aliases=names.aliases)
        except ValueError as error:
            raise Refusal("model.entry", str(error)) from None
        if not described:
            raise Refusal("model.entry", "its module has no parameters")
        return described

    def stages(self) -> list[list[int]]:
        """The numbers of the weights that each part of a pass needs."""
        return self.sharding.stages if self.sharding else [[*range(len(self.weights))]]

    def _shard(self) -> Blocks:
        blocks, *others = self._blocks.values()
        if self.has_after_step:
            raise Refusal(
                "resources.weights",
                "sharded cannot go with a task's after_step, which needs all weights at once",
            )
        if others or not blocks:
            need = "a single task" if others else 'the task\'s `blocks`, such as ["layers.*"]'
            raise Refusal("resources.weights", f"sharded needs {need}")
        return Blocks(self.root, blocks, self.weights)

    def bind(self, weights: Sequence[torch.Tensor], buffers: Sequence[torch.Tensor]) -> None:
        self._device = weights[0].device
        for weight, tensor in zip(self.weights, weights, strict=True):
            weight.bind(tensor)
        self.buffers.bind(buffers, self._device)
        trained = [weight for weight in self.weights if weight.trains]
        self._trained_writes = WeightWrites(trained, _AFTER_STEP_WROTE)
        self._judged_writes = WeightWrites(self.weights, _EVALUATE_WROTE)
        if self._job["training"].get("deterministic", True):
            # With this, which the task's code may have set, cuDNN chooses kernels by timing them.
            torch.backends.cudnn.benchmark = False
        if self._job["training"]["precision"] == "bf16":
            autocast_experts()
        if self._job["model"]["compile"]:
            self._compile()
        if self.sharding:
            self.sharding.watch()

    def _compile(self) -> None:
        # Code for dynamic shapes, and the eager code past a limit, would depend on the batches that
        # this rank happened to see first.
        config: Any = torch._dynamo.config
        config.recompile_limit = config.accumulated_recompile_limit = _MOST_COMPILATIONS
        config.fail_on_recompile_limit_hit = True
        chosen = [
            b
            for name, task in self._tasks.items()
            for b in self._blocks[name].values() or [task.module]
        ]
        for module in dict.fromkeys(chosen):
            module.forward = torch.compile(module.forward, dynamic=False)

    def check_writes(self) -> None:
        for watch in (self.writes, self._trained_writes, self._judged_writes):
            watch.check()

    def prepare(self, trains: bool) -> None:
        """Gives the module the step's weights, buffers and modes."""
        self.buffers.rewind()
        if self.sharding:
            self.sharding.begin()
        else:
            for weight in self.weights:
                weight.show()
        for module, mode in self._modes.items():
            module.training = mode
        if not trains:
            self.root.eval()

    def autocast(self) -> torch.autocast:
        in_bf16 = self._job["training"]["precision"] == "bf16"
        # Autocast's own cache would keep a copy of every block's weights.
        return torch.autocast(self._device.type, torch.bfloat16, in_bf16, cache_enabled=False)

    def try_pass(self, parts: Sequence[Part], step: Step) -> torch.Tensor:
        """The loss and a part of each gradient, of which the worker gets nothing."""
        found: list[torch.Tensor] = []
        for weight in self.weights:
            weight.diverted = found
        loss, _, _ = self.run(parts, 0, step, backward=True)
        for weight in self.weights:
            weight.diverted = None
        return torch.cat([own.double().cpu() for own in (loss[None], *found)])

    def try_after_step(self, step: Step) -> torch.Tensor:
        """A part of each tensor that `after_step` may write. They are then as they were."""
        frozen = [weight for weight in self.weights if not weight.trains]
        held = [*(weight.held for weight in frozen), *self.buffers.of_step]
        before = [tensor.clone() for tensor in held]
        self.after_step(step)
        found = [spread(tensor, 4096).to("cpu", torch.float64, copy=True) for tensor in held]
        for tensor, values in zip(held, before, strict=True):
            tensor.copy_(values)
        return torch.cat([torch.zeros(0), *found])

    def after_step(self, step: Step) -> None:
        self.prepare(trains=True)
        self._trained_writes.begin(step)
        for name, task in self._tasks.items():
            seed_all(
                derive(self._job["training"]["seed"], "after", name, step.number), self._device
            )
            with running(step), torch.no_grad():
                if task.after_step:
                    task.after_step(task.module)
        self._trained_writes.end()
        now = set(self.root.parameters())
        for weight in self.weights:
            if weight.parameter not in now:
                problem = f"its after_step replaced {weight.described.name}; copy into it instead"
                raise Refusal("model.entry", problem)
            if not weight.trains:
                weight.keep_writes()
        self.buffers.keep_writes()

    def judge(
        self, step: Step, collected: Mapping[int, tuple[str, list[Any]]], is_of_average: bool
    ) -> Judgement:
        """`collected` is that of all ranks."""
        judgement = Judgement([], [], [], [])
        self.prepare(trains=False)
        self._judged_writes.begin(step)
        for name, task in self._tasks.items():
            if task.evaluate is None or (is_of_average and not task.evaluate_average):
                continue
            own = (
                collected[index][1] for index in sorted(collected) if collected[index][0] == name
            )
            outputs = joined(call for calls in own for call in calls)
            seed_all(derive(self._job["training"]["seed"], "evaluate", name), self._device)
            with running(step), torch.no_grad():
                add_results(judgement, name, task.evaluate(task.module, outputs))
        if not self.sharding:
            self._judged_writes.end()
        return shortened(judgement)

    def run(
        self, parts: Sequence[Part], index: int, step: Step, backward: bool, alone: bool = False
    ) -> tuple[torch.Tensor, float, dict[str, tuple[float, float]]]:
        """The summed loss, its count of targets, and each logged scalar with its own count.

        A training sample that is scored `alone` meets the module in evaluation mode.
        """
        self.prepare(trains=step.training and not alone)
        self.writes.begin(step)

        total, targets = torch.zeros((), device=self._device, dtype=torch.float64), 0.0
        scalars: dict[str, tuple[float, float]] = {}
        for name, batch, samples in parts:
            seed = derive(self._job["training"]["seed"], "pass", name, step.training, index)
            seed_all(seed, self._device)
            calls: list[dict[str, Any]] | None = None
            if self._tasks[name].evaluate and not step.training:
                self.collected[index] = name, (calls := [])
            with running(step, calls) as logged:
                loss, count = self._forward(self._tasks[name], batch, samples, logged)
            self.writes.end()
            if name and count > 0:
                logged["loss"] = loss.item() / count
            scalars |= {
                f"{name}/{key}" if name else key: (value, count) for key, value in logged.items()
            }
            loss = loss * self._tasks[name].weight
            total, targets = total + loss.detach(), targets + count
            if backward:
                self._backward(loss, count)
        return total, targets, scalars

    def _forward(
        self, task: Task, batch: Any, samples: int, logged: dict[str, float]
    ) -> tuple[torch.Tensor, float]:
        if self._device.type != "cpu":
            batch = tree_map(lambda leaf: send_to(self._device, leaf), batch)
        # Gradients stay on in validation, since a loss may itself hold one.
        with self.autocast(), torch.enable_grad():
            loss, count = summed_loss(task, batch, samples, "rules_of" not in self._job)
        self._names.update(logged)
        if len(self._names) > _MOST_NAMES:
            raise Refusal(
                "model.entry",
                f"its loss has logged over {_MOST_NAMES} names, such as {[*logged][-1]}; "
                "log the same names at each step",
            )
        return loss, count

    def _expect_once(self, comes_once: bool) -> None:
        for weight in self.weights:
            weight.comes_once = comes_once

    def _backward(self, loss: torch.Tensor, count: float) -> None:
        if self.sharding:
            self.sharding.goes_back = True
        if loss.requires_grad:
            # The hooks call the worker, which talks to the other ranks from this thread alone.
            has_peers = self._job["resources"]["ranks"] > 1 and not self.sharding
            self._expect_once(has_peers and len(self._tasks) == 1 and not _runs_python(loss))
            with torch.autograd.set_multithreading_enabled(False):
                loss.backward()
            self._expect_once(False)
        elif count > 0:
            raise Refusal("model.entry", "its loss depends on no parameter that trains")
