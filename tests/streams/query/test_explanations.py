"""Explanations of trained models, of a user's own model and of the fallback."""

from dataclasses import replace

import numpy as np
import pytest

from curbcast.demo.scenario import DEMO_SCENARIO
from curbcast.models.task import DeployedModels
from curbcast.schemas.queries import QueryError
from curbcast.schemas.settings import HOUR
from curbcast.simulator.simulation import simulate_batches
from tests.harness.engine_harness import EngineHarness
from tests.models.pickup.helpers import (
    LAT,
    LNG,
    make_assigned_event,
    make_outcome_event,
    make_ping,
    to_timestamp_ms,
)
from tests.streams.query.helpers import build_linear_model, explain_order

TASK_NAMES = ["pickup-eta", "delivery-eta"]


def test_own_linear_model_gets_each_weight_times_its_input():
    weights = {"distance_m": 0.1, "open_orders": 50, "position_age_s": 2, "place_pickups": 7, "hour": 1}
    harness = EngineHarness(TASK_NAMES, models={"pickup-eta": DeployedModels(build_linear_model(weights))})
    harness.process_events([make_ping(0, 0), make_assigned_event("earlier", 0)])
    harness.process_events([make_outcome_event("picked_up", "earlier", 60)])
    harness.process_events([make_assigned_event("a", 600), make_assigned_event("b", 600), make_ping(610, 2000)])
    explanation, seconds = explain_order(harness, "a", to_timestamp_ms(640))
    assert explanation.model == "pickup-eta@own"
    assert explanation.features["distance_m"] == pytest.approx(2000)
    assert explanation.features["pickup_by_s"] is None
    assert explanation.base_s == pytest.approx(100 + explanation.features["hour"], abs=0.06)
    expected = {"distance": 200, "other_stops": 50, "position_age": 60, "store_history": 7}
    assert {group: value for group, value in seconds.items() if value} == pytest.approx(expected, abs=0.11)


def test_fallback_gets_its_coefficients_and_equals_the_promise():
    harness = EngineHarness(TASK_NAMES)
    assignment = make_assigned_event("b", 10, dropoff_lat=LAT + 0.01, dropoff_lng=LNG)
    predictions = harness.process_events([make_assigned_event("a", 0), make_ping(10, 2000), assignment]).predictions
    explanation, seconds = explain_order(harness, "b", assignment.ts)
    assert (explanation.base_s, seconds["distance"], seconds["other_stops"]) == (180, 2 * 180, 120)
    for task_name in TASK_NAMES:
        (promise,) = (eta for eta in predictions[f"{task_name}s"] if eta.id.endswith("promise:b"))
        assert explain_order(harness, "b", assignment.ts, task_name)[0].eta_s == promise.eta_s


def test_estimates_of_the_assignment_are_attributed_without_a_position():
    harness = EngineHarness(TASK_NAMES)
    harness.process_events(
        [make_assigned_event("own", 0, "a", current_eta_s=5000), make_assigned_event("routed", 0, "b", route_eta_s=901)]
    )
    explanation, seconds = explain_order(harness, "own", to_timestamp_ms(0))
    assert explanation.eta_s == 5000
    assert seconds["current_eta"] > 4000
    assert explain_order(harness, "routed", to_timestamp_ms(0))[1]["distance"] == 900


def test_trained_models_explain_every_open_order(demo_models):
    scenario = replace(DEMO_SCENARIO, start=DEMO_SCENARIO.start + 11 * HOUR, days=2 / 24, couriers=15, ping_s=20)
    harness = EngineHarness(models=demo_models)
    for batch in simulate_batches(replace(scenario, rides_per_day=1000)):
        harness.process_batch(batch)
    fleet = harness.context.fleet
    orders = [order for courier_id in fleet.couriers for order in fleet.get_open_orders(courier_id)]
    distance_contributions_s = []
    for order in orders:
        delivery, _ = explain_order(harness, order.order_id, scenario.end, "delivery-eta")
        assert list(delivery.features) == list(harness.engine.tasks["delivery-eta"].feature_names)
        if not order.picked_up_at:
            pickup, seconds = explain_order(harness, order.order_id, scenario.end)
            assert pickup.model == demo_models["pickup-eta"].active.model_id
            assert delivery.eta_s >= pickup.eta_s
            distance_contributions_s.append(seconds["distance"])
    assert len(distance_contributions_s) > 5
    assert np.mean(distance_contributions_s) > 60


@pytest.mark.parametrize(
    ("order_id", "task_name", "status", "detail"),
    [
        ("unknown", "pickup-eta", 404, "no order"),
        ("finished", "pickup-eta", 404, "picked_up"),
        ("waiting", "delivery-eta", 404, "drop-off"),
        ("waiting", "trip-eta", 422, "an order's ETA"),
        ("waiting", "other", 404, "`predict`"),
    ],
)
def test_order_without_the_eta_is_refused(order_id, task_name, status, detail):
    harness = EngineHarness([*TASK_NAMES, "trip-eta"])
    assignments = [make_assigned_event("waiting", 0), make_assigned_event("finished", 0)]
    harness.process_events([*assignments, make_outcome_event("picked_up", "finished", 9)])
    with pytest.raises(QueryError, match=detail) as error:
        explain_order(harness, order_id, to_timestamp_ms(10), task_name)
    assert error.value.status == status
