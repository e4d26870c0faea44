"""Backups in a folder and in a real S3 server, and runs that outlive their machine."""

import contextlib
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from support.chats import chat_job, made_up_chats, save_tokenizer, write_jsonl
from support.daemon import ROOT, TINY_JOB, Daemon, changed, eventually, processes_of
from support.s3 import S3
from support.tasks import task_job

HOSTS = {"hosts": [{"name": "localhost", "cpus": 4, "gpus": 0}]}


class Machines(contextlib.ExitStack):
    """Each has a folder of its own, and all have one place for backups."""

    def __init__(self, folder, url, env):
        super().__init__()
        self.folder, self.url, self._env, self._daemons = folder, url, env, []
        self.callback(lambda: [daemon.close() for daemon in self._daemons])

    def new(self, follows=False):
        config = HOSTS | ({"backup": {"to": self.url}} if follows else {})
        daemon = Daemon(self.folder / f"machine-{time.monotonic_ns()}", config)
        daemon.env |= self._env
        self._daemons.append(daemon)
        return daemon

    def lose(self, daemon):
        runs = daemon.json("status")["live_runs"]
        daemon.kill()
        for run in runs:
            while pids := processes_of(run["id"]):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pids[0], signal.SIGKILL)
        self._daemons.remove(daemon)
        eventually(lambda: shutil.rmtree(daemon.folder, True) or not daemon.folder.exists())


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.slow)])
def machines(request, tmp_path):
    s3 = request.getfixturevalue("s3") if request.param == "s3" else None
    url, env = (s3.new_url(), s3.env) if s3 else (str(tmp_path / "backup"), {})
    with Machines(tmp_path, url, env) as made:
        yield made


@pytest.fixture
def in_s3(s3, tmp_path):
    with Machines(tmp_path, s3.new_url(), s3.env) as made:
        yield made


def safe_step(run):
    return max((backup["step"] or 0 for backup in run["backups"]), default=0)


def test_a_backup_copies_only_what_is_new_and_brings_the_data_back(machines, muond):
    first = machines.new()
    # One file of two parts, which two runs read.
    with (first.folder / "text.txt").open("a") as file:
        file.write(" and so on" * 1_700_000)
    unbroken = muond.train(changed(TINY_JOB, {"data.train": str(first.folder / "text.txt")}))
    job = changed(TINY_JOB, {"checkpoint": {"every": 5, "keep": 1}})
    paused, other = first.train(job, "--until=5"), first.train(job, "--until=3")
    assert 17e6 < first.json("backup", machines.url)["copied_bytes"] < 19e6
    assert first.json("backup", machines.url)["copied_bytes"] < 50_000
    first.resume(paused, {}, "--until=10")
    assert 2e5 < first.json("backup", machines.url)["copied_bytes"] < 1e6
    assert f"step 10 is safe in {machines.url}" in first.ctl("inspect", paused["id"]).stdout
    machines.lose(first)

    second = machines.new()
    restored = second.json("restore", machines.url)["runs"]
    assert [run["id"] for run in restored] == [paused["id"], other["id"]]
    assert [saved["step"] for saved in second.json("inspect", paused["id"])["checkpoints"]] == [10]
    assert second.trajectory(second.resume(paused)) == muond.trajectory(unbroken)
    assert second.json("fork", other["id"], "--wait")["fingerprint"] == unbroken["fingerprint"]
    assert len(second.json("restore", machines.url)["present"]) == 2
    assert second.json("inspect", paused["id"])["state"] == "succeeded"
    assert second.json("backup", machines.url)["copied_bytes"] < 2e6


def test_a_run_outlives_two_machines(machines, muond, long_job):
    job = changed(long_job, {"training.steps": 10**6, "resources.ranks": 1, "checkpoint.keep": 1})
    daemon, safe = machines.new(follows=True), 0
    run = daemon.submit(job)
    for _ in range(2):
        safe = safe_step(daemon.when(run, lambda now, before=safe: safe_step(now) > before))
        machines.lose(daemon)
        # A new daemon with the same config must not take the runs for deleted.
        daemon = machines.new(follows=True)
        daemon.ctl("backup", "--prune")
        (restored,) = daemon.json("restore", "--resume")["runs"]
        assert restored["step"] >= safe
        safe = restored["step"]
    daemon.training(run, past_step=safe)
    daemon.ctl("pause", run)
    paused = daemon.json("wait", run)
    unbroken = muond.train(job, f"--until={paused['step']}")
    assert daemon.trajectory(paused) == muond.trajectory(unbroken)
    assert paused["job"]["data"]["train"][0].count("/restored/") == 1
    eventually(lambda: safe_step(daemon.json("inspect", run)) == paused["step"])


