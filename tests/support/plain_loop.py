"""A task's steps in plain PyTorch, with the optimizer of reference.py."""

import itertools
import random

import numpy as np
import torch

from muond.tasks import running
from support import reference


class PlainLoop:
    def __init__(self, task, plan):
        """The plan gives only each parameter's route, and its blocks' rows."""
        self.task, self.training = task, plan["job"]["training"]
        self.muon, self.adamw = reference.with_defaults({}, {})
        self.parts = {}
        for about in plan["parameters"]:
            parameter = task.module.get_parameter(about["name"])
            weight = parameter.detach().clone()
            if about["route"] == "adamw":
                self.parts[parameter] = [reference.AdamTensor(weight, self.adamw)]
            elif about["route"] == "muon":
                rows = [m["rows"] for m in about["matrices"] for _ in range(m["count"])]
                blocks = weight.flatten(1).split(rows)
                self.parts[parameter] = [reference.MuonMatrix(block, self.muon) for block in blocks]

    def step(self, now, batches):
        """Takes (batch, the generators' states) pairs. Returns the loss and what was logged."""
        module = self.task.module
        module.zero_grad()
        start = [buffer.clone() for buffer in module.buffers()]
        sums, counts, logs, left = [], [], [], []
        for batch, generators in batches:
            for buffer, value in zip(module.buffers(), start, strict=True):
                buffer.copy_(value)
            for restore, state in zip(
                (torch.set_rng_state, np.random.set_state, random.setstate), generators, strict=True
            ):
                restore(state)
            with running(now) as logged:
                found = self.task.loss(module, batch)
            loss, count = found if isinstance(found, tuple) else (found, 1)
            loss.backward()
            sums.append(loss.item())
            counts.append(float(count))
            logs.append(logged)
            left.append([buffer.clone() for buffer in module.buffers()])
        for buffer, *values in zip(module.buffers(), *left, strict=True):
            buffer.copy_(torch.stack(values).mean(0) if buffer.is_floating_point() else values[0])
        self._update(now, sum(counts))
        means = {name: np.average([own[name] for own in logs], weights=counts) for name in logs[0]}
        return sum(sums) / sum(counts), means

    @torch.no_grad()
    def _update(self, now, count):
        self.muon["lr"], self.adamw["lr"] = now.lr_muon, now.lr_adamw
        for parameter in self.parts:
            parameter.grad /= count
        if self.training["max_grad_norm"]:
            torch.nn.utils.clip_grad_norm_(self.parts, self.training["max_grad_norm"])
        for parameter, parts in self.parts.items():
            gradients = parameter.grad.flatten().split([part.weight.numel() for part in parts])
            for part, gradient in zip(parts, gradients, strict=True):
                part.step(gradient.view_as(part.weight))
            parameter.copy_(torch.cat([part.weight.flatten() for part in parts]).view_as(parameter))

    def replay(self, kept):
        """Takes what watched_task.py kept, and gives each step's result."""
        for now, own in itertools.groupby(kept, lambda entry: entry[0]):
            yield self.step(now, [entry[1:] for entry in own])
