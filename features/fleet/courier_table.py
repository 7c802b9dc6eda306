"""`CourierTable`: checkpointed per-courier state that a kernel reaches from the slot of the courier's position."""

from collections.abc import Iterable
from typing import override

import numpy as np

from curbcast.features.fleet.positions import PositionTable
from curbcast.features.state.array_table import ArrayTable, RowLayout
from curbcast.features.state.table import BROADCAST_SCOPE, TableChanges


class CourierTable(ArrayTable):
    """A keyed table that shares the slots and the keys of `positions`. A row is removed with its courier's position.

    A slot has a row only while its `is_used` is set. To add one, set `is_used`, `is_dirty` and every stored field
    except `shard`, which the table sets when it stores the row. To remove one, clear `is_used` and set `is_dirty`.
    """

    def __init__(self, name: str, layout: RowLayout, positions: PositionTable, *, ttl_ms: int) -> None:
        super().__init__(name, layout, keyed=True, ttl_ms=ttl_ms)
        self.keys = positions.keys
        self.slots_by_key = positions.slots_by_key
        self._positions = positions
        # Tables load in any order. These encoded rows await their couriers' positions.
        self._unattached_rows: dict[str, bytes] = {}
        positions.subscribe_to_slots(self)
        positions.subscribe_to_loads(self._attach_rows)

    @override
    def __len__(self) -> int:
        return int(np.count_nonzero(self._is_used))

    @override
    def __contains__(self, key: str) -> bool:
        return key in self.slots_by_key and bool(self._is_used[self.slots_by_key[key]])

    @override
    def add_row(self, key: str, updated_at_ms: int, shard: int = BROADCAST_SCOPE) -> int:
        """Give `key`, who must have a position, a row of default values, and return its slot. `shard` is ignored."""
        slot = self.slots_by_key[key]
        self.rows[slot] = self.layout.default_row
        self._updated_at_ms[slot] = updated_at_ms
        return slot

    @override
    def remove_row(self, key: str) -> int | None:
        if key not in self:
            return None
        slot = self.slots_by_key[key]
        self._is_used[slot] = False
        self._is_dirty[slot] = True
        return slot

    def resize_rows(self, capacity: int) -> None:
        while len(self.rows) < capacity:
            self._grow_rows()

    def release_slot(self, courier_id: str, slot: int) -> None:
        if self._is_used[slot] or self._is_dirty[slot]:
            self._removed_keys.add((self._positions.get_shard(slot), courier_id))
            self._is_used[slot] = False
            self._is_dirty[slot] = False

    @override
    def load_rows(self, rows: Iterable[tuple[str, bytes]]) -> None:
        encoded_rows = dict(rows)
        self._unattached_rows |= encoded_rows
        self._attach_rows(encoded_rows)

    @override
    def take_changes(self) -> TableChanges:
        if self._unattached_rows:
            orphaned_rows = self._decode_rows(self._unattached_rows.values())
            self._removed_keys.update(zip(orphaned_rows["shard"].tolist(), self._unattached_rows, strict=True))
            self._unattached_rows = {}
        slots = self.list_dirty_slots()
        self._shards[slots] = self._positions.rows["shard"][slots]
        for slot in slots[~self._is_used[slots]].tolist():
            self.release_slot(self.keys[slot], slot)
        return super().take_changes()

    def _attach_rows(self, courier_ids: Iterable[str]) -> None:
        """Move the unattached rows of those `courier_ids` who have a position into their slots."""
        keys = [key for key in courier_ids if key in self._unattached_rows and key in self.slots_by_key]
        slots = [self.slots_by_key[key] for key in keys]
        self.rows[slots] = self._decode_rows(map(self._unattached_rows.pop, keys))