def test_a_backup_that_was_emptied_is_filled_again(machines, request):
    daemon = machines.new(follows=True)
    runs = [daemon.train(TINY_JOB)["id"] for _ in range(2)]
    eventually(lambda: all(safe_step(daemon.json("inspect", run)) == 20 for run in runs))
    daemon.ctl("backup")  # After it, the daemon has nothing more to write there.
    if machines.url.startswith("s3:"):
        request.getfixturevalue("s3").files.rm(machines.url, recursive=True)
    else:
        os.rename(machines.url, machines.folder / "gone")  # The daemon may still be looking in.
    last = daemon.train(TINY_JOB)["id"]
    eventually(lambda: safe_step(daemon.json("inspect", last)) == 20)
    restored = machines.new().json("restore", machines.url)["runs"]
    assert [run["id"] for run in restored] == [*runs, last]


@pytest.mark.slow
def test_an_idle_daemon_notices_that_its_backup_has_gone(tmp_path):
    with Machines(tmp_path, str(place := tmp_path / "backup"), {}) as machines:
        daemon = machines.new(follows=True)
        runs = [daemon.train(TINY_JOB)["id"] for _ in range(2)]

        def safe_steps():
            return {safe_step(daemon.json("inspect", run)) for run in runs}

        eventually(lambda: safe_steps() == {20})
        time.sleep(2)  # For the copy of the last state, which would notice too.
        place.rename(tmp_path / "gone")
        (own := place / "scratch/thesis").mkdir(parents=True)
        eventually(lambda: safe_steps() == {0})
        eventually(lambda: "is no backup" in daemon.ctl("inspect", runs[0]).stdout)
        own.rename(place / "scratch" / runs[0])
        eventually(lambda: safe_steps() == {20})
        daemon.ctl("shutdown")
        assert [run["id"] for run in machines.new().json("restore", place)["runs"]] == runs


