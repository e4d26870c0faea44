"""What the simulator counts in a job's steps, on one rank with four micro-batches."""

import collections
import contextlib
import json
import tempfile

from support.chats import save_chats
from support.daemon import changed
from support.device import JOB, device_daemon

# These have the depth of the real models, and a tiny width.
GPT2 = {"type": "gpt2", "n_embd": 32, "n_layer": 12, "n_head": 4, "vocab_size": 257}
GPT2 |= {"attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0}
LLAMA = {
    "type": "llama", "hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 16,
    "num_attention_heads": 4, "num_key_value_heads": 1, "tie_word_embeddings": True,
}  # fmt: skip
VARIANTS = {"training.muon": {"preset": "dion", "normuon_beta2": 0.9, "magma": True}}
WINDOWED = {"model.type": "mistral", "model.sliding_window": 50, "data.sequence_length": 300}
PASSES = ("forward_backward", "forward", "backward")


def mixture(experts, layers=1):
    sizes = {"num_experts": experts, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    return LLAMA | sizes | {"type": "qwen3_moe", "num_hidden_layers": layers}


def packed(folder):
    """The keys for conversations of which a sequence holds about six."""
    samples = (([7] * length, [True] * length) for length in [*range(4, 17)] * 20)
    return {"data": {"train": save_chats(folder / "a.chats", samples), "sequence_length": 64}}


class Step(dict):
    """By phase, kind and name."""

    def by_name(self, kind, phases=None):
        found = collections.Counter()
        for phase in phases or self:
            found.update(self.get(phase, {}).get(kind, {}))
        return found

    def total(self, kind, phases=None):
        return self.by_name(kind, phases).total()

    def attention_calls(self):
        names = self.by_name("operators", ["forward"])
        return sum(count for name, count in names.items() if "attention" in name)


@contextlib.contextmanager
def counter(ranks=1):
    """Gives a function from a job's keys to its steps' counts."""
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(device_daemon(folder, ranks)) as daemon,
    ):
        path = daemon.folder / "counts.jsonl"
        daemon.env["SIMULATED_GPU_COUNTS"] = str(path)

        def count(keys, steps=2):
            """A step's line is written as the next one begins, and each rank writes its own."""
            path.write_text("")
            job = changed(JOB, {"training.stats_every": 0} | keys)
            run = daemon.train(job, f"--until={steps + 1}")
            assert run["restarts"] == 0
            return [Step(json.loads(line)) for line in path.read_text().splitlines()]

        yield count
