import random
from math import isnan

import numpy as np
import pytest

from curbcast.features.eta.pickup_features import build_feature_matrix
from curbcast.features.eta.pickup_providers import cross_model
from curbcast.features.eta.requests import concatenate_requests
from curbcast.features.eta.snapshots import hash_order_id
from curbcast.features.eta.waiting_orders import build_waiting_order_features
from curbcast.features.geo import compute_distance_m
from curbcast.models.pickup.task import PickupTask
from curbcast.schemas.events import OrderEvent, Ping
from tests.models.pickup.helpers import (
    LNG,
    collect_requests,
    compute_features_by_name,
    create_harness,
    get_prediction_id,
    make_assigned_event,
    make_outcome_event,
    make_ping,
    offset_latitude,
    select_promises,
    to_timestamp_ms,
)


def make_dropoff_fields(metres):
    return {"dropoff_lat": offset_latitude(metres), "dropoff_lng": LNG}


BUSY_COURIER_EVENTS = [
    make_assigned_event("carried", 0, metres=-3000, deliver_by=to_timestamp_ms(1000), **make_dropoff_fields(-700)),
    make_outcome_event("picked_up", "carried", 100),
    make_assigned_event(
        "beside",
        200,
        metres=100,
        pickup_by=to_timestamp_ms(700),
        deliver_by=to_timestamp_ms(2500),
        **make_dropoff_fields(1500),
    ),
    make_assigned_event("far", 300, metres=2000, pickup_by=to_timestamp_ms(1500)),
    make_ping(390, -1000),
    make_assigned_event(
        "target",
        400,
        pickup_by=to_timestamp_ms(1200),
        deliver_by=to_timestamp_ms(1800),
        current_eta_s=500,
        **make_dropoff_fields(1200),
    ),
]


def get_last_promise(events):
    return select_promises(collect_requests(create_harness(), events))[-1]


def test_promise_features_with_other_orders():
    expected = {
        "elapsed_s": 0,
        "pickup_by_s": 800,
        "deliver_by_s": 1400,
        "deadline_gap_s": 600,
        "current_eta_s": 500,
        "booked": 1,
        "whole_minutes_gap": 1,
        "distance_m": 1000,
        "trip_m": 1200,
        "position_age_s": 10,
        "stop_age_s": 300,
        "from_stop_m": 2000,
        "open_orders": 2,
        "carried_orders": 1,
        "hour": 8.1,
        "weekday": 0,
        "waiting_nearest_m": 100,
        "waiting_farthest_m": 2000,
        "waiting_nearest_dropoff_m": 1500,
        "waiting_nearest_courier_m": 1100,
        "waiting_longest_way_m": 5000,
        "waiting_newest_s": 100,
        "waiting_oldest_s": 200,
        "waiting_first_deliver_by_s": 2100,
        "waiting_first_pickup_by_s": 300,
        "waiting_last_pickup_by_s": 1100,
        "beside_first_deliver_by_s": 2100,
        "beside_last_pickup_by_s": 300,
        "beside_oldest_s": 200,
        "carried_nearest_m": 700,
        "carried_farthest_m": 700,
        "carried_nearest_courier_m": 300,
        "carried_longest_way_m": 1000,
        "carried_newest_s": 300,
        "carried_first_deliver_by_s": 600,
        "nearest_dropoffs_m": 300,
        "orders_beside": 1,
        "orders_nearer": 1,
        "orders_older": 2,
        "orders_due_sooner": 1,
        "orders_to_deliver_sooner": 1,
    }
    actual = compute_features_by_name(get_last_promise(BUSY_COURIER_EVENTS))
    assert {name: actual[name] for name in expected} == pytest.approx(expected, abs=0.01)


def test_waiting_order_features_are_padded():
    waiting, id_hashes = build_waiting_order_features(
        concatenate_requests([get_last_promise(BUSY_COURIER_EVENTS[:1]), get_last_promise(BUSY_COURIER_EVENTS)])
    )
    assert not waiting[0].any()
    assert waiting[1] == pytest.approx(
        np.array([[1, offset_latitude(100), LNG, 200, 300], [1, offset_latitude(2000), LNG, 100, 1100]])
    )
    assert id_hashes.tolist() == [[0, 0], [hash_order_id("beside"), hash_order_id("far")]]


def test_update_has_closing_speed_and_stationary_time():
    pings = [make_ping(0, 600), make_ping(60, 300), make_ping(120, 0), make_ping(180, 10), make_ping(240, 5)]
    requests = collect_requests(create_harness(), [*pings, make_assigned_event("a", 0, current_eta_s=100)])
    approaching, _, _, stationary = [
        compute_features_by_name(request) for request in requests if ":ping:" in get_prediction_id(request)
    ]
    assert (approaching["closing_mps"], approaching["still_s"], approaching["current_eta_s"]) == pytest.approx(
        (5, 0, 40)
    )
    assert (stationary["still_s"], stationary["elapsed_s"], stationary["current_eta_s"]) == (120, 240, -140)


def test_features_of_absent_fields_are_nan():
    actual = compute_features_by_name(get_last_promise([make_assigned_event("a", 0)]))
    for name in ("distance_m", "pickup_by_s", "booked", "trip_m", "current_eta_s", "waiting_nearest_m", "poi_code"):
        assert isnan(actual[name])
    assert actual["open_orders"] == actual["orders_beside"] == 0


@pytest.mark.parametrize("lat, lng, courier_lng", [(-16.8, 179.99, -179.98), (69.6, 18.9, 19.1), (0.0, 32.5, 32.4)])
def test_distance_equals_great_circle_distance(lat, lng, courier_lng):
    events = [
        Ping("c", to_timestamp_ms(0), lat + 0.02, courier_lng),
        OrderEvent("assigned", "a", to_timestamp_ms(1), "c", lat, lng),
    ]
    expected = compute_distance_m(lat + 0.02, courier_lng, lat, lng)
    assert compute_features_by_name(get_last_promise(events))["distance_m"] == pytest.approx(expected, rel=0.001)


def test_feature_row_is_independent_of_its_batch():
    requests = collect_requests(
        create_harness(), [*BUSY_COURIER_EVENTS, make_assigned_event("alone", 500, "d"), make_ping(600, 0)]
    )
    random.Random(0).shuffle(requests)
    np.testing.assert_array_equal(
        build_feature_matrix(concatenate_requests(requests)),
        np.concatenate([build_feature_matrix(request) for request in requests]),
    )


@pytest.mark.parametrize(
    ("predict", "required_names", "expected_names"),
    [
        ("all", cross_model.FEATURE_NAMES, cross_model.FEATURE_NAMES),
        ("all", cross_model.FEATURE_GROUPS["traffic"], cross_model.FEATURE_GROUPS["traffic"]),
        ("pickup-eta,parking", cross_model.FEATURE_NAMES, cross_model.FEATURE_GROUPS["parking"]),
        ("all", (), ()),
    ],
)
def test_cross_model_features_are_read_only_if_enabled_and_required(
    predict, required_names, expected_names, monkeypatch
):
    monkeypatch.setattr(PickupTask, "get_required_features", lambda *_: frozenset(required_names))
    [request] = collect_requests(create_harness(predict=predict), [make_assigned_event("a", 0)])
    actual = compute_features_by_name(request)
    assert tuple(name for name in cross_model.FEATURE_NAMES if not isnan(actual[name])) == expected_names
