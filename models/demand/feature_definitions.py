"""The named features of the demand networks. Training and serving both use these definitions.

To add a feature, add an entry with a new name to one of the four tables. A trained model receives only the features
that its `model.json` lists, in that order, so existing models are unaffected. Never change what a name computes.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from curbcast.features.demand.od_matrix import Array
from curbcast.models.demand.baseline import LAG_DAYS, LAG_INTERVAL_OFFSETS
from curbcast.models.demand.feature_sources import IntervalSource, TopPairSource
from curbcast.models.demand.lag_features import LAG_FEATURES, LOG_OFFSET, get_log_seasonal_mean

type FeatureFunction[S] = Callable[[S], Array | float]
type FeatureTable[S] = dict[str, FeatureFunction[S]]

# Averages the three intervals before the previous one.
_RECENT_MEAN_WEIGHTS = ((LAG_DAYS == 0) & np.isin(LAG_INTERVAL_OFFSETS, (2, 3, 4))).astype(np.float32) / 3


def _define_lag_features[S](prefix: str, get_lag_features: Callable[[S], Mapping[str, Array]]) -> FeatureTable[S]:
    def define_feature(name: str) -> FeatureFunction[S]:
        return lambda source: get_lag_features(source)[name]

    return {f"{prefix} {name}": define_feature(name) for name in LAG_FEATURES}


def _define_holiday_feature(day_offset: int) -> FeatureFunction[IntervalSource]:
    return lambda source: source.calendar.is_holiday(source.start, day_offset)


# In the order of the fields of `LagAvailability`.
LAG_AVAILABILITY_FEATURES: FeatureTable[IntervalSource] = {
    "last known": lambda source: source.lag_availability.previous,
    "days known": lambda source: source.lag_availability.daily,
    "weeks known": lambda source: source.lag_availability.weekly,
}
# Days after the forecast's date. A holiday affects the previous evening and the next day, and distorts weekly lags.
HOLIDAY_DAY_OFFSETS = (0, 1, -1, -7, -6)
HOLIDAY_FEATURES = {f"holiday {offset:+d}": _define_holiday_feature(offset) for offset in HOLIDAY_DAY_OFFSETS}

# One value for the interval.
CITY_FEATURES: FeatureTable[IntervalSource] = {
    **_define_lag_features("city", lambda source: source.city_lag_features),
    **LAG_AVAILABILITY_FEATURES,
    **HOLIDAY_FEATURES,
}

# One value for each zone, and a last one for a zone without requests.
ZONE_FEATURES: FeatureTable[IntervalSource] = {
    **_define_lag_features("from zone", lambda source: source.outbound_lag_features),
    **_define_lag_features("to zone", lambda source: source.inbound_lag_features),
}

# One value for each top pair.
TOP_PAIR_FEATURES: FeatureTable[TopPairSource] = {
    **_define_lag_features("pair", lambda source: source.lag_features),
    **_define_lag_features("reverse", lambda source: source.reverse_lag_features),
    "fallback over usual": lambda source: (
        3 * (np.log(source.baseline_forecast + np.float32(LOG_OFFSET)) - get_log_seasonal_mean(source.lag_features))
    ),
}

# One value for each of the baseline's pairs.
SHARED_PAIR_FEATURES: FeatureTable[IntervalSource] = {
    "fallback": lambda source: source.log_forecast / 2,
    "usual": lambda source: source.compute_log_ratio(source.baseline.seasonal_mean),
    "rate": lambda source: source.compute_log_ratio(source.baseline.mean_rate),
    "last": lambda source: source.compute_log_ratio(source.baseline.previous_counts),
    "usual last": lambda source: source.compute_log_ratio(source.baseline.previous_seasonal_mean),
    "recent": lambda source: source.compute_log_ratio(source.baseline.sum_weighted_lags(_RECENT_MEAN_WEIGHTS)),
    "same zone": lambda source: source.baseline.origins == source.baseline.dests,
}

# Inputs with a fixed shape, which `inputs` always builds: the hour, and the four lags of ST-ED-RMGC as published.
_FIXED_INPUT_NAMES = ("hour of week", "paper lags")


def list_feature_names() -> tuple[str, ...]:
    """Return the names of all the features, in the order that a newly trained model uses."""
    return (*CITY_FEATURES, *ZONE_FEATURES, *TOP_PAIR_FEATURES, *SHARED_PAIR_FEATURES, *_FIXED_INPUT_NAMES)


@dataclass(frozen=True, kw_only=True)
class FeatureSelection:
    """The features that one model takes from each table, in the order of its input columns."""

    city: FeatureTable[IntervalSource]
    zone: FeatureTable[IntervalSource]
    top_pair: FeatureTable[TopPairSource]
    shared_pair: FeatureTable[IntervalSource]

    @classmethod
    def from_names(cls, feature_names: Iterable[str]) -> Self:
        names = list(feature_names)

        def select_features[S](table: FeatureTable[S]) -> FeatureTable[S]:
            return {name: table[name] for name in names if name in table}

        return cls(
            city=select_features(CITY_FEATURES),
            zone=select_features(ZONE_FEATURES),
            top_pair=select_features(TOP_PAIR_FEATURES),
            shared_pair=select_features(SHARED_PAIR_FEATURES),
        )


def compute_features[S](table: FeatureTable[S], source: S) -> Array:
    """Evaluates each feature of `table` on `source`. The last axis of the float32 result is the features'."""
    columns = np.array([compute_feature(source) for compute_feature in table.values()], np.float32)
    return np.ascontiguousarray(columns.T)
