"""A job whose model is a Python file: what its code may do, and what happens when it goes wrong."""

import csv
import json
import os
import pty
import runpy
import shutil
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from support import checkpoints
from support.daemon import changed, eventually, processes_of
from support.tasks import task_job

EAGER = """
class Noisy:
    def __len__(self):
        return 24
    def __getitem__(self, index):
        x = samples()[index][0] + random.random() + np.random.rand() + torch.rand(())
        return x.repeat(1 + index % 3, 1)

class Eager(Net):
    def __init__(self):
        super().__init__()
        self.unused, self.twin = nn.Linear(2, 2), nn.Linear(6, 1)
        self.twin.weight = self.head.weight
        self.scale = nn.Parameter(torch.ones(3, dtype=torch.float64))
        self.table = nn.Embedding(5, 6, sparse=True)
        self.register_buffer("seen", torch.zeros((), dtype=torch.long))
        self.register_buffer("level", torch.zeros(()))
        self.register_buffer("view", torch.arange(4.0)[1:])

    def forward(self, x):
        self.seen += len(x)
        x = self.first(x) + self.table(torch.tensor(len(x) % 5))
        for index, layer in enumerate(self.layers):
            if index != len(x) % 3:
                x = x + layer(nn.functional.dropout(x, 0.3, self.training))
        if len(x) > 3:
            self.level = self.level + x.float().mean()
        return (self.head(x) + self.twin(x)).float() * self.scale.sum().float()

def loss(net, rows):
    if len(rows) > 4:
        muond.log(long_rows=len(rows))
    return (net(rows) - random.random()).square().sum(), len(rows)

def build():
    return muond.Task(Eager(), Noisy(), loss=loss, collate=torch.cat, blocks="layers.*")
"""


def test_eager_code_gives_the_same_bits_in_every_layout(muond, tmp_path):
    keys = {
        "training.precision": "bf16",
        "training.stats_every": 2,
        "data.validation_fraction": 0.2,
    }
    job = task_job(tmp_path, EAGER, keys)
    alone = muond.train(job)
    assert ["scale is FP64" in warning for warning in alone["warnings"]] == [True]
    others = {"resources.ranks": 2, "resources.weights": "sharded", "data.workers": 2}
    spread = muond.train(changed(job, others))
    assert muond.trajectory(spread) == muond.trajectory(alone)
    assert spread["scalars"] == alone["scalars"] != {}
    eventually(lambda: not processes_of(spread["id"]))

    updates = {
        p["name"]: p["updates"] for p in checkpoints.manifest(alone["checkpoints"][0])["parameters"]
    }
    assert (updates["unused.weight"], updates["head.weight"], updates["table.weight"]) == (0, 4, 4)
    assert "layers.0.0.weight" in muond.ctl("metrics", alone["id"], "--parameters").stdout
    muond.ctl("export", alone["id"], tmp_path / "out")
    module = runpy.run_path(tmp_path / "mine.py")["Eager"]()
    module.load_state_dict(load_file(tmp_path / "out/model.safetensors"), strict=True)
    assert 4 * 2 <= module.seen <= 4 * 6 and module.level != 0


@pytest.mark.slow
def test_ranks_agree_on_the_order_of_a_set_and_a_wrapper_stays_out_of_the_export(muond, tmp_path):
    lines = """
    def plain():
        return nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))

    def loss(net, batch):
        return (net(batch[0]) - list(set("abcdefghijklmnopqrstuvwxyz")).index("a")).square().mean()

    def build():
        from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
        return muond.Task(checkpoint_wrapper(plain()), samples(), loss=loss)
    """
    runs = [muond.train(task_job(tmp_path, lines, {"resources.ranks": n})) for n in (1, 2)]
    assert muond.trajectory(runs[0]) == muond.trajectory(runs[1])
    muond.ctl("export", runs[1]["id"], tmp_path / "out")
    module = runpy.run_path(tmp_path / "mine.py")["plain"]()
    module.load_state_dict(load_file(tmp_path / "out/model.safetensors"), strict=True)


@pytest.mark.slow
def test_several_threads_gather_a_gradient_in_one_order(muond, tmp_path):
    lines = """
    def loss(net, batch):
        picked = net(batch[0])[torch.randint(len(batch[0]), (1_000_000,))]
        return (picked * torch.randn(len(picked))).mean()
    """
    job = task_job(tmp_path, lines, {"resources.threads_per_rank": 2})
    assert muond.trajectory(muond.train(job)) == muond.trajectory(muond.train(job))


