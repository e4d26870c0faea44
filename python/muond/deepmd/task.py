"""An input.json as a muond task. DeePMD-kit's own trainer prepares the model, loss and data."""

import inspect
import os
import re
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType, SimpleNamespace
from typing import Any

import torch

import muond
from muond.deepmd._release import objection

# A branch of the model, and one of upstream's batches for it.
Sample = tuple[str, dict[str, Any]]
# The prefix of an error over all validation frames.
FULL = "full_"


def _choose_device(device: str) -> None:
    """DeePMD-kit reads its device from the environment, once, on import."""
    if device == "cpu":
        os.environ["DEVICE"] = "cpu"
    else:
        os.environ["LOCAL_RANK"] = str(torch.cuda.current_device())
    import deepmd.pt.utils.env  # noqa: F401

    os.environ.pop("LOCAL_RANK", None)  # With it, the trainer would start a process group.


def _with_names(function: Any, **names: Any) -> Any:
    """A copy of upstream's function that finds these under its module's names."""
    return FunctionType(
        function.__code__, function.__globals__ | names, argdefs=function.__defaults__
    )


def prepare(text: str, folder: str, device: str, options: Mapping[str, Any]) -> tuple[Any, Any]:
    """The trainer that `dp --pt train` would run in `folder`, and its input with all defaults."""
    if why := objection():
        raise ImportError(why)
    _choose_device(device)
    from deepmd.pt.entrypoints import main

    found = []

    class Prepared(main.training.Trainer):  # type: ignore[misc]
        def __init__(self, config: Any, *data: Any, **keywords: Any) -> None:
            super().__init__(config, *data, **keywords)
            found.append((self, config))

        def _create_full_validators(self, **keywords: Any) -> tuple[None, None]:
            """Upstream's would delete the best checkpoints of earlier runs from the folder."""
            self.validating = keywords
            return None, None

        def run(self) -> None:
            pass

    def without_a_dump(config: Any, **keywords: Any) -> Any:
        return main.update_deepmd_input(config, **keywords | {"dump": None})

    get_trainer = _with_names(main.get_trainer, training=SimpleNamespace(Trainer=Prepared))
    train = _with_names(
        inspect.unwrap(main.train), get_trainer=get_trainer, update_deepmd_input=without_a_dump
    )
    os.chdir(folder)
    unset = dict.fromkeys(("init_model", "restart", "finetune", "init_frz_model"))
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "input.json").write_text(text)
        files = {"input_file": f"{scratch}/input.json", "output": f"{scratch}/out.json"}
        train(**unset | {"model_branch": ""} | files | dict(options))
    return found[0]


def _draw(branch: str, loader: Any) -> Sample:
    """A batch as upstream deals it: a system by its probability, and then frames.

    Upstream's loaders keep a position. This is drawn under the micro-batch's seed instead.
    """
    number = int(loader.sampler.weights.cpu().multinomial(1))
    system = loader.dataset.dataloaders[number]
    with torch.device("cpu"):
        frames = torch.randperm(len(system.dataset))[: system.batch_size].tolist()
        return branch, system.collate_fn([system.dataset[frame] for frame in frames]) | {
            "sid": number
        }


@dataclass
class _Draws:
    """`count` batches, of which the i-th is from the branch `choose(i)`."""

    loaders: Mapping[str, Any]
    choose: Callable[[int], str]
    count: int

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Sample:
        branch = self.choose(index)
        return _draw(branch, self.loaders[branch])


def _prefix(branch: str) -> str:
    """DeePMD-kit takes any name for a branch, and `muond.log` does not."""
    name = re.sub(r"[^\w.-]", "_", branch, flags=re.ASCII)[:32]
    return f"{name}/" if re.match("(?!val_)[A-Za-z]", name) else f"branch_{name}/"


def _by_branch(trainer: Any, value: Any) -> dict[str, Any]:
    branches = value if trainer.multi_task else {"Default": value}
    return {branch: part for branch, part in branches.items() if part is not None}


