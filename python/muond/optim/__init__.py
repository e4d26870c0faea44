"""The optimizer in plain Python, shared by `muond.optax` and `muond.keras`.

It imports no framework, and mirrors core/optim: tests/python/optim holds the two to each other.
"""
