"""`OrderArray`: copies of open orders that kernels read, linked into one list for each courier."""

import struct
from collections.abc import Sequence
from math import nan
from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from curbcast.features.eta.columns import extend_array
from curbcast.features.eta.snapshot_layout import ASSIGNMENT_COLUMNS
from curbcast.features.eta.snapshots import MAX_SNAPSHOT_ORDERS, ORDER_LAYOUT, list_float_fields
from curbcast.features.fleet.rows import Courier, Order
from curbcast.schemas.kernels import ArrayType

NO_SLOT = -1

_INITIAL_CAPACITY = 64
_MISSING_STOP = (nan, nan, nan)

# The columns that `write_order` packs. Those after `ORDER_LAYOUT` are 0 if they are missing.
_ORDER_COLUMNS = (*ORDER_LAYOUT.names, "arrived_at", "route_eta_s", "current_eta_s")
ORDER_DTYPE = np.dtype(
    [
        *list_float_fields(_ORDER_COLUMNS),
        ("entity", np.int32),
        ("eta_slot", np.int32),
        # From `write_context`. `context` holds `ASSIGNMENT_COLUMNS`.
        ("fallback_eta_ms", np.float64),
        ("context", np.float64, len(ASSIGNMENT_COLUMNS)),
        ("has_context", np.bool_),
        # From `write_load`.
        ("next_slot", np.int32),
        ("is_in_snapshot", np.bool_),
    ]
)
_ROW_SIZE = ORDER_DTYPE.itemsize
_pack_order = struct.Struct(f"<{len(_ORDER_COLUMNS)}dii").pack_into
_pack_context = struct.Struct(f"<d{ORDER_DTYPE['context'].itemsize}s?").pack_into
_pack_link = struct.Struct("<i?").pack_into
_FIELD_OFFSETS = {name: field[1] for name, field in (ORDER_DTYPE.fields or {}).items()}
_CONTEXT_OFFSET = _FIELD_OFFSETS["fallback_eta_ms"]
_LINK_OFFSET = _FIELD_OFFSETS["next_slot"]

# A courier's load: the head of the list of their open orders, and their last location according to order events.
LOAD_DTYPE = np.dtype(
    [
        ("first_slot", np.int32),
        ("waiting_count", np.int32),
        ("carried_count", np.int32),
        *list_float_fields(("stop_ts", "stop_lat", "stop_lng")),
    ]
)
EMPTY_LOAD = np.array((NO_SLOT, 0, 0, *_MISSING_STOP), LOAD_DTYPE)
_LOAD_SIZE = LOAD_DTYPE.itemsize
_pack_load = struct.Struct("<iiiddd").pack_into

type OrderRows = Annotated[NDArray[np.void], ArrayType(ORDER_DTYPE)]
type LoadRows = Annotated[NDArray[np.void], ArrayType(LOAD_DTYPE)]


class OrderArray:
    """The caller chooses each order's slot, which indexes `rows`. `reserve_slots` may replace `rows`."""

    def __init__(self) -> None:
        self._set_rows(np.zeros(_INITIAL_CAPACITY, ORDER_DTYPE))

    def reserve_slots(self, slot_count: int) -> None:
        """Ensure that `rows` has at least `slot_count` rows."""
        if slot_count > len(self.rows):
            self._set_rows(extend_array(self.rows, 2 * slot_count))

    def write_order(self, slot: int, order: Order, key_hash: int, entity: int, eta_slot: int) -> None:
        """Copy `order` to `slot`. Its requests refer to the queue's `entity`, and to `eta_slot` of `LatestEtas`."""
        has_dropoff = order.dropoff_lat is not None
        _pack_order(
            self._memory,
            slot * _ROW_SIZE,
            order.assigned_at,
            order.pickup_by or nan,
            order.deliver_by or nan,
            order.picked_up_at or nan,
            order.lat,
            order.lng,
            order.dropoff_lat if has_dropoff else nan,
            order.dropoff_lng if has_dropoff else nan,
            key_hash,
            order.arrived_at or 0,
            order.route_eta_s or 0,
            order.current_eta_s or 0,
            entity,
            eta_slot,
        )

    def write_context(self, slot: int, packed_values: bytes, fallback_eta_ms: float = 0) -> None:
        """Copy the fields of an `AssignmentContext` to `slot`. Empty `packed_values` mean that the order has none."""
        _pack_context(self._memory, slot * _ROW_SIZE + _CONTEXT_OFFSET, fallback_eta_ms, packed_values, packed_values)

    def write_load(
        self, loads: LoadRows, load_slot: int, slots: Sequence[int], orders: Sequence[Order], courier: Courier | None
    ) -> None:
        """Link `slots`, which hold all the open `orders` of `courier`, and write `loads[load_slot]`."""
        index = len(orders)
        omitted_ids = _find_omitted_ids(orders) if index > MAX_SNAPSHOT_ORDERS else ()
        next_slot = NO_SLOT
        carried_count = 0
        while index:
            index -= 1
            order = orders[index]
            is_in_snapshot = order.order_id not in omitted_ids
            _pack_link(self._memory, slots[index] * _ROW_SIZE + _LINK_OFFSET, next_slot, is_in_snapshot)
            next_slot = slots[index]
            if order.picked_up_at:
                carried_count += 1
        stop_ms, lat, lng = (courier and courier.last_stop) or _MISSING_STOP
        waiting_count = len(orders) - carried_count
        _pack_load(loads, load_slot * _LOAD_SIZE, next_slot, waiting_count, carried_count, stop_ms, lat, lng)

    def _set_rows(self, rows: OrderRows) -> None:
        self.rows = rows
        self._memory = rows.view(np.uint8).data


def _find_omitted_ids(orders: Sequence[Order]) -> set[str]:
    """Return the ids of those of `orders` that are not among the `MAX_SNAPSHOT_ORDERS` most urgent."""
    return {order.order_id for order in sorted(orders, key=_get_urgency_key)[MAX_SNAPSHOT_ORDERS:]}


def _get_urgency_key(order: Order) -> tuple[int, str]:
    deadline = order.deliver_by if order.picked_up_at else order.pickup_by
    return deadline or order.assigned_at, order.order_id
