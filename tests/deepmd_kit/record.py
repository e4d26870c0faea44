"""`python -m muond.deepmd`, writing what the optimizer saw and did at each step to steps.pickle.

The gradient of six atoms is of low rank, where two correct roundings of Newton-Schulz differ
widely. So the first step of all gets well-conditioned gradients instead, which momentum keeps.
"""

import importlib
import pickle
import sys
import zlib
from pathlib import Path

import numpy as np

from muond.deepmd.__main__ import main

steps = []


def first_gradient(name, shape):
    drawn = np.random.default_rng(zlib.crc32(name.encode())).normal(size=shape)
    sizes = [size for size in shape if size > 1]
    if len(sizes) >= 2:
        left, _, right = np.linalg.svd(drawn.reshape(sizes), full_matrices=False)
        drawn = (left * np.linspace(5, 10, left.shape[-1])) @ right
    return drawn.reshape(shape).astype("f")


def record(number, rate, before, gradients, after):
    steps.append(dict(number=number, rate=rate, before=before, gradients=gradients, after=after))


def watch_jax(module):
    import jax

    train_step = module.Trainer.train_step
    number = None

    def counted(trainer, task, step):
        nonlocal number
        number = step
        return train_step(trainer, task, step)

    update = module._Optimizer.step

    def watched(optimizer, gradients, rate):
        def weights():
            return {name: np.array(own.get_value()) for name, own in optimizer.parameters.items()}

        before = weights()
        if number == 0:
            gradients = {
                n: g if g is None else first_gradient(n, g.shape) for n, g in gradients.items()
            }
        update(optimizer, gradients, rate)
        given = {name: own for name, own in jax.device_get(gradients).items() if own is not None}
        record(number, rate, before, given, weights())

    module.Trainer.train_step, module._Optimizer.step = counted, watched


def watch_tf2(module):
    import tensorflow as tf

    train_step, latest = module.Trainer.train_step, {}

    def watched(trainer, task, step):
        optimizer, variables = trainer.optimizer, module._parameters(trainer.models)
        variables = {own.name: variables[own.name] for own in optimizer.routes()}
        names = {id(variable): name for name, variable in variables.items()}

        def apply_gradients(pairs):
            for gradient, variable in pairs:
                name = names[id(variable)]
                first = first_gradient(name, variable.shape)
                latest[name].assign(tf.where(optimizer.iterations == 0, first, gradient))
            optimizer.apply([latest[names[id(own)]] for _, own in pairs], [own for _, own in pairs])

        optimizer.apply_gradients = apply_gradients
        for name, variable in variables.items():
            latest.setdefault(name, tf.Variable(variable)).assign(variable * np.nan)
        before = {name: variable.numpy() for name, variable in variables.items()}
        result = train_step(trainer, task, step)
        given = {name: own.numpy() for name, own in latest.items() if not np.isnan(own).all()}
        after = {name: variable.numpy() for name, variable in variables.items()}
        record(step, trainer.learning_rate(step), before, given, after)
        return result

    module.Trainer.train_step = watched


def watch_pt(module):
    run = module.Trainer.run

    def watched(trainer):
        parameters, before = dict(trainer.wrapper.named_parameters()), {}

        def weights():
            return {name: own.detach().numpy().copy() for name, own in parameters.items()}

        def used():
            return {
                name: own.grad.numpy() for name, own in parameters.items() if own.grad is not None
            }

        def start(*_):
            before.update(weights())
            for name, gradient in used().items() if trainer.start_step + len(steps) == 0 else ():
                gradient[...] = first_gradient(name, gradient.shape)

        def end(*_):
            number = trainer.start_step + len(steps)
            given = {name: gradient.copy() for name, gradient in used().items()}
            record(number, float(trainer.lr_schedule.value(number)), dict(before), given, weights())

        trainer.optimizer.register_step_pre_hook(start)
        trainer.optimizer.register_step_post_hook(end)
        run(trainer)

    module.Trainer.run = watched


if __name__ == "__main__":
    backend = sys.argv[1].removeprefix("--")
    globals()[f"watch_{backend}"](importlib.import_module(f"muond.deepmd._{backend}"))
    main()
    Path("steps.pickle").write_bytes(pickle.dumps(steps))
