"""The kernels that add, merge and remove cells. The caller must reserve enough free series and cells."""

from math import isnan
from typing import Any

from curbcast.features.fleet.accepted_pings import AcceptedPings
from curbcast.features.state.table import BROADCAST_SCOPE
from curbcast.features.views.categories import CITY_CODE
from curbcast.features.views.cell_index import (
    combine_hashes,
    find_slot,
    insert_slot,
    link_cell,
    remove_slot,
    unlink_cell,
)
from curbcast.features.views.cell_layout import (
    DISTINCT,
    END_ACCUMULATOR_COLUMN,
    FIRST_ACCUMULATOR_COLUMN,
    HISTOGRAM,
    LAST_CATEGORY,
    NO_COLUMN,
    NO_SLOT,
    SUMMARY,
    TS_COLUMN,
    WEIGHT_COLUMN,
    Accumulators,
    Cells,
    Control,
    Records,
    SeriesRows,
    StoreArrays,
)
from curbcast.features.views.summaries import (
    EMPTY_SUMMARY,
    Summary,
    compute_bin,
    get_float_bits,
    get_summary,
    merge_summaries,
    set_summary,
)
from curbcast.schemas.kernels import Float64Matrix, Int32Array, Int64Array, kernel

# How a record is merged into an existing cell: as further events, or as another version of the same events.
ADD = 0
KEEP_LARGER = 1
# Like `KEEP_LARGER`, for a record that a checkpoint already has.
RESTORE = 2


@kernel
def add_events(
    accumulators: Accumulators,
    series: SeriesRows,
    series_buckets: Int32Array,
    cells: Cells,
    cell_buckets: Int32Array,
    dirty_slots: Int32Array,
    control: Control,
    events: Float64Matrix,
    start: int,
    end: int,
) -> None:
    """Add `events[start:end]`, which are not pings."""
    store = (accumulators, series, series_buckets, cells, cell_buckets, dirty_slots, control)
    for index in range(start, end):
        _add_event(store, events, index, int(BROADCAST_SCOPE))


@kernel
def add_pings(
    accumulators: Accumulators,
    series: SeriesRows,
    series_buckets: Int32Array,
    cells: Cells,
    cell_buckets: Int32Array,
    dirty_slots: Int32Array,
    control: Control,
    events: Float64Matrix,
    pings: AcceptedPings,
    start: int,
    end: int,
) -> None:
    """Add `pings[start:end]`, whose `row_index` indexes `events`."""
    store = (accumulators, series, series_buckets, cells, cell_buckets, dirty_slots, control)
    for index in range(start, end):
        _add_event(store, events, int(pings[index]["row_index"]), int(pings[index]["shard"]))


@kernel
def merge_records(
    accumulators: Accumulators,
    series: SeriesRows,
    series_buckets: Int32Array,
    cells: Cells,
    cell_buckets: Int32Array,
    dirty_slots: Int32Array,
    control: Control,
    records: Records,
    accumulator_indexes: Int64Array,
    mode: int,
) -> None:
    """Merge each of `records` into its one of `accumulator_indexes`, as `mode` says."""
    store = (accumulators, series, series_buckets, cells, cell_buckets, dirty_slots, control)
    for index in range(len(records)):
        record = records[index]
        position = (int(record["step"]), int(record["item"]), int(record["shard"]))
        _update_cell(store, int(accumulator_indexes[index]), record["key"], position, get_summary(record), mode)


@kernel
def remove_cells(
    accumulators: Accumulators,
    series: SeriesRows,
    series_buckets: Int32Array,
    cells: Cells,
    cell_buckets: Int32Array,
    dirty_slots: Int32Array,
    control: Control,
    slots: Int64Array,
) -> None:
    """Free the cells in `slots`, and each series that is then empty. Their values stay readable until one is added."""
    state = control[0]
    for slot in slots:
        series_slot = int(cells[slot]["series"])
        row = series[series_slot]
        unlink_cell(row, cells, slot)
        remove_slot(cells, cell_buckets, slot, state["free_cell"])
        cells[slot]["is_used"] = False
        state["free_cell"] = slot
        state["cell_count"] -= 1
        row["cached_start"] = 0
        row["cell_count"] -= 1
        if row["cell_count"] == 0:
            remove_slot(series, series_buckets, series_slot, state["free_series"])
            state["free_series"] = series_slot
            state["series_count"] -= 1
            accumulators[row["accumulator"]]["series_count"] -= 1


@kernel
def find_expired_cells(
    accumulators: Accumulators, series: SeriesRows, cells: Cells, watermark_ms: int, slots: Int64Array
) -> int:
    """Write to `slots` the cells that are past their retention at `watermark_ms`, and return their number."""
    slot_count = 0
    for series_slot in range(len(series)):
        row = series[series_slot]
        if row["cell_count"]:
            accumulator = accumulators[row["accumulator"]]
            min_step = (watermark_ms - accumulator["retention_ms"]) // accumulator["step_ms"]
            slot = row["oldest"]
            while slot != NO_SLOT and cells[slot]["step"] < min_step:
                slots[slot_count] = slot
                slot_count += 1
                slot = cells[slot]["newer"]
    return slot_count


@kernel
def fill_buckets(ids: Int64Array, slots: Int64Array, buckets: Int32Array, next_slots: Int32Array) -> None:
    """Insert `slots`, which have `ids`, into the empty `buckets`. Write each one's successor to `next_slots`."""
    for index in range(len(slots)):
        bucket = ids[index] & (len(buckets) - 1)
        next_slots[index] = buckets[bucket]
        buckets[bucket] = slots[index]


