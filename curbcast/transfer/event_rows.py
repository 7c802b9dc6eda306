"""Converts events to the rows of a history table. Reading the rows back gives the same events."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any

import polars as pl

from curbcast.schemas.catalog import (
    LIFECYCLE_STAGES,
    OUTCOME_FIELDS,
    WIDE_ROW_FIELDS,
    FieldSpec,
    get_event_fields,
    get_event_time_fields,
    get_start_event_fields,
)
from curbcast.schemas.events import EXTRAS_KEY, ORDER_TYPES_KEPT_ON_ERASURE
from curbcast.schemas.internal import ErasureRequest
from curbcast.schemas.tables.column_parser import DTYPES

_TIMESTAMP_DTYPE = pl.Datetime("ms", "UTC")

type _Row = dict[str, Any]


def convert_events_to_rows(table: str, events: list[Any], extra_fields: Sequence[FieldSpec] = ()) -> pl.DataFrame:
    """Return `events` of `table` in the layout of that history table, with a column for each of `extra_fields`."""
    is_wide = table in LIFECYCLE_STAGES
    fields = WIDE_ROW_FIELDS[table] if is_wide else get_event_fields(table)
    if is_wide:
        rows = _build_wide_rows(table, events)
        columns = {name: [row.get(name) for row in rows] for name in fields}
        extras = [row.get(EXTRAS_KEY, ()) for row in rows]
    else:
        columns = {name: list(map(attrgetter(name), events)) for name in fields}
        extras = [event.extras for event in events] if extra_fields else []
    records = list(map(dict, extras)) if extra_fields else []
    columns |= {field.name: [record.get(field.name) for record in records] for field in extra_fields}
    frame = _build_frame(fields | {field.name: field for field in extra_fields}, columns)
    return frame if is_wide else frame.sort("ts", maintain_order=True)


def get_erasure_times_ms(erasures: Iterable[ErasureRequest]) -> dict[str, int]:
    """Return the latest `ts` among `erasures` for each courier id."""
    return {erasure.courier_id: erasure.ts for erasure in sorted(erasures, key=attrgetter("ts"))}


def remove_erased_couriers(table: str, rows: pl.DataFrame, erasure_times_ms: Mapping[str, int]) -> pl.DataFrame:
    """Apply `erasure_times_ms`, by courier id, to `rows` of `table` as the workers do.

    A courier's events up to that time are removed, except pickups and deliveries, which lose the courier id.
    """
    if not erasure_times_ms or "courier_id" not in rows:
        return rows
    # A file that an earlier release exported lacks the newer columns.
    time_columns = [name for name in get_event_time_fields(table) if name in rows]
    erased_until_ms = pl.col("courier_id").replace_strict(dict(erasure_times_ms), default=0, return_dtype=pl.Int64)
    is_erased = pl.coalesce(time_columns).dt.epoch("ms") <= erased_until_ms.fill_null(0)
    if table not in LIFECYCLE_STAGES:
        return rows.filter(~is_erased)
    # This includes the extra fields of any `features` file that the rows were exported with.
    kept_columns = ("order_id", *(f"{stage}_at" for stage in ORDER_TYPES_KEPT_ON_ERASURE))
    erased_columns = [name for name in rows.columns if name not in kept_columns]
    rows = rows.with_columns(pl.when(~is_erased).then(name).alias(name) for name in erased_columns)
    return rows.filter(pl.any_horizontal(pl.col(time_columns).is_not_null()))


def _build_wide_rows(table: str, events: list[Any]) -> list[_Row]:
    """Make one row per assignment or request. An outcome joins the last row with its ids, or starts its own."""
    start_type = LIFECYCLE_STAGES[table][0]
    id_fields = OUTCOME_FIELDS[table]
    start_fields = [*id_fields, *get_start_event_fields(table)]
    get_ids = attrgetter(*id_fields)
    get_start_values = attrgetter(*start_fields)
    rows: list[_Row] = []
    last_row_by_ids: dict[Hashable, _Row] = {}
    for event in sorted(events, key=lambda event: (event.type != start_type, event.ts)):
        ids = get_ids(event)
        row = last_row_by_ids.get(ids)
        time_column = f"{event.type}_at"
        if event.type == start_type:
            row = dict(zip(start_fields, get_start_values(event), strict=True))
            row[EXTRAS_KEY] = event.extras
            rows.append(row)
        elif row is None or time_column in row:
            row = {name: getattr(event, name) for name in id_fields}
            rows.append(row)
        row[time_column] = event.ts
        last_row_by_ids[ids] = row
    return rows


def _build_frame(fields: Mapping[str, FieldSpec], columns: Mapping[str, list[object]]) -> pl.DataFrame:
    frame = pl.DataFrame(columns, {name: DTYPES[field.kind] for name, field in fields.items()})
    return frame.cast({name: _TIMESTAMP_DTYPE for name, field in fields.items() if field.kind == "time"})
