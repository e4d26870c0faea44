"""Registers `model.type: DPA4` for JAX and TF2, out of DeePMD-kit's own array-API parts."""

import importlib
from collections.abc import Callable
from typing import Any, ClassVar

from deepmd.dpmodel.fitting import dpa4_ener

MODEL_TYPES = ("dpa4", "DPA4", "sezm", "SeZM")
_FITTING_TYPES = ("dpa4_ener", "sezm_ener")


def _as_standard(model: dict[str, Any], backend: str) -> dict[str, Any]:
    wanted = {key: model.get(key) for key in ("spin", "lora", "preset_out_bias", "use_srtab")}
    wanted["bridging_method"] = str(model.get("bridging_method")).lower() != "none"
    for key in filter(wanted.get, wanted):
        raise NotImplementedError(f"model.{key}: DPA4 has this on PyTorch, and not on {backend}")
    descriptor = {"type": "dpa4"} | model["descriptor"]
    # The model and its descriptor must leave out the same pairs.
    pairs = model.get("pair_exclude_types") or []
    if descriptor.get("exclude_types") not in (None, [], pairs):
        raise ValueError("model.descriptor.exclude_types differs from model.pair_exclude_types")
    return model | {
        "descriptor": descriptor | {"exclude_types": pairs},
        "fitting_net": {"type": "dpa4_ener"} | model.get("fitting_net", {}),
    }


def register(backend: str, as_module: Callable[[type], type]) -> None:
    """`as_module` is the back end's decorator, which turns a class's arrays into its variables."""

    def part(name: str) -> Any:
        return importlib.import_module(f"deepmd.{backend}.{name}")

    models = part("model.model")

    @as_module
    class GLUFittingNet(dpa4_ener.GLUFittingNet):  # type: ignore[misc]
        pass

    @as_module
    class Networks(dpa4_ener.SeZMNetworkCollection):  # type: ignore[misc]
        NETWORK_TYPE_MAP: ClassVar = {"sezm_fitting_network": GLUFittingNet}
        _jax_data_list_attrs: ClassVar = {"_networks"}

        def __init__(self, *arguments: Any, **keywords: Any) -> None:
            super().__init__(*arguments, **keywords)
            del self.networks  # An unused second path to the same parameters.

    @as_module
    class Fitting(dpa4_ener.SeZMEnergyFittingNet):  # type: ignore[misc]
        pass

    class Model(part("model.ener_model").EnergyModel):  # type: ignore[misc]
        @classmethod
        def get_model(cls, model: dict[str, Any]) -> Any:
            return models.get_standard_model(_as_standard(model, backend))

    if backend == "tf2":
        # Its `freeze` looks for variables only in the objects of DeePMD-kit's own modules.
        for kind in (GLUFittingNet, Networks, Fitting, Model):
            kind.__module__ = "deepmd.muond"
    for name in _FITTING_TYPES:
        models.BaseFitting.register(name)(Fitting)
    for name in MODEL_TYPES + _FITTING_TYPES:
        models.BaseModel.register(name)(Model)
