"""What makes the export of a task's module a folder that transformers loads."""

import copy
import json
import sys
from typing import Any

import torch
from torch import nn


def _shapes(module: nn.Module) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in module.state_dict().items()}


def configs_of(module: Any) -> tuple[str, list[str]]:
    """That library's files by name, as JSON, and warnings. Empty for a module of another kind."""
    library = sys.modules.get("transformers.modeling_utils")
    if library is None or not isinstance(module, library.PreTrainedModel):
        return "", []
    # A subclass may only add methods.
    kinds: Any = type(module).__mro__
    kind = next(own for own in kinds if own.__module__.startswith("transformers."))
    config = copy.deepcopy(module.config)
    config.architectures = [kind.__name__]
    with torch.random.fork_rng([]), torch.device("meta"):
        is_whole = kind is not library.PreTrainedModel and _shapes(kind(config)) == _shapes(module)
    if not is_whole:
        problem = f"its module has other weights than a {kind.__name__} of its config"
        return "", [f"model.entry: {problem}, so an export will have no config.json"]
    # With the routers' logits on, `generate` would form a balancing loss, and fail.
    if getattr(text := config.get_text_config(), "output_router_logits", False):
        text.output_router_logits = False
    files = {"config.json": config}
    if module.can_generate():
        files["generation_config.json"] = module.generation_config
    return json.dumps({name: json.loads(own.to_json_string()) for name, own in files.items()}), []
