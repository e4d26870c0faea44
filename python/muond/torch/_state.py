"""Between the core's rows of state and the entries of a `state_dict`.

Every tensor of an entry has its parameter's shape, and the rest are numbers or dicts of numbers.
Those are what DDP's, FSDP1's and FSDP2's checkpoints all know how to carry.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from muond.optim import variants
from muond.torch._layout import Form, Layout, Place, local
from muond.torch._routing import Routing, Trained, text_of
from muond.torch._share import Parts, Share, parts_of

Entry = dict[str, Any]
# See core/state/tensor_map.h.
TensorMap = dict[str, torch.Tensor]

_KINDS = ("momentum", "variance", "master")


@dataclass(frozen=True)
class State:
    """The state of `tensors`, which are the parameters that `routing.trained` lists."""

    routing: Routing
    layout: Layout
    tensors: Sequence[torch.Tensor]

    def each(self) -> Iterator[tuple[Trained, torch.Tensor, Place]]:
        return zip(self.routing.trained, self.tensors, self.layout.places, strict=True)

    def entries(self, saved: TensorMap, whole: bool = False) -> list[Entry]:
        """It empties `saved` as it goes, so that the state is never in memory a third time."""
        rows: dict[tuple[str, str], dict[int, torch.Tensor]] = defaultdict(dict)
        for key in [key for key in saved if saved[key].dim() == 2]:
            kind, _, rest = key.partition("/")
            name, _, first_row = rest.rpartition("/")
            rows[kind, name][int(first_row)] = saved.pop(key)

        device = torch.device("cpu") if whole else self.layout.device
        entries = []
        for parameter, tensor, place in self.each():
            entry: Entry = {
                "step": int(saved[f"updates/{parameter.name}"]),
                "routing": parameter.saved_route,
            }
            for kind in parameter.states_per("matrix"):
                if (numbers := saved.get(f"{kind}/{parameter.name}")) is not None:
                    entry[kind] = {str(i): x for i, x in enumerate(numbers.tolist())}
            kinds = parameter.kinds(tensor.dtype)
            if place.form is Form.FLAT and not whole:
                # FSDP1 gathers a state only if all parameters have the same tensors.
                kinds.setdefault("variance", "zeros")
            for kind, in_core in kinds.items():
                repeats = _repeats(parameter, in_core)
                parts = {
                    row * parameter.cols: values.to(device)[..., None]
                    .expand(-1, -1, repeats)
                    .flatten()
                    for row, values in rows.pop((in_core, parameter.name), {}).items()
                }
                if whole:
                    total = math.prod(parameter.route.shape)
                    entry[kind] = _stretch(parts, 0, total, device).view(parameter.route.shape)
                else:
                    entry[kind] = self._in_form(parameter, tensor, place, parts)
            entries.append(entry)
        return entries

    def _in_form(
        self, parameter: Trained, tensor: torch.Tensor, place: Place, parts: Parts
    ) -> torch.Tensor:
        device = self.layout.device
        if place.form is Form.SHARE:
            owned = {first: part.contiguous() for first, part in parts.items()}
            return Share(
                parameter.route.shape, owned, torch.empty(0, dtype=torch.float32, device=device)
            )
        first, _ = place.range_of(self.layout.rank)
        values = _stretch(parts, first, local(tensor).numel(), device).view(local(tensor).shape)
        if not isinstance(tensor, DTensor):
            return values
        stride = torch.empty(tensor.shape, device="meta").stride()
        return DTensor.from_local(
            values, tensor.device_mesh, tensor.placements, shape=tensor.shape, stride=stride
        )

    def load(self, session: Any, entries: Sequence[Entry], averages: bool, problem: str) -> None:
        """Collective. If any rank has a `problem` or finds one, all ranks raise ValueError."""
        entries = [
            {key: _undistributed(value, tensor, place) for key, value in entry.items()}
            for entry, (_, tensor, place) in zip(entries, self.each(), strict=True)
        ]
        if self.layout.has(Form.FLAT):
            entries = self._with_cut_rows(entries)
        saved = {
            f"updates/{name}": torch.tensor([0]) for name in (r.name for r in self.routing.routes)
        }
        saved["share/0"] = torch.tensor([0, averages])
        try:
            for entry, (parameter, tensor, place) in zip(entries, self.each(), strict=True):
                saved |= self._rows(entry, parameter, tensor, place)
        except (ValueError, TypeError, KeyError, RuntimeError) as error:
            is_worded = isinstance(error, ValueError)
            problem = problem or (str(error) if is_worded else f"the state is damaged: {error!r}")
        session.load(saved, problem)

    def _with_cut_rows(self, entries: list[Entry]) -> list[Entry]:
        """Collective. Turns flat ranges into Shares of whole rows, with the ends of the rows that
        go on at the next ranks. FSDP1 gives a rank no numbers for a parameter of which it holds
        nothing, so those come from the other ranks too."""
        ranges, offers = [], []
        for entry, (parameter, _, place) in zip(entries, self.each(), strict=True):
            first, flat = _flat_ranges(entry, place, self.layout.rank)
            heads = {kind: own_range[: -first % parameter.cols] for kind, own_range in flat.items()}
            numbers = {key: value for key, value in entry.items() if key not in _KINDS}
            ranges.append((first, flat))
            offers.append((numbers, first, {k: v.to("cpu", copy=True) for k, v in heads.items()}))

        by_parameter = zip(*self.layout.from_all_ranks(offers), strict=True)
        joined = []
        for entry, parameter, (first, flat), offered in zip(
            entries, self.routing.trained, ranges, by_parameter, strict=True
        ):
            for numbers, _, _ in offered if flat else ():
                entry = numbers | entry
            for kind, values in flat.items():
                parts = {at: heads[kind] for _, at, heads in offered if len(heads.get(kind, ()))}
                start, end = (at + -at % parameter.cols for at in (first, first + len(values)))
                rows = _stretch(parts | {first: values}, start, end - start, self.layout.device)
                entry[kind] = Share(
                    parameter.route.shape, {start: rows} if end > start else {}, rows
                )
            joined.append(entry)
        return joined

    def _rows(
        self, entry: Entry, parameter: Trained, tensor: torch.Tensor, place: Place
    ) -> TensorMap:
        check_routing(entry, parameter)
        name, total = parameter.name, math.prod(parameter.route.shape)
        saved = {f"updates/{name}": torch.tensor([int(entry["step"])])}
        for kind in (variant.state for variant in variants.ALL if variant.per == "matrix"):
            if numbers := entry.get(kind):
                saved[f"{kind}/{name}"] = torch.tensor(
                    [numbers[str(index)] for index in range(len(numbers))], dtype=torch.float32
                )
        # The state of FP32 weights has no masters. The next step takes them from the weights.
        entry.setdefault(
            "master", torch.zeros((), dtype=torch.float32).expand(parameter.route.shape)
        )
        for kind, in_core in parameter.kinds(tensor.dtype).items():
            if (value := entry.get(kind)) is None:
                raise ValueError(f"the state lacks the {kind} of {name}")
            parts = parts_of(value)
            if parts is None and isinstance(value, DTensor):
                first, count = place.range_of(self.layout.rank)
                parts = {first: local(value).flatten()} if count else {}
            elif parts is None and torch.is_tensor(value) and value.numel() == total:
                parts = {0: value.flatten()}
            elif parts is None:
                raise ValueError(f"the saved {kind} of {name} is neither whole nor this rank's")
            step = _repeats(parameter, in_core)
            for first, part in parts.items():
                saved[f"{in_core}/{name}/{first // parameter.cols}"] = part.view(
                    -1, parameter.cols
                )[:, ::step]
        return saved


def matching_groups(state_dict: Mapping[str, Any], trained: Sequence[Trained]) -> list[Entry]:
    """The saved `param_groups`, if each has the parameters that it has here."""
    groups = list(state_dict.get("param_groups", ()))
    if "state" not in state_dict or not groups or "averages_momentum" not in groups[0]:
        raise ValueError(
            "this is not HybridMuon's state; for that of torch.optim.Muon and AdamW, load it into "
            "those and call load_torch_state"
        )
    there = {name: group["name"] for group in groups for name in group["param_names"]}
    here = {parameter.name: parameter.group for parameter in trained}
    for name in here | there:
        was, now = (groups_of.get(name, "no optimizer") for groups_of in (there, here))
        if was != now:
            raise ValueError(f"{name} takes {was} in the saved state, and {now} here")
    if list(there) != list(here) or sum(len(group["params"]) for group in groups) != len(here):
        raise ValueError("the saved state has the model's parameters in another order")
    return groups


def entry_in(state: Mapping[Any, Entry], key: object) -> Entry:
    # torch.distributed.checkpoint fills tensors in place, but puts numbers under the key's text.
    entry = {**state.get(key, {}), **state.get(str(key), {})}
    # FSDP1 copies `optimizer.state` for a parameter of which this rank holds nothing.
    return {name: value for name, value in entry.items() if value is not None}


def saved_routes(state_dict: Mapping[str, Any]) -> dict[str, object]:
    """By name, each parameter's route as it was saved. `matching_groups` judges the rest."""
    state = state_dict.get("state", {})
    return {
        name: entry_in(state, key).get("routing")
        for group in state_dict.get("param_groups", ())
        for name, key in zip(group.get("param_names", ()), group.get("params", ()), strict=False)
    }


