"""A task's after_step, evaluate and stream in one example, and its export as a library's model."""

import json
import runpy
import shutil

import pytest
import torch
import transformers
import yaml
from safetensors.torch import load_file
from sklearn.metrics import f1_score

from support.chats import save_tokenizer
from support.daemon import ROOT, changed
from support.plain_loop import PlainLoop
from support.tasks import task_job

EXAMPLE = ROOT / "examples/tasks/self_distillation.py"


@pytest.mark.slow
def test_a_teacher_on_a_stream_equals_a_plain_loop_and_keeps_its_bits(muond, tmp_path):
    notes, arguments = tmp_path / "notes", {"width": 8, "decay": 0.5}
    for path in (EXAMPLE, ROOT / "tests/support/watched_task.py"):
        shutil.copy(path, tmp_path)
    keys = {
        "model.entry": f"{tmp_path}/watched_task.py:build",
        "model.args": {"example": EXAMPLE.stem, "notes": str(notes), "arguments": arguments},
        "training.steps": 6, "training.eval_every": 3, "training.seed": 0,
        "checkpoint": {"every": 1}, "resources.device": "cpu",
    }  # fmt: skip
    job = changed(yaml.safe_load(EXAMPLE.with_suffix(".yaml").read_text()), keys)
    notes.mkdir()
    (notes / "keep").touch()
    alone = muond.train(job)
    (notes / "keep").rename(notes / "kill")
    paused = muond.train(changed(job, {"resources.ranks": 2}), "--until=5")
    assert paused["restarts"] == 1
    shaken = muond.resume(paused, {"resources.ranks": 1})
    assert muond.trajectory(shaken) == muond.trajectory(alone) and alone["warnings"] == []
    assert shaken["samples"] == alone["samples"] and shaken["best"] == alone["best"]

    torch.manual_seed(0)
    task = runpy.run_path(EXAMPLE)["build"](**arguments)
    # The start and each save rehearse twice, and a step has three micro-batches.
    paths = [path for place, path in enumerate(sorted(notes.iterdir())) if place % 5 >= 2]
    plan = json.loads((muond.home / "runs" / alone["id"] / "plan.json").read_text())
    steps = PlainLoop(task, plan).replay(torch.load(path, weights_only=False) for path in paths)
    for row, (loss, _) in zip(muond.metrics(alone), steps, strict=True):
        assert row["loss"] == pytest.approx(loss, rel=1e-4)
        with torch.no_grad():
            task.after_step(task.module)
    muond.ctl("export", alone["id"], tmp_path / "end")
    exported = load_file(tmp_path / "end/model.safetensors")
    torch.testing.assert_close(exported, dict(task.module.state_dict()), rtol=1e-3, atol=1e-4)
    images, _, labels = torch.utils.data.default_collate(task.validation)
    f1 = f1_score(labels, task.module.teacher(images).argmax(1), average="macro")
    assert alone["scalars"]["val_f1"] == pytest.approx(f1)
    assert [row["step"] for row in alone["samples"]] == [3, 6]

    found = muond.json("explain", shaken["id"], "--step=6", "--recompute")
    assert found["recomputed"]["matches"] and found["recomputed"]["from_step"] == 5
    assert [(s["stream"], s["index"]) for s in found["samples"]] == [
        (lane, 5 * 32 + place) for lane in range(3) for place in range(32)
    ]
    other_lanes = muond.ctl("fork", alone["id"], "--step=5", "--set=training.lanes=1", status=2)
    assert "each lane has a stream of its own" in other_lanes.stderr


def test_a_save_has_a_frozen_weight_as_it_was_at_that_step(muond, tmp_path):
    lines = """
    def build():
        net = Net()
        net.count = nn.Parameter(torch.zeros(4096, 4096), requires_grad=False)
        return muond.Task(net, samples(), loss=loss, after_step=lambda net: net.count.add_(1))
    """
    run = muond.train(task_job(tmp_path, lines, {"checkpoint.every": 2}))
    muond.ctl("export", run["id"], tmp_path / "out", "--step=2")
    assert load_file(tmp_path / "out/model.safetensors")["count"].eq(2).all()


JUDGED = """
plain = loss
def loss(net, batch):
    muond.collect(order=batch[1], names=[f"{y:.2f}" for y in batch[1]])
    return plain(net, batch)

def evaluate(net, outputs):
    assert outputs["order"].tolist() == [y for _, y in samples(5)]
    scores = {1: 0.2, 2: 0.7, 3: 0.5, 4: 0.7, 5: 0.1, 6: 0.9}
    first = net(samples(1)[0][0][None]).item()
    return {"f1": scores[muond.step().number], "first": first, "names": outputs["names"]}

def build():
    return muond.Task(Net(), samples(), samples(5), loss=loss, blocks="layers.*", evaluate=evaluate)
"""


def test_the_best_is_kept_and_a_run_stops_alike_with_a_pause_and_sharded_weights(muond, tmp_path):
    keys = {
        "training.steps": 6, "training.eval_every": 1, "training.stop_after_evaluations": 3,
        "training.best": {"metric": "val_f1", "goal": "max"}, "labels.test": "best",
        "checkpoint": {"keep": 1, "keep_best": 1, "keep_every": 3},
    }  # fmt: skip
    job = task_job(tmp_path, JUDGED, keys)
    sharded = changed(job, {"resources.ranks": 2, "resources.weights": "sharded"})
    run = muond.resume(muond.train(sharded, "--until=4"), {"resources.weights": "replicated"})
    assert (run["state"], run["step"], run["best"]["step"]) == ("succeeded", 5, 2)
    saved = [(c["step"], c["score"], c["is_best"]) for c in run["checkpoints"]]
    assert saved == [(2, 0.7, True), (3, 0.5, False), (5, 0.1, False)]
    assert "stopped early" in muond.ctl("resume", run["id"], status=1).stderr
    best = muond.json("eval", run["id"], "--best")
    assert best["scalars"] == muond.metrics(run)[1]["scalars"] and len(best["samples"]) == 5
    assert muond.ctl("metrics", run["id"], "--samples").stdout.count("> names") == 25


