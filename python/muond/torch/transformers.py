"""HybridMuon in the Trainer of Hugging Face's transformers."""

from typing import Any

from accelerate.state import AcceleratorState
from torch import nn
from transformers import Trainer, TrainerCallback, TrainingArguments

from muond.torch import HybridMuon


def optimizer(args: TrainingArguments, **keywords: Any) -> tuple[Any, dict[str, Any]]:
    """For `optimizer_cls_and_kwargs`: the rate, betas, epsilon and decay are those of `args`.

    As under the Trainer's AdamW, biases and norms do not decay. Keywords are HybridMuon's.
    """

    def make(model: nn.Module, **given: Any) -> HybridMuon:
        # It uses nothing of a Trainer but the model.
        decaying = set(Trainer.get_decay_parameter_names(None, model))  # type: ignore[arg-type]
        trained = [(name in decaying, p) for name, p in model.named_parameters() if p.requires_grad]
        # `args` is read only now, since a search of hyperparameters changes it for each trial.
        settings: dict[str, Any] = {
            "lr": args.learning_rate,
            "betas": (args.adam_beta1, args.adam_beta2),
            "eps": args.adam_epsilon,
            "weight_decay": args.weight_decay,
        }
        groups = [
            {"params": [p for decays, p in trained if decays]},
            {"params": [p for decays, p in trained if not decays], "weight_decay": 0.0},
        ]
        return HybridMuon(groups, module=model, **settings | given)

    return lambda: make, keywords


class GatherState(TrainerCallback):
    """With `shard_state`, gathers the state before each checkpoint, which one rank writes alone."""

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
