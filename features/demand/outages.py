"""Distinguishes an interval with little or no demand from an outage, in which requests were not received."""

from collections.abc import Iterator
from itertools import islice
from statistics import median_low
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from curbcast.features.context import ProcessingContext
from curbcast.features.demand.counter_store import OdCounterStore
from curbcast.features.demand.lags import DAILY_LAG_DAYS, WEEKLY_LAG_DAYS, subtract_local_days
from curbcast.features.demand.od_matrix import OdMatrix
from curbcast.schemas.settings import MINUTE

# A gap without requests is an outage once this many were expected in it.
_MIN_MISSED_REQUESTS = 12
# An interval is also an outage if it has fewer than its expected count divided by this.
_LOW_VOLUME_DIVISOR = 25
# An interval that begins or ends with such a gap needs this fraction of its expected count, or it is incomplete.
_MIN_COMPLETE_FRACTION = 0.7
# Demand has a lower level once this many successive non-empty intervals are all below `_MIN_COMPLETE_FRACTION`.
# An outage has at most two such intervals: the one in which it begins, and the one in which it ends.
_LEVEL_SHIFT_INTERVALS = 3
# Below this level, which is far outside any training data, demand has collapsed.
_COLLAPSE_LEVEL = 0.2


class OutageThreshold(Struct, array_like=True, frozen=True, gc=False):
    # The interval is valid once it has this many requests, so late requests can end an outage.
    min_requests: int
    # The number of requests expected so far in the current run of empty intervals.
    missed_requests: int
    # Whether the interval closed empty although requests were expected and pings or order events arrived.
    has_other_input: bool = False
    # Whether enough such intervals have shown that this one had no demand.
    is_zero_demand: bool = False


class _DemandLevel(NamedTuple):
    """The `ratio` of requests to their seasonal count, over intervals of which the oldest is at `first_start`."""

    ratio: float
    first_start: int


