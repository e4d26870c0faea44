"""The torch.optim.Optimizer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import distributed, nn

from muond.optim import explain
from muond.optim import routes as router
from muond.optim.keys import refuse
from muond.optim.settings import Block, read_key
from muond.parameters.paths import is_flat, named_tensors
from muond.torch import _foreign, _groups, _loading, _saved, _state
from muond.torch._groups import Form
from muond.torch._members import Group, Held, Members
from muond.torch._native import Session
from muond.torch._reports import Monitor, Route, Step, route_of
from muond.torch._session import record_of
from muond.torch._state import Entry
from muond.torch._stepper import Stepper

_COUNTS = ("steps", "skipped_steps", "history", "averages_momentum", "route_texts")


class HybridMuon(torch.optim.Optimizer):
    """Muon for hidden matrices and AdamW for the rest, on one process or on many.

    With `lr` or another of AdamW's arguments, or with groups, one rate serves both, and Muon's
    update is scaled to AdamW's size. Otherwise `muon` and `adamw` each have a rate and a group.

    Args:
        model: A module, (name, tensor) pairs, or torch's parameter groups. `params` is the same.
        muon, adamw, routes, max_grad_norm, kernels: The keys of a job's `training`.
        group: The ranks that step together. Default: those of the weights' mesh, or else DDP's.
        lr, betas, eps, weight_decay, maximize: As for torch.optim.AdamW.
        momentum: Muon's, which is never `betas[0]`.
        module: The model whose layers give the routes of groups or bare tensors.
        shard_state: Each rank keeps a share of a replicated weight's state, as under ZeRO.
        heads: Globs over parameters or modules that are output heads, and so take AdamW.
        stats_every: `health` is measured at the first step and every this many; 0 is never.
        routes_of: "0.2" takes that release's routes and form, for its distributed checkpoints.

    All ranks call `step` and `consolidate_state_dict` together. Bad input raises ValueError, and
    changes nothing.
    """

    _had_roles_in_0_2 = True

    def __init__(
        self,
        model: nn.Module | Iterable[Any] | None = None,
        muon: Block | float | None = None,
        adamw: Block | None = None,
        routes: Sequence[Block] | None = None,
        max_grad_norm: float = 0,
        group: distributed.ProcessGroup | None = None,
        *,
        params: nn.Module | Iterable[Any] | None = None,
        lr: float | torch.Tensor | None = None,
        betas: tuple[float, float] | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
        momentum: float | None = None,
        maximize: bool = False,
        amsgrad: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
        module: nn.Module | None = None,
        shard_state: bool = False,
        heads: Sequence[str] = (),
        stats_every: int = 100,
        kernels: str = "fused",
        routes_of: str | None = None,
    ) -> None:
        if not isinstance(stats_every, int) or stats_every < 0:
            refuse("stats_every", f"must be a whole number from 0, not {stats_every!r}")
        if isinstance(muon, int | float | torch.Tensor):
            # AdamW's second argument.
            if adamw is not None or lr is not None:
                refuse("lr", "give it once, and AdamW's later arguments by keyword")
            lr, muon = muon, None
        given = _parameters(model, params)
        of_adamw = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        values = {k: v for k, v in (of_adamw | {"momentum": momentum}).items() if v is not None}
        are_groups = isinstance(given, list) and isinstance(given[0], Mapping)
        if values or maximize or are_groups or any(v is not None for v in (module, foreach, fused)):
            form = Form(_groups.with_one_rate(values, muon, adamw, routes), has_two_rates=False)
        else:
            form = Form(_groups.with_two_rates(muon, adamw, routes), has_two_rates=True)
        if (as_in_0_2 := router.is_release_0_2(routes_of)) and not form.has_two_rates:
            refuse("routes_of", "goes with `muon` and `adamw`, the only form that 0.2.0 had")

        module = given if isinstance(given, nn.Module) else module
        self._form, self._is_built = form, False
        heads = [heads] if isinstance(heads, str) else heads
        self._members = Members(form.settings, module, heads, as_in_0_2, self._had_roles_in_0_2)
        self._record = record_of(form.settings, read_key("max_grad_norm", max_grad_norm))
        self._monitor = Monitor(stats_every)
        self._gathered: dict[torch.Tensor, Entry] | None = None
        mirrors = read_key("kernels", kernels) == "fused"
        self._stepper = Stepper(self._members, form, self._record, group, shard_state, mirrors)

        defaults = form.defaults()
        if form.has_two_rates:
            members = self._members.of_model(given)
            if not (groups := form.by_route(members)):
                raise ValueError("every parameter is frozen, so there is nothing to optimize")
            super().__init__(groups, defaults)
            self._members.assign(self.param_groups, members)
        else:
            defaults |= {"maximize": maximize} | ({"lr": lr} if torch.is_tensor(lr) else {})
            super().__init__(_named(given) if isinstance(given, nn.Module) else given, defaults)
        # There is one implementation, so `foreach` and `fused` have nothing to choose.
        _groups.check_switches(
            amsgrad=amsgrad, capturable=capturable, differentiable=differentiable
        )
        self.param_groups[0] |= self._first_counts()
        self._is_built = True
        self._stepper.check(self.param_groups)

    def _first_counts(self) -> Group:
        """What is not by parameter lives in the first group, where every checkpoint keeps it."""
        averages = self._form.settings.conventions.averages_momentum
        # Only a `state_dict` has the texts. A flattened one gives back the keys that are here.
        return dict.fromkeys(_COUNTS, 0) | {"averages_momentum": averages, "route_texts": ""}

    def add_param_group(self, param_group: Group) -> None:
        """Its parameters get their routes as the first ones did."""
        if not self._is_built:
            super().add_param_group(param_group)
            return
        self._members.held_in(self.param_groups)
        given, earlier = set(param_group), self.param_groups
        # The base class wants names in all groups or in none, and here the routes have them.
        self.param_groups = []
        try:
            super().add_param_group(param_group)
            groups = [*earlier, param_group]
            added = [h.member for h in self._members.held_in(groups) if h.group == len(earlier)]
            if self._form.has_two_rates:
                defaults = self._form.defaults(any(member.takes_muon for member in added))
                param_group |= {key: defaults[key] for key in defaults.keys() - given}
            self._stepper.check(groups)
        finally:
            self.param_groups = earlier
        param_group.pop("param_names", None)
        if "param_names" in earlier[0]:
            param_group["param_names"] = [member.name for member in added]
        earlier.append(param_group)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Takes the gradients as the framework has left them, already reduced."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        if any(key not in self.param_groups[0] for key in _COUNTS):
            self.param_groups[0] |= self._first_counts() | self.param_groups[0]
        scale = getattr(self, "grad_scale", None)
        with torch.no_grad():
            self._gathered = None
            self._stepper.step(
                self.param_groups,
                self.state,
                self._monitor,
                1.0 if scale is None else float(scale),
                # A GradScaler overflows on purpose, to find its scale.
                may_overflow=hasattr(self, "found_inf"),
            )
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Also drops the gradients of the parameters that a rule has frozen."""
        super().zero_grad(set_to_none)
        for tensor in self._stepper.outsiders.ruled_out():
            tensor.grad = None

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """A GradScaler cannot unscale FP16 gradients, so it leaves its scale in `grad_scale`."""
        return any(t.dtype == torch.float16 for group in self.param_groups for t in group["params"])

    @property
    def routes(self) -> dict[str, Route]:
        """By parameter name, in the model's order."""
        routes, settings = self._routes(), self._form.settings
        return {route.name: route_of(route, settings, self._method) for route in routes}

    def explain(self) -> str:
        """The routes as a table, with the reason for each."""
        return explain.table(
            self._routes(), self._form.settings, "name it in `heads`", self._method
        )

    def _routes(self) -> router.Routes:
        """Each with the decay that its group has now."""
        decays = {
            member: 0.0
            if self._form.spares_decay(member)
            else self.param_groups[group]["weight_decay"]
            for member, _, group in self._members.held_in(self.param_groups)
        }
        return tuple(router.with_decay(m.route, decays.get(m)) for m in self._members)

    def _method(self, rows: int, cols: int) -> str:
        first = next(t for group in self.param_groups for t in group["params"])
        return Session(self._record).method(first.device, rows, cols)

    def health(self) -> dict[str, dict[str, float]]:
        """By parameter name, a job's statistics from the last measured `step`."""
        return {name: dict(stats) for name, stats in self._monitor.health.items()}

    @property
    def last_step(self) -> Step | None:
        return self._monitor.last_step

    def state_bytes(self) -> int:
        """The memory of this rank's state."""
        return sum(map(_state.bytes_of, self.state.values()))

    def state_dict(self) -> dict[str, Any]:
        """This rank's state itself, and no copy. It never communicates.

        The first call after `consolidate_state_dict` gives the whole state. With `shard_state`, all
        do until the next step.
        """
        for hook in self._optimizer_state_dict_pre_hooks.values():
            hook(self)
        if self._gathered is None and self._stepper.has_dealt_state():
            raise RuntimeError(
                "with shard_state this rank has only a share; call consolidate_state_dict() on all "
                "ranks first, with to=None if all need the whole. In transformers' Trainer, add "
                "muond.torch.transformers.GatherState() to the callbacks"
            )
        held = self._stepper.with_state(self.param_groups, self.state)
        as_in_0_2, entries = self._members.as_in_0_2, {}
        for index, (member, tensor, _) in enumerate(held):
            entry = (self.state if self._gathered is None else self._gathered).get(tensor)
            is_range = is_flat(tensor) and self._gathered is None
            if entry and not (is_range and _saved.holds_none(tensor)):
                entries[index] = _saved.for_saving(entry, member, is_range, as_in_0_2)
        groups = [
            group | {"params": [i for i, h in enumerate(held) if h.group == index]}
            for index, group in enumerate(self.param_groups)
        ]
        groups[0]["route_texts"] = _saved.route_texts(held)
        if as_in_0_2:
            groups[0] = {k: v for k, v in groups[0].items() if k not in ("history", "route_texts")}
        if not self._stepper.has_dealt_state():
            # A distributed checkpoint that follows must find the shards, on all ranks.
            self._gathered = None
        result = {"state": entries, "param_groups": groups}
        for post_hook in self._optimizer_state_dict_post_hooks.values():
            result = post_hook(self, result) or result
        return result

    def consolidate_state_dict(self, to: int | None = 0) -> None:
        """Gathers a sharded state on the CPU of the group's rank `to`; with None, of every rank."""
        self._gathered = self._stepper.gather(self.param_groups, self.state, to)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes the whole state, or this rank's own. The weights stay as they are."""
        state_dict = dict(state_dict)
        for hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = hook(self, state_dict) or state_dict
        loaded = _loading.read(
            state_dict, self._form, self._members, self.param_groups, self.state, self._stepper
        )
        self._take(loaded.entries)
        self.param_groups = loaded.into_groups(self._members)
        loaded.warn(self._form)
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def load_torch_state(self, *optimizers: torch.optim.Optimizer) -> None:
        """Goes on from torch.optim.Muon and AdamW, or from Dion's Muon or NorMuon.

        They have the same parameters. It takes their momentum, moments and step counts, and none of
        their settings.
        """
        theirs = {
            tensor: (optimizer.state.get(tensor, {}), group)
            for optimizer in optimizers
            for group in optimizer.param_groups
            for tensor in group["params"]
        }
        averages, taken = self._first_counts()["averages_momentum"], {}
        for member, tensor, group in self._members.held_in(self.param_groups):
            if tensor in theirs:
                weight = 1 - self.param_groups[group]["momentum"] if averages else 1
                taken[tensor] = _foreign.entry_from(*theirs[tensor], member, tensor, weight)
            elif tensor.requires_grad and member.route.to != "frozen":
                raise ValueError(f"{member.name} is in none of the optimizers given")
        steps = max((int(entry["step"]) for entry in taken.values()), default=0)
        # Under FSDP1 a rank knows only the counts of the parameters that it has a part of.
        steps = max(self._stepper.layout_of(self._trained()).world.gather(steps))
        self._take(taken)
        self.param_groups[0] |= {"steps": steps, "history": 0}

    def _trained(self) -> list[Held]:
        return self._stepper.trained(self._members.held_in(self.param_groups), self.state)

    def _take(self, entries: Mapping[torch.Tensor, Entry]) -> None:
        self.state, self._gathered = defaultdict(dict, entries), None
        self._stepper.start_anew()

    def __getstate__(self) -> dict[str, Any]:
        """A copy has its own tensors, and knows neither the module nor a process group."""
        if self._stepper.has_dealt_state():
            raise TypeError("with shard_state, HybridMuon cannot be copied; its state_dict() can")
        self._members.held_in(self.param_groups)
        kept = "_form", "_is_built", "_members", "_record", "_monitor", "_stepper"
        return super().__getstate__() | {key: vars(self)[key] for key in kept} | {"_gathered": None}


def _parameters(model: Any, params: Any) -> nn.Module | list[Any]:
    if (model is None) == (params is None):
        raise ValueError("give the model, or its parameters, once")
    given = params if model is None else model
    if isinstance(given, torch.Tensor | set):
        raise TypeError(f"params must be an ordered iterable, and is a {type(given).__name__}")
    if isinstance(given, nn.Module):
        return given
    if not (given := list(given)):
        raise ValueError("there are no parameters")
    return given


def _named(module: nn.Module) -> list[tuple[str, torch.Tensor]]:
    """All that AdamW would get of it, so that what is frozen now may be trained later."""
    return [
        pair
        for pair in named_tensors(module)
        if pair[1].is_floating_point() or pair[1].is_complex()
    ]
