"""The rules of the order lifecycle: pure functions that fold an order id's events, in event-time order, into state."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from curbcast.features.fleet.rows import Order, OrderHistoryEntry
from curbcast.schemas.events import RESEND_WINDOW_MS, OrderEvent
from curbcast.schemas.settings import DAY

type AnyOrderEvent = OrderEvent | OrderHistoryEntry

# A deadline further than this after the assignment is a placeholder, such as 9999-12-31, and does not extend retention.
MAX_DEADLINE_LEAD_MS = 366 * DAY


class OrderUse(Struct, gc=False):
    """One of the orders that share an id. Its events are `history[start_index:end_index]`."""

    order: Order
    start_index: int
    end_index: int
    # None while only outcomes are known.
    first_assignment: OrderHistoryEntry | None = None
    resend_count: int = 0


def fold_history(
    order_id: str, history: Sequence[OrderHistoryEntry], first_reuse_count: int, ttl_ms: int
) -> list[OrderUse]:
    """Return the orders that the sorted `history` of `order_id` describes, numbered from `first_reuse_count`.

    An order that has been inactive for `ttl_ms` has expired, so a later assignment starts a new one.
    """
    use = OrderUse(Order(order_id, 0, reuse_count=first_reuse_count), 0, 0)
    uses = [use]
    holder_ids: set[str | None] = set()
    for index, entry in enumerate(history):
        order = use.order
        if entry.type != "assigned":
            use.order = _apply_non_assignment(order, entry, holder_ids)
            use.end_index = index + 1
            continue
        finished_at = _get_finish_time(order, entry)
        has_expired = index > 0 and entry.ts > get_retention_start_ms(order, history[index - 1].ts) + ttl_ms
        if has_expired or (finished_at and entry.ts > finished_at + RESEND_WINDOW_MS):
            # Outcomes that expired without an assignment do not count as an order.
            start_index = uses.pop().start_index if has_expired and not order.courier_id else index
            order = Order(order_id, 0, reuse_count=first_reuse_count + len(uses))
            use = OrderUse(order, start_index, index)
            uses.append(use)
            holder_ids.clear()
            finished_at = None
        use.end_index = index + 1
        if finished_at and order.courier_id and order.status != "cancelled":
            use.resend_count += 1
            continue
        use.order = apply_assignment(order, entry)
        use.first_assignment = use.first_assignment or entry
        holder_ids.add(entry.courier_id)
    return uses


def apply_assignment(order: Order, event: AnyOrderEvent) -> Order:
    """Return `order` after the assignment `event`, which reopens an order that was cancelled or unassigned."""
    assert event.courier_id is not None and event.lat is not None and event.lng is not None
    if released_at := order.cancelled_at or order.unassigned_at:
        order = replace(order, cancelled_at=None, unassigned_at=None, arrived_at=None, arrived_by=None)
        if order.picked_up_at and order.picked_up_at <= released_at and not order.delivered_at:
            order = replace(order, picked_up_at=None, picked_up_by=None)
    elif order.arrived_at and (order.courier_id, order.lat, order.lng) != (event.courier_id, event.lat, event.lng):
        order = replace(order, arrived_at=None, arrived_by=None)
    return copy_with_assignment(order, event)


def copy_with_assignment(order: Order, event: AnyOrderEvent) -> Order:
    """Return a row with the outcomes of `order`, and the courier, points, deadlines and ETAs of `event`."""
    return replace(
        order,
        courier_id=event.courier_id,
        first_assigned_at=order.first_assigned_at or event.ts,
        assigned_at=event.ts,
        lat=event.lat,
        lng=event.lng,
        pickup_by=event.pickup_by,
        dropoff_lat=event.dropoff_lat,
        dropoff_lng=event.dropoff_lng,
        deliver_by=event.deliver_by,
        poi_type=event.poi_type,
        place_id=event.place_id,
        current_eta_s=event.current_eta_s,
        route_eta_s=event.route_eta_s,
        extras=event.extras,
    )


def apply_progress(order: Order, event: AnyOrderEvent) -> Order:
    """Return `order` after an `arrived`, `picked_up` or `delivered` event, or `order` itself if that has no effect."""
    # Sharing the row's string keeps one copy of the id in memory instead of four.
    courier_id = order.courier_id if event.courier_id == order.courier_id else event.courier_id
    if order.delivered_at and event.type != "picked_up":
        return order
    if event.type == "delivered":
        return replace(order, delivered_at=event.ts, delivered_by=courier_id)
    if event.type == "picked_up":
        if order.picked_up_at:
            return order
        return replace(order, picked_up_at=event.ts, picked_up_by=courier_id, unassigned_at=None)
    is_awaited = order.courier_id and order.status == "assigned" and not order.arrived_at
    if is_awaited and courier_id in (None, order.courier_id):
        return replace(order, arrived_at=event.ts, arrived_by=courier_id)
    return order


def get_retention_start_ms(order: Order, last_event_ms: int) -> int:
    """Return the time from which `keep_orders` counts: `last_event_ms`, or a later deadline of `order`."""
    start_ms = last_event_ms
    max_deadline_ms = order.assigned_at + MAX_DEADLINE_LEAD_MS
    for deadline_ms in (order.pickup_by, order.deliver_by):
        if deadline_ms and start_ms < deadline_ms <= max_deadline_ms:
            start_ms = deadline_ms
    return start_ms


def _apply_non_assignment(order: Order, entry: OrderHistoryEntry, holder_ids: set[str | None]) -> Order:
    """`holder_ids` are the couriers to whom `order` has been assigned so far."""
    if entry.type == "erased":
        return order
    if entry.type not in ("cancelled", "unassigned"):
        return apply_progress(order, entry)
    if order.delivered_at or order.cancelled_at:
        return order
    names_other_courier = entry.courier_id not in (None, order.courier_id)
    if entry.type == "cancelled":
        names_former_holder = names_other_courier and entry.courier_id in holder_ids
        return order if names_former_holder else replace(order, cancelled_at=entry.ts)
    # A handover often sends both of its events with one timestamp, and this one then concerns the previous holder.
    is_handover = entry.courier_id is None and entry.ts == order.assigned_at > order.first_assigned_at
    if names_other_courier or is_handover or not order.is_open:
        return order
    return replace(order, unassigned_at=entry.ts)


def _get_finish_time(order: Order, assignment: OrderHistoryEntry) -> int | None:
    """Return when `order` was completed, if it was. Before its first assignment, `assignment` gives the drop-off."""
    dropoff_lat = order.dropoff_lat if order.courier_id else assignment.dropoff_lat
    if dropoff_lat is None and order.picked_up_at:
        return order.picked_up_at
    return order.delivered_at