class OutageDetector:
    """An interval is identified by its `start`."""

    def __init__(self, context: ProcessingContext, store: OdCounterStore) -> None:
        self._context = context
        self._store = store
        self._threshold_rows = context.tables.create_table("od-verdicts", OutageThreshold)
        # The same rows by start.
        self.thresholds: dict[int, OutageThreshold] = {}
        # The timestamps of the first and the last request in each interval that has not closed.
        self._request_spans = context.tables.create_table("od-spans", tuple[int, int])

    def rebuild_index(self) -> None:
        """Rebuild `thresholds` from the loaded table."""
        self.thresholds = {int(key): threshold for key, threshold in self._threshold_rows.items()}

    def store_threshold(self, start: int, threshold: OutageThreshold) -> None:
        self.thresholds[start] = threshold
        self._threshold_rows.put_row(str(start), threshold)

    def record_request(self, start: int, ts: int) -> None:
        """Extend the request span of the interval at `start` to include `ts`."""
        key = str(start)
        span = self._request_spans.get(key)
        if span is None:
            self._request_spans.put_row(key, (ts, ts))
            return
        first_ts, last_ts = span
        if ts > last_ts:
            self._request_spans.put_row(key, (first_ts, ts))
        elif ts < first_ts:
            self._request_spans.put_row(key, (ts, last_ts))

    def get_valid_counts(self, start: int) -> OdMatrix | None:
        """Return the counts at `start`, or None for an outage or for an empty interval that was never closed."""
        counts = self._store.get_matrix(start)
        threshold = self.thresholds.get(start)
        min_requests = threshold.min_requests if threshold else 1
        return counts if counts.total >= min_requests else None

    def close_interval(self, start: int) -> list[int]:
        """Store the threshold of the interval at `start`, which is never lower than a seeded one.

        Return the starts of the earlier intervals that it shows to be low demand and not outages, oldest first.
        """
        level = self._find_lower_level(start)
        revised_starts = self._revise_outages(level, start) if level else []
        threshold = self._compute_threshold_at_level(start, level)
        if seeded := self.thresholds.get(start):
            threshold = replace(threshold, min_requests=max(threshold.min_requests, seeded.min_requests))
        total = self._store.get_matrix(start).total
        if not total and self._estimate_seasonal_count(start) and self._has_other_input(start):
            threshold = replace(threshold, has_other_input=True)
        self.store_threshold(start, threshold)
        self._request_spans.remove_row(str(start))
        if threshold.has_other_input and threshold.min_requests:
            revised_starts = sorted(revised_starts + self._confirm_zero_demand(start))
        if total < self.thresholds[start].min_requests:
            self._context.diagnostic_counts["intervals taken for outages"] += 1
        return revised_starts

    def estimate_collapsed_total(self, open_start: int) -> float | None:
        """Return the requests to expect in the interval at `open_start` if demand has collapsed, and otherwise None."""
        level = self._find_lower_level(self._context.calendar.get_interval_start(open_start - 1))
        if level is None or level.ratio >= _COLLAPSE_LEVEL:
            return None
        seasonal_count = self._estimate_seasonal_count(open_start)
        return None if seasonal_count is None else level.ratio * max(seasonal_count, 1)

    def compute_threshold(self, start: int) -> OutageThreshold:
        """Return the threshold that the interval at `start` would get if it closed now."""
        return self._compute_threshold_at_level(start, self._find_lower_level(start))

    def count_empty_intervals(self, end_ms: int) -> int:
        """Return the number of retained intervals before `end_ms` that had no request and are not outages."""
        empty_starts = self.thresholds.keys() - self._store.interval_starts
        return sum(start < end_ms and not self.thresholds[start].min_requests for start in empty_starts)

    def expire_intervals(self, retention_start_ms: int) -> None:
        for start in [start for start in self.thresholds if start < retention_start_ms]:
            del self.thresholds[start]
            self._threshold_rows.remove_row(str(start))

    def _compute_threshold_at_level(self, start: int, level: _DemandLevel | None) -> OutageThreshold:
        expected_count = self._estimate_seasonal_count(start)
        if level and expected_count:
            expected_count = round(expected_count * level.ratio)
        min_requests = (expected_count or 0) // _LOW_VOLUME_DIVISOR
        if not self._store.get_matrix(start).total:
            missed_requests = self._count_missed_requests(start, expected_count)
            if missed_requests >= _MIN_MISSED_REQUESTS:
                min_requests = max(min_requests, 1)
            return OutageThreshold(min_requests=min_requests, missed_requests=missed_requests)
        if expected_count and self._has_implausible_gap(start, expected_count):
            min_requests = int(expected_count * _MIN_COMPLETE_FRACTION)
        return OutageThreshold(min_requests=min_requests, missed_requests=0)

    def _has_other_input(self, start: int) -> bool:
        """Return whether a courier's last order event or ping is in the interval at `start`, which is closing."""
        fleet = self._context.fleet
        # The watermark trails the newest events.
        end_ms = start + self._context.calendar.interval_ms + MINUTE
        ping_times_ms = fleet.positions.rows["ts"]
        has_ping = bool(((start <= ping_times_ms) & (ping_times_ms < end_ms)).any())
        return has_ping or any(start <= courier.ts < end_ms for courier in fleet.couriers.values())

    def _confirm_zero_demand(self, last_start: int) -> list[int]:
        """If the gap that ends with `last_start` has enough intervals with other input, make those valid.

        Return the starts before `last_start` that were outages until now.
        """
        gap_thresholds = {}
        start = last_start
        while (threshold := self.thresholds.get(start)) and not self._store.get_matrix(start).total:
            if threshold.has_other_input:
                gap_thresholds[start] = threshold
            start = self._context.calendar.get_interval_start(start - 1)
        if len(gap_thresholds) < _LEVEL_SHIFT_INTERVALS:
            return []
        for start, threshold in gap_thresholds.items():
            if not threshold.is_zero_demand:
                self.store_threshold(start, replace(threshold, min_requests=0, is_zero_demand=True))
        return [start for start, threshold in gap_thresholds.items() if threshold.min_requests and start < last_start]

    def _is_zero_demand(self, start: int) -> bool:
        threshold = self.thresholds.get(start)
        return threshold is not None and threshold.is_zero_demand and not self._store.get_matrix(start).total

    def _find_lower_level(self, last_start: int) -> _DemandLevel | None:
        """Return the highest level of the last non-empty intervals up to `last_start`, if all of them are low."""
        levels = []
        for level in islice(self._iter_levels(last_start), _LEVEL_SHIFT_INTERVALS):
            if level.ratio >= _MIN_COMPLETE_FRACTION:
                return None
            levels.append(level)
        if len(levels) < _LEVEL_SHIFT_INTERVALS:
            return None
        return _DemandLevel(ratio=max(level.ratio for level in levels), first_start=levels[-1].first_start)

    def _iter_levels(self, last_start: int) -> Iterator[_DemandLevel]:
        """Yield the level of each interval up to `last_start` that is non-empty or had no demand, newest first.

        For a few requests, the level includes the preceding empty intervals, which are then due to chance.
        """
        request_count = 0
        seasonal_count = 0
        start = last_start
        while True:
            request_count += self._store.get_matrix(start).total
            if request_count:
                seasonal_count += self._estimate_seasonal_count(start) or 0
            previous_start = self._context.calendar.get_interval_start(start - 1)
            has_previous_requests = bool(self._store.get_matrix(previous_start))
            is_oldest = not has_previous_requests and previous_start not in self.thresholds
            ends_level = has_previous_requests or is_oldest or self._is_zero_demand(previous_start)
            if self._is_zero_demand(start) or (request_count and ends_level) or request_count >= _MIN_MISSED_REQUESTS:
                yield _DemandLevel(ratio=request_count / max(seasonal_count, 1), first_start=start)
                request_count = 0
                seasonal_count = 0
            if is_oldest:
                return
            start = previous_start

    def _revise_outages(self, level: _DemandLevel, end_ms: int) -> list[int]:
        """Test the outages of `level` before `end_ms` again at its ratio, and return the starts that became valid."""
        revised_starts = []
        for start in sorted(start for start in self.thresholds if level.first_start <= start < end_ms):
            old_threshold = self.thresholds[start]
            total = self._store.get_matrix(start).total
            threshold = self._compute_threshold_at_level(start, level)
            threshold = replace(threshold, has_other_input=old_threshold.has_other_input)
            if threshold.min_requests <= total and threshold != old_threshold and not old_threshold.is_zero_demand:
                self.store_threshold(start, threshold)
                if total < old_threshold.min_requests:
                    revised_starts.append(start)
        return revised_starts

    def _count_missed_requests(self, start: int, expected_count: int | None) -> int:
        """Sum the expected requests over the run of empty intervals that ends with the one at `start`."""
        previous_start = self._context.calendar.get_interval_start(start - 1)
        previous_total = self._store.get_matrix(previous_start).total
        previous_threshold = self.thresholds.get(previous_start)
        missed_requests = previous_total if expected_count is None else expected_count
        if previous_threshold and not previous_total:
            missed_requests += previous_threshold.missed_requests
        return missed_requests

    def _has_implausible_gap(self, start: int, expected_count: int) -> bool:
        span = self._request_spans.get(str(start))
        if span is None:
            return False
        first_ts, last_ts = span
        gap_fraction = 1 - (last_ts - first_ts) / self._context.calendar.interval_ms
        return gap_fraction >= 1 - _MIN_COMPLETE_FRACTION and gap_fraction * expected_count >= _MIN_MISSED_REQUESTS

    def _estimate_seasonal_count(self, start: int) -> int | None:
        """Return the lower of the daily and weekly medians at this local time, so closing hours are not outages."""
        medians = []
        for lag_days in (DAILY_LAG_DAYS, WEEKLY_LAG_DAYS):
            lag_starts = (subtract_local_days(self._context.calendar, start, days) for days in lag_days)
            totals = [
                self._store.get_matrix(lag_start).total
                for lag_start in lag_starts
                if lag_start in self._store.interval_starts or lag_start in self.thresholds
            ]
            if totals:
                medians.append(median_low(totals))
        return min(medians, default=None)
