"""An interatomic potential for the energies and forces of Morse clusters of 4 to 11 atoms."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

import muond

Frames = dict[str, Tensor]
CUTOFF = 3.0


def distances(frames: Frames) -> Tensor:
    first, second = frames["positions"][frames["pairs"]]
    lengths: Tensor = (first - second).norm(dim=1)
    return lengths


def with_forces(energy_of: Callable[[Frames], Tensor], frames: Frames) -> tuple[Tensor, Tensor]:
    positions = frames["positions"].detach().requires_grad_()
    energies = energy_of(frames | {"positions": positions})
    (slopes,) = torch.autograd.grad(energies.sum(), positions, create_graph=True)
    return energies, -slopes


def morse(frame: Frames) -> Tensor:
    return ((1 - torch.exp(1.2 - distances(frame))).square() - 1).sum().view(1) / 2


def cluster() -> Frames:
    """Atoms near the sites of a lattice, so that no two are too close."""
    count = int(torch.randint(4, 12, ()))
    sites = torch.cartesian_prod(*[torch.arange(3.0)] * 3)[torch.randperm(27)[:count]]
    frame = {
        "positions": 1.1 * sites + 0.1 * torch.randn(count, 3),
        "pairs": torch.eye(count).eq(0).nonzero().T,
    }
    energy, forces = with_forces(morse, frame)
    return frame | {"energies": energy.detach(), "forces": forces.detach()}


def join(frames: list[Frames]) -> Frames:
    """One graph of all atoms, whose size differs from batch to batch."""
    atoms = torch.tensor([len(frame["positions"]) for frame in frames])
    starts = atoms.cumsum(0) - atoms
    joined = {
        key: torch.cat([f[key] for f in frames]) for key in ("positions", "energies", "forces")
    }
    pairs = [frame["pairs"] + start for frame, start in zip(frames, starts, strict=True)]
    return joined | {"pairs": torch.cat(pairs, 1), "atoms": atoms}


class Potential(nn.Module):
    centres: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("centres", torch.linspace(0.5, CUTOFF, 16))
        self.pair = nn.Sequential(nn.Linear(16, width), nn.SiLU(), nn.Linear(width, width))
        self.atom = nn.Sequential(nn.Linear(width, width), nn.SiLU())
        self.energy = nn.Linear(width, 1)

    def forward(self, frames: Frames) -> Tensor:
        lengths = distances(frames)[:, None]
        terms = self.pair(torch.exp(-8 * (lengths - self.centres).square())) / 4
        atoms = terms.new_zeros(len(frames["positions"]), terms.shape[1])
        each: Tensor = self.energy(self.atom(atoms.index_add(0, frames["pairs"][0], terms)))[:, 0]
        frame_of_atom = torch.repeat_interleave(frames["atoms"])
        return each.new_zeros(len(frames["atoms"])).index_add(0, frame_of_atom, each)


def build(width: int, start_lr: float) -> muond.Task:
    def loss(model: Potential, frames: Frames) -> Tensor:
        energies, forces = with_forces(model, frames)
        energy_error = ((energies - frames["energies"]) / frames["atoms"]).square().mean()
        force_error = (forces - frames["forces"]).square().mean()
        muond.log(energy_mse=energy_error, force_mse=force_error)
        # Forces lead while the rate is high, and energies count for more as it falls.
        early = muond.step().lr_muon / start_lr
        total: Tensor = (1 - 0.9 * early) * energy_error + (1 + 9 * early) * force_error
        return total

    frames = [cluster() for _ in range(330)]
    return muond.Task(
        Potential(width), frames[:300], frames[300:], loss=loss, collate=join, heads=["energy"]
    )
