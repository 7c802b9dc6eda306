"""Converts between an event's `extras` and the flat form that records and tables have."""

from collections.abc import Callable, Mapping, Sequence
from itertools import repeat
from typing import Any

import msgspec

from curbcast.schemas.events import EXTRAS_KEY, SOURCE_KEY, ExtraValues


def build_extras(values: Mapping[str, float | str | None]) -> ExtraValues:
    """Return the `extras` of an event that has the extra field `values`, by name. None is a missing value."""
    return tuple(sorted((name, value) for name, value in values.items() if value is not None))


def build_extras_column(columns: Mapping[str, Sequence[Any]]) -> list[ExtraValues]:
    """Return the `extras` of each row of `columns`, which is not empty and is sorted by field name."""
    pair_columns = [
        [None if value is None else (name, value) for value in column] if None in column else zip(repeat(name), column)
        for name, column in columns.items()
    ]
    rows: Any = zip(*pair_columns, strict=True)
    if any(type(column) is list for column in pair_columns):
        return [tuple(filter(None, pairs)) for pairs in rows]
    return list(rows)


def flatten_event(event: object, enc_hook: Callable[[Any], Any] | None = None) -> dict[str, Any]:
    """Return `event` as a native record, whose extra fields are at the top level. `enc_hook` is that of msgspec."""
    record: dict[str, Any] = msgspec.to_builtins(event, enc_hook=enc_hook)
    record.pop(SOURCE_KEY, None)
    record.update(record.pop(EXTRAS_KEY, ()))
    return record
