"""Statistics of earlier pickups: by place, surrounding area, POI type and courier, and for the whole city."""

from typing import NamedTuple, override

from curbcast.features.context import ProcessingContext
from curbcast.features.eta.outcome_history import OutcomeHistory, get_pickup_keys
from curbcast.features.eta.provider import CapturedFeatures
from curbcast.features.eta.scheduled_orders import is_scheduled
from curbcast.features.fleet.rows import Order
from curbcast.features.fleet.transitions import OrderTransition, OutcomeReached


class HistoryValues(NamedTuple):
    """Slowness is the mean log duration, and lateness the mean time past `pickup_by`, minus the long-term mean."""

    place_slowness: float
    place_late_s: float
    block_slowness: float
    block_late_s: float
    district_slowness: float
    district_late_s: float
    courier_slowness: float
    courier_late_s: float
    place_pickups: float
    block_pickups: float
    courier_pickups: float
    city_slowness: float
    poi_type_slowness: float


class PickupHistoryFeatures(OutcomeHistory):
    name = "past-pickups"

    def __init__(self, context: ProcessingContext) -> None:
        super().__init__(context, "pickup")

    def read_features(self, order: Order, timestamp_ms: int) -> HistoryValues:
        """Return the features of `order` from the pickups that are known so far."""
        keys = get_pickup_keys(order.lat, order.lng, order.place_id, order.poi_type)
        return HistoryValues._make(self.read_statistics(keys, order.courier_id))

    @override
    def update_on_order(self, transition: OrderTransition) -> None:
        if type(transition) is OutcomeReached and transition.outcome == "picked_up":
            self.record_pickup(transition.order, transition.ts)

    def record_pickup(self, order: Order, picked_up_at: int) -> None:
        """Add the pickup of `order` to its statistics, unless it was scheduled or is not after the assignment."""
        if picked_up_at > order.assigned_at and not is_scheduled(order):
            keys = get_pickup_keys(order.lat, order.lng, order.place_id, order.poi_type)
            courier_id = order.courier_id if order.picked_up_by in (order.courier_id, None) else None
            duration_s = (picked_up_at - order.assigned_at) / 1000
            self.record_outcome(keys, courier_id, picked_up_at, duration_s, order.pickup_by)


PROVIDERS = [
    CapturedFeatures(
        HistoryValues, lambda context: context.get_operator(PickupHistoryFeatures).read_features, couples_rides=False
    )
]
