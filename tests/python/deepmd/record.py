"""`python -m muond.deepmd`, writing what the optimizer saw and did at each step to steps.pickle.

The gradient of six atoms is of low rank, where two correct roundings of Newton-Schulz differ
widely. So each parameter's first gradient is replaced by a well-conditioned one, which its momentum
then keeps. All later ones are the model's own.
"""

import importlib
import pickle
import sys
import zlib
from pathlib import Path

import numpy as np

from muond.deepmd.__main__ import main

steps = []


def is_new(name):
    return "--restart" not in sys.argv and not any(name in step["gradients"] for step in steps)


def first_gradient(name, shape):
    drawn = np.random.default_rng(zlib.crc32(name.encode())).normal(size=shape)
    sizes = [size for size in shape if size > 1]
    if len(sizes) >= 2:
        left, _, right = np.linalg.svd(drawn.reshape(sizes), full_matrices=False)
        drawn = (left * np.linspace(5, 10, left.shape[-1])) @ right
    return drawn.reshape(shape).astype("f")


def record(trainer, schedule, before, gradients, after):
    number = trainer.start_step + len(steps)
    rate = float(schedule.value(number))
    steps.append(dict(number=number, rate=rate, before=before, gradients=gradients, after=after))


def watch_jax(trainer):
    optimizer = trainer.hybrid_muon
    update = optimizer.step

    def weights():
        return {name: np.array(own.get_value()) for name, own in optimizer.parameters.items()}

    def step(gradients, rate):
        before = weights()
        given = {
            name: first_gradient(name, own.shape) if is_new(name) else np.array(own)
            for name, own in gradients.items()
            if own is not None
        }
        update(gradients | given, rate)
        record(trainer, trainer.lr, before, given, weights())

    optimizer.step = step


def watch_tf2(trainer):
    import tensorflow as tf

    optimizer, train_step = trainer.optimizer, trainer.train_step
    names = [own.name for own in optimizer.routes()]
    variables = dict(zip(names, optimizer._trainable_variables, strict=True))
    # Going in, the gradient to take instead, or NaN. Coming out, the one taken.
    instead, taken = ({name: tf.Variable(variables[name]) for name in names} for _ in range(2))

    @tf.autograph.experimental.do_not_convert
    def apply_gradients(pairs):
        given = [names[optimizer._get_variable_index(variable)] for _, variable in pairs]
        for name, (own, _) in zip(given, pairs, strict=True):
            taken[name].assign(tf.where(tf.math.is_nan(instead[name]), own, instead[name]))
        optimizer.apply([taken[name] for name in given], [variables[name] for name in given])

    def weights():
        return {name: variable.numpy() for name, variable in variables.items()}

    def step(task, number):
        before = weights()
        for name, weight in before.items():
            taken[name].assign(weight * np.nan)
            instead[name].assign(
                first_gradient(name, weight.shape) if is_new(name) else taken[name]
            )
        result = train_step(task, number)
        given = {name: own.numpy() for name, own in taken.items() if not np.isnan(own).all()}
        record(trainer, trainer.lr_schedule, before, given, weights())
        return result

    optimizer.apply_gradients, trainer.train_step = apply_gradients, step


def watch_pt(trainer):
    parameters, update = dict(trainer.wrapper.named_parameters()), trainer.optimizer.step

    def weights():
        return {name: own.detach().numpy().copy() for name, own in parameters.items()}

    def step():
        before = weights()
        given = {name: own.grad.numpy() for name, own in parameters.items() if own.grad is not None}
        for name in filter(is_new, given):
            given[name][...] = first_gradient(name, given[name].shape)
        update()
        record(trainer, trainer.lr_schedule, before, given, weights())

    trainer.optimizer.step = step


if __name__ == "__main__":
    backend = sys.argv[1].removeprefix("--")
    Trainer = importlib.import_module(f"muond.deepmd._{backend}").Trainer
    run = Trainer.run

    def watched_run(trainer, *tasks):
        {"jax": watch_jax, "tf2": watch_tf2, "pt": watch_pt}[backend](trainer)
        run(trainer, *tasks)

    Trainer.run = watched_run
    main()
    Path("steps.pickle").write_bytes(pickle.dumps(steps))
