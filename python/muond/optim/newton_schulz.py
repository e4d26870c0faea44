"""Orthogonalizes a batch of matrices."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from muond.optim.arrays import Array, Arrays, norms_of
from muond.optim.settings import Settings

# (a, b, c) of one step: each singular value x becomes a x + b x^3 + c x^5.
Triple = tuple[float, ...]
Steps = tuple[Triple, ...]

_JORDAN = (3.4445, -4.7750, 2.0315)
_POLAR_105: Steps = tuple(
    (a / 1.05, b / 1.05**3, c / 1.05**5)
    for a, b, c in (
        (8.28721201814563, -23.595886519098837, 17.300387312530933),
        (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
        (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
        (3.3184196573706015, -2.488488024314874, 0.51004894012372),
        (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
    )
)
_NAMED: dict[str, Steps] = {
    "two_stage": (_JORDAN,) * 8 + ((2.0, -1.5, 0.5),) * 2,
    "you": (
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ),
    "polar_express": (
        (8.156554524902461, -22.48329292557795, 15.878769915207462),
        (4.042929935166739, -2.808917465908714, 0.5000178451051316),
        (3.8916678022926607, -2.772484153217685, 0.5060648178503393),
        (3.285753657755655, -2.3681294933425376, 0.46449024233003106),
        (2.3465413258596377, -1.7097828382687081, 0.42323551169305323),
    ),
}
# The schedules whose Gram form is stable with ten bits, which is what a GPU's FP32 matmul may use.
_STABLE = ((_JORDAN,) * 5, _POLAR_105)


@dataclass(frozen=True)
class Method:
    steps: Steps
    # With N its norm, a matrix is divided by `norm_factor * N + eps` or else by `max(N, eps)`.
    eps: float
    add_eps: bool
    norm_factor: float = 1.0
    # Whether it iterates on the Gram matrix, restarting after the second step.
    gram: bool = False
    # The direction is rounded to `input`, and the matmuls are formed in `work`.
    input: str = "float32"
    work: str = "float32"


def _function(settings: Settings, gram_schedule: bool) -> Method:
    """What is computed, as opposed to how."""
    muon, conventions = settings.muon, settings.conventions
    given = muon.ns_coefficients
    if gram_schedule or (given == "polar_express" and conventions.polar_express_is_gram_schedule):
        return Method(_POLAR_105, muon.eps, add_eps=True)
    if given == "polar_express":
        return Method(_NAMED[given], muon.eps, add_eps=True, norm_factor=1.02)
    steps: Any = _JORDAN if given == "jordan" else _NAMED.get(given, given)
    if not isinstance(steps[0], tuple):
        steps = (steps,) * muon.ns_steps
    return Method(steps, muon.eps, add_eps=conventions.adds_eps)


def choose_method(settings: Settings, rows: int, cols: int) -> Method:
    """A fixed rule of settings and shape, the same on every device."""
    conventions, precision = settings.conventions, settings.muon.ns_precision
    gram_schedule = settings.muon.enable_gram and (rows != cols or conventions.gram_takes_squares)
    method = _function(settings, gram_schedule)
    if precision == "reference" and gram_schedule:
        rounded = "bfloat16" if conventions.reference_rounds_gram_input else "float32"
        return replace(method, gram=rows != cols, input=rounded, work="float16")
    if precision == "bf16" or (precision == "reference" and not conventions.reference_is_fp32):
        return replace(method, input="bfloat16", work="bfloat16")
    # With k the ratio of the sides, Gram takes 8 k + 28 units of work against 20 k + 10.
    gram = method.steps in _STABLE and 2 * max(rows, cols) > 3 * min(rows, cols)
    return replace(method, gram=gram, work="float16" if precision == "fp16" else "float32")


class _Iteration:
    """In FP32. A tall X takes each matmul from the other side, so that none is transposed."""

    def __init__(self, arrays: Arrays, shape: Sequence[int]) -> None:
        self._arrays, self._is_tall = arrays, shape[1] > shape[2]
        self._identity = arrays.np.eye(min(shape[1:]), dtype="float32")

    def run(self, x: Array, steps: Steps) -> Array:
        """Takes the steps on the small matrix R = X X', and then applies their product Q."""
        r, q = self._gram(x), None
        for number, (a, b, c) in enumerate(steps, 1):
            p = (self._times(r, r) * c if c else 0) + r * b + self._identity * a
            q = p if q is None else self._times(q, p)
            if number < len(steps):
                r = self._times(p, self._times(r, p))
        return self._apply(q, x)

    def _gram(self, x: Array) -> Array:
        return self._arrays.matmul("nki,nkj->nij" if self._is_tall else "nik,njk->nij", x, x)

    def _apply(self, factor: Array, x: Array) -> Array:
        return self._times(x, factor) if self._is_tall else self._times(factor, x)

    def _times(self, left: Array, right: Array) -> Array:
        return self._arrays.matmul("nik,nkj->nij", left, right)


class _NarrowIteration(_Iteration):
    """In 16 bits, where a step's `a I` would swamp its other terms, and so is kept apart."""

    def __init__(self, arrays: Arrays, shape: Sequence[int], dtype: str) -> None:
        super().__init__(arrays, shape)
        self._dtype = dtype

    def run(self, x: Array, steps: Steps) -> Array:
        r, q = self._round(self._gram(x)), self._identity
        for number, (a, b, c) in enumerate(steps, 1):
            z = self._sum(self._times(r, r) * c if c else 0, b, r)
            if len(steps) == 1:
                return self._sum(self._apply(z, x), a, x)
            q = self._sum(self._widen(z) if number == 1 else self._times(q, z), a, q)
            if number < len(steps):
                t = self._sum(self._times(r, z), a, r)
                r = self._sum(self._times(z, t), a, t)
        return self._round(self._apply(q, x))

    def _sum(self, matmul: Array, factor: float, addend: Array) -> Array:
        # One rounding for both terms: with two, the FP16 Gram form moves by a tenth.
        return self._round(matmul + self._widen(addend) * factor)

    def _round(self, x: Array) -> Array:
        return self._arrays.cast(x, self._dtype)

    def _widen(self, x: Array) -> Array:
        return self._arrays.cast(x, "float32")


def orthogonalize(arrays: Arrays, method: Method, matrices: Array) -> Array:
    """Takes and returns [count, rows, cols] in FP32."""
    np, cast = arrays.np, arrays.cast
    x = cast(cast(matrices, method.input), "float32")
    norms = norms_of(np, x)
    if method.work == "bfloat16":
        norms = cast(cast(norms, "bfloat16"), "float32")  # As upstream holds it.
    if method.add_eps:
        x = x / (norms * method.norm_factor + method.eps)
    else:
        x = x / np.maximum(norms, method.eps)
    x = cast(x, method.work)

    if method.work == "float32":
        iteration = _Iteration(arrays, x.shape)
    else:
        iteration = _NarrowIteration(arrays, x.shape, method.work)
    steps = method.steps
    # The standard form is the Gram form restarted after every step.
    for segment in (steps[:2], steps[2:]) if method.gram else [(step,) for step in steps]:
        x = iteration.run(x, segment)
    return cast(x, "float32")
