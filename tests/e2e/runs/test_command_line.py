import csv
import io
import json
import os
import pty
import re
import signal
import subprocess

import pytest

from support.daemon import TINY_JOB, changed, eventually, is_running

HOSTILE = "../../$(touch pwned); `touch pwned` \x1b[2J é"


@pytest.fixture(scope="module")
def run(muond):
    return muond.train(
        changed(TINY_JOB, {"name": HOSTILE, "labels": {"team": HOSTILE, "a.b": "c"}})
    )


def test_a_jobs_text_stays_text(muond, run):
    assert run["name"] == HOSTILE
    assert run["run_dir"] == str(muond.home / "runs" / run["id"])
    assert not list(muond.folder.parent.rglob("pwned")) and not os.path.exists("/pwned")
    for command in (["list"], ["inspect", run["id"]]):
        assert "\x1b" not in muond.ctl(*command).stdout


def test_list_filters_by_label_and_state(muond, run):
    def ids(*flags):
        return [found["id"] for found in muond.json("list", *flags)["runs"]]

    assert ids("--label", f"team={HOSTILE}", "--label", "a.b=c", "--state=succeeded") == [run["id"]]
    assert ids("--label", "a.b=c", "--state=paused") == ids("--label", "a.b=' OR 1=1 --") == []


def test_inspect_shows_every_resolved_value(muond, run):
    assert muond.json("inspect", run["id"][:9])["id"] == run["id"]
    muon = run["job"]["training"]["muon"]
    assert (muon["preset"], muon["momentum"], muon["weight_decay"], muon["ns_steps"]) == (
        "torch",
        0.95,
        0.1,
        5,
    )
    assert "training.muon.adjust_lr_fn" in muond.ctl("inspect", run["id"]).stdout
    assert muond.json("plan", f"{run['run_dir']}/job.json")["job"] == run["job"]


def test_csv_and_json_lines_agree_to_the_last_digit(muond, run):
    rows = muond.metrics(run)
    # A table has a column for each of a task's scalars, and this run has none.
    flat = [{key: value for key, value in row.items() if key != "scalars"} for row in rows]
    table = csv.DictReader(io.StringIO(muond.ctl("metrics", run["id"], "--format=csv").stdout))
    assert [{key: json.loads(cell or "null") for key, cell in row.items()} for row in table] == flat
    assert [row["val_loss"] for row in rows] == [None] * 19 + [run["val_loss"]]
    page = muond.ctl("metrics", run["id"], "--after=17", "--limit=2").stdout
    assert [json.loads(line) for line in page.splitlines()] == rows[17:19]


def test_followers_get_each_step_once_though_the_daemon_dies(own_muond, long_job):
    run_id = own_muond.submit(long_job)
    follower = subprocess.Popen(
        ["muonctl", "metrics", run_id, "--follow"], env=own_muond.env, stdout=subprocess.PIPE
    )
    lines = [follower.stdout.readline()]
    own_muond.kill()
    lines += follower.stdout.readlines()
    assert follower.wait() == 0
    assert [json.loads(line)["step"] for line in lines] == list(range(1, 401))


def test_a_terminal_gets_a_bar_and_ctrl_c_only_detaches(muond):
    run_id = muond.submit(changed(TINY_JOB, {"training.steps": 10**7}))
    reader, terminal = pty.openpty()
    # A shell's background job ignores SIGINT, and would hand that down.
    command = ["env", "--default-signal=INT", "TERM=xterm", "muonctl", "watch", run_id]
    watcher = subprocess.Popen(command, env=muond.env, stderr=terminal)
    shown = b""
    while b" left" not in shown:
        shown += os.read(reader, 1000)
    watcher.send_signal(signal.SIGINT)
    watcher.wait(timeout=60)
    assert all(word in shown for word in (b"\r", b"loss", b"lr_muon", b"lr_adamw", b"tokens/s"))
    assert muond.json("inspect", run_id)["state"] == "running"
    muond.ctl("cancel", run_id)
    assert muond.ctl("wait", run_id, status=1).stdout == "cancelled\n"


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ([], 2, "submit"),
        (["launch"], 2, "launch"),
        (["inspect"], 2, "RUN"),
        (["submit", "nowhere.yaml"], 2, "cannot read nowhere.yaml"),
        (["submit", "/dev/zero"], 2, "larger than the limit"),
        (["inspect", "zzz"], 1, "there is no run zzz"),
        (["list", "--state=done"], 2, "--state takes"),
    ],
)
def test_exit_statuses(muond, words, status, message):
    assert message in muond.ctl(*words, status=status).stderr


