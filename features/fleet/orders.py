"""Applies order events: validation, deduplication, and the replay modes after a takeover."""

from curbcast.features.context import ProcessingContext
from curbcast.features.fleet.expired_orders import ExpiredOrder
from curbcast.features.fleet.order_changes import OrderChange, apply_order_event, derive_replayed_transitions
from curbcast.features.fleet.order_dispatcher import OrderDispatcher
from curbcast.features.fleet.rows import Order
from curbcast.features.fleet.transitions import OrderAssigned, OrderTransition
from curbcast.schemas.batch import EMIT_ONLY, ReplayMode
from curbcast.schemas.erasure import remove_courier_from_event
from curbcast.schemas.errors import BadRecord
from curbcast.schemas.events import MAX_OPEN_ORDERS, OrderEvent


class OrderProcessor:
    def __init__(self, context: ProcessingContext) -> None:
        self._context = context
        self._fleet = context.fleet
        self._dispatcher = OrderDispatcher(context)
        self._change_listeners = context.topology.order_change_listeners

    def apply_event(self, event: OrderEvent, replay_mode: ReplayMode | None) -> None:
        """Update the state with `event` and emit its outputs, or do only the part that `replay_mode` names.

        Raise `BadRecord`, with nothing changed, for an assignment to a courier with `MAX_OPEN_ORDERS` open orders.
        """
        fleet = self._fleet
        if event.courier_id in fleet.erased_couriers and fleet.is_erased(event.courier_id, event.ts):
            if (anonymous_event := self._anonymize_event(event)) is None:
                return
            event = anonymous_event
        order = fleet.orders.get_hot_row(event.order_id) or fleet.orders.get(event.order_id)
        expired_order = None
        if order is None or (order.reuse_count and event.ts < order.first_event_ms):
            if expired_orders := fleet.expired_orders.find_orders(event.order_id):
                expired_order = next((expired for expired in expired_orders if event.ts < expired.end_ms), None)
            if order is None:
                order = Order(event.order_id, 0, reuse_count=self._compute_reuse_count(event, expired_orders))
        if replay_mode is EMIT_ONLY:
            self._replay_outputs(order, event, expired_order)
        elif (order.courier_id and expired_order is None) or not self._is_expired_repeat(order, event, expired_order):
            self._update_order(order, event, replay_mode is None)

    def _compute_reuse_count(self, event: OrderEvent, expired_orders: list[ExpiredOrder]) -> int:
        """Return the number of earlier orders with the id of `event`, which has no row but has `expired_orders`."""
        reuse_count = expired_orders[-1].reuse_count + 1 if expired_orders else 0
        for erased_order in self._fleet.erased_orders.find_orders(event.order_id):
            # Until it would have expired, an erased order can still be reassigned.
            has_expired = event.ts >= erased_order.end_ms + self._fleet.order_ttl_ms
            reuse_count = max(reuse_count, erased_order.reuse_count + has_expired)
        return reuse_count

    def _anonymize_event(self, event: OrderEvent) -> OrderEvent | None:
        """Return what remains of an erased courier's `event`. An assignment still releases the previous holder."""
        order = self._fleet.orders.get(event.order_id)
        if event.type == "assigned" and order and order.status == "assigned" and 0 < order.assigned_at < event.ts:
            return OrderEvent("unassigned", event.order_id, event.ts, order.courier_id)
        return remove_courier_from_event(event)

    def _update_order(self, order: Order, event: OrderEvent, should_emit: bool) -> None:
        fleet = self._fleet
        change = apply_order_event(order, event, self._context.watermark_ms, fleet.order_ttl_ms)
        assignment = None
        if event.type == "assigned":
            self._check_open_order_limit(change, event)
            if change and change.order.courier_id == event.courier_id:
                assignment = event
            else:
                fleet.record_assignment(event)
        if change is None:
            return
        for expired_order in change.expired_orders:
            fleet.record_expired_order(expired_order)
        if change.resend_count:
            self._context.diagnostic_counts["resent assignments of finished orders"] += change.resend_count
        fleet.store_order(change, order.courier_id, assignment)
        for listener in self._change_listeners:
            listener.update_on_order_change(event, order, change.order)
        self._dispatcher.update_state(change.transitions)
        if should_emit:
            self._dispatcher.emit_outputs(change.transitions)

    def _replay_outputs(self, order: Order, event: OrderEvent, expired_order: ExpiredOrder | None) -> None:
        """The replica can be so far ahead that the order of `event` has expired. Its promise is still owed."""
        transitions: list[OrderTransition]
        if event.type == "assigned" and (expired_order or not order.courier_id):
            change = apply_order_event(order, event, self._context.watermark_ms, self._fleet.order_ttl_ms)
            self._check_open_order_limit(change, event)
            reuse_count = expired_order.reuse_count if expired_order else 0
            empty_order = Order(event.order_id, max(event.ts, self._context.watermark_ms), reuse_count=reuse_count)
            transitions = [OrderAssigned(empty_order, event, is_first=True)]
        else:
            transitions = derive_replayed_transitions(order, event, self._fleet.order_ttl_ms)
        self._fleet.invalidate_order(order)
        self._dispatcher.emit_outputs(transitions, is_replay=True)

    def _is_expired_repeat(self, order: Order, event: OrderEvent, expired_order: ExpiredOrder | None) -> bool:
        """Return whether `event` belongs to an expired order. `order` has no assignment, or follows `expired_order`."""
        if event.type != "assigned":
            return expired_order is not None
        return self._fleet.expired_order_ids.is_duplicate(order.order_id, event.ts, self._context.watermark_ms)

    def _check_open_order_limit(self, change: OrderChange | None, event: OrderEvent) -> None:
        """Raise `BadRecord` if `change`, the effect of the assignment `event`, adds to `MAX_OPEN_ORDERS` orders."""
        fleet = self._fleet
        courier = fleet.couriers.get(event.courier_id or "")
        if courier is None or len(courier.open_order_ids) < MAX_OPEN_ORDERS or event.order_id in courier.open_order_ids:
            return
        if change and change.order.courier_id == event.courier_id and fleet.is_current_load(change.order):
            raise BadRecord(f"`courier_id` already has {MAX_OPEN_ORDERS} unfinished orders, the limit")
