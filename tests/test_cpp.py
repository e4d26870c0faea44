"""Runs the GoogleTest programs, so that one command runs everything."""

import subprocess

from support.mpirun import mpirun


def test_server():
    result = subprocess.run(["server_tests", "--gtest_brief=1"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_worker():
    result = mpirun(2, "worker_tests", "--gtest_brief=1")
    assert result.returncode == 0, result.stdout + result.stderr
