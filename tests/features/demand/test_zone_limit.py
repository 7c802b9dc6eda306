import random
from collections import Counter

import h3
import numpy as np
import pytest

from curbcast.features.demand import overflow, zone_selection, zones
from curbcast.features.demand.counter_operator import OdCounterOperator
from curbcast.schemas.demand import ZONE_LIMIT_NOTICE
from curbcast.schemas.events import MAX_ZONES, RideEvent
from curbcast.schemas.settings import DAY, HOUR
from tests.features.demand.harness import (
    MONDAY_MS,
    DemandHarness,
    build_seeds,
    make_hourly_requests,
    make_od_counts,
    make_request,
    run_events,
)

SMALL_ZONE_LIMIT = 8
CENTER = (52.52, 13.40)
SUBURB = (52.55, 13.45)


@pytest.fixture
def small_zone_limit(monkeypatch):
    for module in (zones, zone_selection):
        monkeypatch.setattr(module, "MAX_ZONES", SMALL_ZONE_LIMIT)


def make_garbage_requests(ts, count):
    rng = random.Random(ts)
    return [
        RideEvent(f"garbage {ts} {index}", ts, "requested", *(rng.uniform(-80, 80) for _ in range(4)))
        for index in range(count)
    ]


def get_cell(point):
    return h3.latlng_to_cell(*point, zones.H3_RESOLUTION)


