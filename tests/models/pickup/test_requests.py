import random
from statistics import median

import numpy as np
import pytest

from curbcast.features.eta.order_operator import OrderEtaOperator
from curbcast.features.eta.pickup_providers.history import PickupHistoryFeatures
from curbcast.features.eta.snapshots import MAX_SNAPSHOT_ORDERS
from curbcast.schemas.events import MAX_OPEN_ORDERS
from curbcast.schemas.internal import SeedRecord
from tests.models.pickup.helpers import (
    LAT,
    LNG,
    START_MS,
    collect_requests,
    compute_features_by_name,
    create_harness,
    make_assigned_event,
    make_outcome_event,
    make_ping,
    predict_etas,
    select_promises,
    to_timestamp_ms,
)

DROPOFF = {"dropoff_lat": LAT, "dropoff_lng": LNG + 0.01}


def summarize_predictions(predictions):
    return [(eta.kind, eta.order_id, (eta.ts - START_MS) // 1000) for eta in predictions]


def generate_pickups(count, duration_s, start_s=0, **fields):
    for index in range(count):
        order_id = f"{start_s}-{index}"
        assigned_s = start_s + 100 * index
        yield make_assigned_event(order_id, assigned_s, f"courier {order_id}", **fields)
        yield make_outcome_event("picked_up", order_id, assigned_s + duration_s)


def test_courier_without_position_gets_promise_with_prediction_interval():
    (promise,) = predict_etas(create_harness(), [make_assigned_event("a", 0)])
    assert (promise.id, promise.model, promise.open_orders) == ("promise:a", "fallback", 0)
    assert 0 < promise.low_s < promise.eta_s < promise.high_s


@pytest.mark.parametrize("outcome", ["picked_up", "delivered", "cancelled"])
def test_order_gets_one_promise_when_outcome_arrives_first(outcome):
    harness = create_harness()
    events = [
        make_outcome_event(outcome, "a", 300),
        make_assigned_event("a", 0, **DROPOFF),
        make_assigned_event("a", 0, **DROPOFF),
        make_ping(400, 0),
    ]
    predictions = [eta for event in events for eta in predict_etas(harness, [event])]
    assert summarize_predictions(predictions) == [("promise", "a", 0)]
    assert predictions[0].open_orders == 0


@pytest.mark.parametrize(
    "change",
    [{"courier_id": "d"}, {"metres": 500}, {"pickup_by": to_timestamp_ms(900)}, {"deliver_by": to_timestamp_ms(9)}],
)
def test_only_changed_assignment_causes_update(change):
    predictions = predict_etas(
        create_harness(),
        [make_assigned_event("a", 0), make_assigned_event("a", 5), make_assigned_event("a", 10, **change)],
    )
    assert summarize_predictions(predictions) == [("promise", "a", 0), ("update", "a", 10)]
    assert predictions[1].courier_id == change.get("courier_id", "c")


def test_pings_cause_one_update_per_refresh_interval_until_pickup():
    pings = [make_ping(seconds, 2000 - 5 * seconds) for seconds in range(0, 600, 7)]
    predictions = predict_etas(
        create_harness(refresh="90s"), [*pings, make_assigned_event("a", 1), make_outcome_event("picked_up", "a", 350)]
    )
    assert summarize_predictions(predictions) == [
        ("promise", "a", 1),
        ("update", "a", 91),
        ("update", "a", 182),
        ("update", "a", 273),
    ]
    assert [eta.eta_s for eta in predictions] == sorted((eta.eta_s for eta in predictions), reverse=True)


def test_pings_cause_updates_only_while_an_order_waits():
    harness = create_harness()
    etas = predict_etas(harness, [make_assigned_event("a", 0, **DROPOFF), make_ping(1, 0), make_ping(60, 0)])
    assert [eta.ts for eta in etas] == [to_timestamp_ms(0), to_timestamp_ms(60)]
    predict_etas(harness, [make_outcome_event("picked_up", "a", 62), make_ping(63, 0), make_ping(200, 0)])
    assert len(harness.predictions["pickup-eta"]) == 2


def test_change_to_other_orders_causes_update_with_new_count():
    events = [
        make_assigned_event("a", 0),
        make_assigned_event("b", 1, **DROPOFF),
        make_outcome_event("picked_up", "b", 2),
        make_outcome_event("delivered", "b", 3),
        make_assigned_event("x", 4),
        make_assigned_event("x", 5, "d"),
        make_assigned_event("y", 6),
        make_outcome_event("cancelled", "y", 7),
    ]
    counts = [eta.open_orders for eta in predict_etas(create_harness(), events) if eta.order_id == "a"]
    assert counts == [0, 1, 0, 0, 1, 0, 1, 0]


def test_updates_in_same_millisecond_have_distinct_stable_ids():
    events = [
        make_ping(60, 0),
        make_assigned_event("a", 0),
        make_assigned_event("b", 60),
        make_assigned_event("a:b", 60),
        make_outcome_event("cancelled", "b", 60),
    ]
    ids = [eta.id for eta in predict_etas(create_harness(), events)]
    assert len(set(ids)) == len(ids) == 9
    _, *predictions = predict_etas(create_harness(), [make_assigned_event("z", -5, "other"), *events])
    assert [eta.id for eta in predictions] == ids


def test_refresh_off_publishes_only_promises_but_updates_keys_on_reassignment():
    harness = create_harness(refresh="off")
    predictions = predict_etas(
        harness,
        [
            make_assigned_event("a", 0),
            make_assigned_event("b", 1),
            make_ping(100, 0),
            make_assigned_event("a", 200, "d"),
        ],
    )
    assert summarize_predictions(predictions) == [("promise", "a", 0), ("promise", "b", 1)]
    order = harness.read_json("order:a")
    assert (order["promise"]["ts"], order["latest"]["ts"]) == (to_timestamp_ms(0), to_timestamp_ms(200))
    assert harness.read_json("courier:d")["orders"][0]["pickup_eta"] > to_timestamp_ms(200)


def test_max_open_orders_are_counted_and_cause_linear_number_of_updates():
    requests = collect_requests(
        create_harness(), [make_assigned_event(f"o{index}", index, metres=index) for index in range(MAX_OPEN_ORDERS)]
    )
    promises = select_promises(requests)
    assert [compute_features_by_name(request)["open_orders"] for request in promises] == list(range(MAX_OPEN_ORDERS))
    assert compute_features_by_name(promises[-1])["orders_older"] == MAX_SNAPSHOT_ORDERS
    assert len(requests) <= MAX_OPEN_ORDERS * (MAX_SNAPSHOT_ORDERS + 1)


@pytest.mark.parametrize("median_s", [90, 7200])
def test_fallback_converges_to_median_duration(median_s):
    rng = random.Random(1)
    events = []
    for index in range(400):
        events += generate_pickups(1, median_s * rng.lognormvariate(0, 0.4), 1000 * index)
    promises = [eta for eta in predict_etas(create_harness(), events) if eta.kind == "promise"]
    assert median(eta.eta_s for eta in promises[-100:]) == pytest.approx(median_s, rel=0.12)


def test_place_history_includes_only_earlier_pickups():
    history = [
        *generate_pickups(20, 300, metres=9000, place_id="quick"),
        *generate_pickups(5, 1500, 3000, place_id="slow", poi_type="mall"),
    ]
    requests = collect_requests(
        create_harness(),
        [
            *history,
            make_assigned_event("early", 4499, "d", place_id="slow"),
            make_assigned_event("late", 5000, place_id="slow", poi_type="mall"),
        ],
    )
    early, late = map(compute_features_by_name, requests[-2:])
    assert (early["place_pickups"], early["place_slowness"]) == (0, 0)
    assert late["place_pickups"] == late["block_pickups"] == 5
    assert late["place_slowness"] == late["poi_type_slowness"] > 0.5


def test_seeds_restore_places_and_fallback_idempotently_without_courier_ids():
    source = create_harness()
    source.process_events(list(generate_pickups(30, 1500, place_id="slow")))
    seeds = [
        SeedRecord(operator.name, key, payload)
        for operator in map(source.context.get_operator, (PickupHistoryFeatures, OrderEtaOperator))
        for key, payload in operator.export_seeds()
    ]
    assert not any(b"courier" in seed.payload for seed in seeds)
    seeded = create_harness()
    source.apply_seeds(seeds * 2)
    seeded.apply_seeds(seeds * 2)
    assignment = make_assigned_event("a", 9000, place_id="slow")
    [expected] = collect_requests(source, [assignment])
    [actual] = collect_requests(seeded, [assignment])
    # A slot is not part of the state.
    for name in set(expected.layout.names) - {"eta_slot"}:
        np.testing.assert_array_equal(actual[name], expected[name])
    places = seeded.tables["pickup-places"]
    assert places.rows[places.slots_by_key["pslow"]]["outcome_count"] == 30


def test_erasure_removes_all_rows_of_courier():
    harness = create_harness()
    predict_etas(
        harness,
        [
            make_assigned_event("a", 0),
            make_ping(1, 0),
            make_outcome_event("picked_up", "a", 100),
            make_assigned_event("b", 200),
            make_ping(300, 50),
        ],
    )
    tables = [harness.tables[f"pickup-{name}"] for name in ("couriers", "paces", "notes")]
    assert all(tables)
    harness.erase_courier("c", to_timestamp_ms(400))
    assert not any(tables)
