"""A causal language model of transformers, as a task whose batches the worker reads."""

import contextlib
import inspect
import json
import re
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from torch import nn

from muond._worker.failures import Refusal
from muond._worker.qk_clip import QkClip
from muond._worker.runner import Runner
from muond.tasks import Task, step

_NO_TARGET = -100
_OF_ANY_ROPE = {"rope_theta", "partial_rotary_factor"}
_TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def as_batch(
    inputs: torch.Tensor, targets: torch.Tensor, positions: torch.Tensor | None = None
) -> tuple[dict[str, torch.Tensor], torch.Tensor, int]:
    """The model's arguments, the targets and their count, found without waiting for a GPU."""
    is_target, arguments = targets.ne(_NO_TARGET), {"input_ids": inputs}
    if positions is not None:
        used = int(is_target.any(0).nonzero().max()) + 1
        arguments["input_ids"], targets = inputs[:, :used], targets[:, :used]
        # The library keeps conversations apart wherever their positions start again.
        if positions[:, 1:used].eq(0).any():
            arguments["position_ids"] = positions[:, :used]
    return arguments, targets, int(is_target.sum())


def _loss(model: Any, batch: Any) -> tuple[torch.Tensor, int]:
    arguments, targets, count = batch
    with torch.set_grad_enabled(step().training):
        output = model(**arguments, use_cache=False)
        logits = output.logits.flatten(0, 1).float()
        loss = nn.functional.cross_entropy(logits, targets.flatten(), reduction="sum")
    if step().training and getattr(output, "aux_loss", None) is not None:
        loss = loss + model.config.get_text_config().router_aux_loss_coef * output.aux_loss * count
    return loss, count


