"""Groups of trip features that the encoder and the augmentation treat alike, and their selection by name."""

from collections.abc import Sequence

import torch
from torch import Tensor

from curbcast.features.eta.trip_features import FEATURE_INDEX

COORDINATES = ("origin_lat", "origin_lng", "dest_lat", "dest_lng")
SLOWDOWN_WINDOWS = ("15m", "1h", "6h", "usual")
CITY_SLOWDOWNS = tuple(f"city_slowdown_{window}" for window in SLOWDOWN_WINDOWS)
ROUTER_SLOWDOWNS = tuple(f"router_slowdown_{window}" for window in SLOWDOWN_WINDOWS)
EVIDENCE = ("city_evidence", "router_evidence")
CELL_SLOWDOWNS = ("origin_slowdown_1h", "origin_slowdown_usual", "dest_slowdown_1h", "dest_slowdown_usual")
SPEED_CHANGES = ("city_speed_change", "origin_speed_change", "dest_speed_change")

_SPECIALLY_ENCODED = {
    *("distance_m", "distance_eta_s", "route_eta_s", "current_eta_s", "minute_of_week", "request_type"),
    *COORDINATES,
    *CITY_SLOWDOWNS,
    *ROUTER_SLOWDOWNS,
    *EVIDENCE,
    *CELL_SLOWDOWNS,
    *SPEED_CHANGES,
}


def list_generic_columns(column_count: int) -> list[int]:
    """Return those of `column_count` columns that get the generic quantile transform: new and declared features."""
    special_columns = get_column_indices(tuple(_SPECIALLY_ENCODED))
    return [index for index in range(column_count) if index not in special_columns]


def get_column_indices(names: Sequence[str]) -> list[int]:
    """Return the index of each of `names` in the feature matrix."""
    return [FEATURE_INDEX[name] for name in names]


def select_columns(x: Tensor, names: Sequence[str]) -> Tensor:
    """Return a copy of the columns `names` of the feature matrix `x`."""
    return x.index_select(1, torch.tensor(get_column_indices(names)))


def select_column(x: Tensor, name: str) -> Tensor:
    """Return a view of the column `name` of the feature matrix `x`, shaped (rows, 1)."""
    return x.narrow(1, FEATURE_INDEX[name], 1)
