"""The row types of the fleet's tables. Rows are stored by position: add a field only at the end, with a default."""

from typing import Literal

from msgspec import Struct

from curbcast.schemas.events import ExtraValues
from curbcast.schemas.state import Eta, OrderStatus

# Event time, latitude and longitude.
type TimedLocation = tuple[int, float, float]
# Origin latitude and longitude, destination latitude and longitude, and the request's `route_eta_s`.
type RideRoute = tuple[float, float, float, float, float | None]
# The latitude, longitude and zone id of a request's origin, then those of its destination.
type RideEndpoints = tuple[float | None, float | None, str | None, float | None, float | None, str | None]


class OrderHistoryEntry(Struct, array_like=True, frozen=True, gc=False):
    """The fields of an order event that the lifecycle reads. `erased` replaces an erased courier's event."""

    ts: int
    type: Literal["assigned", "arrived", "picked_up", "delivered", "cancelled", "unassigned", "erased"]
    courier_id: str | None = None
    lat: float | None = None
    lng: float | None = None
    pickup_by: int | None = None
    dropoff_lat: float | None = None
    dropoff_lng: float | None = None
    deliver_by: int | None = None
    poi_type: str | None = None
    place_id: str | None = None
    current_eta_s: float | None = None
    route_eta_s: float | None = None
    extras: ExtraValues = ()


type OrderHistory = tuple[OrderHistoryEntry, ...]


class Order(Struct, array_like=True, frozen=True, gc=False):
    """The latest order with an id: its latest assignment and earliest outcomes.

    `courier_id` is empty while only outcomes are known, and is the last holder once the order is unassigned.
    """

    order_id: str
    # The row expires `keep_orders` after this time, which a deadline can put in the future.
    updated_at_ms: int
    courier_id: str = ""
    first_assigned_at: int = 0
    assigned_at: int = 0
    lat: float = 0.0
    lng: float = 0.0
    pickup_by: int | None = None
    dropoff_lat: float | None = None
    dropoff_lng: float | None = None
    deliver_by: int | None = None
    poi_type: str | None = None
    place_id: str | None = None
    current_eta_s: float | None = None
    picked_up_at: int | None = None
    delivered_at: int | None = None
    cancelled_at: int | None = None
    picked_up_by: str | None = None
    delivered_by: str | None = None
    route_eta_s: float | None = None
    arrived_at: int | None = None
    arrived_by: str | None = None
    unassigned_at: int | None = None
    # The number of earlier orders with this id.
    reuse_count: int = 0
    # The id's events in event-time order, or None if the fields above imply them.
    history: OrderHistory | None = None
    # The extra fields of the latest assignment.
    extras: ExtraValues = ()

    @property
    def key(self) -> str:
        """The key of the order's prediction requests and labels, which differs between orders with one id."""
        return f"{self.order_id}#{self.reuse_count + 1}" if self.reuse_count else self.order_id

    @property
    def first_event_ms(self) -> int:
        """The start of the time that the row covers."""
        return self.history[0].ts if self.history else self.first_assigned_at

    @property
    def last_event_ms(self) -> int:
        """The time of the id's latest event, or 0 for an empty row."""
        if self.history:
            return self.history[-1].ts
        return max(
            self.assigned_at,
            self.arrived_at or 0,
            self.picked_up_at or 0,
            self.delivered_at or 0,
            self.cancelled_at or 0,
        )

    @property
    def status(self) -> OrderStatus:
        if self.delivered_at:
            return "delivered"
        if self.cancelled_at:
            return "cancelled"
        if self.unassigned_at:
            return "unassigned"
        return "picked_up" if self.picked_up_at else "assigned"

    @property
    def is_open(self) -> bool:
        """Whether the courier has a stop left. An order without a dropoff point ends at its pickup."""
        if self.delivered_at or self.cancelled_at or self.unassigned_at:
            return False
        return not self.picked_up_at or self.dropoff_lat is not None

    def format_prediction_id(self, kind: str) -> str:
        """Return the id of the order's one prediction of `kind`."""
        return format_prediction_id(kind, self.order_id, self.reuse_count)


def format_prediction_id(kind: str, order_id: str, reuse_count: int) -> str:
    """Return the id of the one prediction of `kind` for an order. No `order_id` can imitate the form for a reuse."""
    return f"{kind}#{reuse_count + 1}:{order_id}" if reuse_count else f"{kind}:{order_id}"


class Courier(Struct, array_like=True, frozen=True, gc=False):
    """What the order events imply about a courier."""

    updated_at_ms: int
    # The time of the courier's latest assignment, pickup or delivery.
    ts: int
    # Sorted.
    open_order_ids: tuple[str, ...]
    # The latest arrival, pickup, delivery, or courier location that an assignment reported.
    last_stop: TimedLocation | None = None


class CourierPosition(Struct, frozen=True, gc=False):
    """A copy of an owned courier's last accepted ping. `ts` is 0 before the first."""

    shard: int
    updated_at_ms: int
    ts: int
    lat: float
    lng: float


class OrderPredictions(Struct, array_like=True, frozen=True, gc=False):
    """This worker's ETAs for an order that one of its couriers holds or held."""

    shard: int
    updated_at_ms: int
    courier_id: str
    assigned_at: int
    is_promised: bool = False
    promise: Eta | None = None
    latest: Eta | None = None
    # The status that was last written to the order's key in the online store.
    published_status: OrderStatus | None = None
    # If a timer triggered `latest`: the pickup time of the last ETA that an event triggered. Otherwise 0.
    overdue_since_ms: int = 0
    # Which of the orders with this id the fields above concern.
    reuse_count: int = 0
    # Whether another courier held the order when its key was last written. That courier's worker writes the key too.
    is_superseded: bool = False
    # Like `promise`, `latest` and `overdue_since_ms`, which concern the pickup.
    delivery_promise: Eta | None = None
    delivery_latest: Eta | None = None
    delivery_overdue_since_ms: int = 0


class EtaFieldNames(Struct, frozen=True):
    """The names of the fields of `OrderPredictions` that hold the ETAs of one outcome."""

    promise: str
    latest: str
    overdue_since_ms: str


PICKUP_FIELDS = EtaFieldNames("promise", "latest", "overdue_since_ms")
DELIVERY_FIELDS = EtaFieldNames("delivery_promise", "delivery_latest", "delivery_overdue_since_ms")


class Ride(Struct, array_like=True, frozen=True, gc=False):
    """The earliest request and the outcomes seen for one request id. An outcome can arrive before the request."""

    updated_at_ms: int
    requested_at: int | None = None
    completed_at: int | None = None
    # Stored only while a request with coordinates awaits its completion.
    route: RideRoute | None = None
    cancelled_at: int | None = None
    # Those of the request at `requested_at`. A row that state format 1 stored has none.
    endpoints: RideEndpoints | None = None
    # The remaining fields of that request, which views read at its outcome.
    extras: ExtraValues = ()
    route_eta_s: float | None = None
    request_type: str | None = None
    current_eta_s: float | None = None

    @property
    def is_cancelled(self) -> bool:
        """Whether a cancellation is known, and no completion precedes it."""
        return self.cancelled_at is not None and (self.completed_at is None or self.cancelled_at <= self.completed_at)
