"""The reference vectors on the optimizer alone, so that they also run on a bare GPU host."""

import pytest

from support import vectors
from support.core import assert_same_bits, train


@pytest.mark.parametrize("ns_precision", ["fp32", "reference"])
@pytest.mark.parametrize("name", vectors.NAMES)
def test_matches_upstream_on_any_topology(name, ns_precision, device):
    case = vectors.Case(name)

    def tensors(prefix):
        names = [p["name"] for p in case.params if prefix + p["name"] in case.tensors]
        return {name: case.tensors[prefix + name].to(device) for name in names}

    muon, adamw = case.groups()
    steps = [tensors(f"grad/{step}/") for step in range(1, case.steps + 1)]
    results = [
        train(tensors("param/"), steps, muon | {"ns_precision": ns_precision}, ranks,
              adamw=adamw, routes=case.routes(), layout=layout)
        for ranks in (1, 3)
        for layout in ("owner", "rows")
    ]  # fmt: skip
    case.check(results[0].weights, ns_precision)
    for other in results[1:]:
        assert_same_bits(other.state, results[0].state)
