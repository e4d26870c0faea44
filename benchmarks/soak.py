"""Kills, freezes and failing file calls at random. The run is then held against a clean one.

With --hosts, the ranks are in that many network namespaces, which are also cut off, lost and
brought back. That needs root.
"""

import argparse
import contextlib
import errno
import os
import random
import signal
import statistics
import time
from collections import Counter
from pathlib import Path

import yaml

from support.daemon import ROOT, TINY_JOB, changed, eventually, processes_of, temporary_daemon
from support.faults import ERRORS, with_faults
from support.network import Hosts

STALL_SECONDS = 1
MOST_IN_A_BURST = 30
BLOWS = [
    (victim, blow)
    for victim in ("rank", "launcher", "daemon")
    for blow in (signal.SIGKILL, signal.SIGSTOP)
]


def command_of(pid):
    with contextlib.suppress(OSError), open(f"/proc/{pid}/comm") as file:
        return file.read().strip()


def attempts_ended(run):
    return run["restarts"], run["setbacks"]


def strike(daemon, run_id, victim, blow, draw):
    """Returns whether there was anything to hit."""
    if victim == "daemon":
        if blow == signal.SIGKILL:
            daemon.kill()
            return True
        pid = daemon.json("status")["pid"]
        os.kill(pid, blow)
        time.sleep(draw.uniform(0, 1.5 * STALL_SECONDS))
        os.kill(pid, signal.SIGCONT)
        return True
    targets = [
        pid
        for pid in processes_of(run_id)
        if (command_of(pid) == "muon-worker") == (victim == "rank")
    ]
    with contextlib.suppress(ProcessLookupError, IndexError):
        os.kill(draw.choice(targets), blow)
        return True
    return False


def fail_file_calls(control, draw):
    """Fails one of the next calls of the daemon or a rank, or then all calls for a while."""
    error, seconds = draw.choice(ERRORS), draw.choice([0, 0, 0, draw.uniform(0.1, 1.5)])
    before = control.failures
    control.fail(draw.choice(["muond ", "muon-worker "]), getattr(errno, error),
                 draw.randint(1, 60), seconds)  # fmt: skip
    eventually(lambda: control.failures > before)
    time.sleep(seconds)
    control.heal()
    return f"{error} {'for a while' if seconds else 'once'}"


def soak(daemon, faults, seed):
    draw, control = random.Random(seed), with_faults(daemon)
    job = changed(
        TINY_JOB,
        {
            "training.steps": 10**6,
            "checkpoint.every": 7,
            "resources.ranks": 2,
            "resources.stall_seconds": STALL_SECONDS,
            "resources.max_restarts": 10 * faults,
        },
    )
    # Fewer steps, for the clean run to repeat.
    control.step_microseconds = 10_000
    run_id = daemon.submit(job)
    dealt = Counter()
    while dealt.total() < faults:
        if draw.random() < 0.7:
            daemon.training(run_id)
            dealt[fail_file_calls(control, draw)] += 1
            continue
        victim, blow = draw.choice(BLOWS)
        # A freeze during start-up is found only after 30 s, so only kills come then.
        if blow == signal.SIGSTOP or draw.random() < 0.6:
            daemon.training(run_id, daemon.json("inspect", run_id)["step"])
        time.sleep(draw.uniform(0, 0.2))
        attempts = attempts_ended(daemon.json("inspect", run_id))
        if strike(daemon, run_id, victim, blow, draw):
            dealt[f"{victim} {blow.name}"] += 1
            if victim != "daemon":
                daemon.when(run_id, lambda run, before=attempts: attempts_ended(run) != before)
        if draw.random() < 0.1:
            daemon.ctl("pause", run_id)
            layout, weights = draw.choice(["owner", "rows"]), draw.choice(["replicated", "sharded"])
            daemon.ctl(
                "resume",
                run_id,
                f"--set=resources.ranks={draw.randint(1, 3)}",
                f"--set=resources={{layout: {layout}, weights: {weights}}}",
            )

    control.step_microseconds = 0
    hold_against_a_clean_run(daemon, job, run_id, dealt)


def lose_host(hosts, host, run_id):
    """As a power cut does: the link goes, and then all that the run has there."""
    hosts.set_link(host, "down")
    namespace = os.stat(f"/run/netns/{hosts.names[host]}").st_ino
    for pid in processes_of(run_id):
        with contextlib.suppress(OSError):
            if os.stat(f"/proc/{pid}/ns/net").st_ino == namespace:
                os.kill(pid, signal.SIGKILL)


