"""Features that the operators of other models provide for the drop-off point: parking and traffic."""

from typing import NamedTuple

from curbcast.features.eta.point_providers import create_parking_provider, create_traffic_provider
from curbcast.features.fleet.rows import Order


class DropoffParkingValues(NamedTuple):
    dropoff_parking_arrivals: float
    dropoff_parking_extra_s: float
    dropoff_parking_walk_m: float


class DropoffTrafficValues(NamedTuple):
    delivery_trips_slowdown: float
    dropoff_trips_slowdown: float
    delivery_speed_change: float
    dropoff_speed_change: float


def _get_dropoff_point(order: Order) -> tuple[float, float]:
    assert order.dropoff_lat is not None
    assert order.dropoff_lng is not None
    return order.dropoff_lat, order.dropoff_lng


# The `neighbours` parameter in `model.json` lists the groups that a model uses, by these names.
_PROVIDERS_BY_GROUP = {
    "parking": create_parking_provider(DropoffParkingValues, _get_dropoff_point),
    "traffic": create_traffic_provider(DropoffTrafficValues, _get_dropoff_point),
}
PROVIDERS = list(_PROVIDERS_BY_GROUP.values())
FEATURE_GROUPS = {group: provider.feature_names for group, provider in _PROVIDERS_BY_GROUP.items()}
FEATURE_NAMES = tuple(name for names in FEATURE_GROUPS.values() for name in names)
