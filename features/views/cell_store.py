"""`CellStore`: the cells of every accumulator, in arrays that kernels update and read."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from curbcast.features.operator import NEVER
from curbcast.features.views.accumulators import Accumulator
from curbcast.features.views.categories import CategoryCodes
from curbcast.features.views.cell_kernels import fill_buckets, find_expired_cells, merge_records, remove_cells
from curbcast.features.views.cell_layout import (
    ACCUMULATOR_DTYPE,
    CELL_DTYPE,
    CONTROL_DTYPE,
    LAST_CATEGORY,
    NO_SLOT,
    RECORD_DTYPE,
    SERIES_DTYPE,
    Records,
    StoreArrays,
)
from curbcast.schemas.kernels import BoolArray, Int32Array, Int64Array

MAX_KEYS_PER_ACCUMULATOR = 1_000_000
MAX_CELLS = 16_000_000

_INITIAL_CAPACITY = 1024
# The texts of unused codes are dropped once there are this many.
_MAX_UNUSED_CODES = 200_000
_CELL_VALUE_NAMES = [name for name in RECORD_DTYPE.names or () if name in (CELL_DTYPE.names or ())]

type Slots = Int64Array


class CellStore:
    """Slots differ after a restart, so no result may depend on one. `reserve_cells` may replace any array."""

    def __init__(self, accumulators: Sequence[Accumulator]) -> None:
        self.accumulators = accumulators
        self.indexes_by_id = {accumulator.id: index for index, accumulator in enumerate(accumulators)}
        self.codes = CategoryCodes()
        self.accumulator_rows = np.zeros(len(accumulators), ACCUMULATOR_DTYPE)
        for name in ("id", "kind", "window_ms", "step_ms", "retention_ms", "is_keyed"):
            self.accumulator_rows[name] = [getattr(accumulator, name) for accumulator in accumulators]
        self.accumulator_rows["q"] = [accumulator.q or 0 for accumulator in accumulators]
        self.accumulator_rows["first_event_ms"] = NEVER
        self._control = np.zeros(1, CONTROL_DTYPE)
        self.state: Any = self._control[0]
        self.state["max_key_count"] = MAX_KEYS_PER_ACCUMULATOR
        self.state["max_cell_count"] = MAX_CELLS
        self.series = np.zeros(0, SERIES_DTYPE)
        self.cells = np.zeros(0, CELL_DTYPE)
        self._series_buckets = np.zeros(0, np.int32)
        self._cell_buckets = np.zeros(0, np.int32)
        self._dirty_slots = np.zeros(0, np.int32)
        # Each is called with the slots of cells that were just removed.
        self.removal_callbacks: list[Callable[[Slots], None]] = []
        # A lower bound on the free series and on the free cells.
        self._free_count = 0
        self._used_code_count = 0
        self._grow_arrays(_INITIAL_CAPACITY)

    def reserve_cells(self, count: int) -> None:
        """Ensure that the next kernel call can add `count` series and `count` cells."""
        if count > self._free_count:
            self._grow_arrays(count + _INITIAL_CAPACITY)
        self._free_count -= count

    def list_used_slots(self) -> Slots:
        """Return the slot of every cell."""
        return np.flatnonzero(self.cells["is_used"])

    def list_dirty_slots(self) -> Slots:
        """Return the slots of the cells that changed since `take_dirty_slots`."""
        slots = self._dirty_slots[: self.state["dirty_count"]].astype(np.int64)
        is_used: BoolArray = self.cells["is_used"][slots]
        return slots[is_used]

    def take_dirty_slots(self, is_keyed: bool) -> Slots:
        """Return the changed cells of the accumulators with `is_keyed`, and mark them as stored."""
        slots = self._dirty_slots[: self.state["dirty_count"]].astype(np.int64)
        is_used = self.cells["is_used"][slots]
        is_kept = is_used & (self.get_accumulator_field("is_keyed", slots) != is_keyed)
        self.state["dirty_count"] = np.count_nonzero(is_kept)
        self._dirty_slots[: self.state["dirty_count"]] = slots[is_kept]
        self.cells["is_dirty"][slots] = is_kept
        taken_slots: Slots = slots[is_used & ~is_kept]
        self.cells["is_stored"][taken_slots] = True
        return taken_slots

    def get_accumulator_indexes(self, slots: Slots) -> Int32Array:
        """Return the accumulator of each of the cells in `slots`."""
        indexes: Int32Array = self.series["accumulator"][self.cells["series"][slots]]
        return indexes

    def get_accumulator_field(self, name: str, slots: Slots) -> NDArray[Any]:
        """Return the field `name` of the accumulator of each of the cells in `slots`."""
        return self.accumulator_rows[name][self.get_accumulator_indexes(slots)]

    def find_cells(self, is_selected: Callable[[Accumulator], bool]) -> Slots:
        """Return the cells of the accumulators for which `is_selected` returns True."""
        slots = self.list_used_slots()
        mask: BoolArray = np.array(list(map(is_selected, self.accumulators)), bool)
        return slots[mask[self.get_accumulator_indexes(slots)]]

    def build_records(self, slots: Slots) -> Records:
        """Return a copy of the cells in `slots`."""
        cells = self.cells.take(slots)
        records = np.empty(len(slots), RECORD_DTYPE)
        records["accumulator_id"] = self.get_accumulator_field("id", slots)
        records["key"] = self.series["key"][cells["series"]]
        for name in _CELL_VALUE_NAMES:
            records[name] = cells[name]
        return records

    def find_accumulator_indexes(self, records: Records) -> Int64Array:
        """Return the index of the accumulator of each of `records`, or `NO_SLOT` if this store does not have it."""
        ids, inverse = np.unique(records["accumulator_id"], return_inverse=True)
        return np.array([self.indexes_by_id.get(item, NO_SLOT) for item in ids.tolist()], np.int64)[inverse]

    def merge_records(self, records: Records, mode: int) -> None:
        """Merge those of `records` that have a known accumulator, as `mode` says. `codes` must have their texts."""
        accumulator_indexes = self.find_accumulator_indexes(records)
        # In this order each new cell goes to an end of its list.
        order = np.argsort(-records["step"], kind="stable")
        order = order[accumulator_indexes[order] != NO_SLOT]
        for start in range(0, len(order), _INITIAL_CAPACITY):
            chunk = order[start : start + _INITIAL_CAPACITY]
            self.reserve_cells(len(chunk))
            merge_records(*self.arrays, records.take(chunk), accumulator_indexes[chunk], mode)

    def remove_cells(self, slots: Slots) -> None:
        """Remove the cells in `slots`, which must be distinct."""
        if len(slots):
            remove_cells(*self.arrays, slots)
            for callback in self.removal_callbacks:
                callback(slots)

    def expire_cells(self, watermark_ms: int) -> None:
        """Remove the cells that are past their retention at `watermark_ms`, and the texts that are no longer used."""
        slots = np.empty(self.state["cell_count"], np.int64)
        slot_count = find_expired_cells(self.accumulator_rows, self.series, self.cells, watermark_ms, slots)
        self.remove_cells(slots[:slot_count])
        if len(self.codes.texts) > 2 * self._used_code_count + _MAX_UNUSED_CODES:
            slots = self.list_used_slots()
            slots = slots[(self.get_accumulator_field("kind", slots) == LAST_CATEGORY)]
            keys = self.series["key"][self.series["cell_count"] > 0]
            self.codes.retain_codes(np.union1d(keys, self.cells["last"][slots]).tolist())
            self._used_code_count = len(self.codes.texts)

    def _grow_arrays(self, free_count: int) -> None:
        """Double the series and the cells until each have `free_count` free slots."""
        state = self.state
        if (capacity := state["series_count"] + free_count) > len(self.series):
            is_used = self.series["cell_count"] > 0
            self.series, self._series_buckets, state["free_series"] = _grow_table(self.series, is_used, capacity)
        if (capacity := state["cell_count"] + free_count) > len(self.cells):
            is_used = self.cells["is_used"]
            self.cells, self._cell_buckets, state["free_cell"] = _grow_table(self.cells, is_used, capacity)
            self._dirty_slots = np.resize(self._dirty_slots, len(self.cells))
        self._free_count = int(min(len(self.series) - state["series_count"], len(self.cells) - state["cell_count"]))
        self.arrays: StoreArrays = (
            self.accumulator_rows,
            self.series,
            self._series_buckets,
            self.cells,
            self._cell_buckets,
            self._dirty_slots,
            self._control,
        )


def _grow_table(
    rows: NDArray[np.void], is_used: BoolArray, min_capacity: int
) -> tuple[NDArray[np.void], Int32Array, int]:
    """Return `rows` with at least `min_capacity` slots, their buckets, and the head of their free list."""
    capacity = 1 << int(min_capacity - 1).bit_length()
    grown_rows = np.zeros(capacity, rows.dtype)
    grown_rows.view(np.uint8)[: rows.nbytes] = rows.view(np.uint8)
    buckets = np.full(capacity, NO_SLOT, np.int32)
    used_slots = np.flatnonzero(is_used)
    next_slots = np.empty(len(used_slots), np.int32)
    fill_buckets(rows["id"][used_slots], used_slots, buckets, next_slots)
    free_slots = np.concatenate((np.flatnonzero(~is_used), np.arange(len(rows), capacity)))
    grown_rows["next"][used_slots] = next_slots
    grown_rows["next"][free_slots] = np.append(free_slots[1:], NO_SLOT)
    return grown_rows, buckets, int(free_slots[0])
