"""Listeners, and hosts as network namespaces."""

import contextlib
import json
import os
import random
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

TOKEN = "a-token-for-the-tests-alone"


def free_address():
    """Below the ports that the kernel hands out, one of which any connection might take first."""
    first_handed_out = int(Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()[0])
    while True:
        port = random.SystemRandom().randrange(10_000, max(first_handed_out, 20_000))
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return f"127.0.0.1:{port}"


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


def _run(command):
    return subprocess.run(command.split(), check=True, capture_output=True, text=True).stdout


class Hosts:
    """Namespaces with a cable each to one switch, and none to any other network.

    The first is the daemon's.
    """

    def __init__(self, count):
        self._prefix = f"muond-{os.getpid()}"
        self.names = [f"{self._prefix}-{number + 1}" for number in range(count)]
        self.addresses = [f"10.77.0.{number + 1}" for number in range(count)]

    def __enter__(self):
        switch = f"ip -n {self._prefix}-0"
        try:
            _run(f"ip netns add {self._prefix}-0")
            _run(f"{switch} link add switch up type bridge")
            for port, (name, address) in enumerate(zip(self.names, self.addresses, strict=True)):
                _run(f"ip netns add {name}")
                _run(f"{switch} link add port{port} type veth peer name cable netns {name}")
                _run(f"{switch} link set port{port} master switch up")
                _run(f"ip -n {name} address add {address}/24 dev cable")
                _run(f"ip -n {name} link set lo up")
                _run(f"ip -n {name} link set cable up")
        except subprocess.CalledProcessError:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for name in (*self.names, f"{self._prefix}-0"):
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)

    def inside(self, host):
        """What goes before a command."""
        return ["ip", "netns", "exec", self.names[host]]

    def set_link(self, host, state):
        _run(f"ip -n {self.names[host]} link set cable {state}")

    def limit(self, bytes_a_second):
        """Of what each host sends. None lifts it."""
        shape = f"tbf rate {bytes_a_second or 0:.0f}bps burst 256k latency 50ms"
        for name in self.names:
            _run(
                f"tc -n {name} qdisc replace dev cable root {shape if bytes_a_second else 'pfifo'}"
            )

    def sent_bytes(self):
        links = (json.loads(_run(f"ip -n {name} -j -s link show cable")) for name in self.names)
        return sum(link[0]["stats64"]["tx"]["bytes"] for link in links)

    def exchange_seconds(self, size):
        """How long the first two hosts take to send each other that many bytes, over plain TCP."""
        ends = [
            subprocess.Popen(
                [
                    *self.inside(host),
                    sys.executable,
                    "-I",
                    __file__,
                    self.addresses[0],
                    f"{host}",
                    f"{size}",
                ],
                stdout=subprocess.PIPE,
            )
            for host in (0, 1)
        ]
        return max(float(end.communicate()[0]) for end in ends)

    def agent(self, folder, before=":"):
        """Stands in for ssh: it fails while the cable is out, and passes on no environment."""
        path = Path(folder) / "agent"
        path.write_text(f"""#!/bin/sh
number=${{1##*.}}
ip -n {self._prefix}-$number link show cable | grep -q 'state UP' || exit 255
shift
exec env -i PATH="$PATH" HOME="$HOME" ip netns exec {self._prefix}-$number \\
  unshare --uts sh -c "hostname host$number; {before}; $*"
""")
        path.chmod(0o755)
        return str(path)

    def config(self, folder, cpus):
        """A daemon's, with that many slots on each host."""
        names = ["localhost", *self.addresses[1:]]
        return {
            "hosts": [{"name": name, "cpus": cpus, "gpus": 0} for name in names],
            "launch_agent": self.agent(folder),
            "tcp": listener(folder, f"{self.addresses[0]}:7070", tls=True),
        }


def _exchange(address, host, size):
    """One end of `exchange_seconds`."""
    place = address, 7171
    if host == 0:
        link = socket.create_server(place).accept()[0]
    else:
        while (link := socket.socket()).connect_ex(place):
            time.sleep(0.01)
    sender = threading.Thread(target=link.sendall, args=[bytes(size)])
    start = time.perf_counter()
    sender.start()
    assert len(link.makefile("rb").read(size)) == size
    print(time.perf_counter() - start)
    sender.join()


if __name__ == "__main__":
    _exchange(sys.argv[1], *map(int, sys.argv[2:]))
