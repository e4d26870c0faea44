"""One model gets one update, whichever way it comes in.

Every way gets the same weights and the same gradients, which are those of `sum(weight * target)`.
"""

import runpy

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import muond as package
from muond.torch import HybridMuon
from support.daemon import changed
from support.families import job_for

KEYS = {
    "muon": {
        "lr": 0.05,
        "ns_precision": "fp32",
        "normuon_beta2": 0.9,
        "magma": True,
        "per_head": True,
    },
    "adamw": {"lr": 0.01},
}
STEPS, SLOW = 2, pytest.mark.slow
MODELS = '''
import torch
import transformers
from torch import nn

import muond

SMALL = {"vocab_size": 256, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
MIXTURE = {"num_local_experts": 2, "num_experts_per_tok": 1, "num_key_value_heads": 1}
CONFIGS = {
    "gpt2": SMALL,
    "gpt_neox": SMALL | {"intermediate_size": 24},
    "gpt_oss": SMALL | MIXTURE | {"head_dim": 8, "intermediate_size": 24},
}


class Vit(nn.Module):
    def __init__(self):
        super().__init__()
        self.pos_embed = nn.Parameter(torch.randn(1, 5, 8))
        self.conv = nn.Conv2d(2, 8, 3)
        self.attention = nn.MultiheadAttention(8, 2, bias=False)
        self.up = nn.Linear(8, 20)
        self.head = nn.Linear(20, 3)


def model_of(name):
    torch.manual_seed(0)
    if name == "vit":
        return Vit()
    config = transformers.AutoConfig.for_model(name, **CONFIGS[name])
    return transformers.AutoModelForCausalLM.from_config(config)


def target(weight):
    return torch.randn(weight.shape, generator=torch.Generator().manual_seed(weight.numel()))


def loss(model, _=None):
    return sum((weight * target(weight)).sum() for weight in model.parameters())


def in_flax(vit):
    """The same tensors, as Flax names and holds them."""
    parts = vit["attention.in_proj_weight"].chunk(3)
    query, key, value = (part.T.reshape(8, 2, 4) for part in parts)
    out = vit["attention.out_proj.weight"].T.reshape(2, 4, 8)
    kernels = {"query": query, "key": key, "value": value, "out": out}
    tree = {"attention": {name: {"kernel": x.numpy()} for name, x in kernels.items()}}
    for name, axes in (("conv", (2, 3, 1, 0)), ("up", (1, 0)), ("head", (1, 0))):
        kernel = vit[f"{name}.weight"].permute(axes).numpy()
        tree[name] = {"kernel": kernel, "bias": vit[f"{name}.bias"].numpy()}
    return tree | {"pos_embed": vit["pos_embed"].numpy()}


def flax_start():
    weights = model_of("vit").state_dict()
    return in_flax(weights), in_flax({name: target(x) for name, x in weights.items()})


def build(name):
    return muond.Task(model_of(name), [0] * 8, loss=loss)


def build_in_jax():
    import jax

    weights, targets = flax_start()

    def total(tree, batch, key):
        return sum(jax.tree.leaves(jax.tree.map(lambda w, t: (w * t).sum(), tree, targets)))

    return muond.JaxTask(weights, [0] * 8, loss=total)
'''


@pytest.fixture
def models(tmp_path):
    (tmp_path / "models.py").write_text(MODELS)
    return runpy.run_path(tmp_path / "models.py")


def in_a_loop(models, name):
    model = models["model_of"](name)
    optimizer = HybridMuon(model, **KEYS)
    for _ in range(STEPS):
        optimizer.zero_grad()
        models["loss"](model).backward()
        optimizer.step()
    matrices = {
        name: [(m.rows, m.cols, pytest.approx(m.scale)) for m in route.matrices]
        for name, route in optimizer.routes.items()
    }
    return model.state_dict(), matrices


def job_with(model, **more):
    training = {"steps": STEPS, "batch_size": 2, "micro_batch_size": 1, "optimizer": "muon"}
    return {"model": model, "training": training | KEYS, "resources": {"device": "cpu"}} | more


