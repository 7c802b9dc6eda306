"""Counts orders as demand, from the pickup's zone to the drop-off's, at the time of their first assignment."""

from typing import override

from msgspec import Struct

from curbcast.features.context import ProcessingContext
from curbcast.features.demand.counter_operator import OdCounterOperator
from curbcast.features.fleet.rows import RideEndpoints
from curbcast.features.fleet.transitions import OrderAssigned, OrderTransition
from curbcast.features.listeners import OrderStateListener
from curbcast.features.operator import Operator
from curbcast.schemas.events import RideEvent


class CountedOrder(Struct, array_like=True, frozen=True, gc=False):
    """The assignment by which an order was counted."""

    updated_at_ms: int
    ts: int
    lat: float
    lng: float
    dest_lat: float
    dest_lng: float

    @property
    def endpoints(self) -> RideEndpoints:
        return self.lat, self.lng, None, self.dest_lat, self.dest_lng, None


class OrderDemandOperator(Operator, OrderStateListener):
    """Runs only if `demand_source` includes orders. One without a drop-off point counts within its pickup's zone."""

    name = "order-demand"

    def __init__(self, context: ProcessingContext) -> None:
        super().__init__(context)
        self._counters = context.get_operator(OdCounterOperator).counters
        self._counted_orders = context.tables.create_tiered_table(
            "counted-orders", CountedOrder, lambda _: (), lambda *_: True, ttl_ms=context.fleet.order_ttl_ms
        )

    @override
    def update_on_order(self, transition: OrderTransition) -> None:
        if not (isinstance(transition, OrderAssigned) and transition.is_first):
            return
        event = transition.event
        assert event.lat is not None and event.lng is not None
        key = transition.order.key
        if previous := self._counted_orders.get(key):
            # An earlier assignment has arrived late.
            self._counters.retract_request(previous.ts, previous.endpoints)
        dest_lat = event.lat if event.dropoff_lat is None else event.dropoff_lat
        dest_lng = event.lng if event.dropoff_lng is None else event.dropoff_lng
        updated_at_ms = max(transition.order.updated_at_ms, previous.updated_at_ms if previous else 0)
        row = CountedOrder(updated_at_ms, event.ts, event.lat, event.lng, dest_lat, dest_lng)
        self._counted_orders.put_row(key, row)
        self._counters.count_request(RideEvent(key, event.ts, "requested", event.lat, event.lng, dest_lat, dest_lng))
