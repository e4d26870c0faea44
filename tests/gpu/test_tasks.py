"""Python tasks on the device: against the CPU, and against themselves on other ranks."""

import contextlib

import pytest

from support.daemon import changed
from support.device import JOB, RESOURCES, device_daemon
from support.tasks import task_job

pytestmark = pytest.mark.gpu
NORMALIZED = """
class Normalized(Net):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6))

def build():
    return muond.Task(Normalized(), samples(), samples(5), loss=loss, blocks="layers.*")
"""
MISTRAL = {
    "model_type": "mistral", "vocab_size": 256, "hidden_size": 32, "intermediate_size": 48,
    "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "sliding_window": 8,
}  # fmt: skip


@pytest.fixture(scope="module")
def muond(tmp_path_factory):
    with contextlib.closing(device_daemon(tmp_path_factory.mktemp("kit"), ranks=2)) as daemon:
        yield daemon


@pytest.mark.parametrize("kind", ["python", "transformers"])
def test_a_task_tracks_the_cpu_and_keeps_its_bits_on_two_ranks(muond, tmp_path, kind):
    if kind == "python":
        job = task_job(tmp_path, NORMALIZED, RESOURCES | {"training.batch_size": 12})
        job["training"]["micro_batch_size"] = 6
    else:
        job = changed(JOB, {"model": {"type": kind, "config": MISTRAL}, "training.steps": 4})
    alone = muond.train(job)
    on_the_cpu = muond.train(
        changed(job, {"resources.device": "cpu", "training.precision": "fp32"})
    )
    assert alone["loss"] == pytest.approx(on_the_cpu["loss"], rel=0.02)

    paused = muond.train(changed(job, {"resources.ranks": 2}), "--until=2")
    spread = muond.resume(paused, {"resources.weights": "sharded"})
    assert muond.trajectory(spread) == muond.trajectory(alone)
