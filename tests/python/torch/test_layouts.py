"""Equal gradients give equal bits: in every layout, on any rank count, and in a replay job."""

import pytest
import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

from muond.torch import HybridMuon, from_deepmd
from support import checkpoints, vectors
from support.layouts import (
    ROUTES,
    SHAPES,
    VARIANTS,
    Given,
    assert_same_bits,
    keywords_for,
    lay_out,
    made_up,
    orthogonalizations,
    start,
    train,
    weights_of,
    whole,
)
from support.ranks import on_ranks

ON_ANY_COUNT = ["ddp", "ddp with shard_state", "fsdp1", "fsdp2", "rows", "columns"]
ON_FOUR = [
    "fsdp1 hybrid", "fsdp1 unsharded", "fsdp2 hybrid", "replicas of columns", "fsdp2 over rows",
    "fsdp2 over columns", "fsdp2 offloaded",
]  # fmt: skip


def outcome(layout, variant, shapes=SHAPES, routes=ROUTES):
    weights, steps = made_up(shapes, 3)
    model, optimizer = start(layout, weights, variant, routes)
    trained = train(model, optimizer, steps)
    optimizer.consolidate_state_dict(to=None)
    return {
        "weights": trained,
        "state": optimizer.state_dict()["state"],
        "step": optimizer.last_step,
        "health": optimizer.health(),
    }


def outcomes(layouts, *arguments):
    return {(own, v): outcome(own, v, *arguments) for own in layouts for v in VARIANTS}


def assert_all_equal_one_process(ranks, layouts, *arguments):
    expected = {variant: outcome("alone", variant, *arguments) for variant in VARIANTS}
    for rank, found in enumerate(on_ranks(ranks, outcomes, layouts, *arguments)):
        assert len(found) == len(layouts) * len(VARIANTS)
        for (layout, variant), own in found.items():
            assert_same_bits(own, expected[variant], f"{layout}, {variant}, rank {rank}:")


@pytest.mark.parametrize(
    ("ranks", "layouts"),
    [
        (1, ON_ANY_COUNT),
        (2, ON_ANY_COUNT),
        (3, ON_ANY_COUNT),
        (4, ON_FOUR),
        pytest.param(5, ON_ANY_COUNT, marks=pytest.mark.slow),
    ],
)
def test_every_layout_gives_one_processs_bits(ranks, layouts):
    assert_all_equal_one_process(ranks, layouts)


def test_72_rows_on_16_ranks():
    shapes = {name: SHAPES[name] for name in ("attention", "experts", "bias")}
    assert_all_equal_one_process(16, ["fsdp1", "fsdp2"], shapes, ROUTES[1:2])


def on_odd_shards(shapes, variant):
    weights, steps = made_up(shapes, 3)
    model, optimizer = start("fsdp1", weights, variant, [])
    held = model.module.matrix.numel()
    found = [train(model, optimizer, steps)["matrix"]]

    # The same cuts in a DTensor, which torch.chunk would not make.
    if shapes["matrix"] == (12, 4):
        keys, dtype = VARIANTS[variant]
        mesh = init_device_mesh("cpu", (3,))

        def cut(tensor):
            rows = tensor.to(dtype).split([7, 5, 0])[distributed.get_rank()].clone()
            return DTensor.from_local(rows, mesh, [Shard(0)], shape=(12, 4), stride=(4, 1))

        pairs = {"matrix": nn.Parameter(cut(weights["matrix"]))}
        pairs["rest"] = nn.Parameter(weights["rest"].to(dtype))
        optimizer = HybridMuon(pairs.items(), **keys)
        for gradients in steps:
            pairs["matrix"].grad = cut(gradients["matrix"])
            pairs["rest"].grad = gradients["rest"].to(dtype)
            optimizer.step()
        assert torch.equal(pairs["matrix"].to_local(), cut(found[0]).to_local())
    return held, found[0]


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(
    ("shapes", "held"),
    [
        ({"matrix": (12, 4), "rest": (36,)}, [28, 20, 0]),
        # The second rank's range starts and ends inside one row.
        ({"matrix": (2, 35), "rest": (3,)}, [25, 25, 20]),
        ({"matrix": (1, 70), "rest": (3,)}, [25, 25, 20]),
    ],
)
def test_shards_of_7_5_and_0_rows_and_ranges_that_end_inside_a_row(shapes, held, variant):
    expected = outcome("alone", variant, shapes, [])["weights"]["matrix"]
    found = on_ranks(3, on_odd_shards, shapes, variant)
    assert [count for count, _ in found] == held
    assert all(torch.equal(matrix, expected) for _, matrix in found)


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_bits_are_a_replay_jobs(daemon, tmp_path, variant):
    keys, dtype = VARIANTS[variant]
    weights, steps = made_up(SHAPES, 3)
    precision = "bf16" if dtype == torch.bfloat16 else "fp32"
    job = checkpoints.record(
        tmp_path / "replay", weights, steps, optimizer="muon", routes=ROUTES, precision=precision,
        **keys,
    )  # fmt: skip
    last = daemon.train(job)["checkpoints"][-1]
    ours = outcome("alone", variant)
    masters = checkpoints.state(last)
    assert_same_bits(ours["weights"], {name: own.to(dtype) for name, own in masters.items()})
    _, optimizer = start("alone", weights, variant)
    names = [name for group in optimizer.param_groups for name in group["param_names"]]
    for kind in ["momentum", "variance"] + ["master"] * (precision == "bf16"):
        theirs = checkpoints.state(last, kind)
        assert_same_bits({k: ours["state"][names.index(k)][kind] for k in theirs}, theirs, kind)


