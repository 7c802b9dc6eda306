"""Live traffic features: how recent trips' durations compare with a baseline estimate, city-wide and by grid cell."""

from collections.abc import Iterable, Iterator
from itertools import batched, chain
from math import exp, log
from typing import override

import msgspec

from curbcast.features.context import ProcessingContext
from curbcast.features.fleet.rows import Ride
from curbcast.features.geo import compute_distance_m
from curbcast.features.listeners import RideCompletionListener, SeedListener
from curbcast.features.operator import Operator
from curbcast.features.state.array_table import ArrayTable
from curbcast.features.traffic.courier_speeds import CITYWIDE_KEY, CourierSpeedFeatures, get_grid_cell
from curbcast.features.traffic.slowdown_sums import (
    CELL_DECAYS_MS,
    CELL_LAYOUT,
    CITYWIDE_DECAYS_MS,
    CITYWIDE_LAYOUT,
    NO_SLOT,
    add_trip,
    compute_slowdowns,
)
from curbcast.schemas.settings import parse_duration_ms

# A shorter `route_eta_s` carries no information about traffic.
_MIN_ROUTE_ETA_S = 30.0
_SEED_CELL_COUNT = 5000

_ESTIMATE_OVERHEAD_S = 100
_ESTIMATE_FIRST_KM_S = 250
_ESTIMATE_DISTANCE_EXPONENT = 0.7
_MIN_TRIP_DURATION_S = 5
_MAX_TRIP_SPEED_MPS = 70
_MAX_TRIP_DELAY_S = 3600
_MAX_DURATION_OVER_ESTIMATE = 4

# A row in a seed: its update time, then the count and the total of each window.
type _SeededRow = tuple[int | float, ...]


def estimate_trip_duration_s(distance_m: float) -> float:
    """Estimate a trip's duration from its straight-line `distance_m` alone. Longer trips use faster roads."""
    return _ESTIMATE_OVERHEAD_S + _ESTIMATE_FIRST_KM_S * float((distance_m / 1000) ** _ESTIMATE_DISTANCE_EXPONENT)


def is_plausible_duration(duration_s: float, distance_m: float) -> bool:
    """Return whether a trip of `distance_m` can take `duration_s`. A wrong clock or a forgotten meter fails this."""
    min_duration_s = _MIN_TRIP_DURATION_S + distance_m / _MAX_TRIP_SPEED_MPS
    max_duration_s = _MAX_TRIP_DELAY_S + _MAX_DURATION_OVER_ESTIMATE * estimate_trip_duration_s(distance_m)
    return min_duration_s <= duration_s <= max_duration_s


