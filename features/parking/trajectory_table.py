"""`TrajectoryTable`: the trajectories' rows, with the accesses that order events need, through cached column views."""

import struct
from collections.abc import Callable
from typing import Any, override

from numpy.typing import NDArray

from curbcast.features.parking.trajectory_kernels import MAX_CACHED_STOPS, TRAJECTORY_LAYOUT
from curbcast.features.state.array_table import ArrayTable, Rows

_ROW_SIZE = TRAJECTORY_LAYOUT.dtype.itemsize
_HAS_STOPS_OFFSET = TRAJECTORY_LAYOUT.get_offset("has_stops")
# By the number of cached stops: the fields from `has_stops` on.
_STOP_STRUCTS = [struct.Struct(f"<?i{2 * count}d") for count in range(MAX_CACHED_STOPS + 1)]


class TrajectoryTable(ArrayTable):
    """Has a row for each tracked courier."""

    def __init__(self, ttl_ms: int, on_expiry: Callable[[str, int], None]) -> None:
        super().__init__("parking-trails", TRAJECTORY_LAYOUT, keyed=True, ttl_ms=ttl_ms, on_expiry=on_expiry)

    def get_origin(self, slot: int) -> tuple[int, float, float, float]:
        """Return `started_at_ms`, `lat`, `lng` and `meters_per_lng_degree` of the row in `slot`."""
        origin: tuple[int, float, float, float] = self._origins.item(slot)
        return origin

    def get_page_counts(self, slot: int) -> tuple[int, int, int]:
        """Return `shard`, `page_count` and `stored_page_count` of the row in `slot`."""
        counts: tuple[int, int, int] = self._page_counts.item(slot)
        return counts

    def reset_timer(self, slot: int, updated_at_ms: int) -> None:
        """Have the next ping of the row in `slot` checked against new stops, and raise its `updated_at_ms`."""
        if updated_at_ms > self._updated_at_ms.item(slot):
            self._updated_at_ms[slot] = updated_at_ms
        if not self._started_at_ms.item(slot):
            self._next_timer_ms[slot] = 0
        self.invalidate_stops(slot)
        self._is_dirty[slot] = True

    def invalidate_stops(self, slot: int) -> None:
        """Make the kernel ask for the stops of the row in `slot` before it reads them again."""
        self._memory[slot * _ROW_SIZE + _HAS_STOPS_OFFSET] = False

    def cache_stops(self, slot: int, stops: list[tuple[float, float]]) -> None:
        """Copy the first `MAX_CACHED_STOPS` of `stops` to the row in `slot`."""
        cached_stops = stops[:MAX_CACHED_STOPS]
        offset = slot * _ROW_SIZE + _HAS_STOPS_OFFSET
        _STOP_STRUCTS[len(cached_stops)].pack_into(self._memory, offset, True, len(stops), *sum(cached_stops, ()))

    @override
    def _set_rows(self, rows: Rows) -> None:
        super()._set_rows(rows)
        self._origins: NDArray[Any] = rows[["started_at_ms", "lat", "lng", "meters_per_lng_degree"]]
        self._page_counts: NDArray[Any] = rows[["shard", "page_count", "stored_page_count"]]
        self._started_at_ms = rows["started_at_ms"]
        self._next_timer_ms = rows["next_timer_ms"]