def planned(muond, job):
    return {
        p["name"]: [
            (m["rows"], m["cols"], m["scale"]) for m in p["matrices"] for _ in range(m["count"])
        ]
        for p in muond.json("plan", muond.write(job))["parameters"]
    }


def trained(muond, job, folder):
    muond.ctl("export", muond.train(job)["id"], folder / "trained")
    return load_file(folder / "trained/model.safetensors")


@pytest.mark.parametrize(
    "name", ["gpt2", *(pytest.param(n, marks=SLOW) for n in ("vit", "gpt_neox", "gpt_oss"))]
)
def test_a_task_gets_the_loops_matrices_and_bits(muond, models, tmp_path, name):
    weights, matrices = in_a_loop(models, name)
    entry = {"type": "python", "entry": f"{tmp_path}/models.py:build", "args": {"name": name}}
    job = changed(job_with(entry), {"resources.ranks": 2 if name == "gpt_oss" else 1})
    assert planned(muond, job) == matrices
    torch.testing.assert_close(trained(muond, job, tmp_path), weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("gpt2", "gpt2"),
        ("gpt2", "transformers"),
        pytest.param("gpt_oss", "transformers", marks=SLOW),
    ],
)
def test_a_language_models_job_gets_the_loops_matrices(muond, models, tmp_path, name, kind):
    job = job_for(
        models["model_of"](name), tmp_path, {"model.type": kind, "training.muon": KEYS["muon"]}
    )
    assert planned(muond, job) == in_a_loop(models, name)[1]


@SLOW
def test_an_exported_module_gets_the_loops_matrices_and_bits(muond, models, tmp_path):
    from safetensors.torch import save_file

    weights, matrices = in_a_loop(models, "vit")
    model = models["model_of"]("vit")
    targets = [models["target"](weight) for weight in model.parameters()]
    model.forward = lambda x: (
        x.sum()
        + sum(
            (weight * target).sum()
            for weight, target in zip(model.parameters(), targets, strict=True)
        )
    )
    package.export(model, {"x": torch.zeros(1, 1)}, tmp_path / "module")
    save_file({"x": torch.zeros(8, 1)}, tmp_path / "samples.safetensors")
    data = {"train": str(tmp_path / "samples.safetensors")}
    job = job_with({"type": "exported", "from": str(tmp_path / "module")}, data=data)
    assert planned(muond, job) == matrices
    torch.testing.assert_close(trained(muond, job, tmp_path), weights, rtol=0, atol=0)


def in_optax(models, *_):
    import optax

    params, targets = models["flax_start"]()
    transform = package.optax.hybrid_muon(**KEYS)
    state = transform.init(params)
    for _ in range(STEPS):
        updates, state = transform.update(targets, state, params)
        params = optax.apply_updates(params, updates)
    return params


def in_keras(models, *_):
    import jax
    import keras

    params, targets = models["flax_start"]()
    leaves, structure = jax.tree.flatten_with_path(params)
    variables = [keras.Variable(leaf) for _, leaf in leaves]
    optimizer = package.keras.HybridMuon(**KEYS)
    optimizer.build(variables, [".".join(part.key for part in path) for path, _ in leaves])
    for _ in range(STEPS):
        optimizer.apply(list(map(keras.ops.convert_to_tensor, jax.tree.leaves(targets))), variables)
    return structure.unflatten(variable.numpy() for variable in variables)


def in_a_jax_task(models, muond, folder):
    job = job_with({"type": "python", "entry": f"{folder}/models.py:build_in_jax"})
    return models["build_in_jax"]().parameters_of(trained(muond, job, folder))


@pytest.mark.parametrize("way", [in_optax, in_keras, in_a_jax_task])
def test_the_flax_twin_gets_the_loops_update(muond, models, tmp_path, way):
    import jax

    expected = models["in_flax"](in_a_loop(models, "vit")[0])
    jax.tree.map(
        lambda *pair: np.testing.assert_allclose(*pair, rtol=0, atol=5e-6),
        way(models, muond, tmp_path),
        expected,
    )
