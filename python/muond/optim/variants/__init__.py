"""The variants of Muon. Each is one file here, as it is one in core/variants."""

from muond.optim.settings import Keys
from muond.optim.variants.magma import Magma
from muond.optim.variants.normuon import NorMuon
from muond.optim.variants.variant import Variant

# In the order in which they work.
ALL: tuple[type[Variant], ...] = (Magma, NorMuon)


def chosen_by(muon: Keys) -> list[Variant]:
    return [variant(muon) for variant in ALL if variant.is_chosen_by(muon)]
