"""Keeps each delivery ETA later than the pickup ETA of the same trigger."""

from math import isnan

from curbcast.features.eta.columns import view_records
from curbcast.features.eta.quotes import EtaQuotes, QuoteRows
from curbcast.features.eta.requests import RequestRows
from curbcast.features.eta.snapshots import SNAPSHOT_PREFIX_DTYPE, SnapshotPrefixRows
from curbcast.features.geo import compute_distance_m
from curbcast.schemas.kernels import kernel

# Along the straight line from the pickup to the drop-off point.
_MAX_SPEED_MPS = 25.0
# A drop-off point that is further away is more likely wrong.
_MAX_TRAVEL_S = 1800.0


def bound_delivery_requests(pickup_quotes: EtaQuotes, delivery_rows: RequestRows) -> None:
    """Raise the `min_eta_s` of the `delivery_rows` that were queued together with the requests of `pickup_quotes`."""
    snapshots = view_records(pickup_quotes.requests.values, SNAPSHOT_PREFIX_DTYPE)
    _raise_minimum_etas(snapshots, pickup_quotes.rows, delivery_rows)


@kernel
def _raise_minimum_etas(snapshots: SnapshotPrefixRows, quotes: QuoteRows, delivery_rows: RequestRows) -> None:
    for index in range(len(snapshots)):
        snapshot = snapshots[index]
        if not isnan(snapshot["delivery_index"]):
            request = delivery_rows[int(snapshot["delivery_index"])]
            trip_m = compute_distance_m(
                snapshot["lat"], snapshot["lng"], snapshot["dropoff_lat"], snapshot["dropoff_lng"]
            )
            min_eta_s = quotes[index]["eta_s"] + min(trip_m / _MAX_SPEED_MPS, _MAX_TRAVEL_S)
            request["min_eta_s"] = max(request["min_eta_s"], min_eta_s)
