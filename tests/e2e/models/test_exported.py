import json
import random
import runpy
import shutil

import pytest
import torch
import transformers
import yaml
from safetensors.torch import load_file, save_file
from torch import nn

import muond as package
from muond.exporting._compiler import _describe_parameters
from support import checkpoints
from support.daemon import ROOT, changed

TINY_ENCODER = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def example(name, folder):
    """The example's module or modules, and its job as a file in `folder` would give it."""
    made = runpy.run_path(ROOT / f"examples/exported/{name}.py")["prepare"](folder)
    text = (ROOT / f"examples/exported/{name}.yaml").read_text()
    return made, changed(
        yaml.safe_load(text.replace("made/", f"{folder}/")), {"training.steps": 12}
    )


def check_same_bits(muond, job):
    whole = muond.train(changed(job, {"resources.ranks": 1}))
    paused = muond.train(
        changed(job, {"resources.ranks": 3, "resources.layout": "rows"}), "--until=5"
    )
    assert muond.trajectory(muond.resume(paused, {"resources.ranks": 2})) == muond.trajectory(whole)
    return whole


@pytest.mark.slow
def test_a_convolutional_classifier_with_dropout(muond, tmp_path):
    model, job = example("classifier", tmp_path)
    plan = {p["name"]: p for p in muond.json("plan", muond.write(job))["parameters"]}
    assert [name for name, p in plan.items() if p["route"] == "muon"] == [
        "features.0.weight",
        "features.3.weight",
    ]
    assert [(m["rows"], m["cols"]) for m in plan["features.3.weight"]["matrices"]] == [(16, 72)]

    run = check_same_bits(muond, changed(job, {"data.validation_split": "end"}))
    muond.ctl("export", run["id"], tmp_path / "trained")
    model.load_state_dict(load_file(tmp_path / "trained" / "model.safetensors"))
    data = load_file(tmp_path / "bars.safetensors")
    # 203 samples: 25 batches and three more.
    assert model.eval()(**{k: v[-203:] for k, v in data.items()}).item() == pytest.approx(
        run["val_loss"], rel=1e-5
    )

    save_file(data | {"label": data["label"].int()}, tmp_path / "wrong")
    assert "is I32 [2030], and should be I64" in muond.refusal(
        changed(job, {"data.train": str(tmp_path / "wrong")})
    )
    assert "exported for 8 samples" in muond.refusal(changed(job, {"training.micro_batch_size": 4}))
    for key, value in (("torch", "1.0.0"), ("device", "cuda")):
        other = shutil.copytree(tmp_path / "classifier", tmp_path / key) / "muond.json"
        other.write_text(json.dumps(json.loads(other.read_text()) | {key: value}))
        assert f"exported for {key} {value}" in muond.refusal(
            changed(job, {"model.from": str(other.parent)})
        )


@pytest.mark.slow
def test_two_tasks_with_forces_share_one_descriptor(muond, tmp_path):
    models, job = example("potential", tmp_path)
    check_same_bits(muond, job)

    # One batch's worth of data, so that the first step's gradient is known.
    loss = 0
    for task in job["data"]["tasks"]:
        data = {name: tensor[:12].clone() for name, tensor in load_file(task["train"]).items()}
        save_file(data, task["train"])
        loss = loss + task["weight"] * models[task["name"]](**data)
    loss.backward()
    keys = {"data.validation_fraction": None, "optimizer.momentum": 0, "optimizer.adam_beta1": 0}
    run = muond.train(changed(job, keys), "--until=1")
    assert run["loss"] == pytest.approx(loss.item(), rel=1e-5)
    expected = {name: p.grad for name, p in nn.ModuleDict(models).named_parameters()}
    torch.testing.assert_close(
        checkpoints.state(run["checkpoints"][0], "momentum"), expected, rtol=1e-4, atol=1e-5
    )
    saved = checkpoints.manifest(run["checkpoints"][0])["parameters"]
    assert [(p["route"], p["matrix_rows"]) for p in saved[:4]] == [
        ("adam", []),
        ("muon", [6] * 2),
        ("muon", [8] * 4),
        ("adamw", []),
    ]


class Loss(nn.Module):
    def __init__(self, layer, finish=torch.mean):
        super().__init__()
        self.layer, self.finish = layer, finish

    def forward(self, x):
        return self.finish(self.layer(x))


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.step = 0

    def forward(self, x):
        self.step += 1
        return super().forward(x) * self.step


