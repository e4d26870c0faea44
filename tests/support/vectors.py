"""The reference vectors: four steps of an upstream optimizer each. See tests/data/README.md."""

import json
from pathlib import Path

from safetensors.torch import load_file

FOLDER = Path(__file__).parents[1] / "data" / "vectors"
NAMES = sorted(path.name for path in FOLDER.iterdir())

_DION_SCALES = {"spectral_norm": "spectral_unclamped", "rms_norm": "match_rms_adamw", None: "none"}
_AS_TORCH = ("simple", "shape_scaling")


def route_of(param):
    return param["route"] if param["route"].startswith("adam") else "muon"


class Case:
    def __init__(self, name):
        self.path = FOLDER / name / "tensors.safetensors"
        self.about = json.loads((FOLDER / name / "case.json").read_text())
        self.params = self.about["params"]
        self.steps = self.about["steps"]
        self.tensors = load_file(self.path)
        self.sharp = load_file(FOLDER / name / "fp32_ns.safetensors")

    def groups(self):
        """The case's settings as a job's `muon` and `adamw` blocks."""
        config = dict(self.about["config"])
        if self.about["dialect"] == "torch":
            return config["muon"], config["adamw"]
        if self.about["dialect"] == "deepmd":
            del config["type"]
            betas = [config.pop("adam_beta1", 0.9), config.pop("adam_beta2", 0.95)]
            config["magma"] = config.pop("magma_muon", True)
            if config.get("lr_adjust", 0) > 0:
                config["adjust_lr_fn"] = "original"
            return {"preset": "deepmd", **config}, {"betas": betas}
        kind = config.pop("optimizer")
        if self.about["dialect"] == "emerging":
            # With these two, the rest of a step is PyTorch's.
            assert (config.pop("coefficient_type"), config.pop("scale_mode")) == _AS_TORCH
            if config.pop("moment2_method", None) == "normuon":
                config |= {"normuon_beta2": 0.95, "normuon_side": "longer"}
            return config | {"hyperball": kind == "MuonHyperball"}, {}
        if kind in ("NorMuon", "Dion3"):
            config["normuon_beta2"] = config.pop("muon_beta2", 0.95)
        if kind in ("Dion2", "Dion3"):
            config["momentum"] = config.pop("ef_decay" if kind == "Dion2" else "mu", 0.95)
            config.setdefault("fraction", 0.25)
        if not config.pop("use_polar_express", True):
            config["ns_coefficients"] = "you"
        config["adjust_lr_fn"] = _DION_SCALES[config.pop("adjust_lr", "spectral_norm")]
        config["cautious_weight_decay"] = config.pop("cautious_wd", False)
        return {"preset": "dion", **config}, {}

    def routes(self):
        """DeePMD-kit routes by itself; the other dialects are told."""
        if self.about["dialect"] == "deepmd":
            return []
        rules = []
        for param in self.params:
            group = param.get("group", {})
            rule = {"match": param["name"], "to": route_of(param)}
            rule |= {"split": group["split_sizes"]} if "split_sizes" in group else {}
            rule |= {"heads": group["num_heads"]} if "num_heads" in group else {}
            rule |= {"view": "flat"} if group.get("flatten") else {}
            rules.append(rule)
        return rules

    def check(self, weights_by_step, ns_precision):
        """Holds each step's change against upstream's, within the case's own tolerance."""
        assert len(weights_by_step) == self.steps
        tolerance = self.about["tolerance"]
        expected = self.sharp if ns_precision == "fp32" else self.tensors
        muon_rtol = tolerance["fp32_ns_rtol" if ns_precision == "fp32" else "muon_rtol"]
        for param in self.params:
            name = param["name"]
            rtol = tolerance["adam_rtol"] if param["route"].startswith("adam") else muon_rtol
            ours = theirs = self.tensors[f"param/{name}"].double()
            for step, weights in enumerate(weights_by_step, 1):
                our_next = weights[name].cpu().double().reshape(ours.shape)
                their_next = expected[f"expect/{step}/{name}"].double()
                change = their_next - theirs
                limit = rtol * change.norm() + tolerance["floor"] * their_next.norm()
                assert (our_next - ours - change).norm() <= limit, f"{name} at step {step}"
                ours, theirs = our_next, their_next
