"""Requests each order's pickup and delivery promises, and their updates as the courier moves or their orders change."""

from collections.abc import Iterator
from functools import cached_property
from math import nan
from typing import override

from msgspec.structs import replace

from curbcast.features.context import ProcessingContext
from curbcast.features.eta.assignment_context import CURRENT_COLUMN_NAMES, AssignmentContext, pack_context_features
from curbcast.features.eta.courier_motion import MOTION_LAYOUT
from curbcast.features.eta.delivery_features import CAPTURED_NAMES
from curbcast.features.eta.delivery_state import DeliveryState
from curbcast.features.eta.eta_listener import OrderEtaListener
from curbcast.features.eta.feature_set import FeatureCapture
from curbcast.features.eta.linear_fallback import FallbackFeatures, LinearFallback
from curbcast.features.eta.nearest_couriers import find_nearest_couriers
from curbcast.features.eta.open_orders import OpenOrders
from curbcast.features.eta.order_array import NO_SLOT
from curbcast.features.eta.pickup_features import FEATURE_SET
from curbcast.features.eta.prediction_ids import UpdateCause, hash_cause
from curbcast.features.eta.request_collector import RequestCollector
from curbcast.features.eta.scenarios import ScenarioCollector
from curbcast.features.eta.scheduled_orders import is_scheduled
from curbcast.features.eta.snapshots import DELIVERY_TASK, PICKUP_TASK
from curbcast.features.eta.triggers import (
    COURIER_MOVED,
    DROPOFF_ASSIGNED,
    LOAD_CHANGED,
    ORDER_ASSIGNED,
    ORDER_PICKED_UP,
    ORDER_PROMISED,
    Trigger,
)
from curbcast.features.fleet.accepted_pings import AcceptedPings
from curbcast.features.fleet.courier_table import CourierTable
from curbcast.features.fleet.rows import Order
from curbcast.features.fleet.transitions import (
    CourierArrived,
    OrderAssigned,
    OrderReassigned,
    OrderTransition,
    OrderUnassigned,
    OutcomeReached,
)
from curbcast.features.listeners import (
    ErasureListener,
    OrderOutputListener,
    PingListener,
    RestoreListener,
    SeedListener,
    Stage,
    WriteBackListener,
)
from curbcast.features.operator import Operator
from curbcast.schemas.events import OrderEvent
from curbcast.schemas.settings import parse_duration_ms

# The tag of a request whose id does not include it, or of a trigger that requests nothing.
_UNUSED_TAG = 0
_MISSING_DELIVERY_VALUES = [nan] * len(CAPTURED_NAMES)


