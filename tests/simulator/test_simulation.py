from collections import Counter, defaultdict
from dataclasses import replace
from itertools import pairwise
from statistics import mean, median

import msgspec
import pytest
import shapely

from curbcast.features.geo import compute_distance_m
from curbcast.schemas.events import OrderEvent, Ping, Report, RideEvent
from curbcast.schemas.settings import DAY, HOUR, MINUTE
from curbcast.simulator.city_map import CityMap
from curbcast.simulator.ride_requests import RideRequestGenerator
from curbcast.simulator.scenario import Scenario
from curbcast.simulator.simulation import simulate_batches, simulate_events

PING_PERIOD_MS = 5000
SMALL_SCENARIO = Scenario(couriers=12, days=1, rides_per_day=3000, ping_s=PING_PERIOD_MS / 1000, shifts=False)
SHORT_SCENARIO = replace(SMALL_SCENARIO, days=0.1)


@pytest.fixture(scope="module")
def events_by_type():
    grouped_events = defaultdict(list)
    for event in simulate_events(SMALL_SCENARIO):
        grouped_events[type(event)].append(event)
    return grouped_events


def compute_median_duration_ms(events, id_field, start_type, end_type, started_from_ms):
    """Return the median time from `start_type` to `end_type`, for ids that started at or after `started_from_ms`."""
    start_times = {}
    durations = []
    for event in events:
        event_type = getattr(event, "type", None)
        if event_type == start_type and event.ts >= started_from_ms:
            start_times[getattr(event, id_field)] = event.ts
        elif event_type == end_type and getattr(event, id_field) in start_times:
            durations.append(event.ts - start_times[getattr(event, id_field)])
    return median(durations)


def generate_hourly_od_counts(scenario):
    return RideRequestGenerator(scenario, CityMap(scenario)).generate_od_counts(scenario.start, scenario.end, HOUR)


def test_seed_determines_events():
    events = list(simulate_events(SHORT_SCENARIO))
    assert events == list(simulate_events(SHORT_SCENARIO))
    assert events != list(simulate_events(replace(SHORT_SCENARIO, seed=1)))


def test_shorter_scenario_is_prefix_of_longer_scenario():
    shorter = replace(SHORT_SCENARIO, days=0.0613)
    expected = [event for event in simulate_events(SHORT_SCENARIO) if event.ts < shorter.end]
    assert list(simulate_events(shorter)) == expected


@pytest.mark.parametrize("overrides", [{}, {"couriers": 0}, {"rides_per_day": 0}, {"ping_s": 0}, {"rings": 0}])
def test_batches_contain_valid_sorted_events_below_watermark(overrides):
    scenario = replace(SHORT_SCENARIO, start=SHORT_SCENARIO.start + 7 * MINUTE + 123, **overrides)
    previous_watermark_ms = scenario.start
    event_count = 0
    for batch in simulate_batches(scenario):
        for events in (batch.pings.list_pings(), [envelope.event for envelope in batch.envelopes]):
            timestamps = [previous_watermark_ms, *(event.ts for event in events), batch.watermark_ms - 1]
            assert timestamps == sorted(timestamps)
            assert all(msgspec.json.decode(msgspec.json.encode(event), type=type(event)) == event for event in events)
            event_count += len(events)
        previous_watermark_ms = batch.watermark_ms
    assert previous_watermark_ms == scenario.end
    assert event_count > 50


def test_pings_are_periodic_and_positions_are_continuous(events_by_type):
    pings = [ping for ping in events_by_type[Ping] if ping.courier_id == "c001"]
    assert {after.ts - before.ts for before, after in pairwise(pings)} == {PING_PERIOD_MS}
    distances_m = [
        compute_distance_m(before.lat, before.lng, after.lat, after.lng) for before, after in pairwise(pings)
    ]
    assert max(distances_m) < 200
    assert sum(distances_m) > 100_000


def test_couriers_hold_several_orders_and_pick_up_out_of_assignment_order(events_by_type):
    pending_by_courier = defaultdict(list)
    max_pending_count = 0
    out_of_order_count = 0
    for event in events_by_type[OrderEvent]:
        pending_ids = pending_by_courier[event.courier_id]
        if event.type == "assigned":
            pending_ids.append(event.order_id)
        elif event.type != "delivered":
            out_of_order_count += pending_ids[0] != event.order_id
            pending_ids.remove(event.order_id)
        max_pending_count = max(max_pending_count, len(pending_ids))
    assert max_pending_count >= 3
    assert out_of_order_count > 20


