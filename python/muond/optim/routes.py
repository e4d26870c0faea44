"""Gives each described parameter its route. It is the twin of core/optim/routing.cpp."""

import math
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from fnmatch import fnmatchcase

from muond.optim.matrices import FullRoute, as_matrices, is_routed_by_name, is_stack_or_filter
from muond.optim.settings import Keys, Settings
from muond.parameters import Description, Numbers, trees

_NAMES_SHOWN = 12
_BY_ROLE = {
    "hidden": ("muon", "hidden weight"),
    "convolution": ("muon", "convolution weight"),
    "embedding": ("adamw", "embedding"),
    "head": ("adamw", "output head"),
    "norm": ("adamw", "norm weight"),
    "bias": ("adamw", "bias"),
    "router": ("adamw", "router"),
    "table": ("adamw", "learned tokens or positions"),
    "scale": ("adamw", "acts element by element"),
}


@dataclass(frozen=True, kw_only=True)
class Parameter(FullRoute):
    described: Description
    reason: str
    # From its rule: the factor on its group's rate, and a decay in place of the group's.
    lr_scale: float = 1.0
    weight_decay: float | None = None
    # Its rule has a `to`.
    is_sent: bool = False

    @property
    def name(self) -> str:
        return self.described.name

    @property
    def shape(self) -> Numbers:
        return self.described.shape

    def scale(self, settings: Settings, rows: int) -> float:
        """The factor on the update of its matrix of `rows` rows."""
        return settings.scale(rows, self.cols, self.scales_as_transposed)

    def decay(self, settings: Settings) -> float:
        if self.weight_decay is not None:
            return self.weight_decay
        groups = {"muon": settings.muon, "adamw": settings.adamw}
        return groups[self.to].weight_decay if self.to in groups else 0.0


Routes = tuple[Parameter, ...]


def route(descriptions: Sequence[Description], settings: Settings) -> Routes:
    """Raises ValueError, with the names, for a rule that matches nothing or cannot apply."""
    if not descriptions:
        raise ValueError("there are no parameters")
    names = [name for described in descriptions for name in described.names]
    taken: set[str] = set()
    for index, rule in enumerate(settings.rules):
        matched = {name for name in names if _matches(rule, name)}
        if not matched:
            shown = [described.name for described in descriptions[:_NAMES_SHOWN]]
            raise ValueError(
                f"{_title(settings, index)} matches no parameter; it must match a whole name, "
                f"such as {', '.join(shown)}{', ...' * (len(descriptions) > len(shown))}"
            )
        if matched <= taken:
            warn(
                f"{_title(settings, index)} has no effect, since earlier rules take all that it "
                "matches; the first match wins, so move it up"
            )
        taken |= matched
    routes = tuple(_route_tied(described, settings) for described in descriptions)
    by_head = [p.matrix_rows[:1] == (p.described.head_size,) for p in routes if p.to == "muon"]
    if settings.muon.per_head and by_head and not any(by_head):
        raise ValueError(
            "muon.per_head: the model shows no attention heads on the Muon route; give its "
            "queries, keys and values a rule with `to: muon` and `heads`"
        )
    return routes


def as_chosen(parameter: Parameter, takes_muon: bool, settings: Settings) -> Parameter:
    """On the side that its group's `use_muon` gives, unless a rule has sent it elsewhere."""
    if parameter.is_sent or (parameter.to == "muon") == takes_muon:
        return parameter
    index = _first_rule(parameter.name, settings)
    rule = None if index is None else settings.rules[index]
    to = "muon" if takes_muon else "adamw"
    return replace(_sent(parameter.described, to, rule, "use_muon", settings), is_sent=True)


def with_decay(parameter: Parameter, decay: float | None) -> Parameter:
    """With its group's decay, unless its rule or its route has another."""
    is_settled = parameter.weight_decay is not None or parameter.to not in ("muon", "adamw")
    return parameter if is_settled else replace(parameter, weight_decay=decay)


