"""Runs clang-tidy on each of the project's files in some build folders.

    tidy.py CACHE BUILD_FOLDER...

A file that passed is skipped until it, a header of the project, its flags or the checks change.
"""

import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def output_of(*command: str, cwd: str | None = None) -> str:
    done = subprocess.run(command, cwd=cwd, input="", capture_output=True, text=True, check=True)
    return done.stdout + done.stderr


@cache
def toolchain_flags(compiler: str) -> list[str]:
    """Gives clang the standard library of the compiler that builds, but not its intrinsics."""
    listed = output_of(compiler, "-xc++", "-E", "-v", "-").split("#include <...>")[1]
    folders = re.findall(r"^ (/\S+)$", listed, re.MULTILINE)
    flags = ["-nostdlibinc"]
    for folder in map(Path, folders):
        is_the_compilers_own = (folder / "stddef.h").exists()
        flags += ["-isystem" if "c++" in folder.parts else "-idirafter", str(folder)][
            : 0 if is_the_compilers_own else 2
        ]
    return flags


def check(entry: dict[str, str], passed: Path, version: str) -> str:
    """Returns what clang-tidy objects to."""
    # GCC's precompiled headers are of no use to clang, and a file must not lean on them anyway.
    command = re.sub(
        r" (-Winvalid-pch|-include \S+|-o \S+|-c \S+|-fopenmp)(?= |$)", "", entry["command"]
    )
    compiler, *flags = shlex.split(command)
    headers = output_of(compiler, *flags, "-MM", entry["file"], cwd=entry["directory"])
    key = hashlib.sha256((version + command.replace(str(ROOT), "")).encode())
    for name in shlex.split(headers.replace("\\\n", ""))[1:]:
        key.update(Path(entry["directory"], name).read_bytes())
    stamp = passed / key.hexdigest()
    if stamp.exists():
        return ""
    done = subprocess.run(
        [
            "clang-tidy",
            "--quiet",
            entry["file"],
            "--",
            *flags,
            "-fopenmp-simd",
            *toolchain_flags(compiler),
        ],
        cwd=entry["directory"],
        capture_output=True,
        text=True,
    )
    if done.returncode == 0:
        stamp.touch()
    return "" if done.returncode == 0 else done.stdout or done.stderr


def main() -> int:
    passed, *builds = map(Path, sys.argv[1:])
    passed.mkdir(parents=True, exist_ok=True)
    entries = {
        entry["file"]: entry
        for build in reversed(builds)
        for entry in json.loads((build / "compile_commands.json").read_text())
        if entry["file"].endswith(".cpp")
        and not Path(entry["file"]).is_relative_to(build.resolve())
    }
    # The generated headers count as the system's, so their sources go into every key.
    inputs = [
        ROOT / ".clang-tidy",
        ROOT / "environment.yml",
        *sorted(ROOT.glob("proto/**/*.proto")),
    ]
    version = output_of("clang-tidy", "--version") + "".join(path.read_text() for path in inputs)
    failed = False
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for objections in pool.map(lambda entry: check(entry, passed, version), entries.values()):
            print(objections, end="", flush=True)
            failed = failed or bool(objections)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
