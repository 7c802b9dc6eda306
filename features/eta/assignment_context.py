"""`AssignmentContext`: the stored row that carries an order's captured features from its assignment to its updates."""

import struct
from collections.abc import Sequence
from math import nan

from msgspec import Struct

from curbcast.features.eta.linear_fallback import FallbackFeatures
from curbcast.features.eta.snapshot_layout import ASSIGNMENT_COLUMNS
from curbcast.features.fleet.rows import Order

CURRENT_COLUMN_NAMES = ",".join(ASSIGNMENT_COLUMNS)
# Rows of state format 1 do not name their columns, and hold these. Never edit this list.
_FORMAT_1_COLUMN_NAMES = (
    "current_eta_at,poi_code,place_slowness,place_late_s,block_slowness,block_late_s,district_slowness,"
    "district_late_s,courier_slowness,courier_late_s,place_pickups,block_pickups,courier_pickups,city_slowness,"
    "poi_type_slowness,parking_arrivals,parking_extra_s,parking_walk_m,trips_slowdown,trips_slowdown_near,"
    "speed_change,speed_change_near,requests_near"
)
_pack_values = struct.Struct(f"<{len(ASSIGNMENT_COLUMNS)}d").pack


class AssignmentContext(Struct, array_like=True, frozen=True, gc=False):
    """What was known at an open order's latest assignment. The row is stored by position."""

    shard: int
    updated_at_ms: int
    # One little-endian float64 for each of `column_names`. Read it with `get_context_features`.
    packed_values: bytes
    # The pickup time that the fallback predicted.
    fallback_eta_ms: float = 0
    # The fallback's inputs for the promise, on which it is trained at the pickup.
    fallback_features: FallbackFeatures | None = None
    # Comma-separated. Each row names its own columns, so it stays readable when the set of features changes.
    column_names: str = _FORMAT_1_COLUMN_NAMES
    # The inputs of the delivery's fallback for the promise, on which it is trained at the delivery.
    delivery_fallback_features: FallbackFeatures | None = None

    def get_context_features(self) -> bytes:
        """Return the packed values of the current `ASSIGNMENT_COLUMNS`, with NaN for a column that the row lacks."""
        if self.column_names == CURRENT_COLUMN_NAMES:
            return self.packed_values
        names = self.column_names.split(",")
        stored_values = dict(zip(names, struct.unpack(f"<{len(names)}d", self.packed_values), strict=True))
        return _pack_values(*[stored_values.get(name, nan) for name in ASSIGNMENT_COLUMNS])


def pack_context_features(order: Order, captured_values: Sequence[float]) -> bytes:
    """Pack `ASSIGNMENT_COLUMNS` for `order`, given the pickup's and then the delivery's `captured_values`."""
    current_eta_at = nan if order.current_eta_s is None else order.assigned_at + order.current_eta_s * 1000
    return _pack_values(current_eta_at, *captured_values)
