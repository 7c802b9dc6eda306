"""The stored row that tracks how a courier with open orders moves. It is sampled at each update of their ETAs."""

from math import isnan, nan
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from curbcast.features.geo import METERS_PER_DEGREE
from curbcast.features.state.array_table import RowLayout
from curbcast.schemas.kernels import ArrayType

# A courier is stationary while within about 60 m, by Manhattan distance, of where they arrived.
_STATIONARY_RADIUS_DEGREES = 60 / METERS_PER_DEGREE

# `updated_at_ms` is the event time of the last update.
MOTION_LAYOUT = RowLayout(
    (
        # The first fix at the current location.
        ("arrival_ts", "<f8", nan),
        ("arrival_lat", "<f8", nan),
        ("arrival_lng", "<f8", nan),
        # The location before that, with the time of the last fix there.
        ("previous_ts", "<f8", nan),
        ("previous_lat", "<f8", nan),
        ("previous_lng", "<f8", nan),
        ("last_fix_ts", "<i8", 0),
        # Whether no order was waiting at the last update.
        ("is_only_carrying", "?", False),
    )
)

type MotionRows = Annotated[NDArray[np.void], ArrayType(MOTION_LAYOUT.dtype)]


def add_motion_sample(motion: Any, timestamp_ms: int, position: Any, has_waiting_orders: bool) -> None:
    """In a kernel: record an update at `timestamp_ms` in the row `motion`, given the courier's last ping `position`.

    The row restarts when `has_waiting_orders` turns true, so a pickup's features do not depend on the delivery task.
    """
    if not motion["is_used"] or (has_waiting_orders and motion["is_only_carrying"]):
        motion["is_used"] = True
        motion["updated_at_ms"] = timestamp_ms
        motion["arrival_ts"] = nan
        motion["previous_ts"] = nan
        motion["previous_lat"] = nan
        motion["previous_lng"] = nan
        motion["last_fix_ts"] = 0
    motion["is_dirty"] = True
    motion["is_only_carrying"] = not has_waiting_orders
    motion["updated_at_ms"] = max(timestamp_ms, motion["updated_at_ms"])
    if position["ts"] <= motion["last_fix_ts"]:
        return
    is_first_fix = isnan(motion["arrival_ts"])
    distance_degrees = abs(position["lat"] - motion["arrival_lat"]) + abs(position["lng"] - motion["arrival_lng"])
    if is_first_fix or distance_degrees > _STATIONARY_RADIUS_DEGREES:
        if not is_first_fix:
            motion["previous_ts"] = motion["last_fix_ts"]
            motion["previous_lat"] = motion["arrival_lat"]
            motion["previous_lng"] = motion["arrival_lng"]
        motion["arrival_ts"] = position["ts"]
        motion["arrival_lat"] = position["lat"]
        motion["arrival_lng"] = position["lng"]
    motion["last_fix_ts"] = position["ts"]


def remove_motion(motion: Any) -> None:
    """In a kernel: remove the row `motion`, if it exists."""
    if motion["is_used"]:
        motion["is_used"] = False
        motion["is_dirty"] = True
