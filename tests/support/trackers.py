"""A real MLflow server on loopback, and a reader of what W&B writes offline."""

import contextlib
import json
import os
import signal
import struct
import subprocess
import sys
import threading
import urllib.error
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support.daemon import eventually
from support.network import free_address

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
QUIET = {"MLFLOW_DISABLE_TELEMETRY": "true", "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}


class Mlflow:
    def __init__(self, folder):
        self.address = free_address()
        host, port = self.address.split(":")
        with (folder / "log").open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "mlflow", "server", "--host", host, "--port", port,
                 "--workers=1", f"--backend-store-uri=sqlite:///{folder}/mlflow.db"],
                env=os.environ | QUIET | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"},
                cwd=folder, stdout=log, stderr=log, start_new_session=True,
            )  # fmt: skip
        eventually(self._answers, "MLflow's server")

    def _answers(self):
        assert self._process.poll() is None
        with contextlib.suppress(OSError):
            return self.call("experiments/search", {"max_results": 1})

    def close(self):
        os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def call(self, method, body=None):
        request = urllib.request.Request(
            f"http://{self.address}/api/2.0/mlflow/{method}",
            body and json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        with _DIRECT.open(request) as response:
            return json.load(response)

    def runs_of(self, run):
        experiments = self.call("experiments/search", {"max_results": 100})["experiments"]
        search = {
            "experiment_ids": [found["experiment_id"] for found in experiments],
            "filter": f"tags.`muond.id` = '{run['id']}'",
        }
        return self.call("runs/search", search).get("runs", [])

    def history(self, tracked, key):
        query = f"run_id={tracked['info']['run_id']}&metric_key={key}&max_results=25000"
        points = self.call(f"metrics/get-history?{query}").get("metrics", [])
        return sorted((int(point["step"]), point["value"]) for point in points)


def by_key(tracked, kind):
    return {item["key"]: item["value"] for item in tracked["data"][kind]}


class Relay(ThreadingHTTPServer):
    """Stands before a server. `fate(path)` says: "pass", "refuse", or "lose" the answer."""

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), _Relayed)
        self.target, self.fate = target, lambda path: "pass"
        self.address = f"127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()


class _Relayed(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if (fate := self.server.fate(self.path)) == "refuse":
            return
        request = urllib.request.Request(
            f"http://{self.server.target}{self.path}", body or None,
            {"Content-Type": "application/json"}, method=self.command,
        )  # fmt: skip
        try:
            response = _DIRECT.open(request)
        except urllib.error.HTTPError as error:
            response = error
        with response, contextlib.suppress(ConnectionError):
            answer = response.read()
            if fate == "pass":
                self.send_response(response.status)
                self.end_headers()
                self.wfile.write(answer)

    do_POST = do_GET

    def log_message(self, *_):
        pass


def wandb_records(folder):
    """The records of an offline run. Its file is a LevelDB log, after a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    (path,) = folder.glob("*.wandb")
    data, at, pending, records = path.read_bytes(), 7, b"", []
    while at < len(data):
        if (left := -at % 32768) and left < 7:
            at += left
            continue
        length, kind = struct.unpack_from("<HB", data, at + 4)
        pending, at = pending + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):
            records.append(Record.FromString(pending))
            pending = b""
    return records


def wandb_items(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}
