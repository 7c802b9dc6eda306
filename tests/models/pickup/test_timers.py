"""Updates for orders whose ETA has passed."""

import random
from itertools import pairwise

import pytest

from curbcast.features.eta.prediction_ids import list_prediction_ids
from curbcast.features.state.ownership import ShardOwnership
from curbcast.schemas.settings import DAY, parse_duration_ms
from curbcast.streams.engine import Engine
from tests.harness.engine_harness import build_batch
from tests.models.pickup.helpers import (
    TASK_NAME,
    create_harness,
    make_assigned_event,
    make_outcome_event,
    make_ping,
    to_timestamp_ms,
)


def advance_watermark(harness, seconds):
    return harness.process_events([], to_timestamp_ms(seconds)).predictions.get("pickup-etas", [])


def get_pickup_time_ms(eta):
    return eta.ts + round(eta.eta_s * 1000)


def generate_silent_fleet(seed):
    """Return the sorted events of couriers who stop pinging at random times."""
    rng = random.Random(seed)
    events = []
    for index in range(12):
        start_s = rng.randrange(1800)
        courier_id = f"c{index % 5}"
        events.append(make_assigned_event(f"o{index}", start_s, courier_id, metres=rng.randrange(900)))
        events.append(make_outcome_event("picked_up", f"o{index}", start_s + rng.randrange(60, 3000)))
        events += [make_ping(start_s + offset_s, 0, courier_id) for offset_s in range(0, rng.randrange(300), 23)]
    return sorted(events, key=lambda event: event.ts)


@pytest.mark.parametrize("refresh", ["60s", "off"])
def test_silent_couriers_order_becomes_late(refresh):
    harness = create_harness(refresh=refresh)
    harness.process_events([make_ping(0, 0), make_assigned_event("a", 1, pickup_by=to_timestamp_ms(401))])
    assert harness.read_json("loads", "c")["late"] == {}
    updates = advance_watermark(harness, 481)
    assert bool(updates) == (refresh != "off")
    assert harness.read_json("loads", "c")["late"]["a"] > 0
    assert harness.read_json("loads", "c")["pickup_risks"] == {"a": 1}
    order = harness.read_json("order:a")
    assert 0 < order["promise"]["late_probability"] < order["latest"]["late_probability"] == 1
    assert harness.read_json("courier:c")["orders"][0]["pickup_eta"] > to_timestamp_ms(421)


@pytest.mark.parametrize("refresh", ["7s", "60s", "5m"])
def test_passed_eta_is_updated_within_refresh_and_update_count_is_logarithmic(refresh):
    harness = create_harness(refresh=refresh)
    harness.process_events([make_assigned_event("a", 13)])
    advance_watermark(harness, 365 * DAY / 1000)
    etas = harness.predictions[TASK_NAME]
    for previous, update in pairwise(etas):
        assert 0 < update.ts - get_pickup_time_ms(previous) <= parse_duration_ms(refresh)
        assert 0 < update.low_s < update.eta_s < update.high_s
    assert etas[-1].ts < to_timestamp_ms(13) + 2 * DAY < get_pickup_time_ms(etas[-1])
    assert len(etas) <= 25


@pytest.mark.parametrize("keep_orders", ["1m", "150s", "10m"])
def test_timer_updates_continue_until_the_order_expires(keep_orders):
    stepped = create_harness(keep_orders=keep_orders)
    stepped.process_events([make_assigned_event("a", 13)])
    for seconds in range(60, 1800, 60):
        updates = advance_watermark(stepped, seconds)
        if "a" in stepped.context.fleet.orders:
            assert get_pickup_time_ms(stepped.predictions[TASK_NAME][-1]) >= to_timestamp_ms(seconds)
        else:
            assert updates == []
    assert "a" not in stepped.context.fleet.orders
    jumped = create_harness(keep_orders=keep_orders)
    jumped.process_events([make_assigned_event("a", 13)])
    advance_watermark(jumped, 1800)
    assert jumped.predictions[TASK_NAME] == stepped.predictions[TASK_NAME]


@pytest.mark.parametrize("outcome", ["picked_up", "cancelled"])
def test_outcome_cancels_timer(outcome):
    harness = create_harness()
    harness.process_events([make_assigned_event("a", 0), make_outcome_event(outcome, "a", 10)])
    assert advance_watermark(harness, 3600) == []


def test_backfilled_order_gets_one_update_at_next_tick():
    harness = create_harness()
    advance_watermark(harness, 36_000)
    harness.process_events([make_assigned_event("a", 0)], to_timestamp_ms(36_001))
    (update,) = advance_watermark(harness, 36_200)
    assert update.ts == to_timestamp_ms(36_060)


@pytest.mark.parametrize("seed", range(3))
def test_updates_do_not_depend_on_batch_size_or_restarts(seed):
    events = generate_silent_fleet(seed)
    expected = create_harness()
    expected.process_events(events)
    assert sum(":timer:" in eta.id for eta in expected.predictions[TASK_NAME]) > 10
    actual = create_harness()
    for timestamp_ms in sorted({event.ts for event in events}):
        actual.process_events([event for event in events if event.ts == timestamp_ms])
        actual.restart_engine()
    assert actual.predictions[TASK_NAME] == expected.predictions[TASK_NAME]


def test_only_owner_fires_timer_after_takeover():
    harness = create_harness(ownership=ShardOwnership(frozenset({0, 1}), 2))
    harness.process_events([make_assigned_event("a", 0)])
    workers = [harness.take_over_shards(ShardOwnership(frozenset({shard}), 2)) for shard in (0, 1)]
    updates = [update for worker in workers for update in advance_watermark(worker, 500)]
    assert [update.id for update in updates] == [f"update:{to_timestamp_ms(480)}:timer:a"]


def test_timers_change_no_other_prediction_metric_or_training_row():
    events = generate_silent_fleet(0)
    with_timers = create_harness()
    without_timers = create_harness()
    without_timers.engine = Engine(with_timers.context.settings, fires_timers=False)
    with_timers.process_events(events)
    without_timers.process_events(events)
    expected = without_timers.predictions[TASK_NAME]
    assert [eta for eta in with_timers.predictions[TASK_NAME] if ":timer:" not in eta.id] == expected
    assert with_timers.online_keys["accuracy"] == without_timers.online_keys["accuracy"]
    training_events = create_harness().engine.apply_batch(build_batch(events))[TASK_NAME]
    assert list_prediction_ids(training_events[0].requests) == [eta.id for eta in expected]
