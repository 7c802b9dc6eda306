"""`CellTable`: checkpoints the broadcast cells or the keyed cells of a `CellStore`, as one row for each."""

from collections.abc import Iterable
from itertools import chain
from typing import override

import numpy as np

from curbcast.features.state.table import BROADCAST_SCOPE, CheckpointedTable, EncodedRows, TableChanges
from curbcast.features.views.catalog import CELL_TABLE_NAMES
from curbcast.features.views.cell_codec import decode_cells, encode_cells
from curbcast.features.views.cell_kernels import RESTORE
from curbcast.features.views.cell_layout import NO_SLOT
from curbcast.features.views.cell_store import CellStore, Slots
from curbcast.schemas.kernels import Int32Array

_ID_BYTES = 8


class CellTable(CheckpointedTable):
    """A row's key is the cell's id. The stored rows of an accumulator that `store` lacks are deleted."""

    def __init__(self, store: CellStore, *, keyed: bool) -> None:
        self.name = CELL_TABLE_NAMES[keyed]
        self.keyed = keyed
        self._store = store
        self._removed_keys: set[tuple[int, str]] = set()
        store.removal_callbacks.append(self._record_removals)

    @override
    def load_rows(self, rows: Iterable[tuple[str, bytes]]) -> None:
        rows_by_key = dict(rows)
        records = decode_cells(self._store, rows_by_key.values())
        self._store.merge_records(records, RESTORE)
        # A cell whose events were all retracted is not loaded either.
        is_obsolete = (self._store.find_accumulator_indexes(records) == NO_SLOT) | (records["count"] == 0)
        keys = list(rows_by_key)
        for index in np.flatnonzero(is_obsolete).tolist():
            self._removed_keys.add((records["shard"].item(index) if self.keyed else BROADCAST_SCOPE, keys[index]))

    @override
    def encode_rows(self) -> EncodedRows:
        return self._encode_slots(self._store.find_cells(lambda accumulator: accumulator.is_keyed == self.keyed))

    @override
    def adopt_rows(self, source: CellTable, scopes: Iterable[int]) -> None:
        scopes = set(scopes)
        super().adopt_rows(source, scopes)
        self._removed_keys.update(item for item in source._removed_keys if item[0] in scopes)

    @override
    def take_changes(self) -> TableChanges:
        removed_keys = self._removed_keys
        self._removed_keys = set()
        if not self._store.state["dirty_count"]:
            return removed_keys, {}
        return removed_keys, self._encode_slots(self._store.take_dirty_slots(self.keyed))

    @override
    def discard_changes(self) -> None:
        self._removed_keys = set()
        self._store.take_dirty_slots(self.keyed)

    @override
    def expire_rows(self, watermark_ms: int) -> int:
        """`ViewOperator` expires the cells of both tables at once."""
        return 0

    def _record_removals(self, slots: Slots) -> None:
        store = self._store
        slots = slots[store.cells["is_stored"][slots] & (store.get_accumulator_field("is_keyed", slots) == self.keyed)]
        self._removed_keys.update(zip(self._get_scopes(slots).tolist(), self._format_keys(slots), strict=True))

    def _encode_slots(self, slots: Slots) -> EncodedRows:
        scopes = self._get_scopes(slots)
        rows_by_scope: EncodedRows = {}
        for scope in np.unique(scopes).tolist():
            scope_slots = slots[scopes == scope]
            pairs = zip(self._format_keys(scope_slots), encode_cells(self._store, scope_slots), strict=True)
            rows_by_scope[scope] = list(chain.from_iterable(pairs))
        return rows_by_scope

    def _get_scopes(self, slots: Slots) -> Int32Array:
        return self._store.cells["shard"][slots] if self.keyed else np.full(len(slots), BROADCAST_SCOPE, np.int32)

    def _format_keys(self, slots: Slots) -> list[str]:
        return self._store.cells["id"][slots].tobytes().hex(" ", _ID_BYTES).split()
