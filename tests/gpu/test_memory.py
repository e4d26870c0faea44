"""A card's memory. These tests need the card to themselves."""

import pytest
import torch

from support.daemon import changed
from support.device import JOB, needs_a_card

pytestmark = [pytest.mark.gpu, needs_a_card]
LARGE = {
    "model.hidden_size": 1024, "model.intermediate_size": 4096, "model.num_hidden_layers": 8,
    "model.num_attention_heads": 16, "model.vocab_size": 50_000, "data.train": "input.txt",
    "data.sequence_length": 1024, "training.micro_batch_size": 8, "training.batch_size": 16,
    "training.steps": 3,
}  # fmt: skip


@pytest.mark.parametrize(
    "keys",
    [{}, {"training.precision": "fp32"}, {"training.activation_checkpointing": True}],
    ids=str,
)
def test_the_plan_predicts_the_gpus_peak(muond, keys):
    job = changed(JOB, LARGE | keys)
    predicted = muond.json("plan", muond.write(job))["ranks"][0]["memory_bytes"]
    peak = muond.train(job)["last_workers"][0]["peak_gpu_memory_bytes"]
    print(f"predicted {predicted / 1e9:.2f} GB, peak {peak / 1e9:.2f} GB")
    assert 0.8 * predicted <= peak <= predicted


def test_a_job_that_does_not_fit_is_refused_and_one_that_runs_out_fails_once(muond):
    assert "on its GPU, which has" in muond.refusal(
        changed(JOB, LARGE | {"model.num_hidden_layers": 2000})
    )
    free, _ = torch.cuda.mem_get_info()
    taken = torch.empty(free - (3 << 30), dtype=torch.uint8, device="cuda")
    run = muond.train(changed(JOB, LARGE), status=1)
    del taken
    torch.cuda.empty_cache()
    assert run["restarts"] == 0 and "activation_checkpointing: true" in run["error"]
