"""Finds a PyTorch model's output heads: the layers whose results leave the model."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from torch import nn

from muond.parameters.names import is_head_name, is_in_a_block
from muond.parameters.paths import outermost, plain_name

_PROJECTIONS = (nn.Linear, nn.modules.conv._ConvNd)
_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)


def head_layers(root: nn.Module) -> set[nn.Module]:
    """By what the model says of itself, and else by sizes and names."""
    declared = {layer for module in root.modules() for layer in _declared_by(module)}
    return declared or set(_by_sizes_and_names(root))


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
    return _projections(head)[-1:] or [head]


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
    has_a_task = re.search(r"For[A-Z]|Heads?Model$", type(module).__name__)
    if hasattr(type(module), "base_model_prefix") and has_a_task:
        yield from _of_transformers(module, has_a_head=bool(said))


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
    named = [child for name, child in parts.items() if is_head_name(name, is_at_top=True)]
    return [layer for child in named for layer in _ends_of(child)]


def _by_sizes_and_names(root: nn.Module) -> Iterator[nn.Module]:
    modules = dict(root.named_modules(remove_duplicate=False))
    vocabularies = {m.num_embeddings for m in modules.values() if isinstance(m, _EMBEDDINGS)}
    model = outermost(root)
    top, every = set(model.children()), _projections(root)
    for path, module in modules.items():
        name = plain_name(f"{path}.weight", modules)
        if not path or is_in_a_block(name) or len(vocabularies) + len(every) < 2:
            continue
        if isinstance(module, nn.Linear) and module.out_features in vocabularies:
            # A square one may be hidden, and its size a coincidence.
            is_last = module in top and module is every[-1]
            if is_last or (
                module.in_features != module.out_features and module in top | {every[-1]}
            ):
                yield module
        layer_name = name.removesuffix(".weight").rpartition(".")[2]
        is_in_attention = "att" in name.lower()
        if is_head_name(layer_name, module in top) and not is_in_attention:
            yield from _ends_of(module) if _projections(module) else ()
    if isinstance(model, nn.Sequential) and len(every) > 1:
        last = [child for child in model if next(child.parameters(), None) is not None][-1]
        yield from [last] if last is every[-1] else ()