@pytest.mark.slow
def test_an_idle_daemon_fills_an_emptied_store_again(in_s3, s3):
    """It takes ten minutes, which is how often an idle daemon looks at a store."""
    daemon = in_s3.new(follows=True)
    run = daemon.train(TINY_JOB)["id"]
    eventually(lambda: safe_step(daemon.json("inspect", run)) == 20)
    daemon.ctl("backup")

    def stay_up(seconds):
        """A daemon that `muonctl` started exits after a minute without a request."""
        for _ in range(seconds // 10):
            time.sleep(10)
            daemon.ctl("status")

    stay_up(30)  # For the copy of the last state, which would notice too.
    s3.files.rm(in_s3.url, recursive=True)
    stay_up(30)
    assert not s3.files.find(in_s3.url)
    stay_up(540)
    eventually(lambda: s3.files.glob(f"{in_s3.url}/runs/{run}/copy-*.json"))
    other = in_s3.new()
    (restored,) = other.json("restore", in_s3.url)["runs"]
    assert (restored["id"], restored["step"]) == (run, 20)
    other.ctl("verify", run)


@pytest.mark.slow
def test_a_folder_that_goes_in_the_middle_of_a_copy_is_made_anew(tmp_path):
    job = changed(TINY_JOB, {"training.steps": 10**6, "checkpoint": {"every": 1, "keep": 3}})
    with Machines(tmp_path, str(place := tmp_path / "backup"), {}) as machines:
        daemon = machines.new(follows=True)
        run = daemon.submit(job)
        for number in range(10):
            eventually(lambda: (place / "backup.json").exists(), "a new backup")
            # A copy lasts milliseconds, so this cannot sleep.
            deadline = time.monotonic() + 60
            while len(list(place.glob(f"scratch/{run}/*"))) <= number:
                assert time.monotonic() < deadline
            place.rename(tmp_path / f"gone-{number}")
        daemon.ctl("pause", run)
        step = daemon.json("wait", run)["step"]
        eventually(lambda: safe_step(daemon.json("inspect", run)) == step)
        daemon.ctl("shutdown")
        assert machines.new().json("restore", place)["runs"][0]["step"] == step


@pytest.mark.slow
def test_an_exported_module_comes_back_with_its_compiled_code(tmp_path):
    with Machines(tmp_path, str(tmp_path / "backup"), {}) as machines:
        first = machines.new()
        shutil.copytree(
            ROOT / "examples/exported", first.folder / "own", ignore=lambda *_: ["made"]
        )
        subprocess.run([sys.executable, first.folder / "own/classifier.py"], check=True)
        flags = ["--set=training.steps=6", "--until=3", "--wait"]
        run = first.json("submit", "own/classifier.yaml", *flags)
        assert first.json("backup", machines.url)["warnings"] == []
        unbroken = first.resume(run)["fingerprint"]
        machines.lose(first)
        second = machines.new()
        second.ctl("restore", machines.url)
        assert second.resume(run)["fingerprint"] == unbroken


def test_a_daemon_that_serves_a_backup_leaves_the_copying_to_the_original(tmp_path):
    with Machines(tmp_path, str(tmp_path / "backup"), {}) as machines:
        daemon = machines.new(follows=True)
        run = daemon.train(TINY_JOB)["id"]
        eventually(lambda: safe_step(daemon.json("inspect", run)) == 20)
        daemon.ctl("shutdown")
        there = {"MUOND_HOME": machines.url}
        daemon.ctl("verify", run, env=there)
        time.sleep(0.5)
        assert "backup" not in daemon.ctl("inspect", run, env=there).stdout.split()
        daemon.ctl("shutdown", env=there)


def test_no_copy_gives_way_to_a_damaged_or_an_older_one(machines):
    first = machines.new()
    job = changed(TINY_JOB, {"checkpoint": {"every": 5, "keep": 1}})
    run = first.train(job, "--until=5")
    first.ctl("backup", machines.url)
    stale = machines.new()
    stale.ctl("restore", machines.url)
    first.resume(run, {}, "--until=10")
    first.ctl("backup", machines.url)
    assert "it has step 10" in stale.ctl("backup", machines.url, status=1).stderr

    (saved,) = first.resume(run, {}, "--until=15")["checkpoints"]
    (shard,) = Path(saved["path"]).glob("shard-*")
    shard.write_bytes(shard.read_bytes()[:-1] + b"?")
    assert "it has step 10" in first.ctl("backup", machines.url, status=1).stderr
    last = machines.new()
    last.ctl("restore", machines.url)
    assert [saved["step"] for saved in last.json("verify", run["id"])["checkpoints"]] == [10]


def test_data_can_be_left_out_and_only_deleted_runs_are_pruned(machines):
    first = machines.new()
    (first.folder / "large.txt").write_text("some words " * 200_000)
    kept = first.train(TINY_JOB, "--until=1")
    deleted = first.train(changed(TINY_JOB, {"data.train": "large.txt"}), "--until=1")
    assert first.json("backup", machines.url, "--without-data")["copied_bytes"] < 1e6
    (first.folder / "text.txt").write_text("other text " * 2000)
    assert "lacks" in (done := first.json("backup", machines.url))["warnings"][0]
    assert done["copied_bytes"] > 2e6
    first.ctl("delete", deleted["id"])
    assert first.json("backup", machines.url)["pruned_runs"] == 0
    assert first.json("backup", machines.url, "--prune")["pruned_runs"] == 1
    assert [run["id"] for run in machines.new().json("restore", machines.url)["runs"]] == [
        kept["id"]
    ]
    first.train(changed(TINY_JOB, {"data.train": "large.txt"}), "--until=0")
    assert first.json("backup", machines.url)["copied_bytes"] > 2e6


def test_a_task_gets_its_files_back_and_no_credential_is_copied(in_s3, s3):
    first = in_s3.new()
    (project := first.folder / "project").mkdir()
    (project / "parts").mkdir()
    for name in ("parts/a.txt", "shard1.txt", "../given.txt", ".env", "unused.txt"):
        (project / name).write_text("7" if name != ".env" else s3.secret)
    save_file({"x": torch.ones(1)}, first.folder / "far.safetensors")
    save_file({"x": torch.ones(1)}, project / "near.safetensors")
    lines = """
    from pathlib import Path
    from safetensors.torch import load_file
    def build(given):
        here = Path(__file__).parent
        [hidden.read_text() for hidden in here.glob(".env")]
        load_file("near" + ".safetensors"[:])
        if (far := here.parent / ("far" + ".safetensors"[:])).exists():
            load_file(far)
        files = [*(here / "parts").iterdir(), here / f"shard{1}.txt", Path(given)]
        return muond.Task(Net(), samples(sum(int(f.read_text()) for f in files)), loss=loss)
    """
    job = task_job(project, lines, {"model.args": {"given": str(first.folder / "given.txt")}})
    run = first.train(job, "--until=2")
    (warning,) = first.json("backup", in_s3.url)["warnings"]
    assert f"lacks {first.folder}/far.safetensors, which" in warning
    unbroken = first.trajectory(first.resume(run))
    in_s3.lose(first)

    second = in_s3.new()
    put_back = {Path(path).name for path in second.json("restore", in_s3.url)["put_back"]}
    assert put_back == {"mine.py", "a.txt", "shard1.txt", "given.txt", "near.safetensors"}
    assert second.trajectory(second.resume(run)) == unbroken
    for data in s3.files.cat(s3.files.find(in_s3.url)).values():
        assert s3.secret.encode() not in data


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "transformers"])
def test_a_lora_run_on_chats_needs_none_of_its_originals(machines, kind, tmp_path):
    first = machines.new()
    save_tokenizer(first.folder / "tokenizer")
    (first.folder / "chats [1]").mkdir()
    for name, seed in (("a", 0), ("b", 1)):
        chats = [{"messages": chat} for chat in made_up_chats(9, seed)]
        write_jsonl(first.folder / f"chats [1]/{name}.jsonl", chats)
    keys = {"data.tokenizer": "tokenizer", "model.lora": {"rank": 2}, "model.type": kind}
    _, job = chat_job(first.folder, first.folder / "chats [1]/*.jsonl", keys)
    run = first.train(changed(job, {"training.steps": 4}), "--until=2")
    assert first.json("backup", machines.url)["warnings"] == []
    unbroken = first.trajectory(first.resume(run))
    first.ctl("export", run["id"], tmp_path / "before")
    machines.lose(first)

    second = machines.new()
    assert second.json("restore", machines.url)["warnings"] == []
    assert any((second.home / "tokens").glob("*/conversations.chats"))
    second.ctl("eval", run["id"])
    assert second.trajectory(second.resume(run)) == unbroken
    assert second.json("fork", run["id"], "--step=2", "--wait")["fingerprint"] == unbroken[0]
    second.ctl("export", run["id"], tmp_path / "after")
    for path in (tmp_path / "before").iterdir():
        assert (tmp_path / "after" / path.name).read_bytes() == path.read_bytes(), path.name


