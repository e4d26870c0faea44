import subprocess


def mpirun(ranks, *command, env=None):
    return subprocess.run(
        ["mpirun", "--allow-run-as-root", "--oversubscribe", "--mca", "pml", "ob1", "--mca", "btl",
         "self,vader", "-np", str(ranks), *command],
        env=env, capture_output=True, text=True, timeout=300,
    )  # fmt: skip