def on_saved_routes(
    descriptions: Sequence[Description], saved: Sequence[FullRoute], settings: Settings
) -> Routes:
    """The parameters on the routes of a saved state, with the rates that the rules give them."""
    kept = []
    for described, full in zip(descriptions, saved, strict=True):
        if full.to == "muon" and sum(full.matrix_rows) * full.cols != math.prod(described.shape):
            raise ValueError(
                f"{described.name} was saved as {full.text()}, and has the shape "
                f"{list(described.shape)}"
            )
        found = (_first_rule(name, settings) for name in described.names)
        index = next((index for index in found if index is not None), None)
        rule = None if index is None else settings.rules[index]
        parameter = _with_rates(described, full, rule, "as it was saved")
        today = _today(parameter, settings)
        if today.is_sent and today.to != full.to:
            raise ValueError(
                f"the state of {described.name} was made for other settings: it took {full.to}, "
                f"and {today.reason} sends it to {today.to}"
            )
        kept.append(replace(parameter, reason=today.reason) if _alike(today, full) else parameter)
    return tuple(kept)


def warn_of_other_defaults(kept: Routes, settings: Settings) -> None:
    """Says how the routes of a saved state differ from those that a new optimizer would take."""
    differences = [
        f"{parameter.name} takes {parameter.text()}, and would take {today.text()}"
        for parameter in kept
        if not _alike(today := _today(parameter, settings), parameter)
    ]
    if differences:
        more = f"; and {len(differences) - 4} more" * (len(differences) > 4)
        warn(
            "the state goes on under the routes that it was saved with, and a new optimizer "
            f"would differ, by its keys or today's defaults: {'; '.join(differences[:4])}{more}"
        )


def routes_of_release_0_2(descriptions: Sequence[Description], settings: Settings) -> Routes:
    """From what muond.parameters.release_0_2 describes. No preset transposed a scale then."""
    return tuple(replace(p, scales_as_transposed=False) for p in route(descriptions, settings))


def route_tree(shapes: trees.Shapes, settings: Settings, as_in_0_2: bool) -> Routes:
    """For a Flax or Keras model."""
    if as_in_0_2:
        return routes_of_release_0_2(trees.describe_as_release_0_2(shapes), settings)
    return route(trees.describe(shapes), settings)


def is_release_0_2(routes_of: object) -> bool:
    """Reads an optimizer's `routes_of`."""
    if routes_of not in (None, "0.2"):
        raise ValueError(f'routes_of takes "0.2" or None, not {routes_of!r}')
    return routes_of is not None


def lacks_a_head(routes: Routes, settings: Settings) -> bool:
    """A rule that sends a matrix to AdamW shows that its writer has seen to the head."""

    def is_head(parameter: Parameter) -> bool:
        role = parameter.described.role
        is_sent = parameter.is_sent and parameter.to != "muon"
        is_tied = role == "embedding" and parameter.described.aliases
        return bool(role == "head" or is_tied or (is_sent and len(parameter.shape) > 1))

    return (
        not settings.conventions.routes_by_name
        and not any(map(is_head, routes))
        and any(parameter.to == "muon" for parameter in routes)
        and any(parameter.described.role != "undeclared" for parameter in routes)
    )


def warn(message: str) -> None:
    warnings.warn(f"HybridMuon: {message}", RuntimeWarning, stacklevel=2)


def _today(saved: Parameter, settings: Settings) -> Parameter:
    """Its route by today's defaults, or where those would refuse it, the saved one."""
    try:
        return _route_tied(saved.described, settings)
    except ValueError:
        return saved


def _alike(one: FullRoute, other: FullRoute) -> bool:
    return one.text() == other.text() and one.interleaved == other.interleaved


