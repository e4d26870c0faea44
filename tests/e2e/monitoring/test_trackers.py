"""Runs in a real MLflow server, and in W&B's offline folders."""

import contextlib
import itertools
import json
import os
import signal
import subprocess
import threading
from pathlib import Path

import pytest

from support.daemon import TINY_JOB, changed, eventually
from support.manual import shell_block
from support.trackers import QUIET, Mlflow, Relay, by_key, wandb_items, wandb_records

PASSWORD = "an-unguessable-password"
QUERY = "model.layers.0.self_attn.q_proj.weight"


@pytest.fixture(scope="session")
def mlflow(tmp_path_factory):
    with contextlib.closing(Mlflow(tmp_path_factory.mktemp("mlflow"))) as server:
        yield server


@pytest.fixture
def relay(mlflow, own_muond):
    with contextlib.closing(Relay(mlflow.address)) as relay:
        own_muond.env |= QUIET | {
            "MLFLOW_TRACKING_URI": f"http://me:{PASSWORD}@{relay.address}",
            "WANDB_MODE": "offline",
            "WANDB_API_KEY": PASSWORD,
            "WANDB_CONFIG_DIR": str(own_muond.folder / "wandb-config"),
            "WANDB_CACHE_DIR": str(own_muond.folder / "wandb-cache"),
        }
        yield relay


def sent(daemon, run):
    def check():
        found = daemon.json("inspect", run["id"])
        return all(tracker["ending"] for tracker in found["trackers"]) and found

    return eventually(check, "the trackers")


def column(rows, key):
    return [(row["step"], row[key]) for row in rows if row[key] is not None]


def statistics(daemon, run):
    lines = daemon.ctl("metrics", run["id"], "--parameters").stdout.splitlines()
    return [row for row in map(json.loads, lines) if row["name"] == QUERY]


def test_each_step_arrives_once_across_restarts_and_lost_answers(
    own_muond, mlflow, relay, long_job
):
    calls = itertools.count()
    lost = {"runs/create": 1}

    def fate(path):
        if path.endswith("runs/create") and lost.pop("runs/create", 0):
            return "lose"
        return "lose" if "log-batch" in path and next(calls) == 2 else "pass"

    relay.fate = fate
    keys = {"report_to": ["mlflow", "wandb"], "training.eval_every": 50, "training.steps": 10**6}
    job = changed(long_job, keys | {"checkpoint.every": 0, "resources.ranks": 1})
    run = own_muond.training(own_muond.submit(job))
    saved = own_muond.json("checkpoint", run["id"])["step"]
    ahead = own_muond.when(run["id"], lambda r: min(t["step"] for t in r["trackers"]) > saved + 5)
    os.kill(ahead["workers"][0]["pid"], signal.SIGKILL)
    own_muond.kill()
    own_muond.when(run["id"], lambda r: r["restarts"] == 1 and r["step"] > ahead["step"] + 5)
    own_muond.ctl("pause", run["id"])
    paused = own_muond.json("wait", run["id"])
    sent(own_muond, run)
    (tracked,) = mlflow.runs_of(run)
    assert tracked["info"]["status"] == "SCHEDULED"
    # The killed rank may have got further than its successor has so far.
    furthest = max(paused["step"], mlflow.history(tracked, "loss")[-1][0])
    own_muond.resume(run, {"resources.ranks": 2}, f"--until={furthest + 3}")
    own_muond.ctl("cancel", run["id"])
    run = sent(own_muond, run)
    rows, matrix = own_muond.metrics(run), statistics(own_muond, run)

    (tracked,) = mlflow.runs_of(run)
    for key in ("loss", "val_loss", "lr_muon", "lr_adamw", "grad_norm"):
        assert mlflow.history(tracked, key) == column(rows, key)
    assert [step for step, _ in mlflow.history(tracked, "step_ms")] == [r["step"] for r in rows]
    assert mlflow.history(tracked, f"update_rms/{QUERY}") == column(matrix, "update_rms")
    params, tags = by_key(tracked, "params"), by_key(tracked, "tags")
    assert (params["training.muon.lr"], params["training.muon.momentum"]) == ("0.02", "0.95")
    assert (params["resources.ranks"], tags["now.resources.ranks"]) == ("1", "2")
    assert (tracked["info"]["status"], tags["muond.fingerprint"]) == ("KILLED", run["fingerprint"])

    (folder,) = own_muond.home.glob("wandb/offline-run-*")
    assert run["trackers"][1]["url"] == str(folder)
    records = wandb_records(folder)
    history = [wandb_items(r.history.item) for r in records if r.HasField("history")]
    assert [(row["_step"], row["loss"]) for row in history] == column(rows, "loss")
    key = f"update_rms/{QUERY}"
    assert [(r["_step"], r[key]) for r in history if key in r] == column(matrix, "update_rms")
    config = wandb_items(item for r in records for item in r.config.update)
    summary = wandb_items(item for r in records for item in r.summary.update)
    assert (config["training"]["muon"]["lr"], summary["muond.state"]) == (0.02, "cancelled")


