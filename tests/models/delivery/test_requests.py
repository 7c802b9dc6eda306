import random
from itertools import chain

import msgspec
import pytest

from curbcast.features.eta.delivery_features import FEATURE_NAMES
from curbcast.features.eta.delivery_state import DeliveryState
from curbcast.features.state.ownership import ShardOwnership
from curbcast.models.delivery.task import DeliveryTask
from curbcast.schemas.events import INPUT_TOPICS, OrderEvent
from curbcast.schemas.internal import SeedRecord
from tests.harness import event_generator
from tests.harness.reference_orders import compute_delivery_promise_ids
from tests.models.delivery.helpers import BOTH_TASKS, TASK_NAME, create_harness, make_delivery_event, predict_deliveries
from tests.models.pickup.helpers import make_assigned_event, make_outcome_event, make_ping, to_timestamp_ms

DAY_S = 86_400


def generate_events(seed):
    """Return two hours of orders and pings, in time order. Some couriers are silent, and some orders never end."""
    rng = random.Random(seed)
    events = []
    for index in range(30):
        order_id = f"o{index}"
        seconds = rng.uniform(0, 3600)
        fields = {"metres": rng.uniform(-2000, 2000), "current_eta_s": rng.choice([None, 60, 5000])}
        make_event = make_delivery_event if rng.random() < 0.8 else make_assigned_event
        events.append(make_event(order_id, seconds, f"c{rng.randrange(5)}", **fields))
        if rng.random() < 0.2:
            events.append(make_event(order_id, seconds + rng.uniform(1, 1500), f"c{rng.randrange(5)}", **fields))
        for outcome in rng.choice([(), ("picked_up",), ("cancelled",), *[("picked_up", "delivered")] * 3]):
            seconds += rng.uniform(60, 1500)
            events.append(make_outcome_event(outcome, order_id, seconds))
    for courier_id in ("c0", "c1", "c2"):
        events += [make_ping(seconds, rng.uniform(-2000, 2000), courier_id) for seconds in range(0, 7200, 50)]
    return sorted(events, key=lambda event: event.ts)


def compute_last_features(harness):
    requests = harness.scoring_events[TASK_NAME][-1].requests
    promises = requests.select_rows(requests.rows["kind"] == 0)
    return dict(zip(FEATURE_NAMES, DeliveryTask.build_feature_batch(promises).x[-1].tolist(), strict=True))


@pytest.mark.parametrize("predict", [BOTH_TASKS, TASK_NAME])
def test_order_gets_promise_and_updates_until_delivery(predict):
    harness = create_harness(predict)
    etas = predict_deliveries(
        harness,
        [
            make_ping(0, -1000),
            make_delivery_event("a", 1),
            make_ping(70, -500),
            make_outcome_event("picked_up", "a", 200),
            make_ping(270, 1500),
            make_assigned_event("no-dropoff", 280),
            make_outcome_event("delivered", "a", 300),
            make_ping(400, 0),
        ],
    )
    assert [(eta.order_id, eta.kind, eta.ts, eta.open_orders) for eta in etas] == [
        ("a", "promise", to_timestamp_ms(1), 0),
        *(("a", "update", to_timestamp_ms(seconds), 0) for seconds in (70, 200, 270)),
        ("a", "update", to_timestamp_ms(280), 1),
    ]
    # Before any label, each of the two stops takes 180 s, and so does each kilometre.
    assert [etas[0].id, etas[0].eta_s, etas[2].eta_s] == [
        "promise:a",
        pytest.approx(900, 0.01),
        pytest.approx(540, 0.01),
    ]
    order = harness.read_json("order:a")
    assert (order["delivery_promise"]["eta_s"], order["delivery_latest"]["ts"]) == (etas[0].eta_s, etas[-1].ts)
    assert (order["promise"] is None) == (predict == TASK_NAME)
    assert "a" not in harness.tables["pickup-notes"]


def test_courier_key_has_delivery_eta_of_each_order_with_dropoff():
    harness = create_harness()
    etas = predict_deliveries(harness, [make_assigned_event("a", 0), make_delivery_event("b", 1)])
    expected = [None, etas[-1].ts + round(etas[-1].eta_s * 1000)]
    assert [order["delivery_eta"] for order in harness.read_json("courier:c")["orders"]] == expected


@pytest.mark.parametrize("seed", range(3))
def test_each_pickup_eta_has_later_delivery_eta_and_is_unchanged_by_it(seed):
    events = generate_events(seed)
    harness = create_harness()
    pickup_harness = create_harness("pickup-eta")
    for each_harness in (harness, pickup_harness):
        each_harness.process_events(events, to_timestamp_ms(20_000))
    assert harness.predictions["pickup-eta"] == pickup_harness.predictions["pickup-eta"]
    deliveries = {eta.id: eta for eta in harness.predictions[TASK_NAME]}
    assert len(deliveries) == len(harness.predictions[TASK_NAME])
    order_ids = {event.order_id for event in events if getattr(event, "dropoff_lat", None)}
    assert {eta.order_id for eta in deliveries.values() if eta.kind == "promise"} == order_ids
    pickups = [eta for eta in harness.predictions["pickup-eta"] if eta.order_id in order_ids]
    assert any(":timer:" in eta.id for eta in pickups)
    for pickup in pickups:
        delivery = deliveries[pickup.id]
        assert delivery.ts == pickup.ts
        assert delivery.high_s >= delivery.eta_s >= pickup.eta_s


def test_predictions_do_not_depend_on_batches_or_restarts():
    events = generate_events(7)
    expected = create_harness()
    expected.process_events(events)
    actual = create_harness()
    for start in range(0, len(events), 40):
        actual.process_events(events[start : start + 40])
        actual.restart_engine()
    assert actual.predictions == expected.predictions


