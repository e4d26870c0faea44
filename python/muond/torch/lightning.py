"""HybridMuon in Lightning's Trainer, every strategy of which saves its state unaided."""

from lightning.pytorch import Callback


class GatherState(Callback):
    """It has nothing to do. Release 0.2.0 needed it under tensor parallelism."""
