"""A recipe with rates and decay by route and a momentum warm-up, and its plain loop."""

import torch

from support.reference import AdamTensor, MuonMatrix, with_defaults

MUON = {
    "lr": 0.05, "weight_decay": 0.2, "ns_precision": "fp32",
    "momentum_warmup": {"from": 0.3, "steps": 3},
}  # fmt: skip
ADAMW = {"lr": 0.01, "weight_decay": 0.1}
ROUTES = [
    {"match": "fast", "lr_scale": 3},
    {"match": "table", "to": "adamw", "lr_scale": 5, "weight_decay": 2},
    {"match": "undecayed", "to": "muon", "weight_decay": 0},
]
_numbers = torch.Generator().manual_seed(0)
_shapes = {"plain": (7, 5), "fast": (7, 5), "undecayed": (4, 9), "table": (6, 3), "gain": (5,)}
START, *STEPS = (
    {name: torch.randn(shape, generator=_numbers) for name, shape in _shapes.items()}
    for _ in range(6)
)


def plain_loop(muon):
    """The weights after each step."""
    muon, adamw = with_defaults(muon, ADAMW)
    states = {
        "plain": MuonMatrix(START["plain"], dict(muon)),
        "fast": MuonMatrix(START["fast"], muon | {"lr": 0.15}),
        "undecayed": MuonMatrix(START["undecayed"], muon | {"weight_decay": 0}),
        "table": AdamTensor(START["table"], adamw | {"lr": 0.05, "weight_decay": 2}),
        "gain": AdamTensor(START["gain"], adamw),
    }
    momenta = [0.3, 0.3 + 0.65 / 3, 0.3 + 1.3 / 3, 0.95, 0.95]
    for gradients, momentum in zip(STEPS, momenta, strict=True):
        for name, state in states.items():
            if isinstance(state, MuonMatrix):
                state.muon["momentum"] = momentum
            state.step(gradients[name])
        yield {name: state.weight for name, state in states.items()}


def assert_near(ours, expected):
    ours = {name: torch.as_tensor(own).double() for name, own in ours.items()}
    torch.testing.assert_close(ours, expected, rtol=0, atol=1e-5)
