"""Statistics of earlier pickups or deliveries: by place, surrounding area, POI type and courier, and city-wide."""

from collections.abc import Iterator
from functools import lru_cache
from math import nan
from typing import override

import msgspec

from curbcast.features.context import ProcessingContext
from curbcast.features.eta.columns import Array
from curbcast.features.eta.outcome_statistics import NO_ROW, STATISTICS_LAYOUT, add_outcome, read_history_values
from curbcast.features.listeners import ErasureListener, OrderStateListener, SeedListener
from curbcast.features.operator import Operator
from curbcast.features.state.array_table import ArrayTable
from curbcast.schemas.settings import parse_duration_ms

# Grid cells of about 20 m, 300 m and 2 km.
_POINT_CELL_DEGREES = 0.0002
_BLOCK_CELL_DEGREES = 0.003
_DISTRICT_CELL_DEGREES = 0.02
# The stored keys of the city-wide rows.
_RECENT_KEY = "recent"
_LONG_TERM_KEY = "usual"
_MISSING_POI_KEY = "t"
# A seed is closed once its payload reaches this size.
_SEED_SIZE_BYTES = 400_000
# The fields of a row in a seed's payload, and their types.
_SEED_FIELDS = ["updated_at_ms", "outcome_count", "mean_log_duration", "deadline_count", "mean_lateness_s"]
type _SeedRow = tuple[int, int, float, int, float]


# The stored keys of an order's place, block, district and POI type. That of a missing type has no row.
type HistoryKeys = tuple[str, str, str, str]


class OutcomeHistory(Operator, OrderStateListener, ErasureListener, SeedListener):
    """Maintains the statistics as broadcast state. A subclass calls `record_outcome` from `update_on_order`."""

    def __init__(self, context: ProcessingContext, table_prefix: str) -> None:
        """The names of the two tables start with `table_prefix`."""
        super().__init__(context)
        ttl_ms = parse_duration_ms(context.settings.keep_places)
        register_table = context.tables.register_table
        # Every row that is not about a courier, so these may be exported as seeds.
        self._places = register_table(ArrayTable(f"{table_prefix}-places", STATISTICS_LAYOUT, ttl_ms=ttl_ms))
        self._couriers = register_table(ArrayTable(f"{table_prefix}-couriers", STATISTICS_LAYOUT, ttl_ms=ttl_ms))

    def read_statistics(self, keys: HistoryKeys, courier_id: str) -> tuple[float, ...]:
        """Return the result of `read_history_values` for `keys` and `courier_id`, from the outcomes known so far."""
        place_key, block_key, district_key, poi_key = keys
        get_slot = self._places.slots_by_key.get
        return read_history_values(
            self._places.rows,
            self._couriers.rows,
            get_slot(place_key, NO_ROW),
            get_slot(block_key, NO_ROW),
            get_slot(district_key, NO_ROW),
            get_slot(poi_key, NO_ROW),
            get_slot(_RECENT_KEY, NO_ROW),
            get_slot(_LONG_TERM_KEY, NO_ROW),
            self._couriers.slots_by_key.get(courier_id, NO_ROW),
        )

    def record_outcome(
        self, keys: HistoryKeys, courier_id: str | None, timestamp_ms: int, duration_s: float, deadline_ms: int | None
    ) -> None:
        """Add an outcome at `timestamp_ms`, after `duration_s`, to the rows of `keys` and of `courier_id`, if any."""
        places = self._places
        place_key, block_key, district_key, poi_key = keys
        # Adding a row may replace a table's array, so the slots come first.
        slots = (
            _get_or_add_slot(places, place_key),
            _get_or_add_slot(places, block_key),
            _get_or_add_slot(places, district_key),
            NO_ROW if poi_key == _MISSING_POI_KEY else _get_or_add_slot(places, poi_key),
            _get_or_add_slot(places, _RECENT_KEY),
            _get_or_add_slot(places, _LONG_TERM_KEY),
            _get_or_add_slot(self._couriers, courier_id) if courier_id else NO_ROW,
        )
        lateness_s = (timestamp_ms - deadline_ms) / 1000 if deadline_ms else nan
        updated_at_ms = max(timestamp_ms, self.context.watermark_ms)
        add_outcome(places.rows, self._couriers.rows, *slots, updated_at_ms, duration_s, lateness_s)

    @override
    def couples_rides(self) -> bool:
        return False

    @override
    def erase_courier(self, courier_id: str) -> None:
        self._couriers.remove_row(courier_id)

    @override
    def export_seeds(self) -> Iterator[tuple[str, bytes]]:
        chunks: list[dict[str, _SeedRow]] = []
        chunk_size = 0
        rows: Array = self._places.rows[_SEED_FIELDS]
        for key, slot in sorted(self._places.slots_by_key.items()):
            if not chunks or chunk_size >= _SEED_SIZE_BYTES:
                chunks.append({})
                chunk_size = 0
            chunks[-1][key] = rows.item(slot)
            chunk_size += len(msgspec.msgpack.encode((key, chunks[-1][key])))
        return ((f"places-{index}", msgspec.msgpack.encode(chunk)) for index, chunk in enumerate(chunks))

    @override
    def apply_seed(self, key: str, payload: bytes) -> None:
        """Keep the row with more outcomes. Summing them could count one twice."""
        seeded_rows = msgspec.msgpack.decode(payload, type=dict[str, _SeedRow])
        slots = [_get_or_add_slot(self._places, row_key) for row_key in seeded_rows]
        rows: Array = self._places.rows[_SEED_FIELDS]
        for slot, (updated_at_ms, outcome_count, *other_values) in zip(slots, seeded_rows.values(), strict=True):
            current_updated_at_ms, current_outcome_count, *_ = rows.item(slot)
            if outcome_count > current_outcome_count:
                rows[slot] = (max(updated_at_ms, current_updated_at_ms), outcome_count, *other_values)
                self._places.rows[slot]["is_dirty"] = True


def _get_or_add_slot(table: ArrayTable, key: str) -> int:
    slot = table.slots_by_key.get(key)
    return table.add_row(key, 0) if slot is None else slot


def build_area_keys(lat: float, lng: float) -> tuple[str, str]:
    """Return the keys of the block and the district that contain (`lat`, `lng`)."""
    return (
        f"b{round(lat / _BLOCK_CELL_DEGREES)},{round(lng / _BLOCK_CELL_DEGREES)}",
        f"d{round(lat / _DISTRICT_CELL_DEGREES)},{round(lng / _DISTRICT_CELL_DEGREES)}",
    )


# Pickup points repeat, so the cache saves formatting four strings for most assignments and outcomes.
@lru_cache(maxsize=8192)
def get_pickup_keys(lat: float, lng: float, place_id: str | None, poi_type: str | None) -> HistoryKeys:
    """Return the keys of a pickup at (`lat`, `lng`). Without a `place_id`, the point itself is the place."""
    return (
        f"p{place_id}" if place_id else f"s{round(lat / _POINT_CELL_DEGREES)},{round(lng / _POINT_CELL_DEGREES)}",
        *build_area_keys(lat, lng),
        f"t{poi_type}" if poi_type else _MISSING_POI_KEY,
    )