def check_routing(entry: Entry, parameter: Trained) -> None:
    if "routing" not in entry or "step" not in entry:
        raise ValueError(f"the state lacks {parameter.name}")
    is_same = text_of(entry["routing"]) == text_of(parameter.saved_route)
    if not is_same and entry["routing"] != parameter.digest_of_release_0_2:
        normuon = f", and {'with' if parameter.states_per('neuron') else 'without'} NorMuon"
        raise ValueError(
            f"{parameter.name} was saved with another shape or route; here it has the shape "
            f"{list(parameter.route.shape)} and takes {parameter.route.text()}"
            + normuon
            * bool(parameter.route.matrix_rows)
        )


def entry_from_torch(
    parameter: Trained, theirs: Mapping[str, Any], momentum_factor: float
) -> Entry:
    """From one parameter's state in torch.optim.Muon or AdamW."""
    if "max_exp_avg_sq" in theirs:
        raise ValueError(f"{parameter.name} was trained with amsgrad, which muond does not have")
    if ("momentum_buffer" in theirs) != (parameter.group == "muon"):
        there = "Muon" if "momentum_buffer" in theirs else "AdamW"
        raise ValueError(
            f"{parameter.name} was trained by {there}, and here takes {parameter.route.to}; "
            "add a route"
        )
    if parameter.group == "muon":
        # torch.optim.Muon counts no steps, and here only the first differs from the others.
        return {"step": 1, "momentum": theirs["momentum_buffer"].float() * momentum_factor}
    return {
        "step": int(theirs["step"]),
        "momentum": theirs["exp_avg"].float(),
        "variance": theirs["exp_avg_sq"].float(),
    }


