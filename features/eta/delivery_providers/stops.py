"""Features of the courier's other stops, from two guesses at their route up to the order's drop-off.

On the `nearest` route, the courier always goes to the nearest possible stop. On the `due` route they do the same, but
serve only the orders that are due no later, and deliver this one last. Without deadlines, the older order is due first.
"""

from math import inf, isnan
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from curbcast.features.eta.columns import Array
from curbcast.features.eta.order_columns import OrderColumns, compute_meters_per_lng_degree, project_point
from curbcast.features.eta.provider import KernelFeatures, build_feature_dtype
from curbcast.features.eta.requests import RequestRows
from curbcast.features.eta.snapshots import MAX_SNAPSHOT_ORDERS, RelatedOrderRows, SnapshotPrefixRows
from curbcast.schemas.kernels import ArrayType, Int64Array, kernel

_FEATURE_DTYPE = build_feature_dtype(
    *("nearest_route_m", "nearest_route_stops", "due_route_m", "due_route_stops", "shorter_trips")
)
# The indexes of an order's stops. The last means that none is left.
_PICKUP = 0
_DROPOFF = 1
_FINISHED = 2


def _follow_route(
    stops_m: Any, next_stops: Any, order_count: int, start_m: complex, is_last: bool
) -> tuple[float, int]:
    """Return the metres, and the number of stops, from `start_m` to the drop-off of the order with index 0.

    `stops_m` has each order's points, and `next_stops` the index of its next one, which this advances. With
    `is_last`, that drop-off follows every other stop.
    """
    position_m = start_m
    route_m = 0.0
    stop_count = 0
    while next_stops[0] != _FINISHED:
        nearest_index = 0
        nearest_m = inf
        for index in range(order_count):
            stop = next_stops[index]
            if stop == _FINISHED or (is_last and index == 0 and stop == _DROPOFF):
                continue
            # NaN, for an order without a drop-off point, is never nearer.
            distance_m = abs(stops_m[index, stop] - position_m)
            if distance_m < nearest_m:
                nearest_index = index
                nearest_m = distance_m
        stop_m = stops_m[nearest_index, next_stops[nearest_index]]
        route_m += abs(stop_m - position_m)
        position_m = stop_m
        next_stops[nearest_index] += 1
        stop_count += 1
    return route_m, stop_count


def _write_stops(stops_m: Any, order: Any, snapshot: Any, scale: float) -> int:
    """Write the offsets of the points of `order` from the pickup of `snapshot`, and return its next stop."""
    stops_m[_PICKUP] = project_point(order["lat"], order["lng"], snapshot, scale)
    stops_m[_DROPOFF] = project_point(order["dropoff_lat"], order["dropoff_lng"], snapshot, scale)
    return _PICKUP if isnan(order["picked_up_at"]) else _DROPOFF


def _is_due_later(other: Any, snapshot: Any) -> bool:
    if isnan(other["deliver_by"]) or isnan(snapshot["deliver_by"]):
        return bool(other["assigned_at"] > snapshot["assigned_at"])
    return bool(other["deliver_by"] > snapshot["deliver_by"])


@kernel
def _write_route_features(
    requests: RequestRows,
    snapshots: SnapshotPrefixRows,
    other_orders: RelatedOrderRows,
    features: Annotated[NDArray[np.void], ArrayType(_FEATURE_DTYPE)],
    stops_m: Annotated[NDArray[np.complex128], ArrayType(np.complex128, ndim=2)],
    nearest_stops: Int64Array,
    due_stops: Int64Array,
) -> None:
    """`stops_m`, `nearest_stops` and `due_stops` are scratch space, with a row for each order of a snapshot."""
    for index in range(len(features)):
        snapshot = snapshots[index]
        row = features[index]
        scale = compute_meters_per_lng_degree(snapshot["lat"])
        nearest_stops[0] = _write_stops(stops_m[0], snapshot, snapshot, scale)
        due_stops[0] = nearest_stops[0]
        order_count = requests[index]["related_count"] + 1
        row["shorter_trips"] = 0
        for order_index in range(1, order_count):
            other = other_orders[requests[index]["related_start"] + order_index - 1]
            nearest_stops[order_index] = _write_stops(stops_m[order_index], other, snapshot, scale)
            due_stops[order_index] = _FINISHED if _is_due_later(other, snapshot) else nearest_stops[order_index]
            row["shorter_trips"] += abs(stops_m[order_index, _DROPOFF]) < abs(stops_m[0, _DROPOFF])
        # Without a position, the route starts at the pickup.
        start_m = 0j
        if not isnan(snapshot["position_lat"]):
            start_m = project_point(snapshot["position_lat"], snapshot["position_lng"], snapshot, scale)
        route_m, stop_count = _follow_route(stops_m, nearest_stops, order_count, start_m, False)
        row["nearest_route_m"] = route_m
        row["nearest_route_stops"] = stop_count
        route_m, stop_count = _follow_route(stops_m, due_stops, order_count, start_m, True)
        row["due_route_m"] = route_m
        row["due_route_stops"] = stop_count


def _write_features(batch: OrderColumns, features: Array) -> None:
    stops_m = np.empty((MAX_SNAPSHOT_ORDERS + 1, _FINISHED), np.complex128)
    nearest_stops = np.empty(MAX_SNAPSHOT_ORDERS + 1, np.int64)
    due_stops = np.empty(MAX_SNAPSHOT_ORDERS + 1, np.int64)
    _write_route_features(
        batch.request_rows, batch.snapshots, batch.other_orders, features, stops_m, nearest_stops, due_stops
    )


PROVIDERS = [KernelFeatures(_FEATURE_DTYPE, _write_features)]
