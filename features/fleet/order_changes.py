"""Applies one event to an order's row, and derives the transitions by comparing the state before and after.

The final row is the same in whatever order, and however often, the events arrive.
"""

from collections.abc import Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from curbcast.features.fleet.order_history import (
    MAX_HISTORY_LENGTH,
    build_assignment_event,
    build_history_entry,
    derive_history,
    get_assignment_terms,
    get_history,
    insert_entry,
)
from curbcast.features.fleet.order_lifecycle import (
    OrderUse,
    apply_progress,
    copy_with_assignment,
    fold_history,
    get_retention_start_ms,
)
from curbcast.features.fleet.rows import Order, OrderHistory, OrderHistoryEntry
from curbcast.features.fleet.transitions import (
    AssignmentRepeated,
    CourierArrived,
    OrderAssigned,
    OrderCreated,
    OrderReassigned,
    OrderTransition,
    OrderUnassigned,
    Outcome,
    OutcomeReached,
)
from curbcast.schemas.events import OrderEvent

_OUTCOMES: tuple[Outcome, ...] = ("picked_up", "delivered", "cancelled")


class OrderChange(Struct, gc=False):
    """The effect of one event: the new row, and the transitions in the order in which listeners receive them."""

    order: Order
    transitions: list[OrderTransition]
    # The number of assignments that are now known to be resends.
    resend_count: int = 0
    # Earlier orders with the same id whose events left the row's history.
    expired_orders: Sequence[Order] = ()
    # True only if `get_courier_ids` returns the same set of ids for the new row as for the old one.
    has_same_couriers: bool = False


def apply_order_event(order: Order, event: OrderEvent, watermark_ms: int, ttl_ms: int) -> OrderChange | None:
    """Return the effect of `event` on the row `order`, or None for a duplicate. `ttl_ms` is `keep_orders`."""
    if order.history is None and (change := _apply_next_stage(order, event, watermark_ms, ttl_ms)):
        return change
    old_history = get_history(order)
    entry = build_history_entry(event)
    history = insert_entry(old_history, entry)
    if history == old_history:
        return None
    old_uses = list_order_uses(order, ttl_ms)
    uses = fold_history(order.order_id, history, old_uses[0].order.reuse_count, ttl_ms)
    updated_at_ms = _compute_updated_at_ms(order, uses[-1].order, history[-1].ts, watermark_ms, ttl_ms)
    for use in uses:
        use.order = replace(use.order, updated_at_ms=updated_at_ms)
    transitions = list(_derive_transitions(old_uses, uses, event, entry))
    resend_count = sum(use.resend_count for use in uses) - sum(use.resend_count for use in old_uses)

    # A backfill expires nothing, because the rest of its events may still be on their way.
    cutoff_ms = watermark_ms - ttl_ms if event.ts >= watermark_ms - ttl_ms else 0
    history, expired_orders = _trim_history(history, uses, cutoff_ms)
    new_order = uses[-1].order
    if history != derive_history(new_order):
        new_order = replace(new_order, history=history)
    return OrderChange(new_order, transitions, max(0, resend_count), expired_orders)


def derive_replayed_transitions(order: Order, event: OrderEvent, ttl_ms: int) -> list[OrderTransition]:
    """Return the transitions whose outputs may still be owed for `event`, which the row `order` already reflects."""
    entry = build_history_entry(event)
    transitions: list[OrderTransition] = []
    for use in list_order_uses(order, ttl_ms):
        first = use.first_assignment
        if first is None:
            continue
        use_order = replace(use.order, updated_at_ms=order.updated_at_ms)
        if first == entry:
            transitions.append(OrderAssigned(use_order, event, is_first=True))
        elif first.ts >= event.ts and (use_order.reuse_count or first.ts == event.ts):
            # `event` may be the one that showed this order to be a reuse, and so caused its promise.
            transitions.append(OrderAssigned(use_order, build_assignment_event(order.order_id, first), is_first=True))
        elif event.type == "assigned" and event.ts == use_order.assigned_at:
            transitions.append(OrderAssigned(use_order, event, is_first=False))
        if transition := _build_stage_transition(use_order, event):
            transitions.append(transition)
    return transitions


