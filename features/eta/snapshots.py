"""The columns of the point-in-time snapshot of an order's request. Each is a float64, with NaN if it is missing."""

from collections.abc import Iterable
from typing import Annotated, Any

import mmh3
import numpy as np
from numpy.typing import NDArray

from curbcast.features.eta.columns import ColumnLayout
from curbcast.schemas.kernels import ArrayType

# The values of a request's `kind`.
PROMISE = 0
UPDATE = 1

# The tasks whose requests have these snapshots.
PICKUP_TASK = "pickup-eta"
DELIVERY_TASK = "delivery-eta"

# A snapshot holds at most this many of a courier's unfinished orders: the most urgent ones.
MAX_SNAPSHOT_ORDERS = 32

POSITION_COLUMNS = ("position_ts", "position_lat", "position_lng")
# The courier's last location according to order events.
STOP_COLUMNS = ("stop_ts", "stop_lat", "stop_lng")
# The courier has been near their position since `stationary_since`. This is their last fix before that.
PREVIOUS_FIX_COLUMNS = ("previous_fix_ts", "previous_fix_lat", "previous_fix_lng")
_COURIER_COLUMNS = (
    *("now", "minute_of_week", "waiting_count", "carried_count", "stationary_since"),
    *POSITION_COLUMNS,
    *STOP_COLUMNS,
    *PREVIOUS_FIX_COLUMNS,
)
# Where `LatestEtas` stores the prediction, and the value of `OrderPredictions.overdue_since_ms` that goes with it.
_RESULT_COLUMNS = ("eta_slot", "overdue_since")
# The order's arrival, the pickup time that the fallback predicted at the assignment, and the part of a delivery's
# `fallback_s` that follows the pickup. `delivery_index` is where the same trigger's delivery request is queued.
_DELIVERY_COLUMNS = ("arrived_at", "pickup_eta_at", "fallback_leg_s", "delivery_index")

# The columns of the request's own order, and of each related row, which is another order of the same courier. They are
# fields of `Order`, and the result of `hash_order_id` for `Order.key`.
ORDER_LAYOUT = ColumnLayout(
    ("assigned_at", "pickup_by", "deliver_by", "picked_up_at", "lat", "lng", "dropoff_lat", "dropoff_lng", "key_hash")
)
# The columns that precede the captured features in `SNAPSHOT_LAYOUT`.
BASE_COLUMNS = (*_COURIER_COLUMNS, *ORDER_LAYOUT.names, "fallback_s", *_RESULT_COLUMNS, *_DELIVERY_COLUMNS)

# A float64 represents every integer of this many bits exactly.
_HASH_BITS = 53


def list_float_fields(names: Iterable[str]) -> list[tuple[str, Any]]:
    """Return a float64 field of a structured dtype for each of `names`."""
    return [(name, np.float64) for name in names]


def hash_order_id(order_id: str) -> int:
    """Return a hash of `order_id`, by which training joins another order with its label."""
    return mmh3.hash64(order_id, signed=False)[0] >> (64 - _HASH_BITS)


# The first of the captured columns is the same for every set of providers.
SNAPSHOT_PREFIX_DTYPE = np.dtype(list_float_fields((*BASE_COLUMNS, "current_eta_at")))
RELATED_ORDER_DTYPE = np.dtype(list_float_fields(ORDER_LAYOUT.names))

type SnapshotPrefixRows = Annotated[NDArray[np.void], ArrayType(SNAPSHOT_PREFIX_DTYPE, is_strided=True)]
type RelatedOrderRows = Annotated[NDArray[np.void], ArrayType(RELATED_ORDER_DTYPE)]
