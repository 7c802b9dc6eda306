"""The type of the pickup's point of interest (POI), as a categorical feature."""

from functools import lru_cache
from math import nan
from typing import NamedTuple

import mmh3

from curbcast.features.eta.provider import CapturedFeatures
from curbcast.features.fleet.rows import Order

# A float32 represents every integer below this exactly.
_CODE_COUNT = 2**24


class PoiTypeValues(NamedTuple):
    poi_code: float


@lru_cache(maxsize=1024)
def _hash_poi_type(poi_type: str | None) -> PoiTypeValues:
    return PoiTypeValues(poi_code=mmh3.hash(poi_type, signed=False) % _CODE_COUNT if poi_type else nan)


def _read_features(order: Order, timestamp_ms: int) -> PoiTypeValues:
    return _hash_poi_type(order.poi_type)


PROVIDERS = [CapturedFeatures(PoiTypeValues, lambda context: _read_features, couples_rides=False)]
