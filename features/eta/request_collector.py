"""`RequestCollector`: runs the request kernels, and supplies whatever makes them stop."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from curbcast.features.context import ProcessingContext
from curbcast.features.eta.columns import Array, view_records
from curbcast.features.eta.declared.capture import attach_captures
from curbcast.features.eta.declared.ping_reads import PingRangeReader
from curbcast.features.eta.order_array import EMPTY_LOAD, NO_SLOT, OrderArray
from curbcast.features.eta.request_kernels import (
    CONTROL_DTYPE,
    SNAPSHOT_DTYPE,
    collect_ping_requests,
    collect_trigger_requests,
)
from curbcast.features.eta.request_queue import EtaRequestQueue
from curbcast.features.eta.snapshot_layout import SNAPSHOT_LAYOUT
from curbcast.features.eta.snapshots import (
    DELIVERY_TASK,
    MAX_SNAPSHOT_ORDERS,
    ORDER_LAYOUT,
    PICKUP_TASK,
    RELATED_ORDER_DTYPE,
    hash_order_id,
)
from curbcast.features.eta.triggers import TRIGGER_DTYPE, TRIGGER_STRUCT, Trigger
from curbcast.features.fleet.accepted_pings import AcceptedPings
from curbcast.features.fleet.courier_table import CourierTable
from curbcast.features.fleet.rows import Order
from curbcast.schemas.timestamps import QUARTER_HOUR_MS

_TRIGGER_SIZE = TRIGGER_DTYPE.itemsize
_pack_trigger = TRIGGER_STRUCT.pack_into


class RequestCollector:
    """Appends requests to its own two queues. The only state that it changes is the motion of a courier."""

    def __init__(
        self,
        context: ProcessingContext,
        motions: CourierTable,
        coefficients_s: tuple[Array, Array],
        capture_context: Callable[[int, int], None],
    ) -> None:
        """`coefficients_s` are those of the pickup's and the delivery's fallback, and may change in place.

        `capture_context` receives the slot of an order that lacks a context and an event time, and must write one.
        """
        self.pickup_queue = EtaRequestQueue(SNAPSHOT_LAYOUT, len(ORDER_LAYOUT.names))
        self.delivery_queue = EtaRequestQueue(SNAPSHOT_LAYOUT, len(ORDER_LAYOUT.names))
        self.delivery_queue.share_entities(self.pickup_queue)
        queues = {PICKUP_TASK: self.pickup_queue, DELIVERY_TASK: self.delivery_queue}
        self._view_columns = attach_captures(context, queues)
        self._ping_range_reader = PingRangeReader(context, self._view_columns) if self._view_columns else None
        self._calendar = context.calendar
        self._fleet = context.fleet
        self._positions = context.fleet.positions
        self._motions = motions
        self._coefficients_s = coefficients_s
        self._capture_context = capture_context
        self._control = np.zeros(1, CONTROL_DTYPE)
        self._control["quarter_hour_ms"] = -QUARTER_HOUR_MS
        self._control["predicts_pickups"] = PICKUP_TASK in context.task_names
        self._control["predicts_deliveries"] = DELIVERY_TASK in context.task_names
        # See `CONTROL_DTYPE`.
        self.assignment_result = self._control["assignment_result"][0]
        self._scratch_orders = OrderArray()
        self._scratch_loads = np.resize(EMPTY_LOAD, 1)
        self._allocate_triggers(1)
        self._view_queues()

    def collect_pings(
        self, pings: AcceptedPings, start: int, end: int, refresh_ms: int, loads: Array, orders: OrderArray
    ) -> None:
        """Request updates for the couriers' `loads` of `orders` at those of `pings[start:end]` that are due."""
        range_start = start
        while True:
            start = collect_ping_requests(
                pings,
                start,
                end,
                refresh_ms,
                self._triggers,
                self._control,
                *self._coefficients_s,
                self._motions.rows,
                loads,
                orders.rows,
                *self._queue_arrays,
            )
            if start == end:
                break
            self._prepare_trigger(self._triggers[0], loads[pings[start]["slot"]])
        if self._ping_range_reader:
            self._ping_range_reader.capture_requests(pings, range_start, end)

    def collect_triggers(
        self, triggers: Sequence[Trigger], loads: Array, orders: OrderArray, couriers: tuple[Array, Array] | None = None
    ) -> None:
        """Append the requests of `triggers`, whose slots index `loads` and `orders`.

        `couriers` are rows of positions and of motions to use instead of the state's.
        """
        positions, motions = couriers or (self._positions.rows, self._motions.rows)
        end = len(triggers)
        if end > len(self._triggers):
            self._allocate_triggers(2 * end)
        offset = 0
        for trigger in triggers:
            _pack_trigger(self._trigger_memory, offset, *trigger)
            offset += _TRIGGER_SIZE
        start = 0
        while True:
            start = collect_trigger_requests(
                positions,
                start,
                end,
                self._triggers,
                self._control,
                *self._coefficients_s,
                motions,
                loads,
                orders.rows,
                *self._queue_arrays,
            )
            if start == end:
                break
            self._prepare_trigger(self._triggers[start], loads[self._triggers[start]["load_slot"]])
        if self._view_columns and triggers:
            _, now, *_ = triggers[0]
            for columns in self._view_columns:
                columns.read_requests(now)

    def collect_detached_assignment(
        self, trigger_type: int, now: int, tag: int, order: Order, packed_context: bytes, eta_slot: int
    ) -> None:
        """Append the requests for an assignment that the fleet's state need not show. This changes no state.

        The `order`, with `packed_context` from `pack_context_features`, is added to the open orders of its
        courier, who must have a position. The other parameters are fields of the trigger and of the snapshot.
        """
        others = [other for other in self._fleet.get_open_orders(order.courier_id) if other.order_id != order.order_id]
        orders = [*others, order]
        order_slot = len(others)
        array = self._scratch_orders
        array.reserve_slots(len(orders))
        entity = register_order(self.pickup_queue, order)
        self.pickup_queue.release_entity(entity)
        for slot, open_order in enumerate(orders):
            array.write_order(slot, open_order, hash_order_id(open_order.key), entity, eta_slot)
        array.write_context(order_slot, packed_context)
        array.write_load(self._scratch_loads, 0, range(len(orders)), orders, self._fleet.couriers.get(order.courier_id))
        courier_slot = self._positions.slots_by_key[order.courier_id]
        self.collect_triggers([(trigger_type, now, tag, courier_slot, 0, order_slot, 0, 0)], self._scratch_loads, array)

    def _prepare_trigger(self, trigger: Any, load: Any) -> None:
        now = int(trigger["now"])
        control = self._control[0]
        if control["missing_context_slot"] != NO_SLOT:
            self._capture_context(int(control["missing_context_slot"]), now)
        quarter_hour_ms = now - now % QUARTER_HOUR_MS
        control["quarter_hour_ms"] = quarter_hour_ms
        control["minute_of_week"] = self._calendar.get_minute_of_week(quarter_hour_ms)
        order_count = int(load["waiting_count"] + load["carried_count"])
        for queue in (self.pickup_queue, self.delivery_queue):
            queue.reserve(order_count, order_count * MAX_SNAPSHOT_ORDERS)
        self._view_queues()

    def _allocate_triggers(self, count: int) -> None:
        self._triggers = np.zeros(count, TRIGGER_DTYPE)
        self._trigger_memory = self._triggers.view(np.uint8).data

    def _view_queues(self) -> None:
        self._queue_arrays = (*_view_queue(self.pickup_queue), *_view_queue(self.delivery_queue))


def _view_queue(queue: EtaRequestQueue) -> tuple[Array, Array, Array, Array]:
    snapshots = view_records(queue.values, SNAPSHOT_DTYPE)
    return queue.rows, snapshots, view_records(queue.related, RELATED_ORDER_DTYPE), queue.counts


def register_order(queue: EtaRequestQueue, order: Order) -> int:
    """Return a new entity of `queue` for `order`, whose attributes are its id, courier id and `reuse_count`."""
    return queue.register_entity(order.key, (order.order_id, order.courier_id, order.reuse_count), order)
