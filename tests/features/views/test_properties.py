"""Holds every function against a direct computation, under reordering, duplicates and restarts."""

import random
from collections import defaultdict
from itertools import batched

import h3
import pytest

from curbcast.features.fleet.rows import Order
from curbcast.features.fleet.transitions import OrderAssigned
from curbcast.features.listeners import OrderOutputListener
from curbcast.features.operator import Operator
from curbcast.features.state.ownership import ShardOwnership
from curbcast.schemas.events import OrderEvent, Ping, RideEvent, SourceEvent
from curbcast.schemas.settings import MINUTE
from tests.features.views.helpers import (
    START_MS,
    assert_matches_direct_computation,
    format_view,
    get_views,
    read_values,
    start_harness,
)

DURATION_MS = 40 * MINUTE
PLACES = ("p0", "p1", "p2")
POINTS = ((40.70, -74.00), (40.80, -73.90))
ZONES = [h3.latlng_to_cell(*point, 7) for point in POINTS]
DEFINITIONS = "\n".join(
    [
        '[fields.orders]\nitem_count = "number"\nvehicle = "category"',
        '[sources.weather]\nfields = { rain_mm = "number" }',
        format_view("store", "orders", "item_count", key="place_id", skip='[{ field = "vehicle", is = "Van" }]'),
        format_view("preparation", "orders", "duration_s", event="picked_up", key="place_id", step="3m"),
        format_view("requests", "trips", "route_eta_s", key="zone", window="7m"),
        format_view("completions", "trips", "route_eta_s", event="completed"),
        format_view("weather", "weather", "rain_mm", window="20m", step="20m"),
    ]
)
PING_DEFINITIONS = "\n".join(
    [
        '[fields.pings]\nbattery = "number"\nmode = "category"',
        format_view("courier", "pings", "battery", key="courier_id", skip='[{ field = "mode", is = "walk" }]'),
        format_view("area", "pings", "speed_mps", key="zone", skip='[{ field = "speed_mps", below = 2 }]'),
    ]
)


def generate_events(rng):
    """Return events with distinct times, and the (ts, value) samples of each view and key."""
    events = []
    samples = defaultdict(list)
    times = iter(rng.sample(range(START_MS, START_MS + DURATION_MS), 1000))
    for index in range(120):
        assigned_at, picked_up_at = sorted((next(times), next(times)))
        place_id = rng.choice((*PLACES, None))
        item_count = rng.choice((float(rng.randrange(8)), rng.uniform(1, 500), None))
        vehicle = rng.choice(("bike", "van"))
        extras = (*((("item_count", item_count),) if item_count is not None else ()), ("vehicle", vehicle))
        events.append(
            OrderEvent("assigned", f"o{index}", assigned_at, "c", *POINTS[0], place_id=place_id, extras=extras)
        )
        events.append(OrderEvent("picked_up", f"o{index}", picked_up_at))
        if item_count is not None and vehicle != "van":
            samples["store", place_id].append((assigned_at, item_count))
        samples["preparation", place_id].append((picked_up_at, (picked_up_at - assigned_at) / 1000))

        requested_at, ended_at = sorted((next(times), next(times)))
        origin = rng.randrange(len(POINTS))
        eta_s = float(rng.randrange(60, 2000))
        outcome = rng.choice(("completed", "completed", "cancelled"))
        events.append(RideEvent(f"r{index}", requested_at, "requested", *POINTS[origin], *POINTS[0], route_eta_s=eta_s))
        events.append(RideEvent(f"r{index}", ended_at, outcome))
        samples["requests", ZONES[origin]].append((requested_at, eta_s))
        if outcome == "completed":
            samples["completions", "*"].append((ended_at, eta_s))

        observation = (next(times), -rng.uniform(0, 5))
        events.append(SourceEvent(observation[0], f"w{index}", (("rain_mm", observation[1]),), "weather"))
        samples["weather", "*"].append(observation)
    return sorted(events, key=lambda event: event.ts), samples


def get_key(aggregation, order):
    keys = {None: "*", "zone": h3.latlng_to_cell(order.lat, order.lng, 7)}
    return keys.get(aggregation.selection.key) or getattr(order, aggregation.selection.key)


def assert_order_values(harness, order, ts, samples, values):
    for aggregation in get_views(harness).aggregations:
        if (key := get_key(aggregation, order)) and aggregation.view_name != "pings":
            earlier_samples = [sample for sample in samples[aggregation.view_name, key] if sample[0] < ts]
            assert_matches_direct_computation(aggregation, values[aggregation.feature_name], earlier_samples, ts)


def assert_online_keys(harness, samples, now_ms):
    for view in harness.context.definitions.views:
        start_ms = now_ms - view.aggregations[0].window_ms
        active_keys = {
            key
            for (name, key), pairs in samples.items()
            if name == view.name and key and pairs and max(pairs)[0] >= start_ms
        }
        for key in active_keys | harness.online_keys.get(f"features:{view.name}", {}).keys():
            values = harness.read_json(f"features:{view.name}", key)
            for aggregation in view.aggregations:
                assert_matches_direct_computation(
                    aggregation, values[aggregation.name], samples[view.name, key], now_ms
                )