def test_the_average_is_evaluated_too_and_may_choose_the_best(muond, tmp_path):
    lines = """
    def loss(net, batch):
        muond.collect(errors=(errors := net(batch[0]) - batch[1]))
        muond.log(size=1, size_ema=2)
        return errors.square().mean()

    def evaluate(net, outputs):
        return {"worst": outputs["errors"].abs().max(), "bias": net.head.bias}

    def build():
        return muond.Task(Net(), samples(), samples(5), loss=loss, blocks="layers.*",
                          evaluate=evaluate)
    """
    keys = {"training.eval_every": 1, "training.ema.decay": 0.5, "checkpoint.keep_best": 1}
    keys["training.best"] = {"metric": "val_worst_ema", "goal": "min"}
    job = task_job(tmp_path, lines, keys)
    sharded = changed(job, {"resources.ranks": 2, "resources.weights": "sharded"})
    run = muond.resume(muond.train(sharded, "--until=2"), {"resources.weights": "replicated"})
    plain = muond.train(changed(job, {"training.ema": None, "training.best": None}))
    rows = [row["scalars"] for row in muond.metrics(run)]
    for row, without in zip(rows, muond.metrics(plain), strict=True):
        assert row.items() > without["scalars"].items()
    assert any("val_size_ema is the task's own" in line for line in run["warnings"])

    listed = muond.ctl("list", "--all", "--sort=val_bias_ema").stdout.splitlines()
    cells = next(line for line in listed if run["id"] in line).split()
    shown = cells[listed[0].split().index("val_bias_ema")]
    assert float(shown) == pytest.approx(rows[-1]["val_bias_ema"], abs=1e-4)

    best = min(rows, key=lambda row: row["val_worst_ema"])
    assert "only with --ema" in muond.ctl("export", run["id"], tmp_path / "live", "--best").stderr
    muond.ctl("export", run["id"], tmp_path / "out", "--best", "--ema")
    mine = runpy.run_path(tmp_path / "mine.py")
    (net := mine["Net"]()).load_state_dict(load_file(tmp_path / "out/model.safetensors"))
    worst = max(abs(net(x[None]) - y).item() for x, y in mine["samples"](5))
    assert best["val_worst_ema"] == pytest.approx(worst, rel=1e-5) != best["val_worst"]
    assert best["val_bias_ema"] == net.head.bias.item()

    lines = lines.replace("evaluate=evaluate", "evaluate=evaluate, evaluate_average=False")
    once = muond.train(task_job(tmp_path, lines, keys | {"training.best": None}))
    last = muond.metrics(once)[-1]["scalars"]
    assert rows[-1].keys() - last.keys() == {"val_worst_ema", "val_bias_ema"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "keys", "words"),
    [
        ("after_step=lambda net: net.head.bias.add_(1)", {}, "wrote to head.bias, which trains"),
        ("after_step=print", {"resources.weights": "sharded"}, "with a task's after_step"),
        ("evaluate=lambda net, _: {'a': net.head.bias.add_(1)}", {}, "evaluate wrote to"),
        ("evaluate=lambda net, _: {'loss': 1}", {}, "cannot give the name 'loss'"),
        ("evaluate=lambda net, _: {'a': torch.ones(3)}", {}, "gave a as a Tensor"),
    ],
)
def test_what_a_hook_may_not_do_is_named(muond, tmp_path, arguments, keys, words):
    lines = f"""
    def build():
        return muond.Task(Net(), samples(), loss=loss, blocks="layers.*", {arguments})
    """
    done = muond.ctl("submit", muond.write(task_job(tmp_path, lines, keys)), "--wait", status=None)
    assert done.returncode != 0 and words in done.stderr


@pytest.mark.slow
def test_a_module_of_transformers_exports_as_one_with_its_tokenizer(muond, tmp_path):
    tokenizer = save_tokenizer(tmp_path / "tokenizer")
    lines = """
    import transformers
    def build():
        tokenizer = transformers.AutoTokenizer.from_pretrained("tokenizer")
        config = transformers.BertConfig(vocab_size=301, hidden_size=8, num_hidden_layers=1,
                                         num_attention_heads=2, intermediate_size=8, num_labels=3)
        data = [{"input_ids": torch.tensor(tokenizer(f"text {n}").input_ids), "labels": n % 3}
                for n in range(9)]
        model = transformers.BertForSequenceClassification(config)
        return muond.Task(model, data, data, tokenizer=tokenizer)
    """
    run = muond.train(task_job(tmp_path, lines))
    texts = [s["text"] for s in muond.json("explain", run["id"], "--step=1")["samples"]]
    assert all(text.startswith("<go>text ") for text in texts)
    shutil.rmtree(tmp_path / "tokenizer")
    muond.ctl("export", run["id"], tmp_path / "out")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "out")
    loaded = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    batch = loaded([f"text {n}" for n in range(9)], return_tensors="pt")
    assert batch.input_ids[4].tolist() == tokenizer("text 4").input_ids
    loss = model(batch.input_ids, labels=torch.arange(9) % 3).loss.item()
    assert run["val_loss"] == pytest.approx(loss, rel=1e-5)
