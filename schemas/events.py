"""Input events in the canonical form that the engine processes: string ids, epoch milliseconds and degrees."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

MAX_RECORD_BYTES = 256 * 1024
MAX_NESTING = 64
MAX_ID_LENGTH = 256
MAX_OPEN_ORDERS = 500
MAX_ZONES = 2000
# The bounds are in the years 1973 and 5138. A smaller source value is interpreted as epoch seconds.
MIN_TIMESTAMP_MS = 10**11
MAX_TIMESTAMP_MS = 10**14 - 1
# An assignment up to this long after an order finished is a resend. A later one starts a new order with the same id.
RESEND_WINDOW_MS = 3_600_000
# An erased courier's other order events are dropped: without the courier id, they would apply to any holder.
ORDER_TYPES_KEPT_ON_ERASURE = ("picked_up", "delivered")

Id = Annotated[str, Meta(min_length=1, max_length=MAX_ID_LENGTH)]
TimestampMs = Annotated[int, Meta(ge=MIN_TIMESTAMP_MS, lt=MAX_TIMESTAMP_MS + 1)]
Lat = Annotated[float, Meta(ge=-90, le=90)]
Lng = Annotated[float, Meta(ge=-180, le=180)]
Seconds = Annotated[float, Meta(ge=0, le=30 * 86_400)]
# Phones report an unknown speed or accuracy as a negative number.
SensorReading = Annotated[float, Meta(ge=-1e9, le=1e9)]

# An event's declared fields as (name, value), sorted by name. A missing value has no pair, and an outcome has none.
type ExtraValues = tuple[tuple[str, float | str], ...]
# The encoded name of `extras`. No declared field can have it, and it leaves the name "extras" to producers.
EXTRAS_KEY = "$extras"
SOURCE_KEY = "$source"


class Ping(Struct, gc=False, omit_defaults=True):
    """A courier's GPS fix."""

    courier_id: Id
    ts: TimestampMs
    lat: Lat
    lng: Lng
    speed_mps: SensorReading | None = None
    accuracy_m: SensorReading | None = None
    extras: ExtraValues = field(name=EXTRAS_KEY, default=())


class OrderEvent(Struct, gc=False, omit_defaults=True):
    """An order's assignment to a courier, its progress, or the end of the assignment or of the order."""

    type: Literal["assigned", "arrived", "picked_up", "delivered", "cancelled", "unassigned"]
    order_id: Id
    ts: TimestampMs
    courier_id: Id | None = None
    lat: Lat | None = None
    lng: Lng | None = None
    pickup_by: TimestampMs | None = None
    dropoff_lat: Lat | None = None
    dropoff_lng: Lng | None = None
    deliver_by: TimestampMs | None = None
    poi_type: Id | None = None
    place_id: Id | None = None
    courier_lat: Lat | None = None
    courier_lng: Lng | None = None
    current_eta_s: Seconds | None = None
    route_eta_s: Seconds | None = None
    extras: ExtraValues = field(name=EXTRAS_KEY, default=())

    def __post_init__(self) -> None:
        if self.type != "assigned":
            self.extras = ()
            return
        if self.courier_id is None or self.lat is None or self.lng is None:
            missing = next(name for name in ("courier_id", "lat", "lng") if getattr(self, name) is None)
            raise ValueError(f"`{missing}` is required when `type` is assigned")
        if not (self.lat or self.lng):
            raise ValueError("`lat`, `lng` must be a real pickup point, not (0, 0)")
        self.dropoff_lat, self.dropoff_lng = _normalize_point(self.dropoff_lat, self.dropoff_lng)
        self.courier_lat, self.courier_lng = _normalize_point(self.courier_lat, self.courier_lng)


class RideEvent(Struct, gc=False, omit_defaults=True):
    """A ride request, or its completion or cancellation."""

    request_id: Id
    ts: TimestampMs
    type: Literal["requested", "completed", "cancelled"] = "requested"
    origin_lat: Lat | None = None
    origin_lng: Lng | None = None
    dest_lat: Lat | None = None
    dest_lng: Lng | None = None
    origin_zone: Id | None = None
    dest_zone: Id | None = None
    route_eta_s: Seconds | None = None
    request_type: Id | None = None
    current_eta_s: Seconds | None = None
    extras: ExtraValues = field(name=EXTRAS_KEY, default=())

    def __post_init__(self) -> None:
        if self.type != "requested":
            self.extras = ()
            return
        self.origin_lat, self.origin_lng = _normalize_point(self.origin_lat, self.origin_lng)
        self.dest_lat, self.dest_lng = _normalize_point(self.dest_lat, self.dest_lng)
        if self.origin_lat is None and self.origin_zone is None:
            raise ValueError("a request needs `origin_lat` and `origin_lng` (not 0, 0), or `origin_zone`")
        if self.dest_lat is None and self.dest_zone is None:
            raise ValueError("a request needs `dest_lat` and `dest_lng` (not 0, 0), or `dest_zone`")


class Report(Struct, gc=False):
    """A user's report of how difficult it was to park at a location."""

    report_id: Id
    ts: TimestampMs
    lat: Lat
    lng: Lng
    answer: Literal["easy", "limited"]


class SourceEvent(Struct, gc=False, omit_defaults=True):
    """An event of the declared source named `source`. Events of one source with the same `id` are duplicates."""

    ts: TimestampMs
    id: Id | None = None
    extras: ExtraValues = field(name=EXTRAS_KEY, default=())
    source: str = field(name=SOURCE_KEY, default="")

    @property
    def courier_id(self) -> str | None:
        """The declared field of this name, by which an erasure covers the event."""
        return next((str(value) for name, value in self.extras if name == "courier_id"), None)


def _normalize_point(lat: float | None, lng: float | None) -> tuple[float | None, float | None]:
    """Treat a point as missing if it lacks a coordinate or is (0, 0), which devices send without a GPS fix."""
    if lat is None or lng is None or not (lat or lng):
        return None, None
    return lat, lng


InputEvent = Ping | OrderEvent | RideEvent | Report | SourceEvent

PINGS_TOPIC = "courier-pings"
ORDERS_TOPIC = "order-events"
RIDES_TOPIC = "ride-requests"
REPORTS_TOPIC = "parking-reports"

INPUT_TOPICS: dict[str, type[InputEvent]] = {
    PINGS_TOPIC: Ping,
    ORDERS_TOPIC: OrderEvent,
    RIDES_TOPIC: RideEvent,
    REPORTS_TOPIC: Report,
}
# The field that is each topic's Kafka key.
KEY_FIELDS = {
    PINGS_TOPIC: "courier_id",
    ORDERS_TOPIC: "order_id",
    RIDES_TOPIC: "request_id",
    REPORTS_TOPIC: "report_id",
}
