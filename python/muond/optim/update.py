"""One step of Muon and AdamW, as a pure function of a framework's arrays."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy

from muond.optim import variants
from muond.optim.arrays import Array, Arrays
from muond.optim.batching import Batching, Kind, kinds_of
from muond.optim.newton_schulz import choose_method, orthogonalize
from muond.optim.routes import Parameter
from muond.optim.settings import Settings
from muond.optim.variants.variant import Batch, Variant
from muond.parameters import Numbers

# The spacing of each 16-bit type: relative to a value, and the least.
_SPACING = {"bfloat16": (2.0**-7, 2.0**-126), "float16": (2.0**-10, 2.0**-24)}


class Slot(NamedTuple):
    """One array of a parameter's state."""

    shape: Numbers
    dtype: str = "float32"
    start: float = 0.0


def slots_of(settings: Settings, parameter: Parameter, dtype: str) -> dict[str, Slot]:
    """The state of a parameter of this type, by kind. The update counts are kept apart."""
    if parameter.to == "frozen" or 0 in parameter.shape:
        return {}
    if dtype not in ("float64", "float32", *_SPACING):
        raise ValueError(
            f"{parameter.name} holds {dtype}, which cannot be trained; give it the frozen route"
        )
    like = Slot(parameter.shape, _state_type(dtype))
    slots = {"momentum": like}
    if parameter.to != "muon":
        slots["variance"] = like
    for variant in variants.chosen_by(settings.muon) if parameter.to == "muon" else ():
        count = sum(length * variant.width(kind) for kind, length in kinds_of(parameter))
        slots |= {variant.state: Slot((count,), start=variant.start)} if variant.state else {}
    if dtype in _SPACING:
        slots["master"] = like
    return slots


def check_start(
    np: Any,
    settings: Settings,
    parameter: Parameter,
    read: Callable[[], Array],
    once_known: Callable[..., Any] = lambda check, flag: check(flag),
) -> None:
    """Raises ValueError for a weight that a variant refuses.

    `once_known(check, flag)` calls `check(flag)` when that array has a value.
    """

    def check(refusal: str, is_refused: Array) -> None:
        if is_refused:
            raise ValueError(f"{parameter.name} {refusal}")

    for variant in variants.chosen_by(settings.muon) if parameter.matrix_rows else ():
        for matrices in (
            Batching(np, [parameter]).stack([read()]).values() if variant.refusal else ()
        ):
            once_known(functools.partial(check, variant.refusal), variant.refuses(np, matrices))


def _state_type(dtype: str) -> str:
    return dtype if dtype == "float64" else "float32"


@dataclass
class Work:
    """A parameter that has a gradient and state. The step replaces the entries of `state`."""

    index: int  # Among all parameters.
    parameter: Parameter
    dtype: str
    weight: Array
    gradient: Array
    state: dict[str, Array]

    def __post_init__(self) -> None:
        if tuple(self.gradient.shape) != self.parameter.shape:
            raise ValueError(
                f"the gradient of {self.parameter.name} has the shape {list(self.gradient.shape)}, "
                f"not {list(self.parameter.shape)}"
            )


class Result(NamedTuple):
    # What to add to each weight, by its index and in its state's type.
    changes: Mapping[int, Array]
    counts: Array
    # If any gradient is not, the step changes nothing.
    is_finite: Array


