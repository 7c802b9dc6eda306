"""The kernels of `OutcomeHistory`: moving averages of the log time to an outcome, and of its lateness."""

from math import isnan, log, nan
from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from curbcast.features.state.array_table import RowLayout
from curbcast.schemas.kernels import ArrayType, kernel

# In place of a slot: the row does not exist, or is not to be updated.
NO_ROW = -1

# The windows of the moving averages, in outcomes.
_LOCAL_WINDOW = 30
_RECENT_WINDOW = 100
_LONG_TERM_WINDOW = 3000
# For each slot parameter of `add_outcome`.
_WINDOWS = (*(_LOCAL_WINDOW,) * 3, _RECENT_WINDOW, _RECENT_WINDOW, _LONG_TERM_WINDOW, _LOCAL_WINDOW)
# A mean is shrunk towards the city's long-term mean, which has the weight of this many outcomes.
_PRIOR_WEIGHT = 2
# Added to a duration before its logarithm is taken, so that very short ones do not dominate the mean.
_LOG_OFFSET_S = 300
_MAX_LATENESS_S = 900.0

STATISTICS_LAYOUT = RowLayout(
    (
        ("outcome_count", "<i8", 0),
        ("mean_log_duration", "<f8", 0.0),
        # The number of those outcomes that had a deadline, and their mean seconds past it.
        ("deadline_count", "<i8", 0),
        ("mean_lateness_s", "<f8", 0.0),
    )
)

type _StatisticsRows = Annotated[NDArray[np.void], ArrayType(STATISTICS_LAYOUT.dtype)]
# The values of the four fields above.
type _Statistics = tuple[int, float, int, float]


@kernel
def read_history_values(
    places: _StatisticsRows,
    couriers: _StatisticsRows,
    place_slot: int,
    block_slot: int,
    district_slot: int,
    poi_type_slot: int,
    recent_slot: int,
    long_term_slot: int,
    courier_slot: int,
) -> tuple[float, ...]:
    """Return the fields of `HistoryValues`. `courier_slot` indexes `couriers`, and the others `places`."""
    prior = _read_statistics(places, long_term_slot)
    place = _compare_with_prior(places, place_slot, prior)
    block = _compare_with_prior(places, block_slot, prior)
    district = _compare_with_prior(places, district_slot, prior)
    courier = _compare_with_prior(couriers, courier_slot, prior)
    poi_type_slowness = _compare_with_prior(places, poi_type_slot, prior)[0]
    city_slowness = _read_statistics(places, recent_slot)[1] - prior[1] if prior[0] else nan
    means = (place[0], place[1], block[0], block[1], district[0], district[1], courier[0], courier[1])
    return (*means, place[2], block[2], courier[2], city_slowness, poi_type_slowness)


@kernel
def add_outcome(
    places: _StatisticsRows,
    couriers: _StatisticsRows,
    place_slot: int,
    block_slot: int,
    district_slot: int,
    poi_type_slot: int,
    recent_slot: int,
    long_term_slot: int,
    courier_slot: int,
    updated_at_ms: int,
    duration_s: float,
    lateness_s: float,
) -> None:
    """Add an outcome `duration_s` after its assignment to each slot. `lateness_s` is NaN without a deadline."""
    log_duration = log(duration_s + _LOG_OFFSET_S)
    if not isnan(lateness_s):
        lateness_s = max(-_MAX_LATENESS_S, min(lateness_s, _MAX_LATENESS_S))
    slots = (place_slot, block_slot, district_slot, poi_type_slot, recent_slot, long_term_slot, courier_slot)
    for index, slot in enumerate(slots):
        if slot == NO_ROW:
            continue
        row = couriers[slot] if index == len(slots) - 1 else places[slot]
        # A mean is arithmetic up to this many values, then exponential.
        window = _WINDOWS[index]
        row["outcome_count"] += 1
        row["mean_log_duration"] += (log_duration - row["mean_log_duration"]) / min(row["outcome_count"], window)
        if not isnan(lateness_s):
            row["deadline_count"] += 1
            row["mean_lateness_s"] += (lateness_s - row["mean_lateness_s"]) / min(row["deadline_count"], window)
        row["updated_at_ms"] = max(updated_at_ms, row["updated_at_ms"])
        row["is_dirty"] = True


def _read_statistics(rows: _StatisticsRows, slot: int) -> _Statistics:
    if slot == NO_ROW:
        return 0, 0.0, 0, 0.0
    row = rows[slot]
    return row["outcome_count"], row["mean_log_duration"], row["deadline_count"], row["mean_lateness_s"]


def _compare_with_prior(rows: _StatisticsRows, slot: int, prior: _Statistics) -> tuple[float, float, float]:
    """Return the two means in `slot` minus those of `prior`, shrunk towards 0, and the capped number of outcomes."""
    outcome_count, mean_log_duration, deadline_count, mean_lateness_s = _read_statistics(rows, slot)
    _, prior_log_duration, _, prior_lateness_s = prior
    slowness = (mean_log_duration - prior_log_duration) * outcome_count / (outcome_count + _PRIOR_WEIGHT)
    lateness_s = (mean_lateness_s - prior_lateness_s) * deadline_count / (deadline_count + _PRIOR_WEIGHT)
    return slowness, lateness_s, float(min(outcome_count, _LOCAL_WINDOW))
