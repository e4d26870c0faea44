"""The same input.json as a run of the daemon, against `dp --pt train` with upstream's optimizer."""

import json
import os
import re
import signal
from pathlib import Path

import pytest
import torch

from support import checkpoints
from support.daemon import Daemon, changed
from support.deepmd_kit import INPUT, energy_error, prepare, python, two_tasks

pytestmark = pytest.mark.deepmd
CONFIG = changed(INPUT, {"training.numb_steps": 12, "training.save_freq": 2})


@pytest.fixture
def muond(tmp_path):
    daemon = Daemon(tmp_path)
    yield daemon
    daemon.close()


def command(muond, *words, status=0):
    return python(muond.folder, "-m", "muond.deepmd", *words, status=status, env=muond.env)


def job_of(muond, config, frames=16):
    prepare(muond.folder, config, frames)
    command(muond, "job", "input.json", "job.json")
    return json.loads((muond.folder / "job.json").read_text())


def test_one_fingerprint_on_any_ranks_and_a_checkpoint_that_dp_test_reads(muond):
    held = {"training.validation_data": {"systems": ["other"], "batch_size": 2, "numb_btch": 2}}
    held["validating"] = {
        "full_validation": True,
        "validation_freq": 4,
        "validation_metric": "F:RMSE",
    }
    (best := muond.folder / "best.ckpt-10.t-1.pt").touch()
    held["training.enable_ema"] = True
    job = changed(job_of(muond, changed(CONFIG, held)), {"training.batch_size": 3})
    alone = muond.train(job)
    assert "val_rmse_f_ema" in alone["scalars"] and "val_full_rmse_f_ema" not in alone["scalars"]
    assert alone["warnings"] == [] and alone["scalars"]["val_rmse_f"] > 0

    run_id = muond.submit(changed(job, {"resources.ranks": 3}), "--until=9")
    os.kill(muond.training(run_id, past_step=2)["workers"][1]["pid"], signal.SIGKILL)
    paused = muond.json("wait", run_id)
    assert paused["restarts"] == 1
    run = muond.resume(paused, {"resources.ranks": 2})
    assert muond.trajectory(run) == muond.trajectory(alone)

    command(muond, "export", run["id"], "model.pt")
    # The energies' mean is -1.4 eV an atom, so a model without its statistics is far off.
    assert energy_error(muond.folder, "model.pt") < 0.2
    # Full validation agrees with `dp test` on all frames, for the step that it ranks first.
    rows = [row for row in muond.metrics(run) if row["val_loss"]]
    errors = {row["step"]: row["scalars"]["val_full_rmse_f"] for row in rows}
    step = min(errors, key=errors.get)
    assert list(errors) == [4, 8, 12] and errors[12] == alone["scalars"]["val_full_rmse_f"]
    assert f"exported step {step}\n" in command(muond, "export", run["id"], "best.pt", "--best")
    printed = python(muond.folder, "-m", "deepmd", "test", "-m", "best.pt", "-s", "other")
    theirs = float(re.search(r"Force +RMSE\s*: (\S+)", printed)[1])
    assert errors[step] == pytest.approx(theirs, rel=1e-5)

    command(muond, "job", "input.json", "next.json", "--init-model", "model.pt")
    assert best.exists() and not (muond.folder / "input_v2_compat.json").exists()


def test_the_best_average_has_the_error_that_dp_test_gives_it(muond):
    keys = {"training.validation_data": {"systems": ["other"], "batch_size": 2}}
    keys |= {"training.enable_ema": True, "training.ema_decay": 0.7}
    keys["validating"] = {
        "ema_full_validation": True, "validation_freq": 4, "validation_metric": "F:RMSE",
    }  # fmt: skip
    run = muond.train(job_of(muond, changed(CONFIG, keys)))
    assert run["best"]["metric"] == "val_full_rmse_f_ema" and run["warnings"] == []
    command(muond, "export", run["id"], "average.pt", "--best", "--ema")
    printed = python(muond.folder, "-m", "deepmd", "test", "-m", "average.pt", "-s", "other")
    theirs = pytest.approx(float(re.search(r"Force +RMSE\s*: (\S+)", printed)[1]), rel=1e-5)
    plain = muond.metrics(run)[run["best"]["step"] - 1]["scalars"]["val_full_rmse_f"]
    assert run["best"]["score"] == theirs and plain != theirs


def test_the_steps_are_those_of_dp_train(muond):
    """With one frame both see the same batches. Upstream's Newton-Schulz is in 16 bits."""
    keys = {"model.descriptor.random_gamma": False, "training.disp_freq": 1}
    keys["training.change_bias_after_training"] = True
    rates = {"loss.start_pref_f": 10, "learning_rate.warmup_steps": 2}
    run = muond.train(job_of(muond, changed(CONFIG, keys | rates), frames=1))
    python(muond.folder, "-m", "deepmd", "--pt", "train", "input.json")
    header, *lines = (line.split() for line in (muond.folder / "lcurve.out").open())
    rows = [dict(zip(header[1:], line, strict=True)) for line in lines if line[0] != "#"]
    for ours, theirs in zip(muond.metrics(run), rows, strict=True):
        # lcurve.out has three digits of an error, and two of a rate.
        assert ours["lr_muon"] == pytest.approx(float(theirs["lr"]), rel=0.05)
        assert ours["loss"] ** 0.5 == pytest.approx(float(theirs["rmse_trn"]), rel=0.01)
    assert float(rows[-1]["rmse_f_trn"]) < 0.95 * float(rows[0]["rmse_f_trn"])

    command(muond, "export", run["id"], "ours.pt")
    ours, theirs = (torch.load(muond.folder / n)["model"] for n in ("ours.pt", "model.ckpt.pt"))
    assert ours.keys() == theirs.keys()
    assert ours["_extra_state"]["model_params"] == theirs["_extra_state"]["model_params"]
    # The fitted bias cancels the one frame's error in energy. An earlier step keeps the first bias,
    # also when it is taken because the last is damaged.
    shard = next(Path(run["checkpoints"][-1]["path"]).glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-4] + b"rot!")
    assert "exported step 10" in command(muond, "export", run["id"], "earlier.pt")
    errors = [energy_error(muond.folder, n) for n in ("ours.pt", "model.ckpt.pt", "earlier.pt")]
    assert max(errors[:2]) < errors[2] / 100


def test_branches_take_turns_and_share_their_descriptor(muond):
    run = muond.train(
        job_of(muond, two_tasks(changed(CONFIG, {"training.change_bias_after_training": True})))
    )
    turns = [{key.split("/")[0] for key in row["scalars"]} for row in muond.metrics(run)]
    assert {"first"} in turns and {"second"} in turns
    manifest = checkpoints.manifest(run["checkpoints"][-1])
    for parameter in manifest["parameters"]:
        branch = parameter["name"].split(".")[1]
        is_shared = ".descriptor." in parameter["name"]
        assert parameter["updates"] == (12 if is_shared else turns.count({branch}))
    command(muond, "export", run["id"], "model.pt")
    python(muond.folder, "-m", "deepmd", "test", "-m", "model.pt", "-s", "other", "--head=second")


def test_another_optimizer_is_refused(muond):
    prepare(muond.folder, changed(CONFIG, {"optimizer": {"type": "Adam"}}))
    refusal = command(muond, "job", "input.json", "job.json", status=1)
    assert "optimizer.type is Adam; the daemon takes HybridMuon" in refusal
    assert not (muond.folder / "job.json").exists()
