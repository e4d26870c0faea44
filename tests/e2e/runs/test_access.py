import json
import shutil
import socket
import stat
import subprocess
from pathlib import Path

import pytest

from support.daemon import TINY_JOB, Daemon, changed, processes_of
from support.network import TOKEN, free_address, listener

needs_grpcurl = pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not installed")


def grpcurl(daemon, method, request=None, token=None):
    flags = ["-d", json.dumps(request or {})] + (
        ["-H", f"authorization: Bearer {token}"] if token else []
    )
    command = ["grpcurl", "-plaintext", *flags, f"unix://{daemon.home}/muond.sock", method]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_socket_and_the_database_are_the_owners_alone(muond):
    muond.ctl("status")
    for name in ("muond.sock", "muond.db"):
        assert stat.S_IMODE((muond.home / name).stat().st_mode) == 0o600


def test_a_second_daemon_leaves_the_first_its_socket(muond):
    pid = muond.json("status")["pid"]
    second = subprocess.run(["muond"], env=muond.env, capture_output=True, text=True)
    assert second.returncode == 1 and "already serves" in second.stderr
    assert muond.json("status")["pid"] == pid


def test_the_dashboards_token_only_reads(own_muond):
    tcp = listener(own_muond.folder, free_address(), tls=False)
    own_muond.configure({"tcp": tcp})
    own_muond.start()
    run = own_muond.train(TINY_JOB, "--until=2")["id"]
    reader = {"MUOND_ADDRESS": tcp["address"], "MUOND_TOKEN_FILE": "home/dashboard.token"}
    for words in (
        "list",
        "status",
        *(f"{own} {run}" for own in ("inspect", "wait", "metrics", "logs", "explain")),
        f"explain {run} --step=1",
    ):
        assert (
            own_muond.ctl(*words.split(), env=reader).stdout == own_muond.ctl(*words.split()).stdout
        )
    job = own_muond.write(TINY_JOB)
    about_the_run = [f"{own} {run}" for own in ("resume", "fork", "cancel", "delete", "eval")]
    others = [
        "shutdown",
        "backup copy",
        "restore copy",
        f"report {run}",
        f"export {run} out",
        f"sweep {job} --seeds=1",
    ]
    others.append(f"explain {run} --step=1 --recompute")
    for words in (*about_the_run, *others, f"plan {job}", f"submit {job}"):
        assert "only reads" in own_muond.ctl(*words.split(), env=reader, status=1).stderr


@pytest.mark.parametrize("tls", [False, True])
def test_tcp_needs_the_token(own_muond, tls):
    tcp = listener(own_muond.folder, free_address(), tls)
    own_muond.configure({"tcp": tcp})
    own_muond.start()
    remote = {"MUOND_ADDRESS": tcp["address"]} | ({"MUOND_TLS_CA": tcp["tls_cert"]} if tls else {})
    for given in ({}, {"MUOND_TOKEN": TOKEN[:-1]}, {"MUOND_TOKEN": TOKEN.upper()}):
        for command in ("list", "shutdown"):
            assert "token" in own_muond.ctl(command, env=remote | given, status=1).stderr
    assert (
        "cannot reach"
        in own_muond.ctl(
            "list",
            status=1,
            env=remote
            | {
                "MUOND_TOKEN": TOKEN,
                "MUOND_TLS_CA": listener(own_muond.home, tcp["address"], True)["tls_cert"],
            },
        ).stderr
    )

    job = own_muond.write(changed(TINY_JOB, {"training.steps": 10**7}))
    run_id = own_muond.ctl(
        "submit", job, env=remote | {"MUOND_TOKEN_FILE": tcp["token_file"]}
    ).stdout.strip()
    attempt = Path(own_muond.training(run_id)["run_dir"]) / "attempt.json"
    assert stat.S_IMODE(attempt.stat().st_mode) == 0o600
    public = [
        Path(f"/proc/{pid}/{part}").read_text()
        for pid in processes_of(run_id)
        for part in ("cmdline", "environ")
    ]
    public += [(own_muond.home / "muond.log").read_text()]
    public += [own_muond.ctl(command, run_id, "--json").stdout for command in ("logs", "inspect")]
    for secret in (TOKEN, json.loads(attempt.read_text())["token"]):
        assert not any(secret in text for text in public)


def test_an_unsafe_or_busy_listener_stops_the_start(tmp_path):
    daemon = Daemon(tmp_path)
    tcp = listener(tmp_path, free_address(), tls=False)

    def refusal(config, status=2):
        daemon.configure({"tcp": config})
        return daemon.ctl("status", status=status).stderr

    assert "tcp.token_file: is missing" in refusal({"address": tcp["address"]})
    assert "needs TLS" in refusal(tcp | {"address": "0.0.0.0:7070"})
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as other:
        assert "cannot listen" in refusal(
            tcp | {"address": f"127.0.0.1:{other.getsockname()[1]}"}, 1
        )
    Path(tcp["token_file"]).write_text("short")
    assert "at least 16" in refusal(tcp)
    Path(tcp["token_file"]).chmod(0o644)
    assert "chmod 600" in refusal(tcp)


@needs_grpcurl
def test_a_generic_client_finds_health_and_the_service_by_reflection(muond):
    muond.ctl("status")
    assert json.loads(grpcurl(muond, "grpc.health.v1.Health/Check").stdout) == {"status": "SERVING"}
    assert "muond.v1.Coordinator" in grpcurl(muond, "list").stdout


@needs_grpcurl
def test_a_worker_must_prove_its_run(own_muond):
    runs = [
        own_muond.training(own_muond.submit(changed(TINY_JOB, {"training.steps": 10**7})))
        for _ in range(2)
    ]
    own, other = (
        json.loads(Path(run["run_dir"], "attempt.json").read_text())["token"] for run in runs
    )
    report = {
        "run": runs[0]["id"],
        "attempt": 1,
        "sequence": 10**9,
        "failure": {"message": "made up"},
    }
    for token in (None, other):
        assert (
            "Unauthenticated"
            in grpcurl(own_muond, "muond.v1.WorkerLink/Report", report, token).stderr
        )
    assert grpcurl(own_muond, "muond.v1.WorkerLink/Report", report, own).returncode == 0
    assert own_muond.json("wait", runs[0]["id"], status=1)["error"] == "made up"
