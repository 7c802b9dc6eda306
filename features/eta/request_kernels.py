"""The kernels that turn pings and other triggers into orders' requests. `RequestCollector` calls them.

Each stops before a trigger that needs something from Python, and returns its index: more capacity in a queue, the
local time of another quarter hour, or the context of the order in `missing_context_slot`.
"""

from math import isnan, nan
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from curbcast.features.eta.courier_motion import MotionRows, add_motion_sample, remove_motion
from curbcast.features.eta.linear_fallback import FallbackFeatures
from curbcast.features.eta.order_array import NO_SLOT, LoadRows, OrderRows
from curbcast.features.eta.request_queue import RELATED_COUNT, REQUEST_COUNT, append_request
from curbcast.features.eta.requests import RequestRows
from curbcast.features.eta.snapshot_layout import ASSIGNMENT_COLUMNS
from curbcast.features.eta.snapshot_writer import (
    write_courier_columns,
    write_delivery_estimate,
    write_fallback_estimate,
    write_motion_columns,
    write_order_columns,
)
from curbcast.features.eta.snapshots import (
    BASE_COLUMNS,
    MAX_SNAPSHOT_ORDERS,
    PROMISE,
    UPDATE,
    RelatedOrderRows,
    list_float_fields,
)
from curbcast.features.eta.triggers import (
    COURIER_MOVED,
    DELIVERY_OVERDUE,
    DROPOFF_ASSIGNED,
    LOAD_CHANGED,
    ORDER_ASSIGNED,
    ORDER_PICKED_UP,
    ORDER_PROMISED,
    PICKUP_OVERDUE,
    PING_TAG,
    TriggerRows,
)
from curbcast.features.fleet.accepted_pings import AcceptedPings
from curbcast.features.fleet.positions import PositionRows
from curbcast.schemas.kernels import ArrayType, Float64Array, Int64Array, kernel
from curbcast.schemas.settings import MINUTE
from curbcast.schemas.timestamps import QUARTER_HOUR_MS

# A timer's ETA grows with the time for which the order is overdue, so the number of its updates is logarithmic.
_OVERDUE_ETA_FRACTION = 0.5
_MIN_OVERDUE_ETA_S = 30.0
_CONTEXT_WIDTH = len(ASSIGNMENT_COLUMNS)
_PICKUP_FEATURES_INDEX = 1
_DELIVERY_FEATURES_INDEX = 5

# A row of `SNAPSHOT_LAYOUT`.
SNAPSHOT_DTYPE = np.dtype([*list_float_fields(BASE_COLUMNS), ("context", np.float64, _CONTEXT_WIDTH)])
# The one row through which a kernel and its caller communicate.
CONTROL_DTYPE = np.dtype(
    [
        # The start of a quarter hour, within which the UTC offset is constant, and its local minute of the week.
        ("quarter_hour_ms", np.int64),
        ("minute_of_week", np.int64),
        ("missing_context_slot", np.int64),
        ("predicts_pickups", np.int64),
        ("predicts_deliveries", np.int64),
        # Of the last assignment: the pickup time that the fallback predicted, and the `FallbackFeatures` of the
        # pickup and then of the delivery.
        ("assignment_result", np.float64, 9),
        # Where a snapshot is built, before it is copied to the queues.
        ("snapshot", SNAPSHOT_DTYPE),
    ]
)

type _SnapshotRows = Annotated[NDArray[np.void], ArrayType(SNAPSHOT_DTYPE)]
type _ControlRows = Annotated[NDArray[np.void], ArrayType(CONTROL_DTYPE)]
# The `rows`, `values`, `related` and `counts` of an `EtaRequestQueue`.
type _Queue = tuple[RequestRows, _SnapshotRows, RelatedOrderRows, Int64Array]


