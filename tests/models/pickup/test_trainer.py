import random
from collections import Counter
from functools import cache
from itertools import pairwise
from statistics import mean

import numpy as np
import pytest
from msgspec.structs import replace

from curbcast.features.eta.pickup_providers import cross_model
from curbcast.models.pickup.options import Options
from curbcast.models.pickup.task import PickupTask
from curbcast.models.runtime.onnx_model import OnnxModel
from curbcast.models.task import DeployedModels
from curbcast.schemas.errors import CurbcastError
from curbcast.schemas.events import OrderEvent, Ping
from curbcast.schemas.settings import DAY
from curbcast.simulator.scenario import DEFAULT_START_MS, Scenario
from curbcast.simulator.simulation import simulate_events
from tests.models.pickup.helpers import TASK_NAME, create_harness, make_assigned_event, predict_etas
from tests.models.training.helpers import train_and_load_model

MISSING_OPTIONAL_FIELDS = dict.fromkeys(
    ("pickup_by", "deliver_by", "poi_type", "place_id", "courier_lat", "courier_lng")
)


@cache
def simulate_day(day_index, couriers):
    start_ms = DEFAULT_START_MS + day_index * DAY
    return list(simulate_events(Scenario(start=start_ms, couriers=couriers, ping_s=30, rides_per_day=1)))


def generate_day(day_index, has_pings=True, has_current_eta=False, couriers=40):
    """Return a simulated day's events, and each order's pickup time. `current_eta_s` is within 5% of the label."""
    event_types = (OrderEvent, Ping) if has_pings else OrderEvent
    events = [event for event in simulate_day(day_index, couriers) if isinstance(event, event_types)]
    pickup_times = {event.order_id: event.ts for event in events if getattr(event, "type", "") == "picked_up"}
    rng = random.Random(0)
    for index, event in enumerate(events):
        if getattr(event, "type", "") == "assigned":
            label_s = max(0, pickup_times.get(event.order_id, event.ts) - event.ts) / 1000
            events[index] = replace(event, current_eta_s=label_s * rng.uniform(0.95, 1.05) if has_current_eta else None)
    return events, pickup_times


@cache
def train_cached_model(has_pings, has_current_eta):
    events, _ = generate_day(0, has_pings, has_current_eta)
    return train_and_load_model(TASK_NAME, events, options=Options(epochs=12))


def get_trained_model(has_pings=True, has_current_eta=False):
    model, _ = train_cached_model(has_pings, has_current_eta)
    return model


@cache
def predict_next_day(model, has_pings, has_current_eta, has_optional_fields):
    events, pickup_times = generate_day(1, has_pings, has_current_eta)
    if not has_optional_fields:
        events = [replace(event, **MISSING_OPTIONAL_FIELDS) for event in events]
    return predict_etas(create_harness(model), events), pickup_times


def get_next_day_predictions(model, has_pings=True, has_current_eta=False, has_optional_fields=True):
    return predict_next_day(model, has_pings, has_current_eta, has_optional_fields)


def compute_mae_s(model, kind="promise", **conditions):
    predictions, pickup_times = get_next_day_predictions(model, **conditions)
    assert {eta.model for eta in predictions} == {model.model_id if model else "fallback"}
    assert all(0 <= eta.low_s <= eta.eta_s <= eta.high_s for eta in predictions)
    labelled = [eta for eta in predictions if eta.kind == kind and eta.order_id in pickup_times]
    return mean(abs(eta.eta_s - (pickup_times[eta.order_id] - eta.ts) / 1000) for eta in labelled)


def compute_mean_update_change_s(predictions):
    pickup_times_s = {}
    for eta in predictions:
        pickup_times_s.setdefault(eta.order_id, []).append(eta.ts / 1000 + eta.eta_s)
    return mean(abs(later - earlier) for times in pickup_times_s.values() for earlier, later in pairwise(times))


def test_model_trained_on_one_day_beats_fallback_on_next_day():
    model, result = train_cached_model(True, False)
    assert result.scores["model"] < result.scores["fallback"]
    for kind in ("promise", "update"):
        assert compute_mae_s(model, kind) < 0.9 * compute_mae_s(None, kind)


@pytest.mark.parametrize("is_trained", [True, False])
def test_updates_beat_promise_minus_elapsed_time(is_trained):
    predictions, pickup_times = get_next_day_predictions(get_trained_model() if is_trained else None)
    promised_ms = {eta.order_id: eta.ts + eta.eta_s * 1000 for eta in predictions if eta.kind == "promise"}
    updates = [eta for eta in predictions if eta.kind == "update" and eta.order_id in pickup_times]
    baseline_mae_ms = mean(abs(max(promised_ms[eta.order_id], eta.ts) - pickup_times[eta.order_id]) for eta in updates)
    update_mae_ms = mean(abs(eta.ts + eta.eta_s * 1000 - pickup_times[eta.order_id]) for eta in updates)
    assert update_mae_ms < 0.95 * baseline_mae_ms


