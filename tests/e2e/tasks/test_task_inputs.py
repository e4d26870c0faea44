"""A task's samples and code stay those that it was submitted with."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest

from support.daemon import changed, is_running
from support.tasks import task_job

TASK = """
import json, os, pathlib, time, torch, muond

HERE = pathlib.Path(__file__).parent

def loss(net, batch):
    muond.log(label=batch.mean(), **{f"at_{muond.step().number}": 1})
    if muond.step().number == 4 and (HERE / "crash").exists():
        (HERE / "crash").unlink()
        if (child := os.fork()) == 0:
            os.setsid()
            time.sleep(600)
            os._exit(0)
        (HERE / "child").write_text(str(child))
        os.abort()
    return net(batch).square().mean()

def build():
    if (HERE / "edit").exists():
        with open(__file__, "a") as file:
            file.write("# saved again")
    samples = torch.tensor(json.loads((HERE / "labels.json").read_text()))[:, None].float()
    return muond.Task(torch.nn.Linear(1, 1), samples, loss=loss)
"""
LABELS = [0] * 100 + [1] * 100


@pytest.fixture
def job(tmp_path):
    (tmp_path / "sorted.py").write_text(TASK)
    (tmp_path / "labels.json").write_text(json.dumps(LABELS))
    return {
        "model": {"type": "python", "entry": f"{tmp_path}/sorted.py:build"},
        "data": {"validation_fraction": 0.2},
        "training": {"steps": 4, "batch_size": 4, "eval_every": 1},
        "resources": {"device": "cpu"},
    }


def test_other_samples_are_refused_and_validation_is_of_all_classes(muond, tmp_path, job):
    run = muond.train(job, "--until=1")
    assert 0.3 <= run["scalars"]["val_label"] <= 0.7
    (tmp_path / "labels.json").write_text(json.dumps([*LABELS[:99], 1, 0, *LABELS[101:]]))
    for command in ("resume", "eval"):
        assert "gives other samples" in muond.ctl(command, run["id"], status=2).stderr


@pytest.mark.slow
def test_a_crash_leaves_no_lock_with_a_child_and_costs_no_column(muond, tmp_path, job):
    (tmp_path / "crash").touch()
    try:
        run = muond.train(changed(job, {"resources.stall_seconds": 30, "checkpoint.every": 2}))
        assert run["state"] == "succeeded" and is_running((tmp_path / "child").read_text())
        header = muond.ctl("metrics", run["id"], "--format=csv").stdout.splitlines()[0]
        assert {f"at_{step}" for step in range(1, 5)} < set(header.split(","))
    finally:
        os.kill(int((tmp_path / "child").read_text()), signal.SIGKILL)


@pytest.mark.slow
def test_a_sweep_has_one_version_of_its_code(muond, tmp_path, job):
    (tmp_path / "edit").touch()
    ids = muond.ctl("sweep", muond.write(job), "--seeds=1,2", "--no-wait").stdout.split()
    folders = [muond.json("wait", run_id)["run_dir"] for run_id in ids]
    first, second = (Path(folder, "code/sorted.py").read_text() for folder in folders)
    assert first == second != (tmp_path / "sorted.py").read_text()


def test_a_contrastive_loss_sees_the_whole_batch(muond, tmp_path):
    lines = """
    def loss(net, batch):
        muond.log(seen=len(batch[0]))
        return -(net(batch[0])[:, None] * batch[1]).log_softmax(1).diagonal().mean()
    """
    keys = {"training.batch_size": 24, "training.micro_batch_size": None, "resources.ranks": 2}
    run = muond.train(task_job(tmp_path, lines, keys))
    assert run["scalars"]["seen"] == 24
    assert ["training.micro_batch_size" in warning for warning in run["warnings"]] == [True]
    # These are the lanes that micro-batches of the default size would have.
    with_lanes = muond.write(task_job(tmp_path, lines, keys | {"training.lanes": 3}))
    assert "training.lanes: needs" in muond.ctl("plan", with_lanes, status=2).stderr
    plan = muond.ctl("plan", muond.write(task_job(tmp_path, "", keys))).stdout
    assert "8 samples at a time, since the loss is a mean over independent samples" in plan


@pytest.mark.slow
def test_source_that_is_only_read_is_data(muond, tmp_path):
    (tmp_path / "corpus").mkdir()
    (tmp_path / "corpus/sample.py").write_text("N = 1")
    lines = """
    import pathlib
    texts = [path.read_text() for path in pathlib.Path("corpus").iterdir()]
    """
    run = muond.train(task_job(tmp_path, lines))
    assert [path.name for path in Path(run["run_dir"], "code").rglob("*.py")] == ["mine.py"]


@pytest.mark.parametrize("entry", ["mine.py", "mine"])
def test_a_resume_names_the_copy_of_its_code_that_has_gone(muond, tmp_path, entry):
    job = task_job(tmp_path, keys={"model.entry": f"{tmp_path}/{entry}:build"})
    paused = muond.train(job, "--until=2")
    shutil.rmtree(code := Path(paused["run_dir"], "code"))
    assert f"{code} has gone" in muond.ctl("resume", paused["id"], "--wait", status=1).stderr
    assert not code.exists()


def test_an_installed_entry_has_no_copy_but_resumes_and_keeps_its_tokenizer(own_muond, tmp_path):
    (installed := tmp_path / "site-packages").mkdir()
    own_muond.env["PYTHONPATH"] += f":{installed}"
    lines = """
    import pathlib
    class Tokenizer:
        def save_pretrained(self, folder):
            pathlib.Path(folder).mkdir(exist_ok=True)
            pathlib.Path(folder, "vocab.txt").write_text("word")
    def build():
        return muond.Task(Net(), samples(), loss=loss, tokenizer=Tokenizer())
    """
    paused = own_muond.train(task_job(installed, lines, {"model.entry": "mine:build"}), "--until=2")
    assert not Path(paused["run_dir"], "code").exists()
    own_muond.ctl("export", own_muond.resume(paused)["id"], tmp_path / "model")
    assert (tmp_path / "model/vocab.txt").read_text() == "word"


def test_a_packages_plug_ins_are_those_of_the_submit(muond, tmp_path):
    (tmp_path / "plugins").mkdir()
    for name, text in {"__init__": "", "one": "N = 1", "two": "N = 2"}.items():
        (tmp_path / f"plugins/{name}.py").write_text(text)
    lines = """
    import importlib, pkgutil, plugins
    plain = loss
    def loss(net, batch):
        names = [found.name for found in pkgutil.iter_modules(plugins.__path__, "plugins.")]
        muond.log(total=sum(importlib.import_module(name).N for name in names))
        return plain(net, batch)
    """
    paused = muond.train(task_job(tmp_path, lines), "--until=0")
    (tmp_path / "plugins/two.py").unlink()
    (tmp_path / "plugins/four.py").write_text("N = 4")
    assert muond.resume(paused)["scalars"]["total"] == 3


@pytest.mark.slow
def test_code_that_is_first_read_in_training_must_be_older_than_the_submit(muond, tmp_path):
    lines = """
    plain = loss
    def loss(net, batch):
        exec(open("late" + ".py").read())
        return plain(net, batch)
    """
    late, job = tmp_path / "late.py", task_job(tmp_path, lines)
    late.write_text("muond.log(n=1)")
    read = muond.train(job, "--until=1")
    unread = task_job(tmp_path, lines.replace("exec", "muond.step().number > 1 and exec"))
    paused = muond.train(unread, "--until=1")
    late.write_text("muond.log(n=2)")
    assert muond.resume(read)["scalars"]["n"] == 1
    assert (
        "late.py, which was written after"
        in muond.ctl("resume", paused["id"], "--wait", status=1).stderr
    )
