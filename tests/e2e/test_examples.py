import pytest

from support.daemon import ROOT


@pytest.mark.parametrize("name", ["shakespeare", "experts"])
def test_an_example_job_trains(muond, name):
    flags = ["--set=data.train=text.txt", "--set=resources.device=cpu", "--until=2", "--wait"]
    assert muond.json("submit", ROOT / f"configs/{name}.yaml", *flags)["step"] == 2
