"""The parts of a kernel that write one request's snapshot. Their parameters are rows of structured arrays."""

from math import isnan, nan
from typing import Any

from curbcast.features.eta.linear_fallback import (
    MAX_DISTANCE_M,
    FallbackFeatures,
    build_fallback_features,
    clamp_remaining_s,
    convert_route_to_distance_m,
    count_down_current_eta_s,
    predict_duration_s,
)
from curbcast.features.eta.order_array import NO_SLOT, OrderRows
from curbcast.features.fleet.state import is_stop_preferred
from curbcast.features.geo import compute_distance_m
from curbcast.schemas.kernels import Float64Array


def write_order_columns(target: Any, order: Any) -> None:
    """Copy the columns of `ORDER_LAYOUT` from `order` to `target`."""
    target["assigned_at"] = order["assigned_at"]
    target["pickup_by"] = order["pickup_by"]
    target["deliver_by"] = order["deliver_by"]
    target["picked_up_at"] = order["picked_up_at"]
    target["lat"] = order["lat"]
    target["lng"] = order["lng"]
    target["dropoff_lat"] = order["dropoff_lat"]
    target["dropoff_lng"] = order["dropoff_lng"]
    target["key_hash"] = order["key_hash"]


def write_courier_columns(snapshot: Any, trigger: Any, load: Any, orders: OrderRows) -> None:
    """Write the counts, the last stop and the location of the courier of `trigger`, whose orders `load` lists."""
    now = trigger["now"]
    snapshot["now"] = now
    snapshot["waiting_count"] = load["waiting_count"]
    snapshot["carried_count"] = load["carried_count"]
    snapshot["stop_ts"] = load["stop_ts"]
    snapshot["stop_lat"] = load["stop_lat"]
    snapshot["stop_lng"] = load["stop_lng"]
    if is_stop_preferred(load["stop_ts"], trigger["ts"], now):
        _write_position(snapshot, load["stop_ts"], load["stop_lat"], load["stop_lng"])
    else:
        _write_position(snapshot, float(trigger["ts"]), trigger["lat"], trigger["lng"])
    slot = load["first_slot"]
    while slot != NO_SLOT:
        order = orders[slot]
        # An arrival places the courier at the pickup point, until a later ping.
        if snapshot["position_ts"] < order["arrived_at"] <= now:
            _write_position(snapshot, order["arrived_at"], order["lat"], order["lng"])
        slot = order["next_slot"]


def write_motion_columns(snapshot: Any, motion: Any, has_motion: bool) -> None:
    """Write the columns that come from `motion`, which are missing unless `has_motion`."""
    snapshot["stationary_since"] = motion["arrival_ts"] if has_motion else nan
    snapshot["previous_fix_ts"] = motion["previous_ts"] if has_motion else nan
    snapshot["previous_fix_lat"] = motion["previous_lat"] if has_motion else nan
    snapshot["previous_fix_lng"] = motion["previous_lng"] if has_motion else nan


def write_fallback_estimate(snapshot: Any, order: Any, coefficients_s: Float64Array) -> FallbackFeatures:
    """Write `fallback_s` for the waiting `order`, from the courier's columns in `snapshot`, and return its features."""
    now = snapshot["now"]
    assigned_at = order["assigned_at"]
    # The pickup time that the fallback predicted at the assignment, or 0.
    first_eta_ms = order["fallback_eta_ms"]
    distance_m = nan
    last_observed_ms = assigned_at
    if not isnan(snapshot["position_ts"]):
        distance_m = compute_distance_m(snapshot["position_lat"], snapshot["position_lng"], order["lat"], order["lng"])
        distance_m = min(distance_m, MAX_DISTANCE_M)
        last_observed_ms = max(snapshot["position_ts"], assigned_at)
    # An arrival outdates the estimates that came with the assignment.
    has_arrived = order["arrived_at"] > 0
    if order["route_eta_s"] > 0 and not has_arrived:
        observed_s = (last_observed_ms - assigned_at) / 1000 if first_eta_ms > 0 else 0.0
        distance_m = convert_route_to_distance_m(order["route_eta_s"], observed_s, distance_m)
    features = build_fallback_features(
        distance_m, snapshot["waiting_count"] - 1, snapshot["carried_count"], order["pickup_by"] - now
    )
    fallback_s = predict_duration_s(coefficients_s, features, (now - last_observed_ms) / 1000)
    if order["current_eta_s"] > 0 and not has_arrived:
        fallback_s = count_down_current_eta_s(order["current_eta_s"], (now - assigned_at) / 1000, fallback_s)
    elif first_eta_ms > 0:
        fallback_s = clamp_remaining_s((first_eta_ms - now) / 1000, fallback_s)
    snapshot["fallback_s"] = fallback_s
    return features


def write_delivery_estimate(snapshot: Any, order: Any, coefficients_s: Float64Array) -> FallbackFeatures:
    """Add the time from the pickup, or from now, until the delivery of `order` to `fallback_s`. Return its features."""
    now = snapshot["now"]
    lat = order["lat"]
    lng = order["lng"]
    waiting_count = snapshot["waiting_count"]
    carried_count = snapshot["carried_count"]
    start_ms = now + snapshot["fallback_s"] * 1000
    last_observed_ms = now
    if isnan(order["picked_up_at"]):
        waiting_count -= 1
        if order["pickup_by"] > start_ms:
            start_ms = order["pickup_by"]
    else:
        carried_count -= 1
        last_observed_ms = order["picked_up_at"]
        if snapshot["position_ts"] > last_observed_ms:
            last_observed_ms = snapshot["position_ts"]
            lat = snapshot["position_lat"]
            lng = snapshot["position_lng"]
    distance_m = min(compute_distance_m(lat, lng, order["dropoff_lat"], order["dropoff_lng"]), MAX_DISTANCE_M)
    features = build_fallback_features(distance_m, waiting_count, carried_count, order["deliver_by"] - start_ms)
    snapshot["fallback_leg_s"] = predict_duration_s(coefficients_s, features, (now - last_observed_ms) / 1000)
    snapshot["fallback_s"] += snapshot["fallback_leg_s"]
    return features


def _write_position(snapshot: Any, ts: float, lat: float, lng: float) -> None:
    snapshot["position_ts"] = ts
    snapshot["position_lat"] = lat
    snapshot["position_lng"] = lng
