"""What each of the kit's commands runs, the most valuable case first."""

import os
import shlex
import sys
from dataclasses import dataclass

PYTHON = shlex.quote(sys.executable)
BUILD = f"scripts/kit/build.sh {PYTHON}"
# The tests' jobs are tiny and spend their time starting, so several share the card.
_WORKERS = max(1, min(6, len(os.sched_getaffinity(0)) // 2))


@dataclass(frozen=True)
class Case:
    name: str
    # For bash, in the source folder. $RESULTS is the results folder.
    command: str
    seconds: float


def _tests(arguments: str, workers: int = _WORKERS, marks: str = "gpu") -> str:
    options = f"-v -rfEs --tb=short -p no:cacheprovider -n {workers}"
    return f"{PYTHON} -m pytest {options} -m '{marks}' {arguments}"


def _benchmark(name: str, arguments: str = "") -> str:
    return f"{PYTHON} benchmarks/{name}.py {arguments}"


def commands(device: str) -> dict[str, list[Case]]:
    core = _tests("-qq tests/core", marks="gpu" if device == "cuda" else "not gpu and not slow")
    on_a_card = [
        Case("optimizer", f"{BUILD} && {_benchmark('gpu_optimizer')}", 240),
        Case("torch", f"{BUILD} && {_benchmark('torch_optimizer', '--gpu')}", 120),
    ]
    models = {"gpt2": 90, "llama": 120, "mixture": 120}
    return {
        "correctness": [
            Case("first-run", _tests("-s tests/gpu/test_first_run.py", workers=0), 90),
            Case("decoders", _tests("tests/gpu/test_decoders.py"), 120),
            Case("one-rank", _tests("tests/gpu/test_one_rank.py"), 150),
            Case("ranks", _tests("tests/gpu/test_ranks.py"), 150),
            Case("core", f"{BUILD} && {core}", 180),
            Case("torch", _tests("tests/gpu/test_torch_optimizer.py"), 90),
            Case("tasks", _tests("tests/gpu/test_tasks.py"), 150),
            Case("memory", _tests("-s tests/gpu/test_memory.py", workers=0), 90),
        ],
        "speed": [
            *(
                Case(name, _benchmark("whole_job", f'profile {name} --traces "$RESULTS"'), seconds)
                for name, seconds in models.items()
            ),
            Case("muon-cost", _benchmark("whole_job", "cost llama"), 180),
            Case("gpt2-kernels", _benchmark("whole_job", "kernels gpt2"), 90),
            Case("llama-kernels", _benchmark("whole_job", "kernels llama"), 150),
        ],
        "baselines": [
            *(
                Case(name, _benchmark("whole_job", f"baseline {name}"), 2 * seconds)
                for name, seconds in models.items()
            ),
            *(on_a_card if device == "cuda" else []),
            Case("task", _benchmark("python_task", "--rounds 1 step start"), 180),
        ],
    }
