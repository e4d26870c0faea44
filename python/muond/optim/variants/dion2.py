"""Dion2: only the lines with the largest sums of absolute momentum go to Newton-Schulz.

With NorMuon it is Dion3, whose lines are always rows. A tie goes to the earlier line.
"""

import math
from typing import Any

from muond.optim.arrays import Array
from muond.optim.settings import Keys
from muond.optim.variants.variant import Batch, Variant

# A sum takes in each term down to this many bits below its matrix's largest.
_BITS = 64


def _exact_sums(np: Any, terms: Array, along: int) -> list[Array]:
    """Each line's sum as digits, the lowest first. They are whole, so FP32 adds them exactly."""
    largest = np.max(terms, axis=(1, 2), keepdims=True)
    factor = np.ones_like(largest) * 2.0**-63
    for power in (64, 32, 16, 8, 4, 2, 1):
        factor = np.where(largest * factor < 2.0**-power, factor * 2.0**power, factor)
    width = max(1, 23 - terms.shape[along].bit_length())
    rest, sums = terms * factor, list[Array]()
    for _ in range(math.ceil(_BITS / width)):
        rest = rest * 2.0**width
        whole = np.floor(rest)
        rest = rest - whole
        sums.insert(0, np.sum(whole, axis=along))
    for place in range(len(sums) - 1):
        carry = np.floor(sums[place] * 2.0**-width)
        sums[place : place + 2] = sums[place] - carry * 2.0**width, sums[place + 1] + carry
    return sums


def _strongest_first(np: Any, digits: list[Array]) -> Array:
    """A radix sort, since each framework's `argsort` is stable."""
    order = np.argsort(-digits[0], axis=1)
    for digit in digits[1:]:
        moves = np.argsort(-np.take_along_axis(digit, order, axis=1), axis=1)
        order = np.take_along_axis(order, moves, axis=1)
    return order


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
        order = _strongest_first(np, _exact_sums(np, np.abs(batch.direction), along))
        places = np.argsort(order, axis=1)

        def take(matrices: Array, lines: Array) -> Array:
            return np.take_along_axis(matrices, np.expand_dims(lines, along), axis=across)

        batch.direction = take(batch.direction, order[:, :count])
        batch.chosen = np.expand_dims(places < count, along)
        batch.put_back = lambda update: np.where(
            batch.chosen, take(update, np.minimum(places, count - 1)), 0.0
        )
        return state