def test_a_steps_loss_is_over_all_targets_of_all_tasks_and_a_skipped_step_keeps_the_buffers(
    muond, tmp_path
):
    lines = """
    class Arm(nn.Module):
        def __init__(self, body):
            super().__init__()
            self.body, self.norm = body, nn.BatchNorm1d(4, affine=False)

    def masked(arm, batch):
        arm.norm(batch[0])
        errors = (arm.body(batch[0]) - batch[1]).square()[batch[1] > 0]
        return errors.sum() * (torch.nan if muond.step().number == 2 else 1), len(errors)

    def build():
        body, whole = Net(), lambda arm, batch: loss(arm.body, batch)
        return {"a": muond.Task(Arm(body), samples(6), loss=masked),
                "b": muond.Task(Arm(body), samples(6), loss=whole, weight=3)}
    """
    keys = {"training.steps": 2, "training.muon.momentum": 0, "training.adamw.betas": [0, 0.9]}
    run = muond.train(task_job(tmp_path, lines, keys | {"resources.ranks": 2}))
    muond.ctl("export", run["id"], tmp_path / "out")
    assert load_file(tmp_path / "out/model.safetensors")["a.norm.num_batches_tracked"] == 1

    mine = runpy.run_path(tmp_path / "mine.py")
    torch.manual_seed(0)
    net, (x, y) = mine["Net"](), torch.utils.data.default_collate(mine["samples"](6))
    errors = (net(x) - y).square()
    loss = (errors[y > 0].sum() + 3 * errors.sum()) / ((y > 0).sum() + 6)
    loss.backward()
    first, second = muond.metrics(run)
    assert first["loss"] == pytest.approx(loss.item(), rel=1e-6) and second["skipped_steps"] == 1
    means = {"a/loss": errors[y > 0].mean().item(), "b/loss": errors.mean().item()}
    assert first["scalars"] == pytest.approx(means, rel=1e-6)
    gradients = {f"a.body.{name}": p.grad for name, p in net.named_parameters()}
    torch.testing.assert_close(checkpoints.state(run["checkpoints"][0], "momentum"), gradients)


