"""The one description of a model, which is all that a router sees of it.

`modules` makes it for PyTorch, and `trees` for Flax and Keras. This part imports no framework.
"""

from dataclasses import dataclass

Numbers = tuple[int, ...]


@dataclass(frozen=True)
class Description:
    """One parameter, unsharded. ParameterSpec in core/include/muond/settings.h has the meanings."""

    name: str
    shape: Numbers
    role: str = "undeclared"
    aliases: tuple[str, ...] = ()
    blocks: Numbers = ()
    frozen: bool = False
    stack: Numbers = ()
    outputs: Numbers = ()
    inputs: Numbers = ()
    is_interleaved: bool = False
    has_unclear_axes: bool = False
    is_inferred: bool = True
    is_turned: bool = False
    head_size: int = 0

    @property
    def names(self) -> tuple[str, ...]:
        return self.name, *self.aliases