@pytest.mark.slow
def test_a_tracker_that_hangs_or_is_dead_is_caught_up_later(own_muond, mlflow, relay):
    alive = threading.Event()
    relay.fate = lambda path: "refuse" if alive.wait() else "pass"
    run = own_muond.train(changed(TINY_JOB, {"report_to": "mlflow"}))
    assert run["state"] == "succeeded" and not mlflow.runs_of(run)
    alive.set()
    eventually(lambda: "mlflow is behind" in own_muond.ctl("inspect", run["id"]).stdout)
    own_muond.ctl("shutdown")
    relay.fate = lambda path: "pass"
    assert not any("mlflow" in warning for warning in sent(own_muond, run)["warnings"])
    (tracked,) = mlflow.runs_of(run)
    assert tracked["info"]["status"] == "FINISHED"
    assert mlflow.history(tracked, "loss") == column(own_muond.metrics(run), "loss")
    for path in filter(Path.is_file, own_muond.home.rglob("*")):
        assert PASSWORD.encode() not in path.read_bytes(), path


@pytest.mark.slow
def test_a_sweep_is_a_group_and_is_sent_only_on_request(own_muond, mlflow, relay):
    paths = []
    relay.fate = lambda path: paths.append(path) or "pass"
    own_muond.ctl("sweep", own_muond.write(TINY_JOB), "--grid=training.muon.lr=0.01,0.02")
    runs = own_muond.json("list")["runs"]
    assert not paths and not (own_muond.home / "wandb").exists()
    for run in runs:
        link, folder = own_muond.ctl(
            "report", run["id"], "--to=mlflow", "--to=wandb"
        ).stdout.split()
        (tracked,) = mlflow.runs_of(run)
        assert link.endswith(tracked["info"]["run_id"]) and PASSWORD not in link
        opening = next(r.run for r in wandb_records(Path(folder)) if r.HasField("run"))
        assert opening.run_group == f"sweep-{run['sweep']['id']}"
    own_muond.ctl("report", run["id"])
    brief = own_muond.train(
        changed(TINY_JOB, {"report_to": "mlflow", "labels": {"a?": "1", "a!": "2"}})
    )
    own_muond.ctl("delete", brief["id"])
    (deleted,) = mlflow.runs_of(brief)
    assert (deleted["info"]["status"], len(mlflow.history(deleted, "loss"))) == ("FINISHED", 20)
    assert sum(key.startswith("labels.") for key in by_key(deleted, "params")) == 2
    assert len(mlflow.history(mlflow.runs_of(run)[0], "loss")) == 20
    parents = {by_key(mlflow.runs_of(run)[0], "tags")["mlflow.parentRunId"] for run in runs}
    assert len(parents) == 1


@pytest.mark.slow
def test_the_manuals_commands(own_muond, mlflow, relay):
    own_muond.write(TINY_JOB).rename(own_muond.folder / "job.yaml")
    script = shell_block("docs/trackers.md", "report").replace("127.0.0.1:5000", mlflow.address)
    folder = subprocess.check_output(
        ["bash", "-euc", script], cwd=own_muond.folder, env=own_muond.env
    )
    assert wandb_records(Path(folder.decode().strip()))
    (run,) = own_muond.json("list")["runs"]
    assert mlflow.runs_of(sent(own_muond, run))


def test_a_tracker_without_an_address_is_refused_at_submit(own_muond):
    own_muond.env.pop("MLFLOW_TRACKING_URI", None)
    assert "MLFLOW_TRACKING_URI" in own_muond.refusal(changed(TINY_JOB, {"report_to": ["mlflow"]}))
    assert "mlflow or wandb" in own_muond.refusal(changed(TINY_JOB, {"report_to": ["comet"]}))
