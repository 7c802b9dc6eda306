"""The feature set of `trip-eta`, from the modules in `trip_providers`."""

from curbcast.features.eta import trip_providers
from curbcast.features.eta.columns import Array, ColumnLayout, RequestColumns
from curbcast.features.eta.feature_set import FeatureSet
from curbcast.features.eta.requests import EtaRequests
from curbcast.features.eta.trip_snapshots import TripRequest

FEATURE_SET = FeatureSet[TripRequest, RequestColumns](trip_providers, first_modules=("request", "traffic"))
FEATURE_NAMES = FEATURE_SET.layout.names
FEATURE_INDEX = FEATURE_SET.layout.index

# The columns of a request's snapshot. The published route ETA is the request's own, or else the one from the distance.
SNAPSHOT_LAYOUT = ColumnLayout((*FEATURE_SET.captured_names, "published_route_eta_s", "fallback_s"))


def build_feature_matrix(requests: EtaRequests) -> Array:
    """Return a float32 row of `FEATURE_NAMES` for each of `requests`, with NaN for a missing value."""
    return FEATURE_SET.build_matrix(RequestColumns(requests.values, requests.layout))
