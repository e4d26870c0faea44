"""The daemon with 10,000 runs, 100 watchers, a stalled client, a million steps and a sweep."""

import json
import os
import signal
import sqlite3
import statistics
import struct
import subprocess
import time
import urllib.request
from contextlib import closing
from pathlib import Path

import grpc

from muond.client._connection import method_of
from muond.v1.coordinator_pb2 import ListRunsRequest, RunRequest
from support.daemon import TINY_JOB, changed, temporary_daemon

RUNS, WATCHERS, STEPS, CALLS = 10_000, 100, 1_000_000, 200


def store_copies(daemon, run):
    daemon.ctl("shutdown")
    with closing(sqlite3.connect(daemon.home / "muond.db")) as database, database:
        state, record = database.execute("SELECT state, record FROM runs").fetchone()
        ids = [f"{number * 2654435761 % 2**48:012x}" for number in range(RUNS)]
        rows = [(own, state, record.replace(run["id"].encode(), own.encode())) for own in ids]
        database.executemany("INSERT INTO runs (id, state, record) VALUES (?, ?, ?)", rows)


def lengthen(daemon, run):
    """Repeats the run's last row, with one spike."""
    line = daemon.ctl("metrics", run["id"]).stdout.splitlines()[-1].partition(",")[2]
    with (
        open(f"{run['run_dir']}/metrics.jsonl", "w") as rows,
        open(f"{run['run_dir']}/series.bin", "wb") as series,
    ):
        for step in range(1, STEPS + 1):
            rows.write(f'{{"step":{step},{line}\n')
            series.write(
                struct.pack("<q14f", step, *[99 if step == 654_321 else 1 + 1 / step] * 14)
            )


def timed(work):
    start = time.perf_counter()
    result = work()
    return 1000 * (time.perf_counter() - start), result


def main(daemon):
    finished = daemon.train(TINY_JOB)
    store_copies(daemon, finished)
    lengthen(daemon, finished)
    live = daemon.training(daemon.submit(changed(TINY_JOB, {"training.steps": 10**8})))

    def client(*words):
        return subprocess.Popen(
            ["muonctl", *words], env=daemon.env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )

    clients = [client("watch", live["id"]) for _ in range(WATCHERS)] + [
        client("metrics", finished["id"])
    ]
    try:
        clients[-1].stdout.readline()
        os.kill(clients[-1].pid, signal.SIGSTOP)
        time.sleep(3)
        channel = grpc.insecure_channel(f"unix:{daemon.home}/muond.sock")
        list_runs, get_run = method_of(channel, "ListRuns"), method_of(channel, "GetRun")
        calls = {
            "ListRuns": lambda: list_runs(ListRunsRequest()),
            "GetRun": lambda: get_run(RunRequest(run=finished["id"])),
            "muonctl list": lambda: daemon.ctl("list"),
            "muonctl inspect": lambda: daemon.ctl("inspect", live["id"]),
            "muonctl --version": lambda: daemon.ctl("--version"),
        }
        for name, call in calls.items():
            times = [timed(call)[0] for _ in range(CALLS)]
            median, worst = statistics.median(times), statistics.quantiles(times, n=100)[98]
            print(f"{name}: median {median:.0f} ms, 99th percentile {worst:.0f} ms", flush=True)
    finally:
        for own in clients:
            own.kill()
            own.wait()
    daemon.ctl("cancel", live["id"])

    page = ["metrics", finished["id"], "--after=500000", "--limit=1000"]
    print(f"1,000 rows from the middle: {timed(lambda: daemon.ctl(*page))[0]:.0f} ms")
    status = daemon.json("status")
    url = status["dashboard_url"].replace("/?", f"/api/runs/{finished['id']}/series?")
    milliseconds, series = timed(lambda: json.load(urllib.request.urlopen(url)))
    print(
        f"the charts' data: {milliseconds:.0f} ms, with the spike: "
        f"{[654_321, 99] in series['loss']}"
    )
    reader = client("metrics", finished["id"])
    milliseconds, count = timed(lambda: sum(1 for _ in reader.stdout))
    peak = next(
        line
        for line in Path(f"/proc/{status['pid']}/status").read_text().splitlines()
        if line.startswith("VmHWM")
    )
    print(
        f"streamed {count} rows in {milliseconds / 1000:.0f} s; the daemon's peak memory: "
        f"{int(peak.split()[1]) / 1000:.0f} MB"
    )
    reader.wait()


def check_sweep(daemon):
    job = daemon.write(TINY_JOB)
    alone = statistics.median(timed(lambda: daemon.ctl("plan", job))[0] for _ in range(5))
    rates = ",".join(str(n / 1000) for n in range(1, 101))
    words = ["sweep", job, f"--grid=training.muon.lr={rates}", "--seeds=0,1,2,3,4,5,6,7,8,9"]
    milliseconds, _ = timed(lambda: daemon.ctl(*words, "--no-wait"))
    print(f"a sweep of 1,000 runs is queued in {milliseconds / 1000:.1f} s,", end=" ")
    print(f"which is the time of {milliseconds / alone:.0f} single plans", flush=True)
    label = daemon.json("list")["runs"][0]["labels"]["sweep"]
    # Some have ended already, which is a refusal.
    daemon.ctl("cancel", f"--label=sweep={label}", status=None)


if __name__ == "__main__":
    with temporary_daemon() as daemon:
        check_sweep(daemon)
    with temporary_daemon() as daemon:
        main(daemon)
