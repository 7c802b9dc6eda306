"""Statistics of earlier deliveries: by pickup place, drop-off area, POI type and courier, and for the whole city."""

from typing import NamedTuple, override

from curbcast.features.context import ProcessingContext
from curbcast.features.eta.outcome_history import HistoryKeys, OutcomeHistory, build_area_keys, get_pickup_keys
from curbcast.features.eta.provider import CapturedFeatures
from curbcast.features.eta.scheduled_orders import is_scheduled
from curbcast.features.fleet.rows import Order
from curbcast.features.fleet.transitions import OrderTransition, OutcomeReached
from curbcast.features.geo import compute_distance_m

_REFERENCE_TRIP_M = 6000
# The stop at the drop-off point takes about as long as travelling this far.
_STOP_M = 1500


class DeliveryHistoryValues(NamedTuple):
    """Slowness is the mean log of `_compute_leg_s`, and lateness the mean time past `deliver_by`, minus the city's."""

    place_delivery_slowness: float
    place_delivery_late_s: float
    dropoff_block_slowness: float
    dropoff_block_late_s: float
    dropoff_district_slowness: float
    dropoff_district_late_s: float
    courier_delivery_slowness: float
    courier_delivery_late_s: float
    place_deliveries: float
    dropoff_block_deliveries: float
    courier_deliveries: float
    city_delivery_slowness: float
    poi_type_delivery_slowness: float


class DeliveryHistoryFeatures(OutcomeHistory):
    name = "past-deliveries"

    def __init__(self, context: ProcessingContext) -> None:
        super().__init__(context, "delivery")

    def read_features(self, order: Order, timestamp_ms: int) -> DeliveryHistoryValues:
        """Return the features of `order`, which has a drop-off point, from the deliveries that are known so far."""
        return DeliveryHistoryValues._make(self.read_statistics(_build_keys(order), order.courier_id))

    @override
    def update_on_order(self, transition: OrderTransition) -> None:
        if type(transition) is not OutcomeReached or transition.outcome != "delivered":
            return
        order = transition.order
        if order.dropoff_lat is not None and transition.ts > order.assigned_at and not is_scheduled(order):
            courier_id = order.courier_id if order.delivered_by in (order.courier_id, None) else None
            duration_s = _compute_leg_s(order, transition.ts)
            self.record_outcome(_build_keys(order), courier_id, transition.ts, duration_s, order.deliver_by)


def _compute_leg_s(order: Order, delivered_at: int) -> float:
    """Return the time from the pickup of `order` until `delivered_at`, scaled to a trip of `_REFERENCE_TRIP_M`."""
    assert order.dropoff_lat is not None
    assert order.dropoff_lng is not None
    # Without a pickup event, assume that it was halfway.
    picked_up_at = order.picked_up_at or (order.assigned_at + delivered_at) / 2
    trip_m = compute_distance_m(order.lat, order.lng, order.dropoff_lat, order.dropoff_lng)
    return max(0, delivered_at - picked_up_at) / 1000 * (_REFERENCE_TRIP_M + _STOP_M) / (trip_m + _STOP_M)


def _build_keys(order: Order) -> HistoryKeys:
    assert order.dropoff_lat is not None
    assert order.dropoff_lng is not None
    place_key, _, _, poi_key = get_pickup_keys(order.lat, order.lng, order.place_id, order.poi_type)
    return (place_key, *build_area_keys(order.dropoff_lat, order.dropoff_lng), poi_key)


PROVIDERS = [
    CapturedFeatures(
        DeliveryHistoryValues,
        lambda context: context.get_operator(DeliveryHistoryFeatures).read_features,
        couples_rides=False,
    )
]