def _matches(rule: Keys, name: str) -> bool:
    # The C library's fnmatch, which jobs use, also takes [^...], and a backslash as an escape.
    def respell(found: re.Match[str]) -> str:
        sign = found[1]
        return "[!" if sign is None else f"[{sign}]" if sign in "*?[" else sign

    return fnmatchcase(name, re.sub(r"\\(.)|\[\^", respell, rule.match))


def _first_rule(name: str, settings: Settings) -> int | None:
    return next((i for i, rule in enumerate(settings.rules) if _matches(rule, name)), None)


def _title(settings: Settings, index: int) -> str:
    return f'routes[{index}] ("{settings.rules[index].match}")'


def _by_name(name: str, shape: Numbers) -> tuple[str, str]:
    """DeePMD-kit's rules."""
    first, *others = name.lower().split(".")
    leaf = next((part for part in reversed(others) if not re.fullmatch("[0-9]+", part)), first)
    if leaf == "b" or "bias" in leaf:
        return "adam", "named as a bias"
    for to in ("adam", "adamw"):
        if leaf.startswith(f"{to}_"):
            return to, f"name starts with {to}_"
    rank = sum(size != 1 for size in shape)
    return "adam" if rank < 2 else "muon", f"effective rank {rank}"


def _by_default(name: str, described: Description, settings: Settings) -> tuple[str, str]:
    if described.frozen:
        return "frozen", "frozen in the model"
    if is_routed_by_name(described, settings):
        to, reason = _by_name(name, described.shape)
    elif described.role in _BY_ROLE:
        to, reason = _BY_ROLE[described.role]
    elif len(described.shape) < 2:
        to, reason = "adamw", "fewer than two dimensions"
    else:
        to, reason = "muon", "two or more dimensions"
    if to == "muon" and settings.muon.muon_mode == "2d" and is_stack_or_filter(described, settings):
        return "adamw", "more than two dimensions, and muon_mode is 2d"
    return to, reason


def _with_rates(
    described: Description, full: FullRoute, rule: Keys | None, reason: str
) -> Parameter:
    return Parameter(
        *(getattr(full, field.name) for field in fields(FullRoute)),
        described=described,
        reason=reason,
        lr_scale=1.0 if rule is None or rule.lr_scale is None else rule.lr_scale,
        weight_decay=None if rule is None else rule.weight_decay,
        is_sent=bool(rule and rule.to),
    )


def _route_as(name: str, described: Description, settings: Settings) -> Parameter:
    to, reason = _by_default(name, described, settings)
    rule = None
    if (index := _first_rule(name, settings)) is not None:
        rule = settings.rules[index]
        to, reason = rule.to or to, _title(settings, index)
    return _sent(described, to, rule, reason, settings)


def _sent(
    described: Description, to: str, rule: Keys | None, reason: str, settings: Settings
) -> Parameter:
    shape = described.shape
    full = FullRoute(to, 1 if 0 in shape else math.prod(shape[1:]))
    try:
        full = as_matrices(described, rule, settings) if to == "muon" else full
    except ValueError as error:
        raise ValueError(f"{reason}{error}") from None
    return _with_rates(described, full, rule, reason)


def _route_tied(described: Description, settings: Settings) -> Parameter:
    name = described.name
    parameter = _route_as(name, described, settings)
    for alias in described.aliases:
        other = _route_as(alias, described, settings)
        if (other.to, other.matrix_rows) != (parameter.to, parameter.matrix_rows):
            raise ValueError(
                f"{name} and {alias} are one tied tensor, but have different routes: "
                f"{parameter.to} by {parameter.reason} and {other.to} by {other.reason}; give "
                "both names the same one"
            )
        rates = [(p.lr_scale, p.weight_decay) for p in (parameter, other)]
        if _first_rule(alias, settings) is None or rates[0] == rates[1]:
            continue
        if _first_rule(name, settings) is not None:
            raise ValueError(
                f"{other.reason} and {parameter.reason} give {alias} and {name}, which are one "
                "tied tensor, different lr_scale or weight_decay"
            )
        parameter = other
    return parameter
