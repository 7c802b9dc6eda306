import random
from itertools import pairwise
from math import isfinite

import pytest

from curbcast.schemas.events import Ping, RideEvent
from curbcast.schemas.settings import HOUR, MINUTE
from curbcast.simulator.scenario import Scenario
from curbcast.simulator.simulation import simulate_events
from tests.harness.eta_events import list_events
from tests.models.trip.helpers import (
    ORIGIN,
    START_MS,
    TASK_NAME,
    create_harness,
    generate_trips,
    make_ride_request,
    predict_etas,
)


@pytest.fixture(scope="module")
def history():
    events = simulate_events(Scenario(seed=3, couriers=8, ping_s=30, rides_per_day=1000))
    return [event for event in events if isinstance(event, Ping | RideEvent)]


def test_fallback_without_history_returns_route_eta():
    [eta] = predict_etas([make_ride_request("r", START_MS, route_eta_s=700)])
    assert (eta.id, eta.model, eta.request_id, eta.ts) == ("trip:r", "fallback", "r", START_MS)
    assert eta.low_s < eta.eta_s == eta.route_eta_s == 700 < eta.high_s


@pytest.mark.parametrize(("current_eta_s", "expected_s"), [(1500, 1500), (0, 700)])
def test_fallback_follows_current_eta_unless_it_is_zero(current_eta_s, expected_s):
    [eta] = predict_etas([make_ride_request("r", START_MS, route_eta_s=700, current_eta_s=current_eta_s)])
    assert eta.eta_s == expected_s


def test_fallback_scales_route_eta_by_trips_completed_before_request():
    events = [
        *generate_trips(100, duration_s=900, route_eta_s=600),
        make_ride_request("before", START_MS + 14 * MINUTE, route_eta_s=400),
        make_ride_request("after", START_MS + 40 * MINUTE, route_eta_s=400),
    ]
    eta_s = {eta.request_id: eta.eta_s for eta in predict_etas(events)}
    assert eta_s["before"] == 400
    assert eta_s["after"] == pytest.approx(600, rel=0.05)


@pytest.mark.parametrize("route_eta_s", [None, 0])
def test_fallback_without_route_scales_distance_estimate(route_eta_s):
    request = make_ride_request("r", START_MS + 45 * MINUTE, route_eta_s=route_eta_s)
    predictions = predict_etas([*generate_trips(100, duration_s=1500), request])
    assert predictions[-1].eta_s == pytest.approx(1500, rel=0.1)


def test_request_without_coordinates_gets_no_eta():
    assert predict_etas([RideEvent("z", START_MS, origin_zone="a", dest_zone="b")]) == []


@pytest.mark.parametrize("endpoints", [(ORIGIN, ORIGIN), ((90, 180), (-90, -180)), ((1, 179.999), (1, -179.999))])
def test_extreme_coordinates_get_finite_eta(endpoints):
    # The decoders reject a lone surrogate, so no checkpoint has to encode one.
    request = make_ride_request("r", START_MS, *endpoints, request_type="\ud800")
    [eta] = create_harness().process_events([request], checkpoint=False).predictions["trip-etas"]
    assert 0 <= eta.low_s < eta.eta_s < eta.high_s
    assert isfinite(eta.high_s)


def test_implausible_duration_is_still_a_label():
    outputs = create_harness().process_events(generate_trips(1, duration_s=9 * 3600))
    _, label = list_events(outputs.scoring_events[TASK_NAME])
    assert (label.key, label.value) == ("t0", START_MS + 9 * 3_600_000)


@pytest.mark.parametrize("arrival_order", [(0, 1, 2), (1, 0, 2), (1, 2, 0)])
def test_cancelled_request_counts_as_demand_and_awaits_no_completion(arrival_order):
    events = [make_ride_request("r", START_MS), *(RideEvent("r", START_MS + MINUTE, "cancelled") for _ in range(2))]
    harness = create_harness()
    harness.process_in_arrival_order([events[index] for index in arrival_order])
    assert not harness.tables[f"{TASK_NAME}-waiting"]
    harness.process_events([RideEvent("r", START_MS + 10 * MINUTE, "completed")])
    _, label = list_events(harness.scoring_events[TASK_NAME])
    assert label.value is None
    assert [eta.id for eta in harness.predictions[TASK_NAME]] == ["trip:r"]
    assert list(harness.online_keys[f"od:{START_MS}"].values()) == [1]


def test_etas_are_independent_of_future_events(history):
    cutoff_ms = history[0].ts + 13 * HOUR
    earlier_predictions = predict_etas([event for event in history if event.ts < cutoff_ms])
    assert len(earlier_predictions) > 100
    assert predict_etas(history)[: len(earlier_predictions)] == earlier_predictions


def test_features_and_etas_are_independent_of_batch_sizes_and_restarts(history):
    def process_with_restarts(boundaries_ms):
        harness = create_harness()
        for start_ms, end_ms in pairwise(boundaries_ms):
            harness.process_events([event for event in history if start_ms <= event.ts < end_ms], end_ms)
            harness.restart_engine()
        # Compared as text, because NaN does not equal itself.
        return list(map(repr, list_events(harness.scoring_events[TASK_NAME]))), harness.predictions[TASK_NAME]

    start_ms = history[0].ts
    end_ms = history[-1].ts + 1
    boundaries_ms = sorted(random.Random(0).sample(range(start_ms, end_ms), 25))
    assert process_with_restarts([start_ms, *boundaries_ms, end_ms]) == process_with_restarts([start_ms, end_ms])
