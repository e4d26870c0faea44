"""What test_models.py leaves open about `deepseek_v3`."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from support import checkpoints
from support.chats import chat_job, expected, made_up_chats, mean_loss, save_chats, save_tokenizer
from support.daemon import ROOT, changed
from support.families import (
    INPUTS,
    LENGTH,
    TARGETS,
    job_for,
    random_model,
    stored_gradients,
    summed_loss,
    validation_loss,
)

FAMILY = "deepseek_v3"
MOONLIGHT = {
    "q_lora_rank": None, "n_group": 1, "topk_group": 1, "attention_bias": False,
    "rope_parameters": {"rope_type": "default", "rope_theta": 50.0},
}  # fmt: skip
WIDE_VALUES = {"v_head_dim": 20, "rope_interleave": False, "norm_topk_prob": False}


@pytest.mark.parametrize("config", [MOONLIGHT, WIDE_VALUES])
def test_other_shapes_match_transformers(muond, tmp_path, config):
    model = random_model(FAMILY, **config)
    run = muond.train(job_for(model, tmp_path))
    loss = summed_loss(model, INPUTS, TARGETS) / TARGETS.numel()
    assert muond.metrics(run)[0]["loss"] == pytest.approx(loss.item(), rel=1e-6)
    loss.backward()
    ours = checkpoints.state(run["checkpoints"][0], "momentum")
    torch.testing.assert_close(ours, stored_gradients(model, tmp_path), rtol=1e-4, atol=2e-6)
    muond.ctl("export", run["id"], tmp_path / "export")
    assert validation_loss(tmp_path / "export") == pytest.approx(run["val_loss"], rel=1e-6)


def test_a_folder_as_deepseek_publishes_it(muond, tmp_path):
    job = job_for(random_model(FAMILY), tmp_path)
    plain, folder = muond.train(job), tmp_path / "model"
    more = {
        "aux_loss_alpha": 0.001, "seq_aux": True, "ep_size": 1, "moe_layer_freq": 1, "auto_map": {},
        "num_nextn_predict_layers": 1, "scoring_func": "sigmoid", "topk_method": "noaux_tc",
    }  # fmt: skip
    config = json.loads((folder / "config.json").read_text()) | more
    (folder / "config.json").write_text(json.dumps(config))
    further = {f"model.layers.3.{name}.weight": torch.ones(3) for name in ("eh_proj", "enorm")}
    save_file(load_file(folder / "model.safetensors") | further, folder / "model.safetensors")
    assert muond.train(job)["fingerprint"] == plain["fingerprint"]
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "kimi_k2"}))
    assert muond.train(job)["fingerprint"] == plain["fingerprint"]
    (folder / "config.json").write_text(json.dumps(config | {"scoring_func": "softmax"}))
    assert "scoring_func: would change the maths" in muond.refusal(job)
    (folder / "config.json").write_text(
        json.dumps(config | {"quantization_config": {"fmt": "e4m3"}})
    )
    assert muond.refusal(job).endswith("start from a folder of unquantized ones\n")


def test_a_bias_that_is_no_number_fails_the_run(muond, tmp_path):
    model = random_model(FAMILY)
    model.model.layers[2].mlp.gate.e_score_correction_bias[3] = torch.nan
    assert "a router's bias has a NaN" in muond.train(job_for(model, tmp_path), status=1)["error"]


@pytest.mark.parametrize(("saved", "rate"), [(["gate"], 0.3), ([], 0)])
def test_peft_loads_an_adapter_with_the_biases_that_it_trained_under(muond, tmp_path, saved, rate):
    lora = {"rank": 2, "targets": ["o_proj"], "modules_to_save": saved}
    keys = {"model.lora": lora, "model.router_bias_rate": rate}
    run = muond.train(job_for(random_model(FAMILY), tmp_path, keys))
    muond.ctl("export", run["id"], tmp_path / "adapter", "--adapter")
    model = peft.PeftModel.from_pretrained(random_model(FAMILY), tmp_path / "adapter")
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert validation_loss(tmp_path / "merged") == pytest.approx(run["val_loss"], rel=1e-6)


def test_no_adapter_leaves_out_biases_that_a_forks_parent_moved(muond, tmp_path):
    keys = {"model.lora": {"rank": 2, "targets": ["o_proj"]}, "model.router_bias_rate": 0.05}
    run = muond.train(job_for(random_model(FAMILY), tmp_path, keys))
    flags = ("--set=model.router_bias_rate=0", "--set=training.steps=3", "--wait")
    forked = muond.ctl("fork", run["id"], *flags)
    assert "kept the routers' biases" in forked.stderr
    refused = muond.ctl("export", forked.stdout.strip(), tmp_path / "a", "--adapter", status=2)
    assert "would lose model.layers.1.mlp.gate.e_score_correction_bias" in refused.stderr


def test_each_bias_moves_against_its_load_over_the_whole_batch(muond, tmp_path):
    model, counts = random_model(FAMILY), []
    for layer in model.model.layers[1:]:
        layer.mlp.experts.register_forward_pre_hook(
            lambda _, given: counts.append(given[1].flatten().bincount(minlength=12))
        )
    model(INPUTS)
    keys = {"model.router_bias_rate": 0.05, "training.micro_batch_size": 1, "resources.ranks": 3}
    run = muond.train(job_for(model, tmp_path, keys))
    muond.ctl("export", run["id"], tmp_path / "export", "--step=1", "--dtype=bf16")
    exported = load_file(tmp_path / "export/model.safetensors")
    for number, own in enumerate(counts, 1):
        name = f"model.layers.{number}.mlp.gate.e_score_correction_bias"
        moved = model.get_buffer(name) + 0.05 * (own.float().mean() - own).sign()
        torch.testing.assert_close(exported[name], moved)

    lines = muond.ctl("metrics", run["id"], "--parameters").stdout.splitlines()
    rows = [row for row in map(json.loads, lines) if row["expert_load"] and row["step"] == 1]
    loads = [(own.max().item() / own.float().mean().item(), own.eq(0).sum()) for own in counts]
    assert [(row["expert_load"], row["idle_experts"]) for row in rows] == loads
    assert muond.metrics(run)[0]["scalars"] == {
        "expert_load": max(load for load, _ in loads),
        "idle_experts": sum(idle for _, idle in loads),
    }


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_ranks_layouts_and_a_pause_move_no_bit(muond, precision):
    keys = ["data.train=text.txt", "resources.device=cpu", "training.steps=6"]
    keys += ["training.batch_size=6", "training.micro_batch_size=1", "training.muon.qk_clip=0.05"]
    flags = [f"--set={key}" for key in (*keys, f"training.precision={precision}")]

    def submit(*more):
        return muond.json("submit", ROOT / "configs/deepseek.yaml", "--wait", *flags, *more)

    paused = submit("--set=resources={ranks: 3, weights: sharded}", "--until=3")
    keys = {"resources.layout": "rows", "training.activation_checkpointing": True}
    alone = submit("--set=resources.ranks=1")
    assert muond.trajectory(muond.resume(paused, keys)) == muond.trajectory(alone)
    assert muond.json("eval", alone["id"])["val_loss"] == alone["val_loss"]
    assert muond.json("explain", paused["id"], "--step=5", "--recompute")["recomputed"]["matches"]


def largest_logits(model):
    found = []

    def spy(module, query, key, value, mask, scaling, **_):
        logits = query @ key.mT * scaling + torch.full((LENGTH, LENGTH), -torch.inf).triu(1)
        found.append(logits.amax((0, 2, 3)))
        return (logits.softmax(-1) @ value).transpose(1, 2).contiguous(), None

    transformers.AttentionInterface.register("latent_spy", spy)
    model.set_attn_implementation("latent_spy")
    model(INPUTS)
    return found[0].detach()


@pytest.mark.parametrize("config", [{}, MOONLIGHT])
def test_qk_clip_brings_each_head_down_and_spares_the_shared_key(muond, tmp_path, config):
    model = random_model(FAMILY, num_hidden_layers=1, **config)
    before = largest_logits(model)
    limit = before.mean().item()
    keys = {"training.muon.lr": 0, "training.adamw.lr": 0, "training.muon.qk_clip": limit}
    run = muond.train(job_for(model, tmp_path, keys))
    assert muond.metrics(run)[0]["max_attention_logit"] == pytest.approx(
        before.max().item(), rel=1e-5
    )
    muond.ctl("export", run["id"], tmp_path / "export")
    clipped = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    torch.testing.assert_close(largest_logits(clipped), before.clamp(max=limit))
    old, new = (own.model.layers[0].self_attn for own in (model, clipped))
    assert torch.equal(old.kv_a_proj_with_mqa.weight, new.kv_a_proj_with_mqa.weight)
    ratios = (new.kv_b_proj.weight / old.kv_b_proj.weight).view(4, 10, -1).mean(2).detach()
    torch.testing.assert_close(ratios[:, 0], (limit / before).clamp(max=1).sqrt())
    assert ratios[:, 6:].eq(1).all()


@pytest.mark.slow
def test_routes_are_those_of_its_twin(muond, tmp_path):
    job = job_for(random_model(FAMILY), tmp_path, {"training.muon.per_head": True})

    def routes(kind):
        plan = muond.json("plan", muond.write(changed(job, {"model.type": kind})))
        found = {}
        for own in plan["parameters"]:
            name = own["name"].partition(".experts.")[0]
            shapes = [
                (m["rows"], m["cols"], m["scale"])
                for m in own["matrices"]
                for _ in range(m["count"])
            ]
            found[name] = own["route"], sorted([*found.get(name, (0, []))[1], *shapes])
        return found

    assert routes(FAMILY) == routes("transformers")


def test_lora_on_packed_conversations(muond, tmp_path):
    tokenizer = save_tokenizer(tmp_path / "tokenizer")
    samples = [expected(tokenizer, chat) for chat in made_up_chats(14)]
    data = save_chats(tmp_path / "data.chats", samples)
    model, job = chat_job(tmp_path, data, {"model.lora": {"rank": 2}}, FAMILY)
    run = muond.train(job)
    start = muond.json("eval", run["id"], "--step=0")["val_loss"]
    assert start == pytest.approx(mean_loss(model, samples).item(), rel=1e-5)
    muond.ctl("export", run["id"], tmp_path / "export")
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    assert run["val_loss"] == pytest.approx(mean_loss(merged, samples).item(), rel=1e-5) != start
