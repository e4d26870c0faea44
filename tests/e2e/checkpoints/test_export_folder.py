"""An export appears whole or not at all, and destroys nothing but an earlier export."""

import os
import signal
import subprocess

import pytest
import transformers

from support.daemon import TINY_JOB, changed
from support.families import job_for, random_model


@pytest.fixture(scope="module")
def run_id(muond):
    return muond.train(TINY_JOB)["id"]


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_a_users_files_are_refused_and_under_force_kept(muond, run_id, tmp_path):
    own = {"config.json": b"mine", "vocab.json": b"mine too", "notes/today.txt": b"and this"}
    (tmp_path / "notes").mkdir()
    for name, text in own.items():
        (tmp_path / name).write_bytes(text)
    assert "config.json, notes" in muond.ctl("export", run_id, tmp_path, status=1).stderr
    assert contents(tmp_path) == own

    told = muond.ctl("export", run_id, tmp_path, "--force", "--max-shard-size=20KB").stderr
    (aside,) = tmp_path.glob("replaced-*")
    assert str(aside) in told and contents(aside) == {name: own[name] for name in list(own)[:2]}
    muond.ctl("export", run_id, tmp_path, "--force")
    assert [*tmp_path.glob("replaced-*")] == [aside] and len([*tmp_path.glob("model*")]) == 1
    assert (tmp_path / "notes/today.txt").read_bytes() == own["notes/today.txt"]
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path).config.hidden_size == 32


def test_an_edited_file_of_an_export_is_the_users(muond, run_id, tmp_path):
    muond.ctl("export", run_id, tmp_path / "out")
    config = tmp_path / "out/config.json"
    config.write_text(config.read_text().replace("silu", "relu"))
    assert "holds config.json," in muond.ctl("export", run_id, tmp_path / "out", status=1).stderr


def test_the_working_folder_stays_the_same_folder(muond, run_id, tmp_path):
    inode = tmp_path.stat().st_ino
    for _ in range(2):
        subprocess.run(["muonctl", "export", run_id, "."], cwd=tmp_path, env=muond.env, check=True)
    assert tmp_path.stat().st_ino == inode and (tmp_path / "model.safetensors").exists()


def test_no_export_goes_over_a_finished_runs_base_or_into_the_state_folder(muond, run_id, tmp_path):
    tuned = muond.train(job_for(random_model("llama"), tmp_path, {"model.lora": {"rank": 2}}))
    for folder, cause in [(tmp_path / "model", tuned["id"]), (tuned["run_dir"], "state folder")]:
        assert cause in muond.ctl("export", run_id, folder, "--force", status=1).stderr
    moved = (tmp_path / "model").rename(tmp_path / "moved")
    words = ["export", tuned["id"], moved, f"--base={moved}", "--force"]
    assert "is the run's base" in muond.ctl(*words, status=1).stderr


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_export_leaves_the_earlier_one(muond, run_id, tmp_path, how):
    wide = {"model.vocab_size": 200_000, "model.hidden_size": 64}
    large = muond.train(changed(TINY_JOB, wide), "--until=0")["id"]
    muond.ctl("export", run_id, tmp_path / "out", "--max-shard-size=20KB")
    before = contents(tmp_path / "out")
    words = ["muonctl", "export", large, tmp_path / "out", "--max-shard-size=20KB"]
    client = subprocess.Popen(words, env=muond.env)
    while not (tmp_path / ".out.muond-export/new").exists():
        assert client.poll() is None
    client.send_signal(how)
    client.wait()
    found = contents(tmp_path / "out")
    muond.ctl("export", large, tmp_path / "whole", "--max-shard-size=20KB")
    assert found in (before, contents(tmp_path / "whole"))
    if how == signal.SIGKILL:
        muond.ctl("export", run_id, tmp_path / "out")
    assert sorted(os.listdir(tmp_path)) == ["out", "whole"]