@kernel
def collect_ping_requests(
    pings: AcceptedPings,
    start: int,
    end: int,
    refresh_ms: int,
    triggers: TriggerRows,
    control: _ControlRows,
    pickup_coefficients_s: Float64Array,
    delivery_coefficients_s: Float64Array,
    motions: MotionRows,
    loads: LoadRows,
    orders: OrderRows,
    pickup_requests: RequestRows,
    pickup_snapshots: _SnapshotRows,
    pickup_related: RelatedOrderRows,
    pickup_counts: Int64Array,
    delivery_requests: RequestRows,
    delivery_snapshots: _SnapshotRows,
    delivery_related: RelatedOrderRows,
    delivery_counts: Int64Array,
) -> int:
    """Handle each of `pings[start:end]` that is `refresh_ms` after its courier's last update, using `triggers[0]`."""
    trigger = triggers[0]
    trigger["type"] = COURIER_MOVED
    trigger["tag"] = PING_TAG
    trigger["pickup_overdue_since_ms"] = 0
    trigger["delivery_overdue_since_ms"] = 0
    coefficients_s = (pickup_coefficients_s, delivery_coefficients_s)
    pickup_queue = (pickup_requests, pickup_snapshots, pickup_related, pickup_counts)
    delivery_queue = (delivery_requests, delivery_snapshots, delivery_related, delivery_counts)
    for index in range(start, end):
        ping = pings[index]
        motion = motions[ping["slot"]]
        load = loads[ping["slot"]]
        # A scheduled order can outlive its courier's motion.
        if not motion["is_used"] and _count_tracked_orders(control[0], load) == 0:
            continue
        if motion["is_used"] and ping["ts"] < motion["updated_at_ms"] + refresh_ms:
            continue
        trigger["now"] = ping["ts"]
        _copy_position(trigger, ping)
        if not _apply_trigger(trigger, control[0], coefficients_s, motion, load, orders, pickup_queue, delivery_queue):
            return index
    return end


@kernel
def collect_trigger_requests(
    positions: PositionRows,
    start: int,
    end: int,
    triggers: TriggerRows,
    control: _ControlRows,
    pickup_coefficients_s: Float64Array,
    delivery_coefficients_s: Float64Array,
    motions: MotionRows,
    loads: LoadRows,
    orders: OrderRows,
    pickup_requests: RequestRows,
    pickup_snapshots: _SnapshotRows,
    pickup_related: RelatedOrderRows,
    pickup_counts: Int64Array,
    delivery_requests: RequestRows,
    delivery_snapshots: _SnapshotRows,
    delivery_related: RelatedOrderRows,
    delivery_counts: Int64Array,
) -> int:
    """Handle `triggers[start:end]`, with each courier at their row of `positions`."""
    coefficients_s = (pickup_coefficients_s, delivery_coefficients_s)
    pickup_queue = (pickup_requests, pickup_snapshots, pickup_related, pickup_counts)
    delivery_queue = (delivery_requests, delivery_snapshots, delivery_related, delivery_counts)
    for index in range(start, end):
        trigger = triggers[index]
        motion = motions[trigger["courier_slot"]]
        load = loads[trigger["load_slot"]]
        _copy_position(trigger, positions[trigger["courier_slot"]])
        if not _apply_trigger(trigger, control[0], coefficients_s, motion, load, orders, pickup_queue, delivery_queue):
            return index
    return end


def _copy_position(trigger: Any, position: Any) -> None:
    trigger["shard"] = position["shard"]
    trigger["ts"] = position["ts"]
    trigger["lat"] = position["lat"]
    trigger["lng"] = position["lng"]


def _count_tracked_orders(control: Any, load: Any) -> int:
    """Return the number of orders in `load` for which the courier's motion is tracked."""
    order_count: int = load["waiting_count"] + (load["carried_count"] if control["predicts_deliveries"] else 0)
    return order_count


