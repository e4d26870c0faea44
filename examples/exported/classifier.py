"""A small convolutional classifier of made-up shapes, for classifier.yaml.

python examples/exported/classifier.py [FOLDER]
"""

import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

import muond


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(1, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.ReLU(),
            nn.Conv2d(8, 16, 3, stride=2), nn.ReLU(), nn.Flatten(), nn.Dropout(0.1),
        )  # fmt: skip
        self.head = nn.Linear(16 * 3 * 3, 2)

    def forward(self, image: torch.Tensor, label: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(self.head(self.features(image)), label)


def bars(count: int) -> dict[str, torch.Tensor]:
    """Noisy 8 x 8 images of one bar, labelled by whether it is upright."""
    label = torch.randint(2, (count,))
    flat = (torch.arange(8) == torch.randint(8, (count, 1))).float()[:, :, None].expand(-1, 8, 8)
    image = torch.where(label[:, None, None] == 1, flat.mT, flat) + 0.5 * torch.randn(count, 8, 8)
    return {"image": image[:, None].contiguous(), "label": label}


def prepare(folder: Path) -> Classifier:
    torch.manual_seed(0)
    model = Classifier()
    muond.export(model, bars(8), folder / "classifier", heads=["head"])
    save_file(bars(2030), folder / "bars.safetensors")
    return model


if __name__ == "__main__":
    prepare(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent / "made")
