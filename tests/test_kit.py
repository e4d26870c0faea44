"""The kit's driver, on cases of its own."""

import importlib
import subprocess
import sys

import pytest

from support.daemon import ROOT, TINY_JOB, changed, eventually, is_running


@pytest.fixture
def kit(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts/kit")
    return importlib.import_module("run")


def verdicts(folder):
    return [
        " ".join(line.split()[1:4]) for line in (folder / "summary.txt").read_text().splitlines()
    ]


def test_a_failure_stops_no_other_case_and_no_command_erases_results(kit, tmp_path):
    cases = [
        kit.Case("bad", "mkdir $TMPDIR/a; echo why > $TMPDIR/a/worker.log; echo one; exit 3", 60),
        kit.Case("good", "grep -q 'bad FAILED' $RESULTS/summary.txt && echo two", 60),
    ]
    assert not kit.run_cases(cases, 120, kit.Results(tmp_path, "speed"))
    assert kit.run_cases(cases[1:], 120, kit.Results(tmp_path, "speed"))
    assert verdicts(tmp_path) == ["speed bad FAILED", "speed good passed", "speed good passed"]
    assert (tmp_path / "speed.log").read_text().splitlines()[::2] == ["one", "two", "two"]
    assert "why" in (tmp_path / "workers.log").read_text()


def test_a_command_ends_in_time_and_says_what_it_left_out(kit, tmp_path):
    cases = [kit.Case("slow", "echo so far; sleep 600", 600), kit.Case("late", "true", 60)]
    assert not kit.run_cases(cases, 2, kit.Results(tmp_path, "speed"))
    assert verdicts(tmp_path) == ["speed slow STOPPED", "speed late NOT"]
    assert (tmp_path / "speed.log").read_text().startswith("so far\n")


def test_a_case_leaves_no_daemon_or_run_to_hold_the_gpu(kit, tmp_path):
    script = f"""
from support.daemon import Daemon
import os
daemon = Daemon(os.environ["TMPDIR"])
run = daemon.training(daemon.submit({changed(TINY_JOB, {"training.steps": 10**9})}))
print(daemon.json("status")["pid"], run["workers"][0]["pid"])
"""
    (tmp_path / "leave.py").write_text(script)
    case = kit.Case("untidy", f"{sys.executable} {tmp_path}/leave.py", 300)
    assert kit.run_cases([case], 300, kit.Results(tmp_path, "speed"))
    pids = (tmp_path / "speed.log").read_text().split()[:2]
    eventually(lambda: not any(is_running(int(pid)) for pid in pids))


def test_every_case_names_files_that_exist(kit):
    words = [w for cases in kit.commands("cuda").values() for c in cases for w in c.command.split()]
    named = {word for word in words if word.startswith(("tests/", "scripts/"))}
    assert all((ROOT / path).exists() for path in named)
    on_a_card = {f"tests/gpu/{path.name}" for path in ROOT.glob("tests/gpu/test_*.py")}
    assert on_a_card - named == {"tests/gpu/test_work.py"}, "which needs the simulator"


def test_the_kits_cases_import_only_what_its_host_has():
    script = """if True:
        import runpy, sys
        sys.modules |= dict.fromkeys(["datasets", "ijson", "jax", "keras", "pyarrow", "xopen"])
        for path in sys.argv[1:]:
            runpy.run_path(path)
    """
    names = ("whole_job", "baseline", "gpu_optimizer", "torch_optimizer", "python_task")
    paths = [*ROOT.glob("tests/gpu/*.py"), *(f"{name}.py" for name in names)]
    subprocess.run([sys.executable, "-c", script, *paths], cwd=ROOT / "benchmarks", check=True)
