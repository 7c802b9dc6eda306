"""The feature set of `pickup-eta`, from the modules in `pickup_providers`."""

from curbcast.features.eta import pickup_providers
from curbcast.features.eta.columns import Array
from curbcast.features.eta.feature_set import FeatureSet
from curbcast.features.eta.order_columns import OrderColumns
from curbcast.features.eta.requests import EtaRequests
from curbcast.features.fleet.rows import Order

FEATURE_SET = FeatureSet[Order, OrderColumns](
    pickup_providers, first_modules=("order", "other_orders", "poi_type", "history", "cross_model", "route")
)
FEATURE_NAMES = FEATURE_SET.layout.names
FEATURE_INDEX = FEATURE_SET.layout.index


def build_feature_matrix(requests: EtaRequests) -> Array:
    """Return a float32 row of `FEATURE_NAMES` for each of `requests`, with NaN for a missing value."""
    return FEATURE_SET.build_matrix(OrderColumns(requests))
