"""A trigger is an occasion on which some of a courier's open orders get requests."""

import struct
from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from curbcast.schemas.kernels import ArrayType

# The values of a trigger's `type`, with the orders that each selects. A selected order gets a pickup request while it
# waits, and a delivery request if it has a drop-off point.
# A ping or an arrival: every open order.
COURIER_MOVED = 0
# A change to the order in `order_slot`: the other orders in the snapshot. Those beyond the snapshot's limit are left
# to the pings, or the work would be quadratic in their number.
LOAD_CHANGED = 1
# The following types select only the order in `order_slot`, and do not sample the courier's motion. So a promise is
# the same under any `refresh`, and a timer neither delays nor changes the next update from a ping.
ORDER_PICKED_UP = 2
# A timer that requests no pickup ETA.
DELIVERY_OVERDUE = 3
PICKUP_OVERDUE = 4
# The following types are assignments.
ORDER_ASSIGNED = 5
# The first with a drop-off point, after others without one. It requests the delivery promise.
DROPOFF_ASSIGNED = 6
# It requests both promises.
ORDER_PROMISED = 7

# The `tag` of a request that a ping triggered. An event's is the hash of the event, and a timer's its due time.
PING_TAG = 0

TRIGGER_DTYPE = np.dtype(
    [
        ("type", np.int64),
        ("now", np.int64),
        ("tag", np.uint64),
        # The courier's index into the positions and the motions, and into the loads.
        ("courier_slot", np.int64),
        ("load_slot", np.int64),
        ("order_slot", np.int64),
        # For a timer: the predicted time of the last ETA that an event triggered. Otherwise 0.
        ("pickup_overdue_since_ms", np.int64),
        ("delivery_overdue_since_ms", np.int64),
        # The kernel copies these from the courier's position.
        ("shard", np.int64),
        ("ts", np.int64),
        ("lat", np.float64),
        ("lng", np.float64),
    ]
)
# Packs the fields up to `delivery_overdue_since_ms`.
TRIGGER_STRUCT = struct.Struct("<qqQqqqqq")

type TriggerRows = Annotated[NDArray[np.void], ArrayType(TRIGGER_DTYPE)]
# The values that `TRIGGER_STRUCT` packs.
type Trigger = tuple[int, int, int, int, int, int, int, int]
