"""Exports accumulators as seeds, and applies them. A seed is the authority on the range of times that it covers."""

from collections.abc import Iterator

import msgspec
import numpy as np
from msgspec import Struct

from curbcast.features.state.table import BROADCAST_SCOPE
from curbcast.features.views.catalog import ViewCatalog
from curbcast.features.views.cell_codec import decode_cells, encode_cells, split_rows
from curbcast.features.views.cell_kernels import KEEP_LARGER
from curbcast.features.views.cell_store import CellStore


class _Seed(Struct, array_like=True):
    accumulator_id: int
    # The times of the first and the last event of the accumulator's source and type in the history.
    from_ms: int
    until_ms: int
    rows: list[bytes]


def export_seeds(store: CellStore) -> Iterator[tuple[str, bytes]]:
    """Yield the seeds of each accumulator of `store` that has had an event, and holds no courier id."""
    slots = store.list_used_slots()
    accumulator_indexes = store.get_accumulator_indexes(slots)
    for index, accumulator in enumerate(store.accumulators):
        from_ms, until_ms = store.accumulator_rows[["first_event_ms", "last_event_ms"]].item(index)
        if until_ms and not (accumulator.is_keyed or accumulator.has_courier_ids):
            chunks = split_rows(sorted(encode_cells(store, slots[accumulator_indexes == index]))) or [[]]
            for chunk_index, rows in enumerate(chunks):
                seed = _Seed(accumulator.id, from_ms, until_ms, rows)
                yield f"{accumulator.id:x}-{chunk_index}", msgspec.msgpack.encode(seed)


def apply_seed(store: CellStore, catalog: ViewCatalog, payload: bytes) -> None:
    """Keep the larger of each cell in `payload` and that in `store`, and ignore the seed's events from now on."""
    seed = msgspec.msgpack.decode(payload, type=_Seed)
    if (index := store.indexes_by_id.get(seed.accumulator_id)) is None:
        return
    accumulator = store.accumulators[index]
    old_range = catalog.seeded_ranges.get(str(accumulator.id))
    from_ms, until_ms = old_range or (seed.from_ms, seed.until_ms)
    new_range = (min(from_ms, seed.from_ms), max(until_ms, seed.until_ms))
    if new_range != old_range:
        catalog.seeded_ranges.put_row(str(accumulator.id), new_range)
        load_seeded_ranges(store, catalog)
        if accumulator.is_relayed:
            # A shard's cell is only a part of the seed's, so their sizes cannot be compared.
            slots = store.find_cells(lambda other: other in (accumulator, accumulator.build_partial()))
            steps = store.cells["step"][slots]
            is_seeded = (steps >= seed.from_ms // accumulator.step_ms) & (steps <= seed.until_ms // accumulator.step_ms)
            store.remove_cells(slots[is_seeded & (store.cells["shard"][slots] != BROADCAST_SCOPE)])
    records = decode_cells(store, seed.rows)
    records["shard"] = np.int32(BROADCAST_SCOPE)
    store.merge_records(records, KEEP_LARGER)


def load_seeded_ranges(store: CellStore, catalog: ViewCatalog) -> None:
    """Copy the `seeded_ranges` of `catalog` to the accumulators of `store`, and to their partial ones."""
    for accumulator in store.accumulators:
        if seeded_range := catalog.seeded_ranges.get(str(accumulator.id)):
            for item in (accumulator, accumulator.build_partial()) if accumulator.is_relayed else (accumulator,):
                row = store.accumulator_rows[store.indexes_by_id[item.id]]
                row["seeded_from_ms"], row["seeded_until_ms"] = seeded_range
