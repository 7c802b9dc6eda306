"""The fallback's use of `current_eta_s` and `route_eta_s`."""

from math import isnan

import pytest

from tests.models.pickup.helpers import (
    collect_requests,
    compute_features_by_name,
    create_harness,
    make_assigned_event,
    make_ping,
    predict_etas,
)


def test_fallback_counts_down_current_eta():
    events = [make_assigned_event("a", 0, current_eta_s=2400, route_eta_s=100), make_ping(120, 500)]
    assert [eta.eta_s for eta in predict_etas(create_harness(), events)] == [2400, 2280]


def test_new_assignment_has_no_hysteresis():
    events = [make_assigned_event("a", 0, current_eta_s=300), make_assigned_event("a", 120, "d", current_eta_s=2400)]
    assert [eta.eta_s for eta in predict_etas(create_harness(), events)] == [300, 2400]


@pytest.mark.parametrize("route_eta_s", [60, 1800, 20_000])
def test_route_replaces_straight_line_distance(route_eta_s):
    events = [make_ping(0, 900), make_assigned_event("a", 1, route_eta_s=route_eta_s)]
    (promise,) = predict_etas(create_harness(), events)
    assert promise.eta_s == 180 + route_eta_s


def test_update_keeps_remainder_of_route():
    events = [make_assigned_event("a", 0, route_eta_s=1800), make_ping(300, 500)]
    assert [eta.eta_s for eta in predict_etas(create_harness(), events)] == [1980, 1680]


def test_zero_is_missing_estimate():
    (promise,) = predict_etas(create_harness(), [make_assigned_event("a", 0, current_eta_s=0, route_eta_s=0)])
    assert promise.eta_s == 450


def test_route_is_feature():
    events = [make_assigned_event("a", 0, route_eta_s=240), make_assigned_event("b", 0, "d")]
    routed, unrouted = map(compute_features_by_name, collect_requests(create_harness(), events))
    assert routed["route_eta_s"] == 240
    assert isnan(unrouted["route_eta_s"])