@pytest.mark.parametrize(
    ("module", "options", "reason"),
    [
        (Loss(Counting()), {}, "changes the attribute layer.step.*type: python"),
        (Loss(nn.Linear(3, 3), lambda y: y.sum() * random.random()), {}, "`random`.*type: python"),
        (Loss(nn.BatchNorm1d(3)), {}, "changes the buffer layer.running_mean"),
        (Loss(nn.Linear(3, 3), lambda y: y), {}, "must return the loss"),
        (
            Loss(nn.Linear(3, 3), lambda y: y.sum() if y.sum() > 0 else y.mean()),
            {},
            "cannot be traced",
        ),
        (Loss(nn.Linear(3, 3).double()), {}, "torch.float64"),
        (Loss(nn.Linear(3, 3)), {"heads": ["head"]}, "matches no parameter"),
    ],
)
def test_what_cannot_be_exported_is_refused_with_the_reason(tmp_path, module, options, reason):
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    with pytest.raises(package.ExportError, match=reason):
        package.export(module, [torch.randn(4, 3)], tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())
    torch.testing.assert_close(module.state_dict(), before)


def test_an_export_leaves_the_callers_determinism_setting(tmp_path, request):
    request.addfinalizer(lambda: torch.set_deterministic_debug_mode("default"))
    torch.set_deterministic_debug_mode("warn")
    with pytest.raises(package.ExportError, match="must return the loss"):
        package.export(nn.Linear(3, 2), [torch.randn(4, 3)], tmp_path / "out")
    assert torch.is_deterministic_algorithms_warn_only_enabled()


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 5)

    def forward(self, x, labels):
        loss = nn.functional.cross_entropy(
            self.layer(x).flatten(0, 1), labels.flatten(), reduction="sum"
        )
        return loss, labels.ge(0).sum()


@pytest.mark.slow
def test_a_sum_and_a_count_give_the_mean_over_the_live_targets(muond, tmp_path):
    torch.manual_seed(0)
    model, files = Masked(), {}
    for name, live in {"train": [1, 1, 1, 6], "validation": [2, 5, 0]}.items():
        labels = torch.randint(5, (len(live), 6)).masked_fill(
            torch.arange(6) >= torch.tensor(live)[:, None], -100
        )
        files[name] = {"x": torch.randn(len(live), 6, 3), "labels": labels}
        save_file(files[name], tmp_path / name)
    package.export(model, {key: x[:2] for key, x in files["train"].items()}, tmp_path / "model")
    run = muond.train({
        "model": {"type": "exported", "from": str(tmp_path / "model")},
        "data": {name: str(tmp_path / name) for name in files},
        "training": {"steps": 1, "batch_size": 4, "adamw": {"lr": 0}},
        "resources": {"device": "cpu", "ranks": 2},
    })  # fmt: skip
    loss, validation = (torch.div(*model(**data)) for data in files.values())
    loss.backward()
    norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters()])
    (row,) = muond.metrics(run)
    found = [row["loss"], row["grad_norm"], row["val_loss"]]
    assert found == pytest.approx([loss.item(), norm.item(), validation.item()], rel=1e-5)


@pytest.mark.slow
def test_a_mean_under_a_mask_is_refused_for_a_batch_of_several_parts(muond, tmp_path):
    class Mean(Masked):
        def forward(self, x, labels):
            return torch.div(*super().forward(x, labels))

    data = {"x": torch.randn(2, 3, 3), "labels": torch.tensor([[1, 2, 3], [4, -100, -100]])}
    save_file(data, tmp_path / "train")
    package.export(Mean(), data, tmp_path / "model")
    job = {
        "model": {"type": "exported", "from": str(tmp_path / "model")},
        "data": {"train": str(tmp_path / "train")},
        "training": {"steps": 1, "batch_size": 2},
    }
    muond.ctl("plan", muond.write(job))
    assert "return (sum, count)" in muond.refusal(changed(job, {"training.batch_size": 4}))


def test_a_bert_with_a_mask_exports_or_names_the_way_out(tmp_path):
    class Classifier(transformers.BertForSequenceClassification):
        def forward(self, input_ids, attention_mask, labels):
            return super().forward(input_ids, attention_mask, labels=labels).loss

    model = Classifier(transformers.BertConfig(vocab_size=9, **TINY_ENCODER))
    ones = torch.ones(2, 4, dtype=torch.long)
    with pytest.raises(package.ExportError, match="type: python") as refusal:
        package.export(model, [ones, ones, ones[:, 0]], tmp_path / "out")
    assert "make_fx" not in str(refusal.value)


def test_a_vision_transformers_tokens_and_positions_are_tables():
    model = transformers.ViTModel(
        transformers.ViTConfig(image_size=8, patch_size=4, **TINY_ENCODER)
    )
    roles = {about["name"]: about["role"] for about in _describe_parameters(model, ())}
    assert roles["embeddings.cls_token"] == roles["embeddings.position_embeddings"] == "table"
    assert roles["embeddings.patch_embeddings.projection.weight"] == "convolution"
