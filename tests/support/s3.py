"""SeaweedFS as a real S3 server on loopback."""

import functools
import hashlib
import json
import secrets
import shutil
import subprocess
from pathlib import Path

import pytest
import s3fs

from support.daemon import eventually
from support.network import free_address

_PORTS = [
    f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
]


def _size_of(part):
    return int(part.partition("-")[2])


class S3:
    """Its clients get their endpoint and keys from `env`, and look for none elsewhere."""

    def __init__(self, folder):
        if not shutil.which("weed"):
            pytest.skip("SeaweedFS is not installed; it comes from conda-forge")
        self.folder, self.secret = Path(folder), secrets.token_hex(16)
        ports = set()
        while len(ports) < len(_PORTS):
            ports.add(free_address().partition(":")[2])
        self._ports = dict(zip(_PORTS, ports, strict=True))
        keys = {"accessKey": "tester", "secretKey": self.secret}
        identity = {"name": "tester", "credentials": [keys], "actions": ["Admin"]}
        (self.folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        endpoint = f"http://127.0.0.1:{self._ports['s3.port']}"
        self.env = {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ACCESS_KEY_ID": "tester",
            "AWS_SECRET_ACCESS_KEY": self.secret,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": "/dev/null",
            "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }
        client = functools.partial(
            s3fs.S3FileSystem,
            key="tester", secret=self.secret, endpoint_url=endpoint, use_listings_cache=False,
            client_kwargs={"region_name": "us-east-1"},
        )  # fmt: skip
        # SeaweedFS may answer 500 to its first parallel writes, which clients repeat.
        self.files = client(config_kwargs={"proxies": {}})
        self._probe = client(config_kwargs={"proxies": {}, "retries": {"total_max_attempts": 1}})
        self._probe.retries = 1
        # The master only hands out volumes, and would take 15 s to elect itself again.
        (self.folder / "master").mkdir()
        self._master = self._run(
            "master", f"-mdir={self.folder}/master", "-volumeSizeLimitMB=1000", "-telemetry=false",
            f"-port={self._ports['master.port']}", f"-port.grpc={self._ports['master.port.grpc']}",
        )  # fmt: skip
        try:
            self.start()
        except AssertionError:
            self.close()
            raise

    def _run(self, command, *flags):
        words = ["weed", command, "-ip=127.0.0.1", "-ip.bind=127.0.0.1", *flags]
        with (self.folder / "log").open("a") as log:
            return subprocess.Popen(words, cwd=self.folder, stdout=log, stderr=log)

    def start(self):
        """The process that serves S3, and holds the objects and their names."""
        master = "127.0.0.1:{}.{}".format(
            self._ports["master.port"], self._ports["master.port.grpc"]
        )
        self._process = self._run(
            "server", "-s3", "-master=false", f"-master.peers={master}", "-master.telemetry=false",
            f"-dir={self.folder}", f"-s3.config={self.folder}/s3.json", "-s3.port.iceberg=0",
            "-volume.max=100", *(f"-{name}={port}" for name, port in self._ports.items()),
        )  # fmt: skip
        eventually(self._works, "the S3 server")

    def _works(self):
        assert self._process.poll() is None, (self.folder / "log").read_text()[-2000:]
        try:
            self._probe.makedirs("bucket", exist_ok=True)
            self._probe.pipe_file("bucket/probe", b"probe")
            return self._probe.cat_file("bucket/probe") == b"probe"
        except Exception:
            return False

    def kill(self):
        self._process.kill()
        self._process.wait()

    def close(self):
        self.kill()
        self._master.kill()
        self._master.wait()

    def new_url(self):
        return f"s3://bucket/{secrets.token_hex(4)}"

    def index_of(self, url, run):
        """The run's newest index, or None. It reads the format as the manual gives it."""
        names = sorted(self.files.glob(f"{url}/runs/{run}/copy-*.json"))
        return json.loads(self.files.cat_file(names[-1])) if names else None

    def whole_index(self, url, run, checked):
        """The newest index, and its parts. Those that are not in `checked` are read in full."""
        while True:
            names = self.files.glob(f"{url}/runs/{run}/copy-*.json")
            try:
                index = self.index_of(url, run)
                parts = {part for entry in index["files"].values() for part in entry["parts"]}
                present = {Path(path).name for path in self.files.ls(f"{url}/runs/{run}/parts")}
                # The largest are the checkpoints', which the next copy removes.
                for part in sorted(parts - (checked & present), key=_size_of, reverse=True):
                    data = self.files.cat_file(f"{url}/runs/{run}/parts/{part}")
                    assert part == f"{hashlib.sha256(data).hexdigest()}-{len(data)}"
                    checked.add(part)
                return index, parts
            except FileNotFoundError:
                # Only a copy that has a successor may lose a part.
                if self.files.glob(f"{url}/runs/{run}/copy-*.json") == names:
                    raise
