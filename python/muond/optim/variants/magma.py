"""DeePMD-kit's Magma: a matrix whose gradient disagrees with its momentum takes smaller steps."""

import math

from muond.optim.arrays import Array, norms_of
from muond.optim.settings import Keys
from muond.optim.variants.variant import Batch, Variant


class Magma(Variant):
    state, per, start, reads = "magma_scores", "matrix", 0.5, ("gradient", "momentum")

    @staticmethod
    def is_chosen_by(muon: Keys) -> bool:
        return bool(muon.magma)

    def before_newton_schulz(self, batch: Batch, state: Array) -> Array:
        np, gradient, momentum = batch.np, batch.gradient, batch.momentum
        # The lengths count as 1e-12 at least. Their product may overflow, so it divides nothing.
        of_momentum, of_gradient = (norms_of(np, own) + 2.0**-100 for own in (momentum, gradient))
        terms = (momentum / of_momentum) * (gradient / of_gradient)
        share = np.reshape(np.minimum(of_momentum * of_gradient * 1e12, 1.0), (-1, 1))
        cosine = np.clip(np.reshape(np.sum(terms, axis=(1, 2)), (-1, 1)) * share, -1.0, 1.0)
        # This is sigmoid(cosine / 2), stretched so that it spans 0 to 1.
        agreement = np.tanh(cosine / 4) * (0.5 / math.tanh(0.25)) + 0.5
        scores = state * 0.9 + agreement * 0.1
        batch.step_factors = scores * 0.9 + 0.1
        return scores