def test_a_run_keeps_its_code_and_a_fork_takes_the_new(own_muond, tmp_path):
    muond = own_muond  # A backup takes every run, and other tests leave damaged ones.
    tmp_path /= "project"
    for folder in ("parts", "src", "../lib"):
        (tmp_path / folder).mkdir(parents=True)
    files = {"parts/early.py": "from .late import LATE\nEARLY = 1", "parts/late.py": "LATE = 2"}
    files |= {"lazy.py": "LAZY = 4", "src/far.py": "FAR = 8", "beside.txt": "16", "unused.py": ""}
    files |= {"../lib/outer.py": "OUTER = 0x10", "run.py": "RUN = 0x20", "parts/p.py": "P = 0x40"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    lines = """
    from pathlib import Path
    sys.path.insert(0, str(Path(__file__).parent / "src"))
    sys.path.append("../lib")
    import importlib.util, runpy
    from parts import early
    import far
    plain = loss
    def loss(net, batch):
        import lazy, outer
        spec = importlib.util.spec_from_file_location("p", "parts/p." + "py")
        spec.loader.exec_module(by_path := importlib.util.module_from_spec(spec))
        exec(Path("run.py").read_text(), executed := {})
        muond.log(executed=executed["RUN"])
        muond.log(loaded=outer.OUTER + runpy.run_path("run.py")["RUN"] + by_path.P)
        data = sum(int(Path(p, "beside.txt").read_text()) for p in (Path(__file__).parent, "."))
        muond.log(code=early.EARLY + early.LATE + lazy.LAZY + far.FAR, data=data)
        return plain(net, batch)
    """
    paused = muond.train(task_job(tmp_path, lines, {"training.eval_every": 2}), "--until=2")
    code = Path(paused["run_dir"], "code")
    kept = {str(path.relative_to(code)) for path in code.rglob("*") if path.is_file()}
    assert kept == {"mine.py", f".elsewhere{tmp_path.parent}/lib/outer.py", *files} - {
        "beside.txt",
        "unused.py",
        "../lib/outer.py",
    }

    for name, text in files.items():
        (tmp_path / name).write_text(text + "00" if text and name.endswith(".py") else text)
    (tmp_path / "mine.py").write_text((tmp_path / "mine.py").read_text().replace("code=", "new="))
    fork = muond.json("fork", paused["id"], "--wait")
    (tmp_path / "mine.py").unlink()
    run = muond.resume(paused)
    assert [run["scalars"][name] for name in ("code", "data", "loaded", "executed")] == [
        15,
        32,
        0x70,
        0x20,
    ]
    assert fork["scalars"]["loaded"] == 0x7000
    assert (fork["scalars"]["new"], fork["fingerprint"]) == (1500, run["fingerprint"])

    compared = muond.ctl("compare", run["id"], fork["id"]).stdout
    assert ["new", "-", "1500"] in [line.split() for line in compared.splitlines()]
    table = list(
        csv.DictReader(muond.ctl("metrics", run["id"], "--format=csv").stdout.splitlines())
    )
    assert [row["val_code"] for row in table] == ["", "15.0", "", "15.0"]
    address, _, token = muond.ctl("dashboard").stdout.strip().partition("?token=")
    page = urllib.request.Request(
        f"{address}api/runs/{run['id']}/series", headers={"Authorization": f"Bearer {token}"}
    )
    series = json.load(urllib.request.urlopen(page))
    assert series["code"] == [[step, 15] for step in (1, 2, 3, 4)] and series["val_code"] == [
        [2, 15],
        [4, 15],
    ]
    events = EventAccumulator(str(Path(run["run_dir"], "tensorboard"))).Reload()
    assert [event.step for event in events.Scalars("val_code")] == [2, 4]

    muond.ctl("backup", tmp_path / "backup")
    assert (tmp_path / "backup/runs" / run["id"] / "code/lazy.py").read_text() == "LAZY = 4"


@pytest.mark.parametrize("place", ["loss", "loading process"])
def test_an_exception_fails_the_run_once_with_its_traceback(muond, tmp_path, place):
    lines = """
    def divide(by):
        return 1 // by
    """ + {
        "loss": """
    plain = loss
    def loss(net, batch):
        return plain(net, batch) * divide(muond.step().number - 2)
    """,
        "loading process": """
    def build():
        return muond.Task(Net(), samples(), loss=loss, collate=lambda rows: divide(0))
    """,
    }[place]
    job = task_job(tmp_path, lines, {"resources.ranks": 2, "data.workers": 1})
    waited = muond.ctl("submit", muond.write(job), "--wait", status=1)
    run = muond.json("inspect", waited.stdout.strip())
    assert (run["state"], run["restarts"]) == ("failed", 0) and "ZeroDivisionError" in run["error"]
    for text in (waited.stderr, muond.ctl("inspect", run["id"]).stdout):
        assert ", in divide\n      return 1 // by\n" in text
    eventually(lambda: not processes_of(run["id"]))


@pytest.mark.parametrize(
    ("lines", "keys", "words"),
    [
        (
            "import not_a_package",
            {},
            ['mine.py", line', f"install it for {shutil.which('python')}"],
        ),
        ("", {"model.args": {"depth": 3}}, ["unexpected keyword argument 'depth'", "in build\n"]),
        ("def build(): return Net()", {}, ["gave a Net, and must give a muond.Task"]),
        (
            "def build(): return muond.Task(Net(), samples())",
            {"resources.weights": "sharded"},
            ["`blocks`"],
        ),
        ("", {"model.python": "/nowhere/python"}, ["/nowhere/python is no program"]),
        ("", {"model.entry": "mine.py"}, ["must name a function too"]),
        ("", {"data.train": "text.txt"}, ["brings its own data"]),
        ("", {"training.muon.qk_clip": 1}, ["needs a built-in model or `type: transformers`"]),
    ],
)
def test_what_cannot_work_is_refused_at_submit(muond, tmp_path, lines, keys, words):
    refusal = muond.refusal(task_job(tmp_path, lines, keys))
    assert all(own in refusal for own in words), refusal


def test_an_interpreter_without_muond_is_named(own_muond, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    job = own_muond.write(task_job(tmp_path))
    path = f"{tmp_path}/bare/bin:{os.environ['PATH']}"
    refusal = own_muond.ctl("plan", job, status=2, env={"PATH": path, "PYTHONPATH": ""}).stderr
    assert f"{tmp_path}/bare/bin/python cannot import muond" in refusal


@pytest.mark.parametrize(
    ("body", "weights", "words"),
    [
        (
            "x = batch[0].requires_grad_(); "
            "return torch.autograd.grad(net(x).sum(), x, create_graph=True)[0].square().mean()",
            "sharded",
            "sharded cannot go with a loss that takes a gradient",
        ),
        (
            "return net(batch[0]).mean() + sum(p.square().sum() for p in net.parameters())",
            "sharded",
            "a block's weights are empty outside it",
        ),
        (
            "net.first.bias.data.mul_(muond.step().number); return net(batch[0]).mean()",
            "replicated",
            "its loss wrote to the parameter first.bias",
        ),
    ],
)
def test_a_loss_that_would_train_wrongly_fails_by_name(muond, tmp_path, body, weights, words):
    job = task_job(tmp_path, f"def loss(net, batch): {body}", {"resources.weights": weights})
    assert words in muond.train(job, status=1)["error"]


def test_arguments_keep_their_types_and_an_override_changes_one(muond, tmp_path):
    lines = """
    def build(**given):
        raise ValueError(repr(given))
    """
    task_job(tmp_path, lines)
    job = tmp_path / "job.yaml"
    job.write_text("""
model:
  type: python
  entry: mine:build
  args: {rate: 1e-3, n: 64, on: true, code: "007", Name: Mixed Case, none: null, gone: 1,
         deep: {b: [1, x], a: 2}}
training: {steps: 1, batch_size: 2}
""")
    flags = ["--set=model.args.deep.a=3", "--set=model.args.gone=null"]
    expected = {"Name": "Mixed Case", "code": "007", "deep": {"a": 3, "b": [1, "x"]}, "n": 64}
    expected |= {"none": None, "on": True, "rate": 0.001}
    assert repr(expected) in muond.ctl("plan", job, *flags, status=2).stderr


def test_the_foreground_has_the_terminal_and_the_daemons_bits(muond, tmp_path):
    lines = """
    plain = loss
    def loss(net, batch):
        if sys.stdin.isatty() and muond.step().number == 3 and not muond.step().training:
            print("about to stop")
            breakpoint()
        return plain(net, batch)
    """
    job = task_job(tmp_path, lines, {"training.eval_every": 3, "resources.ranks": 2})
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"p 'rows', len(batch[0])\nc\n" * 3)
    done = subprocess.run(
        ["muonctl", "run", muond.write(job)],
        env=muond.env,
        stdin=terminal,
        capture_output=True,
        text=True,
        timeout=180,
    )
    os.close(keyboard)
    os.close(terminal)
    assert done.returncode == 0, done.stderr
    assert "about to stop" in done.stdout and "('rows', 1)" in done.stdout
    assert muond.train(job)["fingerprint"] in done.stderr


@pytest.mark.slow
def test_compiled_blocks_give_the_same_bits_in_every_layout(muond, tmp_path):
    job = task_job(tmp_path, keys={"model.compile": True, "training.profile_steps": 4})
    alone = muond.train(job)
    assert (
        "CompiledFunctionBackward"
        in Path(alone["run_dir"], "profiles/step-4-rank-0.json").read_text()
    )
    spread = muond.train(changed(job, {"resources.ranks": 2, "resources.weights": "sharded"}))
    assert muond.trajectory(spread) == muond.trajectory(alone)
    assert alone["loss"] == pytest.approx(muond.train(task_job(tmp_path))["loss"], rel=1e-4)


def test_two_parameters_that_autograd_gives_one_gradient(muond, tmp_path):
    lines = """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.a, self.b = nn.Parameter(torch.zeros(4)), nn.Parameter(torch.zeros(4))

        def build():
            loss = lambda net, x: (x * (net.a.unsqueeze(0) + net.b.unsqueeze(0))).sum(1).mean()
            return muond.Task(Net(), [torch.ones(4)] * 8, loss=loss)
    """
    run = muond.train(task_job(tmp_path, lines, {"training.batch_size": 8, "training.steps": 1}))
    assert muond.metrics(run)[0]["grad_norm"] == pytest.approx(8**0.5)
