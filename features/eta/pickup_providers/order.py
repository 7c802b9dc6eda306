"""Features of the order and its courier. Times are relative to the request, so a missed deadline is negative."""

from math import isnan, nan
from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from curbcast.features.eta.order_columns import OrderColumns, compute_meters_per_lng_degree, project_point
from curbcast.features.eta.provider import KernelFeatures, build_feature_dtype
from curbcast.features.eta.snapshots import SnapshotPrefixRows
from curbcast.schemas.kernels import ArrayType, kernel
from curbcast.schemas.settings import DAY, MINUTE

_MINUTES_PER_DAY = DAY // MINUTE
# A customer books a round time such as 12:15:00, which a computed deadline rarely is.
_BOOKING_SLOT_MS = 5 * MINUTE

_FEATURE_DTYPE = build_feature_dtype(
    *("elapsed_s", "pickup_by_s", "deliver_by_s", "deadline_gap_s", "booked", "whole_minutes_gap", "current_eta_s"),
    *("distance_m", "trip_m", "position_age_s", "stop_age_s", "from_stop_m", "still_s", "closing_mps"),
    *("open_orders", "carried_orders", "hour", "weekday", "lat", "lng", "courier_lat", "courier_lng"),
)


def _is_multiple(value: float, unit: int) -> float:
    """Return 1 if `value` is a multiple of `unit`, 0 if it is not, and NaN if it is NaN."""
    quotient = value / unit
    indicator: float = 1 - np.ceil(quotient - np.floor(quotient))
    return indicator


@kernel
def _write_features(
    snapshots: SnapshotPrefixRows, features: Annotated[NDArray[np.void], ArrayType(_FEATURE_DTYPE)]
) -> None:
    for index in range(len(features)):
        snapshot = snapshots[index]
        row = features[index]
        now = snapshot["now"]
        pickup_by = snapshot["pickup_by"]
        deliver_by = snapshot["deliver_by"]
        row["elapsed_s"] = (now - snapshot["assigned_at"]) / 1000
        # Only a delivery is requested for an order that has been picked up.
        is_waiting = isnan(snapshot["picked_up_at"])
        row["pickup_by_s"] = (pickup_by - now) / 1000 if is_waiting else nan
        row["deliver_by_s"] = (deliver_by - now) / 1000
        row["deadline_gap_s"] = (deliver_by - pickup_by) / 1000
        row["booked"] = _is_multiple(np.fmax(pickup_by, deliver_by), _BOOKING_SLOT_MS)
        row["whole_minutes_gap"] = _is_multiple(deliver_by - pickup_by, MINUTE)
        row["current_eta_s"] = (snapshot["current_eta_at"] - now) / 1000 if is_waiting else nan

        scale = compute_meters_per_lng_degree(snapshot["lat"])
        position_m = project_point(snapshot["position_lat"], snapshot["position_lng"], snapshot, scale)
        stop_m = project_point(snapshot["stop_lat"], snapshot["stop_lng"], snapshot, scale)
        previous_fix_m = project_point(snapshot["previous_fix_lat"], snapshot["previous_fix_lng"], snapshot, scale)
        distance_m = abs(position_m)
        position_ms = snapshot["position_ts"]
        row["distance_m"] = distance_m
        row["trip_m"] = abs(project_point(snapshot["dropoff_lat"], snapshot["dropoff_lng"], snapshot, scale))
        row["position_age_s"] = (now - position_ms) / 1000
        row["stop_age_s"] = (now - snapshot["stop_ts"]) / 1000
        row["from_stop_m"] = abs(position_m - stop_m)
        row["still_s"] = (position_ms - snapshot["stationary_since"]) / 1000
        # The speed at which the courier approached the pickup since their previous location.
        approach_s = (position_ms - snapshot["previous_fix_ts"]) / 1000
        row["closing_mps"] = (abs(previous_fix_m) - distance_m) / max(approach_s, 1.0)

        row["open_orders"] = snapshot["waiting_count"] - (1 if is_waiting else 0)
        row["carried_orders"] = snapshot["carried_count"] - (0 if is_waiting else 1)
        minute_of_week = int(snapshot["minute_of_week"])
        row["hour"] = minute_of_week % _MINUTES_PER_DAY / 60
        row["weekday"] = minute_of_week // _MINUTES_PER_DAY
        row["lat"] = snapshot["lat"]
        row["lng"] = snapshot["lng"]
        row["courier_lat"] = snapshot["position_lat"]
        row["courier_lng"] = snapshot["position_lng"]


PROVIDERS = [
    KernelFeatures[OrderColumns](_FEATURE_DTYPE, lambda batch, features: _write_features(batch.snapshots, features))
]