@pytest.mark.slow
def test_listings_of_several_pages(in_s3, muond):
    first = in_s3.new()
    (first.folder / "many").mkdir()
    for number in range(1100):
        (first.folder / f"many/{number}.txt").write_text(f"this is file {number} of many. " * 3)
    run = first.train(changed(TINY_JOB, {"data.train": "many"}), "--until=5")
    first.ctl("backup", in_s3.url)
    assert first.json("backup", in_s3.url)["copied_bytes"] == 0
    unbroken = first.trajectory(first.resume(run))
    in_s3.lose(first)
    second = in_s3.new()
    second.ctl("restore", in_s3.url)
    assert second.trajectory(second.resume(run)) == unbroken


@pytest.mark.slow
def test_a_damaged_part_costs_only_its_checkpoint(in_s3, s3):
    first = in_s3.new()
    run = first.train(changed(TINY_JOB, {"checkpoint.every": 5}), "--until=10")
    first.ctl("backup", in_s3.url)
    files = s3.index_of(in_s3.url, run["id"])["files"]
    ((part,),) = (entry["parts"] for name, entry in files.items() if "10/shard" in name)
    path = f"{in_s3.url}/runs/{run['id']}/parts/{part}"
    s3.files.pipe_file(path, b"?" + s3.files.cat_file(path)[1:])
    second = in_s3.new()
    assert "step 10 is damaged" in second.ctl("restore", in_s3.url).stderr
    assert second.resume(run)["fingerprint"] == first.resume(run)["fingerprint"]