def test_hysteresis_reduces_jitter_of_updates(monkeypatch):
    model = get_trained_model()
    with_hysteresis, _ = get_next_day_predictions(model)
    monkeypatch.setattr(PickupTask, "hysteresis", 0)
    events, _ = generate_day(1)
    without_hysteresis = predict_etas(create_harness(model), events)
    assert compute_mean_update_change_s(with_hysteresis) < 0.75 * compute_mean_update_change_s(without_hysteresis)


@pytest.mark.parametrize("has_pings_in_training", [True, False])
def test_model_beats_fallback_when_pings_appear_or_disappear_after_training(has_pings_in_training):
    model = get_trained_model(has_pings_in_training)
    has_pings = not has_pings_in_training
    for kind in ("promise", "update"):
        assert compute_mae_s(model, kind, has_pings=has_pings) < compute_mae_s(None, kind, has_pings=has_pings)


def test_current_eta_is_optional_feature_and_baseline():
    model, result = train_cached_model(True, True)
    model_without_eta = get_trained_model()
    assert 0 < result.scores["current_eta_s"] < 40
    assert compute_mae_s(model, has_current_eta=True) < 0.6 * compute_mae_s(model_without_eta)
    assert compute_mae_s(model_without_eta, has_current_eta=True) == compute_mae_s(model_without_eta)
    assert compute_mae_s(model) < 1.05 * compute_mae_s(None)


def test_model_is_near_fallback_on_orders_without_optional_fields():
    conditions = {"has_pings": False, "has_optional_fields": False}
    assert compute_mae_s(get_trained_model(), **conditions) < 1.1 * compute_mae_s(None, **conditions)


def test_predictions_are_independent_of_future_events_batch_sizes_and_restarts():
    events, _ = generate_day(1, couriers=8)
    model = get_trained_model()
    single_batch = predict_etas(create_harness(model), events)
    assert set(Counter(eta.id for eta in single_batch).values()) == {1}

    rng = random.Random(2)
    boundaries = [index for index in range(1, len(events) * 3 // 4) if events[index].ts > events[index - 1].ts]
    harness = create_harness(model)
    for start, end in pairwise([0, *sorted(rng.sample(boundaries, 60))]):
        harness.process_events(events[start:end])
        if rng.random() < 0.3:
            harness.restart_engine()
    actual = harness.predictions[TASK_NAME]
    expected = [eta for eta in single_batch if eta.ts < events[end].ts]
    assert len(expected) > 500
    assert [(eta.id, eta.open_orders) for eta in actual] == [(eta.id, eta.open_orders) for eta in expected]
    np.testing.assert_allclose(
        [(eta.eta_s, eta.low_s, eta.high_s) for eta in actual],
        [(eta.eta_s, eta.low_s, eta.high_s) for eta in expected],
        atol=0.11,
    )


@pytest.mark.parametrize(
    "variant", ["mstn4pat", "mstn4pat-published", "no-order-task", "no-side-tasks", "mlp-head", "mstn4pat-rich"]
)
def test_mstn4pat_variant_trains_and_serves_any_number_of_waiting_orders(variant):
    events, _ = generate_day(0, has_pings=False)
    options = Options(epochs=4, width=16, blocks=1)
    model, result = train_and_load_model(TASK_NAME, events, variant=variant, options=options)
    assert result.scores["model"] < 1.25 * result.scores["fallback"]

    # The model answers only near its training area.
    lat, lng, _, _ = model.metadata.area[0]
    assignments = [
        replace(make_assigned_event(f"o{index}", index), lat=lat + 0.0003 * index, lng=lng) for index in range(40)
    ]
    batched = predict_etas(create_harness(model, refresh="off"), assignments)
    harness = create_harness(model, refresh="off")
    harness.process_in_arrival_order(assignments)
    assert {eta.model for eta in batched} == {model.model_id}
    unbatched_eta_s = [eta.eta_s for eta in harness.predictions[TASK_NAME]]
    assert unbatched_eta_s == pytest.approx([eta.eta_s for eta in batched], abs=0.11)


def test_same_seed_gives_same_model_files():
    events, _ = generate_day(0, has_pings=False, couriers=12)

    def train_files(seed):
        _, result = train_and_load_model(TASK_NAME, events, seed=seed, options=Options(epochs=2))
        return result.files

    assert train_files(seed=1) == train_files(seed=1) != train_files(seed=2)


def test_cross_model_features_are_required_only_by_model_that_selected_them():
    model = get_trained_model()
    task = create_harness(predict="all").engine.tasks[TASK_NAME]

    def get_required_names(deployed_models):
        return task.get_required_features(deployed_models) & set(cross_model.FEATURE_NAMES)

    assert get_required_names(None) == set(cross_model.FEATURE_NAMES)
    assert not get_required_names(DeployedModels(model))
    parking_model = OnnxModel(replace(model.metadata, parameters={"neighbours": ["parking"]}), {})
    assert get_required_names(DeployedModels(model, shadow=parking_model)) == set(cross_model.FEATURE_GROUPS["parking"])


def test_short_history_error_states_required_order_count():
    events, _ = generate_day(0, has_pings=False, couriers=3)
    with pytest.raises(CurbcastError, match="needs 200 picked-up orders"):
        train_and_load_model(TASK_NAME, events)
