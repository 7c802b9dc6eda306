import random
import struct

import msgspec
import pytest

from curbcast.features.parking.observations import ParkingObservation
from curbcast.features.parking.parking_operator import ParkingOperator
from curbcast.features.parking.sampling import MAX_ORDERS_PER_WINDOW
from curbcast.features.parking.trajectory_kernels import MAX_CACHED_STOPS, MAX_PAGES
from curbcast.features.state.ownership import ShardOwnership
from curbcast.schemas.events import OrderEvent
from curbcast.schemas.settings import DAY, MINUTE
from curbcast.streams.checkpoint.format_2.ping_state import convert_trajectory
from tests.features.parking.synthetic_arrivals import (
    DESTINATION,
    NOON_MS,
    ArrivalBuilder,
    make_assignment,
    make_easy_arrival,
    make_hard_arrival,
    to_lat_lng,
)
from tests.harness.engine_harness import EngineHarness


def start_harness(events):
    harness = EngineHarness(["parking"])
    harness.process_events(events)
    return harness


def get_arrivals(harness):
    buckets = harness.tables["parking-buckets"].values()
    return sorted(ParkingObservation.from_bytes(arrival) for bucket in buckets for arrival in bucket.arrivals)


def detect_arrivals(events):
    return get_arrivals(start_harness(events))


@pytest.mark.parametrize("speeds", [True, False])
@pytest.mark.parametrize("gap_s", [1, 2, 5, 11, 20, 30])
def test_arrivals_are_detected_at_any_ping_interval(gap_s, speeds):
    (hard,) = detect_arrivals(make_hard_arrival().build_events(gap_s=gap_s, speeds=speeds))
    (easy,) = detect_arrivals(make_easy_arrival().build_events(gap_s=gap_s, speeds=speeds))
    assert hard.walk_m == pytest.approx(200, abs=40)
    assert hard.extra_s > 150
    assert easy.extra_s < 45


@pytest.mark.parametrize("destination", [(-17.0, 179.9995), (-33.9, 151.2), (78.2, 15.6)])
def test_walk_distance_is_correct_at_any_latitude_and_longitude(destination):
    (arrival,) = detect_arrivals(make_hard_arrival().build_events(destination=destination))
    assert arrival.walk_m == pytest.approx(200, abs=5)


def test_delivery_is_arrival_at_dropoff_point():
    dropoff = to_lat_lng(3000j)
    builder = make_hard_arrival()
    events = [
        make_assignment("o", dropoff_lat=dropoff[0], dropoff_lng=dropoff[1], destination=to_lat_lng(-90_000 + 0j)),
        *ArrivalBuilder().build_pings(start=NOON_MS, destination=dropoff),
        OrderEvent("picked_up", "o", NOON_MS + 500),
        *builder.build_pings(start=NOON_MS + 1000, destination=dropoff),
        OrderEvent("delivered", "o", NOON_MS + 2000 + builder.duration_s * 1000),
    ]
    (arrival,) = detect_arrivals(events)
    assert (arrival.micro_lat, arrival.walk_m) == (round(dropoff[0] * 1e6), 200)


def test_two_orders_at_one_destination_give_one_arrival():
    events = make_hard_arrival().build_events()
    second_order = [make_assignment("p"), OrderEvent("picked_up", "p", events[-1].ts + 5000)]
    assert len(detect_arrivals(events + second_order)) == 1


def test_pickup_by_other_courier_or_cancellation_gives_no_arrival():
    *events, pickup = make_hard_arrival().build_events()
    assert detect_arrivals([*events, OrderEvent("picked_up", "o", pickup.ts, "other")]) == []
    assert detect_arrivals([*events, OrderEvent("cancelled", "o", pickup.ts)]) == []


def test_pings_after_outcome_are_excluded():
    events = make_hard_arrival().build_events()
    harness = start_harness(make_hard_arrival().walk_to(200j).drive_to(400j).build_events()[:-1])
    harness.process_events([events[-1]])
    assert get_arrivals(harness) == detect_arrivals(events)


