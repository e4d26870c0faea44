"""`model.lora` on a model of transformers, through peft."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

from muond._worker.failures import Refusal
from muond.parameters.modules import describe

_FILE, _PREFIX = "adapter_model.safetensors", "base_model.model."
# What the halves of the experts' stacked tensors were called while each expert was a module.
_PARTS = {
    "gate_up_proj": [("gate_proj", "w1"), ("up_proj", "w3")],
    "down_proj": [("down_proj", "w2")],
}


def _matches(name: str, target: str) -> bool:
    return fnmatchcase("." + name, "*." + target)


def _is_bypassed(model: Any, name: str) -> bool:
    """A state-space layer's fused kernel reads this weight, and would never call its adapter."""
    owner, _, leaf = name.rpartition(".")
    is_of_mixer = type(model.get_submodule(owner)).__name__.endswith("Mixer")
    return is_of_mixer and leaf in ("x_proj", "dt_proj", "out_proj")


def _saved_modules(model: Any, lora: dict[str, Any]) -> list[str]:
    """The names of the innermost modules whose parameters train in full."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    chosen: set[torch.Tensor] = set()
    if lora.get("train_embeddings"):
        ends = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
        chosen.update(parameter for module in ends for parameter in module.parameters())
    for target in lora.get("modules_to_save", []):
        if not (found := [p for name, p in parameters.items() if _matches(name, f"{target}.*")]):
            raise Refusal("model.lora.modules_to_save", f"{target} is the end of no module's name")
        chosen.update(found)
    return sorted({name.rpartition(".")[0] for name, p in parameters.items() if p in chosen})


def _new_config(model: Any, lora: dict[str, Any], saved: list[str], as_in_0_2: bool) -> Any:
    """Release 0.2.0 took every linear layer but the head."""
    kinds, head = (nn.Linear, transformers.pytorch_utils.Conv1D), model.get_output_embeddings()
    linears = {n: m for n, m in model.named_modules() if isinstance(m, kinds) and m is not head}
    described = [] if as_in_0_2 else [d for d in describe(model).values() if d.role == "hidden"]
    hidden = {own.name.removesuffix(".weight") for own in described}
    usual = [n for n in linears if as_in_0_2 or (n in hidden and not _is_bypassed(model, n))]
    stacks = [d.name for d in described if len(d.shape) == 3 and ".experts." in d.name]

    targets = [t.replace("all-linear", "*") for t in lora.get("targets", ["*"])]
    modules: list[str] = []
    for target in targets:
        found = [name for name in (usual if target == "*" else linears) if _matches(name, target)]
        if not found and not any(any(_named_parts(stack, [target])) for stack in stacks):
            raise Refusal(
                "model.lora.targets",
                f"{target} is the end of no hidden linear layer's name, such as {usual[0]}",
            )
        modules += [name for name in found if name not in saved]
    parts = {stack: _named_parts(stack, targets) for stack in stacks}
    for stack, named in parts.items():
        if any(named) and not all(named):
            raise Refusal("model.lora.targets", f"{stack} is one tensor; name both of its halves")
    # As in peft, two halves get twice the rank, at the same scale.
    widths = {
        stack: len(named)
        for stack, named in parts.items()
        if all(named) and stack.rpartition(".")[0] not in saved
    }
    if widths and lora["dropout"]:
        raise Refusal("model.lora.dropout", "peft has none for experts; name other targets")
    return peft.LoraConfig(
        r=lora["rank"],
        lora_alpha=lora["alpha"],
        lora_dropout=lora["dropout"],
        target_modules=list(dict.fromkeys(modules)),
        target_parameters=list(widths) or None,
        rank_pattern={stack: n * lora["rank"] for stack, n in widths.items() if n > 1},
        alpha_pattern={stack: n * lora["alpha"] for stack, n in widths.items() if n > 1},
        fan_in_fan_out=bool(modules)
        and not any(isinstance(linears[n], nn.Linear) for n in modules),
    )


def _whole_tensors(model: Any, stored: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Those of the model's own parameters that an adapter's file holds, by the model's names."""
    shapes = {name: p.shape for name, p in model.named_parameters(remove_duplicate=False)}
    named = {k.removeprefix(_PREFIX).replace(".base_layer.", "."): v for k, v in stored.items()}
    whole = {name: tensor for name, tensor in named.items() if name in shapes}
    for name, tensor in whole.items():
        if tensor.shape != shapes[name]:
            raise Refusal(
                "model.lora.from",
                f"it has {name} as {list(tensor.shape)}, and the base as {list(shapes[name])}",
            )
    return whole


