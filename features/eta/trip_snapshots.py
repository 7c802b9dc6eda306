"""The entity whose features `trip-eta` captures."""

from msgspec import Struct

from curbcast.schemas.events import RideEvent


class TripRequest(Struct, gc=False):
    """A ride request that has coordinates at both ends."""

    origin_lat: float
    origin_lng: float
    dest_lat: float
    dest_lng: float
    event: RideEvent
