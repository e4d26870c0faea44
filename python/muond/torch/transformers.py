"""HybridMuon in the Trainer of Hugging Face's transformers."""

from typing import Any

from accelerate.state import AcceleratorState
from transformers import TrainerCallback

from muond.torch import HybridMuon


class GatherState(TrainerCallback):
    """Gathers the optimizer's state before each checkpoint, which one rank writes alone."""

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if control.should_save:
            _gather(args, given["optimizer"])

    def on_epoch_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self.on_step_end(args, state, control, **given)

    def on_evaluate(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        # Whether this model is the best is decided after the last event.
        if args.save_strategy == "best":
            _gather(args, given["optimizer"])


def _gather(args: Any, optimizer: Any) -> None:
    # Accelerate wraps it.
    optimizer = getattr(optimizer, "optimizer", optimizer)
    # Under FSDP, all ranks save together.
    is_fsdp = getattr(AcceleratorState(), "fsdp_plugin", None) is not None
    if isinstance(optimizer, HybridMuon) and not args.save_only_model and not is_fsdp:
        optimizer.consolidate_state_dict(to=None if args.save_on_each_node else 0)
