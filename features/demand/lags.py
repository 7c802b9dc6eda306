"""Defines the earlier intervals that a forecast uses. Days and weeks follow the local clock."""

from typing import NamedTuple

from curbcast.features.calendar import LocalCalendar
from curbcast.schemas.settings import DAY

DAYS_PER_WEEK = 7
RECENT_LAG_COUNT = 6
DAILY_LAG_DAYS = (1, 2, 3, 4, 5, 6)
WEEKLY_LAG_DAYS = (7, 14, 21, 28)
# The values of `Lag.intervals` on each earlier day; -1 is the interval after the forecast's time of day.
INTERVAL_OFFSETS = range(-1, RECENT_LAG_COUNT + 1)


class Lag(NamedTuple):
    """The interval that is `days` local days and `intervals` intervals before the forecast interval."""

    days: int
    intervals: int


# The recent intervals, newest first, then a grid of the daily and weekly lags by `INTERVAL_OFFSETS`.
LAGS = (
    *(Lag(0, offset) for offset in range(1, RECENT_LAG_COUNT + 1)),
    *(Lag(days, offset) for days in DAILY_LAG_DAYS + WEEKLY_LAG_DAYS for offset in INTERVAL_OFFSETS),
)


def subtract_local_days(calendar: LocalCalendar, start: int, days: int) -> int:
    """Return the start of the interval at the same local time as `start`, `days` days earlier.

    If a daylight saving change skipped that time, it returns an adjacent interval.
    """
    utc_estimate = start - days * DAY
    utc_offset_change = calendar.to_local_ms(start) - days * DAY - calendar.to_local_ms(utc_estimate)
    return calendar.get_interval_start(utc_estimate + utc_offset_change)


def compute_lag_starts(calendar: LocalCalendar, start: int) -> list[int]:
    """Return the start of each of `LAGS`, for the forecast of the interval at `start`."""
    recent_starts = []
    oldest_start = start
    for _ in range(RECENT_LAG_COUNT):
        oldest_start = calendar.get_interval_start(oldest_start - 1)
        recent_starts.append(oldest_start)
    next_start = calendar.get_interval_start(start + calendar.interval_ms)
    # One start for each of `INTERVAL_OFFSETS`.
    anchors = [next_start, start, *recent_starts]

    lag_starts = list(recent_starts)
    for days in DAILY_LAG_DAYS + WEEKLY_LAG_DAYS:
        lag_starts += shift_by_local_days(calendar, anchors, days)
    return lag_starts


def shift_by_local_days(calendar: LocalCalendar, starts: list[int], days: int) -> list[int]:
    """Apply `subtract_local_days` to each of `starts`, which are sorted and span at most a day."""
    shifts = {start - subtract_local_days(calendar, start, days) for start in (*starts[:2], starts[-1])}
    if len(shifts) > 1:
        return [subtract_local_days(calendar, start, days) for start in starts]
    # No clock change lies among them, so one shift saves a calendar lookup for each.
    shift = shifts.pop()
    return [start - shift for start in starts]
