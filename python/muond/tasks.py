"""What the function in a job's `model.entry` returns, and what its loss may call."""

from __future__ import annotations

import contextlib
import copy
import itertools
import math
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, SupportsFloat

if TYPE_CHECKING:
    import torch

    from muond.parameters import Description

MOST_SCALARS = 64
_NAME = re.compile(r"[A-Za-z][\w./-]{0,63}", re.ASCII)
# A scalar shares charts and tables with the run's own metrics.
_TAKEN = re.compile(
    r"val_.*|.*_ms|id|state|step|loss|grad_norm|lr_muon|lr_adamw|tokens_per_second|clip_factor"
    r"|skipped_steps|aux_loss|max_attention_logit|mfu|scalars|fingerprint|loss_ema"
)


class Dataset(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


@dataclass(frozen=True)
class Stream:
    """Samples that come one after the other. A run has `count` streams, one for each lane.

    `open(index, count)` gives the iterable of one of them, and the same samples each time, but for
    what it draws from the generators of torch, NumPy or `random`. One that ends is opened again.
    """

    open: Callable[[int, int], Iterable[Any]]


@dataclass
class _EveryNth:
    """A lane's samples of a data set that every lane reads whole, and in one order."""

    data: Any
    index: int
    count: int

    def __iter__(self) -> Iterator[Any]:
        samples = iter(self.data)
        while len(turn := list(itertools.islice(samples, self.count))) > self.index:
            yield turn[self.index]

    def state_dict(self) -> Any:
        return self.data.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self.data.load_state_dict(state)


def _counts_samples(step: Any) -> bool:
    """Whether a pipeline of `datasets` has a `skip` or a `take`."""
    inner = [getattr(step, "ex_iterable", None), *getattr(step, "ex_iterables", ())]
    return type(step).__name__.startswith(("Skip", "Take")) or any(
        _counts_samples(own) for own in inner if own is not None
    )


def _as_stream(data: Any) -> Any:
    datasets = sys.modules.get("datasets")
    if datasets is None or not isinstance(data, datasets.IterableDataset):
        return data
    # Both would choose other samples in each lane's shards, and after `set_epoch`, and so let
    # held-out ones in.
    if _counts_samples(data._ex_iterable):
        return Stream(lambda index, count: _EveryNth(copy.deepcopy(data), index, count))
    from datasets.distributed import split_dataset_by_node

    return Stream(lambda index, count: split_dataset_by_node(data, index, count))


def _check_samples(name: str, data: Any) -> None:
    has_both = hasattr(data, "__len__") and hasattr(data, "__getitem__")
    if has_both and not isinstance(data, str | Mapping):
        return
    way_out = (
        "muond.Stream takes what has no length"
        if name == "train"
        else "make a list of what has no length"
    )
    raise TypeError(
        f"{name} must give samples by len() and [i], as a list or a Dataset does, and this is a "
        f"{type(data).__name__}; muond makes the batches and their order, and {way_out}"
    )


@dataclass
class Task:
    """A PyTorch module, with its data and its loss.

    `loss(module, batch)` returns the batch's mean, or (sum, count) where batches differ in their
    number of targets. The default is `module(**batch).loss`. `collate` makes a batch of a list of
    samples, as a DataLoader's does. `heads` are globs for the output layers, which stay on AdamW.
    `blocks` are globs for the modules that sharded weights gather, and `model.compile` compiles,
    one at a time. `weight` multiplies the loss, and so sets its share among several tasks.

    `after_step(module)` follows each update, and may write to frozen parameters and to buffers.
    `evaluate(module, outputs)` follows each validation, gets what the loss gave to `collect`, and
    returns numbers and texts by name. With `training.ema` it runs on the average too, unless
    `evaluate_average` is false. `tokenizer` is anything with `save_pretrained`, and goes into the
    export.
    """

    module: torch.nn.Module
    train: Dataset | Stream
    validation: Dataset | None = None
    _: KW_ONLY
    loss: Callable[[Any, Any], Any] | None = None
    collate: Callable[[list[Any]], Any] | None = None
    heads: Sequence[str] = ()
    blocks: Sequence[str] = ()
    weight: float = 1.0
    after_step: Callable[[Any], object] | None = None
    evaluate: Callable[[Any, dict[str, Any]], Mapping[str, Any]] | None = None
    evaluate_average: bool = True
    tokenizer: Any = None
    # Whether PyTorch's autocast reaches the loss.
    autocasts: ClassVar[bool] = True

    def __post_init__(self) -> None:
        self.train = _as_stream(self.train)
        if not isinstance(self.train, Stream):
            _check_samples("train", self.train)
        if self.validation is not None:
            _check_samples("validation", self.validation)
        if not 0 < self.weight < math.inf:
            raise ValueError(f"weight must be above 0, not {self.weight}")
        self.heads, self.blocks = (
            [globs] if isinstance(globs, str) else list(globs)
            for globs in (self.heads, self.blocks)
        )

    def problem_on(self, device: str) -> str | None:
        """Why the loss cannot run on this kind of device, if it cannot."""
        return None

    def descriptions(self) -> Mapping[torch.Tensor, Description]:
        """For the parameters that the module's layers do not describe."""
        return {}


@dataclass(frozen=True)
class Step:
    """In validation, it is the step that has just been taken. The first has the number 1."""

    number: int
    steps: int
    lr_muon: float
    lr_adamw: float
    training: bool


@dataclass
class _Running:
    step: Step
    scalars: dict[str, float] = field(default_factory=dict)
    collected: list[dict[str, Any]] | None = None


_running: list[_Running] = []


@contextlib.contextmanager
def running(now: Step, collected: list[dict[str, Any]] | None = None) -> Iterator[dict[str, float]]:
    """Within it `step()` gives `now`, `log` writes to the dict, and `collect` adds to `collected`.

    It suits a plain loop too.
    """
    _running.append(_Running(now, collected=collected))
    try:
        yield _running[-1].scalars
    finally:
        _running.pop()


def step() -> Step:
    """The step whose loss is being computed."""
    if not _running:
        raise RuntimeError("muond.step() is for a task's loss, while muond runs it")
    return _running[-1].step


def check_scalar_name(name: str, refusal: str) -> None:
    if not isinstance(name, str) or not _NAME.fullmatch(name) or _TAKEN.fullmatch(name):
        raise ValueError(
            f"{refusal} the name {name!r}: it must be up to 64 letters, digits and _./-, start "
            "with a letter but not with val_, and not be that of one of the run's own metrics"
        )


def collect(**values: Any) -> None:
    """Keeps tensors, arrays or lists for the task's `evaluate`. In training it does nothing."""
    if not _running or (collected := _running[-1].collected) is None:
        return
    import numpy
    import torch

    def kept(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [
                item.detach().cpu().clone() if torch.is_tensor(item) else item for item in value
            ]
        tensor = value.detach() if torch.is_tensor(value) else torch.tensor(numpy.array(value))
        return torch.atleast_1d(tensor).to("cpu", copy=True)

    collected.append({name: kept(value) for name, value in values.items()})


def log(**scalars: SupportsFloat) -> None:
    """Adds scalars to the step's metrics. Outside a task's loss it does nothing.

    Each is averaged over the batches that logged it, weighted by their counts. Those from
    validation get the prefix `val_`.
    """
    if not _running:
        return
    logged = _running[-1].scalars
    for name, value in scalars.items():
        check_scalar_name(name, "muond.log cannot take")
        logged[name] = float(getattr(value, "detach", lambda value=value: value)())
    if len(logged) > MOST_SCALARS:
        raise ValueError(f"muond.log takes at most {MOST_SCALARS} names")