def soak_hosts(daemon, hosts, faults, seed):
    """Faults come in bursts, so most meet a run that is starting, shrinking or growing."""
    draw, count = random.Random(seed), len(hosts.names)
    daemon.configure(hosts.config(daemon.folder, cpus=1))
    daemon.start(prefix=hosts.inside(0))
    keys = {"ranks": count, "min_ranks": 1, "stall_seconds": STALL_SECONDS, "device": "cpu"}
    keys["max_restarts"] = 10 * faults
    job = changed(TINY_JOB, {"training.steps": 10**6, "checkpoint.every": 7, "resources": keys})
    run_id, dealt, sizes, down = daemon.submit(job), Counter(), Counter(), set()

    def deal():
        host = draw.randrange(1, count)
        kind = draw.choice(["host lost", "link cut", "link flapped", "rank", "launcher", "daemon"])
        if kind in ("rank", "launcher", "daemon"):
            dealt[f"{kind} killed"] += strike(daemon, run_id, kind, signal.SIGKILL, draw)
            if kind == "daemon":
                daemon.start(prefix=hosts.inside(0))
        elif host in down:
            down.remove(host)
            hosts.set_link(host, "up")
        else:
            dealt[kind] += 1
            lose_host(hosts, host, run_id) if kind == "host lost" else hosts.set_link(host, "down")
            if kind == "link flapped":
                time.sleep(draw.uniform(0, 0.3))
                hosts.set_link(host, "up")
            else:
                down.add(host)

    while dealt.total() < faults:
        live = daemon.training(run_id, daemon.json("inspect", run_id)["step"])
        sizes[len(live["workers"])] += 1
        print(f"{dealt.total()} faults; step {live['step']}", flush=True)
        for _ in range(draw.randint(1, MOST_IN_A_BURST)):
            deal()
            time.sleep(draw.uniform(0, 0.2))
    for host in down:
        hosts.set_link(host, "up")
    daemon.when(run_id, lambda run: len(run["workers"]) == count and run["state"] == "running")
    growths = (daemon.home / "muond.log").read_text().count("to take more ranks")
    print(f"between bursts it trained on these rank counts: {dict(sizes)}; it grew {growths} times")
    assert len(sizes) > 1, "the run never shrank"
    hold_against_a_clean_run(daemon, job, run_id, dealt)


def hold_against_a_clean_run(daemon, job, run_id, dealt):
    paused = daemon.json("pause", run_id)
    until = f"--until={paused['step'] + 10}"
    run = daemon.resume(paused, {}, until)
    clean = daemon.train(changed(job, {"resources.ranks": 1, "checkpoint.every": 0}), until)
    assert daemon.trajectory(run) == daemon.trajectory(clean), "the run differs from a clean one"
    assert not processes_of(run_id), "a process was left"
    print(
        f"{dict(dealt)}\n{run['restarts']} restarts; step {run['step']} has the clean run's "
        "fingerprint and metrics"
    )


def recovery_and_saving(daemon):
    job = yaml.safe_load((ROOT / "configs/shakespeare.yaml").read_text())
    run_id = daemon.submit(
        changed(job, {"data.train": "text.txt", "checkpoint.every": 3, "resources.device": "cpu"})
    )
    seconds = []
    for restarts in range(1, 6):
        live = daemon.training(run_id, 6 * restarts)
        start = time.perf_counter()
        os.kill(live["workers"][restarts % 2]["pid"], signal.SIGKILL)
        log = f"{live['run_dir']}/worker.log"
        # An attempt logs its first step.
        eventually(
            lambda log=log, restarts=restarts: (
                "loss" in "".join(Path(log).read_text().split("training from")[restarts + 1 :])
            )
        )
        seconds.append(time.perf_counter() - start)
    rows = daemon.metrics(daemon.json("pause", run_id))
    print(
        f"demo model: {statistics.median(seconds):.1f} s from a rank's death to the next finished "
        f"step (at most {max(seconds):.1f} s)"
    )
    print(
        f"a save holds training up for at most {max(row['checkpoint_ms'] for row in rows):.0f} ms; "
        f"a step takes {statistics.median(row['step_ms'] for row in rows):.0f} ms"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000, help="with 0, only the timings")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--hosts", type=int)
    arguments = parser.parse_args()
    if arguments.hosts:
        with Hosts(arguments.hosts) as hosts, temporary_daemon() as daemon:
            soak_hosts(daemon, hosts, arguments.faults, arguments.seed)
    else:
        with temporary_daemon() as daemon:
            if arguments.faults > 0:
                soak(daemon, arguments.faults, arguments.seed)
            recovery_and_saving(daemon)