def test_inaccurate_pings_are_skipped():
    *events, pickup = make_hard_arrival().build_events()
    drift_start_ms = events[-31].ts
    for ping in events[-30:-20]:
        ping.lng += (ping.ts - drift_start_ms) * 5e-8
        ping.accuracy_m = 500.0
        ping.speed_mps = None
    assert detect_arrivals([*events, pickup])[0].walk_m == 200


def test_most_pings_far_from_stops_are_skipped_by_timer():
    builder = ArrivalBuilder(-9000 + 0j).drive_to(-1000 + 0j)
    harness = start_harness([make_assignment("o", "busy")])
    checked_count = 0
    for pings in zip(builder.build_pings("busy", gap_s=1), builder.build_pings("idle", gap_s=1), strict=True):
        harness.process_events(pings)
        checked_count += "parking-trails" in harness.written_bytes
    assert "idle" not in harness.tables["parking-trails"]
    assert 0 < checked_count < 10 < builder.duration_s


def test_long_wait_uses_bounded_memory_and_small_rows():
    harness = start_harness(make_hard_arrival().wait_seconds(6 * 3600).build_events(gap_s=4)[:-1])
    assert 0 < len(harness.store.rows["parking-pages"]) <= MAX_PAGES
    assert len(harness.store.rows["parking-trails"][0, "c"]) < 200


def test_downsampled_trajectory_keeps_arrival():
    (arrival,) = detect_arrivals(make_hard_arrival().wait_seconds(1800).build_events(gap_s=4))
    assert arrival.walk_m == pytest.approx(200, abs=25)


@pytest.mark.parametrize("cause", ["outcome", "departure", "erasure", "expiry"])
def test_recorded_pings_are_deleted(cause):
    *events, pickup = make_hard_arrival().build_events()
    harness = start_harness(events)
    assert harness.store.rows["parking-pages"]
    if cause == "outcome":
        harness.process_events([pickup])
    elif cause == "departure":
        harness.process_events(ArrivalBuilder(0j).drive_to(3000j).build_pings(start=pickup.ts))
    elif cause == "erasure":
        harness.erase_courier("c", pickup.ts)
    else:
        harness.process_events([make_assignment("p", "other", NOON_MS + 3 * DAY)])
    assert not harness.store.rows["parking-pages"]
    trajectories = harness.tables["parking-trails"]
    if cause == "departure":
        assert not trajectories.rows[trajectories.slots_by_key["c"]]["fixes"].any()
    else:
        assert "c" not in trajectories


@pytest.mark.parametrize("wait_s", [0, 4 * 3600])
def test_restarts_change_neither_the_stored_pages_nor_the_arrivals(wait_s):
    rng = random.Random(wait_s)
    builder = make_hard_arrival().wait_seconds(wait_s)
    events = [event for index in range(3) for event in builder.build_events(f"o{index}", f"c{index}", NOON_MS + index)]
    events.sort(key=lambda event: event.ts)
    restarted = EngineHarness(["parking"])
    start = 0
    for end in sorted(rng.sample(range(1, len(events) - 3), 12)):
        restarted.process_events(events[start:end])
        restarted.restart_engine()
        start = end
    uninterrupted = start_harness(events[:start])
    assert restarted.store.rows["parking-pages"] == uninterrupted.store.rows["parking-pages"] != {}
    for harness in (restarted, uninterrupted):
        harness.process_events(events[start:])
    assert restarted.store.rows["parking-buckets"] == uninterrupted.store.rows["parking-buckets"]
    assert not restarted.store.rows["parking-pages"]


def test_lost_page_is_skipped_and_orphaned_page_is_deleted():
    *events, pickup = make_hard_arrival().build_events()
    harness = start_harness(events)
    pages = harness.store.rows["parking-pages"]
    page_count = len(pages)
    pages[0, "0:orphan"] = pages.pop((0, "0:c"))
    harness.restart_engine()
    harness.write_checkpoint()
    assert set(pages) == {(0, f"{index}:c") for index in range(page_count - 1)}
    harness.process_events([pickup])
    assert get_arrivals(harness)[0].walk_m == 200


