"""Providers of what other models' operators know about one of an order's points: its parking and its traffic.

Their features are missing unless that model is enabled and a deployed model of the order's ETA requires them.
"""

from collections.abc import Callable
from typing import NamedTuple

from curbcast.features.context import ProcessingContext
from curbcast.features.eta.provider import CapturedFeatures
from curbcast.features.fleet.rows import Order
from curbcast.features.parking.parking_operator import ParkingOperator
from curbcast.features.traffic.trip_slowdowns import TrafficFeatures

# Returns the latitude and longitude of one of an order's points.
type PointGetter = Callable[[Order], tuple[float, float]]


def create_parking_provider[V: NamedTuple](values_type: type[V], get_point: PointGetter) -> CapturedFeatures[Order]:
    """Return a provider whose `values_type` has the arrivals, the extra seconds and the metres walked at the point."""

    def create_reader(context: ProcessingContext) -> Callable[[Order, int], V] | None:
        if not context.is_task_enabled("parking"):
            return None
        parking = context.get_operator(ParkingOperator)
        return lambda order, ts: values_type._make(parking.get_arrival_summary(*get_point(order), ts))

    return CapturedFeatures(values_type, create_reader, is_on_demand=True, couples_rides=False)


def create_traffic_provider[V: NamedTuple](values_type: type[V], get_point: PointGetter) -> CapturedFeatures[Order]:
    """Return a provider whose `values_type` has the slowdown and the speed change, each city-wide and at the point."""

    def create_reader(context: ProcessingContext) -> Callable[[Order, int], V] | None:
        if not context.is_task_enabled("trip-eta"):
            return None
        traffic = context.get_operator(TrafficFeatures)
        return lambda order, ts: values_type._make(traffic.get_point_features(*get_point(order), ts))

    return CapturedFeatures(values_type, create_reader, is_on_demand=True)