def _add_event(store: StoreArrays, events: Float64Matrix, index: int, shard: int) -> None:
    """Add the row `index` of `events` to each of its accumulators for which it has a key and a value."""
    ts = int(events[index, TS_COLUMN])
    weight = events[index, WEIGHT_COLUMN]
    end = int(events[index, END_ACCUMULATOR_COLUMN])
    for accumulator_index in range(int(events[index, FIRST_ACCUMULATOR_COLUMN]), end):
        accumulator = store[0][accumulator_index]
        accumulator["first_event_ms"] = min(accumulator["first_event_ms"], ts)
        accumulator["last_event_ms"] = max(accumulator["last_event_ms"], ts)
        key = CITY_CODE if accumulator["key_column"] == NO_COLUMN else events[index, accumulator["key_column"]]
        value = 0.0 if accumulator["value_column"] == NO_COLUMN else events[index, accumulator["value_column"]]
        if isnan(key) or isnan(value) or accumulator["seeded_from_ms"] <= ts <= accumulator["seeded_until_ms"]:
            continue
        kind = accumulator["kind"]
        item = 0
        summary = (weight, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0)
        if kind == SUMMARY:
            summary = (weight, float(ts), value, weight * value, value, value, 0.0)
        elif kind == LAST_CATEGORY:
            summary = (weight, float(ts), value, 0.0, 0.0, 0.0, 0.0)
        elif kind == HISTOGRAM:
            item = compute_bin(value)
        elif kind == DISTINCT:
            item = get_float_bits(value)
        _update_cell(store, accumulator_index, key, (ts // accumulator["step_ms"], item, shard), summary, int(ADD))


def compute_series_id(accumulator: Any, key: float) -> int:
    """Return the id of the series of `key` in `accumulator`."""
    return combine_hashes(accumulator["id"], int(key))


def _update_cell(
    store: StoreArrays, accumulator_index: int, key: float, position: tuple[int, int, int], summary: Summary, mode: int
) -> None:
    """Merge `summary` into the cell of `key` at `position`, which is its step, item and shard."""
    accumulators, series, series_buckets, cells, cell_buckets, dirty_slots, control = store
    step, item, shard = position
    state = control[0]
    accumulator = accumulators[accumulator_index]
    kind = accumulator["kind"]
    if kind == DISTINCT and not accumulator["is_keyed"]:
        shard = BROADCAST_SCOPE
    series_id = compute_series_id(accumulator, key)
    cell_id = combine_hashes(combine_hashes(series_id + shard, item), 0 if kind == DISTINCT else step)
    slot = find_slot(cells, cell_buckets, cell_id)
    if slot == NO_SLOT:
        if summary[0] <= 0:
            return
        series_slot = find_slot(series, series_buckets, series_id)
        exceeds_keys = series_slot == NO_SLOT and accumulator["series_count"] >= state["max_key_count"]
        if mode != RESTORE and (exceeds_keys or state["cell_count"] >= state["max_cell_count"]):
            state["dropped_count"] += 1
            return
        if series_slot == NO_SLOT:
            series_slot = int(state["free_series"])
            state["free_series"] = insert_slot(series, series_buckets, series_slot, series_id)
            state["series_count"] += 1
            accumulator["series_count"] += 1
            _initialize_series(series[series_slot], accumulator_index, key)
        slot = int(state["free_cell"])
        state["free_cell"] = insert_slot(cells, cell_buckets, slot, cell_id)
        state["cell_count"] += 1
        series[series_slot]["cell_count"] += 1
        _initialize_cell(cells[slot], series_slot, step, item, shard)
        link_cell(series[series_slot], cells, slot)
    cell = cells[slot]
    row = series[cell["series"]]
    old_count = cell["count"]
    if kind == DISTINCT:
        is_superseded = step < cell["step"] or (step == cell["step"] and (mode != ADD or summary[0] == old_count))
        if summary[0] < 0 or (old_count and is_superseded):
            return
        _update_cache(row, kind, cell, -old_count)
        old_count = 0.0
        if step > cell["step"]:
            unlink_cell(row, cells, slot)
            cell["step"] = step
            link_cell(row, cells, slot)
    elif mode == ADD:
        summary = merge_summaries(get_summary(cell), summary)
    elif summary[0] <= old_count:
        return
    set_summary(cell, summary)
    _update_cache(row, kind, cell, summary[0] - old_count)
    cell["is_unsent"] = True
    if mode == RESTORE:
        cell["is_stored"] = True
    elif not cell["is_dirty"]:
        cell["is_dirty"] = True
        dirty_slots[state["dirty_count"]] = slot
        state["dirty_count"] += 1


def _initialize_series(row: Any, accumulator_index: int, key: float) -> None:
    row["accumulator"] = accumulator_index
    row["key"] = key
    row["newest"] = NO_SLOT
    row["oldest"] = NO_SLOT
    row["cached_start"] = 0


def _initialize_cell(cell: Any, series_slot: int, step: int, item: int, shard: int) -> None:
    cell["series"] = series_slot
    cell["step"] = step
    cell["item"] = item
    cell["shard"] = shard
    cell["is_used"] = True
    cell["is_stored"] = False
    set_summary(cell, EMPTY_SUMMARY)


def _update_cache(row: Any, kind: int, cell: Any, added_count: float) -> None:
    """Keep the cache of the series `row` right after the count of its `cell` rose by `added_count`."""
    if cell["step"] < row["cached_start"]:
        return
    if kind == DISTINCT:
        row["count"] += added_count
    elif kind != HISTOGRAM:
        if cell["step"] < row["cached_end"]:
            row["cached_start"] = 0
    elif cell["step"] <= row["cached_end"]:
        row["count"] += added_count
        if cell["item"] < row["bin"]:
            row["count_below_bin"] += added_count
        elif cell["item"] == row["bin"]:
            row["count_in_bin"] += added_count
