"""Describes the parameters of Flax and Keras models, which come as names and shapes alone."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from muond.parameters import Description, Numbers
from muond.parameters.names import (
    check_heads,
    is_head_name,
    is_in_a_block,
    is_named,
    is_router_name,
    role_of_bare,
    snake,
)

Shapes = Sequence[tuple[str, Numbers]]

_ROLES = {
    "embedding": "embedding",
    "embeddings": "embedding",
    "bias": "bias",
    "beta": "bias",
    "scale": "norm",
    "gamma": "norm",
}
_KERNEL = re.compile(r"(.*_)?kernel(_[ab])?|lora_[ab]")
_ATTENTION_INPUT = re.compile(r"(query|key|value|[qkv])(_proj|_dense|_einsum)?")
_ATTENTION_OUTPUT = re.compile(r"(attention_output|out|output|o)(_proj|_dense|_einsum)?")
# Haiku's own names for its layers, and those that are usually given to them.
_HAIKU_LAYER = re.compile(r"(linear|conv\w*|dense|query|key|value|logits|router|\w*head)(_\d+)?")
_EMBEDDING_LAYER = re.compile(r"(\w+_)?(embed(ding|dings)?|wte|wpe)(_tokens|_\d+)?")
_LARGEST_FILTER = 32


def describe(shapes: Shapes, heads: Sequence[str] = ()) -> list[Description]:
    """A name is a path with dots. `heads` are globs for output heads. Raises ValueError."""
    tree = _Tree(dict(shapes))
    check_heads(heads, dict(shapes))
    described = [tree.describe(name, shape) for name, shape in shapes]
    found = _heads(described)
    for place, plain in enumerate(described):
        if any(is_named(plain.name, pattern) for pattern in heads):
            described[place] = replace(plain, role="head", is_inferred=False)
        elif plain.name in found:
            described[place] = replace(plain, role="head")
    return described


def describe_as_release_0_2(shapes: Shapes) -> list[Description]:
    """For the states that it saved without their routes."""
    described = []
    for name, shape in shapes:
        leaf = _split(name)[1].lower()
        plain = Description(name, shape, _ROLES.get(leaf, "undeclared"))
        if len(shape) == 3 and re.search(r"(^|\.)(query|key|value)\.kernel$", name):
            plain = replace(plain, role="hidden", outputs=(1, 2))
        elif len(shape) > 1 and leaf.endswith("kernel"):
            is_depthwise = len(shape) > 2 and re.search(
                r"(^|\.)depthwise_(conv\w*\.)?kernel$", name
            )
            plain = replace(plain, role="convolution", outputs=(-2, -1) if is_depthwise else (-1,))
        described.append(plain)
    return described


def _split(name: str) -> tuple[str, str]:
    """The layer's path, and the last part that is not a number."""
    layer, _, leaf = re.sub(r"(\.[0-9]+)+$", "", name).rpartition(".")
    return layer, leaf


def _is_of_experts(name: str) -> bool:
    return bool(re.search(r"expert|(^|[._/])moe", name.lower()))


def _prefixes(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:end]) for end in range(len(parts))]


class _Tree:
    def __init__(self, shapes: Mapping[str, Numbers]) -> None:
        self._shapes = shapes
        # Keras lists a norm after the layer whose outputs it takes.
        self._norm_after = {
            name: shapes[following]
            for name, following in itertools.pairwise(shapes)
            if following.endswith(".gamma")
        }
        self._below: dict[str, list[str]] = defaultdict(list)
        for name in shapes:
            for prefix in _prefixes(name):
                self._below[prefix].append(name)
        self._scanned = {prefix for prefix in self._below if self._is_scanned(prefix)}

    def _is_scanned(self, prefix: str) -> bool:
        """Whether several layers' tensors, a norm's or a bias among them, share a leading axis."""
        names = self._below[prefix]
        shapes = [self._shapes[name] for name in names]
        return (
            all(len(shape) > 1 and shape[0] == shapes[0][0] for shape in shapes)
            and len({_split(name)[0] for name in names}) > 1
            and any(_ROLES.get(_split(name)[1]) in ("norm", "bias") for name in names)
        )

    def describe(self, name: str, shape: Numbers) -> Description:
        layer, leaf = _split(name)
        if role := _ROLES.get(leaf.lower()):
            return Description(name, shape, role)
        owner, _, layer_name = layer.rpartition(".")
        layer_name, bias = snake(layer_name.rpartition("/")[2]), self._bias_of(layer)
        is_haikus = leaf == "w" and (bias == shape[-1:] or _HAIKU_LAYER.fullmatch(layer_name))
        if len(shape) > 1 and (is_haikus or _KERNEL.fullmatch(leaf.lower())):
            kernel = self._kernel(Description(name, shape, "hidden"), layer, leaf.lower())
        elif len(shape) == 2 and leaf in ("w", "weight") and _EMBEDDING_LAYER.fullmatch(layer_name):
            return Description(name, shape, "embedding")
        elif len(shape) > 1 and leaf == "weight" and layer:
            # Equinox holds a layer as PyTorch does.
            is_filter = len(shape) > 2 and "conv" in layer.lower()
            kernel = Description(name, shape, "convolution" if is_filter else "hidden")
        else:
            return Description(name, shape, role_of_bare(leaf, shape))
        is_beside_experts = any(_is_of_experts(other) for other in self._below[owner])
        is_router = "router" in layer_name.lower() or (
            is_router_name(layer_name) and is_beside_experts and "expert" not in owner.lower()
        )
        return replace(kernel, role="router") if is_router else kernel

    def _bias_of(self, layer: str) -> Numbers | None:
        found = (self._shapes.get(f"{layer}.{leaf}".lstrip(".")) for leaf in ("bias", "b"))
        return next(filter(None, found), None)

    def _kernel(self, plain: Description, layer: str, leaf: str) -> Description:
        """A kernel is [stack..., inputs..., outputs...]."""
        shape, rank = plain.shape, len(plain.shape)
        bias = self._bias_of(layer) if leaf in ("kernel", "w") else None
        word = snake(layer.rpartition(".")[2])
        stack = int(rank > 2 and not self._scanned.isdisjoint(_prefixes(plain.name)))

        def read(stack: int, outputs: int) -> Description:
            return replace(
                plain, stack=tuple(range(stack)), outputs=tuple(range(rank - outputs, rank))
            )

        if rank - stack == 2:
            return read(stack, 1)
        if _ATTENTION_INPUT.fullmatch(word) and rank - stack == 3:
            return replace(read(stack, 2), head_size=shape[-1])
        is_attention = "att" in layer.lower()
        if _ATTENTION_INPUT.fullmatch(word) and is_attention and rank == 4 and shape[0] != shape[1]:
            return replace(read(1, 2), head_size=shape[-1])
        if (
            _ATTENTION_OUTPUT.fullmatch(word)
            and is_attention
            and (rank == 3 or shape[0] != shape[1])
        ):
            return read(rank - 3, 1)
        is_square_filter = rank - stack > 3 and shape[stack] == shape[stack + 1] <= _LARGEST_FILTER
        is_named_so = re.search("conv|depthwise|pointwise", f"{word} {leaf}")
        bias = bias or self._norm_after.get(plain.name)
        has_plain_bias = bias is not None and len(bias) == stack + 1
        if is_named_so or has_plain_bias or (is_square_filter and bias is None):
            return _filter(plain, stack, f"{word} {leaf}", bias)
        # A bias is [stack..., outputs...].
        readings = [
            (lead, len(bias) - lead)
            for lead in range(stack, len(bias or ()))
            if bias and len(bias) < rank and bias == shape[:lead] + shape[rank - len(bias) + lead :]
        ]
        if len(readings) == 1:
            return read(*readings[0])
        if _is_of_experts(layer) and rank - stack == 3:
            return read(stack + 1, 1)
        return replace(_filter(plain, 0, "", None), has_unclear_axes=True)


