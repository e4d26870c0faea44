"""Between live entries and those of a `state_dict`. Whatever does not fit raises ValueError."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from muond.optim import routes as router
from muond.optim import variants
from muond.optim.matrices import FullRoute
from muond.parameters.paths import is_flat
from muond.torch import _state
from muond.torch._members import Group, Held, Member, Members
from muond.torch._state import LIKE_THE_PARAMETER, Entry

# In bytes. A longer one does not load under `weights_only`.
_LONGEST_INT = 255


def for_saving(entry: Entry, member: Member, is_flat_range: bool, as_in_0_2: bool) -> Entry:
    """The live entry itself, as AdamW gives, so that it follows a trainer that moves the state."""
    if is_flat_range and "variance" not in entry:
        # FSDP1 gathers a state only if all parameters have the same tensors.
        entry = entry | {"variance": torch.zeros_like(entry["momentum"])}
    if not as_in_0_2:
        return entry
    # That release's distributed checkpoints fill a template that has plain numbers.
    numbers: Entry = {"step": int(entry["step"]), "routing": _packed(member.route_text)}
    for kind in member.states_per("matrix"):
        numbers[kind] = {place: float(value) for place, value in entry[kind].items()}
    return entry | numbers


def route_texts(held: Sequence[Held]) -> str:
    """The routes in full, for which the entries have digests. A model has few that differ."""
    return "\n".join(sorted({member.route_text for member, _, _ in held}))


def groups_in(state_dict: Mapping[str, Any], averages_momentum: bool) -> list[Group]:
    groups = list(state_dict.get("param_groups", ()))
    if "state" not in state_dict or not groups or "averages_momentum" not in groups[0]:
        raise ValueError(
            "this is not HybridMuon's state; for that of torch.optim.Muon, Dion or AdamW, load it "
            "into those and call load_torch_state"
        )
    if groups[0]["averages_momentum"] != averages_momentum:
        raise ValueError("the state is of a preset that scales its momentum differently")
    return groups


def entries_in(
    state: Mapping[Any, Entry], groups: Sequence[Group], held: Sequence[Held], by_name: bool
) -> list[Entry]:
    """One for each of `held`, with its route as text, or empty where nothing was saved."""
    keys = [key for group in groups for key in group["params"]]
    if by_name and all("param_names" in group for group in groups):
        names = [name for group in groups for name in group["param_names"]]
        there, here = dict(zip(names, keys, strict=True)), {h.member.name for h in held}
        for name in sorted(there.keys() ^ here):
            where = ("here", "in the saved state")[:: 1 if name in here else -1]
            raise ValueError(f"{name} is trained {where[0]}, and not {where[1]}")
        keys = [there[member.name] for member, _, _ in held]
    elif len(keys) != len(held):
        raise ValueError(f"the state is for {len(keys)} parameters, and there are {len(held)}")
    # torch.distributed.checkpoint fills tensors in place, but puts numbers under the key's text.
    entries = [{**state.get(key, {}), **state.get(str(key), {})} for key in keys]
    texts = {_state.digest_of(text): text for text in groups[0].get("route_texts", "").splitlines()}
    for entry, (member, _, _) in zip(entries, held, strict=True):
        if torch.is_tensor(digest := entry.get("routing")):
            is_todays = float(digest) == _state.route_digest(member)
            entry["routing"] = member.route_text if is_todays else texts.get(int(digest), digest)
    # FSDP1 gives a rank nothing of use for a parameter of which it holds no element.
    return [{} if holds_none(h.tensor) else entry for entry, h in zip(entries, held, strict=True)]


def holds_none(tensor: torch.Tensor) -> bool:
    return is_flat(tensor) and tensor.numel() == 0


def on_saved_routes(members: Members, held: Sequence[Held], entries: Sequence[Entry]) -> list[Held]:
    """With other members where the defaults differ from those of the saved state."""
    in_0_2 = functools.cache(lambda: members.routes_in_0_2(held))

    def kept(today: router.Parameter, saved: object) -> FullRoute:
        if today.to == "frozen" or not isinstance(saved, int | str):
            return today
        if _is_of_release_0_2(saved):
            return in_0_2().get(today.name, today)
        full = FullRoute.decode(_text_of(saved).split(" ")[0])
        if today.is_sent and full.encoded() != today.encoded():
            # A rule overrides a saved route, unless it only meant another thing in 0.2.0.
            return full if full.encoded() == in_0_2().get(today.name, today).encoded() else today
        return full

    found = []
    for (member, tensor, group), entry in zip(held, entries, strict=True):
        today = member.route
        if (full := kept(today, entry.get("routing"))).encoded() != today.encoded():
            (route,) = router.on_saved_routes([today.described], [full], members.settings)
            member = replace(member, route=route)
        found.append(Held(member, tensor, group))
    return found


def check(entry: Entry, member: Member) -> None:
    name, route = member.name, member.route
    if "routing" not in entry or "step" not in entry:
        raise ValueError(f"the state lacks {name}")
    saved = entry["routing"]
    is_of_release = _is_of_release_0_2(saved) and saved == _digest_of_release_0_2(member)
    if not (is_of_release or _text_of(saved) == member.route_text):
        kinds = member.states_per("neuron")
        side = " along the longer side" * ("line_variance" in kinds)
        normuon = f", and {'with' if kinds else 'without'} NorMuon{side or ' by rows' * len(kinds)}"
        raise ValueError(
            f"{name} was saved with another shape or route; here it has the shape "
            f"{list(route.shape)} and takes {route.text()}{normuon * member.takes_muon}"
        )
    for kind in (variant.state for variant in variants.ALL if variant.per == "matrix"):
        wanted = len(route.matrix_rows) if kind in member.states_per("matrix") else 0
        if entry.get(kind, {}).keys() != set(map(str, range(wanted))):
            raise ValueError(f"the state and these settings differ in the {kind} of {name}")
    for key in [*member.kinds, *entry.keys() & {"master"}]:
        if not torch.is_tensor(entry.get(key)):
            raise ValueError(f"the state lacks the {key} of {name}")
        if entry[key].dtype != torch.float32:
            raise ValueError(f"the {key} of {name} must be FP32, and is {entry[key].dtype}")


def for_training(saved: Entry, member: Member, tensor: torch.Tensor, live: Entry) -> Entry:
    """From an entry that has passed `check`. It copies every tensor that is not `live` already."""
    # What a trainer has put there stays.
    ours = "step", "routing", *LIKE_THE_PARAMETER, *member.states_per("matrix")
    others = {key: value for key, value in saved.items() if key not in ours}
    entry: Entry = tree_map_only(
        torch.Tensor, lambda value: value.to(tensor.device, copy=True), others
    )
    entry |= {
        "step": _state.number(saved["step"]),
        "routing": _state.number(_state.route_digest(member)),
    }
    for key in LIKE_THE_PARAMETER:
        if key in member.kinds or (key == "master" and key in saved):
            copy = saved[key] is not live.get(key)
            entry[key] = _state.fitted(key, saved[key], member, tensor, None, copy)
    for kind in member.states_per("matrix"):
        places = map(str, range(len(member.route.matrix_rows)))
        entry[kind] = {place: _state.number(saved[kind][place]) for place in places}
    return entry


def _is_of_release_0_2(saved: object) -> bool:
    return isinstance(saved, int) and saved < 2**32


def _packed(text: str) -> int | str:
    """An int where it fits, since the entries of a flattened checkpoint hold no text."""
    packed = zlib.compress(text.encode())
    return int.from_bytes(packed, "big") if len(packed) < _LONGEST_INT else text


def _text_of(saved: object) -> str:
    """The route that an entry has as text or packed, or empty for anything else."""
    if not isinstance(saved, int) or _is_of_release_0_2(saved):
        return saved if isinstance(saved, str) else ""
    try:
        return zlib.decompress(saved.to_bytes((saved.bit_length() + 7) // 8, "big")).decode()
    except (zlib.error, UnicodeError):
        raise ValueError("a route in the state is damaged") from None


def _digest_of_release_0_2(member: Member) -> int:
    """What that release saved in place of the route."""
    route = member.route
    cuts = [(rows, route.cols) for rows in route.matrix_rows]
    neuron_size = route.neuron_size if member.states_per("neuron") else None
    return zlib.crc32(repr((route.name, route.shape, route.to, cuts, neuron_size)).encode())