def test_format_1_trajectory_is_converted():
    fixes = struct.pack("<8f", *range(8))
    row = msgspec.msgpack.encode([0, NOON_MS, 3, 2, 1, 52.5, 13.4, 6e4, 8000, 5, fixes])
    table = EngineHarness(["parking"]).tables["parking-trails"]
    table.load_rows([("c", convert_trajectory("c", row))])
    assert table.rows.item(0)[:11] == (NOON_MS, 0, 3, 2, 1, 52.5, 13.4, 6e4, 8000, 5, 2)
    assert table.rows["fixes"][0].tolist() == [*range(8), *[0] * 24]


def test_nearest_stop_is_found_among_more_than_are_cached():
    events = make_hard_arrival().build_events("z")
    assignments = [
        make_assignment(f"p{index}", destination=to_lat_lng(-1500 + (900 + index) * 1j))
        for index in range(2 * MAX_CACHED_STOPS)
    ]
    (arrival,) = detect_arrivals(assignments + events)
    assert arrival.walk_m == 200


@pytest.mark.parametrize(
    ("order_count", "expected_count"), [(MAX_ORDERS_PER_WINDOW, 30), (MAX_ORDERS_PER_WINDOW + 1, 3)]
)
def test_busy_city_thins_arrivals_only_in_a_busy_cell(order_count, expected_count, monkeypatch):
    monkeypatch.setattr("curbcast.features.parking.sampling.MIN_ARRIVAL_SPACING_MS", 10 * MINUTE)
    builder = ArrivalBuilder(-400 + 0j).drive_to(-15 + 0j).wait_seconds(60)
    events = [
        make_assignment(f"p{window}-{index}", f"d{index}", NOON_MS + 5 * window * MINUTE)
        for window in range(8)
        for index in range(order_count - 10)
    ]
    for minute in range(40):
        ts = NOON_MS + minute * MINUTE
        for name, destination in {"busy": DESTINATION, "quiet": to_lat_lng(500j * (minute + 1))}.items():
            order_events = builder.build_events(f"{name}{minute}", f"{name}{minute}", ts, destination, gap_s=10)
            events += order_events if 5 <= minute < 35 else order_events[:1]
    harness = start_harness(events)
    assert harness.diagnostic_counts["no parking evidence: not sampled"] == 30 - expected_count
    assert sum(arrival.micro_lat != round(DESTINATION[0] * 1e6) for arrival in get_arrivals(harness)) == 30


def test_arrival_is_broadcast_once_without_ids():
    owner = EngineHarness(["parking"], ownership=ShardOwnership(frozenset({1}), 2, lambda _: 1))
    other_worker = EngineHarness(["parking"], ownership=ShardOwnership(frozenset({0}), 2, lambda _: 1))
    owner.process_events(make_hard_arrival().build_events("order-17", "courier-42"))
    (update,) = (update for update in owner.broadcast_updates if update.feature != "clock")
    assert b"courier-42" not in update.payload
    assert b"order-17" not in update.payload
    for harness in (owner, other_worker):
        harness.process_events([update, update])
    assert len(get_arrivals(other_worker)) == 1
    assert get_arrivals(other_worker) == get_arrivals(owner)


def test_arrival_summary_is_available_without_parking_task():
    harness = EngineHarness([], configure_engine=lambda engine: engine.context.get_operator(ParkingOperator))
    operator = harness.context.get_operator(ParkingOperator)
    assert operator.get_arrival_summary(*DESTINATION, NOON_MS) == (0, 0, 0)
    outputs = harness.process_events(make_hard_arrival().build_events())
    assert outputs.predictions == {}
    assert operator.get_arrival_summary(*DESTINATION, NOON_MS + 600_000) == pytest.approx((1, 220, 200), rel=0.05)
