"""NorMuon along each matrix's longer side, as in NVIDIA's AdaptiveMuon."""

from muond.optim.arrays import Array
from muond.optim.batching import Kind
from muond.optim.settings import Keys
from muond.optim.variants.normuon import EPS, keeping_norm
from muond.optim.variants.variant import Batch, Variant


class NorMuonLonger(Variant):
    state, per = "line_variance", "neuron"

    @staticmethod
    def is_chosen_by(muon: Keys) -> bool:
        return muon.normuon_beta2 is not None and muon.normuon_side == "longer"

    def width(self, kind: Kind) -> int:
        return max(kind.rows, kind.cols)

    def after_newton_schulz(self, batch: Batch, state: Array) -> Array:
        np, kind = batch.np, batch.kind
        along = 2 if (kind.rows >= kind.cols) != kind.transposed else 1
        squares = np.sum(batch.update * batch.update, axis=along)
        means = squares / min(kind.rows, kind.cols)
        variance = state + (means - state) * (1 - self.muon.normuon_beta2)
        scales = 1 / np.sqrt(np.maximum(variance, EPS))
        batch.update *= np.expand_dims(keeping_norm(np, scales, squares), along)
        return variance
