"""SeaweedFS as a real S3 server on loopback."""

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
        self.files = s3fs.S3FileSystem(
            key="tester", secret=self.secret, endpoint_url=endpoint, use_listings_cache=False,
            client_kwargs={"region_name": "us-east-1"},
            config_kwargs={"proxies": {}, "retries": {"total_max_attempts": 1}},
        )  # fmt: skip
        self.files.retries = 1
        self.start()

    def start(self):
        flags = [f"-{name}={port}" for name, port in self._ports.items()]
        with (self.folder / "log").open("a") as log:
            self._process = subprocess.Popen(
                ["weed", "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", *flags,
                 f"-dir={self.folder}", f"-s3.config={self.folder}/s3.json", "-s3.port.iceberg=0",
                 "-master.telemetry=false", "-volume.max=100", "-master.volumeSizeLimitMB=1000"],
                cwd=self.folder, stdout=log, stderr=log,
            )  # fmt: skip
        eventually(self._works, "the S3 server")

    def _works(self):
        assert self._process.poll() is None, (self.folder / "log").read_text()[-2000:]
        try:
            self.files.makedirs("bucket", exist_ok=True)
            self.files.pipe_file("bucket/probe", b"probe")
            return self.files.cat_file("bucket/probe") == b"probe"
        except Exception:
            return False

    def kill(self):
        self._process.kill()
        self._process.wait()

    def new_url(self):
        return f"s3://bucket/{secrets.token_hex(4)}"

    def index_of(self, url, run):
        """The run's newest index, or None. It reads the format as the manual gives it."""
        names = sorted(self.files.glob(f"{url}/runs/{run}/copy-*.json"))
        return json.loads(self.files.cat_file(names[-1])) if names else None

    def check_whole(self, url, run, index):
        for entry in index["files"].values():
            for part in entry["parts"]:
                data = self.files.cat_file(f"{url}/runs/{run}/parts/{part}")
                assert f"{hashlib.sha256(data).hexdigest()}-{len(data)}" == part
