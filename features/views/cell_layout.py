"""The arrays of a `CellStore`.

A series is one key of one accumulator. It has a doubly linked list of cells, sorted by step, where a step is an event
time divided by the accumulator's `step_ms`. Series and cells are found by a 64-bit id, in chained hash tables.
"""

from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from curbcast.features.views.accumulators import AccumulatorKind
from curbcast.schemas.kernels import ArrayType, Int32Array

NO_SLOT = -1
NO_COLUMN = -1

COUNT = AccumulatorKind.COUNT.value
SUMMARY = AccumulatorKind.SUMMARY.value
LAST_CATEGORY = AccumulatorKind.LAST_CATEGORY.value
HISTOGRAM = AccumulatorKind.HISTOGRAM.value
DISTINCT = AccumulatorKind.DISTINCT.value

# The first columns of an event's row. The weight is 1, or -1 for a retraction. The last two are accumulator indexes.
TS_COLUMN = 0
WEIGHT_COLUMN = 1
FIRST_ACCUMULATOR_COLUMN = 2
END_ACCUMULATOR_COLUMN = 3
HEADER_COLUMN_COUNT = 4

# The fields of a `Summary`. `count` is a distinct value's sampling weight.
SUMMARY_FIELDS = [(name, "<f8") for name in ("count", "last_ts", "last", "sum", "min", "max", "squared_deviations")]
# `item` is a histogram's bin or a distinct value. `shard` is that of a cell's pings, or `BROADCAST_SCOPE`.
_CELL_VALUE_FIELDS = [("step", "<i8"), ("shard", "<i4"), ("item", "<i8"), *SUMMARY_FIELDS]

ACCUMULATOR_DTYPE = np.dtype(
    [
        ("id", "<i8"),
        ("kind", "<i8"),
        ("window_ms", "<i8"),
        ("step_ms", "<i8"),
        ("retention_ms", "<i8"),
        ("q", "<f8"),
        # Indexes into an event's row, or `NO_COLUMN`.
        ("key_column", "<i8"),
        ("value_column", "<i8"),
        # A seed has the events in this inclusive range, so they are not added again.
        ("seeded_from_ms", "<i8"),
        ("seeded_until_ms", "<i8"),
        # The range of the event times that this process has seen.
        ("first_event_ms", "<i8"),
        ("last_event_ms", "<i8"),
        ("series_count", "<i8"),
        ("is_keyed", "?"),
    ],
    align=True,
)
SERIES_DTYPE = np.dtype(
    [
        ("id", "<i8"),
        # The next slot in the hash bucket, or in the free list.
        ("next", "<i4"),
        ("accumulator", "<i4"),
        ("newest", "<i4"),
        ("oldest", "<i4"),
        # 0 in a free slot.
        ("cell_count", "<i8"),
        ("key", "<f8"),
        # The remaining fields cache the last read, which covered these steps. `cached_start` is 0 if they are invalid.
        ("cached_start", "<i8"),
        ("cached_end", "<i8"),
        *SUMMARY_FIELDS,
        # The bin of the quantile, and the number of values below it and in it.
        ("bin", "<i8"),
        ("count_below_bin", "<f8"),
        ("count_in_bin", "<f8"),
    ]
)
CELL_DTYPE = np.dtype(
    [
        ("id", "<i8"),
        ("next", "<i4"),
        ("series", "<i4"),
        ("newer", "<i4"),
        ("older", "<i4"),
        ("is_used", "?"),
        # Whether the slot is in the list of dirty slots, where it stays even if it is freed.
        ("is_dirty", "?"),
        # Whether a checkpoint has the cell.
        ("is_stored", "?"),
        # Whether the cell changed since it was last sent to the other workers.
        ("is_unsent", "?"),
        *_CELL_VALUE_FIELDS,
    ]
)
# A cell as checkpoints, seeds and relay records hold it. Fields that are often zero come last.
RECORD_DTYPE = np.dtype([("accumulator_id", "<i8"), ("key", "<f8"), *_CELL_VALUE_FIELDS])
CONTROL_DTYPE = np.dtype(
    [
        (name, "<i8")
        for name in (
            "free_series",
            "free_cell",
            "series_count",
            "cell_count",
            "dirty_count",
            "max_key_count",
            "max_cell_count",
            # The updates that one of those two limits refused.
            "dropped_count",
        )
    ]
)
# One value to read: an accumulator's index, an index into `FUNCTIONS`, and a column of the keys.
READ_DTYPE = np.dtype([("accumulator", "<i8"), ("function", "<i8"), ("key_column", "<i8")])

type Accumulators = Annotated[NDArray[np.void], ArrayType(ACCUMULATOR_DTYPE)]
type SeriesRows = Annotated[NDArray[np.void], ArrayType(SERIES_DTYPE)]
type Cells = Annotated[NDArray[np.void], ArrayType(CELL_DTYPE)]
type Records = Annotated[NDArray[np.void], ArrayType(RECORD_DTYPE)]
type Control = Annotated[NDArray[np.void], ArrayType(CONTROL_DTYPE)]
type Reads = Annotated[NDArray[np.void], ArrayType(READ_DTYPE)]
# The first parameters of most kernels: accumulators, series, their buckets, cells, their buckets, dirty slots, control.
type StoreArrays = tuple[Accumulators, SeriesRows, Int32Array, Cells, Int32Array, Int32Array, Control]
