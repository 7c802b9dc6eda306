"""Records the pings of this worker's couriers while they are near a stop, and skips the other pings by timer."""

from math import cos

import numpy as np

from curbcast.features.context import ProcessingContext
from curbcast.features.fleet.accepted_pings import AcceptedPings
from curbcast.features.geo import METERS_PER_DEGREE, RADIANS_PER_DEGREE
from curbcast.features.parking.arrival import Arrival, SkipReason, analyze_arrival
from curbcast.features.parking.mode_detection import FIX_DTYPE
from curbcast.features.parking.trajectory_kernels import (
    FIXES_PER_PAGE,
    MAX_CACHED_STOPS,
    MAX_PAGES,
    NO_TRAJECTORY,
    project_point,
    record_pings,
    take_trace,
)
from curbcast.features.parking.trajectory_pages import TrajectoryPageTable
from curbcast.features.parking.trajectory_table import TrajectoryTable
from curbcast.schemas.settings import parse_duration_ms


class TrajectoryRecorder:
    """Holds one trajectory for each tracked courier, and analyzes it when the courier reports an outcome."""

    def __init__(self, context: ProcessingContext) -> None:
        self._context = context
        self._fleet = context.fleet
        self._positions = context.fleet.positions
        # Only a sample of the couriers is tracked, so a trajectory has a slot of its own.
        self._trajectories = TrajectoryTable(parse_duration_ms(context.settings.keep_orders), self._release_trajectory)
        self._trajectory_slots = self._positions.create_array(np.int32(NO_TRAJECTORY))
        self._page_table = context.tables.register_table(TrajectoryPageTable(self._trajectories))
        context.tables.register_table(self._trajectories)
        # The output buffer of `take_trace`.
        self._trace = np.empty(MAX_PAGES * FIXES_PER_PAGE, FIX_DTYPE)
        self._fleet.load_change_callbacks.append(self._invalidate_stops)

    def finish_restore(self) -> None:
        """Link the loaded trajectories to their pages and to their couriers' positions."""
        self._page_table.attach_loaded_pages()
        for courier_id, slot in self._trajectories.slots_by_key.items():
            if (position_slot := self._positions.slots_by_key.get(courier_id)) is not None:
                self._trajectory_slots.rows[position_slot] = slot

    def start_tracking(self, courier_id: str, ts: int) -> None:
        """Check the next ping of `courier_id`, who may have a new stop since `ts`."""
        if (position_slot := self._positions.slots_by_key.get(courier_id)) is None:
            return
        updated_at_ms = max(ts, self._context.watermark_ms)
        if (slot := self._trajectories.slots_by_key.get(courier_id)) is None:
            slot = self._trajectories.add_row(courier_id, updated_at_ms, self._positions.get_shard(position_slot))
        else:
            self._trajectories.reset_timer(slot, updated_at_ms)
        self._trajectory_slots.rows[position_slot] = slot
        # Caching the stops now saves an interruption of the kernel. For many stops it would be quadratic.
        courier = self._fleet.couriers.get(courier_id)
        if courier and len(courier.open_order_ids) <= MAX_CACHED_STOPS:
            self._trajectories.cache_stops(slot, self._list_stops(courier_id))

    def stop_tracking(self, courier_id: str) -> None:
        """Delete the trajectory of `courier_id`, with its pages."""
        if (slot := self._trajectories.slots_by_key.get(courier_id)) is not None:
            self._release_trajectory(courier_id, slot)
            self._trajectories.remove_row(courier_id)

    def record_pings(self, pings: AcceptedPings, start: int, end: int) -> None:
        """Record those of `pings[start:end]` whose couriers are near a stop."""
        while True:
            trajectories = self._trajectories.rows
            start = record_pings(pings, start, end, self._trajectory_slots.rows, trajectories, self._page_table.pages)
            if start == end:
                return
            self._page_table.reserve_page()
            _, lat, lng, _, _, _, position_slot, _ = pings.item(start)
            stops = self._list_stops(self._positions.keys[position_slot])
            if len(stops) > MAX_CACHED_STOPS:
                _sort_by_distance(stops, lat, lng)
            self._trajectories.cache_stops(self._trajectory_slots.rows.item(position_slot), stops)

    def finish_arrival(
        self, courier_id: str, lat: float, lng: float, ts: int, is_sampled: bool
    ) -> Arrival | SkipReason:
        """Reset the recording of `courier_id`. If `is_sampled`, analyze their arrival at `lat`, `lng` up to `ts`."""
        if (slot := self._trajectories.slots_by_key.get(courier_id)) is None:
            return "not followed"
        started_at_ms, origin_lat, origin_lng, meters_per_lng_degree = self._trajectories.get_origin(slot)
        if not 0 < started_at_ms <= ts:
            return "too few pings"
        end_time_s = (ts - started_at_ms) / 1000
        destination = project_point(lat, lng, origin_lat, origin_lng, meters_per_lng_degree)
        fix_count = take_trace(self._trajectories.rows, slot, self._page_table.pages, end_time_s, self._trace)
        return analyze_arrival(self._trace[:fix_count], destination, end_time_s) if is_sampled else "not sampled"

    def _invalidate_stops(self, courier_id: str) -> None:
        if (slot := self._trajectories.slots_by_key.get(courier_id)) is not None:
            self._trajectories.invalidate_stops(slot)

    def _list_stops(self, courier_id: str) -> list[tuple[float, float]]:
        """Return the latitude and longitude of each pending stop of `courier_id`."""
        stops = []
        for order in self._fleet.get_open_orders(courier_id):
            stop_lat = order.dropoff_lat if order.picked_up_at else order.lat
            stop_lng = order.dropoff_lng if order.picked_up_at else order.lng
            if stop_lat is not None and stop_lng is not None:
                stops.append((stop_lat, stop_lng))
        return stops

    def _release_trajectory(self, courier_id: str, slot: int) -> None:
        """Free the pages of the trajectory in `slot`, which is about to be removed, and unlink it."""
        shard, page_count, stored_page_count = self._trajectories.get_page_counts(slot)
        # `stored_page_count` is 0 until the pages are attached, which an erasure without a worker never does.
        if page_count or stored_page_count:
            self._page_table.delete_stored_pages(courier_id, shard, 0, max(page_count, stored_page_count))
        if page_count:
            take_trace(self._trajectories.rows, slot, self._page_table.pages, 0.0, self._trace)
        if (position_slot := self._positions.slots_by_key.get(courier_id)) is not None:
            self._trajectory_slots.rows[position_slot] = NO_TRAJECTORY


def _sort_by_distance(stops: list[tuple[float, float]], lat: float, lng: float) -> None:
    meters_per_lng_degree = cos(lat * RADIANS_PER_DEGREE) * METERS_PER_DEGREE
    stops.sort(key=lambda stop: abs(project_point(stop[0], stop[1], lat, lng, meters_per_lng_degree)))
