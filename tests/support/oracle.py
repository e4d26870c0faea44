"""Finds what each parameter does, by tracing a forward pass. It shares no code with muond.

Weights are on the meta device. Where a model needs a value that depends on them, it gets zeros.
"""

import math
from dataclasses import dataclass, field

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
# The places of the two factors among the arguments.
_MATMULS = {
    aten.mm: (0, 1), aten.bmm: (0, 1), aten.addmm: (1, 2), aten.baddbmm: (1, 2),
    aten._grouped_mm: (0, 1), aten.convolution: (0, 1),
}  # fmt: skip
_LOOKUPS = (aten.embedding, aten.index, aten.index_select, aten.gather, aten._embedding_bag)
_CHOICES = (aten.topk, aten.sort, aten.argmax, aten.max)
_MOST_ZEROS = 1 << 24


@dataclass(frozen=True)
class Source:
    # The matrices that it is made of, if it is made of parameters and constants alone.
    weights: frozenset = frozenset()
    is_activation: bool = False
    # The weights whose matmuls' results reach it without passing another weight's.
    last_matmuls: frozenset = frozenset()


@dataclass
class Findings:
    used: set = field(default_factory=set)
    # By name: for each matmul that took it unchanged, the number of terms in each sum, and the
    # stride between them. A convolution has no stride.
    factors: dict = field(default_factory=dict)
    looked_up: set = field(default_factory=set)
    heads: set = field(default_factory=set)
    routers: set = field(default_factory=set)


def _storage(tensor):
    return tensor.untyped_storage()._cdata


class _Tracer(TorchDispatchMode):
    def __init__(self, model, inputs):
        super().__init__()
        self.found, self.alive, self.shapes = Findings(), [], {}
        self.sources = {_storage(x): Source(is_activation=True) for x in _tensors(inputs)}
        self.names = {}
        self.has_experts = any("expert" in name for name, _ in model.named_parameters())
        for name, parameter in model.named_parameters():
            self.names[_storage(parameter)], self.shapes[name] = name, parameter.shape
            is_matrix = parameter.dim() > 1
            self.sources[_storage(parameter)] = Source(frozenset([name] * is_matrix))

    def source(self, tensor):
        return self.sources.get(_storage(tensor), Source())

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = _run(func, args, kwargs or {})
        given = _tensors((args, kwargs))
        self.found.used.update(filter(None, (self.names.get(_storage(x)) for x in given)))
        source = self._follow(func.overloadpacket, args, [self.source(x) for x in given])
        for tensor in _tensors(result):
            if _storage(tensor) not in self.names:
                self.sources[_storage(tensor)] = source
                self.alive.append(tensor)
        return result

    def _follow(self, op, args, sources):
        weights = frozenset().union(*(source.weights for source in sources))
        last = frozenset().union(*(source.last_matmuls for source in sources))
        if op in _MATMULS:
            left, right = (args[place] for place in _MATMULS[op])
            for factor, axis in ((right, -2), (left, -1)):
                if names := self.source(factor).weights:
                    self._note_factor(op, args, factor, axis, names)
                    return Source(is_activation=True, last_matmuls=names)
        if op in _LOOKUPS and (names := sources[0].weights):
            if args[0].dim() > 2:  # It takes some of a stack of matrices.
                return sources[0]
            self.found.looked_up |= names
            return Source(is_activation=True)
        if op in _CHOICES and len(last) == 1 and (op is not aten.max or self.has_experts):
            self.found.routers |= last
            return Source(is_activation=True)
        if any(source.is_activation for source in sources):
            return Source(is_activation=True, last_matmuls=last)
        # A gain on a weight is no factor itself.
        largest = max((self.shapes[name].numel() for name in weights), default=0)
        return Source(frozenset(name for name in weights if self.shapes[name].numel() == largest))

    def _note_factor(self, op, args, factor, axis, names):
        for name in names:
            self.found.factors.setdefault(name, set())
        if (name := self.names.get(_storage(factor))) is None:
            return
        if op is not aten.convolution:
            self.found.factors[name].add((factor.shape[axis], factor.stride(axis)))
        elif factor.shape == self.shapes[name]:
            is_transposed, groups = args[6], args[8]
            channels = factor.shape[0] // groups if is_transposed else factor.shape[1]
            self.found.factors[name].add((channels * math.prod(factor.shape[2:]), None))


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _run(func, args, kwargs):
    if func.overloadpacket is aten.split_with_sizes and not any(args[1]):
        # These are counts of tokens by expert, which came out as zeros.
        args = args[0], [args[0].shape[(*args[2:], 0)[0]], *args[1][1:]], *args[2:]
    given = _tensors((args, kwargs))
    if not any(x.is_meta for x in given):
        return func(*args, **kwargs)
    if func.overloadpacket is aten._grouped_mm:  # Its own takes only BF16.
        return args[0].new_empty(len(args[0]), args[1].shape[-1], device="meta")
    try:
        on_meta = tree_map_only(torch.Tensor, lambda x: x.to("meta"), (args, kwargs))
        return func(*on_meta[0], **on_meta[1])
    except (RuntimeError, NotImplementedError):
        if sum(x.numel() for x in given) > _MOST_ZEROS:
            raise
    with_values = tree_map_only(
        torch.Tensor,
        lambda x: torch.zeros_like(x, device="cpu") if x.is_meta else x,
        (args, kwargs),
    )
    return func(*with_values[0], **with_values[1])


def trace(model, *args, **kwargs):
    tracer = _Tracer(model, (args, kwargs))
    with torch.no_grad(), tracer:
        output = model(*args, **kwargs)
    output = getattr(output, "logits", output)
    for tensor in _tensors(output):
        tracer.found.heads |= tracer.source(tensor).last_matmuls
    return tracer.found
