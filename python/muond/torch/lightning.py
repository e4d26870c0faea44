"""HybridMuon in Lightning's Trainer."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import ModelParallelStrategy

from muond.torch import HybridMuon


def gathers_only_dtensors(trainer: Trainer) -> bool:
    """Every other strategy calls `consolidate_state_dict` itself, or saves on all ranks."""
    strategy = trainer.strategy
    return isinstance(strategy, ModelParallelStrategy) and not strategy._save_distributed_checkpoint


class GatherState(Callback):
    """Gathers the optimizer's state for a checkpoint, where the strategy would not."""

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        for index, optimizer in enumerate(trainer.optimizers):
            if isinstance(optimizer, HybridMuon) and gathers_only_dtensors(trainer):
                optimizer.consolidate_state_dict(to=None)
                checkpoint["optimizer_states"][index] = trainer.strategy.optimizer_state(optimizer)
