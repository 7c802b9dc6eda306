"""Derives the events that views count from the changes of orders and rides.

They are a function of an id's events in event-time order. So a late event can retract one that was already counted.
"""

from collections.abc import Iterator

from curbcast.features.fleet.order_history import build_history_entry, get_history, insert_entry
from curbcast.features.fleet.order_lifecycle import fold_history
from curbcast.features.fleet.rows import Order, OrderHistory, OrderHistoryEntry, Ride
from curbcast.schemas.events import OrderEvent, RideEvent

# An event's type and time, and its order as of that time.
type CountedOrderEvent = tuple[str, int, Order]
# An event's type and time, and its trip's request.
type CountedRideEvent = tuple[str, int, RideEvent]

_TIME_FIELDS = {name: f"{name}_at" for name in ("arrived", "picked_up", "delivered", "cancelled", "unassigned")}


def is_order_event_counted(event: OrderEvent | OrderHistoryEntry, before: Order, after: Order) -> bool:
    """Return whether `event`, which turned `before` into `after`, gave the order a holder or reached a new stage."""
    if event.type == "assigned":
        if after.assigned_at != event.ts:
            return False
        is_same_holder = before.courier_id == after.courier_id and before.reuse_count == after.reuse_count
        return not is_same_holder or before.cancelled_at != after.cancelled_at or before.status == "unassigned"
    name = _TIME_FIELDS.get(event.type)
    return bool(name and after.courier_id and getattr(after, name) == event.ts != getattr(before, name))


def diff_order_events(
    order: Order, event: OrderEvent, ttl_ms: int
) -> tuple[list[CountedOrderEvent], list[CountedOrderEvent]]:
    """Return the events that the late `event` retracts from the row `order`, and those that it adds.

    `ttl_ms` is `keep_orders`.
    """
    old_history = get_history(order)
    new_history = insert_entry(old_history, build_history_entry(event))
    old_events = list(_iter_order_events(order.order_id, old_history, event.ts, ttl_ms))
    new_events = list(_iter_order_events(order.order_id, new_history, event.ts, ttl_ms))
    old_identities = set(map(_identify_order_event, old_events))
    new_identities = set(map(_identify_order_event, new_events))
    return (
        [item for item in old_events if _identify_order_event(item) not in new_identities],
        [item for item in new_events if _identify_order_event(item) not in old_identities],
    )


def list_ride_events(request_id: str, ride: Ride) -> list[CountedRideEvent]:
    """Return the request of `ride` and then its outcome, as far as they are known."""
    if not ride.requested_at or ride.endpoints is None:
        return []
    origin_lat, origin_lng, origin_zone, dest_lat, dest_lng, dest_zone = ride.endpoints
    request = RideEvent(
        request_id,
        ride.requested_at,
        "requested",
        origin_lat,
        origin_lng,
        dest_lat,
        dest_lng,
        origin_zone,
        dest_zone,
        ride.route_eta_s,
        ride.request_type,
        ride.current_eta_s,
        ride.extras,
    )
    events = [("requested", ride.requested_at, request)]
    event_type = "cancelled" if ride.is_cancelled else "completed"
    ts = ride.cancelled_at if event_type == "cancelled" else ride.completed_at
    if ts and ts >= ride.requested_at:
        events.append((event_type, ts, request))
    return events


def _iter_order_events(order_id: str, history: OrderHistory, from_ms: int, ttl_ms: int) -> Iterator[CountedOrderEvent]:
    """Yield the counted events of `history` from `from_ms` on."""
    start = sum(entry.ts < from_ms for entry in history)
    before = fold_history(order_id, history[:start], 0, ttl_ms)[-1].order if start else Order(order_id, 0)
    for end, entry in enumerate(history[start:], start + 1):
        after = fold_history(order_id, history[:end], 0, ttl_ms)[-1].order
        if is_order_event_counted(entry, before, after):
            yield entry.type, entry.ts, after
        before = after


def _identify_order_event(event: CountedOrderEvent) -> tuple[object, ...]:
    """The fields that a view reads all come from one assignment."""
    event_type, ts, order = event
    assignment = (order.assigned_at, order.courier_id, order.lat, order.lng, order.dropoff_lat, order.dropoff_lng)
    terms = (order.pickup_by, order.deliver_by, order.current_eta_s, order.route_eta_s)
    return event_type, ts, assignment, terms, order.poi_type, order.place_id, order.extras