@pytest.mark.parametrize("garbage_offset_ms", [0, HOUR // 2])
def test_garbage_costs_valid_rides_no_eta_count_or_forecast(garbage_offset_ms):
    rides = [RideEvent(f"r{index}", MONDAY_MS + 1 + index, "requested", *CENTER, *CENTER) for index in range(20)]
    rides.append(RideEvent("only ride of its zone", MONDAY_MS + 30, "requested", *SUBURB, *CENTER))
    garbage = make_garbage_requests(MONDAY_MS + garbage_offset_ms, 1100)
    harness = run_events(garbage + rides, task_names=["trip-eta", "od-demand"])
    assert not harness.rejection_reasons
    assert len(harness.predictions["trip-eta"]) == len(garbage + rides)
    assert harness.get_od_counts().total() == len(garbage + rides)
    assert harness.diagnostic_counts[ZONE_LIMIT_NOTICE] >= 100

    harness.process_events([], MONDAY_MS + HOUR)
    assert harness.get_forecast_demand(MONDAY_MS + HOUR, get_cell(CENTER), get_cell(CENTER)) == 20
    assert harness.get_forecast_demand(MONDAY_MS + HOUR, get_cell(SUBURB), get_cell(CENTER)) == 1
    assert len(harness.online_keys["zones"]) <= MAX_ZONES
    section = harness.engine.tasks["od-demand"].create_backtest_evaluator(0).build_report_section()
    assert "one deployment for each" in section.notes[-1]


@pytest.mark.usefixtures("small_zone_limit")
@pytest.mark.parametrize("seed", range(10))
def test_counts_and_forecasts_are_independent_of_batching_restarts_and_arrival_order(seed):
    rng = random.Random(seed)
    # The busiest zones change from hour to hour, and one id in three is repeated.
    events = []
    for index in range(400):
        hour = index // 40
        origin, dest = (f"z|{hour + int(rng.expovariate(0.3))}" for _ in range(2))
        ts = MONDAY_MS + hour * HOUR + rng.randrange(HOUR)
        events.append(RideEvent(f"{hour}/{rng.randrange(50)}", ts, origin_zone=origin, dest_zone=dest))
    end_ms = MONDAY_MS + 10 * HOUR
    single_batch = run_events(events, end_ms, keep_demand="6h")

    many_batches = DemandHarness(keep_demand="6h")
    remaining = events
    while remaining:
        batch_size = rng.choice([1, 2, 4])
        watermark_ms = remaining[0].ts // HOUR * HOUR
        many_batches.process_events(remaining[:batch_size], watermark_ms, checkpoint=rng.random() < 0.3)
        remaining = remaining[batch_size:]
        if rng.random() < 0.05:
            many_batches.write_checkpoint()
            many_batches.restart_engine()
    many_batches.process_events([], end_ms)

    earliest_by_id = {event.request_id: event for event in sorted(events, key=lambda event: -event.ts)}
    expected_counts = Counter(
        (event.ts // HOUR * HOUR, event.origin_zone, event.dest_zone)
        for event in earliest_by_id.values()
        if event.ts >= end_ms - 6 * HOUR
    )
    assert single_batch.get_od_counts() == many_batches.get_od_counts() == expected_counts
    assert [record.id for record in many_batches.forecasts] == [record.id for record in single_batch.forecasts]
    for actual, expected in zip(many_batches.forecasts, single_batch.forecasts, strict=True):
        assert actual.demand == pytest.approx(expected.demand, abs=0.0011)


@pytest.mark.usefixtures("small_zone_limit")
def test_garbage_flood_is_bounded_and_drops_only_its_own_counts(monkeypatch):
    monkeypatch.setattr(overflow, "MAX_OVERFLOW_ROWS", 20)
    garbage = [
        request for offset in range(0, HOUR, HOUR // 10) for request in make_garbage_requests(MONDAY_MS + offset, 15)
    ]
    harness = run_events(garbage + make_hourly_requests(MONDAY_MS, [30]), keep_demand="1d")
    counts = harness.get_od_counts()
    assert counts[MONDAY_MS, "a", "b"] == 30
    assert len(counts) <= 20 + SMALL_ZONE_LIMIT
    assert counts.total() + harness.diagnostic_counts["requests dropped from the OD counters"] == 180

    harness.process_events([make_request(MONDAY_MS + 2 * DAY, "c", "d")])
    assert harness.get_od_counts() == {(MONDAY_MS + 2 * DAY, "c", "d"): 1}
    assert set(harness.online_keys["zones"]) == {"c", "d"}
    assert not harness.tables["od-overflow"]


@pytest.mark.usefixtures("small_zone_limit")
def test_zones_with_real_traffic_keep_all_counts_beyond_the_row_limit(monkeypatch):
    monkeypatch.setattr(overflow, "MAX_OVERFLOW_ROWS", 20)
    cells = h3.grid_disk(get_cell(CENTER), 3)
    # Each named zone has several requests. Each H3 cell has one, but lies in a busy region.
    pairs = [(f"a{index}", f"b{index}") for index in range(30) for _ in range(3)] + [(cell, cells[0]) for cell in cells]
    requests = [make_request(MONDAY_MS, *pair, id_suffix=index) for index, pair in enumerate(pairs)]
    harness = DemandHarness()
    harness.process_in_arrival_order(requests)
    for hour in range(1, 9):
        harness.process_events(make_garbage_requests(MONDAY_MS + hour * HOUR, 50))
        harness.restart_engine()
    counts = harness.get_od_counts()
    assert Counter({key[1:]: count for key, count in counts.items() if key[0] == MONDAY_MS}) == Counter(pairs)
    assert len(counts) <= 2 * (len(set(pairs)) + 10) + SMALL_ZONE_LIMIT


@pytest.mark.usefixtures("small_zone_limit")
def test_recent_requests_include_those_beyond_the_limit():
    ride = RideEvent("r", MONDAY_MS + 1, "requested", *CENTER, *SUBURB)
    harness = run_events([*make_garbage_requests(MONDAY_MS, 4), ride])
    harness.restart_engine()
    assert get_cell(CENTER) not in harness.online_keys["zones"]
    assert harness.context.get_operator(OdCounterOperator).count_recent_requests(*CENTER, MONDAY_MS + HOUR) == 1


@pytest.mark.usefixtures("small_zone_limit")
def test_seeds_and_tables_displace_garbage():
    seeds = build_seeds(make_garbage_requests(MONDAY_MS, 10) + make_hourly_requests(MONDAY_MS, [30]))
    table = make_od_counts(MONDAY_MS + HOUR, ["c", "d"], np.array([0]), np.array([1]), np.array([40]))
    harness = run_events(make_garbage_requests(MONDAY_MS + HOUR, 10))
    harness.apply_seeds(seeds + seeds)
    harness.process_events([table], MONDAY_MS + 2 * HOUR)
    counts = harness.get_od_counts()
    assert counts[MONDAY_MS, "a", "b"] == 30
    assert counts[MONDAY_MS + HOUR, "c", "d"] == 40
    assert set("abcd") <= harness.online_keys["zones"].keys()
    assert harness.get_forecast_demand(MONDAY_MS + 2 * HOUR, "c", "d") > 0
