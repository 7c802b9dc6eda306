"""Features of the order's drop-off, and of its progress towards it."""

from math import isnan, nan
from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from curbcast.features.eta.order_columns import OrderColumns, compute_meters_per_lng_degree, project_point
from curbcast.features.eta.provider import KernelFeatures, build_feature_dtype
from curbcast.features.eta.snapshots import SnapshotPrefixRows
from curbcast.schemas.kernels import ArrayType, kernel

_FEATURE_DTYPE = build_feature_dtype(
    *("carried_s", "arrived_s", "pickup_estimate_s", "fallback_leg_s"),
    *("dropoff_m", "remaining_m", "dropoff_closing_mps", "dropoff_lat", "dropoff_lng"),
)


@kernel
def _write_features(
    snapshots: SnapshotPrefixRows, features: Annotated[NDArray[np.void], ArrayType(_FEATURE_DTYPE)]
) -> None:
    for index in range(len(features)):
        snapshot = snapshots[index]
        row = features[index]
        now = snapshot["now"]
        is_waiting = isnan(snapshot["picked_up_at"])
        row["carried_s"] = (now - snapshot["picked_up_at"]) / 1000
        row["arrived_s"] = (now - snapshot["arrived_at"]) / 1000 if is_waiting else nan
        row["pickup_estimate_s"] = (snapshot["pickup_eta_at"] - now) / 1000 if is_waiting else nan
        row["fallback_leg_s"] = snapshot["fallback_leg_s"]

        scale = compute_meters_per_lng_degree(snapshot["lat"])
        position_m = project_point(snapshot["position_lat"], snapshot["position_lng"], snapshot, scale)
        previous_fix_m = project_point(snapshot["previous_fix_lat"], snapshot["previous_fix_lng"], snapshot, scale)
        dropoff_m = project_point(snapshot["dropoff_lat"], snapshot["dropoff_lng"], snapshot, scale)
        distance_m = abs(dropoff_m - position_m)
        row["dropoff_m"] = distance_m
        # With no other stop.
        row["remaining_m"] = abs(position_m) + abs(dropoff_m) if is_waiting else distance_m
        approach_s = (snapshot["position_ts"] - snapshot["previous_fix_ts"]) / 1000
        row["dropoff_closing_mps"] = (abs(dropoff_m - previous_fix_m) - distance_m) / max(approach_s, 1.0)
        row["dropoff_lat"] = snapshot["dropoff_lat"]
        row["dropoff_lng"] = snapshot["dropoff_lng"]


PROVIDERS = [
    KernelFeatures[OrderColumns](_FEATURE_DTYPE, lambda batch, features: _write_features(batch.snapshots, features))
]
