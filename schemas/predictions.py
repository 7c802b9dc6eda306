"""Records of the output topics.

Timestamps are epoch milliseconds. `low_s` and `high_s` bound an 80% prediction interval.
"""

from typing import Literal

from msgspec import Struct

from curbcast.schemas.events import RESEND_WINDOW_MS

FALLBACK = "fallback"


class Prediction(Struct, gc=False):
    """The fields of every prediction: an `id` that is stable across replays, and the `model` version or `fallback`."""

    id: str
    model: str


def are_same_request(first_ms: int, second_ms: int) -> bool:
    """Return whether two records with one `id`, at the event times `first_ms` and `second_ms`, are duplicates.

    Orders that share an id begin more than `RESEND_WINDOW_MS` apart, even once their numbering has started again.
    """
    return abs(first_ms - second_ms) <= RESEND_WINDOW_MS


class OrderEta(Prediction, gc=False):
    """The fields of a `PickupEta` and of a `DeliveryEta`."""

    kind: Literal["promise", "update"]
    order_id: str
    courier_id: str
    ts: int
    eta_s: float
    low_s: float
    high_s: float
    open_orders: int
    # The probability of missing the order's deadline, or None if it has none.
    late_probability: float | None = None


class PickupEta(OrderEta, gc=False):
    """Seconds from `ts` until the order is picked up."""


class DeliveryEta(OrderEta, gc=False):
    """Seconds from `ts` until the order is delivered."""


class TripEta(Prediction, gc=False):
    """Seconds from `ts` until the ride is completed."""

    request_id: str
    ts: int
    eta_s: float
    low_s: float
    high_s: float
    route_eta_s: float


class DemandHorizon(Struct, frozen=True, gc=False):
    """Expected requests from one zone in the interval at `interval_start`, with an 80% prediction interval."""

    interval_start: int
    total: float
    low: float
    high: float


class OdDemand(Prediction, gc=False):
    """Expected requests from one zone to each other zone in the interval that has just begun."""

    interval_start: int
    interval_s: int
    origin_zone: str
    demand: dict[str, float]
    # For this interval and those after it.
    horizons: list[DemandHorizon] = []


class ParkingDifficulty(Prediction, gc=False):
    """The predicted parking difficulty at an order's pickup point."""

    order_id: str
    ts: int
    cell: str
    level: Literal["easy", "medium", "limited"]
    p_limited: float
    arrivals: int
    reports: int = 0


class FeatureLog(Prediction, gc=False):
    """The inputs of the ETA with this `id` from the model `task`. A missing feature is null, and a category is text."""

    task: str
    ts: int
    order_id: str | None
    courier_id: str | None
    request_id: str | None
    eta_s: float
    features: dict[str, float | str | None]


class DeadLetter(Struct, gc=False):
    """An input record that was rejected, with the reason."""

    topic: str
    partition: int
    offset: int
    reason: str
    value_base64: str
    key_base64: str | None = None
    cut: bool = False


DEAD_LETTERS_TOPIC = "dead-letters"
FEATURE_LOG_TOPIC = "feature-log"
