"""A mean teacher on scikit-learn's handwritten digits, of which only a tenth have labels.

The student learns those labels, and on all images to agree with a teacher, whose weights are a
moving average of its own. Pairs of noisy views come from an endless stream.
"""

import copy
from collections.abc import Iterator
from functools import partial

import torch
from sklearn.datasets import load_digits
from sklearn.metrics import f1_score
from torch import Tensor, nn

import muond

NO_LABEL = -100


class Pair(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        hidden = (nn.Linear(64, width), nn.GELU(), nn.Linear(width, width), nn.GELU())
        self.student = nn.Sequential(*hidden, nn.Linear(width, 10))
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)


def views(images: Tensor, labels: Tensor, index: int, count: int) -> Iterator[tuple[Tensor, ...]]:
    images, labels = images[index::count], labels[index::count]
    while True:
        for place in torch.randperm(len(images)):
            first, second = images[place] + 0.2 * torch.randn(2, 64)
            yield first, second, labels[place]


def loss(pair: Pair, batch: tuple[Tensor, Tensor, Tensor]) -> Tensor:
    first, second, labels = batch
    logits, taught = pair.student(first), pair.teacher(second)
    muond.collect(guesses=taught.argmax(1), labels=labels)
    labelled = nn.functional.cross_entropy(logits, labels, reduction="none")
    disagreement = (logits.softmax(1) - taught.softmax(1)).square().sum(1)
    total: Tensor = (labelled + disagreement).mean()
    return total


def follow(pair: Pair, decay: float) -> None:
    for own, students in zip(pair.teacher.parameters(), pair.student.parameters(), strict=True):
        own.lerp_(students, 1 - decay)


def evaluate(_: Pair, outputs: dict[str, Tensor]) -> dict[str, float | str]:
    labels, guesses = outputs["labels"], outputs["guesses"]
    by_digit = f1_score(labels, guesses, average=None)
    return {"f1": by_digit.mean(), "hardest": f"{by_digit.argmin()}, with {by_digit.min():.2f}"}


def build(width: int, decay: float) -> muond.Task:
    pixels, digits = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits)
    few = labels[:1500].masked_fill(torch.arange(1500) >= 150, NO_LABEL)
    return muond.Task(
        Pair(width),
        train=muond.Stream(partial(views, images[:1500], few)),
        validation=list(zip(images[1500:], images[1500:], labels[1500:], strict=True)),
        loss=loss,
        heads=["student.4"],
        after_step=partial(follow, decay=decay),
        evaluate=evaluate,
    )
