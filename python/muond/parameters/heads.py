"""Finds a PyTorch model's output heads: the layers whose results leave the model."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from torch import nn

from muond.parameters.names import is_head_name, is_in_a_block
from muond.parameters.paths import EMBEDDINGS, outermost, plain_name

_PROJECTIONS = (nn.Linear, nn.modules.conv._ConvNd)


def head_layers(root: nn.Module) -> set[nn.Module]:
    """By what a library's model says of itself, and outside such models by sizes and names."""
    declared = {layer for module in root.modules() for layer in _declared_by(module)}
    spoken_for = {
        inner
        for module in root.modules()
        if hasattr(type(module), "base_model_prefix") or _said(module, "get_classifier")
        for inner in module.modules()
    }
    for module in filter(_has_a_task, root.modules()):
        if declared.isdisjoint(module.modules()):
            spoken_for -= set(module.modules())
    return declared | set(_by_sizes_and_names(root)) - spoken_for


def _projections(module: nn.Module) -> list[nn.Module]:
    """An adapted layer counts as one."""
    if isinstance(module, _PROJECTIONS) or hasattr(module, "base_layer"):
        return [module]
    return [layer for child in module.children() for layer in _projections(child)]


def _outputs(layer: Any) -> int:
    return int(getattr(layer, "out_features", 0) or getattr(layer, "out_channels", 0))


def _ends_of(head: nn.Module) -> list[nn.Module]:
    """The last layer of a head that may have hidden ones too, or of each in a list of heads."""
    if isinstance(head, nn.ModuleList | nn.ModuleDict):
        return [layer for child in head.children() for layer in _ends_of(child)]
    # A diffusion model's last layer also has one that conditions its norm.
    conditioning = {
        layer
        for name, child in head.named_children()
        if re.search("ada_?ln|modulation|film", name.lower())
        for layer in _projections(child)
    }
    return [layer for layer in _projections(head) if layer not in conditioning][-1:] or [head]


def _said(module: nn.Module, getter: str) -> list[nn.Module]:
    found: Any = None
    # A model without that part may raise, as its own code has it.
    with contextlib.suppress(AttributeError, NotImplementedError, TypeError):
        found = getattr(module, getter)() if hasattr(type(module), getter) else None
    parts = found if isinstance(found, tuple | list) else [found]
    return [part for part in parts if isinstance(part, nn.Module)]


def _declared_by(module: nn.Module) -> Iterator[nn.Module]:
    said = _said(module, "get_output_embeddings") + _said(module, "get_classifier")
    said = [head for head in said if next(head.parameters(), None) is not None]
    for head in said:
        yield from _ends_of(head)
        if isinstance(head, nn.Embedding):
            yield from _outside_blocks(module, head.num_embeddings, "")
    if hasattr(type(module), "get_classifier"):
        # timm's second heads, for distillation or an auxiliary loss, also end in the classes.
        yield from _outside_blocks(module, getattr(module, "num_classes", 0), "head|aux|fc|class")
    if _has_a_task(module):
        yield from _of_transformers(module, has_a_head=bool(said))


def _has_a_task(module: nn.Module) -> bool:
    """Whether it is a transformers model that must have a head."""
    is_named_so = re.search(r"For[A-Z]|Heads?Model$", type(module).__name__)
    return hasattr(type(module), "base_model_prefix") and bool(is_named_so)


def _outside_blocks(model: nn.Module, outputs: int, pattern: str) -> list[nn.Module]:
    return [
        layer
        for name, layer in model.named_modules()
        if isinstance(layer, _PROJECTIONS)
        and _outputs(layer) == outputs
        and re.search(pattern, name.lower())
        and not is_in_a_block(f"{name}.weight")
    ]


def _of_transformers(model: Any, has_a_head: bool) -> list[nn.Module]:
    """Such a model is one or more base models, and the heads of its task."""
    vocabulary = getattr(model.config.get_text_config(), "vocab_size", -1)
    sizes = {1, 2, getattr(model.config, "num_labels", 1), vocabulary}
    parts = {
        name: child
        for name, child in model.named_children()
        if not hasattr(type(child), "base_model_prefix") and name != model.base_model_prefix
    }
    # MobileBERT holds a part of its head transposed.
    found = [
        layer
        for child in parts.values()
        for layer in _projections(child)
        if _outputs(layer) in sizes or getattr(layer, "in_features", 0) == vocabulary
    ]
    if found or has_a_head:
        return found
    named = [child for name, child in parts.items() if is_head_name(name, is_last=True)]
    return [layer for child in named for layer in _ends_of(child)]


def _inputs(layer: Any) -> int:
    return int(getattr(layer, "in_features", 0) or getattr(layer, "in_channels", 0))


def _by_sizes_and_names(root: nn.Module) -> Iterator[nn.Module]:
    modules = dict(root.named_modules(remove_duplicate=False))
    tables = [module for module in modules.values() if isinstance(module, EMBEDDINGS)]
    model, every = outermost(root), _projections(root)
    top, vocabularies = set(model.children()), {table.num_embeddings for table in tables}
    # The widths that some layer takes.
    taken = {_inputs(layer) for layer in every} | {table.embedding_dim for table in tables}
    taken |= {layer.input_size for layer in modules.values() if isinstance(layer, nn.RNNBase)}
    attending = {m.out_proj for m in modules.values() if isinstance(m, nn.MultiheadAttention)}
    for path, module in modules.items() if every and len(tables) + len(every) > 1 else ():
        name = plain_name(f"{path}.weight", modules)
        is_attention = re.search("attn|attention", name.lower()) or not attending.isdisjoint(
            (module, *module.children())
        )
        if not path or is_in_a_block(name) or is_attention:
            continue
        outputs, inputs, is_last = _outputs(module), _inputs(module), module is every[-1]
        if isinstance(module, nn.Linear) and outputs in vocabularies:
            # A square one may be hidden, and its size a coincidence.
            is_likely = (is_last, module in top, inputs != outputs)
            yield from [module] if sum(is_likely) > 1 else ()
        # A convolution may be followed by a flattening, which changes the width.
        is_judged = isinstance(module, nn.Linear) or (is_last and isinstance(module, _PROJECTIONS))
        # Where a layer narrows to a width that no layer takes, its result leaves the model.
        if is_judged and outputs < inputs and outputs not in taken:
            yield module
        layer_name = name.removesuffix(".weight").rpartition(".")[2]
        is_at_the_end = module in top and every[-1] in module.modules()
        if is_head_name(layer_name, is_at_the_end) and _projections(module):
            yield from _ends_of(module)
    if isinstance(model, nn.Sequential) and len(every) > 1:
        last = [child for child in model if next(child.parameters(), None) is not None][-1]
        yield from [last] if last is every[-1] else ()
