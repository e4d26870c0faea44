"""The tree over which lanes are added, against NumPy, and the bytes that it sends."""

import functools
import random

import numpy as np
import pytest
import torch

from support.core import Rank, assert_same_bits, in_threads, muond_core, train

SHAPES = {"w": (13, 40), "v": (24, 6), "u": (9, 9), "b": (7,)}


def tree_sum(terms, rounded=lambda x: x):
    """Neighbours are paired, level by level. An odd one out goes up as it is."""
    terms = list(map(rounded, terms))
    while len(terms) > 1:
        pairs = [terms[first : first + 2] for first in range(0, len(terms), 2)]
        terms = [rounded(functools.reduce(np.add, pair)) for pair in pairs]
    return terms[0]


def to_bf16(x):
    """To the nearest, and from a tie to the even one."""
    bits = x.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)


def random_lanes(count, seed):
    """Magnitudes lie far apart, so that any other order rounds differently."""
    numbers = np.random.default_rng(seed)
    return [
        {
            name: np.float32(numbers.normal(size=shape) * 10.0 ** numbers.integers(-3, 4, shape))
            for name, shape in SHAPES.items()
        }
        for _ in range(count)
    ]


def as_tensors(lanes, device="cpu"):
    return [
        {name: torch.tensor(own, device=device) for name, own in lane.items()} for lane in lanes
    ]


def random_cluster(draw):
    hosts = [draw.randint(1, 3) for _ in range(draw.randint(1, 4))]
    return {
        "hosts": hosts,
        "layout": draw.choice(["owner", "rows"]),
        "partial_sums": draw.choice(["rank", "host", "all"]),
        "weights": draw.choice(["replicated", "sharded_per_host", "sharded"]),
        "buffer_elements": draw.choice([100, 1000, 100_000]),
        "stages": [[0], [1, 3], [2]],
    }


def zeros(device="cpu"):
    return {name: torch.zeros(shape, device=device) for name, shape in SHAPES.items()}


def test_the_tree_is_no_other_order():
    terms = [lane["w"] for lane in random_lanes(7, 0)]
    by_hand = ((terms[0] + terms[1]) + (terms[2] + terms[3])) + ((terms[4] + terms[5]) + terms[6])
    assert np.array_equal(tree_sum(terms), by_hand)
    for other in (functools.reduce(np.add, terms), tree_sum(terms[::-1])):
        assert not np.array_equal(by_hand, other)


@pytest.mark.parametrize("lanes", [*range(1, 18), 24, 33])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_any_ranks_on_any_hosts_give_the_trees_sum(device, lanes, precision):
    draw, terms = random.Random(f"{lanes} {precision}"), random_lanes(lanes, lanes)
    how = {"reduces_in_bf16": True} if precision == "bf16" else {}
    expected = {
        name: tree_sum([lane[name] for lane in terms], *[to_bf16] * bool(how)) for name in SHAPES
    }
    for _ in range(8):
        cluster = random_cluster(draw)

        def one_rank(comm, cluster=cluster):
            torch.set_num_threads(1)
            # With no momentum, the state after a step is that step's gradient.
            settings = {"momentum": 0}, {"betas": [0, 0.9]}
            rank = Rank(comm, zeros(device), *settings, lanes=lanes, **cluster, **how)
            for lane in rank.optimizer.own_lanes(comm.rank):
                given = [] if lane is None else list(as_tensors([terms[lane]], device)[0].values())
                for stage in reversed(cluster["stages"]):
                    rank.optimizer.give_round(given, stage)
            rank.optimizer.step(0, 0)
            return [row[1:] for row in rank.optimizer.rows() if row[0] == "momentum"]

        by_rank = in_threads(one_rank, muond_core.thread_world(sum(cluster["hosts"])))
        found = [row for rows in by_rank for row in rows]
        for index, name in enumerate(SHAPES):
            rows = [values for own, _, values in sorted(found, key=lambda r: r[:2]) if own == index]
            assert np.array_equal(torch.cat(rows).cpu().reshape(SHAPES[name]), expected[name]), (
                cluster
            )


@pytest.mark.parametrize("seed", range(12))
def test_hosts_move_no_bit_of_a_whole_step_and_leave_the_callers_gradients(device, seed):
    draw = random.Random(seed)
    lanes, muon = draw.randint(1, 9), {"lr": 0.1, "magma": True, "normuon_beta2": 0.9}
    steps = [as_tensors(random_lanes(lanes, step), device) for step in range(3)]
    for lane in steps[1]:
        del lane["v"]
    del steps[2][-1]["w"]
    expected = train(zeros(device), steps, muon)
    for _ in range(4):
        cluster = random_cluster(draw)
        found = train(zeros(device), steps, muon, ranks=sum(cluster["hosts"]), **cluster)
        assert_same_bits(found.weights[-1], expected.weights[-1])
        assert_same_bits(found.state, expected.state)
    assert_same_bits(steps[0][0], as_tensors(random_lanes(lanes, 0), device)[0])


def sent_bytes(lanes, **cluster):
    """By rank, in one step: all that it sent, and the part that left its host; then as planned."""
    host_of = [host for host, size in enumerate(cluster["hosts"]) for _ in range(size)]
    terms = as_tensors(random_lanes(lanes, 0))

    def one_rank(comm):
        rank = Rank(comm, zeros(), {}, lanes=lanes, **cluster)
        muond_core.take_sent_bytes(comm)
        rank.step(terms)
        sent = muond_core.take_sent_bytes(comm)
        away = sum(own for peer, own in enumerate(sent) if host_of[peer] != host_of[comm.rank])
        return (sum(sent), away), rank.optimizer.planned_bytes(comm.rank)

    return zip(*in_threads(one_rank, muond_core.thread_world(len(host_of))), strict=True)


def test_the_plan_counts_every_byte():
    draw = random.Random(0)
    for _ in range(40):
        cluster = random_cluster(draw) | {"weights": "replicated"}
        counted, planned = sent_bytes(draw.randint(1, 20), **cluster)
        assert counted == planned, cluster


@pytest.mark.parametrize("team", ["rank", "host"])
def test_a_gradient_crosses_between_two_hosts_once_however_many_lanes_there_are(team):
    def between_hosts(lanes, **more):
        rows = {index: [shape[0], 0, 0, 0] for index, shape in enumerate(SHAPES.values())}
        cluster = {"hosts": [2, 2], "partial_sums": team, "fixed_rows": rows} | more
        return sum(away for _, away in next(sent_bytes(lanes, **cluster)))

    gradient = 4 * sum(np.prod(shape) for shape in SHAPES.values())
    assert between_hosts(4) == between_hosts(16) == between_hosts(64)
    assert between_hosts(16) - between_hosts(16, reduces_in_bf16=True) == gradient / 2
    assert between_hosts(16, partial_sums="all") - between_hosts(16) == 3 * gradient
