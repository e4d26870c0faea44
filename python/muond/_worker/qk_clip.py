"""What `qk_clip` needs of a model of transformers: each head's largest logit, and its rows."""

import functools
import sys
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import nn
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from muond._worker.failures import Refusal
from muond.parameters import Description

_KEY = "training.muon.qk_clip"
_IMPLEMENTATION = "muond"
# The queries whose logits are held at once.
_STRIP = 256
_LAYERS = (("q_proj", "k_proj"), ("qkv_proj",))


def _largest(query: torch.Tensor, key: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
    """For each key head, over all of its queries' heads, before the scale."""
    query, key = query.float().unflatten(1, (key.shape[1], -1)), key.float()[:, :, None]
    places = torch.arange(key.shape[-2], device=key.device)
    largest = []
    for top in range(0, query.shape[-2], _STRIP):
        rows = slice(top, top + _STRIP)
        seen = places <= places[rows, None] if mask is None else mask[:, :, None, rows]
        if seen.is_floating_point():
            seen = seen > torch.finfo(seen.dtype).min / 2
        logits = (query[..., rows, :] @ key.mT).masked_fill_(~seen, -torch.inf)
        largest.append(logits.amax((0, 2, 3, 4)))
    return torch.stack(largest).amax(0)


class QkClip:
    """Numbers the key heads of all layers from 1. Changes `model` in place."""

    def __init__(self, model: Any, described: Mapping[torch.Tensor, Description]) -> None:
        self.key_heads = 0
        # By parameter, each row's head, or 0.
        self.heads_by_row: dict[torch.Tensor, torch.Tensor] = {}
        self._places: dict[nn.Module, slice] = {}
        self._largest: torch.Tensor | None = None
        for module in model.get_decoder().modules():
            if hasattr(module, "is_causal"):
                self._add(module, described, model.config.model_type)
        if not self._places or not model.is_backend_compatible():
            raise Refusal(
                _KEY,
                f"{model.config.model_type} bypasses AttentionInterface; remove the key",
            )
        config = model.config.get_text_config()
        usual = config._attn_implementation
        transformers.AttentionInterface.register(
            _IMPLEMENTATION, functools.partial(self._attend, usual)
        )
        transformers.AttentionMaskInterface.register(
            _IMPLEMENTATION, ALL_MASK_ATTENTION_FUNCTIONS[usual]
        )
        config._attn_implementation = _IMPLEMENTATION

    def _add(
        self, attention: Any, described: Mapping[torch.Tensor, Description], kind: str
    ) -> None:
        children = dict(attention.named_children())
        if any("norm" in name and "sub_norm" not in name for name in children):
            raise Refusal(
                _KEY, f"{kind} has a norm before its attention's logits, which may undo it"
            )
        names = next((names for names in _LAYERS if children.keys() >= set(names)), ())
        layers = [children[name] for name in names]
        told = [described[layer.weight] for layer in layers if isinstance(layer, nn.Linear)]
        if not told or not told[0].head_size or told[0].is_interleaved:
            raise Refusal(_KEY, f"needs a q_proj and a k_proj, or a qkv_proj, and {kind} has none")
        parts = [rows for own in told for rows in own.blocks or own.shape[:1]]
        count = parts[1] // told[0].head_size
        heads = torch.arange(count) + self.key_heads + 1
        rows = [heads.repeat_interleave(part // count) for part in parts[:2]]
        rows += [torch.zeros(part, dtype=torch.long) for part in parts[2:]]
        by_layer = torch.cat(rows).split([own.shape[0] for own in told])
        for layer, own in zip(layers, by_layer, strict=True):
            self.heads_by_row |= dict.fromkeys(layer.parameters(), own)
        self._places[attention] = slice(self.key_heads, self.key_heads + count)
        self.key_heads += count

    def _attend(self, usual: str, module: Any, *tensors: Any, **keys: Any) -> Any:
        if module.training:
            query, key, _, mask = (*tensors, keys.get("attention_mask"))[:4]
            self._measure(module, query, key, mask, keys.get("scaling") or key.shape[-1] ** -0.5)
        eager = sys.modules[type(module).__module__].__dict__.get("eager_attention_forward")
        return (eager if usual == "eager" else ALL_ATTENTION_FUNCTIONS[usual])(
            module, *tensors, **keys
        )  # type: ignore[misc]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _measure(self, module: Any, query: Any, key: Any, mask: Any, scale: float) -> None:
        with torch.no_grad(), torch.autocast(query.device.type, enabled=False):
            if self._largest is None:
                self._largest = torch.full((self.key_heads,), -torch.inf, device=query.device)
            self._largest[self._places[module]].clamp_min_(_largest(query, key, mask) * scale)

    def take_largest(self) -> torch.Tensor:
        """Of the training passes since the last call."""
        largest, self._largest = self._largest, None
        return torch.empty(0) if largest is None else largest
