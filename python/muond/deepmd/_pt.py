"""Puts muond's HybridMuon in the place of DeePMD-kit's own in its PyTorch trainer."""

import logging
from typing import Any

from deepmd.pt.train import training

from muond.deepmd._release import no_state_in

_log = logging.getLogger("deepmd.muond")


class Trainer(training.Trainer):  # type: ignore[misc]
    def _create_optimizer(self, optimizer_class: type, **options: Any) -> Any:
        if self.opt_type != "HybridMuon":
            return super()._create_optimizer(optimizer_class, **options)
        from muond.torch import from_deepmd

        # With the schedule itself, since the trainer's scheduler knows nothing of `lr_adjust`.
        block = {"type": self.opt_type} | self.opt_param
        is_zero_1 = self.sharding.stage == 1
        optimizer: Any = from_deepmd(self.wrapper, block, self._rate_at, shard_state=is_zero_1)
        # At stage 1 upstream looks inside a ZeroRedundancyOptimizer for its own.
        optimizer.optim = optimizer
        optimizer.set_param_names = lambda _: None  # It has them from the module.
        _log.info("muond's HybridMuon:\n%s", optimizer.explain())
        return optimizer

    def _rate_at(self, step: int) -> float:
        return float(self.lr_schedule.value(step))

    def _load_optimizer_state(self, state: dict[str, Any] | None) -> None:
        if self.opt_type == "HybridMuon" and self.restart_training:
            steps = state["param_groups"][0].get("steps") if state else None
            if steps is None:
                raise no_state_in("the checkpoint")
            # Upstream would take the last saved step's number, and its rate, a second time.
            self.start_step = steps
        super()._load_optimizer_state(state)


training.Trainer = Trainer