class Step:
    """`counts` has each parameter's number of updates so far, and the rates are scalar arrays."""

    def __init__(
        self, arrays: Arrays, settings: Settings, counts: Array, lr_muon: Array, lr_adamw: Array
    ) -> None:
        self._arrays, self._muon, self._adamw = arrays, settings.muon, settings.adamw
        self._settings, self._conventions = settings, settings.conventions
        self._counts, self._lr_muon = counts, lr_muon
        self._variants = variants.chosen_by(settings.muon)
        self._chooses = any(variant.chooses for variant in self._variants)
        divisor = settings.adamw_divisor
        self._lr_adamw = lr_adamw if divisor == 1 else lr_adamw / divisor

    def run(self, works: Sequence[Work]) -> Result:
        np, cast = self._arrays.np, self._arrays.cast
        for work in works:
            work.gradient = cast(work.gradient, _state_type(work.dtype))
        is_finite = self._are_finite([work.gradient for work in works])
        before = [dict(work.state) for work in works]
        changes = self._muon_changes([work for work in works if work.parameter.to == "muon"])
        for dtype in ("float32", "float64"):
            alike = [w for w in works if w.parameter.to != "muon" and _state_type(w.dtype) == dtype]
            changes |= self._adam_changes(alike, dtype)

        # A traced step cannot branch, so it is computed in any case.
        for work, state in zip(works, before, strict=True):
            work.state = {k: np.where(is_finite, work.state[k], old) for k, old in state.items()}
            # Only a negative zero leaves every weight's bits.
            changes[work.index] = np.where(is_finite, changes[work.index], -0.0)
        took_part = [int(index in changes) for index in range(self._counts.shape[0])]
        counts = self._counts + np.array(took_part, dtype="int32") * cast(is_finite, "int32")
        return Result(changes, counts, is_finite)

    def _are_finite(self, gradients: Sequence[Array]) -> Array:
        """As in the core, whether FP32 holds each one's squared norm."""
        np, cast = self._arrays.np, self._arrays.cast
        squares = [cast(np.sum(own * own), "float32") for own in gradients]
        flags = np.isfinite(np.stack([np.array(0, dtype="float32"), *squares]))
        # XLA copies a chain of `and`s into every kernel that reads it, so that compiling takes time
        # quadratic in the parameters. It makes such a chain of `all` too, but not of `argmin`.
        return np.argmin(cast(flags, "int32")) == 0  # Of ties, it takes the first.

    def _muon_changes(self, works: Sequence[Work]) -> dict[int, Array]:
        np, cast = self._arrays.np, self._arrays.cast
        batching = Batching(np, [work.parameter for work in works])
        batches = self._batches(works, batching)
        stateful = [variant for variant in self._variants if variant.state]
        states = {
            variant: batching.stack_numbers([w.state[variant.state] for w in works], variant.width)
            for variant in stateful
        }
        scales = [
            numpy.full(len(w.parameter.matrix_rows), w.parameter.lr_scale, "f") for w in works
        ]
        lr_scales = Batching(numpy, [w.parameter for w in works]).stack_numbers(scales, lambda _: 1)

        changes, moved = {}, {}
        for kind, batch in batches.items():
            moved[kind] = {variant: state[kind] for variant, state in states.items()}
            changes[kind] = self._batch_change(batch, moved[kind], lr_scales[kind])
        for variant in stateful:
            by_work = batching.unstack_numbers({kind: own[variant] for kind, own in moved.items()})
            for work, numbers in zip(works, by_work, strict=True):
                work.state[variant.state] = numbers
        if self._chooses:
            masks = {k: np.broadcast_to(b.chosen, changes[k].shape) for k, b in batches.items()}
            for work, mask in zip(works, batching.unstack(masks), strict=True):
                kept = work.state["momentum"]
                work.state["momentum"] = np.where(mask, kept * self._momentum(work), kept)
        return {
            work.index: self._change(work, cast(change, _state_type(work.dtype)), self._lr_muon)
            for work, change in zip(works, batching.unstack(changes), strict=True)
        }

    def _batches(self, works: Sequence[Work], batching: Batching) -> dict[Kind, Batch]:
        directions = batching.stack([self._direction(work) for work in works])
        batches = {kind: Batch(self._arrays.np, kind, own) for kind, own in directions.items()}
        for name in {name for variant in self._variants for name in variant.reads}:
            values = [self._arrays.cast(self._read(work, name), "float32") for work in works]
            for kind, stacked in batching.stack(values).items():
                setattr(batches[kind], name, stacked)
        return batches

    def _batch_change(self, batch: Batch, states: dict[Variant, Array], lr_scales: Array) -> Array:
        """Replaces the entries of `states`."""
        np, kind, chosen = self._arrays.np, batch.kind, self._variants
        for variant in chosen:
            states[variant] = variant.before_newton_schulz(batch, states.get(variant))
        method = choose_method(self._settings, *batch.direction.shape[1:])
        batch.update = batch.put_back(orthogonalize(self._arrays, method, batch.direction))
        for variant in chosen:
            states[variant] = variant.after_newton_schulz(batch, states[variant])
        scale = self._settings.scale(kind.rows, kind.cols, kind.scales_as_transposed)
        size = self._arrays.cast(self._lr_muon, "float32") * np.array(scale * lr_scales)
        size = size if batch.step_factors is None else size * batch.step_factors
        size = np.reshape(size, (-1, 1, 1))
        return chosen[-1].change(batch, size) if chosen else batch.update * -size

    def _read(self, work: Work, name: str) -> Array:
        """One of a Batch's fields."""
        if name != "weight":
            return work.gradient if name == "gradient" else work.state[name]
        decay = self._arrays.cast(self._lr_muon * self._decay(work), _state_type(work.dtype))
        return self._weight(work) * (1 - decay)

    def _direction(self, work: Work) -> Array:
        """Updates the momentum, and returns what Newton-Schulz takes."""
        momentum, muon = self._momentum(work), self._muon
        fresh = work.gradient * (1 - momentum if self._conventions.averages_momentum else 1.0)
        taken = fresh
        if muon.dampening:
            is_first = self._counts[work.index] == 0
            taken = self._arrays.np.where(is_first, fresh, fresh * (1 - muon.dampening))
        earlier = work.state["momentum"]
        kept = work.state["momentum"] = (earlier if self._chooses else earlier * momentum) + taken
        return self._arrays.cast(fresh + kept * momentum if muon.nesterov else kept, "float32")

    def _momentum(self, work: Work) -> Array:
        if (warmup := self._muon.momentum_warmup) is None:
            return self._muon.momentum
        first = getattr(warmup, "from")
        done = self._arrays.cast(self._counts[work.index], _state_type(work.dtype)) / warmup.steps
        return first + self._arrays.np.minimum(done, 1.0) * (self._muon.momentum - first)

    def _adam_changes(self, works: Sequence[Work], dtype: str) -> dict[int, Array]:
        if not works:
            return {}
        np, cast, adamw = self._arrays.np, self._arrays.cast, self._adamw
        beta1, beta2 = adamw.betas
        counts = cast(self._counts + 1, dtype)

        def correction(beta: float) -> Array:
            # 1 - beta^t, whose plain form loses half of FP32's digits for a beta near 1.
            return -np.expm1(counts * (math.log(beta) if beta else -math.inf))

        root = np.sqrt(correction(beta2))
        sizes, floors = root / correction(beta1) * -cast(self._lr_adamw, dtype), root * adamw.eps
        changes = {}
        for work in works:
            state, gradient = work.state, work.gradient
            state["momentum"] = state["momentum"] * beta1 + gradient * (1 - beta1)
            state["variance"] = state["variance"] * beta2 + gradient * (1 - beta2) * gradient
            spread = np.sqrt(state["variance"]) + floors[work.index]
            update = state["momentum"] / spread * sizes[work.index]
            if work.parameter.lr_scale != 1:
                update = update * work.parameter.lr_scale
            changes[work.index] = self._change(work, update, self._lr_adamw)
        return changes

    def _decay(self, work: Work) -> float:
        return work.parameter.lr_scale * work.parameter.decay(self._settings)

    def _weight(self, work: Work) -> Array:
        """A master counts only while it rounds to the weight, which the user may have replaced."""
        np, stored = self._arrays.np, self._arrays.cast(work.weight, _state_type(work.dtype))
        if "master" not in work.state:
            return stored
        relative, least = _SPACING[work.dtype]
        is_near = np.abs(work.state["master"] - stored) <= np.abs(stored) * relative + least
        return np.where(is_near, work.state["master"], stored)

    def _change(self, work: Work, update: Array, lr: Array) -> Array:
        """Adds the decay to an update, and takes a 16-bit weight's change through its master.

        `lr` is the group's.
        """
        cast, dtype, weight = self._arrays.cast, _state_type(work.dtype), self._weight(work)
        if decay := self._decay(work):
            lost = weight * cast(lr * decay, dtype)
            if self._muon.cautious_weight_decay:
                lost = lost * cast(self._shrinks(work, weight, update), dtype)
            update = update - lost
        if "master" not in work.state:
            return update
        work.state["master"] = weight + update
        return work.state["master"] - cast(work.weight, dtype)

    def _shrinks(self, work: Work, weight: Array, update: Array) -> Array:
        if self._conventions.cautious_compares_signs and work.parameter.to != "muon":
            return (weight >= 0) == (work.state["momentum"] >= 0)
        return weight * update <= 0