@pytest.mark.slow
def test_places_that_are_refused(in_s3, s3):
    daemon = in_s3.new()
    s3.files.pipe_file(f"{in_s3.url}/mine/files/notes.txt", b"mine")
    s3.files.pipe_file(f"{in_s3.url}/later/store.json", json.dumps({"format_version": 99}).encode())
    for words, status, message in [
        (["backup"], 2, "backup.to"),
        (["backup", f"{in_s3.url}/mine"], 1, "is no backup"),
        (["backup", daemon.folder], 1, "is no backup"),
        (["backup", "s3://me:sec/ret@bucket/x"], 2, "password"),
        (["backup", "nothing://bucket/x"], 1, "nothing"),
        (["restore", f"{in_s3.url}/later"], 1, "upgrade muond"),
        (["restore", f"{in_s3.url}/none"], 1, "there is no run"),
        (["restore", "none"], 1, "there is no backup"),
    ]:
        said = daemon.ctl(*words, status=status).stderr
        assert message in said and "sec/ret" not in said, said


@pytest.mark.slow
def test_two_hundred_kills_of_the_server_and_the_daemon(tmp_path):
    """Each comes at a random moment of an upload. MUOND_KILLS sets another number."""
    (tmp_path / "s3").mkdir()
    s3, draw = S3(tmp_path / "s3"), random.Random(0)
    # A shard has two parts. Long steps keep the metrics short, which each copy sends again.
    keys = {"model.hidden_size": 256, "model.intermediate_size": 1280, "training.batch_size": 32}
    keys |= {"training.steps": 10**6, "training.optimizer": "adamw", "training.muon": None}
    job = changed(TINY_JOB, keys | {"checkpoint": {"every": 3, "keep": 2}})
    with contextlib.ExitStack() as stack:
        stack.callback(s3.close)
        machines = stack.enter_context(Machines(tmp_path, s3.new_url(), s3.env))
        daemon, url = machines.new(follows=True), machines.url
        run, newest, cut_short, checked = daemon.submit(job), 0, 0, set()
        daemon.when(run, safe_step)

        def parts():
            return {Path(path).name for path in s3.files.ls(f"{url}/runs/{run}/parts")}

        kills = int(os.environ.get("MUOND_KILLS", 200))
        for number in range(kills):
            before = parts()
            told = safe_step(daemon.json("inspect", run))
            eventually(lambda before=before: parts() - before, "an upload")
            time.sleep(draw.uniform(0, 0.6))
            if number % 2:
                daemon.kill()
            else:
                s3.kill()
                s3.start()
                checked.clear()
            index, named = s3.whole_index(url, run, checked)
            assert int(index["copy"]["step"]) >= max(newest, told)
            newest = int(index["copy"]["step"])
            cut_short += bool(parts() - named)
        print(f"{cut_short} of {kills} kills cut a copy short; the backup reached step {newest}")
        assert cut_short > kills / 4

        daemon.when(run, lambda now: safe_step(now) > newest)
        last = machines.new()
        (restored,) = last.json("restore", url)["runs"]
        last.ctl("verify", run)
        daemon.ctl("pause", run)
        fingerprint, unbroken = daemon.trajectory(daemon.json("wait", run))
        # The run itself was never stopped, so its own later rows are those of an unbroken one.
        resumed = last.resume(restored, {}, f"--until={unbroken[-1][0]}")
        assert last.trajectory(resumed) == (fingerprint, unbroken)


@pytest.mark.slow
def test_a_backup_catches_up_after_its_server_was_dead(tmp_path):
    (tmp_path / "s3").mkdir()
    s3 = S3(tmp_path / "s3")
    with contextlib.ExitStack() as stack:
        stack.callback(s3.close)
        daemon = stack.enter_context(Machines(tmp_path, s3.new_url(), s3.env)).new(follows=True)
        s3.kill()
        run = daemon.train(TINY_JOB)["id"]
        eventually(lambda: "Could not connect" in daemon.ctl("inspect", run).stdout)
        s3.start()
        eventually(lambda: safe_step(daemon.json("inspect", run)) == 20)
        assert not any("backup" in line for line in daemon.json("inspect", run)["warnings"])
