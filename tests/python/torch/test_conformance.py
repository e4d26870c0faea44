"""Whatever works with torch.optim.AdamW has the same outcome with HybridMuon."""

import copy
import pickle
import warnings

import pytest
import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from muond.torch import HybridMuon
from support import habits
from support.habits import HABITS, SETTINGS, STEPS, WEIGHTS, User
from support.layouts import Given, assert_same_bits, made_up, train, weights_of, whole
from support.ranks import on_ranks

KINDS = "theirs", "ours as AdamW", "ours"
# A step moves a weight by about 1e-2, and the two round in other places.
CLOSE = {"rtol": 0, "atol": 2e-6}


def outcomes(layout, folder, chosen=None):
    found = {}
    for name, (habit, but_not) in (chosen or HABITS).items():
        for kind in KINDS if layout not in but_not else ():
            try:
                found[name, kind] = habit(User(kind, layout, folder))
            except Exception as error:
                raise AssertionError(f"{name} fails with {kind}") from error
    return found


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return on_ranks(1, outcomes, "alone", tmp_path_factory.mktemp("alone"))[0]


@pytest.mark.parametrize("layout", ["ddp", "ddp with shard_state", *habits.SHARDED])
def test_each_habit_gives_adamws_weights_and_under_muon_one_processs_bits(alone, tmp_path, layout):
    for found in (alone, *on_ranks(2, outcomes, layout, tmp_path)):
        for name in {name for name, _ in found}:
            theirs, as_adamw, ours = (found[name, kind] for kind in KINDS)
            torch.testing.assert_close(as_adamw, theirs, **CLOSE, msg=name)
            assert_same_bits(ours, alone[name, "ours"], name)
            assert not torch.allclose(ours["tall"], theirs["tall"], **CLOSE), name


@pytest.mark.slow
def test_a_checkpoint_that_another_process_writes(tmp_path):
    on_ranks(2, outcomes, "ddp", tmp_path, {"it": (habits.a_checkpoint_that_a_process_writes, ())})


def own_steps(count=4):
    return made_up({name: w.shape for name, w in WEIGHTS.items()}, count, distributed.get_rank())[1]


def with_uneven_inputs(user):
    model = DistributedDataParallel(Given(WEIGHTS))
    optimizer = user.optimizer(model)
    train(model, optimizer, STEPS[:1])
    with model.join():
        train(model, optimizer, own_steps(2 + 2 * distributed.get_rank()))
    return train(model, optimizer, STEPS[1:])


def with_local_steps(user):
    """Each rank must end as a process would that had only its gradients."""
    model = DistributedDataParallel(Given(WEIGHTS))
    optimizer = user.optimizer(model)
    train(model, optimizer, STEPS[:1])
    local_steps = own_steps(2 + distributed.get_rank())
    with model.no_sync():
        train(model, optimizer, local_steps)
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    with warnings.catch_warnings(record=True) as warned:
        found = train(model, optimizer, STEPS[1:])
    assert (user.kind != "theirs") == any("different gradients" in str(w.message) for w in warned)
    lone = Given(WEIGHTS)
    assert_same_bits(found, train(lone, user.optimizer(lone), STEPS[:1] + local_steps + STEPS[1:]))
    return found


def with_what_only_seems_the_same(user):
    """One rank has other signs in its gradients, no state, or another momentum."""
    rank, found = distributed.get_rank(), {}
    for case in ("signs", "cleared", "momentum"):
        results = []
        for model in (DistributedDataParallel(Given(WEIGHTS)), Given(WEIGHTS)):
            optimizer = user.optimizer(model)
            train(model, optimizer, STEPS[:1])
            model(STEPS[1]).backward()
            for weight in model.parameters() if rank and case == "signs" else ():
                weight.grad.neg_()
            if rank and case == "cleared":
                optimizer.state.clear()
            if rank and case == "momentum":
                optimizer.param_groups[0]["momentum"] = 0.5
            optimizer.step()
            results.append(weights_of(model))
        assert_same_bits(*results, case)
        found[case] = results[0]
    return found


