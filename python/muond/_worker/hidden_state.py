"""Finds what a task's code changes beside its module's state, since no checkpoint would hold it."""

import contextlib
import functools
import gc
import inspect
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from muond._worker.code import is_installed
from muond._worker.tensors import differs, spread
from muond.tasks import Task

# A longer list holds data.
_LONGEST = 4096
_MOST_OBJECTS = 200_000
_SAMPLED = 64
_NUMBER = int | float | np.number


class _Slot(NamedTuple):
    name: Any
    value: Any
    # Puts another value in its place, where that can be done.
    put: Callable[[Any], None] | None = None


def _put(holder: Any, name: Any, value: Any) -> None:
    # A list may have been emptied since.
    with contextlib.suppress(IndexError):
        holder[name] = value


def _items(holder: Any) -> list[_Slot]:
    items = holder.items() if hasattr(holder, "items") else enumerate(holder)
    can_put = hasattr(holder, "__setitem__")
    return [
        _Slot(name, value, functools.partial(_put, holder, name) if can_put else None)
        for name, value in items
        if not str(name).startswith("__")
    ]


def _held_by(value: Any) -> list[_Slot]:
    """What a function or an object of the user's can reach directly."""
    if isinstance(value, dict | list | tuple | deque):
        return _items(value) if len(value) <= _LONGEST else []
    if isinstance(value, MethodType):
        return [_Slot("self", value.__self__), _Slot(value.__name__, value.__func__)]
    if isinstance(value, functools.partial):
        return [_Slot("func", value.func), *_items(value.args), *_items(value.keywords)]
    if isinstance(value, FunctionType):
        if is_installed(Path(value.__code__.co_filename)):
            return _items(vars(value))
        cells = [
            _Slot(name, cell.cell_contents, functools.partial(setattr, cell, "cell_contents"))
            for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
            if gc.get_referents(cell)
        ]
        holders = value.__defaults__ or (), vars(value), value.__globals__
        return [*cells, *(slot for holder in holders for slot in _items(holder))]
    home = value if isinstance(value, ModuleType) else inspect.getmodule(type(value))
    file = getattr(home, "__dict__", {}).get("__file__")
    is_own = isinstance(file, str) and not is_installed(Path(file))
    if isinstance(value, nn.Module):
        # Each pass sets the mode.
        return [slot for slot in _items(vars(value)) if slot.name != "training"]
    is_open = is_own or isinstance(value, SimpleNamespace)
    return _items(getattr(value, "__dict__", {})) if is_open else []


def _is_tensor(value: Any) -> bool:
    return type(value) in (torch.Tensor, nn.Parameter)


def _trace_of(value: Any) -> Any:
    """A number itself, and of a real tensor or array its shape and a few values. Else None."""
    if isinstance(value, _NUMBER):
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind == "f":
        picked = value.flat[:: value.size // _SAMPLED + 1]
        return value.shape, torch.from_numpy(picked.astype(np.float64))
    is_dense = _is_tensor(value) and value.layout == torch.strided and not value.is_meta
    if is_dense and value.is_floating_point():
        return value.shape, spread(value, _SAMPLED).to("cpu", torch.float64, copy=True)
    return None


def _has_changed(first: Any, now: Any) -> bool:
    if isinstance(first, tuple) and isinstance(now, tuple):
        # A cache that has grown is no state.
        return bool(first[0] == now[0] and differs(now[1], first[1]).any())
    return isinstance(first, _NUMBER) and isinstance(now, _NUMBER) and bool(first != now)


class OutsideState:
    """The numbers and tensors that a task's code can reach beside its `state_dict` and its data."""

    def __init__(self, tasks: Iterable[Task]) -> None:
        self._tasks = list(tasks)
        self._first = {place: _trace_of(slot.value) for place, slot in self._slots()}
        self._undo = contextlib.ExitStack()

    def _slots(self) -> Iterator[tuple[str, _Slot]]:
        seen: dict[int, Any] = {}
        waiting: deque[tuple[str, _Slot]] = deque()
        for task in self._tasks:
            known = task.train, task.validation, *task.module.state_dict(keep_vars=True).values()
            seen |= {id(value): value for value in (*known, *task.module.parameters())}
            roots = _Slot("", task.loss), _Slot("", task.after_step), _Slot(".module", task.module)
            waiting += [(root.name, root) for root in roots]
        while waiting and len(seen) < _MOST_OBJECTS:
            place, slot = waiting.popleft()
            if isinstance(slot.value, _NUMBER | str | None):
                yield place, slot
            elif id(slot.value) not in seen:
                seen[id(slot.value)] = slot.value
                if _is_tensor(slot.value) or isinstance(slot.value, np.ndarray):
                    yield place, slot
                else:
                    waiting += [(f"{place}.{own.name}", own) for own in _held_by(slot.value)]

    def disturb(self) -> str:
        """Names what has changed, gives its numbers their first values, and halves its tensors."""
        slots, changed = list(self._slots()), []
        for place, (_, value, put) in slots:
            now = _trace_of(value)
            if self._first.get(place) is None:
                self._first[place] = now
            if not _has_changed(self._first[place], now):
                continue
            changed.append(re.sub(r"\._(modules|parameters|buffers)\b", "", place)[1:])
            if _is_tensor(value):
                self._undo.callback(setattr, value, "data", value.data)
                value.data = value.data / 2
            elif put:
                put(self._first[place] if isinstance(value, _NUMBER) else value / 2)
        # All go back, since disturbed code may fill a cache anew that other slots describe.
        for _, (_, value, put) in slots if changed else ():
            if put:
                self._undo.callback(put, value)
        return " and ".join(changed[:2])

    def restore(self) -> None:
        self._undo.close()

    def read_by(self, work: Callable[[], torch.Tensor]) -> str:
        """Names what has changed, if the result of `work` depends on it."""
        with self._undo:
            if not (changed := self.disturb()):
                return ""
            disturbed = work()
        with self._undo:
            for _, (_, value, put) in self._slots():
                if put and isinstance(value, _NUMBER):
                    self._undo.callback(put, value)
            usual = work()
        return changed if usual.shape != disturbed.shape or differs(usual, disturbed).any() else ""
