"""Features that aggregate over the courier's other unfinished orders.

Over no orders, a count is 0, and a minimum or maximum is missing.
"""

from math import isnan, nan
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from curbcast.features.eta.columns import Array
from curbcast.features.eta.order_columns import OrderColumns, compute_meters_per_lng_degree, project_point
from curbcast.features.eta.provider import KernelFeatures, build_feature_dtype
from curbcast.features.eta.requests import RequestRows
from curbcast.features.eta.snapshots import RelatedOrderRows, SnapshotPrefixRows
from curbcast.schemas.kernels import ArrayType, kernel

# A waiting order is "beside" the target order if their pickups are within this distance.
_BESIDE_RADIUS_M = 150

_MINIMA = (
    *("waiting_nearest_m", "waiting_nearest_dropoff_m", "waiting_nearest_courier_m", "waiting_newest_s"),
    *("waiting_first_pickup_by_s", "waiting_first_deliver_by_s", "beside_first_deliver_by_s"),
    *("carried_nearest_m", "carried_nearest_courier_m", "carried_newest_s", "carried_first_deliver_by_s"),
    "nearest_dropoffs_m",
)
# A "way" is the detour from the courier, via the other order's next stop, to the target's pickup.
_MAXIMA = (
    *("waiting_farthest_m", "waiting_longest_way_m", "waiting_oldest_s", "waiting_last_pickup_by_s"),
    *("beside_last_pickup_by_s", "beside_oldest_s", "carried_farthest_m", "carried_longest_way_m"),
)
_COUNTS = ("orders_beside", "orders_nearer", "orders_older", "orders_due_sooner", "orders_to_deliver_sooner")
_FEATURE_DTYPE = build_feature_dtype(*_MINIMA, *_MAXIMA, *_COUNTS)
_EMPTY_FEATURES = np.array([(nan,) * len(_MINIMA + _MAXIMA) + (0,) * len(_COUNTS)], _FEATURE_DTYPE)


def _select_min(current: float, value: float) -> float:
    """Return the lesser of `current` and `value`, ignoring a NaN."""
    return value if value < current or isnan(current) else current


def _select_max(current: float, value: float) -> float:
    """Return the greater of `current` and `value`, ignoring a NaN."""
    return value if value > current or isnan(current) else current


def _add_waiting_order(row: Any, other: Any, snapshot: Any, pickup_m: float, courier_m: float) -> None:
    """Add `other` to `row`. Its pickup is `pickup_m` from that of `snapshot`, and `courier_m` from the courier."""
    age_s = (snapshot["now"] - other["assigned_at"]) / 1000
    pickup_by_s = (other["pickup_by"] - snapshot["now"]) / 1000
    deliver_by_s = (other["deliver_by"] - snapshot["now"]) / 1000
    row["waiting_nearest_m"] = _select_min(row["waiting_nearest_m"], pickup_m)
    row["waiting_farthest_m"] = _select_max(row["waiting_farthest_m"], pickup_m)
    row["waiting_nearest_courier_m"] = _select_min(row["waiting_nearest_courier_m"], courier_m)
    row["waiting_longest_way_m"] = _select_max(row["waiting_longest_way_m"], courier_m + pickup_m)
    row["waiting_newest_s"] = _select_min(row["waiting_newest_s"], age_s)
    row["waiting_oldest_s"] = _select_max(row["waiting_oldest_s"], age_s)
    row["waiting_first_pickup_by_s"] = _select_min(row["waiting_first_pickup_by_s"], pickup_by_s)
    row["waiting_last_pickup_by_s"] = _select_max(row["waiting_last_pickup_by_s"], pickup_by_s)
    row["waiting_first_deliver_by_s"] = _select_min(row["waiting_first_deliver_by_s"], deliver_by_s)
    row["orders_older"] += other["assigned_at"] < snapshot["assigned_at"]
    row["orders_due_sooner"] += other["pickup_by"] < snapshot["pickup_by"]
    if pickup_m < _BESIDE_RADIUS_M:
        row["beside_first_deliver_by_s"] = _select_min(row["beside_first_deliver_by_s"], deliver_by_s)
        row["beside_last_pickup_by_s"] = _select_max(row["beside_last_pickup_by_s"], pickup_by_s)
        row["beside_oldest_s"] = _select_max(row["beside_oldest_s"], age_s)
        row["orders_beside"] += 1


def _add_carried_order(row: Any, other: Any, snapshot: Any, dropoff_m: float, courier_m: float) -> None:
    """Add `other` to `row`. Its drop-off is `dropoff_m` from the pickup of `snapshot`, `courier_m` from the courier."""
    carried_s = (snapshot["now"] - other["picked_up_at"]) / 1000
    deliver_by_s = (other["deliver_by"] - snapshot["now"]) / 1000
    row["carried_nearest_m"] = _select_min(row["carried_nearest_m"], dropoff_m)
    row["carried_farthest_m"] = _select_max(row["carried_farthest_m"], dropoff_m)
    row["carried_nearest_courier_m"] = _select_min(row["carried_nearest_courier_m"], courier_m)
    row["carried_longest_way_m"] = _select_max(row["carried_longest_way_m"], courier_m + dropoff_m)
    row["carried_newest_s"] = _select_min(row["carried_newest_s"], carried_s)
    row["carried_first_deliver_by_s"] = _select_min(row["carried_first_deliver_by_s"], deliver_by_s)


@kernel
def _aggregate_orders(
    requests: RequestRows,
    snapshots: SnapshotPrefixRows,
    other_orders: RelatedOrderRows,
    features: Annotated[NDArray[np.void], ArrayType(_FEATURE_DTYPE)],
) -> None:
    for index in range(len(features)):
        features[index] = _EMPTY_FEATURES[0]
        row = features[index]
        snapshot = snapshots[index]
        # The origin of every offset is the target's pickup.
        scale = compute_meters_per_lng_degree(snapshot["lat"])
        courier_offset_m = project_point(snapshot["position_lat"], snapshot["position_lng"], snapshot, scale)
        target_dropoff_offset_m = project_point(snapshot["dropoff_lat"], snapshot["dropoff_lng"], snapshot, scale)
        start = requests[index]["related_start"]
        for other_index in range(start, start + requests[index]["related_count"]):
            other = other_orders[other_index]
            dropoff_offset_m = project_point(other["dropoff_lat"], other["dropoff_lng"], snapshot, scale)
            dropoff_m = abs(dropoff_offset_m)
            if isnan(other["picked_up_at"]):
                pickup_offset_m = project_point(other["lat"], other["lng"], snapshot, scale)
                courier_m = abs(pickup_offset_m - courier_offset_m)
                _add_waiting_order(row, other, snapshot, abs(pickup_offset_m), courier_m)
                row["waiting_nearest_dropoff_m"] = _select_min(row["waiting_nearest_dropoff_m"], dropoff_m)
            else:
                courier_m = abs(dropoff_offset_m - courier_offset_m)
                _add_carried_order(row, other, snapshot, dropoff_m, courier_m)
            between_dropoffs_m = abs(dropoff_offset_m - target_dropoff_offset_m)
            row["nearest_dropoffs_m"] = _select_min(row["nearest_dropoffs_m"], between_dropoffs_m)
            row["orders_nearer"] += courier_m < abs(courier_offset_m)
            row["orders_to_deliver_sooner"] += other["deliver_by"] < snapshot["deliver_by"]


def _write_features(batch: OrderColumns, features: Array) -> None:
    _aggregate_orders(batch.request_rows, batch.snapshots, batch.other_orders, features)


PROVIDERS = [KernelFeatures(_FEATURE_DTYPE, _write_features)]