def list_order_uses(order: Order, ttl_ms: int) -> list[OrderUse]:
    """Return each order that the row `order` describes, oldest first. `ttl_ms` is `keep_orders`."""
    if order.history is None:
        history = derive_history(order)
        first_assignment = next((entry for entry in history if entry.type == "assigned"), None)
        return [OrderUse(order, 0, len(history), first_assignment)]
    uses = fold_history(order.order_id, order.history, 0, ttl_ms)
    if (first_reuse_count := order.reuse_count - len(uses) + 1) > 0:
        for use in uses:
            use.order = replace(use.order, reuse_count=use.order.reuse_count + first_reuse_count)
    return uses


def extract_order(use: OrderUse, history: OrderHistory) -> Order:
    """Return the order of `use` as a row of its own, with its part of `history`."""
    return replace(use.order, history=history[use.start_index : use.end_index])


def _apply_next_stage(order: Order, event: OrderEvent, watermark_ms: int, ttl_ms: int) -> OrderChange | None:
    """The fast path, for an `event` after which the row's fields still imply its history. Otherwise return None."""
    event_type = event.type
    ts = event.ts
    if event_type == "assigned":
        if order.courier_id or order.picked_up_at or order.delivered_at or order.cancelled_at:
            return None
        new_order = copy_with_assignment(order, event)
        new_order = replace(new_order, updated_at_ms=_compute_updated_at_ms(order, new_order, ts, watermark_ms, ttl_ms))
        return OrderChange(new_order, [OrderCreated(new_order), OrderAssigned(new_order, event, True)])
    if event_type == "cancelled" or event_type == "unassigned" or not order.courier_id or ts <= order.last_event_ms:
        return None
    new_order = apply_progress(order, event)
    if new_order is order:
        return None
    if ts > order.updated_at_ms:
        new_order = replace(new_order, updated_at_ms=_compute_updated_at_ms(order, new_order, ts, watermark_ms, ttl_ms))
    transition = CourierArrived(new_order, ts) if event_type == "arrived" else OutcomeReached(new_order, event_type, ts)
    return OrderChange(new_order, [transition], 0, (), event.courier_id in (order.courier_id, None))


def _compute_updated_at_ms(old: Order, new: Order, last_event_ms: int, watermark_ms: int, ttl_ms: int) -> int:
    """A backfilled row would expire at once, so it is kept for `ttl_ms` from `watermark_ms`, to await its outcomes."""
    start_ms = get_retention_start_ms(new, last_event_ms)
    return max(old.updated_at_ms, start_ms if start_ms >= watermark_ms - ttl_ms else watermark_ms)


def _build_stage_transition(order: Order, event: OrderEvent) -> OrderTransition | None:
    """Return the transition of `event`, if it is not an assignment and `order` shows its time."""
    if event.type == "assigned":
        return None
    if event.type == "arrived":
        return CourierArrived(order, event.ts) if order.arrived_at == event.ts else None
    if event.type == "unassigned":
        return OrderUnassigned(order, event.ts) if order.unassigned_at == event.ts else None
    return OutcomeReached(order, event.type, event.ts) if _get_outcome_ms(order, event.type) == event.ts else None


