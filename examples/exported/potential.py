"""An energy-and-force model with two tasks over one descriptor, for potential.yaml.

python examples/exported/potential.py [FOLDER]
"""

import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

import muond

ATOMS, BASIS, WIDTH = 4, 6, 8


def distances(positions: torch.Tensor) -> torch.Tensor:
    first, second = torch.triu_indices(ATOMS, ATOMS, 1)
    return (positions[:, first] - positions[:, second]).square().sum(-1).sqrt()


class Descriptor(nn.Module):
    """Under HybridMuon its stacks go to Muon by slice, and `adam_` and `adamw_` do not."""

    def __init__(self) -> None:
        super().__init__()
        self.adam_centres = nn.Parameter(torch.linspace(0.5, 3, BASIS))
        self.radial = nn.Parameter(torch.randn(2, BASIS, WIDTH) / BASIS**0.5)
        self.mixing = nn.Parameter(torch.randn(2, 2, WIDTH, WIDTH) / WIDTH**0.5)
        self.adamw_gain = nn.Parameter(torch.ones(2, WIDTH))

    def forward(self, positions: torch.Tensor) -> torch.Tensor:
        basis = torch.exp(-((distances(positions)[..., None] - self.adam_centres) ** 2))
        hidden = torch.tanh(torch.einsum("spb,cbw->spcw", basis, self.radial))
        mixed = torch.einsum("spcw,cdwv->spdv", hidden, self.mixing)
        return (torch.tanh(mixed) * self.adamw_gain).flatten(2)


class Potential(nn.Module):
    def __init__(self, descriptor: Descriptor) -> None:
        super().__init__()
        self.descriptor = descriptor
        self.fitting = nn.Linear(2 * WIDTH, 1)

    def forward(
        self, positions: torch.Tensor, energy: torch.Tensor, force: torch.Tensor
    ) -> torch.Tensor:
        positions = positions.detach().requires_grad_()
        predicted = self.fitting(self.descriptor(positions)).sum((1, 2))
        (slope,) = torch.autograd.grad(predicted.sum(), positions, create_graph=True)
        return nn.functional.mse_loss(predicted, energy) + nn.functional.mse_loss(-slope, force)


def morse_clusters(count: int, rest_length: float) -> dict[str, torch.Tensor]:
    positions = (torch.eye(ATOMS, 3) + 0.15 * torch.randn(count, ATOMS, 3)).requires_grad_()
    energy = ((1 - torch.exp(rest_length - distances(positions))) ** 2).sum(1)
    (slope,) = torch.autograd.grad(energy.sum(), positions)
    return {"positions": positions.detach(), "energy": energy.detach(), "force": -slope}


def prepare(folder: Path) -> dict[str, Potential]:
    torch.manual_seed(0)
    descriptor = Descriptor()
    lengths = {"tight": 1.0, "loose": 1.4}
    models = {task: Potential(descriptor) for task in lengths}
    muond.export_tasks(
        {task: (models[task], morse_clusters(4, 1)) for task in lengths}, folder / "potential"
    )
    for task, length in lengths.items():
        save_file(morse_clusters(500, length), folder / f"{task}.safetensors")
    return models


if __name__ == "__main__":
    prepare(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent / "made")
