"""Ties a module's parameters and buffers to the worker's tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from muond._worker.failures import Refusal
from muond.parameters import Description
from muond.parameters.paths import plain_name


def send_to(device: torch.device, leaf: Any) -> Any:
    """Tensors have `to`, and so do the batches of several libraries."""
    is_plain = type(leaf) is torch.Tensor and leaf.is_cpu and leaf.layout == torch.strided
    if is_plain and device.type != "cpu":
        # Only a copy from pinned memory lets the host go on.
        return torch.empty_like(leaf, pin_memory=True).copy_(leaf).to(device, non_blocking=True)
    return leaf.to(device) if hasattr(leaf, "to") else leaf


def spread(tensor: torch.Tensor, most: int) -> torch.Tensor:
    """Up to so many of its values, from all over it."""
    return tensor.detach().flatten()[:: tensor.numel() // most + 1]


def differs(now: torch.Tensor, before: torch.Tensor) -> torch.Tensor:
    """By element. Two NaNs are equal."""
    return ~now.isclose(before, 0, 0, equal_nan=True)


def differing(now: Sequence[torch.Tensor], before: Sequence[torch.Tensor]) -> list[int]:
    """The places of the pairs whose values differ, after one wait for the device."""
    flags = [differs(a, b).any() for a, b in zip(now, before, strict=True)]
    return [
        place for place, flag in enumerate(torch.stack(flags).tolist() if flags else []) if flag
    ]


class Weight:
    """A parameter is the worker's own FP32 tensor, or where its type differs, a copy."""

    def __init__(self, number: int, parameter: torch.Tensor, described: Description) -> None:
        if not parameter.is_floating_point() or parameter.layout != torch.strided:
            raise Refusal(
                "model",
                f"{described.name} is {parameter.dtype}, and muond trains dense real numbers",
            )
        self._number, self.parameter, self.described = number, parameter, described
        self._is_copy = parameter.dtype != torch.float32
        self._flat: torch.Tensor | None = None
        # Whether the next gradient is sure to be the pass's last.
        self.comes_once = False
        # If there is one, it gets a few values of each gradient, and the worker gets none.
        self.diverted: list[torch.Tensor] | None = None

    def initial_values(self, first: int, count: int) -> torch.Tensor:
        if self._flat is None:
            self._flat = self.parameter.detach().reshape(-1)
        return self._flat[first : first + count].to("cpu", torch.float32)

    def drop_initial_values(self) -> None:
        self._flat, self.parameter.data = None, self.parameter.new_empty(0)

    def bind(self, weight: torch.Tensor) -> None:
        self._shown = self.held = weight.data
        self.trains = weight.requires_grad
        if self._is_copy:
            self._shown = weight.new_empty(weight.shape, dtype=self.parameter.dtype)
        self.parameter.grad, self.parameter.data = None, self._shown
        if self.parameter.requires_grad_(weight.requires_grad).requires_grad:
            self.parameter.register_post_accumulate_grad_hook(self._hand_over)

    def show(self) -> None:
        """The worker must be holding the weight."""
        if self._is_copy:
            self._shown.untyped_storage().resize_(self._shown.nbytes)
            self._shown.data.copy_(self.held)
        self.parameter.data = self._shown

    def keep_writes(self) -> None:
        """Gives the worker what code has written to a frozen parameter, or put in its place."""
        now = self.parameter.data
        if now.shape != self.held.shape:
            raise Refusal(
                "model.entry", f"its after_step changed the shape of {self.described.name}"
            )
        if now.data_ptr() != self.held.data_ptr():
            self.held.copy_(now)

    def hide(self) -> None:
        """Code that reads it now meets an empty tensor, and not memory that has been freed."""
        self.parameter.data = self._shown.new_empty(0)
        if self._is_copy:
            self._shown.untyped_storage().resize_(0)

    def _hand_over(self, parameter: torch.Tensor) -> None:
        gradient, parameter.grad = parameter.grad, None
        if self.diverted is not None:
            self.diverted += [] if gradient is None else [spread(gradient.to_dense(), 4096).clone()]
            return
        if gradient is not None:
            torch.ops.muond_rank.add_gradient(self._number, gradient.to_dense())
        if self.comes_once:
            torch.ops.muond_rank.finish_gradient(self._number)


class Buffers:
    """Those in the module's `state_dict`. Any other is a cache, which muond leaves alone."""

    def __init__(self, root: nn.Module) -> None:
        self._root = root
        self._places: dict[str, tuple[nn.Module, str]] = {}
        modules = dict(root.named_modules(remove_duplicate=False))
        for path, buffer in root.named_buffers(remove_duplicate=False):
            place, _, leaf = path.rpartition(".")
            name, owner = plain_name(path, modules), modules[place]
            if leaf in owner._non_persistent_buffers_set:
                continue
            if buffer.is_complex() or buffer.layout != torch.strided:
                raise Refusal(
                    "model",
                    f"the buffer {name} is complex or sparse; register it with persistent=False",
                )
            self._places[name] = owner, leaf
        self.names = list(self._places)
        self.of_step: Sequence[torch.Tensor] = ()

    def values(self) -> list[Any]:
        return [getattr(owner, leaf) for owner, leaf in self._places.values()]

    def bind(self, of_step: Sequence[torch.Tensor], device: torch.device) -> None:
        self.of_step = of_step
        for buffer in self._root.buffers():
            buffer.data = send_to(device, buffer.data).contiguous()

    def rewind(self) -> None:
        for (owner, leaf), values in zip(self._places.values(), self.of_step, strict=True):
            # The last pass may have left its graph there.
            if getattr(owner, leaf).requires_grad:
                setattr(owner, leaf, getattr(owner, leaf).detach())
            getattr(owner, leaf).copy_(values)

    def keep_writes(self) -> None:
        for number, values in self.changed().items():
            self.of_step[number].copy_(values)

    def changed(self) -> dict[int, torch.Tensor]:
        values = self.values()
        for name, now, before in zip(self.names, values, self.of_step, strict=True):
            if now is None or (now.shape, now.dtype) != (before.shape, before.dtype):
                raise Refusal(
                    "model",
                    f"the buffer {name} changed its shape or type, so it has no mean over "
                    "micro-batches; register a cache with persistent=False",
                )
        return {n: values[n].detach().clone() for n in differing(values, self.of_step)}
