"""Passes order transitions to their listeners, and decides which worker emits the outputs of each."""

from msgspec.structs import replace

from curbcast.features.context import ProcessingContext
from curbcast.features.fleet.order_lifecycle import copy_with_assignment
from curbcast.features.fleet.rows import Order, OrderPredictions
from curbcast.features.fleet.transitions import (
    AssignmentRepeated,
    CourierArrived,
    OrderAssigned,
    OrderCreated,
    OrderReassigned,
    OrderTransition,
    OrderUnassigned,
    OutcomeReached,
)

# These concern only the worker that owns the order's courier.
_HOLDER_TRANSITIONS = (OrderUnassigned, CourierArrived)


class OrderDispatcher:
    def __init__(self, context: ProcessingContext) -> None:
        self._fleet = context.fleet
        self._state_listeners = context.topology.order_state_listeners
        self._output_listeners = context.topology.order_output_listeners

    def update_state(self, transitions: list[OrderTransition]) -> None:
        """Pass each of `transitions` to every `OrderStateListener`."""
        for transition in transitions:
            for listener in self._state_listeners:
                listener.update_on_order(transition)

    def emit_outputs(self, transitions: list[OrderTransition], is_replay: bool = False) -> None:
        """Pass those of `transitions` that concern this worker's couriers to every `OrderOutputListener`.

        With `is_replay`, an assignment that `order_predictions` already reflects is skipped.
        """
        fleet = self._fleet
        for transition in transitions:
            # Unlike `isinstance`, comparing types does not call the metaclass after a mismatch.
            if type(transition) is OutcomeReached:
                order_id = transition.order.order_id
                if fleet.order_predictions.get_hot_row(order_id) or order_id in fleet.order_predictions:
                    self._emit_transition(transition)
            elif type(transition) is OrderCreated:
                continue
            elif type(transition) is OrderAssigned:
                self._emit_assignment(transition, is_replay)
            elif isinstance(transition, OrderReassigned):
                if transition.previous_courier_id in fleet.positions:
                    self._emit_transition(transition)
            elif isinstance(transition, AssignmentRepeated):
                self._advance_assigned_at(transition.order)
            elif isinstance(transition, _HOLDER_TRANSITIONS) and transition.order.courier_id in fleet.positions:
                self._emit_transition(transition)

    def _emit_transition(self, transition: OrderTransition) -> None:
        for listener in self._output_listeners:
            listener.emit_on_order(transition)

    def _emit_assignment(self, transition: OrderAssigned, is_replay: bool) -> None:
        """The earliest assignment has `is_first` whenever it arrives, so some worker always makes the promise."""
        order = transition.order
        event = transition.event
        courier_id = event.courier_id or ""
        slot = self._fleet.get_or_create_position(courier_id)
        if slot is None:
            return
        shard = self._fleet.positions.get_shard(slot)
        predictions = self._fleet.order_predictions.get(order.order_id)
        is_current = order.assigned_at == event.ts and order.courier_id == courier_id
        if predictions and predictions.reuse_count != order.reuse_count:
            latest_order = self._fleet.orders.get(order.order_id)
            if latest_order is None or latest_order.reuse_count != order.reuse_count:
                # The row stays with the order that it has, and an earlier order with this id gets only its promise.
                if transition.is_first:
                    self._emit_transition(OrderAssigned(copy_with_assignment(order, event), event, is_first=True))
                return
            predictions = None
        is_promise = transition.is_first and not (predictions and predictions.is_promised)
        is_already_emitted = is_replay and predictions is not None and predictions.assigned_at >= event.ts
        if not is_promise and (is_already_emitted or not is_current):
            return

        if predictions is None:
            predictions = OrderPredictions(
                shard, order.updated_at_ms, courier_id, event.ts, is_promise, reuse_count=order.reuse_count
            )
        else:
            if is_current and event.ts >= predictions.assigned_at:
                predictions = replace(predictions, shard=shard, courier_id=courier_id, assigned_at=event.ts)
            predictions = replace(predictions, is_promised=predictions.is_promised or is_promise)
        self._fleet.order_predictions.put_row(order.order_id, predictions)

        if not is_current:
            order = copy_with_assignment(order, event)
        if not is_current or is_promise != transition.is_first:
            transition = OrderAssigned(order, event, is_promise)
        self._emit_transition(transition)

    def _advance_assigned_at(self, order: Order) -> None:
        table = self._fleet.order_predictions
        predictions = table.get(order.order_id)
        if predictions and predictions.courier_id == order.courier_id and predictions.assigned_at < order.assigned_at:
            table.put_row(order.order_id, replace(predictions, assigned_at=order.assigned_at))