def through_the_vectors(layouts):
    found = {}
    for name in vectors.NAMES:
        case = vectors.Case(name)
        names = [param["name"] for param in case.params]
        for layout, ns_precision in layouts:
            place = _placer(layout)
            tensors = {k: nn.Parameter(place(case.tensors[f"param/{k}"].clone())) for k in names}
            if case.about["dialect"] == "deepmd":
                block = dict(case.about["config"])
                rate = block.pop("lr")
                optimizer = from_deepmd(tensors.items(), block, rate, ns_precision=ns_precision)
            else:
                muon, adamw = case.groups()
                muon |= {"ns_precision": ns_precision}
                optimizer = HybridMuon(tensors.items(), muon, adamw, case.routes())
            history = []
            for step in range(1, case.steps + 1):
                for own, tensor in tensors.items():
                    gradient = case.tensors.get(f"grad/{step}/{own}")
                    tensor.grad = None if gradient is None else place(gradient)
                optimizer.step()
                history.append({k: whole(t.detach()).clone() for k, t in tensors.items()})
            case.check(history, ns_precision)
            found[name, layout, ns_precision] = history[-1]
    return found


def _placer(layout):
    if layout == "whole":
        return lambda tensor: tensor
    mesh = init_device_mesh("cpu", (distributed.get_world_size(),))
    dim = 0 if layout == "rows" else -1
    return lambda t: distribute_tensor(t, mesh, [Shard(dim)], src_data_rank=None) if t.dim() else t


def test_the_reference_vectors_pass_alone_and_sharded():
    alone = through_the_vectors([("whole", "fp32"), ("whole", "reference")])
    layouts = [("whole", "reference"), ("rows", "fp32"), ("columns", "reference")]
    sharded = on_ranks(2, through_the_vectors, layouts)[1]
    assert len(sharded) == 3 * len(vectors.NAMES)
    for (name, layout, ns_precision), weights in sharded.items():
        assert_same_bits(weights, alone[name, "whole", ns_precision], f"{name}, {layout}")


def work_and_state():
    weights, steps = made_up({f"w{i}": (16, 16) for i in range(4)}, 1)
    found = {}
    for layout in ("ddp", "ddp with shard_state", "fsdp2"):
        model = lay_out(layout, Given(weights))
        optimizer = HybridMuon(model, **keywords_for(layout))
        model(steps[0]).backward()
        found[layout] = orthogonalized_in_a_step(optimizer), optimizer.state_bytes()

    # Trainers give the optimizer the bare model, and may compile it within the wrapper or outside.
    for layout in ("bare", "compiled", "compiled outside"):
        model = Given(weights)
        optimizer = HybridMuon(model.named_parameters() if layout == "bare" else model)
        assert not model._forward_pre_hooks
        inner = torch.compile(model, backend="eager", fullgraph=True)
        wrapped = lay_out("ddp", inner if layout == "compiled" else model)
        wrapped = torch.compile(wrapped, backend="eager") if "outside" in layout else wrapped
        wrapped(steps[0]).backward()
        optimizer.step()
        wrapped(steps[0]).backward()
        found[layout] = orthogonalized_in_a_step(optimizer), optimizer.state_bytes()
    return found


