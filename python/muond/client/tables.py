"""The service's messages as plain values: what is absent is None or NaN, and a state a word."""

import math
from collections.abc import Iterable
from datetime import timezone
from typing import Any


def _value(field: Any, value: Any) -> Any:
    if field.enum_type:
        return field.enum_type.values_by_number[value].name
    if not field.message_type:
        return value
    if field.message_type.name == "Timestamp":
        return value.ToDatetime(timezone.utc)
    if field.message_type.name == "Value":
        kind = value.WhichOneof("kind")
        if kind == "list_value":
            return [_value(field, item) for item in value.list_value.values]
        return getattr(value, kind) if kind else None
    return as_dict(value)


def as_dict(message: Any) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.has_presence:
            fields[field.name] = _value(field, value) if message.HasField(field.name) else None
        elif field.message_type and field.message_type.GetOptions().map_entry:
            fields[field.name] = dict(sorted(value.items()))
        elif isinstance(value, str | bytes | int | float):
            fields[field.name] = _value(field, value)
        else:
            fields[field.name] = [_value(field, item) for item in value]
    return fields


def state(run: Any) -> str:
    """Such as "succeeded"."""
    return run.state if isinstance(run.state, str) else str(run.State.Name(run.state))


def _row(message: Any) -> dict[str, Any]:
    """An absent number is NaN, since pandas takes a column of None alone for one of objects."""
    row = as_dict(message)
    for name, value in row.items():
        if value is None and type(getattr(message, name)) in (int, float):
            row[name] = math.nan
    return row


def table(messages: Iterable[Any]) -> dict[str, list[Any]]:
    """Columns for `pandas.DataFrame`, with a row for each run, step or candidate of a sweep.

    Each of a task's scalars has a column, and so has each key that a sweep varies.
    """
    rows = [_row(message) for message in messages]
    for row in rows:
        row |= row.pop("scalars", {})
        for key, _, text in (setting.partition("=") for setting in row.get("settings", [])):
            try:
                row[key] = int(text) if text.isdigit() else float(text)
            except ValueError:
                row[key] = text
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name) for row in rows] for name in names}
