"""Moves the cells that a second engine computed from history into the running one, one range of keys at a time.

The two engines have seen disjoint events, so the cells are added. A coverage records the last key that was added, in
the same checkpoint as its cells, so a backfill that is interrupted and repeated adds nothing twice.
"""

from collections.abc import Iterator

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from curbcast.features.views.catalog import Coverage
from curbcast.features.views.cell_codec import decode_cells, encode_cells
from curbcast.features.views.cell_kernels import ADD
from curbcast.features.views.view_operator import ViewOperator

# Bounds how long a chunk delays predictions.
_CELLS_PER_CHUNK = 10_000


class BackfillChunk(Struct, frozen=True):
    """Encoded cells, and the `coverage` to store with them."""

    coverage: Coverage
    packed_rows: bytes


def export_chunks(views: ViewOperator, coverage: Coverage, from_ms: int) -> Iterator[BackfillChunk]:
    """Yield the cells of `views` that `coverage` still lacks. `views` has seen every event from `from_ms` on."""
    views.write_back_state()
    store = views.store
    accumulator = store.accumulators[store.indexes_by_id[coverage.accumulator_id]]
    slots = store.find_cells(lambda other: other in (accumulator, accumulator.build_partial()))
    keys = store.series["key"][store.cells["series"][slots]]
    order = np.argsort(keys)
    slots = slots[order]
    keys = keys[order]
    start = int(keys.searchsorted(coverage.last_backfilled_key, "right"))
    while start < len(keys):
        last_key = keys.item(min(start + _CELLS_PER_CHUNK, len(keys)) - 1)
        end = int(keys.searchsorted(last_key, "right"))
        packed_rows = msgspec.msgpack.encode(encode_cells(store, slots[start:end]))
        yield BackfillChunk(replace(coverage, last_backfilled_key=last_key), packed_rows)
        start = end
    finished_coverage = Coverage(coverage.shard, accumulator.id, min(from_ms, coverage.from_ms), needs_backfill=False)
    yield BackfillChunk(finished_coverage, msgspec.msgpack.encode([]))


def merge_chunk(views: ViewOperator, chunk: BackfillChunk) -> None:
    """Add the cells of `chunk` to `views`, except those of the couriers who were erased during the backfill."""
    views.write_back_state()
    views.store.merge_records(decode_cells(views.store, msgspec.msgpack.decode(chunk.packed_rows)), ADD)
    for courier_id in views.erased_courier_ids:
        views.remove_courier_cells(courier_id)
    views.catalog.put_coverage(chunk.coverage)
    views.catalog.refresh_coverage()
