"""Requests an ETA for each ride request that has coordinates, and labels it at the trip's completion."""

from math import exp, isnan
from typing import override

from curbcast.features.context import ProcessingContext
from curbcast.features.eta.declared.capture import attach_captures
from curbcast.features.eta.feature_set import FeatureCapture
from curbcast.features.eta.request_queue import EtaRequestQueue
from curbcast.features.eta.requests import EtaRequests
from curbcast.features.eta.trip_features import FEATURE_SET, SNAPSHOT_LAYOUT
from curbcast.features.eta.trip_snapshots import TripRequest
from curbcast.features.fleet.rows import Ride
from curbcast.features.listeners import RideOutputListener, Stage
from curbcast.features.operator import Operator
from curbcast.schemas.events import RideEvent

TASK_NAME = "trip-eta"

_INDEX = SNAPSHOT_LAYOUT.index


class TripEtaOperator(Operator, RideOutputListener):
    """A label is the completion's event time, however implausible, or None if the trip was cancelled."""

    name = "trips"
    stage = Stage.REQUESTS

    def __init__(self, context: ProcessingContext) -> None:
        super().__init__(context)
        self.scoring_queue = EtaRequestQueue(SNAPSHOT_LAYOUT)
        self._quote_queue = EtaRequestQueue(SNAPSHOT_LAYOUT)
        self._view_columns = attach_captures(context, {TASK_NAME: self.scoring_queue})
        # A quote's views are read when its request is taken.
        attach_captures(context, {TASK_NAME: self._quote_queue})
        self._capture = FeatureCapture(FEATURE_SET.captured_providers, context)

    @override
    def couples_rides(self) -> bool:
        return self._capture.couples_rides(self.context.required_features[TASK_NAME])

    @override
    def emit_on_request(self, event: RideEvent, shard: int) -> None:
        self._add_request(self.scoring_queue, event, shard)
        for columns in self._view_columns:
            columns.read_requests(event.ts)

    def build_quote_request(self, event: RideEvent) -> EtaRequests | None:
        """Return the request that `event` would cause, or None if it lacks coordinates. No state changes."""
        self._add_request(self._quote_queue, event, min(self.context.ownership.shards))
        return next((events.requests for events in self._quote_queue.take_events()), None)

    def _add_request(self, queue: EtaRequestQueue, event: RideEvent, shard: int) -> None:
        if event.origin_lat is None or event.origin_lng is None or event.dest_lat is None or event.dest_lng is None:
            return
        trip = TripRequest(event.origin_lat, event.origin_lng, event.dest_lat, event.dest_lng, event)
        values = self._capture.read_values(trip, event.ts, self.context.required_features[TASK_NAME])
        route_eta_s = round(values[_INDEX["distance_eta_s"]], 1) if event.route_eta_s is None else event.route_eta_s
        values += route_eta_s, _compute_fallback_s(values)
        queue.add_request(event.request_id, event.ts, shard, values, source=event)

    @override
    def emit_on_completion(self, request_id: str, ride: Ride) -> None:
        if ride.route is None or ride.requested_at is None or ride.completed_at is None:
            return
        known_at_ms = max(ride.completed_at, ride.requested_at)
        self.scoring_queue.add_label(request_id, known_at_ms, ride.completed_at)

    @override
    def emit_on_cancellation(self, request_id: str, ride: Ride) -> None:
        assert ride.requested_at is not None and ride.cancelled_at is not None
        self.scoring_queue.add_label(request_id, max(ride.cancelled_at, ride.requested_at), None)


def _compute_fallback_s(values: list[float]) -> float:
    """Return the user's own ETA, or else the router's or the one from the distance, scaled by the slowdowns."""
    if (current_eta_s := values[_INDEX["current_eta_s"]]) > 0:
        return current_eta_s
    recent_local_slowdown = (values[_INDEX["origin_slowdown_1h"]] + values[_INDEX["dest_slowdown_1h"]]) / 2
    route_eta_s = values[_INDEX["route_eta_s"]]
    if not isnan(route_eta_s):
        return route_eta_s * exp(values[_INDEX["router_slowdown_15m"]] + recent_local_slowdown)
    usual_local_slowdown = (values[_INDEX["origin_slowdown_usual"]] + values[_INDEX["dest_slowdown_usual"]]) / 2
    slowdown = values[_INDEX["city_slowdown_15m"]] + recent_local_slowdown + usual_local_slowdown
    return values[_INDEX["distance_eta_s"]] * exp(slowdown)
