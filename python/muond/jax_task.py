"""A JAX loss over a pytree of parameters, as a task. Arrays cross through DLPack."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import torch
from torch import nn
from torch.utils.dlpack import from_dlpack

from muond.parameters import Description, trees
from muond.tasks import Dataset, Stream, Task, collect, log, step


def _to_jax(value: Any) -> Any:
    is_tensor = isinstance(value, torch.Tensor)
    return jax.dlpack.from_dlpack(value.detach().contiguous()) if is_tensor else value


def _to_torch(array: Any) -> torch.Tensor:
    # A copy, since muond may add to a gradient, and JAX's arrays must not change.
    return from_dlpack(array).clone()


def _is_kernel(name: str) -> bool:
    return name.rpartition(".")[2] == "kernel"


def _outputs_first(name: str, x: torch.Tensor) -> torch.Tensor:
    return x.movedim(-1, 0) if _is_kernel(name) else x


def _outputs_last(name: str, x: torch.Tensor) -> torch.Tensor:
    return x.movedim(0, -1) if _is_kernel(name) else x


def _as_held(kernel: Description, shape: tuple[int, ...]) -> Description:
    """With the axes that `_outputs_first` gives it."""
    rank = len(shape)
    inputs = kernel.inputs or [a for a in range(rank) if a not in kernel.stack + kernel.outputs]
    stack, outputs, moved_inputs = (
        tuple((axis + 1) % rank for axis in axes) for axes in (kernel.stack, kernel.outputs, inputs)
    )
    return replace(kernel, shape=shape, stack=stack, outputs=outputs, inputs=moved_inputs)


class JaxTask(Task):
    """`loss(parameters, batch, key)` returns the batch's mean, or (sum, count).

    With `has_aux` it returns that and a dict of scalars to log, in which arrays are collected for
    `evaluate(parameters, outputs)`. In validation `key` is None.
    A parameter's name is its path with dots, and it is described as `muond.optax` would. The run
    holds one named `kernel` with its last axis first. The other arguments are a Task's.
    """

    autocasts = False

    def __init__(
        self,
        parameters: Any,
        train: Dataset | Stream,
        validation: Dataset | None = None,
        *,
        loss: Callable[[Any, Any, Any], Any],
        has_aux: bool = False,
        collate: Callable[[list[Any]], Any] | None = None,
        heads: Sequence[str] = (),
        weight: float = 1.0,
        evaluate: Callable[[Any, dict[str, Any]], Mapping[str, Any]] | None = None,
        evaluate_average: bool = True,
    ) -> None:
        leaves, self._structure = jax.tree_util.tree_flatten_with_path(parameters)
        self._names = [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in leaves]
        root = nn.Module()
        for name, (_, leaf) in zip(self._names, leaves, strict=True):
            values = _outputs_first(name, _to_torch(jax.numpy.asarray(leaf)).cpu()).contiguous()
            owner, (*path, last) = root, name.split(".")
            # Not `add_module`, which refuses names that Module itself has, such as `train`.
            for part in path:
                owner = owner._modules.setdefault(part, nn.Module()) or owner
            owner._parameters[last] = nn.Parameter(values, values.is_floating_point())

        def total(tree: Any, batch: Any, key: Any) -> tuple[Any, tuple[Any, Any]]:
            found, scalars = loss(tree, batch, key) if has_aux else (loss(tree, batch, key), {})
            value, count = found if isinstance(found, tuple) else (found, None)
            return value, (count, scalars)

        self._value = jax.jit(total)
        self._value_and_gradients = jax.jit(jax.value_and_grad(total, has_aux=True))
        super().__init__(
            root, train, validation, loss=self._loss, collate=collate, heads=heads, weight=weight
        )
        self.evaluate_average = evaluate_average
        if evaluate:
            self.evaluate = lambda module, outputs: evaluate(
                self.parameters_of(dict(module.named_parameters())), outputs
            )

    def problem_on(self, device: str) -> str | None:
        if device == "cuda" and jax.default_backend() != "gpu":
            return "is cuda, and this JAX has no GPU; install `jax[cuda13]`, or set it to cpu"
        return None

    def descriptions(self) -> Mapping[torch.Tensor, Description]:
        tensors = dict(self.module.named_parameters())
        shapes = [(name, tuple(_outputs_last(name, tensors[name]).shape)) for name in self._names]
        # Flax boxes a parameter in `value`, which is no part of the name that tells its role.
        plain = [(name.removesuffix(".value"), shape) for name, shape in shapes]
        heads = [head.removesuffix(".value") for head in self.heads]
        described: dict[torch.Tensor, Description] = {}
        for name, told in zip(self._names, trees.describe(plain, heads), strict=True):
            tensor = tensors[name]
            told = replace(told, frozen=not tensor.requires_grad)
            described[tensor] = _as_held(told, tuple(tensor.shape)) if _is_kernel(name) else told
        return described

    def parameters_of(self, state: Mapping[str, torch.Tensor]) -> Any:
        """The pytree in a `state_dict`, such as the one that `muonctl export` writes."""
        leaves = [_to_jax(_outputs_last(name, state[name])) for name in self._names]
        return jax.tree_util.tree_unflatten(self._structure, leaves)

    def _loss(self, module: nn.Module, batch: Any) -> Any:
        tensors = dict(module.named_parameters())
        arguments = self.parameters_of(tensors), jax.tree.map(_to_jax, batch)
        if step().training:
            key = jax.random.key(np.random.randint(2**31))
            (value, (count, scalars)), tree = self._value_and_gradients(*arguments, key)
            gradients = zip(self._names, jax.tree.leaves(tree), strict=True)
            known = [_outputs_first(name, _to_torch(array)) for name, array in gradients]
            loss = _WithGradients.apply(_to_torch(value), known, *map(tensors.get, self._names))
        else:
            value, (count, scalars) = self._value(*arguments, None)
            loss = _to_torch(value)
        log(**{name: value for name, value in scalars.items() if value.size == 1})
        collect(**{name: value for name, value in scalars.items() if value.ndim > 0})
        return loss if count is None else (loss, float(count))


class _WithGradients(torch.autograd.Function):
    """A value whose gradients with respect to the parameters are already known."""

    @staticmethod
    def forward(context: Any, value: torch.Tensor, gradients: Any, *_: Any) -> torch.Tensor:
        context.gradients = gradients
        return value.clone()

    @staticmethod
    def backward(context: Any, *factor: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, None, *(gradient * factor[0] for gradient in context.gradients)
