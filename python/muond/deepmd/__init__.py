"""HybridMuon in DeePMD-kit's own trainers, with nothing of it changed on disk.

`python -m muond.deepmd` takes the arguments of `dp`. docs/deepmd.md has the rest.
"""
