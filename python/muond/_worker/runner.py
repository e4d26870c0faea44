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
from muond._worker.hidden_state import WeightWrites
from muond._worker.losses import summed_loss
from muond._worker.seeds import derive, seed_all
from muond._worker.tensors import Buffers, Weight, send_to
from muond.parameters import Description
from muond.parameters.modules import describe
from muond.tasks import Step, Task, running

# A job with more shapes than this is better off without `model.compile`.
_MOST_COMPILATIONS = 256
# Each becomes a column and a chart.
_MOST_NAMES = 1024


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
        self.writes = WeightWrites(self.weights)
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
        if others or not blocks:
            need = "a single task" if others else 'the task\'s `blocks`, such as ["layers.*"]'
            raise Refusal("resources.weights", f"sharded needs {need}")
        return Blocks(self.root, blocks, self.weights)

    def bind(self, weights: Sequence[torch.Tensor], buffers: Sequence[torch.Tensor]) -> None:
        self._device = weights[0].device
        for weight, tensor in zip(self.weights, weights, strict=True):
            weight.bind(tensor)
        self.buffers.bind(buffers, self._device)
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

    def run(
        self, parts: Sequence[Part], index: int, step: Step, backward: bool
    ) -> tuple[torch.Tensor, float, dict[str, tuple[float, float]]]:
        """The summed loss, its count of targets, and each logged scalar with its own count."""
        self.buffers.rewind()
        if self.sharding:
            self.sharding.begin()
        else:
            for weight in self.weights:
                weight.show()
        for module, mode in self._modes.items():
            module.training = mode
        if not step.training:
            self.root.eval()
        self.writes.begin(step)

        total, targets = torch.zeros((), device=self._device, dtype=torch.float64), 0.0
        scalars: dict[str, tuple[float, float]] = {}
        for name, batch, samples in parts:
            seed = derive(self._job["training"]["seed"], "pass", name, step.training, index)
            seed_all(seed, self._device)
            loss, count, logged = self._forward(self._tasks[name], batch, samples, step)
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
        self, task: Task, batch: Any, samples: int, step: Step
    ) -> tuple[torch.Tensor, float, dict[str, float]]:
        if self._device.type != "cpu":
            batch = tree_map(lambda leaf: send_to(self._device, leaf), batch)
        in_bf16 = self._job["training"]["precision"] == "bf16"
        # Autocast's own cache would keep a copy of every block's weights. Gradients stay on in
        # validation, since a loss may itself hold one.
        autocast = torch.autocast(self._device.type, torch.bfloat16, in_bf16, cache_enabled=False)
        with running(step) as logged, autocast, torch.enable_grad():
            loss, count = summed_loss(task, batch, samples, "rules_of" not in self._job)
        self._names.update(logged)
        if len(self._names) > _MOST_NAMES:
            raise Refusal(
                "model.entry",
                f"its loss has logged over {_MOST_NAMES} names, such as {[*logged][-1]}; "
                "log the same names at each step",
            )
        return loss, count, logged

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
