"""Hyperball: a step of `lr` times the matrix's norm, and then back onto the sphere of that norm."""

from typing import Any

from muond.optim.arrays import Array
from muond.optim.settings import Keys
from muond.optim.variants.variant import Batch, Variant

_EPS = 1e-8


class Hyperball(Variant):
    reads = ("weight",)
    refusal = (
        "has a matrix of zeros, which muon.hyperball would keep so; start it at other values, or "
        "send it to adamw"
    )

    @staticmethod
    def is_chosen_by(muon: Keys) -> bool:
        return bool(muon.hyperball)

    def refuses(self, np: Any, weights: Array) -> Array:
        return np.any(np.all(weights == 0, axis=(1, 2)))

    def change(self, batch: Batch, step_size: Array) -> Array:
        np, weight = batch.np, batch.weight

        def dot(left: Array, right: Array) -> Array:
            return np.sum(left * right, axis=(1, 2), keepdims=True)

        radius = np.sqrt(dot(weight, weight))
        step = batch.update * (
            -step_size * radius / np.maximum(np.sqrt(dot(batch.update, batch.update)), _EPS)
        )
        growth = (2 * dot(weight, step) + dot(step, step)) / np.maximum(radius, _EPS) ** 2
        # The factor that leads back is near 1, so only its distance from 1 is formed.
        less = np.expm1(np.log1p(growth) * -0.5)
        return step + (weight + step) * less
