import random

import numpy as np
import pytest

from curbcast.features.calendar import LocalCalendar
from curbcast.features.parking.cells import HOURS_PER_DAY, get_time_slot
from curbcast.schemas.batch import OdCounts
from curbcast.schemas.errors import CurbcastError
from curbcast.schemas.events import OrderEvent, RideEvent
from curbcast.schemas.settings import DAY, HOUR, MINUTE
from tests.harness.engine_harness import EngineHarness

# Monday, 2024-01-01 00:00 UTC.
START_MS = 1_704_067_200_000
ZONE_RATES = np.geomspace(2, 500, 20)
ZONE_IDS = [f"z{index}" for index in range(len(ZONE_RATES))]


def simulate_counts(hour_count):
    """Return counts by hour and origin with a daily cycle, and a city-wide level that drifts."""
    rng = np.random.default_rng(0)
    levels = np.zeros(hour_count)
    for hour in range(1, hour_count):
        levels[hour] = 0.9 * levels[hour - 1] + rng.normal(0, 0.06)
    cycle = 1 + 0.5 * np.sin(np.arange(hour_count) * 2 * np.pi / 24)
    return rng.poisson((cycle * np.exp(levels))[:, None] * ZONE_RATES)


def forecast_counts(counts, restart_interval):
    harness = EngineHarness(["od-demand"])
    zones = np.arange(len(ZONE_IDS))
    for hour, hour_counts in enumerate(counts):
        start = START_MS + hour * HOUR
        harness.process_events([OdCounts(start + HOUR - 1, start, ZONE_IDS, zones, zones, hour_counts)], start + HOUR)
        if hour % restart_interval == restart_interval - 1:
            harness.restart_engine()
    return harness.predictions["od-demand"]


def test_horizons_beat_the_seasonal_mean_and_cover_80_percent():
    counts = simulate_counts(14 * 24)
    records = forecast_counts(counts, restart_interval=100)
    rows = []
    for record in records:
        hour = (record.interval_start - START_MS) // HOUR
        assert [horizon.interval_start for horizon in record.horizons] == [
            record.interval_start + index * HOUR for index in range(6)
        ]
        assert record.horizons[0].total == pytest.approx(sum(record.demand.values()), abs=1e-3)
        assert all(0 <= horizon.low <= horizon.total <= horizon.high for horizon in record.horizons)
        if 7 * 24 <= hour < len(counts) - 6:
            series = counts[:, ZONE_IDS.index(record.origin_zone)]
            rows.append(
                [
                    (
                        horizon.total,
                        horizon.low,
                        horizon.high,
                        series[target],
                        series[target - 7 * 24 : target : 24].mean(),
                    )
                    for target, horizon in enumerate(record.horizons, hour)
                ]
            )
    total, low, high, actual, seasonal_mean = np.array(rows).T
    assert (((total - actual) ** 2).mean(1) < ((seasonal_mean - actual) ** 2).mean(1)).all()
    assert ((low <= actual) & (actual <= high)).mean(1) == pytest.approx(np.full(6, 0.8), abs=0.03)
    assert forecast_counts(counts[:40], restart_interval=7) == records[: 40 * len(ZONE_IDS)]


@pytest.mark.parametrize(("source", "expected_totals"), [("trips", [1, 0]), ("orders", [2, 0]), ("both", [3, 0])])
def test_demand_source_counts_each_order_once_at_its_first_assignment(source, expected_totals):
    def build_assignment(order_id, minute, courier_id, **fields):
        return OrderEvent("assigned", order_id, START_MS + minute * MINUTE, courier_id, 52.5, 13.4, **fields)

    dropoff = {"dropoff_lat": 52.6, "dropoff_lng": 13.4}
    events = [
        RideEvent("r1", START_MS, origin_lat=52.5, origin_lng=13.4, dest_lat=52.6, dest_lng=13.4),
        *[build_assignment("o1", 50, "c1", **dropoff)] * 2,
        build_assignment("o1", 70, "c2", **dropoff),
        build_assignment("o2", 10, "c1"),
    ]
    for seed in range(4):
        random.Random(seed).shuffle(events)
        harness = EngineHarness(["od-demand"], demand_source=source)
        harness.process_in_arrival_order(events)
        counters = [harness.online_keys.get(f"od:{START_MS + hour * HOUR}", {}) for hour in range(2)]
        assert [sum(map(int, fields.values())) for fields in counters] == expected_totals
        assert len(counters[0]) == (1 if source == "trips" else 2)


@pytest.mark.parametrize(
    ("timezone", "region", "expected_days"),
    [("UTC", None, [5, 6]), ("Asia/Riyadh", None, [4, 5]), ("UTC", "il", [4, 5]), ("Europe/Berlin", "DE-BY", [5, 6])],
)
def test_weekend_follows_the_place(timezone, region, expected_days):
    calendar = LocalCalendar(timezone, HOUR, region)
    assert calendar.list_weekend_days(START_MS) == expected_days
    slots = [get_time_slot(calendar, START_MS + day * DAY + 12 * HOUR) for day in range(7)]
    assert [day for day, slot in enumerate(slots) if slot >= HOURS_PER_DAY] == expected_days


def test_regional_holidays_follow_the_region_or_the_time_zone():
    epiphany_ms = START_MS + 5 * DAY + 12 * HOUR
    assert LocalCalendar("Europe/Berlin", HOUR, "DE-BY").is_holiday(epiphany_ms)
    assert not LocalCalendar("Europe/Berlin", HOUR).is_holiday(epiphany_ms)
    melbourne_cup_ms = START_MS + 309 * DAY
    assert LocalCalendar("Australia/Melbourne", HOUR).is_holiday(melbourne_cup_ms)
    assert not LocalCalendar("Australia/Sydney", HOUR).is_holiday(melbourne_cup_ms)
    with pytest.raises(CurbcastError, match="`region`"):
        LocalCalendar("UTC", HOUR, "DE-XX")