def inside_zero(user):
    def start(weights):
        model = DistributedDataParallel(Given(weights))

        def make(params, **_):
            return user.optimizer(model, params)

        return model, ZeroRedundancyOptimizer(model.parameters(), make, **SETTINGS)

    model, optimizer = start(WEIGHTS)
    weights = train(model, optimizer, STEPS[:2])
    optimizer.consolidate_state_dict(0)
    saved = [copy.deepcopy(optimizer.state_dict()) if distributed.get_rank() == 0 else None]
    distributed.broadcast_object_list(saved)
    model, optimizer = start(weights)
    optimizer.load_state_dict(saved[0])
    found, lone = train(model, optimizer, STEPS[2:]), Given(WEIGHTS)
    assert_same_bits(found, train(lone, user.optimizer(lone), STEPS))
    return found


def with_a_parameter_of_its_own(user):
    """It looks like a replica at the first step, where it has no gradient."""
    inner = Given(WEIGHTS)
    # DDP spells a root's parameter in two ways.
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(inner, ["wide", ".wide"])
    model = DistributedDataParallel(inner)
    keys = {"max_grad_norm": 0.1, "shard_state": True} if user.kind == "ours" else {}
    optimizer = user.optimizer(model, **keys)
    own = [{"wide": 0 * WEIGHTS["wide"]}, *({"wide": step["wide"]} for step in own_steps())]
    found = train(model, optimizer, [a | b for a, b in zip(STEPS, own, strict=False)])
    both = [None, None]
    distributed.all_gather_object(both, found)
    assert [name for name in found if not torch.equal(both[0][name], both[1][name])] == ["wide"]
    return found


def with_a_probe_on_rank_0(user):
    model = DistributedDataParallel(Given(WEIGHTS))
    optimizer, probe = user.optimizer(model), Given(WEIGHTS)
    train(model, optimizer, STEPS[:1])
    steps = STEPS if distributed.get_rank() == 0 else []
    train(model.module, optimizer, steps)
    return train(model.module, user.optimizer(model), steps), train(
        probe, user.optimizer(probe), steps
    )


def apart():
    return [
        [habit(User(kind, "ddp", None)) for kind in KINDS]
        for habit in (
            with_uneven_inputs,
            with_local_steps,
            with_what_only_seems_the_same,
            inside_zero,
            with_a_parameter_of_its_own,
            with_a_probe_on_rank_0,
        )
    ]


def test_ranks_that_step_apart_neither_wait_for_each_other_nor_mix():
    for found in on_ranks(2, apart):
        for theirs, as_adamw, _ in found:
            torch.testing.assert_close(as_adamw, theirs, **CLOSE)


def experts_of(ep, kind="weights"):
    weights, steps = made_up({"experts": (2, 8, 4)}, 3, seed=1 + ep)
    return weights if kind == "weights" else steps