def _overridden(config: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Key by key, also within blocks, and under either of the library's names for RoPE's keys."""
    merged, given = dict(config), dict(given)
    rope = config.get("rope_parameters")
    if isinstance(rope, dict) and "rope_theta" in rope:
        for key in given.keys() & {"rope_scaling", "rope_parameters"}:
            scaling = given.pop(key) or {"rope_type": "default"}
            kind = scaling.get("rope_type", scaling.get("type", rope.get("rope_type")))
            # The keys of one kind of scaling mean nothing to another.
            kept = rope.keys() if kind == rope.get("rope_type") else rope.keys() & _OF_ANY_ROPE
            rope = {name: rope[name] for name in kept} | scaling | {"rope_type": kind}
        merged["rope_parameters"] = rope | {
            key: given.pop(key) for key in given.keys() & _OF_ANY_ROPE
        }
    for key, value in given.items():
        is_block = (
            isinstance(value, dict) and isinstance(merged.get(key), dict) and key != "rope_scaling"
        )
        merged[key] = _overridden(merged[key], value) if is_block else value
    return merged


def _read_config(job: dict[str, Any]) -> Any:
    keys = job["model"]
    given = dict(keys.get("config", {}))
    # Release 0.2.0 replaced a block as one.
    is_merged = "rules_of" not in job and "config_is_whole" not in keys
    if "from" in keys:
        saved = json.loads(Path(keys["from"], "config.json").read_bytes())
        given = _overridden(saved, given) if is_merged else saved | given
    if given.get("model_type") not in transformers.CONFIG_MAPPING:
        raise Refusal(
            "model.from" if "from" in keys else "model.config",
            f"transformers {transformers.__version__} has no model_type {given.get('model_type')}; "
            "a model with code of its own can be a `type: python` task",
        )
    if "quantization_config" in given:
        raise Refusal(
            "model.from", "its weights are quantized; start from a folder of unquantized ones"
        )
    config = transformers.AutoConfig.for_model(**given)
    # The rule of the built-in mixtures, in server/job/model_folder.cpp.
    asked = keys.get("config", {})
    asked = asked | asked.get("text_config", {})
    wants_balance = "from" not in keys or "router_aux_loss_coef" in asked
    text = config.get_text_config()
    can_balance = hasattr(text, "output_router_logits") and hasattr(text, "router_aux_loss_coef")
    if is_merged and wants_balance and can_balance and "output_router_logits" not in asked:
        text.output_router_logits = True
    # The library's default attention leaves this cap out, as in Gemma 2.
    if "rules_of" not in job and getattr(text, "attn_logit_softcapping", None):
        config._attn_implementation = "eager"
    return config


def _longest_window(config: Any, below: int) -> int:
    """Of the spans past which attention works in another way."""
    keys = config.get_text_config().to_dict()
    spans = [keys[key] for key in keys if re.search("window|chunk|floor_scale", key)]
    return max((span for span in spans if type(span) is int and span < below), default=0)


def _unknown_keys(keys: dict[str, Any], config: Any) -> list[str]:
    """A config keeps any key that it is given, but for those that it turns into others."""
    known = vars(type(config)())
    return [
        key
        for key in keys.get("config", {})
        if key in vars(config) and key not in known and key != "model_type"
    ]


def _load(folder: str, config: Any, **more: Any) -> Any:
    loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
        folder, config=config, dtype=torch.float32, output_loading_info=True, **more
    )
    model, found = loaded
    # `torch.compile` leaves its wrapper in the names that are saved.
    if not more and any("_orig_mod." in key for key in found["unexpected_keys"]):
        return _load(folder, config, key_mapping={r"_orig_mod\.": ""})
    if missing := sorted(found["missing_keys"]):
        raise Refusal(
            "model.from", f"it has no {', '.join(missing[:3])}, which would start at random"
        )
    return model


class LanguageModel:
    def __init__(self, job: dict[str, Any], trains: bool) -> None:
        keys = job["model"]
        config = _read_config(job)
        self.notes = [
            f"model.config.{key} is no key of {config.model_type}, and may have no effect"
            for key in _unknown_keys(keys, config)
        ]
        # A run of release 0.2.0 goes on under the check that it began with.
        self._window = _longest_window(
            config, 0 if "rules_of" in job else job["data"]["sequence_length"]
        )
        self.config: str = config.to_json_string(use_diff=False)
        self.vocab_size: int = config.get_text_config().vocab_size
        longest = getattr(config.get_text_config(), "max_position_embeddings", None)
        if longest and job["data"]["sequence_length"] > longest:
            raise Refusal(
                "data.sequence_length", f"is above the model's max_position_embeddings ({longest})"
            )

        with contextlib.nullcontext() if trains else torch.device("meta"):
            if trains and "from" in keys:
                model = _load(keys["from"], config)
            else:
                model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
            self._model = model
            if "lora" in keys:
                from muond._worker.adapters import Adapters

                self._adapters = Adapters(model, keys["lora"], "rules_of" in job)
                self._model = self._adapters.model
        if job["training"]["activation_checkpointing"]:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        layers = model._no_split_modules or ()
        blocks = [name for name, module in model.named_modules() if type(module).__name__ in layers]
        task = Task(model.train(), [], loss=_loss, blocks=blocks)
        self.runner = Runner({"": task}, job)
        self.qk_clip = None
        if "qk_clip" in job["training"].get("muon", {}):
            self.qk_clip = QkClip(model, {w.parameter: w.described for w in self.runner.weights})

    def check_packing(self) -> None:
        """Refuses a model in which one conversation of a sequence would reach the next."""
        model, modes = self._model, {module: module.training for module in self._model.modules()}
        before, compared = 5, 8
        length = self._window + compared
        tokens = torch.arange(before + length).remainder(self.vocab_size)[None]
        positions = torch.cat([torch.arange(before), torch.arange(length)])[None]
        # The logits of a long window would take gigabytes.
        keeps = self._can_keep_logits()
        arguments = {"use_cache": False} | ({"logits_to_keep": compared} if keeps else {})
        with torch.no_grad():
            alone = model.eval()(input_ids=tokens[:, before:], **arguments).logits[:, -compared:]
            try:
                packed = model(input_ids=tokens, position_ids=positions, **arguments).logits
                is_apart = (packed[:, -compared:] - alone).norm() <= 1e-4 * alone.norm()
            except TypeError:
                is_apart = False
        for module, mode in modes.items():
            module.training = mode
        if not is_apart:
            raise Refusal(
                "data.packing",
                f"{model.config.model_type} gives a conversation other logits behind another one; "
                "set data.packing: false",
            )

    def next_token(self, tokens: torch.Tensor) -> int:
        self.runner.prepare(trains=False)
        model = self.runner.root
        keeps = {"logits_to_keep": 1} if self._can_keep_logits() else {}
        with torch.no_grad(), self.runner.autocast():
            given = tokens[None].to(next(model.parameters()).device)
            return int(
                model(input_ids=given, use_cache=False, **keeps).logits[0, -1].cpu().argmax()
            )

    def _can_keep_logits(self) -> bool:
        return "logits_to_keep" in inspect.signature(self.runner.root.forward).parameters

    def export(
        self, folder: Path, base: dict[str, Any], dtype: str, max_shard_bytes: int, adapter: bool
    ) -> None:
        """Replaces the worker's file of what trained by the library's own files.

        `base` has the job's keys under `model`, and the rest are those of an ExportOptions.
        """
        state = load_file(folder / "model.safetensors")
        for weight in self.runner.weights:
            if (name := weight.described.name) in state:
                if adapter and weight.described.frozen:
                    problem = f"would lose what {name} has learned; export the merged model"
                    raise Refusal("--adapter", problem)
                weight.parameter.data.copy_(state.pop(weight.described.name))
        for name, buffer in zip(
            self.runner.buffers.names, self.runner.buffers.values(), strict=True
        ):
            buffer.copy_(state.pop(name))
        (folder / "model.safetensors").unlink()

        model = self._model
        if "lora" in base and not adapter:
            model = model.merge_and_unload()
        # With the routers' logits on, `generate` would form a balancing loss, and fail.
        if getattr(text := model.config.get_text_config(), "output_router_logits", False):
            text.output_router_logits = False
        model.to(_TYPES[dtype or "fp32"])
        for name, weight in model.named_parameters():
            if not weight.isfinite().all():
                problem = f"{name} has a value beyond the range of F16; export in bf16 or fp32"
                raise Refusal("--dtype", problem)
        if adapter:
            self._adapters.save(folder, base)
        else:
            model.save_pretrained(folder, max_shard_size=max_shard_bytes or 2**62)
        # The daemon adds the original folder's own, with the tokenizer.
        for name in ("generation_config.json", "README.md"):
            (folder / name).unlink(missing_ok=True)
