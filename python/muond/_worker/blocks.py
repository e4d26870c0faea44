"""Tells the worker which block a module has come to, so that it holds only that one's weights."""

from collections import Counter
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from muond._worker.failures import Refusal
from muond._worker.tensors import Weight

_KEY = "resources.weights"


def find_blocks(module: nn.Module, patterns: Sequence[str]) -> dict[str, nn.Module]:
    """The outermost modules that match, in the module's order."""
    found: dict[str, nn.Module] = {}
    modules = dict(module.named_modules())
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in modules):
            raise Refusal("model.entry", f"blocks: {pattern} matches no module")
    for name, inner in modules.items():
        is_inside = any(name.startswith(outer + ".") for outer in found)
        if name and not is_inside and any(fnmatchcase(name, pattern) for pattern in patterns):
            found[name] = inner
    return found


class Blocks:
    """Stage 0 has the weights outside the blocks. Each later one has those, and one block's."""

    def __init__(
        self, root: nn.Module, blocks: dict[str, nn.Module], weights: Sequence[Weight]
    ) -> None:
        self._blocks = blocks
        uses = Counter(p for _, p in root.named_parameters(remove_duplicate=False))
        number_of = {weight.parameter: number for number, weight in enumerate(weights)}
        by_stage: list[list[int]] = [[]]
        for block in blocks.values():
            inside = Counter(p for _, p in block.named_parameters(remove_duplicate=False))
            by_stage.append([number_of[p] for p, count in inside.items() if count == uses[p]])
        outside = sorted(set(number_of.values()).difference(*by_stage))
        self.stages = [outside + numbers for numbers in by_stage]
        self._outside = [weights[number] for number in outside]
        self._weights = [[weights[number] for number in numbers] for numbers in by_stage]
        self._stage, self.goes_back = 0, False

    def watch(self) -> None:
        for stage, (name, block) in enumerate(self._blocks.items(), 1):
            block.register_forward_pre_hook(partial(self._before, stage, name), prepend=True)
            block.register_forward_hook(partial(self._after, stage, name))
            for weight in self._weights[stage]:
                weight.hide()

    def begin(self) -> None:
        self._move(0)
        self.goes_back = False
        for weight in self._outside:
            weight.show()

    def _move(self, stage: int, announce: Any = None) -> None:
        for weight in self._weights[self._stage]:
            weight.hide()
        if announce is not None:
            announce(stage)
        self._stage = stage
        for weight in self._weights[stage]:
            weight.show()

    def _before(self, stage: int, name: str, *_: Any) -> None:
        if stage < self._stage:
            raise Refusal(
                _KEY,
                f"sharded needs the blocks to run in their order, and {name} ran after a later one",
            )
        # In the backward pass, a block runs only to compute its activations again.
        if stage > self._stage and not self.goes_back:
            self._move(stage, torch.ops.muond_rank.forward)

    def _after(self, stage: int, name: str, _block: Any, _inputs: Any, output: Any) -> None:
        for tensor in tree_leaves(output):
            if not self.goes_back and isinstance(tensor, torch.Tensor) and tensor.requires_grad:
                tensor.register_hook(partial(self._back_at, stage, name))

    def _back_at(self, stage: int, name: str, _gradient: torch.Tensor) -> None:
        """Autograd takes the newest operations first, so the later blocks are done by now."""
        if not self.goes_back:
            raise Refusal(
                _KEY,
                f"sharded cannot go with a loss that takes a gradient through a block, as this one "
                f"does through {name}; use replicated",
            )
        if stage < self._stage:
            self._move(stage, torch.ops.muond_rank.backward)