def test_couriers_reach_most_pickups_on_foot_and_some_by_car(events_by_type):
    pings = {(ping.courier_id, ping.ts // PING_PERIOD_MS): ping for ping in events_by_type[Ping]}
    assignments = {event.order_id: event for event in events_by_type[OrderEvent] if event.type == "assigned"}
    arrival_counts = Counter()
    for event in events_by_type[OrderEvent]:
        if event.type != "picked_up":
            continue
        earlier_pings = (pings[event.courier_id, tick] for tick in reversed(range(event.ts // PING_PERIOD_MS)))
        last_ping = next(earlier_pings)
        assignment = assignments[event.order_id]
        assert compute_distance_m(last_ping.lat, last_ping.lng, assignment.lat, assignment.lng) < 50
        arrival_speed_mps = next(ping.speed_mps for ping in earlier_pings if ping.speed_mps > 0.9)
        arrival_counts["on foot" if arrival_speed_mps < 2.5 else "by car"] += 1
    assert arrival_counts["on foot"] > 4 * arrival_counts["by car"] > 40


def test_limited_parking_is_more_frequent_by_day(events_by_type):
    def compute_limited_fraction(hours):
        return mean(report.answer == "limited" for report in events_by_type[Report] if report.ts % DAY // HOUR in hours)

    assert compute_limited_fraction(range(11, 21)) > compute_limited_fraction(range(1, 8)) + 0.15


def test_slowdown_lengthens_later_rides_and_pickups_only():
    scenario = Scenario(couriers=60, ping_s=0, days=0.5)
    slowdown_at = scenario.start + 4 * HOUR
    normal_events = list(simulate_events(scenario))
    slowed_events = list(simulate_events(replace(scenario, slowdown_at=slowdown_at, slowdown=1.5)))
    expected_prefix = [event for event in normal_events if event.ts < slowdown_at]
    assert [event for event in slowed_events if event.ts < slowdown_at] == expected_prefix
    for lifecycle in [("request_id", "requested", "completed"), ("order_id", "assigned", "picked_up")]:
        normal_ms = compute_median_duration_ms(normal_events, *lifecycle, started_from_ms=slowdown_at)
        slowed_ms = compute_median_duration_ms(slowed_events, *lifecycle, started_from_ms=slowdown_at)
        assert slowed_ms > 1.3 * normal_ms


def test_od_counts_equal_requests_grouped_by_zone_polygon(events_by_type):
    features = CityMap(SMALL_SCENARIO).to_geojson()["features"]
    tree = shapely.STRtree([shapely.geometry.shape(feature["geometry"]) for feature in features])

    def find_zone(lat, lng):
        return features[tree.query(shapely.Point(lng, lat), "within").item()]["properties"]["zone"]

    expected = Counter(
        (ride.ts - ride.ts % HOUR, find_zone(ride.origin_lat, ride.origin_lng), find_zone(ride.dest_lat, ride.dest_lng))
        for ride in events_by_type[RideEvent]
        if ride.type == "requested"
    )
    actual = {
        (interval.interval_start, interval.zones[origin], interval.zones[dest]): count
        for interval in generate_hourly_od_counts(SMALL_SCENARIO)
        for origin, dest, count in zip(interval.origins, interval.dests, interval.counts, strict=True)
    }
    assert actual == expected


def test_requests_follow_local_daily_and_weekly_seasonality():
    scenario = Scenario(timezone="Asia/Tokyo", start=SMALL_SCENARIO.start - 9 * HOUR, days=7)
    hourly_totals = [interval.counts.sum() for interval in generate_hourly_od_counts(scenario)]
    tuesday_night = hourly_totals[24 + 3]
    tuesday_morning = hourly_totals[24 + 8]
    sunday_morning = hourly_totals[6 * 24 + 8]
    assert tuesday_morning > 3 * tuesday_night
    assert tuesday_morning > 1.5 * sunday_morning
