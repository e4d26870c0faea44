"""muond's optimizer for your own PyTorch loop. docs/pytorch.md is its manual."""

from muond.torch._deepmd import from_deepmd
from muond.torch._optimizer import HybridMuon
from muond.torch._reports import Matrix, Route, Step

__all__ = ["HybridMuon", "Matrix", "Route", "Step", "from_deepmd"]
