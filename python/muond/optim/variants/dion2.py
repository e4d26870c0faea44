"""Dion2: only the lines with the largest sums of absolute momentum go to Newton-Schulz.

With NorMuon it is Dion3, whose lines are always rows. A tie goes to the earlier line.
"""

import math

from muond.optim.arrays import Array
from muond.optim.settings import Keys
from muond.optim.variants.variant import Batch, Variant


class Dion2(Variant):
    chooses = True

    @staticmethod
    def is_chosen_by(muon: Keys) -> bool:
        return bool(muon.fraction < 1)

    def before_newton_schulz(self, batch: Batch, state: Array) -> Array:
        np, kind = batch.np, batch.kind
        are_rows = self.muon.normuon_beta2 is not None or kind.rows <= kind.cols
        across, along = (1, 2) if are_rows != kind.transposed else (2, 1)
        count = max(1, math.ceil(self.muon.fraction * kind.held[across - 1]))
        order = np.argsort(-np.sum(np.abs(batch.direction), axis=along), axis=1)
        places = np.argsort(order, axis=1)

        def take(matrices: Array, lines: Array) -> Array:
            return np.take_along_axis(matrices, np.expand_dims(lines, along), axis=across)

        batch.direction = take(batch.direction, order[:, :count])
        batch.chosen = np.expand_dims(places < count, along)
        batch.put_back = lambda update: np.where(
            batch.chosen, take(update, np.minimum(places, count - 1)), 0.0
        )
        return state
