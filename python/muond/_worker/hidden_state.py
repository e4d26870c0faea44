"""Watches the tensors that a loss must leave as they are, since no checkpoint would hold a change.

Both watches go by a few of the values, since a write through `.data` leaves no other trace.
"""

import functools
import gc
import inspect
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import nn

from muond._worker.code import is_installed
from muond._worker.failures import Refusal
from muond._worker.tensors import Weight, differs, spread
from muond.tasks import Step, Task

# A longer list holds data.
_LONGEST = 4096
_MOST_OBJECTS = 200_000
_sample = functools.partial(spread, most=64)


class WeightWrites:
    """Watches the first call of some code at each step, and at each validation."""

    def __init__(self, weights: Sequence[Weight], problem: str) -> None:
        """`problem` has a place for the name of a weight that was written to."""
        self._weights, self._problem = weights, problem
        self._step: Step | None = None
        self._watched: list[Weight] = []
        self._before: torch.Tensor | None = None
        self._written: torch.Tensor | None = None

    def _values(self) -> torch.Tensor:
        return torch.cat([_sample(weight.parameter) for weight in self._watched])

    def begin(self, step: Step) -> None:
        # A sharded block's weights are empty but while it runs.
        self._watched = self._watched or [w for w in self._weights if w.parameter.numel()]
        self._before = self._values() if step != self._step and self._watched else None
        self._step = step

    def end(self) -> None:
        if self._before is None:
            return
        written = differs(self._values(), self._before)
        self._written = written if self._written is None else self._written | written
        # The host does not wait for a GPU here, so that answer comes at the next save.
        if written.is_cpu:
            self.check()

    def check(self) -> None:
        if self._written is None or not self._written.any():
            return
        names = [w.described.name for w in self._watched for _ in range(len(_sample(w.parameter)))]
        raise Refusal("model.entry", self._problem.format(names[int(self._written.nonzero()[0])]))


def _held_by(value: Any) -> Iterable[tuple[Any, Any]]:
    """By name, what a function or an object of the user's can reach directly."""
    if isinstance(value, dict | list | tuple | deque):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return list(items) if len(value) <= _LONGEST else ()
    if isinstance(value, MethodType):
        return {"self": value.__self__, value.__name__: value.__func__}.items()
    if isinstance(value, functools.partial):
        return [("func", value.func), *enumerate(value.args), *value.keywords.items()]
    if isinstance(value, FunctionType):
        if is_installed(Path(value.__code__.co_filename)):
            return vars(value).items()
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        filled = [(name, cell.cell_contents) for name, cell in cells if gc.get_referents(cell)]
        defaults = enumerate(value.__defaults__ or ())
        return [*filled, *defaults, *vars(value).items(), *_public(value.__globals__)]
    home = value if isinstance(value, ModuleType) else inspect.getmodule(type(value))
    file = getattr(home, "__dict__", {}).get("__file__")
    is_own = isinstance(file, str) and not is_installed(Path(file))
    is_open = is_own or isinstance(value, nn.Module | SimpleNamespace)
    return _public(getattr(value, "__dict__", {})) if is_open else ()


def _public(names: Mapping[str, Any]) -> list[tuple[str, Any]]:
    return [(name, value) for name, value in names.items() if not str(name).startswith("__")]


class OutsideState:
    """The tensors that a loss can reach beside its module's state and its data, as a teacher's."""

    def __init__(self, tasks: Iterable[Task]) -> None:
        self._tasks = list(tasks)
        self._first = {place: (own.shape, _sample(own).clone()) for place, own in self._tensors()}
        self._disturbed: dict[torch.Tensor, torch.Tensor] = {}

    def _tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        seen: dict[int, Any] = {}
        waiting: deque[tuple[str, Any]] = deque()
        for task in self._tasks:
            module = task.module
            known = (task.train, task.validation, *module.parameters(), *module.buffers())
            seen |= {id(value): value for value in known}
            waiting += [("", task.loss), ("", task.after_step), (".module", module)]
        while waiting and len(seen) < _MOST_OBJECTS:
            place, value = waiting.popleft()
            if id(value) in seen or isinstance(value, int | float | str | None):
                continue
            seen[id(value)] = value
            if type(value) not in (torch.Tensor, nn.Parameter):
                waiting += [(f"{place}.{name}", inner) for name, inner in _held_by(value)]
            elif value.is_floating_point() and value.layout == torch.strided and not value.is_meta:
                yield place, value

    def disturb(self) -> str:
        """As `Workload::disturb_outside_state` in models/workload.h."""
        changed = ""
        for place, tensor in self._tensors():
            now = _sample(tensor)
            shape, first = self._first.setdefault(place, (tensor.shape, now.clone()))
            # A cache that has grown is no state.
            if tensor.shape == shape and differs(now.to(first), first).any():
                changed = changed or re.sub(r"\._(modules|parameters|buffers)\b", "", place)[1:]
                self._disturbed[tensor], tensor.data = tensor.data, tensor.data / 2
        return changed

    def restore(self) -> None:
        while self._disturbed:
            tensor, values = self._disturbed.popitem()
            tensor.data = values