def _repeats(parameter: Trained, kind: str) -> int:
    """NorMuon keeps one number a neuron, which a `state_dict` has in each of its elements."""
    return parameter.route.neuron_size if kind in parameter.states_per("neuron") else 1


def _flat_ranges(entry: Entry, place: Place, rank: int) -> tuple[int, dict[str, torch.Tensor]]:
    """Where the rank's range starts, and by kind the tensors that are such a range."""
    if place.form is not Form.FLAT:
        return 0, {}
    first, count = place.range_of(rank)
    given = {kind: entry.get(kind) if count else torch.empty(0) for kind in _KINDS}
    return first, {
        kind: value.flatten()
        for kind, value in given.items()
        if isinstance(value, torch.Tensor) and value.numel() == count
    }


def _undistributed(value: object, tensor: torch.Tensor, place: Place) -> object:
    """Collective for a DTensor whose local part is not this rank's rows."""
    if not isinstance(value, DTensor):
        return value
    is_alike = isinstance(tensor, DTensor) and value.placements == tensor.placements
    return value if is_alike and place.form is Form.DTENSOR else value.full_tensor()


def _stretch(parts: Parts, first: int, count: int, device: torch.device) -> torch.Tensor:
    """`count` elements from `first` on, with zeros where there is no part."""
    if len(parts) == 1 and first in parts and len(parts[first]) == count:
        return parts[first].contiguous()
    dtype = next((part.dtype for part in parts.values()), torch.float32)
    values = torch.zeros(count, dtype=dtype, device=device)
    for at, part in parts.items():
        start, end = max(at, first), min(at + len(part), first + count)
        if start < end:
            values[start - first : end - first] = part[start - at : end - at]
    return values