def _derive_transitions(
    old_uses: list[OrderUse], uses: list[OrderUse], event: OrderEvent, entry: OrderHistoryEntry
) -> Iterator[OrderTransition]:
    """Yield what changed from `old_uses` to `uses` through `event`, whose history entry is `entry`."""
    old_uses = [use for use in old_uses if use.first_assignment]
    known_outcomes = {(outcome, _get_outcome_ms(use.order, outcome)) for use in old_uses for outcome in _OUTCOMES}
    for index, use in enumerate(use for use in uses if use.first_assignment):
        order = use.order
        old_use = old_uses[index] if index < len(old_uses) else None
        is_latest = use is uses[-1]
        if old_use is None:
            yield OrderCreated(order)
        has_new_promise = (
            old_use is None
            or old_use.first_assignment != use.first_assignment
            or old_use.order.reuse_count != order.reuse_count
            or (is_latest and old_use is not old_uses[-1])
        )
        if has_new_promise and (first := use.first_assignment):
            first_event = event if first == entry else build_assignment_event(order.order_id, first)
            yield OrderAssigned(order, first_event, is_first=True)
        if is_latest:
            yield from _derive_holder_transitions(old_uses[-1].order if old_uses else None, order, event)
        # A late event can move an outcome to an earlier time, which is not a second outcome.
        same_order = old_use.order if old_use and len(old_uses) == len(uses) else None
        for outcome in _OUTCOMES:
            outcome_ms = _get_outcome_ms(order, outcome)
            is_moved = same_order is not None and _get_outcome_ms(same_order, outcome) is not None
            if outcome_ms and not is_moved and (outcome, outcome_ms) not in known_outcomes:
                yield OutcomeReached(order, outcome, outcome_ms)


def _derive_holder_transitions(old: Order | None, order: Order, event: OrderEvent) -> Iterator[OrderTransition]:
    """Yield the changes in who holds `order`, and on which terms. `old` was the id's latest order before `event`."""
    previous = old if old and old.reuse_count == order.reuse_count else None
    if previous is None:
        # The promise covers a first assignment.
        has_new_terms = order.assigned_at != order.first_assigned_at
    else:
        is_reopened = order.is_open and not previous.is_open
        has_new_terms = is_reopened or get_assignment_terms(previous) != get_assignment_terms(order)
        if previous.picked_up_at and not order.picked_up_at:
            has_new_terms = True
    if has_new_terms:
        yield OrderAssigned(order, _get_current_assignment(order, event), is_first=False)
    elif previous and previous.assigned_at != order.assigned_at:
        yield AssignmentRepeated(order)
    if old and old.is_open and old.courier_id != order.courier_id:
        yield OrderReassigned(order, old.courier_id, order.assigned_at)
    if order.unassigned_at and not (previous and previous.unassigned_at):
        yield OrderUnassigned(order, order.unassigned_at)
    elif order.arrived_at and order.status == "assigned" and not (previous and previous.arrived_at):
        yield CourierArrived(order, order.arrived_at)


def _get_current_assignment(order: Order, event: OrderEvent) -> OrderEvent:
    """Return the assignment that `order` shows, which is usually `event`."""
    entry = next(entry for entry in reversed(derive_history(order)) if entry.type == "assigned")
    return event if entry == build_history_entry(event) else build_assignment_event(order.order_id, entry)


def _trim_history(history: OrderHistory, uses: list[OrderUse], cutoff_ms: int) -> tuple[OrderHistory, list[Order]]:
    """Drop the earlier `uses` that ended before `cutoff_ms` or exceed `MAX_HISTORY_LENGTH`, and return their orders."""
    expired_orders = []
    for use in uses[:-1]:
        is_too_long = len(history) - use.start_index > MAX_HISTORY_LENGTH
        if not is_too_long and history[use.end_index - 1].ts >= cutoff_ms:
            break
        expired_orders.append(extract_order(use, history))
    history = history[uses[len(expired_orders)].start_index :]
    if len(history) > MAX_HISTORY_LENGTH:
        history = _drop_oldest_repeat(history)
    return history, expired_orders


def _drop_oldest_repeat(history: OrderHistory) -> OrderHistory:
    """Drop the oldest entry that is not the first of its type, so that the promise and the outcomes stay known."""
    index = next(
        index for index, entry in enumerate(history) if any(other.type == entry.type for other in history[:index])
    )
    return history[:index] + history[index + 1 :]


def _get_outcome_ms(order: Order, outcome: Outcome) -> int | None:
    if outcome == "picked_up":
        return order.picked_up_at
    return order.delivered_at if outcome == "delivered" else order.cancelled_at
