"""Times muond.optax against optax.contrib.muon, and muond.keras against keras.optimizers.Muon.

    ./dev exec python benchmarks/frameworks.py [--shapes dpa4] [--framework jax]

Both sides take five Jordan steps in FP32 on the same matrices, and AdamW on the rest. They take
turns, and each ratio is the baseline's time over muond's: the median of the turns, and their range.
"""

import argparse
import statistics
import time

import numpy as np

from support.updates import DPA4

MUON = {"lr": 1e-3, "ns_coefficients": "jordan", "adjust_lr_fn": "match_rms_adamw"}


def dpa4():
    """Names say the route, so that every optimizer can be given the same."""
    shapes = {}
    for index, (shape, _, view) in enumerate(DPA4.values()):
        if view:
            shape = view[1:] if view[0] == 1 else view
        shapes[f"{'muon' if view else 'adam'}_{index}"] = tuple(shape)
    return shapes


def gpt2_small(layers=12, width=768):
    matrices = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)] * layers
    vectors = [(cols,) for _, cols in matrices] + [(width,)] * (4 * layers + 2)
    others = [(50257, width), (1024, width), *vectors]
    return {f"muon_{i}": shape for i, shape in enumerate(matrices)} | {
        f"adam_{i}": shape for i, shape in enumerate(others)
    }


ROUTES = [{"match": "adam_*", "to": "adamw"}]


def random_like(shapes):
    draw = np.random.default_rng(0)
    return {name: draw.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def jax_steps(shapes):
    import jax
    import optax

    import muond.optax

    gradients = jax.device_put(random_like(shapes))

    def stepper(transform):
        def update(weights, state, gradients):
            updates, state = transform.update(gradients, state, weights)
            return optax.apply_updates(weights, updates), state

        update = jax.jit(update, donate_argnums=(0, 1))
        weights = jax.tree.map(lambda gradient: gradient * 0.02, gradients)
        held = [weights, transform.init(weights)]

        def step():
            held[:] = jax.block_until_ready(update(*held, gradients))

        return step

    axes = {
        name: optax.contrib.MuonDimensionNumbers(-2, -1) if name.startswith("muon") else None
        for name in shapes
    }
    baseline = optax.contrib.muon(
        1e-3,
        weight_decay=0.1,
        adam_weight_decay=0.01,
        consistent_rms=0.2,
        muon_weight_dimension_numbers=axes,
    )
    return stepper(baseline), stepper(muond.optax.hybrid_muon(MUON, routes=ROUTES))


def keras_steps(shapes, jit_compile):
    import keras
    import tensorflow as tf

    import muond.keras

    # Keras's Muon leaves a stack to AdamW, so both sides get each slice as a variable.
    stacks = {name: shape for name, shape in shapes.items() if "muon" in name and len(shape) == 3}
    shapes = {name: shape for name, shape in shapes.items() if name not in stacks}
    shapes |= {f"{name}_{i}": shape[1:] for name, shape in stacks.items() for i in range(shape[0])}
    arrays = random_like(shapes)
    gradients = [tf.constant(array) for array in arrays.values()]

    def stepper(optimizer):
        variables = [keras.Variable(array * 0.02, name=name) for name, array in arrays.items()]
        optimizer.build(variables)

        @tf.function(jit_compile=jit_compile)
        def update(gradients):
            optimizer.apply(gradients, variables)

        return lambda: (update(gradients), optimizer.iterations.numpy())

    baseline = keras.optimizers.Muon(1e-3, exclude_layers=["adam_"])
    return stepper(baseline), stepper(muond.keras.HybridMuon(MUON, routes=ROUTES))


FRAMEWORKS = {
    "jax": jax_steps,
    "keras": lambda shapes: keras_steps(shapes, jit_compile=False),
    "keras-xla": lambda shapes: keras_steps(shapes, jit_compile=True),
}
SHAPES = {"dpa4": (dpa4, 15), "gpt2-small": (gpt2_small, 3)}


def seconds(step):
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=SHAPES)
    parser.add_argument("--framework", nargs="+", choices=FRAMEWORKS, default=FRAMEWORKS)
    parser.add_argument("--turns", type=int, help="default: 15 for DPA4, and 3 for GPT-2")
    arguments = parser.parse_args()
    print("| Shapes | Framework | Baseline, ms | muond, ms | Ratio | First steps, s |")
    for name in arguments.shapes:
        shapes, turns = SHAPES[name]
        for framework in arguments.framework:
            steps = FRAMEWORKS[framework](shapes())
            first = " and ".join(f"{seconds(step):.0f}" for step in steps)
            times = [list(map(seconds, steps)) for _ in range(arguments.turns or turns)]
            ratios = [theirs / ours for theirs, ours in times]
            theirs, ours = (1000 * statistics.median(side) for side in zip(*times, strict=True))
            ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
            row = f"| {name} | {framework} | {theirs:.0f} | {ours:.0f} | {ratio} | {first} |"
            print(row, flush=True)
            del steps


if __name__ == "__main__":
    main()