def _is_pickup_requested(control: Any, trigger: Any, order: Any) -> bool:
    is_delivery_only = ORDER_PICKED_UP <= trigger["type"] <= DELIVERY_OVERDUE
    return bool(control["predicts_pickups"]) and isnan(order["picked_up_at"]) and not is_delivery_only


def _is_delivery_requested(control: Any, order: Any) -> bool:
    return bool(control["predicts_deliveries"]) and not isnan(order["dropoff_lat"])


def _is_selected(control: Any, trigger: Any, slot: int, order: Any) -> bool:
    """Return whether `trigger` requests a prediction for `order`, which is in `slot`."""
    if not (_is_pickup_requested(control, trigger, order) or _is_delivery_requested(control, order)):
        return False
    if trigger["type"] > LOAD_CHANGED:
        return bool(slot == trigger["order_slot"])
    if trigger["type"] == LOAD_CHANGED and (slot == trigger["order_slot"] or not order["is_in_snapshot"]):
        return False
    return order["assigned_at"] <= trigger["now"] and not order["picked_up_at"] > trigger["now"]


def _has_capacity(queue: _Queue, request_count: int) -> bool:
    requests, _, related, counts = queue
    has_rows = counts[REQUEST_COUNT] + request_count <= len(requests)
    return bool(has_rows and counts[RELATED_COUNT] + request_count * MAX_SNAPSHOT_ORDERS <= len(related))


def _apply_trigger(
    trigger: Any,
    control: Any,
    coefficients_s: tuple[Float64Array, Float64Array],
    motion: Any,
    load: Any,
    orders: OrderRows,
    pickup_queue: _Queue,
    delivery_queue: _Queue,
) -> bool:
    """Append the requests of `trigger`. Return False, with nothing changed, if the caller must prepare something."""
    samples_motion = trigger["type"] <= LOAD_CHANGED
    if samples_motion and _count_tracked_orders(control, load) == 0:
        remove_motion(motion)
        return True
    now = trigger["now"]
    request_count = 0
    control["missing_context_slot"] = NO_SLOT
    slot = load["first_slot"]
    while slot != NO_SLOT:
        if _is_selected(control, trigger, slot, orders[slot]):
            request_count += 1
            if not orders[slot]["has_context"]:
                control["missing_context_slot"] = slot
                return False
        slot = orders[slot]["next_slot"]
    has_capacity = _has_capacity(pickup_queue, request_count) and _has_capacity(delivery_queue, request_count)
    if not (has_capacity and 0 <= now - control["quarter_hour_ms"] < QUARTER_HOUR_MS):
        return False

    if samples_motion:
        add_motion_sample(motion, now, trigger, load["waiting_count"] > 0)
    snapshot = control["snapshot"]
    write_courier_columns(snapshot, trigger, load, orders)
    write_motion_columns(snapshot, motion, motion["is_used"] and trigger["type"] < ORDER_ASSIGNED)
    snapshot["minute_of_week"] = control["minute_of_week"] + (now - control["quarter_hour_ms"]) // MINUTE
    pickup_coefficients_s, delivery_coefficients_s = coefficients_s
    slot = load["first_slot"]
    while slot != NO_SLOT:
        order = orders[slot]
        if _is_selected(control, trigger, slot, order):
            _write_target_order(control, trigger, order, pickup_coefficients_s)
            is_delivery_requested = _is_delivery_requested(control, order)
            if _is_pickup_requested(control, trigger, order):
                _, _, _, delivery_counts = delivery_queue
                snapshot["delivery_index"] = delivery_counts[REQUEST_COUNT] if is_delivery_requested else nan
                snapshot["overdue_since"] = trigger["pickup_overdue_since_ms"]
                _append_snapshot(pickup_queue, snapshot, trigger, trigger["type"] >= ORDER_PROMISED, slot, load, orders)
            if is_delivery_requested:
                features = write_delivery_estimate(snapshot, order, delivery_coefficients_s)
                if trigger["type"] >= ORDER_ASSIGNED:
                    _write_fallback_features(control, _DELIVERY_FEATURES_INDEX, features)
                snapshot["delivery_index"] = nan
                snapshot["overdue_since"] = trigger["delivery_overdue_since_ms"]
                is_promise = trigger["type"] >= DROPOFF_ASSIGNED
                _append_snapshot(delivery_queue, snapshot, trigger, is_promise, slot, load, orders)
        slot = order["next_slot"]
    return True


