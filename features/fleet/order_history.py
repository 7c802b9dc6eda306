"""An order id's event history: sorted, without duplicates, and bounded.

Most rows store none, because their fields imply it: an assignment, and then each later stage at most once.
"""

from bisect import insort

from msgspec.structs import replace

from curbcast.features.fleet.rows import Order, OrderHistory, OrderHistoryEntry
from curbcast.schemas.events import ORDER_TYPES_KEPT_ON_ERASURE, OrderEvent

type AssignmentTerms = tuple[str, float, float, int, int, float, float, float, float]

# Above this many entries, assignments that only repeat the holder are compacted.
COMPACTION_THRESHOLD = 16
MAX_HISTORY_LENGTH = 128

# The order of events that have the same timestamp.
_TYPE_RANKS = {
    name: rank
    for rank, name in enumerate(("assigned", "arrived", "picked_up", "delivered", "cancelled", "unassigned", "erased"))
}


def build_history_entry(event: OrderEvent) -> OrderHistoryEntry:
    """Return the fields of `event` that the lifecycle reads."""
    if event.type == "assigned":
        return _build_assignment_entry(event.ts, event)
    return OrderHistoryEntry(event.ts, event.type, event.courier_id)


def build_assignment_event(order_id: str, entry: OrderHistoryEntry) -> OrderEvent:
    """Return the `assigned` event of `order_id` that `entry` stores, without the courier's location."""
    fields = {name: getattr(entry, name) for name in entry.__struct_fields__}
    return OrderEvent(order_id=order_id, **fields)


def get_history(order: Order) -> OrderHistory:
    """Return the stored history of `order`, or else the one that its fields imply."""
    return order.history or derive_history(order)


def derive_history(order: Order) -> OrderHistory:
    """Return the events that the fields of `order` imply. Its first assignment gets the terms of its latest."""
    assignment_times = {order.first_assigned_at, order.assigned_at} if order.courier_id else ()
    entries = [_build_assignment_entry(ts, order) for ts in assignment_times]
    if order.arrived_at:
        entries.append(OrderHistoryEntry(order.arrived_at, "arrived", order.arrived_by))
    if order.picked_up_at:
        entries.append(OrderHistoryEntry(order.picked_up_at, "picked_up", order.picked_up_by))
    if order.delivered_at:
        entries.append(OrderHistoryEntry(order.delivered_at, "delivered", order.delivered_by))
    if order.cancelled_at:
        entries.append(OrderHistoryEntry(order.cancelled_at, "cancelled"))
    return tuple(sorted(entries, key=_get_sort_key))


def insert_entry(history: OrderHistory, entry: OrderHistoryEntry) -> OrderHistory:
    """Return `history` with `entry`. Above `COMPACTION_THRESHOLD`, drop the oldest redundant assignment, if any."""
    if entry in history:
        return history
    entries = list(history)
    insort(entries, entry, key=_get_sort_key)
    if len(entries) > COMPACTION_THRESHOLD:
        for index in range(1, len(entries) - 1):
            before, current, after = entries[index - 1 : index + 2]
            if before.type == current.type == after.type == "assigned" and before.courier_id == current.courier_id:
                del entries[index]
                break
    return tuple(entries)


def get_assignment_terms(assignment: Order | OrderHistoryEntry) -> AssignmentTerms:
    """Return the values of `assignment` whose change causes an update, in a form that can be sorted."""
    return (
        assignment.courier_id or "",
        assignment.lat or 0,
        assignment.lng or 0,
        assignment.pickup_by or 0,
        assignment.deliver_by or 0,
        assignment.dropoff_lat or 0,
        assignment.dropoff_lng or 0,
        -1 if assignment.current_eta_s is None else assignment.current_eta_s,
        -1 if assignment.route_eta_s is None else assignment.route_eta_s,
    )


def get_revision(order: Order, ttl_ms: int) -> int:
    """Return a number that a late event raises, and that is equal in all workers that have seen the same events.

    It counts only events within `ttl_ms` of the latest, since workers expire older ones at slightly different times.
    """
    times_ms: list[int | None]
    if order.history:
        times_ms = [entry.ts for entry in order.history[-COMPACTION_THRESHOLD:]]
    else:
        times_ms = [order.assigned_at, order.arrived_at, order.picked_up_at, order.delivered_at, order.cancelled_at]
        if order.first_assigned_at != order.assigned_at:
            times_ms.append(order.first_assigned_at)
    start_ms = order.last_event_ms - ttl_ms
    return len([ts for ts in times_ms if ts and ts >= start_ms])


def get_courier_ids(order: Order) -> tuple[str | None, ...]:
    """Return every courier id in the row `order`, with repeats. `remove_former_courier` must clear each of them."""
    if order.history:
        return order.courier_id, *[entry.courier_id for entry in order.history]
    usual_ids = (order.courier_id, None)
    # An equal result after a pickup or a delivery saves an update of the table's index.
    if order.picked_up_by in usual_ids and order.delivered_by in usual_ids:
        return usual_ids
    return order.courier_id, order.picked_up_by, order.delivered_by


def remove_former_courier(order: Order, courier_id: str) -> Order:
    """Return `order`, which another courier holds, without `courier_id`. Pickups and deliveries stay, anonymously."""
    if order.picked_up_by == courier_id:
        order = replace(order, picked_up_by=None)
    if order.delivered_by == courier_id:
        order = replace(order, delivered_by=None)
    if order.history is None:
        return order
    entries = [_anonymize_entry(entry) if entry.courier_id == courier_id else entry for entry in order.history]
    return replace(order, history=tuple(sorted(entries, key=_get_sort_key)))


def _anonymize_entry(entry: OrderHistoryEntry) -> OrderHistoryEntry:
    """A placeholder remains of the other types, so that `get_revision` does not decrease."""
    return OrderHistoryEntry(entry.ts, entry.type if entry.type in ORDER_TYPES_KEPT_ON_ERASURE else "erased")


def _build_assignment_entry(ts: int, assignment: Order | OrderEvent) -> OrderHistoryEntry:
    return OrderHistoryEntry(
        ts=ts,
        type="assigned",
        courier_id=assignment.courier_id,
        lat=assignment.lat,
        lng=assignment.lng,
        pickup_by=assignment.pickup_by,
        dropoff_lat=assignment.dropoff_lat,
        dropoff_lng=assignment.dropoff_lng,
        deliver_by=assignment.deliver_by,
        poi_type=assignment.poi_type,
        place_id=assignment.place_id,
        current_eta_s=assignment.current_eta_s,
        route_eta_s=assignment.route_eta_s,
        extras=assignment.extras,
    )


def _get_sort_key(entry: OrderHistoryEntry) -> tuple[int, int, AssignmentTerms, str, str, str]:
    """The values break a tie, so that the order of arrival never does."""
    terms = get_assignment_terms(entry)
    extras_text = repr(entry.extras) if entry.extras else ""
    return entry.ts, _TYPE_RANKS[entry.type], terms, entry.poi_type or "", entry.place_id or "", extras_text
