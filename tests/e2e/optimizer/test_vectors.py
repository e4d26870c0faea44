import pytest

from support import checkpoints, vectors
from support.daemon import changed


@pytest.mark.parametrize(
    "ns_precision", ["fp32", pytest.param("reference", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("name", vectors.NAMES)
def test_a_real_job_matches_upstream(muond, name, ns_precision):
    case = vectors.Case(name)
    job = checkpoints.replay_job(case.path, case.steps, muon={"ns_precision": ns_precision})
    if case.about["dialect"] == "deepmd":
        job["optimizer"] = case.about["config"]
    else:
        muon, adamw = case.groups()
        job["training"]["muon"] |= muon
        job["training"] |= {"optimizer": "muon", "adamw": adamw, "routes": case.routes()}

    alone = muond.train(job)
    case.check([checkpoints.state(saved) for saved in alone["checkpoints"]], ns_precision)
    saved = {p["name"]: p for p in checkpoints.manifest(alone["checkpoints"][0])["parameters"]}
    for param in case.params:
        assert saved[param["name"]]["route"] == vectors.route_of(param)
        if "matrix_view" in param:
            count, rows, cols = param["matrix_view"]
            assert (saved[param["name"]]["matrix_rows"], saved[param["name"]]["cols"]) == (
                [rows] * count,
                cols,
            )

    # Two steps in each layout.
    sharded = muond.train(
        changed(job, {"resources.ranks": 3, "resources.layout": "rows"}), "--until=2"
    )
    sharded = muond.resume(sharded, {"resources.layout": "owner"})
    assert [c["fingerprint"] for c in sharded["checkpoints"]] == [
        c["fingerprint"] for c in alone["checkpoints"]
    ]
