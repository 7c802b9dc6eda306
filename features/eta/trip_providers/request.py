"""Features of the ride request itself."""

from functools import partial
from math import nan
from typing import NamedTuple

import mmh3

from curbcast.features.calendar import LocalCalendar
from curbcast.features.eta.provider import CapturedFeatures
from curbcast.features.eta.trip_snapshots import TripRequest
from curbcast.features.geo import compute_distance_m
from curbcast.features.traffic.trip_slowdowns import estimate_trip_duration_s

# A float32 represents every integer up to this exactly.
_MAX_TYPE_CODE = 2**24 - 1


class RequestValues(NamedTuple):
    origin_lat: float
    origin_lng: float
    dest_lat: float
    dest_lng: float
    distance_m: float
    minute_of_week: float
    request_type: float
    distance_eta_s: float
    route_eta_s: float
    current_eta_s: float


def _read_features(calendar: LocalCalendar, trip: TripRequest, timestamp_ms: int) -> RequestValues:
    event = trip.event
    distance_m = compute_distance_m(trip.origin_lat, trip.origin_lng, trip.dest_lat, trip.dest_lng)
    # Positional arguments save keyword matching for each request.
    return RequestValues(
        trip.origin_lat,
        trip.origin_lng,
        trip.dest_lat,
        trip.dest_lng,
        distance_m,
        calendar.get_minute_of_week(timestamp_ms),
        _hash_request_type(event.request_type),
        estimate_trip_duration_s(distance_m),
        # A router that returns 0 has found no route.
        event.route_eta_s or nan,
        nan if event.current_eta_s is None else event.current_eta_s,
    )


def _hash_request_type(request_type: str | None) -> int:
    """Return a positive code for `request_type`, or 0 for None."""
    return 0 if request_type is None else mmh3.hash(request_type.encode(errors="replace")) % _MAX_TYPE_CODE + 1


PROVIDERS = [
    CapturedFeatures(RequestValues, lambda context: partial(_read_features, context.calendar), couples_rides=False)
]