def _write_target_order(control: Any, trigger: Any, order: Any, pickup_coefficients_s: Float64Array) -> None:
    """Write the columns of `order` to the snapshot in `control`. `fallback_s` is the time until its pickup."""
    snapshot = control["snapshot"]
    write_order_columns(snapshot, order)
    snapshot["fallback_s"] = 0.0
    snapshot["fallback_leg_s"] = 0.0
    if isnan(order["picked_up_at"]):
        features = write_fallback_estimate(snapshot, order, pickup_coefficients_s)
        if trigger["type"] >= ORDER_ASSIGNED:
            _write_fallback_features(control, _PICKUP_FEATURES_INDEX, features)
            order["fallback_eta_ms"] = trigger["now"] + snapshot["fallback_s"] * 1000
    if trigger["type"] >= ORDER_ASSIGNED:
        control["assignment_result"][0] = order["fallback_eta_ms"]
    snapshot["pickup_eta_at"] = order["fallback_eta_ms"] if order["fallback_eta_ms"] > 0 else nan
    snapshot["arrived_at"] = order["arrived_at"] if 0 < order["arrived_at"] <= trigger["now"] else nan
    snapshot["eta_slot"] = order["eta_slot"]
    context = order["context"]
    snapshot_context = snapshot["context"]
    for column in range(_CONTEXT_WIDTH):
        snapshot_context[column] = context[column]


def _write_fallback_features(control: Any, start: int, features: FallbackFeatures) -> None:
    for index in range(len(features)):
        control["assignment_result"][start + index] = features[index]


def _append_snapshot(
    queue: _Queue, snapshot: Any, trigger: Any, is_promise: bool, slot: int, load: Any, orders: OrderRows
) -> None:
    """Append to `queue` the request of `trigger` for the order in `slot`, with a copy of `snapshot`."""
    requests, snapshots, related, counts = queue
    kind = PROMISE if is_promise else UPDATE
    index = append_request(requests, counts, orders[slot]["entity"], trigger["now"], trigger["shard"], kind)
    snapshots[index] = snapshot
    request = requests[index]
    _append_other_orders(request, slot, load, orders, related, counts)
    request["tag"] = trigger["tag"]
    # After an assignment or the pickup, the previous ETA was for another courier, location, deadline or estimate.
    request["has_hysteresis"] = trigger["type"] <= LOAD_CHANGED
    if DELIVERY_OVERDUE <= trigger["type"] <= PICKUP_OVERDUE:
        overdue_s = (trigger["now"] - snapshot["overdue_since"]) / 1000
        request["min_eta_s"] = max(_OVERDUE_ETA_FRACTION * overdue_s, _MIN_OVERDUE_ETA_S)
        # A timer fires only after an underestimate, so evaluating its updates would bias the calibration.
        request["is_evaluated"] = False


def _append_other_orders(
    request: Any, own_slot: int, load: Any, orders: OrderRows, related: RelatedOrderRows, counts: Int64Array
) -> None:
    """Give `request` a related row for each order of `load` that is in the snapshot, except the one in `own_slot`."""
    request["related_start"] = counts[RELATED_COUNT]
    slot = load["first_slot"]
    while slot != NO_SLOT:
        order = orders[slot]
        if slot != own_slot and order["is_in_snapshot"]:
            write_order_columns(related[counts[RELATED_COUNT]], order)
            counts[RELATED_COUNT] += 1
            request["related_count"] += 1
        slot = order["next_slot"]
