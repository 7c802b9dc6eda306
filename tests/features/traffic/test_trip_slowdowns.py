"""Trip slowdown features: decay, outliers, late completions and seeds."""

import random
from itertools import batched
from math import log

import pytest
from msgspec import msgpack

from curbcast.features.traffic.trip_slowdowns import TrafficFeatures
from curbcast.schemas.events import RideEvent
from curbcast.schemas.internal import SeedRecord
from curbcast.schemas.settings import DAY, HOUR, MINUTE, SECOND
from curbcast.streams.checkpoint.format_2.trip_slowdowns import convert_slowdown_sums
from tests.harness.engine_harness import EngineHarness

START_MS = 1_717_398_000_000
INCIDENT_MS = START_MS + 30 * HOUR
ORIGIN = (52.505, 13.405)
ROUTE = (*ORIGIN, 52.525, 13.435)
OTHER_ORIGIN = (52.405, 13.205)
OTHER_ROUTE = (*OTHER_ORIGIN, 52.425, 13.235)


def generate_trips(id_prefix, count, duration_s, start_ms=START_MS, interval_ms=10 * SECOND, route=ROUTE, **fields):
    events = []
    for index in range(count):
        request_id = f"{id_prefix}-{index}"
        ts = start_ms + index * interval_ms
        events.append(RideEvent(request_id, ts, "requested", *route, **fields))
        events.append(RideEvent(request_id, ts + duration_s * SECOND, "completed"))
    return events


BASELINE_TRIPS = [
    *generate_trips("baseline", count=900, duration_s=600, interval_ms=2 * MINUTE),
    *generate_trips("other", count=900, duration_s=600, interval_ms=2 * MINUTE, route=OTHER_ROUTE),
]


def build_traffic_features(events):
    harness = EngineHarness(["trip-eta"])
    harness.process_events(events)
    return harness.context.get_operator(TrafficFeatures)


def get_citywide_slowdowns(traffic, baseline_name, ts):
    slowdowns = traffic.get_trip_slowdowns("", "", ts, has_route=True)
    return {"distance": slowdowns[:5], "router": slowdowns[5:10]}[baseline_name]


def read_rows(table):
    [keys_and_rows] = table.encode_rows().values()
    return dict(batched(keys_and_rows, 2, strict=True))


def test_congestion_raises_citywide_and_local_slowdown_then_decays():
    congested_trips = generate_trips("congested", count=60, duration_s=1200, start_ms=INCIDENT_MS)
    traffic = build_traffic_features(BASELINE_TRIPS + congested_trips)
    now_ms = INCIDENT_MS + 30 * MINUTE
    citywide_slowdown, cell_slowdown, *speed_ratios = traffic.get_point_features(*ORIGIN, now_ms)
    _, other_cell_slowdown, *_ = traffic.get_point_features(*OTHER_ORIGIN, now_ms)
    assert 0.4 < citywide_slowdown < log(2)
    assert cell_slowdown > 0.1 > other_cell_slowdown
    assert speed_ratios == [0, 0]
    assert traffic.get_point_features(*ORIGIN, now_ms + 3 * DAY) == pytest.approx((0, 0, 0, 0), abs=0.01)


@pytest.mark.parametrize("duration_s", [-600, 0, 20, 4 * 3600, 20 * 3600])
def test_implausible_duration_is_counted_and_ignored(duration_s):
    implausible_trips = generate_trips("implausible", count=50, duration_s=duration_s, start_ms=INCIDENT_MS)
    traffic = build_traffic_features(BASELINE_TRIPS + implausible_trips)
    expected = build_traffic_features(BASELINE_TRIPS).get_point_features(*ORIGIN, INCIDENT_MS + HOUR)
    assert traffic.get_point_features(*ORIGIN, INCIDENT_MS + HOUR) == expected
    assert traffic.context.diagnostic_counts["implausible trip times"] == 50


def test_outlier_route_eta_is_clipped():
    trips = generate_trips("normal", count=50, duration_s=600, route_eta_s=600)
    outlier = generate_trips("outlier", count=1, duration_s=600, start_ms=START_MS + 9 * MINUTE, route_eta_s=2e6)
    slowdown_15m, *_ = get_citywide_slowdowns(build_traffic_features(trips + outlier), "router", START_MS + 20 * MINUTE)
    assert slowdown_15m == pytest.approx(0, abs=0.04)


def test_slowdowns_do_not_depend_on_arrival_order():
    events = []
    for index in range(40):
        events += generate_trips(str(index), count=1, duration_s=400 + 15 * index, start_ms=START_MS + index * MINUTE)
    harness = EngineHarness(["trip-eta"])
    harness.process_in_arrival_order(random.Random(1).sample(events, len(events)))
    actual = get_citywide_slowdowns(harness.context.get_operator(TrafficFeatures), "distance", START_MS + HOUR)
    assert actual == pytest.approx(get_citywide_slowdowns(build_traffic_features(events), "distance", START_MS + HOUR))


def test_ride_without_coordinates_is_ignored():
    events = [
        RideEvent("z", START_MS, origin_zone="a", dest_zone="b"),
        RideEvent("z", START_MS + 9 * MINUTE, "completed"),
    ]
    assert get_citywide_slowdowns(build_traffic_features(events), "distance", START_MS + HOUR) == (0, 0, 0, 0, 0)


@pytest.mark.parametrize("steps", ["seed", "seed seed", "history seed", "seed history"])
def test_seeds_restore_sums_and_count_nothing_twice(steps):
    source = build_traffic_features(BASELINE_TRIPS)
    harness = EngineHarness(["trip-eta"])
    for step in steps.split():
        if step == "history":
            harness.process_events(BASELINE_TRIPS)
        else:
            harness.apply_seeds(SeedRecord(source.name, key, payload) for key, payload in source.export_seeds())
    for name in ("traffic", "traffic-cells"):
        assert read_rows(harness.tables[name]) == read_rows(source.context.tables[name]) != {}


def test_rows_and_seeds_of_format_1_give_their_slowdowns():
    citywide_row = [START_MS, 5.0, 3.0, 5.0, 2.5, 15.0, 5.0, 45.0, 10.0]
    cell_row = [START_MS, 5.0, 1.5, 15.0, 2.0]
    migrated = EngineHarness(["trip-eta"])
    migrated.tables["traffic"].load_rows([("distance", convert_slowdown_sums("", msgpack.encode(citywide_row)))])
    migrated.tables["traffic-cells"].load_rows([("7", convert_slowdown_sums("", msgpack.encode(cell_row)))])
    seeded = EngineHarness(["trip-eta"])
    seed = ("0", msgpack.encode(({"distance": citywide_row}, {"7": cell_row})))
    seeded.apply_seeds([SeedRecord("traffic", *seed)])
    for harness in (migrated, seeded):
        traffic = harness.context.get_operator(TrafficFeatures)
        expected = (0.5, 0.4, 0.3, 0.2, 0.75, 0, 0, 0, 0, 0, 0.1, 0.1, 0, 0)
        assert traffic.get_trip_slowdowns("7", "8", START_MS, has_route=True) == pytest.approx(expected)
        assert list(traffic.export_seeds()) == [seed]
