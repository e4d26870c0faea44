"""Writes the folder of docs/reference/formats.md. Apart from `exporting`, since it needs torch."""

from __future__ import annotations

import dataclasses
import hashlib
import inspect
import json
import operator
import os
import pickle
import random
import shutil
import tempfile
import warnings
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy
import torch
from safetensors.torch import save_file
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from muond.errors import ExportError
from muond.parameters.modules import describe

Inputs = Sequence[torch.Tensor] | Mapping[str, torch.Tensor]

FORMAT_VERSION = 3
_WAY_OUT = "`model.type: python` trains any module as it is"
_BUFFERS = "buffers.safetensors"

_TYPE_NAMES = {
    torch.float32: "F32", torch.float64: "F64", torch.float16: "F16", torch.bfloat16: "BF16",
    torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8", torch.uint8: "U8",
    torch.bool: "BOOL",
}  # fmt: skip
# One thread, so that the order of a sum does not depend on the machine that exported.
_INDUCTOR_OPTIONS = {"cpp.threads": 1}


def _describe_parameters(root: nn.Module, heads: Sequence[str]) -> list[dict[str, Any]]:
    try:
        described = describe(root, heads)
    except ValueError as error:
        raise ExportError(str(error)) from None
    for tensor, told in described.items():
        if tensor.dtype != torch.float32:
            raise ExportError(f"{told.name} is {tensor.dtype}; convert the module with .float()")
    return [dataclasses.asdict(told) for told in described.values()]


def _python_state(root: nn.Module) -> dict[str, Any]:
    """What `forward` may change in Python, where the compiled code would keep the first value."""
    state: dict[str, Any] = {
        "the state of `random`": random.getstate(),
        "the state of `numpy.random`": pickle.dumps(numpy.random.get_state()),
    }
    for path, module in root.named_modules():
        for key, value in vars(module).items():
            name = f"the attribute {path}.{key}".replace(" .", " ")
            if isinstance(value, int | float | complex | str):
                state[name] = repr(value)
            elif isinstance(
                value, random.Random | numpy.random.Generator | numpy.random.RandomState
            ):
                state[name] = pickle.dumps(value)
            elif isinstance(value, list):
                state[name] = len(value)
    return state


def _name_inputs(module: nn.Module, example: Inputs) -> dict[str, torch.Tensor]:
    if isinstance(example, Mapping):
        inputs = dict(example)
    else:
        given = [example] if isinstance(example, torch.Tensor) else example
        inputs = dict(zip(inspect.signature(module.forward).parameters, given, strict=False))
    for name, tensor in inputs.items():
        if (
            not isinstance(tensor, torch.Tensor)
            or tensor.dim() == 0
            or tensor.dtype not in _TYPE_NAMES
        ):
            raise ExportError(
                f"the example input {name} must be a real tensor with samples along its first "
                "dimension"
            )
    return {
        name: tensor.detach().clone(memory_format=torch.contiguous_format)
        for name, tensor in inputs.items()
    }