@pytest.mark.parametrize("seed", range(3))
def test_each_assignment_sees_exactly_the_events_that_precede_it(seed):
    rng = random.Random(seed)
    events, samples = generate_events(rng)
    checked_ids = []

    class AssignmentChecker(Operator, OrderOutputListener):
        name = "assignment-checker"

        def emit_on_order(self, transition):
            if isinstance(transition, OrderAssigned):
                order = transition.order
                values = read_values(harness, order, order.assigned_at)
                assert_order_values(harness, order, order.assigned_at, samples, values)
                checked_ids.append(order.order_id)

    harness = start_harness(DEFINITIONS, configure_engine=lambda engine: engine.context.get_operator(AssignmentChecker))
    for batch in batched(events, rng.randrange(5, 90), strict=False):
        harness.process_events([*batch, *rng.sample(batch, len(batch) // 4)])
        if rng.random() < 0.3:
            harness.restart_engine()
    assert len(checked_ids) == 120


@pytest.mark.parametrize("seed", range(4))
def test_values_do_not_depend_on_reordering_duplicates_or_crashes(seed):
    rng = random.Random(seed)
    events, samples = generate_events(rng)
    arrivals = events + rng.sample(events, 150)
    arrivals.sort(key=lambda event: event.ts + rng.randrange(DURATION_MS))
    harness = start_harness(DEFINITIONS)
    orders = [Order("q", 0, "c", lat=lat, lng=lng, place_id=place_id) for lat, lng in POINTS for place_id in PLACES]
    end_ms = START_MS + DURATION_MS
    for index, batch in enumerate(batched(arrivals, 15, strict=False)):
        watermark_ms = START_MS + index * DURATION_MS * 15 // len(arrivals)
        if rng.random() < 0.15:
            harness.process_events(batch, watermark_ms, checkpoint=False)
            harness.restart_engine()
        harness.process_events(batch, watermark_ms)
        # A read fills the caches, which later events must keep right.
        read_values(harness, rng.choice(orders), end_ms)
    for ts in (end_ms, end_ms + 5 * MINUTE, end_ms + 25 * MINUTE):
        for order in orders:
            assert_order_values(harness, order, ts, samples, read_values(harness, order, ts))
    for minute in range(1, 6):
        harness.process_events([], end_ms + minute * MINUTE)
        assert_online_keys(harness, samples, end_ms + minute * MINUTE)


@pytest.mark.parametrize("seed", range(3))
def test_views_on_pings_are_exact_for_two_workers_that_crash(seed):
    rng = random.Random(seed)
    pings = []
    samples = defaultdict(list)
    for ts in sorted(rng.sample(range(START_MS, START_MS + DURATION_MS), 600)):
        courier = rng.randrange(6)
        battery = float(rng.randrange(100))
        mode = rng.choice(("walk", "ride"))
        speed_mps = rng.choice((None, -1.0, rng.uniform(0, 15), rng.uniform(0, 15)))
        extras = (("battery", battery), ("mode", mode))
        pings.append(Ping(f"c{courier}", ts, *POINTS[courier // 3], speed_mps, extras=extras))
        if mode != "walk":
            samples["courier", f"c{courier}"].append((ts, battery))
        if speed_mps is not None and speed_mps >= 2:
            samples["area", ZONES[courier // 3]].append((ts, speed_mps))

    def get_shard(courier_id):
        return int(courier_id[1:]) % 2

    leader = start_harness(PING_DEFINITIONS, ownership=ShardOwnership(frozenset({0}), 2, get_shard))
    workers = [leader, leader.take_over_shards(ShardOwnership(frozenset({1}), 2, get_shard))]
    end_ms = START_MS + DURATION_MS
    for batch in [*batched(pings, 25, strict=False), ()]:
        watermark_ms = batch[-1].ts if batch else end_ms
        for shard, worker in reversed(list(enumerate(workers))):
            own_pings = [ping for ping in batch if get_shard(ping.courier_id) == shard] * 2
            if rng.random() < 0.2:
                worker.process_events(own_pings, watermark_ms, checkpoint=False)
                worker.restart_engine()
            worker.process_events(own_pings, watermark_ms)
            for receiver in workers:
                receiver.process_events(worker.broadcast_updates * 2, 0)
            worker.broadcast_updates.clear()
    successor = leader.take_over_shards(ShardOwnership(frozenset({0, 1}), 2, get_shard))
    for courier in range(6):
        order = Order("q", 0, f"c{courier}", lat=POINTS[courier // 3][0], lng=POINTS[courier // 3][1])
        last_ping = next(ping for ping in reversed(pings) if ping.courier_id == order.courier_id)
        for worker in (workers[courier % 2], successor):
            values = read_values(worker, order, end_ms)
            assert_order_values(worker, order, end_ms, samples, values)
            assert values["pings.battery"] == dict(last_ping.extras)["battery"]
            assert get_views(worker).decode_category(values["pings.mode"]) == dict(last_ping.extras)["mode"]
    assert_online_keys(leader, samples, end_ms)
    assert len(leader.online_keys["features:courier"]) == 6
