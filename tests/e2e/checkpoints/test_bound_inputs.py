"""A run goes on with the files that it was submitted with, or says which one differs."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import muond as package
from support import families
from support.daemon import TINY_JOB, changed

ENDLESS = changed(TINY_JOB, {"training.steps": 10**6, "checkpoint.every": 0})


def test_touching_or_copying_the_data_changes_nothing(own_muond):
    text = own_muond.folder / "text.txt"
    run_id = own_muond.submit(ENDLESS)
    own_muond.training(run_id)
    text.touch()
    own_muond.ctl("checkpoint", run_id)
    Path(shutil.copy(text, text.with_suffix(".copy"))).replace(text)
    paused = own_muond.json("pause", run_id)
    until = f"--until={paused['step'] + 2}"
    run = own_muond.resume(paused, {}, until)
    assert own_muond.trajectory(run) == own_muond.trajectory(own_muond.train(ENDLESS, until))
    assert run["warnings"] == []


@pytest.mark.parametrize("cover", ["its time is put back", "it is removed"])
def test_an_edit_during_a_run_reaches_no_checkpoint(own_muond, cover):
    path = own_muond.folder / "text.txt"
    before = path.stat()
    run_id = own_muond.submit(ENDLESS)
    own_muond.training(run_id)
    saved = own_muond.json("checkpoint", run_id)
    with path.open("r+") as text:
        text.write("EDITED")
    if cover == "it is removed":
        path.unlink()
    else:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    run = own_muond.json("wait", run_id, status=1)
    assert "text.txt was written to" in run["error"] and run["checkpoints"] == [saved]


def test_one_changed_byte_of_a_large_file_is_found(muond, tmp_path):
    path = tmp_path / "large.txt"
    with path.open("wb") as file:
        file.truncate(600 << 20)
    job = changed(TINY_JOB, {"data.train": str(path), "data.validation_fraction": None})
    run = muond.train(job, "--until=1")
    with path.open("r+b") as file:
        # Between the first two of the blocks that a sampled digest covers.
        file.seek(3 << 19)
        file.write(b"x")
    refusal = muond.ctl("resume", run["id"], status=2).stderr
    assert f"{path} (data.train) has other contents" in refusal
    fork = muond.json("fork", run["id"], "--set=data.sequence_length=8", "--until=1", "--wait")
    assert "has other contents" in fork["warnings"][0]

    record = Path(run["run_dir"]) / "inputs.pb"
    record.write_bytes(record.read_bytes().replace(b"large", b"lorge"))
    assert "inputs.pb is damaged" in muond.ctl("resume", run["id"], status=1).stderr


def test_a_checkpoint_of_another_experiment_is_refused(muond):
    other = muond.train(changed(TINY_JOB, {"training.muon.lr": 0.01}), "--until=4")
    run = muond.train(TINY_JOB, "--until=2")
    shutil.copytree(other["checkpoints"][0]["path"], f"{run['run_dir']}/checkpoints/step-00000004")
    assert "step-00000004 is the checkpoint of another job" in muond.resume(run, status=1)["error"]


@pytest.fixture
def pretrained(tmp_path):
    plain = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}, "pad_token_id": None}
    return families.job_for(
        families.random_model("llama", **plain), tmp_path, {"training.steps": 4}
    )


def test_an_edited_config_is_refused_by_key(muond, pretrained):
    run = muond.train(pretrained, "--until=2")
    path = Path(pretrained["model"]["from"]) / "config.json"
    config = json.loads(path.read_text())
    scaled = {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}
    for command, edit, key in [
        ("resume", {"pad_token_id": 3}, "pad_token_id"),
        ("resume", {"rope_parameters": scaled}, "rope_scaling"),
        ("fork", {"rope_parameters": {"rope_type": "default", "rope_theta": 5.0}}, "rope_theta"),
    ]:
        path.write_text(json.dumps(config | edit))
        assert f"would change model.{key};" in muond.ctl(command, run["id"], status=2).stderr
    forked = muond.json("fork", run["id"], f"--set=model.from={path.parent}", "--wait")
    assert muond.json("inspect", forked["id"])["job"]["model"]["rope_theta"] == 5


def test_an_export_does_not_replace_its_runs_input(muond, pretrained, tmp_path):
    base = Path(pretrained["model"]["from"])
    (tmp_path / "store").mkdir()
    stored = (base / "model.safetensors").rename(tmp_path / "store/model.safetensors")
    (base / "model.safetensors").symlink_to(stored)
    run = muond.train(pretrained)
    before = (base / "model.safetensors").read_bytes()
    (tmp_path / "link").symlink_to(base)
    for target in (base, tmp_path / "link", stored.parent):
        assert f"reads {base}" in muond.ctl("export", run["id"], target, "--force", status=1).stderr
    assert (base / "model.safetensors").read_bytes() == before


def test_a_pipe_or_a_deep_index_in_a_models_folder_is_refused(muond, pretrained):
    folder = Path(pretrained["model"]["from"])
    (folder / "model.safetensors").unlink()
    deep = '{"weight_map": ' + "[" * 10**6 + "]" * 10**6 + "}"
    (folder / "model.safetensors.index.json").write_text(deep)
    assert "nested more than 64 deep" in muond.refusal(pretrained)
    (folder / "config.json").unlink()
    os.mkfifo(folder / "config.json")
    assert "config.json is not a regular file" in muond.refusal(pretrained)


class Tied(nn.Module):
    def __init__(self, shift):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.second.weight = self.first.weight
        self.register_buffer("order", torch.tensor([3, 1, 0, 2]))
        self.register_buffer("shift", torch.full((4,), shift), persistent=False)

    def forward(self, x):
        return (self.second(self.first(x + self.shift).tanh())[:, self.order] - x).square().mean()


@pytest.mark.slow
def test_a_modules_buffers_are_bound_and_exported(muond, tmp_path):
    x = torch.randn(64, 4)
    save_file({"x": x}, tmp_path / "x.safetensors")
    package.export(Tied(0.5), [x[:4]], tmp_path / "module")
    job = {
        "model": {"type": "exported", "from": str(tmp_path / "module")},
        "data": {
            "train": str(tmp_path / "x.safetensors"),
            "validation_fraction": 0.25,
            "validation_split": "end",
        },
        "training": {"steps": 4, "batch_size": 8, "eval_every": 2},
        "resources": {"device": "cpu"},
    }
    run = muond.train(job, "--until=2")
    package.export(Tied(0.25), [x[:4]], tmp_path / "module")
    for command in ("resume", "fork"):
        refusal = muond.ctl(command, run["id"], status=2).stderr
        assert "buffers.safetensors (model.from) has other contents" in refusal

    shutil.rmtree(tmp_path / "module")
    muond.ctl("export", run["id"], tmp_path / "trained")
    model = Tied(0.5)
    model.order.zero_()
    model.load_state_dict(load_file(tmp_path / "trained/model.safetensors"), strict=True)
    assert model(x[-16:]).item() == pytest.approx(run["val_loss"], rel=1e-5)
