"""Drives a real daemon through muonctl, as a user would."""

import contextlib
import copy
import json
import os
import random
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
PATIENCE_SECONDS = 180

# Holds every library, and muond's choice of products, to AVX2. Its own loops follow the processor.
AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}
# Grouped-query attention, a tied head, clipping and four lanes; no shape divides by 3.
TINY_JOB = {
    "model": {
        "type": "llama", "hidden_size": 32, "intermediate_size": 80, "num_hidden_layers": 2,
        "num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": True,
    },
    "data": {"train": "text.txt", "validation_fraction": 0.02, "sequence_length": 16},
    "training": {
        "steps": 20, "batch_size": 8, "micro_batch_size": 2, "seed": 3, "max_grad_norm": 1.0,
        "optimizer": "muon",
        "muon": {"lr": 0.02, "schedule": {"type": "cosine", "warmup_steps": 4}},
        "adamw": {"lr": 3e-3, "schedule": {"type": "linear", "warmup_steps": 2}},
    },
    "resources": {"device": "cpu"},
}  # fmt: skip


def changed(job, keys):
    """A copy of `job` with dotted `keys` set, or removed where the value is None."""
    job = copy.deepcopy(job)
    for key, value in keys.items():
        *path, last = key.split(".")
        block = job
        for name in path:
            block = block.setdefault(name, {})
        block[last] = copy.deepcopy(value)
        if value is None:
            del block[last]
    return job


def as_flags(keys):
    return [f"--set={key}={json.dumps(value)}" for key, value in keys.items()]


def made_up_text(size, seed=0):
    draw = random.Random(seed)
    words = ["".join(draw.choices("etaoinshrdlu", k=draw.randint(2, 7))) for _ in range(60)]
    return " ".join(draw.choices(words, k=size))[:size]


def eventually(condition, about="the condition"):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited in vain for {about}"
        time.sleep(0.03)
    return result


def process_fields(pid):
    """The state, the parent, the group and the session, or nothing if there is no such process."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[:4]
    return []


def is_running(pid):
    return process_fields(pid)[:1] not in ([], ["Z"])


def launcher_of(run):
    return int(process_fields(run["workers"][0]["pid"])[3])


def processes_of(run_id):
    """Every process that any attempt of the run started."""
    found = []
    for path in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            if f"MUOND_ATTEMPT={run_id}/".encode() in path.read_bytes():
                found.append(int(path.parent.name))
    return found


class Daemon:
    """Has its own state and working folders. muonctl starts the daemon unless `start` has."""

    def __init__(self, folder, config=None):
        self.folder, self.home = Path(folder), Path(folder) / "home"
        self.home.mkdir(parents=True, exist_ok=True, mode=0o700)
        self.env = {
            k: v
            for k, v in os.environ.items()
            if not k.startswith("MUOND_") or k == "MUOND_SIMULATED_GPU"
        }
        self.env["MUOND_HOME"] = str(self.home)
        self.process = None
        (self.folder / "text.txt").write_text(made_up_text(20_000))
        self.configure(config or {"hosts": [{"name": "localhost", "cpus": 4, "gpus": 0}]})

    def configure(self, config):
        (self.home / "muond.yaml").write_text(yaml.safe_dump(config))

    def start(self, prefix=()):
        log = self.home / "muond.log"
        starts = log.read_text().count(" serves ") if log.exists() else 0
        with log.open("a") as output:
            self.process = subprocess.Popen([*prefix, "muond"], env=self.env, stderr=output)
        eventually(lambda: log.read_text().count(" serves ") > starts or self.process.poll())
        assert self.process.poll() is None, log.read_text()

    def kill(self):
        pid = self.json("status")["pid"]
        os.kill(pid, signal.SIGKILL)
        eventually(lambda: not is_running(pid))
        if self.process:
            self.process.wait()

    def close(self):
        for run in self.json("status")["live_runs"] + self.json("list", "--state=queued")["runs"]:
            self.ctl("cancel", run["id"], status=None)
        self.ctl("shutdown")
        if self.process:
            self.process.wait()
        log = (self.home / "muond.log").read_text()
        assert "Sanitizer" not in log and "runtime error" not in log, log
        if "MUOND_SIMULATED_GPU" in self.env and "SIMULATED_GPU_DEFECT" not in self.env:
            for path in self.home.glob("runs/*/worker.log"):
                assert "simulated GPU fault" not in (log := path.read_text()), log

    def ctl(self, *words, status=0, env=None):
        result = subprocess.run(
            ["muonctl", *map(str, words)], cwd=self.folder, env=self.env | (env or {}),
            capture_output=True, text=True, timeout=PATIENCE_SECONDS * 5,
        )  # fmt: skip
        assert status in (None, result.returncode), f"{words}: {result.stderr}"
        return result

    def json(self, *words, status=0):
        return json.loads(self.ctl(*words, "--json", status=status).stdout)

    def write(self, job):
        path = self.folder / f"job-{time.monotonic_ns()}.yaml"
        path.write_text(job if isinstance(job, str) else yaml.safe_dump(job))
        return path

    def submit(self, job, *flags):
        return self.ctl("submit", self.write(job), *flags).stdout.strip()

    def train(self, job, *flags, status=0):
        """The run, once it has ended or paused."""
        return self.json("submit", self.write(job), "--wait", *flags, status=status)

    def resume(self, run, keys=None, *flags, status=0):
        return self.json(
            "resume", run["id"], "--wait", *as_flags(keys or {}), *flags, status=status
        )

    def refusal(self, job, *flags):
        result = self.ctl("submit", self.write(job), *flags, status=2)
        assert result.stdout == ""
        return result.stderr

    def when(self, run_id, condition):
        """The run, once it meets the condition."""

        def check():
            run = self.json("inspect", run_id)
            assert condition(run) or run["state"] not in ("failed", "succeeded"), run
            return condition(run) and run

        return eventually(check, f"run {run_id}")

    def training(self, run_id, past_step=0):
        def is_training(run):
            has_all = len(run["workers"]) >= run["job"]["resources"].get(
                "min_ranks", run["job"]["resources"]["ranks"]
            )
            return run["state"] == "running" and run["step"] > past_step and has_all

        return self.when(run_id, is_training)

    def metrics(self, run):
        return [json.loads(line) for line in self.ctl("metrics", run["id"]).stdout.splitlines()]

    def trajectory(self, run):
        """All that must not depend on ranks, pauses or crashes."""
        keys = ["step", "loss", "grad_norm", "lr_muon", "lr_adamw", "val_loss", "skipped_steps"]
        return run["fingerprint"], [[row[key] for key in keys] for row in self.metrics(run)]


@contextlib.contextmanager
def temporary_daemon():
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Daemon(folder)) as daemon:
        yield daemon
