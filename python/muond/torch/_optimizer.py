"""The torch.optim.Optimizer."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import distributed, nn
from torch.distributed.tensor import DTensor

from muond.optim import routes as router
from muond.optim.matrices import FullRoute
from muond.optim.settings import Block, check_group, read_key, resolve
from muond.parameters import release_0_2
from muond.parameters.modules import describe
from muond.parameters.paths import Model, named_tensors
from muond.torch import _guards
from muond.torch._layout import Form, Layout, local, signature
from muond.torch._native import Session, ops
from muond.torch._reports import Monitor, Route, Step
from muond.torch._routing import Routing, Trained, is_of_release_0_2, text_of
from muond.torch._share import FlatRanges, Label, Pickled
from muond.torch._state import (
    Entry,
    State,
    check_routing,
    entry_from_torch,
    entry_in,
    matching_groups,
    saved_routes,
)

_TUNED = ("lr", "momentum", "weight_decay")


@dataclass
class _Running:
    """The core's session, which is made at the first step or load."""

    layout: Layout
    session: Any
    # By name: the model's tensors that are not in the groups.
    others: dict[str, torch.Tensor]
    is_checked: bool = False
    # Since the last step or load, on any rank.
    is_gathered: bool = False


class HybridMuon(torch.optim.Optimizer):
    """Muon for hidden matrices and AdamW for the rest, on one process or sharded over many.

    Args:
        model: A module, whose layers give the roles, or (name, tensor) pairs, which have none.
        muon, adamw, routes, max_grad_norm, kernels: The keys of a job's `training`.
        group: The ranks that share the work. Default: those over which the weights are sharded,
            or else all.
        heads: Globs over parameters or modules that are output heads, and so take AdamW.
        stats_every: `health` is measured at the first step and every this many; 0 is never.
        routes_of: "0.2" takes that release's default routes, for its distributed checkpoints.

    `param_groups` has Muon's group and then AdamW's, leaving out one without parameters. Each step
    reads their `lr`, `weight_decay` and `momentum`, which for AdamW is its first beta.

    All ranks call `step`, `load_state_dict`, `load_torch_state` and `consolidate_state_dict`
    together. Nothing else communicates. Bad input raises ValueError, and changes nothing.
    """

    _had_roles_in_0_2 = True

    def __init__(
        self,
        model: Model,
        muon: Block | None = None,
        adamw: Block | None = None,
        routes: Sequence[Block] | None = None,
        max_grad_norm: float = 0,
        group: distributed.ProcessGroup | None = None,
        *,
        heads: Sequence[str] = (),
        stats_every: int = 100,
        kernels: str = "fused",
        routes_of: str | None = None,
    ) -> None:
        if not isinstance(stats_every, int) or stats_every < 0:
            raise ValueError(f"stats_every must be a whole number from 0, not {stats_every!r}")
        settings = resolve(_with_plain_rate(muon), _with_plain_rate(adamw), routes)
        self._kernels = read_key("kernels", kernels)
        self._model = model if isinstance(model, nn.Module) else list(model)
        heads = [heads] if isinstance(heads, str) else heads
        described = describe(self._model, heads)
        if not isinstance(model, nn.Module):
            self._model = [(told.name, tensor) for tensor, told in described.items()]
        self._describe_as_in_0_2 = functools.partial(
            release_0_2.describe, self._model, heads, self._had_roles_in_0_2
        )
        if router.is_release_0_2(routes_of):
            chosen = router.routes_of_release_0_2(self._describe_as_in_0_2(), settings)
        else:
            chosen = router.route([*described.values()], settings)
        limit = read_key("max_grad_norm", max_grad_norm)
        self._routing = Routing(chosen, settings, limit, [t.is_contiguous() for t in described])
        self._group = group
        self._running: _Running | None = None
        self._gathered: list[Entry] | None = None
        self._pickled = Pickled.count
        self._monitor = Monitor([route.name for route in chosen], stats_every)

        self._is_built = False
        groups = self._groups({told.name: tensor for tensor, told in described.items()})
        super().__init__(groups, self._routing.first_values()["muon"])
        self._is_built = True
        if not self._is_on_meta():
            self._layout(collective=False)

    def _groups(self, tensors: Mapping[str, torch.Tensor]) -> list[dict[str, Any]]:
        groups: list[dict[str, Any]] = [
            {"params": [(member.name, tensors[member.name]) for member in members], "name": name}
            | values
            for name, values in self._routing.first_values().items()
            if (members := [p for p in self._routing.trained if p.group == name])
        ]
        # What is not by parameter lives here, where every kind of checkpoint keeps it.
        groups[0] |= {"steps": 0, "skipped_steps": 0}
        groups[0]["averages_momentum"] = self._routing.averages_momentum
        return groups

    @property
    def routes(self) -> dict[str, Route]:
        """By parameter name, in the model's order."""
        return {route.name: route for route in self._routing.routes_on(self._tensors()[0].device)}

    def explain(self) -> str:
        """The routes as a table, with the reason for each."""
        return self._routing.table(self._tensors()[0].device)

    def health(self) -> dict[str, dict[str, float]]:
        """By parameter name, a job's statistics from the last measured `step`."""
        return {name: dict(stats) for name, stats in self._monitor.health.items()}

    @property
    def last_step(self) -> Step | None:
        return self._monitor.last_step

    def state_bytes(self) -> int:
        """The memory of this rank's share of the state, which is taken at the first step."""
        return int(self._running.session.state_bytes()) if self._running else 0

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Takes the gradients as the framework has left them, already reduced."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            self._step()
        return loss

    def _step(self) -> None:
        tensors = self._tensors()
        running = self._start()
        gradients = list(map(_gradient, self._routing.trained, tensors))
        if not running.is_checked:
            _guards.check_saving(running.layout)
            running.is_checked = _guards.check_reduced(running.layout, gradients)
        self._check_others(running)
        self._warn_of_a_lone_save(running)

        weights = [local(tensor).detach() for tensor in tensors]
        # The core reads rows, so a channels_last weight is updated through a copy.
        in_rows = [weight.contiguous() for weight in weights]
        groups = self._routing.first_values() | {
            group["name"]: group for group in self.param_groups
        }
        for group in self.param_groups:
            check_group(group["name"], {key: float(group[key]) for key in _TUNED})
        counts = self.param_groups[0]
        number = counts["steps"] + 1
        scale = getattr(self, "grad_scale", None)
        report = running.session.step(
            self._by_spec(in_rows),
            self._by_spec(gradients),
            self._routing.record(groups),
            *(float(groups[name]["lr"]) for name in ("muon", "adamw")),
            1.0 if scale is None else float(scale),
            self._monitor.measures(number),
        )
        for weight, updated in zip(weights, in_rows, strict=True):
            if updated is not weight:
                weight.copy_(updated)
        torch.autograd.graph.increment_version(weights)
        counts["steps"] = number
        counts["skipped_steps"] += bool(report["non_finite"])
        self._gathered, running.is_gathered = None, False
        # A GradScaler overflows on purpose, to find its scale.
        self._monitor.take_in(report, number, may_overflow=hasattr(self, "found_inf"))

    def _by_spec(self, values: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
        placed: list[torch.Tensor | None] = [None] * len(self._routing.routes)
        for parameter, value in zip(self._routing.trained, values, strict=True):
            placed[parameter.index] = value
        return placed

    def _check_others(self, running: _Running) -> None:
        for name, tensor in running.others.items():
            if tensor.grad is None or not tensor.requires_grad or name in self._routing.ruled_out:
                continue
            if any(parameter.name == name for parameter in self._routing.trained):
                raise ValueError(
                    f"the model's {name} is no longer the tensor that HybridMuon was given; make "
                    "the optimizer after sharding the model, and under FSDP2 before any forward "
                    "pass or after model.reshard()"
                )
            raise ValueError(
                f"{name} was frozen when HybridMuon was made, and now has a gradient; to train it "
                "from a later step on, give it a rule in routes"
            )

    def _warn_of_a_lone_save(self, running: _Running) -> None:
        if running.layout.group is None:
            return
        savers = running.session.count(Pickled.count > self._pickled)
        self._pickled = Pickled.count
        if 0 < savers < running.layout.ranks:
            self._monitor.warn_once(
                f"only {savers} of {running.layout.ranks} ranks saved their share of the state, "
                "which cannot be loaded without the others. Call consolidate_state_dict() on all "
                "ranks first, and state_dict() then gives rank 0 the whole"
            )

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Also drops the gradients of the parameters that a rule has frozen."""
        super().zero_grad(set_to_none)
        for name, tensor in self._running.others.items() if self._running else ():
            if name in self._routing.ruled_out:
                tensor.grad = None

    def state_dict(self) -> dict[str, Any]:
        """A copy of this rank's share, for which it never communicates.

        From `consolidate_state_dict` to the next step, it is the whole state.
        """
        for hook in self._optimizer_state_dict_pre_hooks.values():
            hook(self)
        if self._running and self._running.layout.group and not self._running.is_gathered:
            _guards.check_share_may_be_saved()
        groups, first = [], 0
        for group in self.param_groups:
            groups.append(group | {"params": list(range(first, first + len(group["params"])))})
            first += len(group["params"])
        result: dict[str, Any] = {"state": {}, "param_groups": groups}
        if self._gathered is not None:
            result["state"] = dict(enumerate(map(dict, self._gathered)))
        elif not self._is_on_meta():
            # Before the first step the ranks have not met, and a session only gives the zeros.
            layout = self._running.layout if self._running else self._layout(collective=False)
            session = self._running.session if self._running else self._session(layout)
            result["state"] = dict(enumerate(self._state(layout).entries(session.save())))
            if layout.group is not None:
                stop = {"flat": FlatRanges()} if layout.has(Form.FLAT) else {}
                result["share"] = {layout.label: Label(stop)}
        for post_hook in self._optimizer_state_dict_post_hooks.values():
            result = post_hook(self, result) or result
        return result

    def consolidate_state_dict(self, to: int | None = 0) -> None:
        """Gathers the whole state on the CPU of the group's rank `to`; with None, of every rank."""
        running = self._start()
        saved = running.session.gather(to)
        running.is_gathered = True
        is_here = to in (None, running.layout.rank)
        self._gathered = self._state(running.layout).entries(saved, whole=True) if is_here else None

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes the whole state, or on each rank its own share. The weights stay as they are."""
        state_dict = dict(state_dict)
        for hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = hook(self, state_dict) or state_dict
        before = self._routing, self.param_groups, self._running
        try:
            self._take_saved_routes(state_dict)
            self._load_on_these_routes(state_dict)
        except ValueError:
            if self._routing is not before[0]:
                self._routing, self.param_groups, self._running = before
            raise
        if self._routing is not before[0]:
            router.warn_of_other_defaults(self._routing.routes, self._routing.settings)
        if len(self.param_groups) != len(before[1]):
            router.warn(
                "the state has another number of groups, which a scheduler that exists already "
                'may not bear; give HybridMuon routes_of="0.2", or make the scheduler now'
            )
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def _take_saved_routes(self, state_dict: Mapping[str, Any]) -> None:
        """Where the defaults differ from those of the saved state. Its rules must be the same."""
        routing = self._routing
        saved = saved_routes(state_dict)

        @functools.cache
        def earlier() -> router.Routes:
            return router.routes_of_release_0_2(self._describe_as_in_0_2(), routing.settings)

        def kept_route(index: int, today: router.Parameter) -> FullRoute:
            found = saved.get(today.name)
            if today.to == "frozen" or not isinstance(found, int | str):
                return today
            if is_of_release_0_2(found):
                return earlier()[index]
            full = FullRoute.decode(text_of(found).split(" ")[0])
            if today.is_sent and full.encoded() != today.encoded():
                # A rule overrides a saved route, unless it only meant another thing in 0.2.0.
                return full if full.encoded() == earlier()[index].encoded() else today
            return full

        kept = [kept_route(index, today) for index, today in enumerate(routing.routes)]
        if [full.encoded() for full in kept] == [route.encoded() for route in routing.routes]:
            return
        tensors = dict(zip((p.name for p in routing.trained), self._tensors(), strict=True))
        described = [route.described for route in routing.routes]
        self._routing = routing.with_routes(
            router.on_saved_routes(described, kept, routing.settings)
        )
        self.param_groups, self._running, self._is_built = [], None, False
        for group in self._groups(tensors):
            self.add_param_group(group)
        self._is_built = True

    def _load_on_these_routes(self, state_dict: dict[str, Any]) -> None:
        try:
            groups = matching_groups(state_dict, self._routing.trained)
        except ValueError as error:
            if not self._is_on_meta():
                self._refuse_on_all_ranks(str(error))
            raise
        entries = [
            entry_in(state_dict["state"], key) for group in groups for key in group["params"]
        ]
        if self._running is None and groups[0]["steps"] == 0:
            # There is nothing to take. Accelerate does this before it has placed the weights.
            for entry, parameter in zip(entries, self._routing.trained, strict=False):
                if entry:
                    check_routing(entry, parameter)
        else:
            label = next(iter(state_dict.get("share", ())), None)
            self._load(entries, groups[0]["averages_momentum"], label)
        for group, saved in zip(self.param_groups, groups, strict=True):
            group.update({key: value for key, value in saved.items() if key != "params"})

    def load_torch_state(self, *optimizers: torch.optim.Optimizer) -> None:
        """Goes on from a torch.optim.Muon and an AdamW over the same parameters.

        It takes their momentum, moments and step counts, and none of their settings.
        """
        theirs = {
            tensor: optimizer.state.get(tensor)
            for optimizer in optimizers
            for group in optimizer.param_groups
            for tensor in group["params"]
        }
        # PyTorch's momentum is an average, which is 1 - momentum times the sum.
        averages = self._routing.averages_momentum
        factor = 1 if averages else 1 / (1 - self.param_groups[0]["momentum"])
        taken = []
        for parameter, tensor in zip(self._routing.trained, self._tensors(), strict=True):
            if tensor not in theirs:
                raise ValueError(f"{parameter.name} is in none of the optimizers given")
            state = theirs[tensor]
            taken.append(entry_from_torch(parameter, state, factor) if state else {})
        running = self._start()
        own_state = self._state(running.layout).entries(running.session.save())
        entries = [entry | changes for entry, changes in zip(own_state, taken, strict=True)]
        self._load(entries, averages, None)
        steps = running.layout.from_all_ranks(max(entry["step"] for entry in entries))
        self.param_groups[0]["steps"] = max(steps)

    def _refuse_on_all_ranks(self, problem: str) -> None:
        """Joins the load of the ranks whose state may be good, which would else wait for ever."""
        running = self._start()
        state = self._state(running.layout)
        averages = self._routing.averages_momentum
        state.load(running.session, state.entries(running.session.save()), averages, problem)

    def _load(self, entries: list[Entry], averages: bool, label: str | None) -> None:
        running = self._start()
        state = self._state(running.layout)
        # torch.distributed.checkpoint drops the state of a parameter that is frozen for now.
        dropped = [i for i, t in enumerate(state.tensors) if not entries[i] and not t.requires_grad]
        if dropped:
            own_state = state.entries(running.session.save())
            entries = [own_state[i] if i in dropped else entry for i, entry in enumerate(entries)]
        problem = ""
        if label not in (None, running.layout.label):
            problem = (
                f"the state is incomplete: it is the share of {label}, and this is "
                f"{running.layout.label}. Give each rank its own, or save the whole after "
                "consolidate_state_dict()"
            )
        state.load(running.session, entries, averages, problem)
        self._gathered, running.is_gathered = None, False

    def _tensors(self) -> list[torch.Tensor]:
        tensors = [tensor for group in self.param_groups for tensor in group["params"]]
        if len(tensors) != len(self._routing.trained):
            raise ValueError("the number of parameters in param_groups has changed")
        return tensors

    def _is_on_meta(self) -> bool:
        return any(tensor.is_meta for tensor in self._tensors())

    def _layout(self, collective: bool) -> Layout:
        model = self._model if isinstance(self._model, nn.Module) else None
        return Layout(self._routing.trained, self._tensors(), model, self._group, collective)

    def _state(self, layout: Layout) -> State:
        return State(self._routing, layout, self._tensors())

    def _session(self, layout: Layout) -> Any:
        held: list[object] = [(torch.float32, (), ())] * len(self._routing.routes)
        for parameter, tensor, place in self._state(layout).each():
            held[parameter.index] = (tensor.dtype, place.shape, place.boxes)
        device, mirrors = layout.device, self._kernels == "fused"
        if mirrors and device.type == "cuda" and not _has_sound_symmetric_matmul(device):
            raise RuntimeError(
                f"muond's symmetric matmul differs from PyTorch's on {device}; give HybridMuon "
                'kernels="plain"'
            )
        name = layout.group.group_name if layout.group else None
        routing = self._routing
        return Session(routing.record(), routing.parameters(), tuple(held), device, name, mirrors)

    def _start(self) -> _Running:
        """Collective. If the weights have been moved, cast or sharded since, the state follows."""
        before = self._running
        if before is not None and before.layout.signature == signature(self._tensors()):
            return before
        layout = self._layout(collective=True)
        trained = set(self._tensors())
        others = {name: t for name, t in named_tensors(self._model) if t not in trained}
        running = _Running(layout, self._session(layout), others)
        if before is not None:
            whole = self._state(layout).entries(before.session.gather(None), whole=True)
            averages = self._routing.averages_momentum
            self._state(layout).load(running.session, whole, averages, "")
        self._running = running
        return running

    @property  # type: ignore[override]
    def state(self) -> dict[torch.Tensor, dict[str, None]]:
        """Only the names of each parameter's state, which lives in the core; see `state_dict`.

        With these, torch.distributed.checkpoint sees no need for its step at rate 0.
        """
        names = {}
        for parameter, tensor in zip(self._routing.trained, self._tensors(), strict=True):
            keys = ["step", "routing", *parameter.kinds(tensor.dtype)]
            keys += parameter.states_per("matrix") if parameter.route.matrix_rows else []
            names[tensor] = dict.fromkeys(keys)
        return names

    @state.setter
    def state(self, value: Mapping[torch.Tensor, object]) -> None:
        if value or self._running:
            raise ValueError("HybridMuon's state is set by load_state_dict")

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """A GradScaler cannot unscale FP16 gradients, so it leaves its scale in `grad_scale`."""
        return any(tensor.dtype == torch.float16 for tensor in self._tensors())

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self._is_built:
            raise ValueError("HybridMuon routes its parameters once; make a new one for more")
        super().add_param_group(param_group)

    def __getstate__(self) -> NoReturn:
        raise TypeError("HybridMuon cannot be copied or pickled; its state_dict() can")


@functools.cache
def _has_sound_symmetric_matmul(device: torch.device) -> bool:
    return bool(ops.has_sound_symmetric_matmul(device))


def _with_plain_rate(block: Any) -> Any:
    """A rate may come as a scalar tensor. Only a scheduler can make it a function of the step."""
    if not isinstance(block, Mapping) or "lr" not in block:
        return block
    rate = block["lr"]
    if hasattr(rate, "tolist"):
        return {**block, "lr": rate.tolist()}
    return {**block, "lr": repr(rate)} if callable(rate) else block


def _gradient(parameter: Trained, tensor: torch.Tensor) -> torch.Tensor | None:
    gradient = tensor.grad
    if gradient is None:
        return None
    if gradient.layout != torch.strided:
        raise ValueError(f"the gradient of {parameter.name} is sparse; give its layer sparse=False")
    # Sequence parallelism leaves a norm's gradient as partial sums.
    if isinstance(gradient, DTensor) and isinstance(tensor, DTensor):
        if gradient.placements != tensor.placements:
            gradient = gradient.redistribute(placements=tensor.placements)
        gradient = local(gradient)
    return gradient.contiguous()
