"""Adds the owned couriers' pings to their views, and relays those views that every worker reads.

A shard adds its pings both to its partial accumulator, which it checkpoints with its offsets, and to the replica. It
sends the others whole cells, of which they keep the largest version. So a resend or a replay counts nothing twice.
"""

from typing import override

import msgspec
import numpy as np

from curbcast.features.context import ProcessingContext
from curbcast.features.demand.zones import ZoneRegistry
from curbcast.features.fleet.accepted_pings import AcceptedPings
from curbcast.features.listeners import BroadcastListener, PingListener, RestoreListener, Stage, WatermarkListener
from curbcast.features.views.cell_codec import decode_cells, encode_cells, split_rows
from curbcast.features.views.cell_kernels import KEEP_LARGER, add_pings
from curbcast.features.views.cell_layout import NO_SLOT, Records
from curbcast.features.views.cell_store import CellStore
from curbcast.features.views.event_rows import RowSchema
from curbcast.features.views.ping_rows import PingRowBuilder
from curbcast.schemas.settings import SECOND

# In event time.
_RELAY_INTERVAL_MS = 5 * SECOND
# One kernel call adds at most this many pings, which bounds the cells that it must reserve.
_MAX_PINGS_PER_CALL = 2048


class PingViewOperator(PingListener, BroadcastListener, RestoreListener, WatermarkListener):
    name = "views-of-pings"
    # The requests that a range of pings triggers are read first. See `add_range_prefix`.
    stage = Stage.OBSERVATIONS

    def __init__(self, context: ProcessingContext, store: CellStore, schema: RowSchema, zones: ZoneRegistry) -> None:
        self._context = context
        self._store = store
        self._accumulator_count = len(schema.accumulator_indexes)
        self._row_builder = PingRowBuilder(schema, store.codes, zones)
        # By accumulator index: for a partial one, the id of its relayed one. Otherwise 0.
        self._relayed_ids = np.zeros(len(store.accumulators), np.int64)
        for accumulator in store.accumulators:
            if accumulator.is_relayed:
                self._relayed_ids[store.indexes_by_id[accumulator.build_partial().id]] = accumulator.id
        self._sends_cells = bool(self._relayed_ids.any()) and not context.ownership.owns_all_shards
        self._next_relay_ms = 0
        # The end of the pings of the current range that are already added.
        self._added_end = 0

    def add_range_prefix(self, pings: AcceptedPings, start: int, end: int) -> None:
        """Add `pings[start:end]`, the first pings of the range that `on_pings` is about to receive, each only once."""
        store = self._store
        rows = self._row_builder.get_rows(self._context.current_pings)
        for chunk_start in range(max(start, self._added_end), end, _MAX_PINGS_PER_CALL):
            chunk_end = min(chunk_start + _MAX_PINGS_PER_CALL, end)
            store.reserve_cells((chunk_end - chunk_start) * self._accumulator_count)
            add_pings(*store.arrays, rows, pings, chunk_start, chunk_end)
            self._added_end = chunk_end

    @override
    def on_pings(self, pings: AcceptedPings, start: int, end: int, /) -> None:
        self.add_range_prefix(pings, start, end)
        self._added_end = 0
        if self._sends_cells and (ts := pings["ts"].item(end - 1)) >= self._next_relay_ms:
            self._send_cells(ts)

    @override
    def on_watermark(self, watermark_ms: int) -> None:
        if self._sends_cells:
            self._send_cells(watermark_ms)

    @override
    def update_on_broadcast(self, payload: bytes) -> None:
        shard, rows = msgspec.msgpack.decode(payload, type=tuple[int, list[bytes]])
        # An owned shard's earlier owner may have sent cells that include pings which are now being replayed.
        if shard not in self._context.ownership.shards:
            self._copy_to_replica(decode_cells(self._store, rows))

    @override
    def on_restore(self) -> None:
        """Replace the replica's cells of the owned shards, which can be ahead of the shards' offsets or behind them."""
        if self._relayed_ids.any():
            store = self._store
            slots = store.find_cells(lambda accumulator: accumulator.is_relayed)
            store.remove_cells(slots[np.isin(store.cells["shard"][slots], list(self._context.ownership.shards))])
            self._copy_to_replica(store.build_records(store.find_cells(lambda accumulator: accumulator.is_partial)))

    def _copy_to_replica(self, partial_records: Records) -> None:
        """Merge `partial_records` into the relayed accumulators, except for the steps that a seed covers entirely."""
        store = self._store
        indexes = store.find_accumulator_indexes(partial_records)
        records = partial_records[indexes != NO_SLOT]
        indexes = indexes[indexes != NO_SLOT]
        records["accumulator_id"] = self._relayed_ids[indexes]
        accumulators = store.accumulator_rows[indexes]
        start_ms = records["step"] * accumulators["step_ms"]
        is_seeded = start_ms >= accumulators["seeded_from_ms"]
        is_seeded &= start_ms + accumulators["step_ms"] <= accumulators["seeded_until_ms"]
        store.merge_records(records[~is_seeded], KEEP_LARGER)

    def _send_cells(self, ts: int) -> None:
        """Send the partial cells that changed, as of `ts`. After a restore that is all of them."""
        store = self._store
        self._next_relay_ms = ts + _RELAY_INTERVAL_MS
        slots = np.flatnonzero(store.cells["is_unsent"])
        store.cells["is_unsent"][slots] = False
        slots = slots[store.cells["is_used"][slots] & (self._relayed_ids[store.get_accumulator_indexes(slots)] != 0)]
        shards = store.cells["shard"][slots]
        for shard in np.unique(shards).tolist():
            for rows in split_rows(encode_cells(store, slots[shards == shard])):
                self._context.broadcast_update(self, ts, msgspec.msgpack.encode((shard, rows)))
