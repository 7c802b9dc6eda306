"""The JSON values of the public Redis keys. Timestamps are epoch milliseconds."""

from typing import Literal

from msgspec import Struct

OrderStatus = Literal["assigned", "picked_up", "delivered", "cancelled", "unassigned"]

MIN_LISTED_RISK = 0.1


class Eta(Struct, frozen=True, gc=False):
    """A pickup or delivery prediction made at `ts`. `eta_s`, `low_s` and `high_s` are relative to `ts`."""

    ts: int
    eta_s: float
    low_s: float
    high_s: float
    model: str
    # The probability, at `ts`, of missing the order's deadline, or None if it has none.
    late_probability: float | None = None

    @property
    def at(self) -> int:
        """The predicted time in epoch milliseconds."""
        return self.ts + round(self.eta_s * 1000)


class OpenOrder(Struct, gc=False):
    """One of a courier's unfinished orders."""

    order_id: str
    status: OrderStatus
    pickup_eta: int | None
    delivery_eta: int | None = None


class CourierState(Struct, gc=False):
    """The value of `<prefix>:courier:<id>`. `ts` is the time of the position or, without one, of the last event."""

    courier_id: str
    ts: int
    lat: float | None
    lng: float | None
    orders: list[OpenOrder]


class OrderState(Struct, gc=False):
    """The value of `<prefix>:order:<id>`. While the order is `unassigned`, it has no courier or latest ETA."""

    order_id: str
    courier_id: str | None
    status: OrderStatus
    assigned_at: int
    lat: float
    lng: float
    pickup_by: int | None
    promise: Eta | None
    latest: Eta | None
    deliver_by: int | None = None
    arrived_at: int | None = None
    picked_up_at: int | None = None
    delivered_at: int | None = None
    # The number of earlier orders with this id.
    reuse_count: int = 0
    # Together they version the value: the time of the id's latest event, and a number that a late event raises.
    last_event_at: int = 0
    revision: int = 0
    delivery_promise: Eta | None = None
    delivery_latest: Eta | None = None


class Load(Struct, gc=False):
    """A field of `<prefix>:loads`, for each courier with unfinished orders.

    `late` gives the seconds by which each order's latest ETA exceeds its `pickup_by`. `pickup_risks` gives the
    latest `late_probability` of each waiting order for which that is at least `MIN_LISTED_RISK`, and
    `delivery_risks` the same for deliveries.
    """

    orders: int
    late: dict[str, float]
    pickup_risks: dict[str, float] = {}
    delivery_risks: dict[str, float] = {}


class WorkerHealth(Struct):
    """A field of `<prefix>:workers`, rewritten every second. Counters are cumulative since the worker started."""

    worker: str
    written_at: int
    shards: list[int]
    owns_city: bool
    clock: int
    live: bool
    events_per_s: float
    predictions_per_s: float
    lag: int
    delay_p50_ms: float | None
    delay_p95_ms: float | None
    models: dict[str, str]
    dead_letters: dict[str, int]
    counts: dict[str, int]
    metrics: str | None = None
    # The `topic/partition` of each partition that has no leader that responds.
    stalled_partitions: list[str] = []
    # The HOST:PORT of the query API.
    api: str | None = None
    # The declared features that were added to the state, and whose window is not full yet.
    filling_features: list[str] = []