def _untie(model: Any, whole: dict[str, torch.Tensor]) -> None:
    """peft trains copies of a tied embedding and head, each on its own."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if head is None or head.weight is not embedding.weight:
        return
    names = [n for n, p in model.named_parameters(remove_duplicate=False) if p is head.weight]
    stored = [whole[name] for name in names if name in whole]
    if stored and not (len(stored) == len(names) and stored[0].equal(stored[-1])):
        head.weight = nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = False
        model.config.get_text_config().tie_word_embeddings = False


def _stored_config(lora: dict[str, Any], whole: Iterable[str]) -> tuple[Any, list[str]]:
    """That of `lora["from"]`, and the modules that it trains in full."""
    config = peft.LoraConfig.from_pretrained(lora["from"])
    start = config.init_lora_weights
    if start not in (True, False, "gaussian", "eva", "orthogonal"):
        raise Refusal(
            "model.lora.from", f"its init_lora_weights, {start}, changes the base; merge it first"
        )
    targets = config.modules_to_save or []
    saved = [n.rpartition(".")[0] for n in whole if any(_matches(n, f"{t}.*") for t in targets)]
    config.modules_to_save, config.inference_mode, config.init_lora_weights = None, False, True
    config.lora_dropout, config.task_type = lora["dropout"], None
    return config, saved


class Adapters:
    """Changes `model` in place."""

    def __init__(self, model: Any, lora: dict[str, Any], as_in_0_2: bool) -> None:
        stored = load_file(Path(lora["from"], _FILE), "cpu") if "from" in lora else {}
        whole = _whole_tensors(model, stored)
        _untie(model, whole)
        self._saved = _saved_modules(model, lora)
        if stored:
            config, saved = _stored_config(lora, whole)
            self._saved = sorted({*self._saved, *saved})
        else:
            config = _new_config(model, lora, self._saved, as_in_0_2)
        self._whole = {
            f"{module}.{name}": parameter
            for module in self._saved
            for name, parameter in model.get_submodule(module).named_parameters(recurse=False)
        }
        has_values = not next(model.parameters()).is_meta
        for name, tensor in whole.items() if has_values else ():
            model.get_parameter(name).data.copy_(tensor)
        self.model: Any = peft.get_peft_model(model, config)
        if stored and has_values:
            self._load(stored)
        # peft would train copies of these, which would untie an embedding from its head.
        for parameter in self._whole.values():
            parameter.requires_grad_(True)

    def _load(self, stored: dict[str, torch.Tensor]) -> None:
        factors = {name: tensor for name, tensor in stored.items() if ".lora_" in name}
        found: Any = peft.set_peft_model_state_dict(self.model, factors)
        missing = [name for name in found.missing_keys if ".lora_" in name]
        if odd := [*missing, *found.unexpected_keys]:
            raise Refusal(
                "model.lora.from", f"its tensors are not those of its config, as {odd[0]}"
            )

    def save(self, folder: Path, base: dict[str, Any]) -> None:
        """As peft loads them. `base` has the job's keys under `model`."""
        config = self.model.peft_config["default"]
        config.base_model_name_or_path = base.get("hub_name", base["from"])
        config.revision, config.task_type = base.get("revision"), "CAUSAL_LM"
        self.model.save_pretrained(folder, save_embedding_layers=False)
        if self._whole:
            path = folder / _FILE
            whole = {_PREFIX + name: p.detach() for name, p in self._whole.items()}
            tensors = {name: own.clone() for name, own in (load_file(path) | whole).items()}
            save_file(tensors, path, {"format": "pt"})
            config.modules_to_save, config.inference_mode = self._saved, True
            config.save_pretrained(folder)


def _named_parts(stack: str, targets: list[str]) -> list[bool]:
    """For each part of a tensor of stacked experts, whether a target names it."""
    owner, _, leaf = stack.rpartition(".")
    return [
        any(_matches(f"{owner}.{name}", target) for name in (leaf, *names) for target in targets)
        for names in _PARTS.get(leaf, [(leaf,)])
    ]
