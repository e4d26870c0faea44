"""The four Muon dialects on whole tensors, in plain PyTorch. It shares no code with muond."""

import math

import torch

JORDAN = (3.4445, -4.7750, 2.0315)
YOU = [
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
]
POLAR_105 = [
    (a / 1.05, b / 1.05**3, c / 1.05**5)
    for a, b, c in [
        (8.28721201814563, -23.595886519098837, 17.300387312530933),
        (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
        (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
        (3.3184196573706015, -2.488488024314874, 0.51004894012372),
        (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
    ]
]
POLAR_102 = [
    (8.156554524902461, -22.48329292557795, 15.878769915207462),
    (4.042929935166739, -2.808917465908714, 0.5000178451051316),
    (3.8916678022926607, -2.772484153217685, 0.5060648178503393),
    (3.285753657755655, -2.3681294933425376, 0.46449024233003106),
    (2.3465413258596377, -1.7097828382687081, 0.42323551169305323),
]

_TORCH_MUON = {
    "lr": 1e-3, "weight_decay": 0.1, "momentum": 0.95, "nesterov": True, "dampening": 0.0,
    "adjust_lr_fn": "original", "lr_adjust_coeff": 0.2, "ns_coefficients": "jordan", "ns_steps": 5,
    "eps": 1e-7, "enable_gram": False, "magma": False, "cautious_weight_decay": False,
    "fraction": 1, "hyperball": False, "normuon_side": "rows",
}  # fmt: skip
MUON_DEFAULTS = {
    "torch": _TORCH_MUON,
    "burn": _TORCH_MUON | {"weight_decay": 0.0},
    "deepmd": _TORCH_MUON | {
        "lr": 5e-4, "weight_decay": 0.001, "adjust_lr_fn": "match_rms_adamw",
        "lr_adjust_coeff": 0.18, "ns_coefficients": "two_stage", "ns_steps": 10,
        "enable_gram": True, "magma": True, "muon_mode": "slice",
    },
    "dion": _TORCH_MUON | {
        "lr": 0.01, "weight_decay": 0.01, "nesterov": False, "adjust_lr_fn": "spectral_unclamped",
        "ns_coefficients": "polar_express", "eps": 1e-8,
    },
}  # fmt: skip
ADAMW_DEFAULTS = {
    "torch": {"lr": 1e-3, "betas": [0.9, 0.999], "eps": 1e-8, "weight_decay": 0.01},
    "burn": {"lr": 1e-3, "betas": [0.9, 0.999], "eps": 1e-5, "weight_decay": 1e-4},
    "deepmd": {"betas": [0.9, 0.95], "eps": 1e-20},
    "dion": {"betas": [0.9, 0.95], "eps": 1e-8},
}


def with_defaults(muon, adamw):
    """Fills in a job's `muon` and `adamw` blocks from the upstream defaults."""
    preset = muon.get("preset", "torch")
    muon = MUON_DEFAULTS[preset] | {"preset": preset} | muon
    shared = {"lr": muon["lr"], "weight_decay": muon["weight_decay"]}
    return muon, shared | ADAMW_DEFAULTS[preset] | adamw


def polynomial(muon, square):
    """The triples, and the divisor as a function of the norm."""
    preset, name, eps = muon["preset"], muon["ns_coefficients"], muon["eps"]
    gram = muon["enable_gram"] and (preset == "dion" or not square)
    if gram or (name == "polar_express" and preset == "deepmd"):
        return POLAR_105, lambda norm: norm + eps
    if name == "polar_express":
        return POLAR_102, lambda norm: 1.02 * norm + eps
    if isinstance(name, list):
        triples = name if isinstance(name[0], list) else [name] * muon["ns_steps"]
    else:
        triples = {
            "jordan": [JORDAN] * muon["ns_steps"],
            "you": YOU,
            "two_stage": [JORDAN] * 8 + [(2, -1.5, 0.5)] * 2,
        }[name]
    return triples, (lambda norm: norm + eps) if preset == "dion" else (lambda n: n.clamp_min(eps))


def newton_schulz(matrix, muon, dtype=torch.float64):
    triples, divisor = polynomial(muon, matrix.shape[0] == matrix.shape[1])
    tall = matrix.shape[0] > matrix.shape[1]
    x = (matrix.T if tall else matrix).to(dtype)
    x = x / divisor(x.norm())
    # Each product is summed in FP32 or wider and rounded once, as 16-bit hardware does.
    wide = torch.promote_types(dtype, torch.float32)
    for a, b, c in triples:
        x = x.to(wide)
        gram = (x @ x.T).to(dtype).to(wide)
        factor = (b * gram + c * gram @ gram).to(dtype).to(wide)
        x = (a * x + factor @ x).to(dtype)
    return (x.T if tall else x).double()


def scale(muon, rows, cols):
    return {
        "original": math.sqrt(max(1, rows / cols)),
        "match_rms_adamw": muon["lr_adjust_coeff"] * math.sqrt(max(rows, cols)),
        "spectral_unclamped": math.sqrt(rows / cols),
        "none": 1,
    }[muon["adjust_lr_fn"]]


class MuonMatrix:
    """One matrix on the Muon route, in FP64."""

    def __init__(self, weight, muon):
        self.weight, self.muon = weight.double(), muon
        self.momentum = None
        self.score = 0.5
        self.variance = 0.0

    def step(self, gradient):
        muon, mu = self.muon, self.muon["momentum"]
        gradient = gradient.double()
        averaged = muon["preset"] in ("torch", "deepmd")
        term = (1 - mu) * gradient if averaged else gradient
        chooses = muon["fraction"] < 1
        if self.momentum is None:
            self.momentum = term
        else:
            self.momentum = (1 if chooses else mu) * self.momentum + (1 - muon["dampening"]) * term
        damping = self._magma(gradient) if muon["magma"] else 1
        chosen = self._strongest_lines()
        direction = term + mu * self.momentum if muon["nesterov"] else self.momentum
        update = torch.zeros_like(direction)
        update[chosen] = newton_schulz(direction[chosen], muon)
        if chooses:
            self.momentum[chosen] *= mu

        if "normuon_beta2" in muon:
            update = self._evened(update, chosen[0])
        decays = self.weight * update >= 0 if muon["cautious_weight_decay"] else 1
        weight = self.weight * (
            1 - muon["lr"] * muon["weight_decay"] * torch.as_tensor(decays).double()
        )
        if muon["hyperball"]:
            radius = weight.norm()
            weight = weight - muon["lr"] * damping * radius * update / update.norm().clamp_min(1e-8)
            self.weight = weight * radius / weight.norm()
        else:
            self.weight = weight - muon["lr"] * scale(muon, *update.shape) * damping * update

    def _strongest_lines(self):
        """As an index. The sums are exact, and a tie goes to the earlier line."""
        rows, cols = self.momentum.shape
        are_rows = rows <= cols or "normuon_beta2" in self.muon
        lines = self.momentum if are_rows else self.momentum.T
        sums = [math.fsum(line) for line in lines.abs().tolist()]
        order = sorted(range(len(sums)), key=lambda line: -sums[line])
        chosen = sorted(order[: max(1, math.ceil(self.muon["fraction"] * len(sums)))])
        return (chosen, slice(None)) if are_rows else (slice(None), chosen)

    def _evened(self, update, rows):
        is_longer = self.muon["normuon_side"] == "longer"
        means = update.square().mean(int(not is_longer or len(update) >= update.shape[1]), True)
        moved = self.variance + (1 - self.muon["normuon_beta2"]) * (means - self.variance)
        self.variance = torch.zeros_like(means) + self.variance
        self.variance[slice(None) if is_longer else rows] = moved[
            slice(None) if is_longer else rows
        ]
        roots = self.variance.clamp_min(1e-8).sqrt() if is_longer else self.variance.sqrt() + 1e-8
        return update / roots * update.norm() / (update / roots).norm().clamp_min(1e-8)

    def _magma(self, gradient):
        def sigmoid(x):
            return 1 / (1 + math.exp(-x))

        lengths = max(float(self.momentum.norm() * gradient.norm()), 1e-12)
        cosine = float((self.momentum * gradient).sum()) / lengths
        quality = (sigmoid(cosine / 2) - sigmoid(-0.5)) / (sigmoid(0.5) - sigmoid(-0.5))
        self.score = 0.9 * self.score + 0.1 * min(1, max(0, quality))
        return 0.1 + 0.9 * self.score


class AdamTensor:
    """One tensor on the `adamw` route, or without `decays` on the `adam` route, in FP64."""

    def __init__(self, weight, adamw, decays=True, cautious=False):
        self.weight, self.adamw = weight.double(), adamw
        self.decay = adamw["weight_decay"] if decays else 0
        self.cautious = cautious
        self.mean = self.variance = self.count = 0

    def step(self, gradient):
        (beta1, beta2), gradient = self.adamw["betas"], gradient.double()
        self.count += 1
        self.mean = beta1 * self.mean + (1 - beta1) * gradient
        self.variance = beta2 * self.variance + (1 - beta2) * gradient**2
        root = (self.variance / (1 - beta2**self.count)).sqrt() + self.adamw["eps"]
        decays = self.weight * self.mean >= 0 if self.cautious else 1
        self.weight = self.weight - self.adamw["lr"] * (
            self.decay * self.weight * decays + self.mean / (1 - beta1**self.count) / root
        )
