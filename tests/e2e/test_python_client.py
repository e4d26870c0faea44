import pytest

from muond import Client, MuondError
from support.daemon import TINY_JOB


def test_submit_wait_resume_and_metrics(own_muond, monkeypatch):
    monkeypatch.setenv("MUOND_HOME", str(own_muond.home))
    monkeypatch.chdir(own_muond.folder)
    client = Client()
    run = client.wait(
        client.submit(TINY_JOB, set={"name": "café", "training.muon.lr": 1e-5}, until=5)
    )
    assert (run.state, run.step, run.name, run.job.training.muon.lr) == (
        run.paused,
        5,
        "café",
        1e-5,
    )
    followed = list(client.metrics(client.resume(run, set={"resources.ranks": 2}), follow=True))
    assert [row.loss for row in followed] == [
        row["loss"] for row in own_muond.metrics({"id": run.id})
    ]
    assert (len(followed), client.get(run.id).state) == (20, run.succeeded)

    with pytest.raises(MuondError, match="did you mean seed") as refusal:
        client.submit(own_muond.write(TINY_JOB), set={"training.sed": 1})
    assert refusal.value.code == "INVALID_ARGUMENT"