@pytest.mark.parametrize(
    ("keys", "line", "message"),
    [
        ({"data.train": "absent.txt"}, "train:", "data.train: there is no file at"),
        ({"training.batch_size": 4000}, "train:", "one batch takes 64001"),
        ({"model.vocab_size": 100}, "train:", "outside model.vocab_size (100)"),
        ({"training.routes": [{"match": "*.qkv", "to": "muon"}]}, "match:", "matches no parameter"),
        ({"training.routes": [{"match": "lm_head.*", "to": "muon"}]}, "match:", "one tied tensor"),
        ({"training.muon.momentun": 0.9}, "momentun:", "did you mean momentum?"),
    ],
)
def test_a_bad_job_is_refused_at_its_line_before_it_queues(muond, keys, line, message):
    path = muond.write(changed(TINY_JOB, keys | {"labels": {"bad": "job"}}))
    number = next(n for n, text in enumerate(path.read_text().splitlines(), 1) if line in text)
    refusal = muond.ctl("submit", path, status=2).stderr
    assert f"{path}:{number}: " in refusal and message in refusal
    assert muond.json("list", "--label=bad=job")["runs"] == []


def test_an_on_demand_daemon_leaves_when_idle(own_muond):
    daemon = subprocess.Popen(
        ["muond", "--idle-exit", "0.3"], env=own_muond.env, stderr=subprocess.DEVNULL
    )
    eventually(lambda: not is_running(daemon.pid))
    assert daemon.wait() == 0


def test_no_color_keeps_the_daemons_log_plain(own_muond):
    def log_on_a_terminal(variables):
        reader, terminal = pty.openpty()
        env = own_muond.env | {"TERM": "xterm"} | variables
        subprocess.run(["muond", "--idle-exit=0"], env=env, stderr=terminal, check=True)
        return os.read(reader, 10_000)

    assert b"\x1b[" in log_on_a_terminal({"NO_COLOR": ""})
    assert b"\x1b[" not in log_on_a_terminal({"NO_COLOR": "1"})


def test_every_command_has_help_with_an_example(muond):
    commands = muond.ctl("__complete", "").stdout.split()
    assert {"init", "submit", "shutdown"} < set(commands)
    for command in commands:
        assert f"Example: muonctl {command}" in muond.ctl(command, "--help").stdout
    assert muond.ctl("help", "submit").stdout == muond.ctl("submit", "--help").stdout
    assert re.fullmatch(r"muonctl \d+\.\d+\.\d+\n", muond.ctl("--version").stdout)


def test_bash_completes_commands_flags_keys_and_runs(muond, run):
    def completions(*words):
        script = (
            'eval "$(muonctl completion bash)"; COMP_LINE="muonctl $*"; COMP_POINT=${#COMP_LINE}; '
            '_muonctl; echo "${COMPREPLY[@]}"'
        )
        command = ["bash", "-c", script, "bash", *words]
        done = subprocess.run(
            command, env=muond.env, cwd=muond.folder, capture_output=True, text=True
        )
        return done.stdout.split()

    assert completions("res") == ["resume", "restore"]
    assert completions("submit", "job.yaml", "--w") == ["--wait"]
    assert completions("submit", "--set", "training.muon.nest") == ["training.muon.nesterov="]
    assert completions("submit", "--set", "training.optimizer=m") == ["muon"]
    assert completions("submit", "--set", "data.train=text.t") == ["text.txt"]
    assert completions("list", "--state", "pau") == ["pausing", "paused"]
    assert completions("resume", "--set", "name=a", run["id"][:8]) == [run["id"]]
    assert completions("export", run["id"], "") == completions("submit", "") == []


def test_init_names_the_data_from_anywhere_and_overwrites_nothing(muond):
    data = muond.folder / 'my "thèse": #1.txt'
    data.write_bytes((muond.folder / "text.txt").read_bytes())
    (muond.folder / "jobs").mkdir()
    for job in ("first.yaml", "jobs/first.yaml"):
        muond.ctl("init", job, "--data", data.name)
        assert "exists" in muond.ctl("init", job, status=1).stderr
        assert muond.json("plan", job)["job"]["data"]["train"] == [str(data)]


def test_a_step_with_leading_zeros_is_decimal(muond):
    run = muond.train(TINY_JOB, "--until=00000010")
    assert run["step"] == 10
    (row,) = muond.ctl("metrics", run["id"], "--after=09").stdout.splitlines()
    assert json.loads(row)["step"] == 10
