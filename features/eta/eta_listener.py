"""`OrderEtaListener`: keeps the results of the pickup or the delivery task, and fires the timers that they set."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import override

import msgspec

from curbcast.features.context import ProcessingContext
from curbcast.features.eta.delivery_bounds import bound_delivery_requests
from curbcast.features.eta.open_orders import OpenOrders
from curbcast.features.eta.quotes import EtaQuotes
from curbcast.features.eta.request_queue import EtaRequestQueue
from curbcast.features.eta.snapshots import DELIVERY_TASK, PICKUP_TASK
from curbcast.features.eta.triggers import DELIVERY_OVERDUE, PICKUP_OVERDUE, Trigger
from curbcast.features.fleet.rows import Order
from curbcast.features.listeners import PublishedPredictionListener, TimerListener
from curbcast.schemas.predictions import OrderEta, Prediction
from curbcast.schemas.settings import MINUTE
from curbcast.schemas.state import Eta


class OrderEtaListener(PublishedPredictionListener, TimerListener[EtaQuotes]):
    """A pickup's timer also updates the delivery ETA, which may otherwise precede the new pickup ETA."""

    def __init__(
        self,
        task_name: str,
        context: ProcessingContext,
        open_orders: OpenOrders,
        delivery_queue: EtaRequestQueue,
        collect_triggers: Callable[[list[Trigger]], None],
    ) -> None:
        """The results of `task_name` go to `open_orders`, and its timers to `collect_triggers`."""
        self.name = f"{task_name}-results"
        self._is_pickup = task_name == PICKUP_TASK
        self._bounds_deliveries = self._is_pickup and DELIVERY_TASK in context.task_names
        self._fleet = context.fleet
        self._open_orders = open_orders
        self._etas = open_orders.pickup_etas if self._is_pickup else open_orders.delivery_etas
        self._delivery_queue = delivery_queue
        self._collect_triggers = collect_triggers

    @override
    def on_predictions(self, results: Sequence[EtaQuotes]) -> None:
        for quotes in results:
            self._etas.store_quotes(quotes)
            if self._bounds_deliveries:
                bound_delivery_requests(quotes, self._delivery_queue.rows)

    @override
    def get_next_timer_ms(self) -> int | None:
        self._open_orders.synchronize()
        return self._etas.get_earliest_due_ms()

    @override
    def on_timer(self, tick_ms: int) -> None:
        open_orders = self._open_orders
        order_slots, due_times_ms = self._etas.list_due_timers(tick_ms)
        if not due_times_ms:
            return
        orders = [open_orders.entries_by_slot[slot].order for slot in order_slots.tolist()]
        pickup_times_ms = self._etas.take_timers(order_slots, tick_ms) if self._is_pickup else [0] * len(orders)
        delivery_times_ms = open_orders.delivery_etas.take_timers(order_slots, tick_ms)
        timers = zip(orders, order_slots.tolist(), due_times_ms, pickup_times_ms, delivery_times_ms, strict=True)
        trigger_type = PICKUP_OVERDUE if self._is_pickup else DELIVERY_OVERDUE
        triggers_by_courier: defaultdict[int, list[Trigger]] = defaultdict(list)
        # Slots differ after a restart, so the requests are ordered by order id, and then grouped by courier.
        for order, order_slot, due_ms, pickup_ms, delivery_ms in sorted(timers, key=lambda timer: timer[0].order_id):
            if self._can_fire_timer(order, tick_ms):
                slot = self._fleet.positions.slots_by_key[order.courier_id]
                trigger = (trigger_type, tick_ms, due_ms, slot, slot, order_slot, pickup_ms, delivery_ms)
                triggers_by_courier[slot].append(trigger)
        self._collect_triggers([trigger for triggers in triggers_by_courier.values() for trigger in triggers])

    @override
    def replace_prediction(self, recomputed: Prediction, published: Prediction | None) -> None:
        assert isinstance(recomputed, OrderEta)
        eta = msgspec.convert(published, Eta | None, from_attributes=True)
        self._open_orders.write_back_etas()
        self._fleet.replace_eta(
            recomputed.order_id, self._etas.fields, recomputed.ts, eta, recomputed.kind == "promise"
        )
        if order := self._fleet.orders.get(recomputed.order_id):
            self._open_orders.reload_etas(order)

    def _can_fire_timer(self, order: Order, tick_ms: int) -> bool:
        """In a replay, the holder of `order` may be ahead of its predictions. Timers fire before rows expire."""
        predictions = self._fleet.order_predictions.get(order.order_id)
        if predictions is None or predictions.courier_id != order.courier_id:
            return False
        return not self._fleet.orders.is_row_expired(order, tick_ms // MINUTE * MINUTE)
