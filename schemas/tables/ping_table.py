"""Stores valid rows of pings, and returns them as columns in event-time order."""

from collections.abc import Iterator, Sequence
from typing import override

import numpy as np
import polars as pl

from curbcast.schemas.catalog import FieldSpec
from curbcast.schemas.ping_columns import (
    OPTIONAL_PING_FIELDS,
    REQUIRED_PING_FIELDS,
    CourierInterner,
    PingColumns,
    build_ping_rows,
)
from curbcast.schemas.tables.event_table import EventTable, EventWindow

_BATCH_SIZE = 16_384


class PingTable(EventTable):
    """The pings before `until_ms`, with their declared `extra_fields`."""

    def __init__(self, until_ms: int, extra_fields: Sequence[FieldSpec]) -> None:
        super().__init__("pings", until_ms, extra_fields)
        self.batch_size = _BATCH_SIZE

    @override
    def iter_windows(self) -> Iterator[EventWindow]:
        """Yield the pings in consecutive, non-empty time ranges, sorted by time and then by courier id."""
        interner = CourierInterner()
        for frame, _ in self.sorter.iter_windows():
            if interner.is_full:
                interner = CourierInterner()
            pings = _build_sorted_columns(frame, interner, self._extra_fields)
            yield EventWindow(np.ascontiguousarray(pings.rows["ts"]), pings.slice_rows)


def _build_sorted_columns(
    frame: pl.DataFrame, interner: CourierInterner, extra_fields: Sequence[FieldSpec]
) -> PingColumns:
    sorted_ids = frame["courier_id"].unique().sort()
    id_ranks = frame["courier_id"].cast(pl.Enum(sorted_ids)).to_physical().to_numpy()
    columns = {name: frame[name].to_numpy() for name in (*REQUIRED_PING_FIELDS, *OPTIONAL_PING_FIELDS) if name in frame}
    rows = build_ping_rows(np.array(interner.intern_ids(sorted_ids.to_list()))[id_ranks], columns)
    # Two stable sorts of nearly sorted integers are several times as fast as one sort by time and id.
    time_order = columns["ts"].argsort(kind="stable")
    time_ranks = np.cumsum(np.diff(columns["ts"][time_order], prepend=0) != 0)
    tie_order = (time_ranks * len(sorted_ids) + id_ranks[time_order]).argsort(kind="stable")
    extras = np.full((len(rows), len(extra_fields)), np.nan)
    for index, field in enumerate(extra_fields):
        if (column := frame.get_column(field.column_name, default=None)) is None:
            continue
        if field.kind == "id":
            categories = column.unique(maintain_order=True).drop_nulls()
            indexes = interner.intern_ids(categories.to_list())
            column = column.replace_strict(categories, indexes, default=None, return_dtype=pl.Float64)
        extras[:, index] = column.to_numpy()
    extra_layout = tuple((field.name, field.kind == "id") for field in extra_fields)
    return PingColumns(rows, interner.courier_ids, extras, extra_layout).take_rows(time_order[tie_order])
