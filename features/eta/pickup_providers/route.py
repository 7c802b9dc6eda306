"""The router's time to the pickup, as it was at the assignment."""

from math import nan
from typing import NamedTuple

from curbcast.features.eta.provider import CapturedFeatures
from curbcast.features.fleet.rows import Order


class RouteValues(NamedTuple):
    route_eta_s: float


_MISSING_ROUTE = RouteValues(nan)


def _read_features(order: Order, _timestamp_ms: int) -> RouteValues:
    # A router that returns 0 has found no route.
    return RouteValues(order.route_eta_s) if order.route_eta_s else _MISSING_ROUTE


PROVIDERS = [CapturedFeatures(RouteValues, lambda _: _read_features, couples_rides=False)]
