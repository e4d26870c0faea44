"""Loads the C++ core and calls it. python/native/torch_library.cpp is the other side."""

from __future__ import annotations

import functools
import math
import os
import sys
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from muond.optim.routes import Parameter

try:
    import torch
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ImportError("muond.torch needs PyTorch; the extra muond[torch] brings it") from None

Record = Mapping[str, bool | float | str | tuple[float, ...]]
Tensors = Sequence[torch.Tensor | None]

OLDEST_TORCH = "2.11"
REBUILD = (
    f"`{sys.executable} -m pip install --no-cache-dir --force-reinstall --no-deps "
    f"-C cmake.define.LibTorch_ROOT={Path(torch.__file__).parent} git+URL`, with muond's "
    "repository as URL,"
)
_HEALTH = (
    *("parameter", "gradient_rms", "update_rms", "weight_rms", "effective_lr", "magma_damping"),
    *("min_singular_value", "max_singular_value"),
)


def _load(folder: Path) -> None:
    if torch.__version__ < OLDEST_TORCH:
        raise ImportError(
            f"muond.torch needs PyTorch {OLDEST_TORCH} or later, and this is {torch.__version__}"
        )
    advice = f"install the binary wheel, or {REBUILD} compiles it"
    if not (folder / "libmuond_torch.so").exists():
        raise ImportError(f"this muond was installed without muond.torch's C++ core; {advice}")
    try:
        torch.ops.load_library(str(folder / "libmuond_torch.so"))
    except OSError as error:
        cause = error.__cause__ or error
        raise ImportError(f"muond.torch's C++ core does not load: {cause}; {advice}") from error


_load(Path(os.environ.get("MUOND_LIBRARIES") or Path(__file__).parents[1] / "lib"))
_ops: Any = torch.ops.muond
_CALLBACKS = torch.library.Library("muond_python", "DEF")


class _Pending(threading.local):
    """No exception crosses the stable ABI with its type, so it waits here until the call ends."""

    error: BaseException | None = None


_pending = _Pending()


def callback(signature: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Defines an operator that the core calls. What it raises, the call of the core raises."""

    def define(function: Callable[..., None]) -> Callable[..., None]:
        def has_worked(*arguments: Any) -> bool:
            try:
                function(*arguments)
            except BaseException as error:
                _pending.error = error
                return False
            return True

        name = _CALLBACKS.define(f"{signature} -> bool")
        _CALLBACKS.impl(name, has_worked, "CompositeExplicitAutograd")
        return function

    return define


@callback("refuse(str message, bool lacks_memory)")
def _refuse(message: str, lacks_memory: bool) -> None:
    raise (torch.OutOfMemoryError if lacks_memory else ValueError)(message)


_CALLBACKS.impl(
    _CALLBACKS.define("cpu_capability() -> str"),
    torch.backends.cpu.get_cpu_capability,
    "CompositeExplicitAutograd",
)


def _call(operator: Any, *arguments: Any) -> Any:
    try:
        return operator.default(*arguments)
    except RuntimeError:
        if _pending.error is None:
            raise
    try:
        raise _pending.error
    finally:
        _pending.error = None


class Report(NamedTuple):
    """The core's StepReport."""

    grad_norm: float
    clip_factor: float
    non_finite: list[int]
    collapsed: list[int]
    health: list[dict[str, Any]]


class Session:
    """The core's TrainerSession. Add every parameter in turn, then start it."""

    def __init__(self, record: Record) -> None:
        self._number = _call(_ops.open)
        weakref.finalize(self, _ops.close, self._number)
        setters = {bool: "set_flag", float: "set_number", str: "set_word", tuple: "set_numbers"}
        for key, value in record.items():
            _call(getattr(_ops, setters[type(value)]), self._number, key, value)

    def method(self, device: torch.device, rows: int, cols: int) -> str:
        """How such a matrix is orthogonalized there."""
        return str(_call(_ops.method, self._number, device, rows, cols))

    def add(self, r: Parameter, dtype: torch.dtype, shape: Sequence[int], boxes: Any) -> None:
        """`shape` and `boxes` are a TrainerLayout's."""
        _call(
            _ops.add_route, self._number, r.name, r.shape, r.to, math.prod(r.shape) // r.cols,
            r.cols, r.axes, r.interleaved_axis, r.interleaved, r.matrix_rows, r.neuron_size,
            r.neuron_group, r.scales_as_transposed,
        )  # fmt: skip
        _call(_ops.add_layout, self._number, dtype, shape, boxes)

    def skip(self) -> None:
        """Holds the place of a parameter that belongs to another session."""
        route = "", (1,), "frozen", 1, 1, (), 0, (), (), 1, 0, False
        _call(_ops.add_route, self._number, *route)
        _call(_ops.add_layout, self._number, torch.float32, (), ())

    def start(
        self,
        kinds: Sequence[str],
        device: torch.device,
        shards: Sequence[int],
        replicas: Sequence[int],
        mirrors: bool,
    ) -> None:
        """`kinds` names the lists of `state` that each step will bring."""
        self._device = device
        _call(_ops.start, self._number, kinds, device, shards, replicas, mirrors)

    def begin_step(
        self, weights: Tensors, gradients: Tensors, counts: Tensors, state: Sequence[Tensors]
    ) -> torch.Tensor:
        squares: torch.Tensor = _call(
            _ops.begin_step, self._number, weights, gradients, counts, state
        )
        return squares

    def finish_step(
        self,
        tunings: Sequence[float],
        squares: torch.Tensor,
        divisor: float,
        measures: bool,
        with_replicas: bool,
    ) -> Report:
        arguments = tunings, squares.to(self._device), divisor, measures, with_replicas
        # The caller's autocast must not choose the type of a matmul.
        with torch.autocast("cpu", enabled=False), torch.autocast(self._device.type, enabled=False):
            *report, rows = _call(_ops.finish_step, self._number, *arguments)
        health = [dict(zip(_HEALTH, row, strict=False), parameter=int(row[0])) for row in rows]
        return Report._make([*report, health])

    def release(self) -> None:
        _call(_ops.release, self._number)


@functools.cache
def why_no_gpu() -> str | None:
    """What keeps this build from running on a GPU beside this PyTorch."""
    ours = _call(_ops.cuda_version)
    theirs = int((torch.version.cuda or "0").partition(".")[0])
    rebuild = f"with an nvcc of CUDA {theirs} on PATH, {REBUILD} builds muond for it"
    if torch.version.hip:
        return "muond has no kernels for ROCm"
    if ours is None:
        return f"this muond was built without CUDA; {rebuild}"
    if ours != theirs:
        return (
            f"this muond was built for CUDA {ours} and PyTorch for CUDA {theirs}; install the "
            f"PyTorch for CUDA {ours}, or {rebuild}"
        )
    return None


@functools.cache
def has_sound_symmetric_matmul(device: torch.device) -> bool:
    """A GPU forms a large symmetric matmul from strips or tiles of one triangle.

    This holds each way against PyTorch's matmul, as a job does before its first step.
    """
    values = torch.linspace(0, 1e4, 392 * 72, dtype=torch.float32, device=device).sin()
    shaped = (
        values[: 2 * 1030 * 8].view(2, -1, 8),
        values[: 384 * 72].view(1, -1, 72),
        values.view(1, 72, -1).mT,
    )
    batches = (
        x.to(dtype) for x in shaped for dtype in (torch.float32, torch.float16, torch.bfloat16)
    )
    return all(
        _call(_ops.gram_matrices, x).double().allclose(x.double() @ x.double().mT, 0.01, 0.01)
        for x in batches
    )
