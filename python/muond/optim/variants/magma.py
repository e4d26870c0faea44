"""DeePMD-kit's Magma: a matrix whose gradient disagrees with its momentum takes smaller steps."""

import math

from muond.optim.arrays import Array
from muond.optim.settings import Keys
from muond.optim.variants.variant import Batch, Variant


class Magma(Variant):
    state, per, start, reads = "magma_scores", "matrix", 0.5, ("gradient", "momentum")

    @staticmethod
    def is_chosen_by(muon: Keys) -> bool:
        return bool(muon.magma)

    def before_newton_schulz(self, batch: Batch, state: Array) -> Array:
        np, gradient, momentum = batch.np, batch.gradient, batch.momentum

        def dot(left: Array, right: Array) -> Array:
            return np.reshape(np.sum(left * right, axis=(1, 2)), (-1, 1))

        lengths = np.sqrt(dot(momentum, momentum)) * np.sqrt(dot(gradient, gradient))
        cosine = np.clip(dot(momentum, gradient) / np.maximum(lengths, 1e-12), -1.0, 1.0)
        # This is sigmoid(cosine / 2), stretched so that it spans 0 to 1.
        agreement = np.tanh(cosine / 4) * (0.5 / math.tanh(0.25)) + 0.5
        scores = state * 0.9 + agreement * 0.1
        batch.step_factors = scores * 0.9 + 0.1
        return scores
