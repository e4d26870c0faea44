"""Builds libraries' architectures on the meta device, each with the inputs of a forward pass."""

import contextlib
import importlib
import importlib.abc
import importlib.machinery
import inspect
import re
import sys
from pathlib import Path
from unittest import mock

import torch
import transformers
from transformers.models.auto import modeling_auto

# The system route has an older PyTorch, for DeePMD-kit's sake.
CAN_IMPORT_TITAN = torch.__version__ >= "2.14"
_KINDS = {
    "causal": "CAUSAL_LM",
    "masked": "MASKED_LM",
    "seq2seq": "SEQ_TO_SEQ_CAUSAL_LM",
    "vision": "IMAGE_CLASSIFICATION",
    "audio": "AUDIO_CLASSIFICATION",
    "ctc": "CTC",
    "speech": "SPEECH_SEQ_2_SEQ",
}
_DEPTHS = (
    "num_hidden_layers", "num_layers", "n_layer", "n_layers", "encoder_layers", "decoder_layers",
    "num_decoder_layers",
)  # fmt: skip
_LAYERS = 4
_SIZES = re.compile(
    r"\d+|(?<=_)(x*(tiny|small|large)|base|medium|huge|giant|gigantic|nano|pico|femto|atto|mini"
    r"|so\d+m\d?|[a-z]{1,3}\d*)(?=_|$)|(?<=\d)[a-z]{1,2}(?=_|$)"
)
# For keys that a default config leaves empty, though its model needs them.
_NEEDED = {
    "vocab_size": 99, "head_dim": 64, "num_experts_per_tok": 2, "n_routed_experts": 4,
    "n_shared_experts": 1, "num_key_value_heads": 1,
}  # fmt: skip


def _nothing(*_, **__):
    return None


class _StandIn(type):
    """A class with any attribute, which is another."""

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _StandIn(name, (), {"__init__": _nothing, "__call__": _nothing})


class _Absent(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Stands in for packages that a library imports, and that no model of it needs."""

    def __init__(self, packages):
        self.packages = packages

    def find_spec(self, name, path, target=None):
        is_absent = any(f"{name}.".startswith(f"{package}.") for package in self.packages)
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_absent else None

    def exec_module(self, module):
        module.__getattr__ = lambda name: getattr(_StandIn("Absent", (), {}), name)


@contextlib.contextmanager
def _without(*packages):
    with mock.patch.object(sys, "meta_path", [_Absent(packages), *sys.meta_path]):
        yield
    for name, module in list(sys.modules.items()):
        if isinstance(getattr(getattr(module, "__spec__", None), "loader", None), _Absent):
            del sys.modules[name]


def timm_package():
    with _without("torchvision"):
        return importlib.import_module("timm")


def _mapping(kind):
    return getattr(modeling_auto, f"MODEL_FOR_{_KINDS[kind]}_MAPPING_NAMES")


def names():
    """Of timm, one model for each set whose names differ only in their sizes."""
    timm = timm_package()
    found = [f"{kind}/{family}" for kind in _KINDS for family in _mapping(kind)]
    one_of_each = {_SIZES.sub("", name): name for name in reversed(timm.list_models())}
    found += [f"timm/{name}" for name in sorted(one_of_each.values())]
    return found + [f"torchtitan/{name}" for name in _titans()]


def build(name):
    """The model, and its arguments by name."""
    library, _, family = name.partition("/")
    with torch.device("meta"):
        if library == "timm":
            model = timm_package().create_model(family, num_classes=7).eval()
            return model, {"x": torch.empty(1, *model.pretrained_cfg["input_size"])}
        if library == "torchtitan":
            return _titan(family)
        kind = _mapping(library)[family]
        model_class = getattr(transformers, kind if isinstance(kind, str) else kind[0])
        config = _shallow(transformers.AutoConfig.for_model(family))
        if library == "causal" and not isinstance(config, model_class.config_class):
            config = config.get_text_config()
        config.num_labels = 7
        try:
            model = model_class(config).eval()
        except (TypeError, ValueError):
            vars(config).update(
                {k: v for k, v in _NEEDED.items() if vars(config).get(k, 0) is None}
            )
            model = model_class(config).eval()
    return model, _inputs(model, library)


def _shallow(config):
    if vars(config).get("num_experts_per_tok", 0) is None:
        config.num_experts_per_tok = 2
    depths = [value for key in _DEPTHS if isinstance(value := vars(config).get(key), int)]
    for key, value in list(vars(config).items()):
        if isinstance(value, transformers.PretrainedConfig):
            _shallow(value)
        elif key in _DEPTHS and isinstance(value, int):
            vars(config)[key] = min(value, _LAYERS)
        elif isinstance(value, list) and len(value) in depths and len(value) > 2 * _LAYERS:
            vars(config)[key] = value[:_LAYERS]
    return config


def _inputs(model, kind):
    config, takes = model.config, inspect.signature(model.forward).parameters
    tokens = torch.full((1, 8), 3)
    if kind in ("causal", "masked", "seq2seq"):
        inputs = {"input_ids": tokens}
    elif kind == "vision":
        vision = getattr(config, "vision_config", config)
        size = getattr(vision, "image_size", 224)
        sides = size if isinstance(size, list | tuple) else (size, size)
        inputs = {"pixel_values": torch.empty(1, 3, *sides[-2:], device="meta")}
    elif hasattr(config, "max_source_positions") and hasattr(config, "num_mel_bins"):
        shape = config.num_mel_bins, 2 * config.max_source_positions
        inputs = {"input_features": torch.empty(1, *shape, device="meta")}
    elif "input_values" in takes:
        inputs = {"input_values": torch.empty(1, 16000, device="meta")}
    else:
        encoder = getattr(config, "encoder_config", config)
        keys = ("feature_projection_input_dim", "num_mel_bins", "input_feat_per_channel")
        width = next((getattr(encoder, key) for key in keys if hasattr(encoder, key)), 80)
        inputs = {"input_features": torch.empty(1, 200, width, device="meta")}
    if "decoder_input_ids" in takes:
        inputs["decoder_input_ids"] = tokens
    elif "input_ids" in takes:
        inputs = {"input_ids": tokens}
    return inputs | ({"use_cache": False} if "use_cache" in takes else {})


def titan_package(family):
    # These look for Triton when they are imported.
    importlib.import_module("torch._inductor.compile_fx")
    importlib.import_module("torch.nn.attention.flex_attention")
    unused = "grain datasets wandb renderers torch_checkpointing torchvision attn_gym triton"
    with _without(*unused.split(), "torchtitan.models.common.dist_moe"):
        return importlib.import_module(f"torchtitan.{family}")


def _titans():
    folder = Path(titan_package("models").__file__).parent
    return sorted(path.parent.name for path in folder.glob("*/flavors.py"))


def _titan(family):
    package = titan_package(f"models.{family}")
    parallelism = importlib.import_module("torchtitan.config.parallelism").ParallelismConfig()
    flavor = next(iter(package.MODEL_FLAVORS))
    model = package.build_model_config(flavor, parallelism=parallelism, seq_len=128).build()
    model.vision_encoder = None
    # Its attention kernels need a GPU, and have no weights.
    for module in model.modules():
        if type(module).__name__.endswith("InnerAttention"):
            module.forward = lambda q, k, v, **_: (
                (q.sum() + k.sum() + v).mean(-2, True).expand(*q.shape[:-1], -1)
            )
    return model.eval(), {"tokens": torch.full((8,), 3), "positions": torch.arange(8)}
