"""A one-node Slurm of its own, from Debian's packages, with nothing outside its folder."""

import os
import socket
import subprocess
from pathlib import Path

from support.daemon import eventually
from support.network import free_address

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={controller_port}
SlurmdPort={node_port}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthInfo=socket={folder}/munge.socket
SlurmUser=root
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
MessageTimeout=2
KillWait=2
ReturnToService=2
NodeName={host} NodeAddr=127.0.0.1 CPUs=4
PartitionName=main Nodes={host} Default=YES
PartitionName=urgent Nodes={host} PriorityTier=2
"""


class Slurm:
    def __init__(self, folder):
        self.folder, self.processes = Path(folder), {}
        self.host = socket.gethostname().partition(".")[0]
        self.variables = {"SLURM_CONF": str(self.folder / "slurm.conf")}
        ports = {f"{who}_port": free_address().split(":")[1] for who in ("controller", "node")}
        (self.folder / "slurm.conf").write_text(
            CONFIG.format(host=self.host, folder=folder, **ports)
        )
        (self.folder / "munge.key").write_bytes(os.urandom(64))
        (self.folder / "munge.key").chmod(0o600)

    def open(self):
        files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        flags = [f"--{flag}={self.folder}/munge.{name}" for flag, name in files.items()]
        self.start("munged", "--foreground", "--force", *flags)
        eventually((self.folder / "munge.socket").exists, "munged")
        self.start("slurmctld", "-D")
        self.start("slurmd", "-D")
        eventually(lambda: self.run("sinfo", "-h", "-o%T", check=False) == "idle", "Slurm's node")

    def start(self, program, *flags):
        with (self.folder / f"{program}.log").open("a") as log:
            self.processes[program] = subprocess.Popen(
                [f"/usr/sbin/{program}", *flags], env=os.environ | self.variables,
                stdout=log, stderr=log,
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
            list(map(str, words)), env=os.environ | self.variables, cwd=self.folder,
            capture_output=True, text=True,
        )  # fmt: skip
        assert not check or done.returncode == 0, done.stderr
        return done.stdout.strip()

    def live_jobs(self):
        return self.run("squeue", "--noheader", "--format=%A").split()

    def fill(self, *flags):
        """Takes the whole node, and returns the job's id."""
        return self.run("sbatch", "--parsable", "--ntasks=4", *flags, "--wrap=exec sleep 600")
