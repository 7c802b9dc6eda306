"""Stores valid rows of pings, orders, trips, reports or a source, and returns them as events in event-time order."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from curbcast.schemas.catalog import (
    LIFECYCLE_STAGES,
    OUTCOME_FIELDS,
    FieldSpec,
    get_event_factory,
    get_event_fields,
    get_event_time_fields,
    get_id_field,
)
from curbcast.schemas.extra_values import build_extras_column
from curbcast.schemas.tables.external_sort import ExternalSorter

# Rows whose id must be generated have the mapping's `generate` prefix in this column.
ID_PREFIX_COLUMN = "generated_id_prefix"

_EVENT_BATCH_SIZE = 2048
# A generated id includes this much of each zone id, and each coordinate to about a metre.
_ID_ZONE_LENGTH = 32
_ID_COORDINATE_SCALE = 1e5


class EventWindow(NamedTuple):
    """All of a table's events in one time range. `build_events(start, end)` builds a slice of `timestamps_ms`."""

    timestamps_ms: NDArray[np.int64]
    # Returns `PingColumns` for pings, and a list for other events.
    build_events: Callable[[int, int], Any]


class EventTable:
    """The events of `table` before `until_ms`, with its declared `extra_fields`."""

    def __init__(self, table: str, until_ms: int, extra_fields: Sequence[FieldSpec]) -> None:
        self._extra_fields = extra_fields
        self._table = table
        self._until_ms = until_ms
        self._time_columns = get_event_time_fields(table)
        self._id_column = get_id_field(table)
        self.sorter = ExternalSorter()
        self.event_count = 0
        self.batch_size = _EVENT_BATCH_SIZE

    def add_rows(self, rows: pl.DataFrame) -> int:
        """Store the events of `rows` that are before `until_ms`, and return the number of rows that have one."""
        times = pl.col(self._time_columns)
        rows = rows.with_columns(pl.selectors.categorical().cast(pl.String), pl.selectors.enum().cast(pl.String))
        rows = rows.with_columns(pl.when(times < self._until_ms).then(times))
        rows = rows.with_columns(ts=pl.min_horizontal(self._time_columns)).drop_nulls("ts")
        self.event_count += sum(rows[name].count() for name in self._time_columns)
        self.sorter.add_rows(rows)
        return len(rows)

    def iter_windows(self) -> Iterator[EventWindow]:
        """Yield the events in consecutive, non-empty time ranges."""
        # Rows are sorted by their first event, so their outcomes can belong to a later window.
        deferred_events: list[pl.DataFrame] = []
        for rows, end_ms in self.sorter.iter_windows():
            events = self._generate_ids(rows) if ID_PREFIX_COLUMN in rows else rows
            if self._table in LIFECYCLE_STAGES:
                events = pl.concat([*deferred_events, *self._split_wide_rows(events)], how="diagonal")
                deferred_events = [events.filter(pl.col("ts") >= end_ms)]
                events = events.filter(pl.col("ts") < end_ms)
            # `build_envelope` breaks the ties.
            events = events.sort("ts", maintain_order=True)
            yield EventWindow(events["ts"].to_numpy(), partial(self._build_events, events.rechunk().to_dict()))

    def _split_wide_rows(self, rows: pl.DataFrame) -> Iterator[pl.DataFrame]:
        """Yield a frame of events for each lifecycle stage."""
        stages = LIFECYCLE_STAGES[self._table]
        start_names = [*get_event_fields(self._table), *(field.column_name for field in self._extra_fields)]
        for stage, time_column in zip(stages, self._time_columns, strict=True):
            if time_column in rows:
                field_names = start_names if stage == stages[0] else OUTCOME_FIELDS[self._table]
                columns = [name for name in field_names if name in rows and name != "ts"]
                yield rows.select(*columns, ts=time_column, type=pl.lit(stage)).drop_nulls("ts")

    def _generate_ids(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Generate ids from each row's start time and locations, with a sequence number for rows that share those.

        An id therefore does not depend on the row order, the file format or any later row.
        """
        fields = [
            name for name in get_event_fields(self._table) if name in rows and name not in (self._id_column, "ts")
        ]
        zones = [pl.col(name).str.head(_ID_ZONE_LENGTH) for name in fields if name.endswith("_zone")]
        coordinates = [
            (pl.col(name) * _ID_COORDINATE_SCALE).round().cast(pl.Int64)
            for name in fields
            if name.endswith(("lat", "lng"))
        ]
        id_stem = pl.concat_str(ID_PREFIX_COLUMN, "ts", *zones, *coordinates, separator="-", ignore_nulls=True)
        sort_columns = ["id_stem", *fields, *(name for name in self._time_columns if name in rows)]
        sort_columns += [field.column_name for field in self._extra_fields if field.column_name in rows]
        rows = rows.with_columns(id_stem=pl.when(pl.col(ID_PREFIX_COLUMN).is_not_null()).then(id_stem))
        rows = rows.sort(sort_columns, nulls_last=True, maintain_order=True)
        row_index = pl.int_range(pl.len())
        group_start_index = pl.when(pl.col("id_stem").is_first_distinct()).then(row_index).forward_fill()
        ids = pl.concat_str("id_stem", row_index - group_start_index + 1, separator="-")
        if self._id_column in rows:
            ids = pl.coalesce(self._id_column, ids)
        return rows.with_columns(ids.alias(self._id_column))

    def _build_events(self, columns: dict[str, pl.Series], start: int, end: int) -> list[Any]:
        field_values: list[Iterable[Any]] = [
            columns[name].slice(start, end - start).to_list() if name in columns else repeat(None)
            for name in get_event_fields(self._table)
        ]
        extra_columns = {
            field.name: columns[field.column_name].slice(start, end - start).to_list()
            for field in self._extra_fields
            if field.column_name in columns
        }
        if extra_columns:
            field_values.append(build_extras_column(extra_columns))
        return list(map(get_event_factory(self._table), *field_values, strict=False))
