import json


def findings(daemon, status=0, **env):
    found = json.loads(daemon.ctl("doctor", "--json", status=status, env=env).stdout)["findings"]
    return {finding["topic"]: (finding["verdict"], finding["text"]) for finding in found}


def test_a_sound_installation_passes_and_is_left_as_it_was(own_muond):
    found = findings(own_muond)
    assert {
        found[topic][0]
        for topic in ("worker", "cpu kernels", "MPI", "state folder", "cpu, 1 rank", "cpu, 2 ranks")
    } == {"ok"}
    assert found["cpu, 1 rank"][1].split()[-1] == found["cpu, 2 ranks"][1].split()[-1]
    assert own_muond.json("list")["runs"] == []


def test_each_failed_line_says_what_to_do(own_muond):
    mpirun = own_muond.folder / "mpirun"
    # One that changes the ranks' bits, as a mixture of processors would.
    mpirun.write_text("""#!/bin/sh
case "$*" in *"-np 2"*) export ATEN_CPU_CAPABILITY=default;; esac
exec mpirun "$@"
""")
    mpirun.chmod(0o755)
    own_muond.configure(
        {"hosts": [{"name": "localhost", "cpus": 2, "gpus": 0}], "mpirun": str(mpirun)}
    )
    verdict, text = findings(own_muond, status=1)["cpu, 2 ranks"]
    assert verdict == "failed" and "one kind of processor" in text

    mpirun.unlink()
    found = findings(own_muond, status=1)
    assert "openmpi-bin" in found["MPI"][1] and "muonctl logs" in found["cpu, 1 rank"][1]
    assert "MUOND_HOME" in findings(own_muond, status=1, MUOND_HOME="/dev/null/home")["daemon"][1]
