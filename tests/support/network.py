"""Listeners, and two hosts as network namespaces."""

import os
import socket
import subprocess
from pathlib import Path

TOKEN = "a-token-for-the-tests-alone"


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def listener(folder, address, tls):
    """A config's `tcp` block, with its files in `folder`."""
    tcp = {"address": address, "token_file": f"{folder}/token"}
    Path(tcp["token_file"]).write_text(TOKEN + "\n")
    Path(tcp["token_file"]).chmod(0o600)
    if tls:
        tcp |= {"tls_cert": f"{folder}/cert.pem", "tls_key": f"{folder}/key.pem"}
        subprocess.run(
            [
                "openssl",
                "req",
                "-x509",
                "-newkey",
                "ec",
                "-pkeyopt",
                "ec_paramgen_curve:P-256",
                "-nodes",
                "-subj",
                "/CN=muond",
                "-addext",
                f"subjectAltName=IP:{address.split(':')[0]}",
                "-out",
                tcp["tls_cert"],
                "-keyout",
                tcp["tls_key"],
            ],
            check=True,
            capture_output=True,
        )
    return tcp


def _ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True, text=True)


class TwoHosts:
    """Two namespaces joined by one cable, and by nothing to any other network."""

    NEAR, FAR = "10.77.0.1", "10.77.0.2"

    def __init__(self):
        self.near, self.far = (f"muond-{os.getpid()}-{name}" for name in ("near", "far"))

    def create(self):
        for name in (self.near, self.far):
            _ip("netns", "add", name)
        _ip(
            "-n",
            self.near,
            "link",
            "add",
            "cable",
            "type",
            "veth",
            "peer",
            "name",
            "cable",
            "netns",
            self.far,
        )
        for name, address in ((self.near, self.NEAR), (self.far, self.FAR)):
            _ip("-n", name, "address", "add", f"{address}/24", "dev", "cable")
            _ip("-n", name, "link", "set", "lo", "up")
            _ip("-n", name, "link", "set", "cable", "up")

    def remove(self):
        for name in (self.near, self.far):
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)

    def set_link(self, state):
        _ip("-n", self.far, "link", "set", "cable", state)

    def agent(self, folder, before=":"):
        """Stands in for ssh: it fails while the cable is out, and passes on no environment."""
        path = Path(folder) / "agent"
        path.write_text(f"""#!/bin/sh
ip -n {self.far} link show cable | grep -q 'state UP' || exit 255
shift
exec env -i PATH="$PATH" HOME="$HOME" ip netns exec {self.far} \\
  unshare --uts sh -c "hostname far; {before}; $*"
""")
        path.chmod(0o755)
        return str(path)
