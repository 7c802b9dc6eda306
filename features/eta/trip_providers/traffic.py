"""Live traffic features: the slowdowns of completed trips, and the changes in couriers' speed."""

from functools import partial
from typing import NamedTuple

from curbcast.features.eta.provider import CapturedFeatures
from curbcast.features.eta.trip_snapshots import TripRequest
from curbcast.features.traffic.courier_speeds import CITYWIDE_KEY, get_grid_cell
from curbcast.features.traffic.trip_slowdowns import TrafficFeatures


class TrafficValues(NamedTuple):
    """A `city_` slowdown is relative to the estimate from the distance, and a `router_` one to `route_eta_s`."""

    city_slowdown_15m: float
    city_slowdown_1h: float
    city_slowdown_6h: float
    city_slowdown_usual: float
    city_evidence: float
    router_slowdown_15m: float
    router_slowdown_1h: float
    router_slowdown_6h: float
    router_slowdown_usual: float
    router_evidence: float
    origin_slowdown_1h: float
    origin_slowdown_usual: float
    dest_slowdown_1h: float
    dest_slowdown_usual: float
    city_speed_change: float
    origin_speed_change: float
    dest_speed_change: float


def _read_features(traffic: TrafficFeatures, trip: TripRequest, timestamp_ms: int) -> TrafficValues:
    origin_cell = get_grid_cell(trip.origin_lat, trip.origin_lng)
    dest_cell = get_grid_cell(trip.dest_lat, trip.dest_lng)
    get_log_speed_ratio = traffic.speeds.get_log_speed_ratio
    slowdowns = traffic.get_trip_slowdowns(origin_cell, dest_cell, timestamp_ms, bool(trip.event.route_eta_s))
    speed_changes = (
        get_log_speed_ratio(CITYWIDE_KEY, timestamp_ms),
        get_log_speed_ratio(origin_cell, timestamp_ms),
        get_log_speed_ratio(dest_cell, timestamp_ms),
    )
    return TrafficValues._make(slowdowns + speed_changes)


PROVIDERS = [
    CapturedFeatures(
        TrafficValues,
        lambda context: partial(_read_features, context.get_operator(TrafficFeatures)),
        couples_rides=False,
    )
]
