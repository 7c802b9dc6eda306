"""The hash tables, free lists and linked lists of series and cells. Kernels call these functions."""

from typing import Any

import numpy as np

from curbcast.features.views.cell_layout import NO_SLOT, Cells
from curbcast.schemas.kernels import Int32Array

_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_SHIFT = np.uint64(32)


def combine_hashes(seed: int, value: int) -> int:
    """Return a hash of `seed` and `value`. Stored rows are keyed by it, so it must not change."""
    bits = (np.uint64(seed) * _MULTIPLIER + np.uint64(value)) * _MULTIPLIER
    bits = (bits ^ (bits >> _SHIFT)) * _MULTIPLIER
    return int((bits ^ (bits >> _SHIFT)) >> np.uint64(1))


def find_slot(rows: Any, buckets: Int32Array, row_id: int) -> int:
    """Return the slot of `rows` that has `row_id`, or `NO_SLOT`. The length of `buckets` is a power of two."""
    slot = int(buckets[row_id & (len(buckets) - 1)])
    while slot != NO_SLOT and rows[slot]["id"] != row_id:
        slot = int(rows[slot]["next"])
    return slot


def insert_slot(rows: Any, buckets: Int32Array, slot: int, row_id: int) -> int:
    """Give the free `slot` of `rows` the id `row_id`, and return the next free slot."""
    row = rows[slot]
    next_free_slot = int(row["next"])
    bucket = row_id & (len(buckets) - 1)
    row["id"] = row_id
    row["next"] = buckets[bucket]
    buckets[bucket] = slot
    return next_free_slot


def remove_slot(rows: Any, buckets: Int32Array, slot: int, first_free_slot: int) -> None:
    """Move `slot` of `rows` from its bucket to the head of the free list, before `first_free_slot`."""
    row = rows[slot]
    bucket = row["id"] & (len(buckets) - 1)
    previous_slot = buckets[bucket]
    if previous_slot == slot:
        buckets[bucket] = row["next"]
    else:
        while rows[previous_slot]["next"] != slot:
            previous_slot = rows[previous_slot]["next"]
        rows[previous_slot]["next"] = row["next"]
    row["next"] = first_free_slot


def link_cell(series: Any, cells: Cells, slot: int) -> None:
    """Insert the cell in `slot` into the list of `series`, searching from the nearer end."""
    step = cells[slot]["step"]
    newer = NO_SLOT
    older = int(series["newest"])
    if older != NO_SLOT and 2 * step < cells[older]["step"] + cells[series["oldest"]]["step"]:
        newer = int(series["oldest"])
        older = NO_SLOT
        while cells[newer]["step"] < step:
            older = newer
            newer = int(cells[newer]["newer"])
    else:
        while older != NO_SLOT and cells[older]["step"] > step:
            newer = older
            older = int(cells[older]["older"])
    _join_cells(series, cells, newer, slot)
    _join_cells(series, cells, slot, older)


def unlink_cell(series: Any, cells: Cells, slot: int) -> None:
    """Remove the cell in `slot` from the list of `series`."""
    _join_cells(series, cells, int(cells[slot]["newer"]), int(cells[slot]["older"]))


def _join_cells(series: Any, cells: Cells, newer: int, older: int) -> None:
    if newer == NO_SLOT:
        series["newest"] = older
    else:
        cells[newer]["older"] = older
    if older == NO_SLOT:
        series["oldest"] = newer
    else:
        cells[older]["newer"] = newer
