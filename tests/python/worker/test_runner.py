"""A task's loss over micro-batches, against the model's own on the whole batch."""

import pytest
import torch
import transformers

import muond
from muond._worker.failures import Refusal
from muond._worker.runner import Runner
from muond.tasks import Step

JOB = {
    "model": {"compile": False},
    "training": {"precision": "fp32", "seed": 0},
    "resources": {"weights": "replicated"},
}
BERT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}


def validated(task, batches):
    runner = Runner({"": task}, JOB)
    runner.bind([weight.parameter.detach() for weight in runner.weights], [])
    now = Step(1, 1, 0, 0, training=False)
    return [runner.run([("", batch, 1)], 0, now, backward=False) for batch in batches]


@pytest.mark.parametrize(
    ("kind", "family", "keys"),
    [
        ("CausalLM", "llama", BERT),
        ("MaskedLM", "bert", BERT),
        (
            "Seq2SeqLM",
            "t5",
            {"d_model": 16, "d_ff": 8, "num_layers": 1, "decoder_start_token_id": 0},
        ),
    ],
)
def test_the_default_loss_is_the_mean_over_labelled_tokens(kind, family, keys):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, vocab_size=32, **keys)
    model = getattr(transformers, f"AutoModelFor{kind}").from_config(config).eval()
    tokens = torch.randint(1, 32, (4, 9))
    labels = tokens.masked_fill(torch.arange(9) < torch.tensor([[0], [3], [7], [9]]), -100)
    wanted = model(input_ids=tokens, labels=labels).loss.item()
    rows = [{"input_ids": a[None], "labels": b[None]} for a, b in zip(tokens, labels, strict=True)]
    sums, counts, _ = zip(*validated(muond.Task(model, rows), rows), strict=True)
    assert sum(sums).item() / sum(counts) == pytest.approx(wanted, rel=1e-6)


def test_new_names_at_every_step_are_refused():
    def loss(net, number):
        muond.log(**{f"at_{number}": 1})
        return net.weight.sum()

    with pytest.raises(Refusal, match="over 1024 names, such as at_1024"):
        validated(muond.Task(torch.nn.Linear(1, 1), [0], loss=loss), range(2000))