def orthogonalized_in_a_step(optimizer):
    with torch.profiler.profile() as profile:
        optimizer.step()
    return orthogonalizations(profile)


def test_ranks_share_the_matrices_and_where_it_is_sharded_the_state():
    # FP32 weights need no masters, so the state of the four matrices is their momentum.
    whole, half = 4 * 16 * 16 * 4, 2 * 16 * 16 * 4
    for found in on_ranks(2, work_and_state):
        for layout, counts in found.items():
            assert counts == (2, half if layout in ("ddp with shard_state", "fsdp2") else whole), (
                layout
            )


def refusals():
    rank, mesh = distributed.get_rank(), init_device_mesh("cpu", (2,))
    weights, steps = made_up({"matrix": (8, 4), "conv": (4, 2, 3, 3)}, 1)

    def fsdp1(model, **options):
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options)

    def placed(placement):
        tensor = DTensor.from_local(torch.zeros(4, 4), mesh, [placement])
        return [("odd", nn.Parameter(tensor))]

    with pytest.raises(ValueError, match="use_orig_params=True"):
        HybridMuon(fsdp1(Given(weights)))
    with pytest.raises(ValueError, match="FSDP1 has flattened matrix; give the outermost"):
        HybridMuon(fsdp1(Given(weights), use_orig_params=True).named_parameters())
    with pytest.raises(ValueError, match="conv is not contiguous"):
        model = Given(weights).to(memory_format=torch.channels_last)
        HybridMuon(fsdp1(model, use_orig_params=True))
    with pytest.raises(ValueError, match="conv is frozen by a rule"):
        HybridMuon(
            fsdp1(Given(weights), use_orig_params=True), routes=[{"match": "conv", "to": "frozen"}]
        )
    with pytest.raises(ValueError, match=r"odd has the placements \(Partial"):
        HybridMuon(placed(Partial()))
    with pytest.raises(ValueError, match=r"odd has the placements \(_StridedShard"):
        HybridMuon(placed(_StridedShard(0, split_factor=2)))
    with pytest.raises(ValueError, match="the model's matrix is no longer the tensor that"):
        model = Given(weights)
        optimizer = HybridMuon(model)
        train(lay_out("fsdp2", model), optimizer, steps)
    own_group = [distributed.new_group([each]) for each in range(2)][rank]
    with pytest.raises(ValueError, match="odd is sharded over ranks that are not in `group`"):
        HybridMuon(placed(Shard(0)), group=own_group)

    # Accelerate asks for the state while the model is still on the CPU, and the group is NCCL's.
    optimizer = HybridMuon(Given(weights), group=distributed.new_group(backend="cuda:gloo"))
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.state_bytes() == 0

    # Pipeline stages are refused in one group, and so are unreduced gradients with shard_state.
    for name, scale, keys, message in [
        (
            f"stage{rank}",
            1,
            {"group": distributed.group.WORLD},
            "0 and 1 differ in stage0.*`group=`",
        ),
        ("w", rank, {"shard_state": True}, "have different gradients"),
    ]:
        model = Given({name: weights["matrix"]})
        model({name: steps[0]["matrix"] * (1 + scale)}).backward()
        with pytest.raises(ValueError, match=f"ranks {message}"):
            HybridMuon(model, **keys).step()
        assert torch.equal(weights_of(model)[name], weights["matrix"])
        HybridMuon(model).step()
        assert not torch.equal(weights_of(model)[name], weights["matrix"])


def test_what_it_cannot_treat_is_refused_by_name():
    on_ranks(2, refusals)


def made_before_the_wrapping():
    weights, steps = made_up(SHAPES, 3)
    model = Given(weights)
    optimizer = HybridMuon(model, routes=ROUTES, **VARIANTS["torch"][0])
    found = [train(lay_out("fsdp1", model), optimizer, steps)]

    # Accelerate swaps the parameters; here after a step, so that the state must follow them.
    model, optimizer = start("alone", weights, "torch")
    train(model, optimizer, steps[:1])
    lay_out("fsdp2", model)
    for group in optimizer.param_groups:
        group["params"] = [model.get_parameter(name) for name in group["param_names"]]
    return [*found, train(model, optimizer, steps[1:])]


def test_the_optimizer_follows_a_model_that_is_sharded_after_it_was_made():
    expected = outcome("alone", "torch")["weights"]
    for found in on_ranks(2, made_before_the_wrapping)[0]:
        assert_same_bits(found, expected)
