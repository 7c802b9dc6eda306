"""Converts event times, in epoch milliseconds, to the configured time zone."""

from datetime import date, datetime, timedelta
from functools import lru_cache
from zoneinfo import ZoneInfo

from curbcast.features.public_holidays import load_holidays
from curbcast.schemas.settings import DAY, MINUTE, SECOND, WEEK
from curbcast.schemas.timestamps import QUARTER_HOUR_MS

# 1970-01-01 was a Thursday.
_MONDAY_TO_EPOCH_MS = 3 * DAY
_OFFSET_CACHE_SIZE = 8192


class LocalCalendar:
    """Local times in `timezone`, and the demand intervals of length `interval_ms`."""

    def __init__(self, timezone: str, interval_ms: int, region: str | None = None) -> None:
        """`region` is the ISO 3166 code for holidays and weekends, by default the country of `timezone`."""
        self._holidays = load_holidays(timezone, region)
        self.timezone = ZoneInfo(timezone)
        self.interval_ms = interval_ms
        self._is_weekend_day = lru_cache(lambda day: self._holidays.is_weekend(_convert_to_date(day)))
        # A UTC offset changes only on a quarter hour, so one lookup serves all of a quarter hour's events.
        self._get_utc_offset_ms = lru_cache(maxsize=_OFFSET_CACHE_SIZE)(self._compute_utc_offset_ms)

    def to_local_ms(self, ts: int) -> int:
        """Return the local time at `ts`, as milliseconds since 1970-01-01 00:00 local time."""
        return ts + self._get_utc_offset_ms(ts // QUARTER_HOUR_MS)

    def get_minute_of_week(self, ts: int) -> int:
        """Return the local minutes since Monday 00:00 at `ts`."""
        return (self.to_local_ms(ts) + _MONDAY_TO_EPOCH_MS) % WEEK // MINUTE

    def get_interval_start(self, ts: int) -> int:
        """Return the start of the interval that contains `ts`.

        Intervals are aligned to local time. The hour that repeats when daylight saving time ends has its own intervals.
        """
        return ts - self.to_local_ms(ts) % self.interval_ms

    def is_holiday(self, ts: int, day_offset: int = 0) -> bool:
        """Return whether the local date `day_offset` days after `ts` is a public holiday."""
        return _convert_to_date(self.to_local_ms(ts) // DAY + day_offset) in self._holidays

    def is_weekend(self, ts: int) -> bool:
        """Return whether the local date at `ts` is a weekend day in this place."""
        return self._is_weekend_day(self.to_local_ms(ts) // DAY)

    def list_weekend_days(self, ts: int) -> list[int]:
        """Return the weekend days of the week from `ts` on, with 0 for Monday."""
        first_day = self.to_local_ms(ts) // DAY
        days = filter(self._is_weekend_day, range(first_day, first_day + WEEK // DAY))
        return sorted(_convert_to_date(day).weekday() for day in days)

    def _compute_utc_offset_ms(self, quarter_hour_index: int) -> int:
        local_time = datetime.fromtimestamp(quarter_hour_index * QUARTER_HOUR_MS // SECOND, self.timezone)
        return (local_time.utcoffset() or timedelta()) // timedelta(milliseconds=1)


def _convert_to_date(epoch_day: int) -> date:
    return date(1970, 1, 1) + timedelta(days=epoch_day)
