"""A Slurm of its own, from Debian's packages, with nothing outside its folder."""

import os
import socket
import subprocess
from pathlib import Path

from support.daemon import eventually
from support.network import free_address

CONFIG = """
ClusterName=test
SlurmctldHost={host}({address})
SlurmctldPort={controller_port}
SlurmdPort={node_port}
AuthInfo=socket={folder}/munge.socket
SlurmUser=root
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=100
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
MessageTimeout=2
KillWait=2
ReturnToService=2
{nodes}
{more}
PartitionName=main Nodes=ALL Default=YES
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


def ballast(folder, megabytes):
    """A library for LD_PRELOAD, which makes each training rank hold that much more memory."""
    source = f"""
    #include <string.h>
    #include <sys/mman.h>
    __attribute__((constructor)) static void hold(int count, char** words) {{
      if (count > 1 && strcmp(words[1], "train") == 0)
        mmap(0, {megabytes}L << 20, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    }}"""
    library = f"{folder}/ballast.so"
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(command, input=source, text=True, check=True)
    return library


class Slurm:
    """One node of 4 CPUs, or with `hosts`, one of a single CPU on each."""

    def __init__(self, folder, hosts=None, megabytes=16000, more=""):
        self.folder, self.processes = Path(folder), {}
        self.host = socket.gethostname().partition(".")[0]
        self.variables = {"SLURM_CONF": str(self.folder / "slurm.conf")}
        addresses = hosts.addresses if hosts else ["127.0.0.1"]
        self.nodes = [self.host, *(f"node{number}" for number in range(1, len(addresses)))]
        # `ip netns exec` would hide the cgroups, which slurmd needs.
        self._inside = lambda node: (
            ["nsenter", f"--net=/run/netns/{hosts.names[node]}"] if hosts else []
        )
        nodes = "\n".join(
            f"NodeName={name} NodeAddr={address} CPUs={1 if hosts else 4} RealMemory={megabytes}"
            for name, address in zip(self.nodes, addresses, strict=True)
        )
        if not hosts:
            # Outside a namespace, it must listen on loopback alone.
            nodes += "\nCommunicationParameters=NoInAddrAny,NoCtldInAddrAny"
        ports = {f"{who}_port": free_address().split(":")[1] for who in ("controller", "node")}
        (self.folder / "slurm.conf").write_text(
            CONFIG.format(
                host=self.host, address=addresses[0], nodes=nodes, folder=folder, more=more, **ports
            )
        )
        (self.folder / "munge.key").write_bytes(os.urandom(64))
        (self.folder / "munge.key").chmod(0o600)

    def open(self):
        files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        flags = [f"--{flag}={self.folder}/munge.{name}" for flag, name in files.items()]
        self.start("munged", "--foreground", "--force", *flags)
        eventually((self.folder / "munge.socket").exists, "munged")
        self.start("slurmctld", "-D")
        for node in range(len(self.nodes)):
            self.start("slurmd", "-D", node=node)
        eventually(lambda: self.run("sinfo", "-h", "-o%T", check=False) == "idle", "Slurm's nodes")

    def start(self, program, *flags, node=0):
        name = f"{program}{node or ''}"
        renamed = ["unshare", "--uts", "sh", "-c", f'hostname {self.nodes[node]}; exec "$@"', "-"]
        with (self.folder / f"{name}.log").open("a") as log:
            self.processes[name] = subprocess.Popen(
                [*self._inside(node), *renamed * bool(node), f"/usr/sbin/{program}", *flags],
                env=os.environ | self.variables, stdout=log, stderr=log,
            )  # fmt: skip

    def stop(self, program):
        process = self.processes.pop(program)
        process.terminate()
        process.wait()

    def close(self):
        for program in reversed(list(self.processes)):
            self.stop(program)

    def run(self, *words, check=True):
        done = subprocess.run(
            [*self._inside(0), *map(str, words)], env=os.environ | self.variables,
            cwd=self.folder, capture_output=True, text=True,
        )  # fmt: skip
        assert not check or done.returncode == 0, done.stderr
        return done.stdout.strip()

    def live_jobs(self):
        return self.run("squeue", "--noheader", "--format=%A").split()

    def fill(self, *flags):
        """Takes the whole node, and returns the job's id."""
        return self.run("sbatch", "--parsable", "--ntasks=4", *flags, "--wrap=exec sleep 600")