class _Task:
    """One module's loss, as a function of all parameters and then of its inputs."""

    def __init__(self, module: nn.Module, example: Inputs, parameters: list[nn.Parameter]) -> None:
        self.module, self.parameters = module, parameters
        self.inputs = _name_inputs(module, example)
        self.gradients: list[int] = []
        self.counts = False

    def arguments(self) -> tuple[torch.Tensor, ...]:
        return tuple(x.detach().contiguous() for x in (*self.parameters, *self.inputs.values()))

    def trace(self, training: bool, with_gradients: bool) -> torch.fx.GraphModule:
        places = {parameter: index for index, parameter in enumerate(self.parameters)}

        def function(*arguments: torch.Tensor) -> tuple[torch.Tensor, ...]:
            weights = [
                x.detach().requires_grad_(p.requires_grad)
                for x, p in zip(arguments, self.parameters, strict=False)
            ]
            inputs = {
                name: x.clone()
                for name, x in zip(self.inputs, arguments[len(weights) :], strict=True)
            }
            tensors = {name: weights[places[p]] for name, p in self.module.named_parameters()}
            buffers = {name: buffer.clone() for name, buffer in self.module.named_buffers()}
            loss = torch.func.functional_call(self.module, tensors | buffers, kwargs=inputs)
            self.counts = isinstance(loss, tuple) and len(loss) == 2
            loss, *count = (
                (loss[0], torch.as_tensor(loss[1]).detach().float()) if self.counts else (loss,)
            )
            if not isinstance(loss, torch.Tensor) or loss.dim() != 0 or not loss.requires_grad:
                raise ExportError(
                    "forward must return the loss: one number that depends on the parameters, "
                    "or (sum, count)"
                )
            used_buffers.update(buffers)
            if not with_gradients:
                return loss.detach().float(), *count
            trained = [index for index, weight in enumerate(weights) if weight.requires_grad]
            found = torch.autograd.grad(
                loss, [weights[index] for index in trained], allow_unused=True
            )
            self.gradients = [
                index for index, g in zip(trained, found, strict=True) if g is not None
            ]
            return loss.detach().float(), *(g.contiguous() for g in found if g is not None), *count

        used_buffers: dict[str, torch.Tensor] = {}
        modes = {module: module.training for module in self.module.modules()}
        if not training:
            self.module.eval()
        try:
            before = _python_state(self.module)
            with torch.enable_grad():
                graph: torch.fx.GraphModule = make_fx(function)(*self.arguments())
            after = _python_state(self.module)
        finally:
            for module, mode in modes.items():
                module.training = mode
        for name in (name for name in before if before[name] != after.get(name)):
            raise ExportError(
                f"forward changes {name}, which compiled code would keep the same at every step; "
                + _WAY_OUT
            )
        for name, buffer in self.module.named_buffers():
            if not torch.allclose(buffer, used_buffers[name], rtol=0, atol=0, equal_nan=True):
                raise ExportError(
                    f"forward changes the buffer {name}, which would differ with the rank count; "
                    f"call .eval() on it, or {_WAY_OUT}"
                )
        graph.graph.eliminate_dead_code()
        graph.recompile()
        return graph

    def joins_samples(self, graph: torch.fx.GraphModule) -> bool:
        """Whether the example shows that its mean is not that of each sample's own loss."""
        weights = self.arguments()[: len(self.parameters)]

        def loss_of(rows: Any) -> torch.Tensor:
            with torch.no_grad():
                found: torch.Tensor = graph(*weights, *(x[rows] for x in self.inputs.values()))[0]
            return found

        size = len(next(iter(self.inputs.values())))
        whole = loss_of(slice(None))
        # A loss that draws noise shows nothing.
        if self.counts or not whole.equal(loss_of(slice(None))):
            return False
        alone = torch.stack([loss_of([row] * size) for row in range(size)])
        return not (alone.mean() - whole).abs() <= 1e-4 * alone.abs().mean()

    def compile(self, graph: torch.fx.GraphModule, folder: Path) -> Path:
        """Returns the shared library, which it unpacks into `folder`."""
        package = f"{folder}.pt2"
        program = torch.export.export(graph, self.arguments())
        options = _INDUCTOR_OPTIONS | (
            {"deterministic": True} if self.parameters[0].is_cuda else {}
        )
        torch._inductor.aoti_compile_and_package(
            program, package_path=package, inductor_configs=options
        )
        with zipfile.ZipFile(package) as archive:
            archive.extractall(
                folder, [name for name in archive.namelist() if not name.endswith(".cpp")]
            )
        os.remove(package)
        return next(folder.rglob("*.so"))


def _write_buffers(root: nn.Module, graphs: Sequence[torch.fx.GraphModule], path: Path) -> None:
    """Writes the rest of `state_dict`, with a digest of every tensor that the code has built in.

    A run is bound to this file, and so to those tensors.
    """
    digest = hashlib.sha256()
    for graph in graphs:
        for node in graph.graph.find_nodes(op="get_attr"):
            value = operator.attrgetter(node.target)(graph)
            if isinstance(value, torch.Tensor):
                flat = value.detach().cpu().to_dense().contiguous().view(-1)
                digest.update(flat.view(torch.uint8).numpy().tobytes())
    saved = root.state_dict()
    buffers = {}
    for name, buffer in root.named_buffers(remove_duplicate=False):
        if name in saved and buffer.dtype in _TYPE_NAMES:
            buffers[name] = buffer.detach().cpu().to_dense().contiguous().clone()
        elif name in saved:
            warnings.warn(f"`muonctl export` will leave out {name}, a {buffer.dtype}", stacklevel=5)
    save_file(buffers, path, {"constants": digest.hexdigest()})


