"""Each zone's past outbound requests, at the intervals that a forecast for several intervals needs."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from curbcast.features.calendar import LocalCalendar
from curbcast.features.demand.lags import DAILY_LAG_DAYS, WEEKLY_LAG_DAYS, shift_by_local_days
from curbcast.features.demand.od_matrix import Array, OdMatrix
from curbcast.schemas.settings import HOUR

# The days before an interval at which `OutboundHistory` has a count. 0 is the interval itself.
HISTORY_LAG_DAYS = (0, *DAILY_LAG_DAYS, *WEEKLY_LAG_DAYS)
# The past intervals are those at each of this many hours before the forecast.
_PAST_HOUR_COUNT = 24


@dataclass(frozen=True)
class OutboundHistory:
    """Each array is shaped (intervals, `HISTORY_LAG_DAYS`, zones), with NaN where a count is not known."""

    # The intervals to forecast, beginning with the one that has just opened.
    future_starts: list[int]
    future_lags: Array
    past_lags: Array


def build_outbound_history(
    calendar: LocalCalendar, start: int, horizon: int, zone_count: int, get_counts: Callable[[int], OdMatrix | None]
) -> OutboundHistory:
    """Return the history for the `horizon` intervals from `start` on. `get_counts` gives the valid counts."""

    def stack_lags(starts: list[int]) -> Array:
        lags = np.full((len(starts), len(HISTORY_LAG_DAYS), zone_count), np.nan, np.float32)
        for lag_index, days in enumerate(HISTORY_LAG_DAYS):
            for index, lag_start in enumerate(shift_by_local_days(calendar, starts, days)):
                if lag_start < start and (matrix := get_counts(lag_start)) is not None:
                    outbound = matrix.marginals[0, :zone_count]
                    lags[index, lag_index] = 0
                    lags[index, lag_index, : len(outbound)] = outbound
        return lags

    future_starts = [calendar.get_interval_start(start + index * calendar.interval_ms) for index in range(horizon)]
    past_starts = [calendar.get_interval_start(start - 1 - hours * HOUR) for hours in range(_PAST_HOUR_COUNT)]
    return OutboundHistory(future_starts, stack_lags(future_starts), stack_lags(past_starts))
