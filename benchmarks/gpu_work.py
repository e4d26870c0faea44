"""What a step asks of a GPU, as the simulator counts it: one rank, four micro-batches, and models
of real depth and tiny width. Run it under `./dev exec --simulated-gpu`."""

import tempfile
from pathlib import Path

from support.gpu_counts import GPT2, LLAMA, PASSES, VARIANTS, WINDOWED, counter, mixture, packed

# Llama 1B at a 32nd of its width and length, with as few tokens for its width as the kit's step.
TO_SCALE = {
    "model": LLAMA | {"hidden_size": 64, "intermediate_size": 256, "vocab_size": 4008},
    "data.sequence_length": 64,
    "training.batch_size": 16,
    "training.micro_batch_size": 4,
}


def main():
    with counter() as count, tempfile.TemporaryDirectory() as folder:
        jobs = {
            "GPT-2 small": {"model": GPT2},
            "Llama 1B": {"model": LLAMA},
            "a layer of 8 experts": {"model": mixture(8)},
            "a layer of 32 experts": {"model": mixture(32)},
            "the same with Magma and NorMuon": {"model": mixture(32)} | VARIANTS,
            "2 layers, packed": packed(Path(folder)),
            "2 layers, with a window": WINDOWED,
        }
        print(f"{'':34}{'kernels':8} operators  in passes  waits  attention calls")
        for name, keys in jobs.items():
            for kernels in ("fused", "plain"):
                step = count(keys | {"training.kernels": kernels})[-1]
                print(
                    f"{name:34}{kernels:8}{step.total('operators'):10}"
                    f"{step.total('operators', PASSES):11}{step.total('draining_waits'):7}"
                    f"{step.attention_calls():17}",
                    flush=True,
                )
        *_, usual, measured = count(TO_SCALE | {"training.stats_every": 4}, steps=4)
        more = measured.total("flops") / usual.total("flops") - 1
        print(
            f"A measured step of Llama 1B, to scale: {measured.total('draining_waits')} wait, "
            f"{measured.total('operators') - usual.total('operators')} more operators, and "
            f"{more / 100:.3%} of the FLOPs of 100 steps"
        )


if __name__ == "__main__":
    main()
