"""Builds the requests of hypothetical situations with the serving kernels, on scratch copies of the state."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from curbcast.features.context import ProcessingContext
from curbcast.features.eta.assignment_context import AssignmentContext
from curbcast.features.eta.columns import Array
from curbcast.features.eta.order_array import LOAD_DTYPE, NO_SLOT, OrderArray
from curbcast.features.eta.request_collector import RequestCollector, register_order
from curbcast.features.eta.request_queue import EtaRequestQueue
from curbcast.features.eta.requests import EtaRequests
from curbcast.features.eta.snapshots import hash_order_id
from curbcast.features.eta.triggers import Trigger
from curbcast.features.fleet.courier_table import CourierTable
from curbcast.features.fleet.rows import Courier, Order, TimedLocation


class ScenarioOrder(NamedTuple):
    """An open order, with the fields of its `AssignmentContext`."""

    order: Order
    packed_context: bytes
    fallback_eta_ms: float = 0


class Scenario(Struct, gc=False):
    """The courier `courier_id` with the row `courier` and the open `orders`, and what happens to them."""

    courier_id: str
    courier: Courier | None
    orders: Sequence[ScenarioOrder]
    # Each trigger's type, and the index of the order that it concerns, or None.
    triggers: Sequence[tuple[int, int | None]]
    # Replaces the courier's last ping.
    ping: TimedLocation | None = None
    # If False, nothing is known of the courier's earlier movement.
    has_motion: bool = True


class ScenarioRequests(NamedTuple):
    """Each task's requests, or None if there are none. A request's `tag` is the index of its scenario."""

    pickups: EtaRequests | None
    deliveries: EtaRequests | None


class ScenarioCollector:
    """Changes no state."""

    def __init__(
        self,
        context: ProcessingContext,
        collector: RequestCollector,
        motions: CourierTable,
        assignments: Mapping[str, AssignmentContext],
        capture_context: Callable[[Order, int], bytes],
    ) -> None:
        """No task may drain the queues of `collector`. `capture_context` packs an order's context at an event time."""
        self._fleet = context.fleet
        self._collector = collector
        self._motions = motions
        self._assignments = assignments
        self.capture_context = capture_context
        self._orders = OrderArray()

    def attach_context(self, order: Order, now: int) -> ScenarioOrder:
        """Return the open `order` with the context that an update at `now` would use."""
        if assignment := self._assignments.get(order.order_id):
            return ScenarioOrder(order, assignment.get_context_features(), assignment.fallback_eta_ms)
        return ScenarioOrder(order, self.capture_context(order, now))

    def collect_requests(self, scenarios: Sequence[Scenario], now: int) -> ScenarioRequests:
        """Return the requests that the triggers of `scenarios` cause at `now`."""
        loads = np.zeros(len(scenarios), LOAD_DTYPE)
        self._orders.reserve_slots(sum(len(scenario.orders) for scenario in scenarios))
        triggers: list[Trigger] = []
        slots = range(0)
        for index, scenario in enumerate(scenarios):
            slots = range(slots.stop, slots.stop + len(scenario.orders))
            self._write_orders(slots, scenario.orders)
            self._orders.write_load(loads, index, slots, [entry.order for entry in scenario.orders], scenario.courier)
            for trigger_type, order_index in scenario.triggers:
                order_slot = NO_SLOT if order_index is None else slots[order_index]
                triggers.append((trigger_type, now, index, index, index, order_slot, 0, 0))
        collector = self._collector
        try:
            collector.collect_triggers(triggers, loads, self._orders, self._copy_couriers(scenarios))
        finally:
            requests = ScenarioRequests(
                _take_requests(collector.pickup_queue), _take_requests(collector.delivery_queue)
            )
        return requests

    def _write_orders(self, slots: range, orders: Sequence[ScenarioOrder]) -> None:
        queue = self._collector.pickup_queue
        for slot, (order, packed_context, fallback_eta_ms) in zip(slots, orders, strict=True):
            entity = register_order(queue, order)
            queue.release_entity(entity)
            self._orders.write_order(slot, order, hash_order_id(order.key), entity, NO_SLOT)
            self._orders.write_context(slot, packed_context, fallback_eta_ms)

    def _copy_couriers(self, scenarios: Sequence[Scenario]) -> tuple[Array, Array]:
        """Return a position and a motion for each of `scenarios`."""
        get_slot = self._fleet.positions.slots_by_key.get
        slots = [get_slot(scenario.courier_id, NO_SLOT) for scenario in scenarios]
        positions = self._fleet.positions.rows.take(slots)
        motions = self._motions.rows.take(slots)
        for index, scenario in enumerate(scenarios):
            if slots[index] == NO_SLOT:
                positions[index] = self._fleet.positions.layout.default_row
            if slots[index] == NO_SLOT or not scenario.has_motion:
                motions[index]["is_used"] = False
            if scenario.ping:
                positions[["ts", "lat", "lng"]][index] = scenario.ping
        return positions, motions


def _take_requests(queue: EtaRequestQueue) -> EtaRequests | None:
    return next((events.requests for events in queue.take_events()), None)
