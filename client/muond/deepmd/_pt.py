"""Puts muond's HybridMuon in the place of DeePMD-kit's own in its PyTorch trainer."""

import logging
from typing import Any

from deepmd.pt.train import training

_log = logging.getLogger("deepmd.muond")


class Trainer(training.Trainer):  # type: ignore[misc]
    def _create_optimizer(self, optimizer_class: type, **options: Any) -> Any:
        if self.opt_type != "HybridMuon":
            return super()._create_optimizer(optimizer_class, **options)
        if self.is_distributed:
            raise NotImplementedError(
                "muond's HybridMuon trains on one process here; `dp --pt` has DeePMD-kit's own"
            )
        from muond.torch import from_deepmd

        def rate(_: int) -> float:
            # The scheduler gives all groups one rate, so `lr_adjust` has to be applied after it.
            scheduler = getattr(self, "scheduler", None)
            return float(scheduler.get_last_lr()[0] if scheduler else options["lr"])

        optimizer: Any = from_deepmd(self.wrapper, {"type": self.opt_type} | self.opt_param, rate)
        optimizer.set_param_names = lambda _: None  # It has them from the module.
        _log.info("muond's HybridMuon:\n%s", optimizer.explain())
        return optimizer


training.Trainer = Trainer