def _filter(plain: Description, stack: int, words: str, bias: Numbers | None) -> Description:
    """Its inputs are the channels and then the places, as in PyTorch."""
    *places, channels, last = range(stack, len(plain.shape))
    sizes = plain.shape[channels], plain.shape[last]
    outputs, inputs = (last,), (channels, *places)
    biased = bias[-1] if bias else None
    # Keras holds a depthwise filter as [..., channels, multiplier], and a transposed one as
    # [..., outputs, inputs].
    is_by_channel = sizes[0] > 1 and math.prod(sizes) == (biased or sizes[0])
    if "depthwise" in words or is_by_channel:
        return replace(
            plain,
            role="convolution",
            stack=tuple(range(stack)),
            outputs=(channels, last),
            inputs=tuple(places),
        )
    if re.search(r"conv\dd_transpose", words) or biased == sizes[0] != sizes[1]:
        outputs, inputs = (channels,), (last, *places)
    return replace(
        plain, role="convolution", stack=tuple(range(stack)), outputs=outputs, inputs=inputs
    )


def _sides(kernel: Description) -> tuple[int, int]:
    """The widths that it takes and gives. A convolution's are its channels."""
    shape = kernel.shape
    if not kernel.outputs:
        return (shape[1], shape[0]) if kernel.role == "convolution" else (shape[-1], shape[-2])
    outputs = math.prod(shape[axis] for axis in kernel.outputs)
    if kernel.role == "convolution":
        return shape[kernel.inputs[0]], outputs
    return math.prod(shape[len(kernel.stack) :]) // max(outputs, 1), outputs


def _heads(described: Sequence[Description]) -> set[str]:
    """By the rules that heads.py has for a PyTorch model that says nothing of itself."""
    kernels = [d for d in described if d.role in ("hidden", "convolution")]
    tables = [d.shape for d in described if d.role == "embedding" and len(d.shape) == 2]
    taken = {_sides(kernel)[0] for kernel in kernels} | {width for _, width in tables}
    depth = min((kernel.name.count(".") for kernel in kernels), default=0)
    found = set()
    for kernel in kernels if len(kernels) + len(tables) > 1 else ():
        layer, leaf = _split(kernel.name)
        is_inner = re.search("attn|attention|attend", layer.lower()) or is_in_a_block(kernel.name)
        if is_inner or kernel.stack or kernel.head_size or leaf not in ("kernel", "w", "weight"):
            continue
        (inputs, outputs), is_at_top = _sides(kernel), kernel.name.count(".") == depth
        is_to_vocabulary = outputs != inputs and any(outputs == rows for rows, _ in tables)
        narrows = outputs < inputs and outputs not in taken
        leaves = narrows and (kernel.role == "hidden" or kernel is kernels[-1])
        is_named_so = is_head_name(re.split("[./]", layer)[-1], is_at_top and outputs not in taken)
        if (is_to_vocabulary and is_at_top) or leaves or is_named_so:
            found.add(kernel.name)
    # Keras lists a Sequential model's weights in the order of its layers.
    if len(kernels) > 1 and re.match(r"sequential(_\d+)?\.\w+\.\w+$", kernels[-1].name):
        return found or {kernels[-1].name}
    return found