def with_experts_of_their_own(how):
    """Ranks 0 and 1 have one pair of experts, and ranks 2 and 3 another."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("ep", "ep_fsdp"))
    ep = mesh.get_local_rank("ep")
    model = nn.ModuleDict({"dense": Given(WEIGHTS), "moe": Given(experts_of(ep))})
    fully_shard(model["moe"], mesh=mesh["ep_fsdp"])
    if how == "ddp":
        model["dense"] = DistributedDataParallel(model["dense"])
    else:
        fully_shard(model["dense"], mesh=mesh if how == "hybrid" else init_device_mesh("cpu", (4,)))
    optimizer = HybridMuon(model, **SETTINGS, max_grad_norm=1)
    norms = []
    for dense, experts in zip(STEPS, experts_of(ep, "steps"), strict=False):
        (model["dense"](dense) + model["moe"](experts)).backward()
        optimizer.step()
        optimizer.zero_grad()
        norms.append(optimizer.last_step.grad_norm)
    return weights_of(model["dense"]), whole(model["moe"].experts.detach()), norms


def with_experts_in_each_layout():
    return [with_experts_of_their_own(how) for how in ("fsdp2", "hybrid", "ddp")]


def test_ranks_outside_a_parameters_mesh_train_their_own_and_the_norm_counts_each_once():
    def joined(dense, first, second):
        return dense | {"experts": torch.cat([first["experts"], second["experts"]])}

    model = Given(joined(WEIGHTS, experts_of(0), experts_of(1)))
    steps = list(map(joined, STEPS, experts_of(0, "steps"), experts_of(1, "steps")))
    expected = train(model, HybridMuon(model, **SETTINGS, max_grad_norm=1), steps)
    experts = expected.pop("experts").chunk(2)
    norms = [float(nn.utils.get_total_norm(step.values())) for step in steps]
    for rank, found in enumerate(on_ranks(4, with_experts_in_each_layout)):
        for dense, own, own_norms in found:
            assert_same_bits(dense | {"own": own}, expected | {"own": experts[rank // 2]})
            assert own_norms == pytest.approx(norms)


@pytest.mark.parametrize("keeps_gradients", [False, True])
def test_a_model_whose_tensors_are_replaced_is_refused(keeps_gradients):
    model, optimizer = User("ours", "alone", None).start()
    train(model, optimizer, STEPS[:1])
    if keeps_gradients:
        model(STEPS[0]).backward()
    model.load_state_dict(copy.deepcopy(WEIGHTS), assign=True)
    with pytest.raises(ValueError, match=r"is no longer the tensor that .* assign=True"):
        train(model, optimizer, STEPS[:1])


def test_a_state_of_another_route_that_is_filled_in_place_is_refused():
    model, optimizer = User("ours", "alone", None).start()
    _, other = User("ours as AdamW", "alone", None).start()
    for key, value in other.state_dict()["state"][0].items():
        optimizer.state_dict()["state"][0][key].copy_(value)
    with pytest.raises(ValueError, match="tall was filled in from another route"):
        train(model, optimizer, STEPS[:1])


def pickling_the_wrapper():
    model = DistributedDataParallel(nn.Linear(2, 2))
    pickled = pickle.dumps(model)
    assert b"muond" not in pickled
    assert torch.equal(pickle.loads(pickled)(torch.ones(2)), model(torch.ones(2)))


def test_a_pickled_ddp_wrapper_loads_without_muond():
    on_ranks(1, pickling_the_wrapper)


@pytest.mark.parametrize("shape", [(3, 8), (5, 8)])
def test_a_tensor_that_takes_anothers_place_starts_anew(shape):
    found = []
    for kind in KINDS[:2]:
        model, optimizer = User(kind, "alone", None).start()
        train(model, optimizer, STEPS[:2])
        model.wide = nn.Parameter(torch.ones(shape))
        optimizer.param_groups[0]["params"] = list(model.parameters())
        found.append(train(model, optimizer, [STEPS[2] | {"wide": torch.ones(shape)}]))
    torch.testing.assert_close(*found, **CLOSE)


def test_a_load_keeps_what_a_trainer_has_put_into_the_state():
    model, optimizer = User("ours", "alone", None).start()
    train(model, optimizer, STEPS[:1])
    optimizer.state[model.tall]["average"] = WEIGHTS["tall"]
    optimizer.load_state_dict(habits.through_a_file(optimizer.state_dict()))
    assert torch.equal(optimizer.state[model.tall]["average"], WEIGHTS["tall"])


def test_single_numbers_and_empty_tensors_are_parameters_too():
    found = []
    for make in (torch.optim.AdamW, HybridMuon):
        tensors = [nn.Parameter(torch.ones(shape)) for shape in ((), (0,), (0, 3))]
        optimizer = make([{"params": tensors, "use_muon": False}], 0.1)
        for tensor in tensors:
            tensor.grad = torch.ones_like(tensor)
        optimizer.step()
        optimizer.load_state_dict(habits.through_a_file(optimizer.state_dict()))
        optimizer.step()
        found.append(tensors)
    torch.testing.assert_close(*found, **CLOSE)