@pytest.mark.parametrize("seed", range(3))
def test_promises_match_reference_model_in_any_arrival_order(seed):
    events = event_generator.generate_events(seed, 400, courier_count=4, ping_fraction=0.2)
    harness = create_harness()
    harness.process_in_arrival_order(msgspec.convert(event, INPUT_TOPICS[topic]) for topic, event in events)
    actual = sorted(eta.id for eta in harness.predictions[TASK_NAME] if eta.kind == "promise")
    assert actual
    assert actual == sorted(chain.from_iterable(compute_delivery_promise_ids(events).values()))


def test_silent_courier_gets_timer_updates_while_carrying():
    harness = create_harness()
    predict_deliveries(harness, [make_delivery_event("a", 0), make_outcome_event("picked_up", "a", 10)])
    etas = predict_deliveries(harness, [], to_timestamp_ms(3 * 3600))
    assert etas[0].id == f"update:{to_timestamp_ms(600)}:timer:a"
    assert 3 < len(etas) < 20
    assert harness.read_json("courier:c")["orders"][0]["delivery_eta"] > to_timestamp_ms(3 * 3600)
    assert predict_deliveries(harness, [make_outcome_event("cancelled", "a", 3 * 3600)], to_timestamp_ms(DAY_S)) == []


def test_orders_from_before_task_was_added_get_updates():
    harness = create_harness("pickup-eta")
    events = [make_delivery_event("waiting", 0, "c1"), make_delivery_event("carried", 0, "c2")]
    harness.process_events([*events, make_outcome_event("picked_up", "carried", 30)])
    harness.restart_engine(predict=BOTH_TASKS)
    etas = predict_deliveries(harness, [], to_timestamp_ms(60))
    assert [(eta.order_id, eta.kind) for eta in etas] == [("carried", "update"), ("waiting", "update")]
    assert etas[0].eta_s == pytest.approx(540 - 30, 0.01)
    assert etas[1].eta_s > 540


def test_promise_follows_first_assignment_with_dropoff():
    events = [make_assigned_event("a", 0), make_delivery_event("a", 10), make_delivery_event("a", 20, "other")]
    etas = predict_deliveries(create_harness(), events)
    assert [(eta.kind, eta.courier_id) for eta in etas] == [("promise", "c"), ("update", "other")]


def test_workers_of_both_couriers_keep_each_others_etas():
    first = create_harness(ownership=ShardOwnership(frozenset({0}), 2, int))
    second = first.take_over_shards(ShardOwnership(frozenset({1}), 2, int))
    events = [make_delivery_event("a", 0, "0"), make_delivery_event("a", 10, "1")]
    [update] = predict_deliveries(second, events)
    [promise] = predict_deliveries(first, events)
    order = first.read_json("order:a")
    assert (order["delivery_promise"]["ts"], order["delivery_latest"]["ts"]) == (promise.ts, update.ts)


def test_scheduled_order_is_delivered_after_its_pickup_time():
    event = make_delivery_event(
        "a", 0, pickup_by=to_timestamp_ms(2 * DAY_S), deliver_by=to_timestamp_ms(2 * DAY_S + 1800)
    )
    [eta] = predict_deliveries(create_harness(TASK_NAME), [event])
    assert 2 * DAY_S < eta.eta_s < 2 * DAY_S + 1800


@pytest.mark.parametrize("reports_pickups", [True, False])
def test_fallback_learns_and_is_seeded(reports_pickups):
    events = []
    for index in range(100):
        start_s = index * 3000
        events.append(make_delivery_event(f"o{index}", start_s, courier_lat=52.5, courier_lng=13.4))
        if reports_pickups:
            events.append(make_outcome_event("picked_up", f"o{index}", start_s + 400))
        events.append(OrderEvent("delivered", f"o{index}", to_timestamp_ms(start_s + 2400)))
    harness = create_harness(refresh="off")
    promises = predict_deliveries(harness, events)
    assert promises[0].eta_s < 1000
    assert promises[-1].eta_s == pytest.approx(2400, 0.05)
    seeded = create_harness()
    source = harness.context.get_operator(DeliveryState)
    seeded.apply_seeds(SeedRecord(source.name, key, payload) for key, payload in source.export_seeds())
    assert predict_deliveries(seeded, events[:1])[0].eta_s > 2000


def test_erasure_removes_courier_history_even_while_task_is_disabled():
    harness = create_harness()
    harness.process_events([make_delivery_event("a", 0), make_outcome_event("delivered", "a", 900)])
    harness.restart_engine(predict="trip-eta")
    assert "c" in harness.tables["delivery-couriers"]
    harness.erase_courier("c", to_timestamp_ms(1000))
    assert "c" not in harness.tables["delivery-couriers"]


def test_route_features_follow_other_stops():
    harness = create_harness()
    events = [
        make_delivery_event("near", 0, metres=100, dropoff_metres=500, deliver_by=to_timestamp_ms(9000)),
        make_delivery_event("urgent", 1, metres=0, dropoff_metres=-3000, deliver_by=to_timestamp_ms(1000)),
        make_ping(2, -200),
        make_delivery_event("target", 3, metres=50, dropoff_metres=2000, deliver_by=to_timestamp_ms(3000)),
    ]
    harness.process_events(events)
    features = compute_last_features(harness)
    expected = {
        "nearest_route_m": 2200,
        "nearest_route_stops": 5,
        "due_route_m": 250 + 3050 + 5000,
        "due_route_stops": 4,
        "shorter_trips": 1,
        "remaining_m": 2200,
    }
    assert {name: features[name] for name in expected} == pytest.approx(expected)
