"""NorMuon: evens out the neurons of an orthogonalized update, and keeps the update's norm."""

from typing import Any

from muond.optim.arrays import Array
from muond.optim.settings import Keys
from muond.optim.variants.variant import Batch, Variant

EPS = 1e-8


def keeping_norm(np: Any, scales: Array, squares: Array) -> Array:
    """Scales for lines along axis 1, with these sums of squares, that leave the norm as it is."""
    before, after = (
        np.sqrt(np.sum(terms, axis=1, keepdims=True))
        for terms in (squares, squares * scales * scales)
    )
    return scales * (before / np.maximum(after, EPS))


class NorMuon(Variant):
    state, per = "neuron_variance", "neuron"

    @staticmethod
    def is_chosen_by(muon: Keys) -> bool:
        return muon.normuon_beta2 is not None and muon.normuon_side == "rows"

    def after_newton_schulz(self, batch: Batch, state: Array) -> Array:
        np, kind = batch.np, batch.kind
        rows = np.transpose(batch.update, (0, 2, 1)) if kind.transposed else batch.update
        # The neurons of a group keep their norm together.
        group = kind.neuron_group or self.width(kind)
        neurons = np.reshape(rows, (-1, group, kind.neuron_size))
        squares = np.sum(neurons * neurons, axis=2, keepdims=True)
        variance = np.reshape(state, (-1, group, 1))
        moved = variance + (squares / kind.neuron_size - variance) * (1 - self.muon.normuon_beta2)
        if batch.chosen is not None:
            by_row = np.reshape(batch.chosen, (-1, kind.rows, 1))
            by_neuron = np.repeat(by_row, kind.cols // kind.neuron_size, axis=2)
            moved = np.where(np.reshape(by_neuron, (-1, group, 1)), moved, variance)
        variance = moved
        evened = neurons * keeping_norm(np, 1 / (np.sqrt(variance) + EPS), squares)
        rows = np.reshape(evened, (-1, kind.rows, kind.cols))
        batch.update = np.transpose(rows, (0, 2, 1)) if kind.transposed else rows
        return np.reshape(variance, (-1, self.width(kind)))
