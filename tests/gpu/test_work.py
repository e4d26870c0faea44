"""How much a step asks of the GPU, by the simulator's counts."""

import pytest

from support.device import needs_the_simulator
from support.gpu_counts import GPT2, LLAMA, PASSES, VARIANTS, WINDOWED, counter, mixture, packed
from support.tasks import task_job

pytestmark = [pytest.mark.gpu, needs_the_simulator]


@pytest.fixture(scope="module")
def count():
    with counter(ranks=2) as function:
        yield function


@pytest.mark.parametrize(
    "keys",
    [
        {"model": GPT2, "training.muon.qk_clip": 0.02},
        {"model": mixture(8, layers=2), "training.ema.decay": 0.9} | VARIANTS,
        {"model": mixture(8) | {"lora": {"rank": 8}}, "training.stats_every": 1},
        {"model": mixture(8), "resources.ranks": 2, "resources.weights": "sharded"} | VARIANTS,
        {"training.optimizer": "adamw", "training.muon": None},
        {"training.muon": {"fraction": 0.25, "normuon_beta2": 0.9, "hyperball": True}},
    ],
    ids=["qk_clip", "experts and variants", "LoRA and statistics", "two ranks", "AdamW", "Dion3"],
)
def test_a_step_waits_for_the_gpu_once(count, keys):
    assert {step.total("draining_waits") for step in count(keys)} == {1}


def test_experts_across_ranks_add_one_wait_to_a_layers_forward_pass(count):
    keys = {"model": mixture(8, layers=3), "resources.ranks": 2, "resources.expert_ranks": 2}
    assert {step.total("draining_waits") for step in count(keys)} == {1 + 3 * 2}, "2 micro-batches"


def test_a_save_adds_one_wait(count):
    assert count({"checkpoint.every": 2})[-1].total("draining_waits") == 2


def test_a_tasks_waits_do_not_grow_with_its_weights_and_buffers(count, tmp_path):
    def waits(layers):
        lines = f"""
        def build():
            net = Net()
            net.layers.extend(nn.BatchNorm1d(6) for _ in range({layers}))
            return muond.Task(net, samples(), loss=loss)
        """
        keys = {"model": task_job(tmp_path, lines)["model"], "data": None}
        return [step.total("draining_waits") for step in count(keys, steps=4)]

    assert waits(1) == waits(9)


def test_the_operators_of_a_llama_of_16_layers(count):
    assert 1000 < count({"model": LLAMA})[-1].total("operators") <= 2100


def test_the_operators_of_the_passes_do_not_grow_with_the_experts(count):
    few, many = (count({"model": mixture(n)})[-1].by_name("operators", PASSES) for n in (8, 32))
    assert few == many and few["_grouped_mm"] > 0


@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_a_packed_or_windowed_batch_takes_one_attention_call_a_layer(count, tmp_path, precision):
    for keys in (packed(tmp_path), WINDOWED):
        step = count(keys | {"training.precision": precision})[-1]
        assert step.attention_calls() == 2 * 4, "two layers, and four micro-batches"


def test_statistics_are_batched_over_matrices_of_one_shape(count):
    keys = {"training.stats_every": 1}
    few, many = (count({"model": mixture(4, n)} | keys)[-1].by_name("operators") for n in (2, 5))
    assert few["addcmul_"] == many["addcmul_"] > 0


def test_qk_clip_does_not_work_conversation_by_conversation(count, tmp_path):
    keys = packed(tmp_path)
    plain, clipped = (count(keys | more)[-1] for more in ({}, {"training.muon.qk_clip": 50}))
    assert clipped.by_name("operators")["amax"] <= 2 * plain.attention_calls()


def test_a_save_pins_no_frozen_weight(count):
    def pinned_copies(layers):
        model = LLAMA | {"num_hidden_layers": layers}
        routes = [{"match": "*.layers.0.*", "to": "adamw"}, {"match": "*", "to": "frozen"}]
        saving = count({"model": model, "training.routes": routes, "checkpoint.every": 2})[-1]
        return saving.total("copies") - saving.total("draining_waits")

    assert pinned_copies(1) == pinned_copies(3)
