"""What a name tells, in any framework, where neither the model nor a layer does."""

import re
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

from muond.parameters import Numbers


def _words(*patterns: str) -> re.Pattern[str]:
    """Matches any of them as a whole word of a name in snake case."""
    return re.compile(rf"(?:^|_)(?:{'|'.join(patterns)})\d*(?:_|$)")


_WEIGHT = _words("weights?", "kernel", r"w[a-z]?", "proj", "projection", "matrix")
_TABLE = _words(
    *("tokens?", "pos", "positions?", "positional", "posemb", r"\w*emb(?:ed|eds|edding|eddings)?"),
    *("table", "cls", "latents?", "query", "queries", "probe", "registers?", "codebook", "wpe"),
    *(
        "codevectors",
        "prototypes?",
        "prompts?",
        "mem(?:ory)?",
        "null",
        "rel",
        "freqs?",
        "wte",
        "slots?",
    ),
)
_SCALE = _words("a_log", "log_a", "scales?", "gamma", "gain", "alpha", "temperature", "decay", "mu")
_HEAD = re.compile(
    r"(\w+_)?(head|heads|classifier|logits|unembed(ding)?)(_dense|_dist|_proj|_layer|_?\d+)?"
    r"|predictions?|last_linear|(out|output|final)_(proj|projection|layer|linear|dense)|proj_out"
)
# These are a head's names only for the last layer, at the top of a model.
_LAST_HEAD = re.compile(r"fc|out|outputs?|score|readout|decoder")
_ROUTER = re.compile(r"(\w+_)?(router|gate|gating|switch)(_proj|_linear|_net|_network)?|wg|w_noise")


def is_named(name: str, pattern: str) -> bool:
    """Whether a glob matches the parameter, or a module above it."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, pattern + ".*")


def check_heads(heads: Sequence[str], names: Collection[str]) -> None:
    for pattern in heads:
        if not any(is_named(name, pattern) for name in names):
            raise ValueError(f"heads: {pattern} matches no parameter or module")


def snake(word: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", word).lower()


def role_of_bare(leaf: str, shape: Numbers) -> str:
    """The role of a parameter that belongs to no known layer, by the last part of its name."""
    leaf = snake(leaf)
    if "bias" in leaf:
        return "bias"
    if len(shape) < 2:
        return "undeclared"
    if _HEAD.fullmatch(re.sub(r"_(w|weight)$", "", leaf)):
        return "head"
    if _TABLE.search(leaf) and not (_WEIGHT.search(leaf) and "quer" in leaf):
        return "table"
    if _SCALE.search(leaf) or sum(size > 1 for size in shape) < 2:
        return "scale"
    return "undeclared"


def is_head_name(layer: str, is_last: bool) -> bool:
    layer = snake(layer)
    return bool(_HEAD.fullmatch(layer) or (is_last and _LAST_HEAD.fullmatch(layer)))


def is_router_name(layer: str) -> bool:
    """It holds only for a layer that stands beside experts."""
    return bool(_ROUTER.fullmatch(snake(layer))) and layer != "gate_proj"


def is_in_a_block(name: str) -> bool:
    """Whether the parameter is in one of several numbered layers."""
    return bool(re.search(r"(^|[._])\d+\..*\.", name))
