"""`OrderColumns`: a batch of orders' requests as columns, with the times and geometry that providers share."""

from functools import cached_property
from typing import Any

import numpy as np

from curbcast.features.eta.columns import Array, RequestColumns, view_records
from curbcast.features.eta.requests import EtaRequests
from curbcast.features.eta.snapshots import RELATED_ORDER_DTYPE, SNAPSHOT_PREFIX_DTYPE
from curbcast.features.geo import METERS_PER_DEGREE, RADIANS_PER_DEGREE

_TIME_COLUMNS = (
    "assigned_at",
    "pickup_by",
    "deliver_by",
    "current_eta_at",
    "position_ts",
    "stop_ts",
    "previous_fix_ts",
    "stationary_since",
)
_POINTS = ("position", "dropoff", "stop", "previous_fix")


class OrderColumns(RequestColumns):
    """Kernels read the attributes. The properties are for providers that use numpy, and are computed on first use."""

    def __init__(self, requests: EtaRequests) -> None:
        super().__init__(requests.values, requests.layout)
        self.snapshots = view_records(requests.values, SNAPSHOT_PREFIX_DTYPE)
        # Each of `request_rows` has a range of `other_orders`: the other unfinished orders of the request's courier.
        self.request_rows = requests.rows
        self.other_orders = view_records(requests.related, RELATED_ORDER_DTYPE)

    @cached_property
    def seconds_until(self) -> dict[str, Array]:
        """For each timestamp column: the seconds from the request until it, negative if it is in the past."""
        return {name: (self[name] - self["now"]) / 1000 for name in _TIME_COLUMNS}

    @cached_property
    def offset_m(self) -> dict[str, Array]:
        """For each of `_POINTS`: the result of `project_point`."""
        scale = compute_meters_per_lng_degree(self["lat"])
        return {point: project_point(self[f"{point}_lat"], self[f"{point}_lng"], self, scale) for point in _POINTS}

    @cached_property
    def distance_m(self) -> dict[str, Array]:
        """For each of `_POINTS`: its distance from the pickup location."""
        return {point: np.abs(offset_m) for point, offset_m in self.offset_m.items()}


def compute_meters_per_lng_degree(lat: Any) -> Any:
    """Return the length of a degree of longitude at `lat`, which is a number or an array."""
    return np.cos(lat * RADIANS_PER_DEGREE) * METERS_PER_DEGREE


def project_point(lat: Any, lng: Any, origin: Any, meters_per_lng_degree: Any) -> Any:
    """Return the metres from the `lat` and `lng` of `origin` to (`lat`, `lng`), with the real part pointing east.

    The values are numbers or arrays. Within a city, a length on this plane equals the great-circle distance, also
    across the antimeridian.
    """
    lng_offset = lng - origin["lng"]
    east_m = (lng_offset - 360 * np.rint(lng_offset / 360)) * meters_per_lng_degree
    return east_m + 1j * ((lat - origin["lat"]) * METERS_PER_DEGREE)
