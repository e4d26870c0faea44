"""Drives the C++ optimizer through the `muond_core` module, with a job's keys."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import torch

from support.reference import with_defaults

import muond_core  # isort: skip  # It needs LibTorch loaded.

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]

# The C++ enums, in order.
HARDWARE = ["cpu fp32", "cpu bf16", "gpu"]
_ENUMS = {
    "role": [
        *("undeclared", "hidden", "convolution", "embedding", "head"),
        *("norm", "bias", "router", "table", "scale"),
    ],
    "layout": ["owner", "rows"],
    "weights": ["replicated", "sharded_per_host", "sharded"],
    "partial_sums": ["rank", "host", "all"],
}


def _encoded(keys):
    return {key: _ENUMS[key].index(v) if key in _ENUMS else v for key, v in keys.items()}


def _record(keys, prefix=""):
    record = {}
    for key, value in keys.items():
        if isinstance(value, dict):
            record |= _record(value, f"{prefix}{key}.")
        elif isinstance(value, list | tuple):
            record[prefix + key] = torch.tensor(value, dtype=torch.float64).flatten().tolist()
        elif value is not None:
            record[prefix + key] = value if isinstance(value, bool | str) else float(value)
    return record


def settings(muon, adamw=None):
    muon, adamw = with_defaults(muon, adamw or {})
    given = muon["ns_coefficients"]
    if isinstance(given, list) and isinstance(given[0], list):
        muon["ns_steps"] = len(given)
    limit = muon.pop("max_grad_norm", 0)
    return muond_core.Settings(_record({"muon": muon, "adamw": adamw, "max_grad_norm": limit}))


def routing(muon, rules=()):
    muon = with_defaults(muon, {})[0]
    keys = {"muon": muon} if muon.pop("use_muon", True) else {}
    return muond_core.Routing(_record(keys), list(map(_record, rules)))


def route(specs, muon, rules=()):
    return muond_core.route(list(map(_encoded, specs)), routing(muon, rules))


def specs_of(weights):
    return [{"name": name, "shape": list(weight.shape)} for name, weight in weights.items()]


class Rank:
    """One rank's optimizer over `weights`, a dict of tensors that it copies."""

    def __init__(
        self,
        comm,
        weights,
        /,
        muon,
        adamw=None,
        routes=(),
        dtype=torch.float32,
        specs=None,
        **sharding,
    ):
        self.comm, self.names = comm, list(weights)
        self.weights = [torch.empty_like(w, dtype=dtype) for w in weights.values()]
        self.optimizer = muond_core.Session(
            list(map(_encoded, specs or specs_of(weights))),
            settings(muon, adamw),
            routing(muon, routes),
            comm,
            self.weights,
            _encoded({"lanes": 1} | sharding),
        )
        muon, adamw = with_defaults(muon, adamw or {})
        self.rates = muon["lr"], adamw["lr"] / (muon.get("lr_adjust") or 1)
        self.optimizer.start(list(weights.values()))

    def step(self, lanes):
        """`lanes` has a dict of gradients for each lane of the step."""
        for lane in self.optimizer.own_lanes(self.comm.rank):
            self.optimizer.add_round([] if lane is None else list(map(lanes[lane].get, self.names)))
        return self.optimizer.step(*self.rates)

    def published(self):
        copies = {}
        for index, name in enumerate(self.names):
            self.optimizer.hold_weights([index], [(index + 1) % len(self.names)])
            copies[name] = self.weights[index].clone()
        self.optimizer.hold_weights([], [])
        return copies


@dataclass
class Result:
    weights: list  # By step, as every rank has them.
    reports: list
    state: dict  # By kind and name, put together from the ranks' rows.
    shared: dict  # By name: the update count and the Magma scores.
    state_bytes: list  # By rank.


def in_threads(work, comms):
    with ThreadPoolExecutor(len(comms)) as pool:
        return list(pool.map(work, comms))


def train(weights, /, steps, muon, ranks=1, **options):
    """Runs `steps`, each a dict of gradients or a list of them by lane, on ranks in threads."""

    def one_rank(comm):
        torch.set_num_threads(1)
        by_lane = [step if isinstance(step, list) else [step] for step in steps]
        (lanes,) = set(map(len, by_lane)) or {1}
        rank = Rank(comm, weights, muon, lanes=lanes, **options)
        history = [(rank.step(step), rank.published()) for step in by_lane]
        return rank, history

    results = in_threads(one_rank, muond_core.thread_world(ranks))
    first, history = results[0]
    pieces = {}
    for rank, own in results:
        for (_, ours), (_, theirs) in zip(own, history, strict=True):
            assert_same_bits(ours, theirs)
        assert rank.optimizer.shared() == first.optimizer.shared()
        for kind, index, row, values in rank.optimizer.rows():
            pieces.setdefault((kind, rank.names[index]), {})[row] = values
    return Result(
        weights=[published for _, published in history],
        reports=[report for report, _ in history],
        state={key: torch.cat([rows[r] for r in sorted(rows)]) for key, rows in pieces.items()},
        shared=dict(zip(first.names, first.optimizer.shared(), strict=True)),
        state_bytes=[sum(row[3].nbytes for row in rank.optimizer.rows()) for rank, _ in results],
    )


def assert_same_bits(ours, theirs):
    assert ours.keys() == theirs.keys()
    for key, tensor in ours.items():
        as_bytes = [t.reshape(-1).view(torch.uint8) for t in (tensor, theirs[key])]
        assert torch.equal(*as_bytes), key