class OrderEtaOperator(
    Operator,
    OrderOutputListener,
    PingListener,
    ErasureListener,
    SeedListener,
    RestoreListener,
    WriteBackListener,
):
    """Fills the queues of both tasks. A label is the outcome's event time, or None if the order ended without it."""

    name = "pickup-questions"
    stage = Stage.REQUESTS

    def __init__(self, context: ProcessingContext) -> None:
        super().__init__(context)
        # The minimum interval between updates caused by pings. With None, only assignments, pickups and timers cause
        # updates, which reach the online store but are not published.
        self.refresh_ms = context.settings.refresh_ms
        self._fleet = context.fleet
        self._courier_slots = context.fleet.positions.slots_by_key
        self._capture = FeatureCapture(FEATURE_SET.captured_providers, context)
        tables = context.tables
        ttl_ms = parse_duration_ms(context.settings.keep_orders)
        self._motions = tables.register_table(
            CourierTable("pickup-paces", MOTION_LAYOUT, context.fleet.positions, ttl_ms=ttl_ms)
        )
        self._assignments = tables.create_table(
            "pickup-notes", AssignmentContext, keyed=True, ttl_ms=ttl_ms, on_expiry=self._on_assignment_expiry
        )
        self._fallback = LinearFallback(tables, "pickup-rule")
        self._predicts_pickups = PICKUP_TASK in context.task_names
        self._delivery = context.get_operator(DeliveryState) if DELIVERY_TASK in context.task_names else None
        # Without the delivery task, the kernels do not read its coefficients.
        delivery_fallback = self._delivery.fallback if self._delivery else self._fallback
        self._coefficients_s = (self._fallback.coefficients_s, delivery_fallback.coefficients_s)
        self._collector = RequestCollector(
            context, self._motions, self._coefficients_s, self._capture_missing_assignment
        )
        self.pickup_queue = self._collector.pickup_queue
        self.delivery_queue = self._collector.delivery_queue
        self._open_orders = OpenOrders(context, self._collector, self._assignments)
        if self._predicts_pickups or self._delivery:
            context.fleet.load_change_callbacks.append(self._open_orders.stale_courier_ids.add)

    def create_listener(self, task_name: str) -> OrderEtaListener:
        """Return the `prediction_listener` of the task `task_name`."""
        return OrderEtaListener(task_name, self.context, self._open_orders, self.delivery_queue, self._collect_triggers)

    def create_scratch_collector(self) -> RequestCollector:
        """Return a collector for `collect_detached_assignment`, with queues that no task drains."""
        return RequestCollector(self.context, self._motions, self._coefficients_s, self._capture_missing_assignment)

    @cached_property
    def scenario_collector(self) -> ScenarioCollector:
        """Builds the requests of quotes and explanations."""
        collector = self.create_scratch_collector()
        return ScenarioCollector(self.context, collector, self._motions, self._assignments, self.capture_context)

    def find_nearest_couriers(self, assignment: OrderEvent, count: int) -> dict[str, float]:
        """Return the meters to the pickup of `assignment` of the `count` nearest owned couriers, by id."""
        assert assignment.lat is not None and assignment.lng is not None
        self._open_orders.synchronize()
        loads = self._open_orders.loads.rows
        return find_nearest_couriers(self._fleet.positions, loads, assignment.lat, assignment.lng, assignment.ts, count)

    def capture_context(self, order: Order, timestamp_ms: int) -> bytes:
        """Return the packed `ASSIGNMENT_COLUMNS` of `order` at `timestamp_ms`. This changes no state."""
        required_features = self.context.required_features
        values = self._capture.read_values(order, timestamp_ms, required_features.get(PICKUP_TASK, frozenset()))
        if self._delivery and order.dropoff_lat is not None:
            values += self._delivery.capture.read_values(order, timestamp_ms, required_features[DELIVERY_TASK])
        else:
            values += _MISSING_DELIVERY_VALUES
        return pack_context_features(order, values)

    @override
    def couples_rides(self) -> bool:
        required_features = self.context.required_features
        if self._delivery and self._delivery.capture.couples_rides(required_features[DELIVERY_TASK]):
            return True
        return self._capture.couples_rides(required_features.get(PICKUP_TASK, frozenset()))

    @override
    def emit_on_order(self, transition: OrderTransition) -> None:
        self._open_orders.synchronize()
        # Unlike `isinstance`, comparing types does not call the metaclass after a mismatch.
        if type(transition) is OutcomeReached:
            self._handle_outcome(transition.order, transition.outcome, transition.ts)
        elif type(transition) is OrderAssigned:
            self._handle_assignment(transition.order, transition.event, transition.is_first)
        elif isinstance(transition, OrderReassigned):
            self._handle_reassignment(transition.order, transition.previous_courier_id, transition.ts)
        elif isinstance(transition, OrderUnassigned):
            self._handle_unassignment(transition.order, transition.ts)
        elif isinstance(transition, CourierArrived):
            self._request_updates(transition.order.courier_id, transition.ts, None, (transition.order.key, "arrived"))

    @override
    def on_pings(self, pings: AcceptedPings, start: int, end: int) -> None:
        if self.refresh_ms is not None:
            open_orders = self._open_orders
            if open_orders.stale_courier_ids:
                open_orders.synchronize()
            self._collector.collect_pings(
                pings, start, end, self.refresh_ms, open_orders.loads.rows, open_orders.orders
            )

    @override
    def write_back_state(self) -> None:
        self._open_orders.write_back_etas()

    @override
    def on_restore(self) -> None:
        self._fallback.load_coefficients()
        self._open_orders.synchronize()

    @override
    def erase_courier(self, courier_id: str) -> None:
        self._motions.remove_row(courier_id)
        self._open_orders.remove_courier(courier_id)
        for order_id in self._fleet.order_predictions.find_keys(courier_id):
            if self._assignments.remove_row(order_id) and (order := self._fleet.orders.get(order_id)):
                self._open_orders.copy_context(order)

    @override
    def export_seeds(self) -> Iterator[tuple[str, bytes]]:
        return self._fallback.export_seeds()

    @override
    def apply_seed(self, key: str, payload: bytes) -> None:
        self._fallback.apply_seed(key, payload)

    def _handle_assignment(self, order: Order, event: OrderEvent, is_first: bool) -> None:
        update_triggers = self._list_update_triggers(order.courier_id, event.ts, order.order_id, event)
        expects_delivery = self._expects_delivery(order)
        if not (self._predicts_pickups or expects_delivery):
            self._collect_triggers(update_triggers)
        elif is_first and self._fleet.is_recreated_after_erasure(order) and order.status == "assigned":
            # Consumers drop the promise as a duplicate, so the new courier's ETA also needs an update.
            self._request_assignment_eta(order, event, ORDER_PROMISED, [])
            self._request_assignment_eta(order, event, ORDER_ASSIGNED, update_triggers)
        elif is_first:
            # A promise treats its order as waiting, even if a later outcome has already arrived.
            waiting_order = replace(order, picked_up_at=None) if order.picked_up_at else order
            self._request_assignment_eta(waiting_order, event, ORDER_PROMISED, update_triggers)
        elif expects_delivery and order.is_open and self._is_first_dropoff(order, event):
            self._request_assignment_eta(order, event, DROPOFF_ASSIGNED, update_triggers)
        elif order.status == "assigned" or (expects_delivery and order.is_open):
            self._request_assignment_eta(order, event, ORDER_ASSIGNED, update_triggers)
        else:
            self._collect_triggers(update_triggers)

    def _handle_outcome(self, order: Order, outcome: str, timestamp_ms: int) -> None:
        order_id = order.order_id
        expects_delivery = self._expects_delivery(order)
        triggers = self._list_update_triggers(order.courier_id, timestamp_ms, order_id, (order_id, outcome))
        if outcome == "picked_up":
            assignment = self._get_assignment(order) if expects_delivery else self._remove_assignment(order)
            self._record_pickup(order, assignment, timestamp_ms)
            if expects_delivery:
                triggers += self._list_pickup_triggers(order, timestamp_ms)
        else:
            assignment = self._remove_assignment(order)
            if self._predicts_pickups and not order.picked_up_at:
                self.pickup_queue.add_label(order.key, timestamp_ms, None, is_time_missing=outcome == "delivered")
            if expects_delivery and outcome == "delivered":
                self._record_delivery(order, assignment, timestamp_ms)
            elif expects_delivery:
                self.delivery_queue.add_label(order.key, timestamp_ms, None)
        self._collect_triggers(triggers)

    def _record_pickup(self, order: Order, assignment: AssignmentContext | None, timestamp_ms: int) -> None:
        if self._predicts_pickups:
            self.pickup_queue.add_label(order.key, timestamp_ms, timestamp_ms)
        duration_s = (timestamp_ms - order.first_assigned_at) / 1000
        if assignment and assignment.fallback_features and duration_s > 0:
            self._fallback.partial_fit(assignment.fallback_features, duration_s)

    def _record_delivery(self, order: Order, assignment: AssignmentContext | None, timestamp_ms: int) -> None:
        self.delivery_queue.add_label(order.key, timestamp_ms, timestamp_ms)
        if self._delivery and assignment and assignment.delivery_fallback_features:
            # Some fleets report no pickups.
            duration_s = (timestamp_ms - (order.picked_up_at or assignment.fallback_eta_ms)) / 1000
            if duration_s > 0:
                self._delivery.fallback.partial_fit(assignment.delivery_fallback_features, duration_s)

    def _expects_delivery(self, order: Order) -> bool:
        """Return whether `order` gets delivery ETAs."""
        return self._delivery is not None and order.dropoff_lat is not None

    def _handle_reassignment(self, order: Order, previous_courier_id: str, timestamp_ms: int) -> None:
        if order.courier_id not in self._courier_slots:
            self._remove_assignment(order)
        cause = (order.order_id, previous_courier_id, order.courier_id)
        self._request_updates(previous_courier_id, timestamp_ms, order.order_id, cause)

    def _handle_unassignment(self, order: Order, timestamp_ms: int) -> None:
        """The promise still awaits its label, since another courier may pick `order` up."""
        self._remove_assignment(order)
        self._request_updates(order.courier_id, timestamp_ms, order.order_id, (order.key, "unassigned"))

    def _is_first_dropoff(self, order: Order, event: OrderEvent) -> bool:
        """Return whether `order` had assignments before `event`, none of which had a drop-off point."""
        earlier_lats = [
            entry.dropoff_lat
            for entry in (self._fleet.orders.get(order.order_id) or order).history or ()
            if entry.type == "assigned" and order.first_assigned_at <= entry.ts < event.ts
        ]
        return bool(earlier_lats) and all(lat is None for lat in earlier_lats)

    def _is_latest_order(self, order: Order) -> bool:
        """Return False if a later order has reused the id of `order`, and so owns the rows with that key."""
        latest_order = self._fleet.orders.get(order.order_id)
        return latest_order is None or latest_order.reuse_count == order.reuse_count

    def _request_assignment_eta(
        self, order: Order, event: OrderEvent, trigger_type: int, next_triggers: list[Trigger]
    ) -> None:
        """Request the ETAs of `order` for the assignment `event`, and store its context.

        `next_triggers` follow in the same kernel call.
        """
        now = event.ts
        tag = _UNUSED_TAG if trigger_type == ORDER_PROMISED else hash_cause(event)
        packed_context = self.capture_context(order, now)
        open_orders = self._open_orders
        entry = open_orders.get_or_create_entry(order)
        is_linked = entry.order is order and entry.holder_id
        if is_linked:
            open_orders.orders.write_context(entry.slot, packed_context)
            slot = self._courier_slots[order.courier_id]
            self._collect_triggers([(trigger_type, now, tag, slot, slot, entry.slot, 0, 0), *next_triggers])
        else:
            self._collector.collect_detached_assignment(trigger_type, now, tag, order, packed_context, entry.slot)
            self._collect_triggers(next_triggers)
            if not self._is_latest_order(order):
                return
        result = self._collector.assignment_result.tolist()
        is_trainable = trigger_type == ORDER_PROMISED and not is_scheduled(order)
        features = tuple(result[1:5]) if is_trainable else None
        delivery_features = tuple(result[5:]) if is_trainable and self._expects_delivery(order) else None
        self._store_assignment(order, now, packed_context, result[0], features, delivery_features)
        if not is_linked:
            open_orders.copy_context(order)

    def _request_updates(self, courier_id: str, now: int, changed_order_id: str | None, cause: UpdateCause) -> None:
        self._collect_triggers(self._list_update_triggers(courier_id, now, changed_order_id, cause))

    def _list_update_triggers(
        self, courier_id: str, now: int, changed_order_id: str | None, cause: UpdateCause
    ) -> list[Trigger]:
        """Return the trigger, if any, that updates the orders of `courier_id` except `changed_order_id`."""
        slot = self._courier_slots.get(courier_id)
        if self.refresh_ms is None or slot is None:
            return []
        changed_slot, tracked_count, other_tracked_count = self._open_orders.find_order(courier_id, changed_order_id)
        if not tracked_count:
            # The kernel would do only this, at several times the cost.
            self._motions.remove_row(courier_id)
            return []
        trigger_type = COURIER_MOVED if changed_order_id is None else LOAD_CHANGED
        tag = hash_cause(cause) if other_tracked_count else _UNUSED_TAG
        return [(trigger_type, now, tag, slot, slot, changed_slot, 0, 0)]

    def _list_pickup_triggers(self, order: Order, now: int) -> list[Trigger]:
        """Return the trigger that updates the delivery ETA of the picked-up `order`, if an owned courier carries it."""
        order_slot, _, _ = self._open_orders.find_order(order.courier_id, order.order_id)
        if order_slot == NO_SLOT or not self._is_latest_order(order):
            return []
        slot = self._courier_slots[order.courier_id]
        return [(ORDER_PICKED_UP, now, hash_cause((order.order_id, "picked_up")), slot, slot, order_slot, 0, 0)]

    def _collect_triggers(self, triggers: list[Trigger]) -> None:
        if triggers:
            self._collector.collect_triggers(triggers, self._open_orders.loads.rows, self._open_orders.orders)

    def _store_assignment(
        self,
        order: Order,
        timestamp_ms: int,
        packed_context: bytes,
        eta_ms: float = 0,
        features: FallbackFeatures | None = None,
        delivery_features: FallbackFeatures | None = None,
    ) -> None:
        """`eta_ms`, `features` and `delivery_features` are the fallbacks' fields of the `AssignmentContext`."""
        shard = self._fleet.positions.get_shard(self._courier_slots[order.courier_id])
        updated_at_ms = max(timestamp_ms, order.updated_at_ms)
        assignment = AssignmentContext(
            shard, updated_at_ms, packed_context, eta_ms, features, CURRENT_COLUMN_NAMES, delivery_features
        )
        self._assignments.put_row(order.order_id, assignment)

    def _capture_missing_assignment(self, order_slot: int, timestamp_ms: int) -> None:
        """Capture the context of an order whose assignment this worker did not handle, at its first update."""
        order = self._open_orders.entries_by_slot[order_slot].order
        self._store_assignment(order, timestamp_ms, self.capture_context(order, timestamp_ms))
        self._open_orders.copy_context(order)

    def _get_assignment(self, order: Order) -> AssignmentContext | None:
        assignment = self._assignments.get(order.order_id)
        return assignment if assignment and self._is_latest_order(order) else None

    def _remove_assignment(self, order: Order) -> AssignmentContext | None:
        if self._get_assignment(order) is None:
            return None
        assignment = self._assignments.remove_row(order.order_id)
        self._open_orders.copy_context(order)
        return assignment

    def _on_assignment_expiry(self, order_id: str, _assignment: AssignmentContext) -> None:
        if order := self._fleet.orders.get(order_id):
            self._open_orders.copy_context(order)
