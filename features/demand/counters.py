"""Counts ride requests by interval, origin and destination, and expires intervals after `keep_demand`."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from curbcast.features.context import ProcessingContext
from curbcast.features.demand.counter_store import OdCounterStore
from curbcast.features.demand.interval_cursor import IntervalCursor
from curbcast.features.demand.od_matrix import EMPTY_OD_MATRIX, OdMatrix, encode_pairs
from curbcast.features.demand.online_keys import OdKeyRenderer
from curbcast.features.demand.outages import OutageDetector
from curbcast.features.demand.overflow import OverflowCounters, PairCounter
from curbcast.features.demand.zone_selection import ZoneSelector
from curbcast.features.demand.zones import ZoneRegistry
from curbcast.features.fleet.rows import RideEndpoints
from curbcast.features.operator import NEVER
from curbcast.schemas.batch import OdCounts
from curbcast.schemas.demand import ZONE_LIMIT_NOTICE
from curbcast.schemas.events import RideEvent
from curbcast.schemas.settings import parse_duration_ms


class CountsListener(Protocol):
    def on_counts_changed(self, start: int) -> None:
        """Handle a change to the counts of the interval at `start`, or their expiry."""


class OdCounters:
    """The counters and the state that follows them. Every worker holds a replica; only the leader publishes it.

    A pair's counter is in `store` if both its zones have an index, and otherwise in the overflow.
    """

    def __init__(self, context: ProcessingContext) -> None:
        self._context = context
        self._is_leader = context.ownership.is_leader
        self._retention_ms = parse_duration_ms(context.settings.keep_demand)
        self._listeners: list[CountsListener] = []
        self.zones = ZoneRegistry(context)
        self.store = OdCounterStore(context)
        self.outage_detector = OutageDetector(context, self.store)
        self.cursor = IntervalCursor(context)
        self.key_renderer = OdKeyRenderer(context, self.store, self.zones)
        self._overflow = OverflowCounters(context, self.key_renderer)
        self._zone_selector = ZoneSelector(self.zones, self.store, self._overflow, self.key_renderer)
        # Intervals that start before this time have expired.
        self.retention_start_ms = 0

    def add_listener(self, listener: CountsListener) -> None:
        self._listeners.append(listener)

    def restore_state(self) -> None:
        """Rebuild the in-memory indexes from the loaded tables."""
        self.zones.rebuild_index()
        self.store.rebuild_index()
        self._overflow.rebuild_index()
        self.outage_detector.rebuild_index()
        self.cursor.restore_row()
        self.retention_start_ms = max(self.cursor.row.open_start - self._retention_ms, 0)

    def count_outbound(self, start: int, zone_id: str) -> float:
        """Return the number of requests from `zone_id` in the interval at `start`."""
        zone = self.zones.rows.get(zone_id)
        stored_count = self.store.get_matrix(start).count_outbound(zone.index) if zone else 0.0
        return stored_count + self._overflow.count_outbound(start, zone_id)

    def count_request(self, request: RideEvent) -> None:
        """Add `request` to the interval that contains its timestamp, unless that interval has expired."""
        zones = self.zones
        start = self._context.calendar.get_interval_start(request.ts)
        if start < self.retention_start_ms:
            self._context.diagnostic_counts["requests older than keep_demand"] += 1
            return
        origin_id = zones.resolve_zone_id(request.origin_lat, request.origin_lng, request.origin_zone)
        dest_id = zones.resolve_zone_id(request.dest_lat, request.dest_lng, request.dest_zone)
        if start >= self.cursor.row.open_start:
            self.outage_detector.record_request(start, request.ts)
        # `get` is the dict's own method, so this saves every Python call for a pair of registered zones.
        if not (zones.rows.get(origin_id) and zones.rows.get(dest_id)) and not self._can_register({origin_id, dest_id}):
            self._count_overflow_request(PairCounter(start, origin_id, dest_id, counted=1))
            return
        origin = zones.register_zone(origin_id, start)
        dest = zones.register_zone(dest_id, start)
        self.store.increment_count(start, origin, dest)
        if not zones.geometries:
            zones.record_request_points(request)
        elif zones.outside_zone_id in (origin_id, dest_id):
            self._context.diagnostic_counts["requests outside all zones"] += 1
        # `_notify_listeners` is inlined, which saves a call on every request.
        for listener in self._listeners:
            listener.on_counts_changed(start)
        if self._is_leader:
            self.key_renderer.mark_pair_changed(start, origin, dest)

    def retract_request(self, ts: int, endpoints: RideEndpoints) -> None:
        """Undo `count_request` for the request at `ts` with `endpoints`."""
        start = self._context.calendar.get_interval_start(ts)
        if start not in self.store.interval_starts:
            return
        origin_id = self.zones.resolve_zone_id(*endpoints[:3])
        dest_id = self.zones.resolve_zone_id(*endpoints[3:])
        change = PairCounter(start, origin_id, dest_id, counted=-1)
        origin = self.zones.rows.get(origin_id)
        dest = self.zones.rows.get(dest_id)
        if origin and dest:
            self.store.decrement_count(start, origin.index, dest.index)
            self._notify_listeners(start)
            if self._is_leader:
                # A rewrite of the interval may replace the mark, and it deletes no field.
                self.key_renderer.set_field(start, change.field_name, 0)
                self.key_renderer.mark_pair_changed(start, origin.index, dest.index)
        else:
            self._overflow.merge_counter(change)
        if not self.store.has_counts(start) and not self._overflow.has_interval(start):
            self._remove_interval(start)

    def merge_table_counts(self, table: OdCounts) -> None:
        """Raise the counters to at least the counts of `table`."""
        start = table.interval_start
        counts = OdMatrix.from_pairs(encode_pairs(table.origins, table.dests), table.counts)
        if self._raise_lower_bound(start, table.zones, counts, is_streamed=True) and self._is_leader:
            self.key_renderer.mark_interval_changed(start)

    def merge_seeded_counts(self, start: int, zone_ids: Sequence[str], counts: OdMatrix) -> None:
        """Raise the counters at `start` to at least `counts`, whose zone indices refer to `zone_ids`."""
        if self._raise_lower_bound(start, zone_ids, counts, is_streamed=False) and self._is_leader:
            self.key_renderer.mark_interval_seeded(start)

    def republish_interval(self, start: int) -> None:
        """Have the online store key of the interval at `start` written in full, since Redis lost some of it."""
        self.key_renderer.mark_interval_lost(start)
        self._overflow.republish_interval(start)

    def select_zones(self, end_ms: int = NEVER) -> None:
        """Give the indices to the zones that were busiest before `end_ms`, if the overflow has counters."""
        for start in self._zone_selector.select_zones(end_ms):
            self._notify_listeners(start)
        self._overflow.enforce_row_limit(self._zone_selector.find_isolated_zones)

    def expire_intervals(self, open_start: int) -> None:
        """Remove the intervals that start more than `keep_demand` before `open_start`, and any zones only they use."""
        retention_start_ms = open_start - self._retention_ms
        if retention_start_ms == self.retention_start_ms:
            return
        self.retention_start_ms = retention_start_ms
        for start in [start for start in self.store.interval_starts if start < retention_start_ms]:
            self._remove_interval(start)
            self._context.diagnostic_counts["expired OD intervals"] += 1
        self.outage_detector.expire_intervals(retention_start_ms)
        self.zones.expire_zones(retention_start_ms)

    def _remove_interval(self, start: int) -> None:
        self.store.remove_interval(start)
        self._overflow.remove_interval(start)
        self.key_renderer.remove_interval(start)
        self._notify_listeners(start)

    def _can_register(self, zone_ids: set[str]) -> bool:
        """While the overflow has counters, only `select_zones` registers a zone, since it also moves them."""
        if self._overflow.rows:
            return all(zone_id in self.zones.rows for zone_id in zone_ids)
        return self.zones.has_capacity(zone_ids)

    def _count_overflow_request(self, change: PairCounter) -> None:
        self._context.diagnostic_counts[ZONE_LIMIT_NOTICE] += 1
        self.store.add_interval(change.start, is_streamed=True)
        self._overflow.merge_counter(change)
        self._overflow.enforce_row_limit(self._zone_selector.find_isolated_zones)

    def _raise_lower_bound(self, start: int, zone_ids: Sequence[str], counts: OdMatrix, is_streamed: bool) -> bool:
        """Raise the counters at `start` to at least `counts`, whose zone indices refer to `zone_ids`.

        `is_streamed` is False for a seed. Return whether the interval must be published again.
        """
        if start < self.retention_start_ms:
            self._context.diagnostic_counts["intervals older than keep_demand"] += 1
            return False
        if not counts:
            return False
        self.store.add_interval(start, is_streamed)
        overflow_counts = EMPTY_OD_MATRIX
        if not self._can_register({zone_ids[index] for index in _list_zone_indices(counts)}):
            is_unregistered = np.array([zone_id not in self.zones.rows for zone_id in zone_ids])
            overflow_counts, counts = counts.split_by_zones(is_unregistered)
        lower_bound = self._register_counts(start, zone_ids, counts)
        is_changed = is_streamed or bool(lower_bound.select_greater_than(self.store.get_matrix(start)))
        if is_changed:
            self.store.compact_interval(start, new_lower_bound=lower_bound)
            self._notify_listeners(start)
        if overflow_counts:
            self._context.diagnostic_counts[ZONE_LIMIT_NOTICE] += overflow_counts.total
            for origin_id, dest_id, count in overflow_counts.iter_named_pairs(zone_ids):
                self._overflow.merge_counter(PairCounter(start, origin_id, dest_id, lower_bound=count))
            # A history has too many pairs for the overflow to hold until the next interval opens.
            self.select_zones()
        return is_changed

    def _register_counts(self, start: int, zone_ids: Sequence[str], counts: OdMatrix) -> OdMatrix:
        """Register the `zone_ids` that `counts` uses at `start`, and return it under the registry's indices."""
        used_indices = _list_zone_indices(counts)
        registry_indices = np.zeros(len(zone_ids), np.int32)
        registry_indices[used_indices] = [self.zones.register_zone(zone_ids[index], start) for index in used_indices]
        pairs = encode_pairs(registry_indices[counts.origins], registry_indices[counts.dests])
        return OdMatrix.from_pairs(pairs, counts.counts)

    def _notify_listeners(self, start: int) -> None:
        for listener in self._listeners:
            listener.on_counts_changed(start)


def _list_zone_indices(counts: OdMatrix) -> list[int]:
    """Return the sorted indices of the zones that are an origin or a destination in `counts`."""
    return np.flatnonzero(counts.marginals.any(axis=0)).tolist()
