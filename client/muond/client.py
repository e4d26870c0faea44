"""A client of the daemon's gRPC service."""

import contextlib
import ipaddress
import json
import os
import shutil
import subprocess
import sys
import uuid
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import grpc

from muond._home import home
from muond._programs import FOLDER, environment
from muond.errors import MuondError
from muond.v1 import coordinator_pb2 as messages
from muond.v1.coordinator_pb2_grpc import CoordinatorStub
from muond.v1.plan_pb2 import Plan
from muond.v1.run_pb2 import Run, StepMetrics

Job = str | os.PathLike[str] | Mapping[str, Any]

_CHANNEL_OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", 256 << 20)]


def _is_local(address: str) -> bool:
    host = address.rpartition(":")[0].strip("[]")
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost" or address.startswith("unix:")


def _as_json(value: object) -> str:
    return json.dumps(value, default=os.fspath, ensure_ascii=False)


def _overrides(settings: Mapping[str, Any] | None) -> messages.Overrides:
    assignments = [f"{key}={_as_json(value)}" for key, value in (settings or {}).items()]
    python = shutil.which("python") or shutil.which("python3") or sys.executable
    return messages.Overrides(
        set=assignments, directory=os.getcwd(), python=os.path.abspath(python)
    )


def _source(job: Job, settings: Mapping[str, Any] | None) -> messages.JobSource:
    path = Path("job" if isinstance(job, Mapping) else job).absolute()
    text = _as_json(job) if isinstance(job, Mapping) else path.read_text(encoding="utf-8")
    given = _overrides(settings)
    return messages.JobSource(yaml=text, path=str(path), overrides=given, python=given.python)


def _id(run: Run | str) -> str:
    return run if isinstance(run, str) else run.id


class Client:
    """Finds the daemon as muonctl does, from the same variables, unless it is given an `address`.

    A job is a file's path or a dict. `set` has dotted keys, as `--set` does. Each call returns the
    service's own messages, and raises `MuondError`.
    """

    def __init__(
        self, address: str | None = None, token: str | None = None, tls_ca: str | None = None
    ) -> None:
        self._address = address or os.environ.get("MUOND_ADDRESS")
        self._tls_ca = tls_ca or os.environ.get("MUOND_TLS_CA")
        token = token or os.environ.get("MUOND_TOKEN")
        if not token and (token_file := os.environ.get("MUOND_TOKEN_FILE")):
            token = Path(token_file).read_text().strip()
        self._metadata = [("authorization", f"Bearer {token}")] if token else []

    def submit(
        self,
        job: Job,
        set: Mapping[str, Any] | None = None,
        until: int | None = None,
        request_id: str | None = None,
    ) -> Run:
        request = messages.SubmitRunRequest(
            job=_source(job, set), until_step=until, request_id=request_id or uuid.uuid4().hex
        )
        return self._run("SubmitRun", request)

    def plan(self, job: Job, set: Mapping[str, Any] | None = None) -> Plan:
        with self._connect() as stub:
            plan: Plan = stub.PlanJob(_source(job, set), metadata=self._metadata)
        return plan

    def resume(
        self, run: Run | str, set: Mapping[str, Any] | None = None, until: int | None = None
    ) -> Run:
        return self._run(
            "ResumeRun",
            messages.ResumeRunRequest(run=_id(run), overrides=_overrides(set), until_step=until),
        )

    def fork(
        self, run: Run | str, set: Mapping[str, Any] | None = None, step: int | None = None
    ) -> Run:
        return self._run(
            "ForkRun", messages.ForkRunRequest(run=_id(run), overrides=_overrides(set), step=step)
        )

    def get(self, run: Run | str) -> Run:
        return self._run("GetRun", messages.RunRequest(run=_id(run)))

    def pause(self, run: Run | str) -> Run:
        return self.wait(self._run("PauseRun", messages.RunRequest(run=_id(run))))

    def cancel(self, run: Run | str) -> Run:
        return self._run("CancelRun", messages.RunRequest(run=_id(run)))

    def watch(self, run: Run | str) -> Iterator[Run]:
        """The run as it changes, until it ends or pauses."""
        with self._connect() as stub:
            yield from stub.WatchRun(messages.RunRequest(run=_id(run)), metadata=self._metadata)

    def wait(self, run: Run | str) -> Run:
        """The run once it has ended or paused. Look at its `state`: a failed run raises nothing."""
        for last in self.watch(run):  # noqa: B007
            pass
        return last

    def metrics(
        self, run: Run | str, after: int = 0, follow: bool = False
    ) -> Iterator[StepMetrics]:
        request = messages.ReadMetricsRequest(run=_id(run), after_step=after, follow=follow)
        with self._connect() as stub:
            for page in stub.ReadMetrics(request, metadata=self._metadata):
                for line in page.damaged:
                    warnings.warn(line, stacklevel=2)
                yield from page.rows

    def _run(self, method: str, request: object) -> Run:
        with self._connect() as stub:
            run: Run = getattr(stub, method)(request, metadata=self._metadata)
        return run

    @contextlib.contextmanager
    def _connect(self) -> Iterator[Any]:
        with contextlib.ExitStack() as stack:
            address = self._address
            if not address:
                _start_daemon()
                # Through a descriptor, since a socket's path holds only 107 bytes.
                folder = os.open(home(), os.O_PATH)
                stack.callback(os.close, folder)
                address = f"unix:/proc/self/fd/{folder}/muond.sock"
            if address.startswith("unix:") or (_is_local(address) and not self._tls_ca):
                channel = grpc.insecure_channel(address, _CHANNEL_OPTIONS)
            else:
                roots = Path(self._tls_ca).read_bytes() if self._tls_ca else None
                channel = grpc.secure_channel(
                    address, grpc.ssl_channel_credentials(roots), _CHANNEL_OPTIONS
                )
            try:
                yield CoordinatorStub(stack.enter_context(channel))
            except grpc.RpcError as error:
                raise MuondError(error.code().name, error.details() or "") from None


def _start_daemon() -> None:
    if muonctl := shutil.which("muonctl", path=FOLDER) or shutil.which("muonctl"):
        started = subprocess.run(
            [muonctl, "status"], capture_output=True, text=True, env=environment()
        )
        if started.returncode != 0:
            raise MuondError("UNAVAILABLE", started.stderr.strip())
    elif not (home() / "muond.sock").exists():
        raise MuondError(
            "UNAVAILABLE",
            f"no daemon serves {home()}, and muonctl is not on PATH to start one. "
            "This install has only the client; the wheel from `./dev wheel` has the programs too",
        )
