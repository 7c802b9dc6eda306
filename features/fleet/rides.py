"""Deduplicates ride requests and their outcomes by request id, joins them, and passes them to their listeners."""

from collections.abc import Container

from msgspec.structs import replace

from curbcast.features.context import ProcessingContext
from curbcast.features.fleet.rows import Ride, RideEndpoints, RideRoute
from curbcast.features.state.deduplication import ExpiredIdFilter
from curbcast.schemas.batch import EMIT_ONLY, STATE_ONLY, ReplayMode
from curbcast.schemas.events import RideEvent
from curbcast.schemas.settings import HOUR, parse_duration_ms

_TABLE_NAME = "rides"


def is_ride_known(context: ProcessingContext, request_id: str) -> bool:
    """Return whether the state in `context` still has the ride `request_id`, so that its outcome would be joined."""
    table = context.tables[_TABLE_NAME]
    assert isinstance(table, Container)
    return request_id in table


class RideProcessor:
    def __init__(self, context: ProcessingContext) -> None:
        self._context = context
        self._topology = context.topology
        ttl_ms = parse_duration_ms(context.settings.keep_requests)
        self._expired_ids = ExpiredIdFilter(
            context.tables,
            context.diagnostic_counts,
            name="rides",
            row_ttl_ms=ttl_ms,
            hash_ttl_ms=parse_duration_ms(context.settings.keep_demand),
        )
        self._rides = context.tables.create_tiered_table(
            _TABLE_NAME, Ride, lambda _: (), _is_ride_finished, ttl_ms=ttl_ms, on_expiry=self._on_ride_expiry
        )

    def apply_event(self, event: RideEvent, replay_mode: ReplayMode | None) -> None:
        """Update the state with `event` and emit its outputs, or do only the part that `replay_mode` names."""
        ride = self._rides.get(event.request_id) or Ride(max(event.ts, self._context.watermark_ms))
        if replay_mode is not EMIT_ONLY:
            apply_to_ride = self._apply_request if event.type == "requested" else self._apply_outcome
            updated_ride = apply_to_ride(event, ride)
            if updated_ride is None:
                return
            for listener in self._topology.ride_change_listeners:
                listener.update_on_ride_change(event, ride, updated_ride)
            ride = updated_ride
        if replay_mode is not STATE_ONLY and self._topology.ride_output_listeners:
            self._emit_outputs(event, ride)

    def _apply_request(self, request: RideEvent, ride: Ride) -> Ride | None:
        """Return `ride` with `request`, or None if a request with that id was already applied."""
        if ride.requested_at:
            self._apply_repeated_request(request, ride, ride.requested_at)
            return None
        if self._expired_ids.is_duplicate(request.request_id, request.ts, self._context.watermark_ms):
            return None
        ride = _replace_request(ride, request)
        for listener in self._topology.ride_request_listeners:
            listener.update_on_request(request)
        self._store_ride(request.request_id, ride)
        self._notify_completion(request.request_id, ride)
        return ride

    def _apply_repeated_request(self, request: RideEvent, ride: Ride, requested_at: int) -> None:
        """Keep the earlier of `request` and the one in `ride`, whose time is `requested_at`."""
        if request.ts // HOUR != requested_at // HOUR:
            # The filter looks an id up by its event's hour, and the row's expiry adds only the earliest hour.
            later_ts = max(request.ts, requested_at)
            self._expired_ids.add_expired_id(request.request_id, later_ts, self._context.watermark_ms)
        if ride.endpoints and _precedes_request(request, requested_at, ride.endpoints):
            for listener in self._topology.ride_request_listeners:
                listener.retract_request(requested_at, ride.endpoints)
                listener.update_on_request(request)
            updated_ride = _replace_request(ride, request)
            self._store_ride(request.request_id, updated_ride)
            for change_listener in self._topology.ride_change_listeners:
                change_listener.update_on_ride_change(request, ride, updated_ride)
        elif request.ts > ride.updated_at_ms:
            self._store_ride(request.request_id, replace(ride, updated_at_ms=request.ts))

    def _apply_outcome(self, outcome: RideEvent, ride: Ride) -> Ride | None:
        """Return `ride` with `outcome`, or None if that has no effect on any listener."""
        has_ended = ride.completed_at or ride.cancelled_at
        if has_ended and ride.requested_at:
            return None
        updated_at_ms = max(ride.updated_at_ms, outcome.ts)
        if outcome.type == "completed":
            ride = replace(ride, updated_at_ms=updated_at_ms, completed_at=ride.completed_at or outcome.ts)
        else:
            ride = replace(ride, updated_at_ms=updated_at_ms, cancelled_at=ride.cancelled_at or outcome.ts)
        self._store_ride(outcome.request_id, ride)
        self._notify_completion(outcome.request_id, ride)
        return ride

    def _store_ride(self, request_id: str, ride: Ride) -> None:
        has_ended = ride.completed_at or ride.cancelled_at
        self._rides.update_row(request_id, replace(ride, route=None) if has_ended else ride)

    def _notify_completion(self, request_id: str, ride: Ride) -> None:
        if ride.completed_at and ride.requested_at and not ride.is_cancelled:
            for listener in self._topology.ride_completion_listeners:
                listener.update_on_completion(request_id, ride)

    def _emit_outputs(self, event: RideEvent, ride: Ride) -> None:
        ownership = self._context.ownership
        shard = ownership.get_shard(event.request_id)
        if shard not in ownership.shards:
            return
        for listener in self._topology.ride_output_listeners:
            if event.type == "requested":
                listener.emit_on_request(event, shard)
            if not ride.requested_at:
                continue
            if ride.is_cancelled:
                listener.emit_on_cancellation(event.request_id, ride)
            elif ride.completed_at:
                listener.emit_on_completion(event.request_id, ride)

    def _on_ride_expiry(self, request_id: str, ride: Ride) -> None:
        if ride.requested_at:
            self._expired_ids.add_expired_id(request_id, ride.requested_at, self._context.watermark_ms)


def _is_ride_finished(ride: Ride, idle_ms: int) -> bool:
    """Some feeds have no outcomes, so a ride that is idle for longer than most trips counts as finished too."""
    return bool(ride.requested_at and (ride.completed_at or ride.cancelled_at)) or idle_ms > HOUR


def _replace_request(ride: Ride, request: RideEvent) -> Ride:
    # Positional arguments save keyword matching for each request.
    return Ride(
        max(ride.updated_at_ms, request.ts),
        request.ts,
        ride.completed_at,
        _get_route(request),
        ride.cancelled_at,
        _get_endpoints(request),
        request.extras,
        request.route_eta_s,
        request.request_type,
        request.current_eta_s,
    )


def _precedes_request(request: RideEvent, other_ts: int, other_endpoints: RideEndpoints) -> bool:
    """Return whether `request` is before `other_ts`. The endpoints break a tie, so the arrival order never does."""
    if request.ts != other_ts:
        return request.ts < other_ts
    endpoints = _get_endpoints(request)
    return endpoints != other_endpoints and repr(endpoints) < repr(other_endpoints)


def _get_endpoints(request: RideEvent) -> RideEndpoints:
    return (
        request.origin_lat,
        request.origin_lng,
        request.origin_zone,
        request.dest_lat,
        request.dest_lng,
        request.dest_zone,
    )


def _get_route(request: RideEvent) -> RideRoute | None:
    if request.origin_lat is None or request.dest_lat is None:
        return None
    assert request.origin_lng is not None and request.dest_lng is not None
    return request.origin_lat, request.origin_lng, request.dest_lat, request.dest_lng, request.route_eta_s
