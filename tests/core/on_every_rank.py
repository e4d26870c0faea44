"""Checks that every rank of a real world runs together, under MPI and under NCCL alike."""

import os
import sys
import time

import torch

from support.core import Rank, muond_core
from support.ranks import sharing_a_gpu


def transfers_arrive_in_order_at_every_size(comm, device):
    def message(sender, receiver, size):
        return (torch.arange(size, device=device) % 251 + 7 * sender + receiver).bfloat16()

    pairs = [(peer, size) for peer in range(comm.world_size) for size in (3, 0, 1 << 20, 1)]
    receives = [(peer, torch.empty_like(message(0, 0, size))) for peer, size in pairs]
    comm.exchange([(peer, message(comm.rank, peer, size)) for peer, size in pairs], receives)
    for peer, received in receives:
        assert torch.equal(received, message(peer, comm.rank, len(received)))


def thousands_of_transfers_make_one_exchange(comm, device):
    """As a large model makes. NCCL 2.28 is reported to deadlock on one such group."""
    peers = [peer for peer in range(comm.world_size) for _ in range(500)]
    counts = [(p + comm.rank + 1) * 2 for p in peers]
    sends = [
        (p, torch.full((n,), i % 500, device=device))
        for i, (p, n) in enumerate(zip(peers, counts, strict=True))
    ]
    receives = [(peer, torch.zeros_like(data)) for peer, data in sends]
    comm.exchange(sends, receives)
    assert torch.equal(*(torch.cat([data for _, data in side]) for side in (sends, receives)))


def only_the_named_ranks_take_part(comm, device):
    last, data = comm.world_size - 1, torch.zeros(2, device=device)
    sends = [(last, torch.ones(2, device=device))] if comm.rank == 0 else []
    comm.exchange(sends, [(0, data)] if comm.rank == last else [])
    assert data.tolist() == [float(comm.rank == last)] * 2


def sums_are_exact(comm, device):
    world = comm.world_size
    for place in {"cpu", device}:
        total = comm.sum(torch.tensor([2**58 + 1, -comm.rank], device=place))
        assert total.tolist() == [world * (2**58 + 1), -world * (world - 1) // 2]
        assert comm.sum(torch.zeros(0, dtype=torch.long, device=place)).tolist() == []


def uneven_shards_follow_torch_optim_muon(comm, device):
    """On 3 ranks, 12 rows lie as (7, 5, 0)."""
    rows = [12] if comm.world_size == 1 else [7, 5] + [0] * (comm.world_size - 2)
    numbers = torch.Generator().manual_seed(0)
    start, *gradients = (torch.randn(12, 40, generator=numbers).to(device) for _ in range(6))
    muon = {"lr": 0.02, "ns_precision": "reference"}
    ours = Rank(comm, {"w": start}, muon, fixed_rows={0: rows})
    held = {kind: len(values) for kind, _, _, values in ours.optimizer.rows()}
    assert held == (
        dict.fromkeys(["master", "momentum"], rows[comm.rank]) if rows[comm.rank] else {}
    )

    theirs = torch.nn.Parameter(start.clone())
    optimizer = torch.optim.Muon([theirs], lr=0.02)
    for gradient in gradients:
        our_last, their_last = ours.published()["w"], theirs.detach().clone()
        ours.step([{"w": gradient}])
        theirs.grad = gradient.clone()
        optimizer.step()
        change = theirs.detach() - their_last
        # Both iterate in BF16, whose rounding moves an update by 1% to 3%.
        assert (ours.published()["w"] - our_last - change).norm() <= 0.03 * change.norm()


def run_all(comm, device):
    transfers_arrive_in_order_at_every_size(comm, device)
    thousands_of_transfers_make_one_exchange(comm, device)
    only_the_named_ranks_take_part(comm, device)
    sums_are_exact(comm, device)
    uneven_shards_follow_torch_optim_muon(comm, device)


def a_transfer_arrives_while_no_rank_calls_mpi(comm):
    """Far too large for MPI to send unasked. Without a thread that moves it, it never arrives."""
    sent, received = torch.ones(1 << 22), torch.zeros(1 << 22)
    after, before = ((comm.rank + step) % comm.world_size for step in (1, -1))
    number = comm.begin_exchange([(after, sent)], [(before, received)])
    deadline = time.monotonic() + 60
    while not received.all():
        assert time.monotonic() < deadline, "it did not arrive"
        time.sleep(0.01)
    comm.finish_exchange(number)


def wait_for_a_silent_peer(comm):
    try:
        comm.exchange([], [(1 - comm.rank, torch.zeros(1))])
    except RuntimeError as error:
        sys.exit(str(error))


def join_nccl(timeout):
    """Ranks share the first GPU if there are too few."""
    host = muond_core.mpi_world(120.0)
    is_shared = host.world_size > torch.cuda.device_count()
    if is_shared:
        os.environ |= sharing_a_gpu(host.rank)
    device = torch.device("cuda", 0 if is_shared else host.rank)
    return host, muond_core.nccl_world(host, device, timeout), device


def copy_behind_a_silent_peer():
    _host, comm, device = join_nccl(15.0)
    run_all(comm, device)
    if comm.rank == 1:
        time.sleep(200)
    data = torch.zeros(1, device=device)
    try:
        comm.exchange([], [(1, data)])
        data.cpu()
        comm.sum(torch.zeros(1, dtype=torch.long))
    except RuntimeError as error:
        print("behind the silent peer:", error, file=sys.stderr, flush=True)
    os._exit(1)  # Ending MPI would wait for the peer.


if __name__ == "__main__":
    torch.set_num_threads(1)
    if sys.argv[1] == "mpi":
        run_all(world := muond_core.mpi_world(60.0), "cpu")
        a_transfer_arrives_while_no_rank_calls_mpi(world)
    elif sys.argv[1] == "nccl":
        host, *world = join_nccl(60.0)
        run_all(*world)
    elif sys.argv[1] == "silent gpu":
        copy_behind_a_silent_peer()
    else:
        wait_for_a_silent_peer(muond_core.mpi_world(0.5))
    print("passed", flush=True)
