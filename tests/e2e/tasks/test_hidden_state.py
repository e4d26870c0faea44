"""What a loss keeps outside its buffers is refused, and alike with and without a pause."""

import pytest

from support.daemon import changed
from support.tasks import task_job

COUNTER = """
plain, calls = loss, []
def loss(net, batch):
    calls.append(1)
    return plain(net, batch) * len(calls)
"""
# It follows the student once, at a step that is not saved.
TEACHER = """
teacher = Net()
def loss(net, batch):
    if muond.step().number == 2:
        teacher.load_state_dict(net.state_dict())
    return (net(batch[0]) - teacher(batch[0]).detach() - batch[1]).square().mean()
"""
SHADOW = """
shadow = {"last": 0}
def loss(net, batch):
    if shadow["last"] < muond.step().number:
        shadow["last"] = muond.step().number
        for name, weight in net.named_parameters():
            shadow[name] = 0.9 * shadow.get(name, weight.detach()) + 0.1 * weight.detach()
    weights = {name: shadow[name] for name, _ in net.named_parameters()}
    taught = torch.func.functional_call(net, weights, batch[0])
    return (net(batch[0]) - taught - batch[1]).square().mean()
"""
FROZEN = """
def build():
    net = Net()
    net.first.requires_grad_(False)
    return muond.Task(net, samples(), loss=write)
def write(net, batch):
    if muond.step().number >= 6:
        net.first.bias.data = net.first.bias * 0.9
    return loss(net, batch)
"""
LATCH = """
plain, scale = loss, [1]
def loss(net, batch):
    if muond.step().number == 2:
        scale[0] = 3
    return plain(net, batch) * scale[0]
"""
PERIODIC = TEACHER.replace("number == 2", "number % 4 == 0")
# The loss's value is the same for any count.
GRADIENT = """
calls = 0
def loss(net, batch):
    global calls
    calls += 1
    out = net(batch[0])
    return (out.detach() + (out - out.detach()) / calls - batch[1]).square().mean()
"""
AFTER = """
def build():
    net = Net()
    net.calls = 0
    net.register_buffer("mean", torch.ones(()))
    net.register_buffer("cache", torch.ones(()), persistent=False)
    scaled = lambda net, batch: loss(net, batch) * net.mean * net.cache
    return muond.Task(net, samples(), loss=scaled, after_step=after)
def after(net):
    %s
"""
# A module outside the task's changes at each pass, but the loss does not depend on that.
HARMLESS = """
norm = nn.BatchNorm1d(4).requires_grad_(False)
def loss(net, batch):
    return (net(norm(torch.cat([batch[0], -batch[0]]))).mean() - batch[1]).square().mean()
"""


def test_a_counter_is_refused_unless_the_job_gives_up_its_bits(muond, tmp_path):
    failed = muond.train(task_job(tmp_path, COUNTER), status=1)
    assert "gave two losses" in failed["error"] and failed["step"] == 0
    run = muond.train(task_job(tmp_path, COUNTER, {"training.deterministic": False}))
    assert "not a pure function" in run["warnings"][-1]


@pytest.mark.parametrize("flags", [[], pytest.param(["--until=7"], marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("lines", "words"),
    [
        (TEACHER, "the loss reads teacher.first.weight"),
        pytest.param(SHADOW, "shadow.first.weight", marks=pytest.mark.slow),
        pytest.param(LATCH, "the loss reads scale.0", marks=pytest.mark.slow),
        pytest.param(PERIODIC, "the loss reads teacher.first", marks=pytest.mark.slow),
        pytest.param(GRADIENT, "the loss reads calls", marks=pytest.mark.slow),
        (AFTER % "net.calls += 1; net.mean.add_(1 / net.calls)", "after_step reads module.calls"),
        pytest.param(AFTER % "net.cache.mul_(0.9)", "reads module.cache", marks=pytest.mark.slow),
        (FROZEN, "wrote to the parameter first.bias"),
    ],
    ids=["teacher", "shadow", "latch", "periodic", "gradient", "after", "cache", "frozen"],
)
def test_a_late_write_reaches_no_checkpoint(muond, tmp_path, lines, words, flags):
    run = muond.train(task_job(tmp_path, lines, {"training.steps": 8}), *flags, status=1)
    assert words in run["error"] and not run["checkpoints"]


@pytest.mark.slow
def test_a_resume_refuses_a_loss_that_has_lost_its_state(muond, tmp_path):
    lines = (
        LATCH.replace("[1]", '["1"]')
        .replace("= 3", '= "3"')
        .replace("* scale[0]", "* int(scale[0])")
    )
    paused = muond.train(task_job(tmp_path, lines), "--until=3")
    refusal = muond.ctl("resume", paused["id"], "--wait", status=1).stderr
    assert "before the save of step 3" in refusal


@pytest.mark.slow
def test_state_that_the_loss_does_not_read_is_no_trouble(muond, tmp_path):
    for lines in (HARMLESS, AFTER % "net.calls += 1; net.mean.mul_(0.9)"):
        job = task_job(tmp_path, lines, {"checkpoint.every": 1})
        run = muond.resume(muond.train(job, "--until=2"))
        untried = muond.train(changed(job, {"training.deterministic": False}))
        assert run["warnings"] == [] and run["fingerprint"] == untried["fingerprint"]


@pytest.mark.slow
def test_ranks_with_different_losses_are_refused(muond, tmp_path):
    lines = """
    import os
    plain = loss
    def loss(net, batch):
        return plain(net, batch) * (1 + int(os.environ["OMPI_COMM_WORLD_RANK"]))
    """
    run = muond.train(task_job(tmp_path, lines, {"resources.ranks": 2}), status=1)
    assert "on rank 1" in run["error"] and "rank_variables" in run["error"]