def validates_the_average(trainer: Any) -> bool:
    asked = trainer.validating["validating_params"].get("ema_full_validation")
    return bool(asked and trainer.enable_ema)


def full_validator(trainer: Any) -> Any:
    """Upstream's, for its metrics alone; None unless the input asks for full validation."""
    from deepmd.pt.train.training import Trainer

    data = trainer.validating["validation_data"]
    with tempfile.TemporaryDirectory() as scratch:
        # The daemon puts the average in the weights' place, so one validator serves both.
        keys = {"save_best_dir": scratch, "ema_full_validation": False}
        keys |= {"full_validation": True} if validates_the_average(trainer) else {}
        validator, _ = Trainer._create_full_validators(
            trainer,
            validating_params=trainer.validating["validating_params"] | keys,
            validation_data=data,
        )
    for system in data.systems if validator else ():
        system.data_system.shuffle_test = False  # A sum's bits depend on its order.
    return validator


def task_of(trainer: Any, validator: Any = None) -> muond.Task:
    train = _by_branch(trainer, trainer.training_dataloader)
    held = _by_branch(trainer, trainer.validation_dataloader)
    if not all(
        isinstance(loader, torch.utils.data.DataLoader)
        for loader in [*train.values(), *held.values()]
    ):
        raise NotImplementedError("under the daemon, systems are npy or HDF5, and not LMDB")
    chances = torch.tensor(trainer.model_prob if trainer.multi_task else [1.0], device="cpu")
    counts = _by_branch(trainer, trainer.valid_numb_batch)
    turns = [branch for branch in held for _ in range(counts[branch])]
    validation = _Draws(held, turns.__getitem__, len(turns)) if turns else None

    def loss(wrapper: Any, samples: list[Sample]) -> tuple[torch.Tensor, int]:
        now, losses = muond.step(), []
        for branch, batch in samples:
            # Upstream's method filters a batch and parts its inputs from its labels.
            source = SimpleNamespace(
                **dict.fromkeys(("training_data", "validation_data"), iter([dict(batch)])),
                multi_task=False,
                _get_min_pair_dist=trainer._get_min_pair_dist,
            )
            inputs, labels, _ = type(trainer).get_data(source, now.training, branch)
            if inputs:
                _, value, more = wrapper(
                    **inputs, cur_lr=now.lr_muon, label=labels, task_key=branch
                )
                losses.append(value)
                prefix = _prefix(branch) if trainer.multi_task else ""
                muond.log(**{prefix + k: v for k, v in more.items() if "l2_" not in k and v == v})
        return sum(losses, torch.zeros(())), len(losses)

    def evaluate(*_: Any) -> dict[str, float]:
        with torch.enable_grad():  # The forces are gradients.
            return {FULL + key: error for key, error in validator.evaluate_all_systems().items()}

    batches = sum(loader.dataset.total_batch for loader in train.values())
    data = _Draws(train, lambda _: list(train)[int(chances.multinomial(1))], batches)
    judge = evaluate if validator else None
    return muond.Task(
        trainer.wrapper,
        data,
        validation,
        loss=loss,
        collate=list,
        evaluate=judge,
        evaluate_average=validates_the_average(trainer),
    )


def change_bias(trainer: Any) -> None:
    """Fits the output bias to the training data, as upstream does after its last step."""
    from deepmd.pt.train.training import model_change_out_bias

    samples = _by_branch(trainer, trainer.get_sample_func)
    for branch, model in _by_branch(trainer, trainer.model).items():
        model_change_out_bias(model, samples[branch], "change-by-statistic")


def build(
    input: str, folder: str, device: str, full_validation: bool = False, **options: Any
) -> muond.Task:
    """A job's entry. `input` is the file's text, and `options` are those of `dp train`."""
    trainer, _ = prepare(input, folder, device, options)
    return task_of(trainer, full_validator(trainer) if full_validation else None)