class TrafficFeatures(Operator, RideCompletionListener, SeedListener):
    """A slowdown is a mean of log(duration / baseline). With few or old trips it shrinks to the long-term mean."""

    name = "traffic"

    def __init__(self, context: ProcessingContext) -> None:
        super().__init__(context)
        self.speeds = context.get_operator(CourierSpeedFeatures)
        ttl_ms = parse_duration_ms(context.settings.keep_places)
        # By baseline name.
        self._citywide_sums = context.tables.register_table(ArrayTable("traffic", CITYWIDE_LAYOUT, ttl_ms=ttl_ms))
        self._cell_sums = context.tables.register_table(ArrayTable("traffic-cells", CELL_LAYOUT, ttl_ms=ttl_ms))
        # Under `CITYWIDE_KEY`, the time of the last completion that a seed includes.
        self._seeded_until_ms = context.tables.create_table("traffic-seeded", int)

    def get_point_features(self, lat: float, lng: float, ts: int) -> tuple[float, float, float, float]:
        """Return four log ratios of recent to long-term values at `ts`.

        They are the trip durations city-wide and in the cell of (`lat`, `lng`), then the courier speeds likewise.
        """
        cell = get_grid_cell(lat, lng)
        slowdown_15m, _, _, long_term_slowdown, *_, cell_slowdown, _ = self.get_trip_slowdowns(cell, cell, ts, False)
        return (
            slowdown_15m - long_term_slowdown,
            cell_slowdown,
            self.speeds.get_log_speed_ratio(CITYWIDE_KEY, ts),
            self.speeds.get_log_speed_ratio(cell, ts),
        )

    def get_trip_slowdowns(self, origin_cell: str, dest_cell: str, ts: int, has_route: bool) -> tuple[float, ...]:
        """Return the slowdowns at `ts`: city-wide against the distance and against the router, then of both cells.

        A city-wide group has the last 15 minutes, hour and 6 hours, the long term, and the evidence: 0 if no trip has
        ended for about a day, and near 1 with many recent trips. The router's is NaN unless `has_route`. A cell's
        group is relative to the city, and has the last hour's excess and the long-term mean.
        """
        citywide_slots = self._citywide_sums.slots_by_key
        cell_slots = self._cell_sums.slots_by_key
        return compute_slowdowns(
            self._citywide_sums.rows,
            self._cell_sums.rows,
            citywide_slots.get("distance", NO_SLOT),
            citywide_slots.get("router", NO_SLOT),
            cell_slots.get(origin_cell, NO_SLOT),
            cell_slots.get(dest_cell, NO_SLOT),
            ts,
            has_route,
        )

    @override
    def couples_rides(self) -> bool:
        return False

    @override
    def update_on_completion(self, request_id: str, ride: Ride) -> None:
        ts = ride.completed_at
        if ride.route is None or ride.requested_at is None or ts is None:
            return
        if ts <= self._seeded_until_ms.get(CITYWIDE_KEY, 0):
            return
        origin_lat, origin_lng, dest_lat, dest_lng, route_eta_s = ride.route
        duration_s = (ts - ride.requested_at) / 1000
        distance_m = compute_distance_m(origin_lat, origin_lng, dest_lat, dest_lng)
        if not is_plausible_duration(duration_s, distance_m):
            self.context.diagnostic_counts["implausible trip times"] += 1
            return
        router_slot = NO_SLOT
        router_log_ratio = 0.0
        if route_eta_s is not None and route_eta_s >= _MIN_ROUTE_ETA_S:
            router_slot = _get_or_add_slot(self._citywide_sums, "router", ts)
            router_log_ratio = log(duration_s / route_eta_s)
        distance_slot = _get_or_add_slot(self._citywide_sums, "distance", ts)
        origin_slot = _get_or_add_slot(self._cell_sums, get_grid_cell(origin_lat, origin_lng), ts)
        dest_slot = _get_or_add_slot(self._cell_sums, get_grid_cell(dest_lat, dest_lng), ts)
        add_trip(
            self._citywide_sums.rows,
            self._cell_sums.rows,
            distance_slot,
            router_slot,
            origin_slot,
            dest_slot,
            ts,
            log(duration_s / estimate_trip_duration_s(distance_m)),
            router_log_ratio,
        )

    @override
    def export_seeds(self) -> Iterator[tuple[str, bytes]]:
        citywide_sums = _export_rows(self._citywide_sums, self._citywide_sums.slots_by_key)
        cells = sorted(self._cell_sums.slots_by_key)
        for offset in range(0, len(cells), _SEED_CELL_COUNT):
            cell_sums = _export_rows(self._cell_sums, cells[offset : offset + _SEED_CELL_COUNT])
            yield str(offset), msgspec.msgpack.encode((citywide_sums, cell_sums))

    @override
    def apply_seed(self, key: str, payload: bytes) -> None:
        citywide_sums, cell_sums = msgspec.msgpack.decode(
            payload, type=tuple[dict[str, _SeededRow], dict[str, _SeededRow]]
        )
        _merge_seeded_rows(self._citywide_sums, citywide_sums, CITYWIDE_DECAYS_MS)
        _merge_seeded_rows(self._cell_sums, cell_sums, CELL_DECAYS_MS)
        seeded_until_ms = max(int(sums[0]) for sums in cell_sums.values())
        self._seeded_until_ms.put_row(CITYWIDE_KEY, max(seeded_until_ms, self._seeded_until_ms.get(CITYWIDE_KEY, 0)))


def _get_or_add_slot(table: ArrayTable, key: str, ts: int) -> int:
    slot = table.slots_by_key.get(key)
    return table.add_row(key, ts) if slot is None else slot


def _export_rows(table: ArrayTable, keys: Iterable[str]) -> dict[str, _SeededRow]:
    rows = {key: table.rows[table.slots_by_key[key]] for key in keys}
    return {
        key: (int(row["updated_at_ms"]), *chain.from_iterable(row["windows"].tolist())) for key, row in rows.items()
    }


def _merge_seeded_rows(table: ArrayTable, seeded_rows: dict[str, _SeededRow], decays_ms: tuple[int, ...]) -> None:
    """Both rows may include the same trips, so they are not added: each window keeps the side with more trips."""
    for key, (seeded_at_ms, *counts_and_totals) in seeded_rows.items():
        slot = _get_or_add_slot(table, key, int(seeded_at_ms))
        row = table.rows[slot]
        stored_at_ms = int(row["updated_at_ms"])
        updated_at_ms = max(stored_at_ms, seeded_at_ms)
        stored_windows = _decay_windows(row["windows"].tolist(), updated_at_ms - stored_at_ms, decays_ms)
        seeded_windows = _decay_windows(
            batched(counts_and_totals, 2, strict=True), updated_at_ms - seeded_at_ms, decays_ms
        )
        row["windows"] = list(map(max, stored_windows, seeded_windows, strict=True))
        row["updated_at_ms"] = updated_at_ms
        row["is_dirty"] = True


def _decay_windows(
    windows: Iterable[tuple[float, ...]], elapsed_ms: float, decays_ms: tuple[int, ...]
) -> list[tuple[float, float]]:
    """Return the (count, total) of each of `windows` after `elapsed_ms`."""
    decays = [exp(-elapsed_ms / decay_ms) for decay_ms in decays_ms]
    return [(count * decay, total * decay) for (count, total), decay in zip(windows, decays, strict=True)]
