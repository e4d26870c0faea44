import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import muond
from muond import Client, MuondError
from support.daemon import ROOT, TINY_JOB, changed


@pytest.fixture
def client(own_muond, monkeypatch):
    monkeypatch.setenv("MUOND_HOME", str(own_muond.home))
    monkeypatch.chdir(own_muond.folder)
    return Client()


def test_submit_wait_resume_and_metrics(own_muond, client):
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


def test_it_has_each_of_muonctls_commands(own_muond):
    listed = re.findall(r"^  ([a-z]+)  ", own_muond.ctl("--help").stdout, re.M)
    names = {"inspect": "get", "eval": "evaluate", "run": "run_here", "dashboard": "status"}
    missing = [own for own in listed if not hasattr(Client, names.get(own, own))]
    assert missing == ["completion"]


def test_numpy_goes_in_and_tables_come_out(own_muond, client):
    keys = {"training.muon.lr": np.float32(0.01), "training.eval_every": np.int64(5)}
    keys |= {"training.adamw.betas": np.array([0.8, 0.9]), "data.train": Path("text.txt")}
    keys |= {"name": "mine", "labels.a": "b", "checkpoint.keep_best": 1, "training.stats_every": 5}
    run = client.wait(client.submit(client.init(data=Path("text.txt")), keys, until=np.int64(10)))
    assert (muond.state(run), run.peak_lr_muon, run.job.training.adamw.betas) == (
        "paused",
        0.01,
        [0.8, 0.9],
    )
    steps = pd.DataFrame(muond.table(client.metrics("mine")))
    assert steps.dropna(subset="val_loss").step.tolist() == [5, 10]
    assert steps.aux_loss.dtype == float and steps.aux_loss.isna().all()
    assert steps.loss.tolist() == [row["loss"] for row in own_muond.metrics({"id": run.id})]
    runs = pd.DataFrame(muond.table(client.list("paused", {"a": "b"})))
    assert runs[["name", "state"]].values.tolist() == [["mine", "paused"]]
    assert muond.as_dict(run)["job"]["training"]["muon"]["ns_coefficients"] == "jordan"

    stats = own_muond.ctl("metrics", run.id, "--parameters").stdout.splitlines()
    assert len(list(client.parameter_stats(run))) == len(stats) > 0
    assert "".join(client.logs(run)) == own_muond.ctl("logs", run.id).stdout
    assert client.evaluate(run, best=True).val_loss == pytest.approx(steps.val_loss.min())
    assert [own.problem for own in client.verify(run)] == [""] * len(run.checkpoints)
    assert (
        '"bfloat16"' in (client.export(run, Path("out"), dtype="bf16") / "config.json").read_text()
    )
    assert client.compare(run, run)["settings"] == {}
    assert client.backup("copy").runs == 1 and client.delete(run).id == run.id
    with pytest.raises(MuondError, match="there is no run"):
        client.export(run, "out")


def test_it_times_out_and_waits_across_a_restart(own_muond, client):
    run = client.submit(changed(TINY_JOB, {"training.steps": 10**7}))
    with pytest.raises(MuondError, match="timed out") as late:
        client.wait(run, timeout=0.3)
    assert late.value.code == "DEADLINE_EXCEEDED"
    steps, is_paused = [], False
    for row in client.metrics(run, follow=True, timeout=170):
        steps.append(row.step)
        if row.step == 1:
            own_muond.kill()
            later = own_muond.training(run.id)["step"] + 50
        elif row.step > later and not is_paused:
            is_paused = muond.state(client.pause(run)) == "paused"
    assert is_paused and steps == list(range(1, client.get(run).step + 1))


def test_it_sorts_and_stops_many_runs_as_muonctl_does(own_muond, client):
    own_muond.configure({"hosts": [{"name": "localhost", "cpus": 1, "gpus": 0}]})
    done = [client.wait(client.submit(TINY_JOB, {"training.muon.lr": lr})) for lr in (0.02, 0.002)]
    sweep = client.sweep(TINY_JOB, seeds=[1, 2], set={"training.steps": 10**7})
    for key, flags in [("val_loss", []), ("val_loss", ["--reverse"]), ("created_at", [])]:
        theirs = own_muond.json("list", f"--sort={key}", *flags)["runs"]
        ours = client.list(sort=key, reverse=bool(flags))
        assert [run.id for run in ours] == [run["id"] for run in theirs]

    with pytest.raises(MuondError, match="none was deleted"):
        client.delete_all(client.list())
    with pytest.raises(MuondError, match="there is no run"):
        client.cancel_all([*client.list(), "nothing"])
    waiting, started = client.pause_all(client.list())
    assert (muond.state(waiting), waiting.step, muond.state(started)) == ("paused", 0, "paused")
    cancelled = client.cancel_all(sweep)
    assert [muond.state(run) for run in cancelled] == ["cancelled"] * 2
    assert client.pause_all(done[0]) == []
    client.delete_all(cancelled)
    assert [run.id for run in client.list(reverse=True)] == [run.id for run in done]


def test_the_example_sweeps_and_plots(own_muond):
    script = ROOT / "examples/notebooks/muon_against_adamw.py"
    subprocess.run(
        [sys.executable, script, "text.txt", "plot.png", "10"],
        cwd=own_muond.folder, env=own_muond.env, check=True,
    )  # fmt: skip
    runs = own_muond.json("list", "--state=succeeded")["runs"]
    assert len(runs) == 6 and "rates,muon.lr=0.02" in [run["name"] for run in runs]
    assert (own_muond.folder / "plot.png").read_bytes().startswith(b"\x89PNG")
