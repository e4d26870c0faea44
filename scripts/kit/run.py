"""Tests and times muond on this host. Each command stands alone, and ends within nine minutes."""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from cases import BUILD, Case, commands

# That leaves time to unpack the kit, and to stop the last case.
SECONDS = 500
# A case that is interrupted has this long to report, and to end the runs that hold the GPU.
GRACE_SECONDS = 15


class Results:
    """Every line is on the disk as soon as it is known, and nothing is ever erased."""

    def __init__(self, folder: Path, command: str) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self._command = folder, command

    def _append(self, name: str, text: str) -> None:
        with (self.folder / name).open("a") as file:
            file.write(text)

    def log(self, lines: Iterable[str]) -> None:
        for line in lines:
            self._append(f"{self._command}.log", line)
            print(line, end="", flush=True)

    def conclude(self, case: Case, verdict: str) -> None:
        line = f"kit: {self._command} {case.name} {verdict}\n"
        self.log([line])
        self._append("summary.txt", line)

    def keep_worker_logs(self, runs: Path) -> None:
        for path in sorted(runs.glob("**/worker.log")):
            if tail := path.read_text(errors="replace")[-4000:]:
                self._append("workers.log", f"==> {path.relative_to(runs.parent)}\n{tail}\n")


def signal_group(process: "subprocess.Popen[str]", number: signal.Signals) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, number)


def run_case(case: Case, seconds: float, runs: Path, results: Results) -> str:
    """Returns the verdict. The case's temporary files, and so its daemons, go into `runs`."""
    runs.mkdir()
    process = subprocess.Popen(
        ["bash", "-c", case.command],
        env=os.environ | {"RESULTS": str(results.folder), "TMPDIR": str(runs)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        start_new_session=True,
    )
    reader = threading.Thread(target=results.log, args=(process.stdout,), daemon=True)
    reader.start()
    try:
        return "passed" if process.wait(seconds) == 0 else "FAILED"
    except subprocess.TimeoutExpired:
        return "STOPPED"
    finally:
        signal_group(process, signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
        signal_group(process, signal.SIGKILL)
        reader.join(1)
        # A daemon has a session of its own, and one that is left would keep the next case's GPU.
        for socket in runs.glob("**/muond.sock"):
            stop_daemon(socket.parent)


def stop_daemon(home: Path) -> None:
    def control(*words: str) -> str:
        command = ["muonctl", *words]
        with contextlib.suppress(subprocess.TimeoutExpired):
            env = os.environ | {"MUOND_HOME": str(home)}
            return subprocess.run(command, env=env, capture_output=True, timeout=5).stdout.decode()
        return ""

    for run in home.glob("runs/*"):
        control("cancel", run.name)
    control("shutdown")


def run_cases(cases: Sequence[Case], seconds: float, results: Results) -> bool:
    """Goes on after a failure. Returns whether all passed."""
    end = time.monotonic() + seconds
    verdicts: list[str] = []
    with tempfile.TemporaryDirectory(prefix="kit-", ignore_cleanup_errors=True) as scratch:
        for case in cases:
            start, runs = time.monotonic(), Path(scratch, f"{len(verdicts)}-{case.name}")
            if start >= end:
                verdicts.append("NOT RUN")
                results.conclude(case, "NOT RUN, for lack of time")
                continue
            verdicts.append(run_case(case, min(case.seconds, end - start), runs, results))
            results.conclude(case, f"{verdicts[-1]} after {time.monotonic() - start:.0f} s")
            if verdicts[-1] != "passed":
                results.keep_worker_logs(runs)
    return set(verdicts) == {"passed"}


def read_arguments() -> tuple[argparse.Namespace, list[Case]]:
    listed = (f"{name}: {' '.join(c.name for c in own)}" for name, own in commands("cuda").items())
    parser = argparse.ArgumentParser(
        "sh muond-kit.run",
        description=__doc__,
        epilog="the cases, in order:\n  " + "\n  ".join(listed),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=list(commands("cuda")))
    parser.add_argument("cases", nargs="*", default=[], help="default: all of the command's")
    parser.add_argument("--results", type=Path, default="kit-results", metavar="FOLDER")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument(
        "--source", type=Path, metavar="FOLDER", help="first rebuild core/ and models/ from there"
    )
    parser.add_argument(
        "--slower", type=float, default=1, metavar="FACTOR", help="multiplies every time limit"
    )
    arguments = parser.parse_intermixed_args()
    cases = {case.name: case for case in commands(arguments.device)[arguments.command]}
    if unknown := [name for name in arguments.cases if name not in cases]:
        parser.error(f"{arguments.command} has no case {unknown[0]}, only {', '.join(cases)}")
    chosen = [cases[name] for name in arguments.cases or cases]
    if arguments.source:
        chosen.insert(0, Case("build", f"{BUILD} --replace", 240))
    return arguments, [Case(c.name, c.command, c.seconds * arguments.slower) for c in chosen]


def main() -> int:
    arguments, cases = read_arguments()
    results = Results(arguments.results.resolve(), arguments.command)
    os.chdir(arguments.source or Path(__file__).resolve().parents[2])
    os.environ["PYTHONPATH"] = os.pathsep.join([os.environ["PYTHONPATH"], os.path.abspath("tests")])
    os.environ |= {"MUOND_TEST_DEVICE": arguments.device, "PYTHONUNBUFFERED": "1"}
    with contextlib.ExitStack() as stack:
        # Tests can share the processor with the build that a later one needs. Timings cannot.
        if not arguments.source and any(case.name == "core" for case in cases):
            early = subprocess.Popen(
                ["nice", "bash", "-c", f"{BUILD} >/dev/null 2>&1"],
                text=True,
                start_new_session=True,
            )
            stack.callback(signal_group, early, signal.SIGKILL)
        return 0 if run_cases(cases, SECONDS * arguments.slower, results) else 1


if __name__ == "__main__":
    sys.exit(main())
