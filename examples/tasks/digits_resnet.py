"""A small ResNet with BatchNorm and augmentation, on scikit-learn's handwritten digits."""

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import muond


class Digits:
    def __init__(self, rows: slice, augment: bool) -> None:
        pixels, labels = load_digits(return_X_y=True)
        self.images = torch.tensor(pixels[rows] / 16, dtype=torch.float32).view(-1, 1, 8, 8)
        self.labels, self.augment = torch.tensor(labels[rows]), augment

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        image = self.images[index]
        if self.augment:
            top, left = torch.randint(3, (2,)).tolist()
            image = nn.functional.pad(image, (1, 1, 1, 1))[:, top : top + 8, left : left + 8]
            image = image + 0.05 * torch.randn_like(image)
        return image, self.labels[index]


def convolution(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs)
    )


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = convolution(width, width), convolution(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(x + self.second(self.first(x).relu()))


class ResNet(nn.Module):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.stem = convolution(1, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.dropout = nn.Dropout(0.1)
        self.head = nn.Linear(width, 10)

    def forward(self, images: Tensor) -> Tensor:
        features = self.blocks(self.stem(images).relu()).mean((2, 3))
        logits: Tensor = self.head(self.dropout(features))
        return logits


def loss(model: ResNet, batch: tuple[Tensor, Tensor]) -> Tensor:
    images, labels = batch
    logits = model(images)
    muond.log(accuracy=logits.argmax(1).eq(labels).float().mean())
    return nn.functional.cross_entropy(logits, labels)


def build(width: int, depth: int) -> muond.Task:
    return muond.Task(
        ResNet(width, depth),
        train=Digits(slice(1500), augment=True),
        validation=Digits(slice(1500, None), augment=False),
        loss=loss,
        heads=["head"],
        blocks=["blocks.*"],
    )
