"""The routes as the table that `explain` returns. `muonctl plan` shows the same."""

import re
from collections.abc import Callable

from muond.optim.routes import Parameter, Routes, lacks_a_head
from muond.optim.settings import Settings

_INDEX = re.compile(r"(?<=[._])\d+(?=\.)|^\d+(?=\.)")


def table(
    routes: Routes,
    settings: Settings,
    advice: str = "send it to adamw with a rule",
    method: Callable[[int, int], str] | None = None,
) -> str:
    """Parameters that differ only in their layers' numbers share a row.

    `advice` tells how to name a head, and `method` gives a matrix's form of Newton-Schulz.
    """
    folded: dict[tuple[str, ...], list[str]] = {}
    for parameter in routes:
        name = " = ".join(parameter.described.names)
        cells = _cells(parameter, settings, method)
        folded.setdefault((_INDEX.sub("*", name), *cells), []).append(name)
    rows: list[tuple[str, ...]] = [
        ("PARAMETER", "SHAPE", "ROUTE", "RATE", "DECAY", "MATRICES * SCALE", "METHOD", "WHY")
    ]
    rows += [
        (names[0] if len(names) == 1 else f"{pattern} ({len(names)})", *cells)
        for (pattern, *cells), names in folded.items()
    ]
    columns = [column for column in zip(*rows, strict=True) if method or column[0] != "METHOD"]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    lines = ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]
    if lacks_a_head(routes, settings):
        lines.append(f"No output head was found, so Muon may take it; {advice}.")
    return "\n".join(lines)


def _cells(
    parameter: Parameter, settings: Settings, method: Callable[[int, int], str] | None
) -> tuple[str, ...]:
    runs, cols = parameter.runs(), parameter.cols
    matrices = ", ".join(
        f"{count} of " * (count > 1) + f"{rows}x{cols} * {parameter.scale(settings, rows):.4g}"
        for rows, count in runs
    )
    methods = dict.fromkeys(method(rows, cols) for rows, _ in runs if method)
    rates = f"x{parameter.lr_scale:g}", f"{parameter.decay(settings):g}"
    return (
        str(list(parameter.shape)),
        parameter.to,
        *(("", "") if parameter.to == "frozen" else rates),
        matrices,
        ", ".join(methods),
        parameter.reason,
    )
