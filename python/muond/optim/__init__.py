"""Keys, presets, routes and the update in plain Python, for the three Python optimizers.

It imports no framework. tests/python/optim holds it to the daemon and to core/optim.
"""
