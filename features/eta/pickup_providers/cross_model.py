"""Features that the operators of other models provide for the pickup location: parking, traffic and demand.

A group is missing unless its model is enabled and a deployed pickup model requires it.
"""

from collections.abc import Callable
from typing import NamedTuple

from curbcast.features.context import ProcessingContext
from curbcast.features.demand.counter_operator import OdCounterOperator
from curbcast.features.eta.point_providers import create_parking_provider, create_traffic_provider
from curbcast.features.eta.provider import CapturedFeatures
from curbcast.features.fleet.rows import Order


class ParkingValues(NamedTuple):
    parking_arrivals: float
    parking_extra_s: float
    parking_walk_m: float


class TrafficValues(NamedTuple):
    trips_slowdown: float
    trips_slowdown_near: float
    speed_change: float
    speed_change_near: float


class DemandValues(NamedTuple):
    requests_near: float


def _get_pickup_point(order: Order) -> tuple[float, float]:
    return order.lat, order.lng


def _create_demand_reader(context: ProcessingContext) -> Callable[[Order, int], DemandValues] | None:
    if not context.is_task_enabled("od-demand"):
        return None
    counters = context.get_operator(OdCounterOperator)

    def read_features(order: Order, timestamp_ms: int) -> DemandValues:
        return DemandValues(requests_near=counters.count_recent_requests(order.lat, order.lng, timestamp_ms))

    return read_features


# The `neighbours` parameter in `model.json` lists the groups that a model uses, by these names.
_PROVIDERS_BY_GROUP = {
    "parking": create_parking_provider(ParkingValues, _get_pickup_point),
    "traffic": create_traffic_provider(TrafficValues, _get_pickup_point),
    "demand": CapturedFeatures(DemandValues, _create_demand_reader, is_on_demand=True),
}
PROVIDERS = list(_PROVIDERS_BY_GROUP.values())
FEATURE_GROUPS = {group: provider.feature_names for group, provider in _PROVIDERS_BY_GROUP.items()}
FEATURE_NAMES = tuple(name for names in FEATURE_GROUPS.values() for name in names)
