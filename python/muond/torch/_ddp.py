"""Finds the DistributedDataParallel that has reduced a step's gradients.

Trainers hand the optimizer the bare model, and wrap it before or after. So each wrapper that is
made once this module has been imported notes its forward passes. The model gets no hook.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import nn
from torch._dynamo.utils import get_optimize_ddp_mode
from torch.nn.parallel import DistributedDataParallel


class _Pass(NamedTuple):
    moment: int
    is_reduced: bool


_MOMENTS = itertools.count()
# Each wrapper's last pass with gradients.
_PASSES: weakref.WeakKeyDictionary[DistributedDataParallel, _Pass] = weakref.WeakKeyDictionary()


class DdpFinder:
    """`ddp` is the last wrapper that was seen around the optimizer's parameters, if any."""

    def __init__(self, module: nn.Module | None) -> None:
        inner = module.modules() if module is not None else ()
        wrappers = [found for found in inner if isinstance(found, DistributedDataParallel)]
        for wrapper in wrappers:
            _watch(wrapper)
        self.ddp = next(iter(wrappers), None)
        self._last_look = next(_MOMENTS)

    def look(self, tensors: Collection[torch.Tensor]) -> bool:
        """Whether a wrapper has reduced their gradients since the last look.

        Then its other ranks have been through the same pass, and can be counted on to step too.
        """
        since, self._last_look = self._last_look, next(_MOMENTS)
        own = set(map(id, tensors))
        passes = sorted(_PASSES.items(), key=lambda pair: pair[1].moment, reverse=True)
        for ddp, last in passes:
            if last.moment > since and not own.isdisjoint(map(id, ddp._module_parameters)):
                self.ddp = ddp
                return last.is_reduced and not self.is_joined()
        return False

    def is_joined(self) -> bool:
        """Whether a `join()` has begun, after which a rank may take fewer steps than the others."""
        return self.ddp is not None and self.ddp._join_config.enable


def reduced_by(ddp: DistributedDataParallel) -> set[torch.Tensor]:
    return set(ddp._module_parameters)


def _watch(module: nn.Module, *_: object) -> None:
    # With that reducer, torch.compile takes the wrapper into its graph, which a hook would break.
    if (
        not isinstance(module, DistributedDataParallel)
        or get_optimize_ddp_mode() == "python_reducer"
    ):
        return
    if _HOOK not in module._forward_pre_hooks.values():
        module.register_forward_pre_hook(_HOOK)


class _NoteThePass:
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, ddp: DistributedDataParallel, _: object) -> None:
        if torch.is_grad_enabled():
            _PASSES[ddp] = _Pass(next(_MOMENTS), ddp.require_backward_grad_sync)

    def __deepcopy__(self, _: object) -> _NoteThePass:
        return self

    def __reduce__(self) -> tuple[object, ...]:
        """A pickled wrapper must load without muond. It gets a hook that returns its inputs."""
        return getattr, ({}, "get")


_HOOK = _NoteThePass()
# A wrapper registers the model as its child.
nn.modules.module.register_module_module_registration_hook(_watch)
