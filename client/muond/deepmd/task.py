"""An input.json as a muond task. DeePMD-kit's own trainer prepares the model, loss and data."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

import muond
from muond.deepmd._release import objection

# A branch of the model, and one of upstream's batches for it.
Sample = tuple[str, dict[str, Any]]


def _choose_device(device: str) -> None:
    """DeePMD-kit reads its device from the environment, once, on import."""
    wanted = {"DEVICE": "cpu"} if device == "cpu" else {"LOCAL_RANK": torch.cuda.current_device()}
    with mock.patch.dict(os.environ, {key: str(value) for key, value in wanted.items()}):
        import deepmd.pt.utils.env  # noqa: F401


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

        def run(self) -> None:
            pass

    os.chdir(folder)
    unset = dict.fromkeys(("init_model", "restart", "finetune", "init_frz_model"))
    with (
        tempfile.TemporaryDirectory() as scratch,
        mock.patch.object(main.training, "Trainer", Prepared),
        mock.patch.dict(os.environ),
    ):
        os.environ.pop("LOCAL_RANK", None)  # It would start a process group.
        Path(scratch, "input.json").write_text(text)
        files = {"input_file": f"{scratch}/input.json", "output": f"{scratch}/out.json"}
        main.train(**unset | {"model_branch": ""} | files | dict(options))
    return found[0]


class _Draws:
    """Batches as upstream deals them: a branch and a system by their probabilities, then frames.

    Upstream's loaders keep a position. These are drawn under the micro-batch's seed instead.
    """

    def __init__(self, loaders: Mapping[str, Any], chances: Mapping[str, float], count: int):
        self._loaders, self._count = loaders, count
        self._chances = torch.tensor([chances[branch] for branch in loaders], device="cpu")

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, _: int) -> Sample:
        branch, loader = list(self._loaders.items())[int(self._chances.multinomial(1))]
        number = int(loader.sampler.weights.cpu().multinomial(1))
        own = loader.dataset.dataloaders[number]
        with torch.device("cpu"):
            frames = torch.randperm(len(own.dataset))[: own.batch_size].tolist()
            return branch, own.collate_fn([own.dataset[frame] for frame in frames]) | {
                "sid": number
            }


def _by_branch(trainer: Any, value: Any) -> dict[str, Any]:
    branches = value if trainer.multi_task else {"Default": value}
    return {branch: own for branch, own in branches.items() if own is not None}


def task_of(trainer: Any) -> muond.Task:
    train = _by_branch(trainer, trainer.training_dataloader)
    held = _by_branch(trainer, trainer.validation_dataloader)
    if not all(
        isinstance(own, torch.utils.data.DataLoader) for own in [*train.values(), *held.values()]
    ):
        raise NotImplementedError("under the daemon, systems are npy or HDF5, and not LMDB")
    chances = dict(zip(train, trainer.model_prob if trainer.multi_task else [1.0], strict=True))
    counts = _by_branch(trainer, trainer.valid_numb_batch)
    validation = _Draws(held, chances, sum(counts[branch] for branch in held)) if held else None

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
                _, own, more = wrapper(**inputs, cur_lr=now.lr_muon, label=labels, task_key=branch)
                losses.append(own)
                prefix = f"{branch}/" if trainer.multi_task else ""
                muond.log(**{prefix + k: v for k, v in more.items() if "l2_" not in k and v == v})
        return sum(losses, torch.zeros(())), len(losses)

    batches = sum(own.dataset.total_batch for own in train.values())
    data = _Draws(train, chances, batches)
    return muond.Task(trainer.wrapper, data, validation, loss=loss, collate=list)


def build(input: str, folder: str, device: str, **options: Any) -> muond.Task:
    """A job's entry. `input` is the file's text, and `options` are those of `dp train`."""
    return task_of(prepare(input, folder, device, options)[0])
