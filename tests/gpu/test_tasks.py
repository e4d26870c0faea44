"""Python tasks on the device: against the CPU, and against themselves on other ranks."""

import json
from pathlib import Path

import pytest

from support.daemon import ROOT, changed
from support.device import IS_SIMULATED, JOB, RESOURCES, needs_cuda, needs_the_simulator
from support.tasks import task_job

pytestmark = pytest.mark.gpu
NORMALIZED = """
class Normalized(Net):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6))
        self.layers[1].append(nn.Dropout(0.02))

def build():
    return muond.Task(Normalized(), samples(), samples(5), loss=loss, blocks="layers.*")
"""
MISTRAL = {
    "model_type": "mistral", "vocab_size": 256, "hidden_size": 32, "intermediate_size": 48,
    "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "sliding_window": 8,
}  # fmt: skip


@pytest.fixture
def muond(three_ranks):
    return three_ranks


@pytest.mark.parametrize("kind", ["python", pytest.param("transformers", marks=pytest.mark.slow)])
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


def test_a_teacher_and_an_evaluation_track_the_cpu_and_keep_their_bits(muond, tmp_path):
    lines = """
    def loss(net, batch):
        error = net(batch[0]) - net.teacher(batch[0]) / 2 - batch[1]
        muond.collect(error=error)
        return error.square().mean()

    def follow(net):
        for own, students in zip(net.teacher.parameters(), net.parameters()):
            own.lerp_(students, 0.5)

    def build():
        net = Net()
        net.teacher = Net().requires_grad_(False)
        return muond.Task(net, samples(), samples(5), loss=loss, after_step=follow,
                          evaluate=lambda _, outputs: {"worst": outputs["error"].abs().max()})
    """
    job = task_job(tmp_path, lines, RESOURCES)
    alone = muond.train(job)
    on_the_cpu = muond.train(changed(job, {"resources.device": "cpu"}))
    assert alone["scalars"] == pytest.approx(on_the_cpu["scalars"], rel=0.02)
    paused = muond.train(changed(job, {"resources.ranks": 2}), "--until=2")
    assert muond.trajectory(muond.resume(paused)) == muond.trajectory(alone)


def test_prompts_are_continued_alike_on_two_ranks_and_a_step_is_recomputed(muond):
    samples = {"prompts": ["a", "the one", "so"], "max_tokens": 4}
    job = changed(JOB, {"training.steps": 3, "training.samples": samples})
    spread = muond.train(changed(job, {"resources.ranks": 2, "resources.weights": "sharded"}))
    assert spread["samples"] == muond.train(job)["samples"] != []
    assert muond.json("explain", spread["id"], "--step=3", "--recompute")["recomputed"]["matches"]


@pytest.mark.skipif(IS_SIMULATED, reason="the simulator has no Inductor")
def test_a_compiled_model_has_the_same_bits_on_every_rank_and_start(muond):
    model = {"type": "transformers", "config": MISTRAL, "compile": True}
    job = changed(JOB, {"model": model, "training.steps": 4, "data.validation_fraction": None})
    paused = muond.train(changed(job, {"resources.ranks": 2}), "--until=2")
    compiled = muond.resume(paused, {"resources.ranks": 1})
    assert muond.trajectory(compiled) == muond.trajectory(muond.train(job))
    eager = muond.train(changed(job, {"model.compile": False}))
    assert compiled["loss"] == pytest.approx(eager["loss"], rel=0.02)


@pytest.mark.parametrize("width", [16, pytest.param(12, marks=pytest.mark.slow)])
def test_the_experts_of_a_transformers_mixture_run_in_bf16(muond, width):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": width}
    config = MISTRAL | sizes | {"model_type": "qwen3_moe"}
    keys = {"training.steps": 1, "training.profile_steps": 1}
    job = changed(JOB, keys | {"model": {"type": "transformers", "config": config}})
    run, exact = muond.train(job), muond.train(changed(job, {"training.precision": "fp32"}))
    assert muond.metrics(run)[0]["grad_norm"] == pytest.approx(
        muond.metrics(exact)[0]["grad_norm"], rel=0.02
    )
    trace = json.loads(Path(run["run_dir"], "profiles/step-1-rank-0.json").read_text())
    calls = [event for event in trace["traceEvents"] if event.get("name") == "aten::_grouped_mm"]
    assert {tuple(call["args"]["Input type"][:2]) for call in calls} == {("c10::BFloat16",) * 2}


@needs_cuda
def test_inductor_stays_deterministic_where_the_task_compiles_by_itself(muond, tmp_path):
    lines = """
    from torch._inductor import config as inductor
    assert inductor.deterministic
    square = torch.compile(torch.square, backend="eager")

    def loss(net, batch):
        errors = square(net(batch[0]) - batch[1])
        assert inductor.deterministic
        return errors.mean()
    """
    assert muond.train(task_job(tmp_path, lines, RESOURCES))["state"] == "succeeded"


@needs_the_simulator
def test_a_jax_without_a_gpu_is_refused_by_the_key(muond):
    job = ROOT / "examples/tasks/jax_digits.yaml"
    assert "resources.device: is cuda, and this JAX" in muond.ctl("submit", job, status=2).stderr


@needs_the_simulator
def test_the_simulator_is_named_wherever_a_gpu_is(muond):
    run = muond.train(changed(JOB, {"training.steps": 1}))
    for command in (["status"], ["plan", muond.write(JOB)], ["eval", run["id"]]):
        result = muond.ctl(*command)
        assert "simulat" in result.stdout + result.stderr
    assert any("simulator" in warning for warning in run["warnings"])
