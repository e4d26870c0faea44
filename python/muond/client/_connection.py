"""Calls to the daemon that outlast its restart."""

import contextlib
import ipaddress
import os
import shutil
import subprocess
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, symbol_database

from muond._home import home
from muond._programs import FOLDER, environment
from muond.errors import MuondError
from muond.v1 import coordinator_pb2

_CHANNEL_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", 256 << 20),
    # Or a new channel would inherit the back-off of an earlier one.
    ("grpc.use_local_subchannel_pool", 1),
]
_INTERRUPTIONS = ("UNAVAILABLE", "ABORTED", "CANCELLED")
# How long to wait for a daemon that has answered before, and for one that never has.
_RETURN_SECONDS, _APPEAR_SECONDS = 30, 1
_PROTO = descriptor_pb2.FileDescriptorProto.FromString(coordinator_pb2.DESCRIPTOR.serialized_pb)
_METHODS = {method.name: method for service in _PROTO.service for method in service.method}


class Deadline:
    def __init__(self, seconds: float | None) -> None:
        self._seconds, self._start = seconds, time.monotonic()

    def left(self) -> float | None:
        """Raises once nothing is."""
        if self._seconds is None:
            return None
        if (left := self._seconds - (time.monotonic() - self._start)) <= 0:
            raise self.passed()
        return float(left)

    def passed(self) -> MuondError:
        return MuondError("DEADLINE_EXCEEDED", f"timed out after {self._seconds} s")


def method_of(channel: grpc.Channel, name: str) -> Any:
    """One of the Coordinator's. A generated stub would refuse a gRPC older than its generator."""
    method = _METHODS[name]
    request, response = (
        symbol_database.Default().GetSymbol(message.lstrip("."))
        for message in (method.input_type, method.output_type)
    )
    kind = channel.unary_stream if method.server_streaming else channel.unary_unary
    return kind(f"/muond.v1.Coordinator/{name}", request.SerializeToString, response.FromString)


def _is_local(address: str) -> bool:
    host = address.rpartition(":")[0].strip("[]")
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost" or address.startswith("unix:")


def _find_muonctl() -> str | None:
    return shutil.which("muonctl", path=FOLDER) or shutil.which("muonctl")


class Connection:
    def __init__(
        self, address: str | None, token: str | None, tls_ca: str | os.PathLike[str] | None
    ) -> None:
        self._address = address or os.environ.get("MUOND_ADDRESS")
        self._tls_ca = tls_ca or os.environ.get("MUOND_TLS_CA")
        self._token = token or os.environ.get("MUOND_TOKEN")
        if not self._token and (token_file := os.environ.get("MUOND_TOKEN_FILE")):
            self._token = Path(token_file).read_text().strip()
        self._has_heard = False

    def answers(self, method: str, request: Any, deadline: Deadline) -> Iterator[Any]:
        """A call's response, or each of a stream's.

        The call is made again if the daemon goes away. The caller may change `request` meanwhile,
        so that a stream goes on where it broke.
        """
        metadata = [("authorization", f"Bearer {self._token}")] if self._token else []
        missing_since, was_stopped = None, False
        while True:
            try:
                with self._channel(deadline, may_start=not was_stopped) as channel:
                    call = method_of(channel, method)
                    found = call(request, metadata=metadata, timeout=deadline.left())
                    for answer in found if isinstance(found, Iterator) else [found]:
                        self._has_heard, missing_since = True, None
                        yield answer
                return
            except grpc.RpcError as error:
                failure = MuondError(error.code().name, error.details() or "")
            if failure.code == "DEADLINE_EXCEEDED":
                raise deadline.passed()
            # A daemon that was told to stop is waited for, as in an upgrade, but not started again.
            was_stopped = was_stopped or failure.code == "ABORTED"
            missing_since = missing_since or time.monotonic()
            is_known = self._has_heard or was_stopped or not self._address
            patience = _RETURN_SECONDS if is_known else _APPEAR_SECONDS
            if failure.code not in _INTERRUPTIONS or time.monotonic() - missing_since > patience:
                if was_stopped and failure.code in _INTERRUPTIONS:
                    raise MuondError("UNAVAILABLE", "the daemon was stopped, and has not come back")
                raise failure
            time.sleep(0.1)

    def muonctl(
        self, words: Sequence[str], deadline: Deadline, text: str | None = None, shows: bool = False
    ) -> subprocess.CompletedProcess[str]:
        """For what muonctl does on its own side of the service. `text` is its input."""
        if not (program := _find_muonctl()):
            raise MuondError(
                "UNAVAILABLE",
                f"this needs `muonctl {words[0]}`, which is not on PATH. This install has only the "
                "client; the wheel from `./dev wheel` has the programs too",
            )
        given = {"ADDRESS": self._address, "TOKEN": self._token, "TLS_CA": self._tls_ca}
        variables = {f"MUOND_{name}": os.fspath(value) for name, value in given.items() if value}
        try:
            return subprocess.run(
                [program, *words], input=text, capture_output=not shows, encoding="utf-8",
                errors="replace", env={**environment(), **variables}, timeout=deadline.left(),
            )  # fmt: skip
        except subprocess.TimeoutExpired:
            raise deadline.passed() from None

    @contextlib.contextmanager
    def _channel(self, deadline: Deadline, may_start: bool) -> Iterator[grpc.Channel]:
        with contextlib.ExitStack() as stack:
            address = self._address
            if not address:
                if may_start:
                    self._start_daemon(deadline)
                # Through a descriptor, since a socket's path holds only 107 bytes.
                folder = os.open(home(), os.O_PATH)
                stack.callback(os.close, folder)
                address = f"unix:/proc/self/fd/{folder}/muond.sock"
            if address.startswith("unix:") or (_is_local(address) and not self._tls_ca):
                channel = grpc.insecure_channel(address, _CHANNEL_OPTIONS)
            else:
                roots = Path(self._tls_ca).read_bytes() if self._tls_ca else None
                credentials = grpc.ssl_channel_credentials(roots)
                channel = grpc.secure_channel(address, credentials, _CHANNEL_OPTIONS)
            yield stack.enter_context(channel)

    def _start_daemon(self, deadline: Deadline) -> None:
        if _find_muonctl():
            if (started := self.muonctl(["status"], deadline)).returncode != 0:
                raise MuondError("UNAVAILABLE", started.stderr.strip())
        elif not (home() / "muond.sock").exists():
            raise MuondError(
                "UNAVAILABLE",
                f"no daemon serves {home()}, and muonctl is not on PATH to start one. This install "
                "has only the client; the wheel from `./dev wheel` has the programs too",
            )
