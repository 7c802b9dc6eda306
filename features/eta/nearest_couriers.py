"""Finds the owned couriers who are nearest to a point, by one scan of their positions."""

from heapq import nsmallest
from math import inf, sqrt

import numpy as np

from curbcast.features.eta.order_array import LoadRows
from curbcast.features.fleet.positions import PositionRows, PositionTable
from curbcast.features.fleet.state import MAX_PING_AGE_MS, is_stop_preferred
from curbcast.features.geo import METERS_PER_DEGREE, RADIANS_PER_DEGREE
from curbcast.schemas.kernels import Float64Array, kernel


def find_nearest_couriers(
    positions: PositionTable, loads: LoadRows, lat: float, lng: float, now_ms: int, count: int
) -> dict[str, float]:
    """Return the `count` nearest couriers' meters from (`lat`, `lng`), by id, nearest first.

    A courier is at their last ping, or at the last stop in `loads` as `is_stop_preferred` decides. One whose location
    is `MAX_PING_AGE_MS` old at `now_ms` is left out.
    """
    squares = np.empty(len(positions.keys))
    _write_squared_distances(positions.rows, loads, lat, lng, now_ms, squares)
    limit = np.partition(squares, count - 1)[count - 1] if len(squares) > count else inf
    # Slots differ after a restart, so all ties at the limit are kept, and the id breaks them.
    slots = np.flatnonzero(squares <= limit if limit < inf else squares < inf)
    nearest = nsmallest(
        count, zip(squares[slots].tolist(), map(positions.keys.__getitem__, slots.tolist()), strict=True)
    )
    return {courier_id: sqrt(square) * METERS_PER_DEGREE for square, courier_id in nearest}


@kernel
def _write_squared_distances(
    positions: PositionRows, loads: LoadRows, lat: float, lng: float, now_ms: int, squares: Float64Array
) -> None:
    """Write each slot's squared distance in degrees of latitude, or infinity if it has no recent location."""
    lng_scale = np.cos(lat * RADIANS_PER_DEGREE)
    min_ts = now_ms - MAX_PING_AGE_MS
    for slot in range(len(squares)):
        position = positions[slot]
        is_recent = position["ts"] > min_ts
        courier_lat = position["lat"]
        courier_lng = position["lng"]
        # Most couriers have a recent ping, and the scan then need not read their loads.
        if not is_recent and is_stop_preferred(loads[slot]["stop_ts"], position["ts"], now_ms):
            is_recent = loads[slot]["stop_ts"] > min_ts
            courier_lat = loads[slot]["stop_lat"]
            courier_lng = loads[slot]["stop_lng"]
        lng_offset = abs(courier_lng - lng)
        east = min(lng_offset, 360 - lng_offset) * lng_scale
        north = courier_lat - lat
        squares[slot] = east * east + north * north if is_recent and position["is_used"] else inf