def _write_tasks(root: nn.Module, tasks: Mapping[str, _Task], folder: Path) -> dict[str, Any]:
    # All tracing comes first, since it is quick and is where a module is refused.
    graphs = {
        name: [task.trace(True, False), task.trace(False, False), task.trace(True, True)]
        for name, task in tasks.items()
    }
    if len(tasks) > 1 and any(task.counts for task in tasks.values()):
        raise ExportError(f"of several tasks, each must return a mean; {_WAY_OUT}")
    described = {}
    for number, (name, task) in enumerate(tasks.items()):
        training_loss, validation_loss, whole = graphs[name]
        training = validation = task.compile(whole, folder / f"task-{number}")
        if training_loss.code != validation_loss.code:
            validation = task.compile(validation_loss, folder / f"task-{number}-validation")
        described[name] = {
            "inputs": [
                {"name": key, "dtype": _TYPE_NAMES[x.dtype], "shape": list(x.shape[1:])}
                for key, x in task.inputs.items()
            ],
            "gradients": task.gradients,
            "counts": task.counts,
            "joins_samples": task.joins_samples(validation_loss),
            "training": str(training.relative_to(folder)),
            "validation": str(validation.relative_to(folder)),
        }
    every_graph = [graph for traced in graphs.values() for graph in traced]
    _write_buffers(root, every_graph, folder / _BUFFERS)
    code = "".join(graph.code for graph in every_graph)
    digest = hashlib.sha256(code.encode()).hexdigest()
    return {"tasks": described, "code_digest": digest, "buffers": _BUFFERS}


def write_folder(
    root: nn.Module,
    modules: Mapping[str, tuple[nn.Module, Inputs]],
    folder: str | os.PathLike[str],
    heads: Sequence[str],
) -> None:
    target = Path(folder).absolute()
    if target.exists() and any(target.iterdir()) and not (target / "muond.json").exists():
        raise ExportError(f"{target} holds other files; give a new folder, or an earlier export")
    described = _describe_parameters(root, [heads] if isinstance(heads, str) else heads)
    parameters = list(root.parameters())
    tasks = {
        name: _Task(module, example, parameters) for name, (module, example) in modules.items()
    }
    sizes = {len(x) for task in tasks.values() for x in task.inputs.values()}
    if len(sizes) != 1 or not parameters:
        raise ExportError(
            "the module needs parameters, and all example inputs one number of samples, not "
            f"{sorted(sizes)}"
        )

    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        staging = Path(scratch)
        # A GPU's operators and kernels are chosen now: the worker's own setting comes too late.
        callers_mode = torch.get_deterministic_debug_mode()
        torch.set_deterministic_debug_mode("error" if parameters[0].is_cuda else callers_mode)
        try:
            compiled = _write_tasks(root, tasks, staging)
        except ExportError:
            raise
        except Exception as error:
            cause = str(error).partition("\n")[0]
            if "_local_scalar_dense" in cause or "data-dependent" in cause:
                cause = "it reads a tensor's value in Python, as a branch on its data does"
            raise ExportError(
                f"the module cannot be traced and compiled: {cause}; {_WAY_OUT}"
            ) from error
        finally:
            torch.set_deterministic_debug_mode(callers_mode)
        weights = {
            about["name"]: p.detach().cpu().contiguous().clone()
            for about, p in zip(described, parameters, strict=True)
        }
        save_file(weights, staging / "weights.safetensors")
        about = {
            "format_version": FORMAT_VERSION,
            "torch": torch.__version__.split("+")[0],
            "device": parameters[0].device.type,
            "cpu_capability": torch.backends.cpu.get_cpu_capability(),
            "micro_batch_size": sizes.pop(),
            "parameters": described,
        }
        (staging / "muond.json").write_text(json.dumps(about | compiled), encoding="utf-8")
        target.mkdir(exist_ok=True)
        for path in sorted(staging.iterdir(), key=lambda path: path.name == "muond.json"):
            shutil.rmtree(target / path.name, ignore_errors=True)
            path.replace(target / path.name)
