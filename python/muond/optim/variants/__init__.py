"""The variants of Muon. Each is one file here, as it is one in core/variants."""

from muond.optim.settings import Keys
from muond.optim.variants.dion2 import Dion2
from muond.optim.variants.hyperball import Hyperball
from muond.optim.variants.magma import Magma
from muond.optim.variants.normuon import NorMuon
from muond.optim.variants.normuon_longer import NorMuonLonger
from muond.optim.variants.variant import Variant

# In the order in which they work.
ALL: tuple[type[Variant], ...] = (Magma, Dion2, NorMuon, NorMuonLonger, Hyperball)


def chosen_by(muon: Keys) -> list[Variant]:
    return [variant(muon) for variant in ALL if variant.is_chosen_by(muon)]
