"""Pending predictions: the migration of their rows, reused keys, and replaced models."""

from math import nan

import pytest
from msgspec import msgpack

from curbcast.features.operator import PredictionRequest
from curbcast.models.task import DeployedModels
from curbcast.schemas.settings import MINUTE
from curbcast.streams.checkpoint.format_2.pending_predictions import convert_pending_predictions
from tests.harness.engine_harness import InMemoryStore
from tests.models.eta.stub_task import START_MS, EtaTaskHarness, StubEtaTask, StubFeatures, create_stub_model
from tests.models.eta.test_online_evaluation import make_label, read_accuracy_scores

ACTIVE_ID = "stub@v12-0123ab"
SHADOW_ID = "stub@v13-4567cd"


def make_format_1_prediction(elapsed_s, kind, eta_s, model_id=ACTIVE_ID, shadow=None):
    request_attributes = [0, kind, eta_s + 1.0, eta_s + 2.0, nan]
    return [START_MS + elapsed_s * 1000, request_attributes, model_id, eta_s, eta_s - 50.0, eta_s + 50.0, 7, shadow]


def restore_format_1_row(row, has_updates=True):
    store = InMemoryStore()
    store.rows["stub-waiting"][0, "a"] = convert_pending_predictions("a", msgpack.encode(row), has_updates)
    return EtaTaskHarness(store=store)


def test_row_of_format_1_is_evaluated_with_its_shadow_baselines_and_weights():
    first = make_format_1_prediction(0, 0, 610.0, shadow=make_format_1_prediction(0, 0, 900.0, SHADOW_ID))
    updates = [make_format_1_prediction(100, 1, 520.0), make_format_1_prediction(200, 1, 700.0, "fallback")]
    latest = make_format_1_prediction(300, 1, 5000.0)
    harness = restore_format_1_row([0, latest[0], first, latest, updates, 2, 4])
    harness.process_events([make_label("a", 600)])
    scores = {key: (score.n, score.mae, score.coverage) for key, score in read_accuracy_scores(harness).items()}
    assert scores == {
        (ACTIVE_ID, "promise", "model"): (1, 10, 1),
        (ACTIVE_ID, "promise", "fallback"): (1, 11, None),
        (ACTIVE_ID, "promise", "current_eta_s"): (1, 12, None),
        (SHADOW_ID, "promise", "model"): (1, 300, 0),
        (SHADOW_ID, "promise", "fallback"): (1, 301, None),
        (SHADOW_ID, "promise", "current_eta_s"): (1, 302, None),
        (SHADOW_ID, "promise", "published"): (1, 10, None),
        (ACTIVE_ID, "update", "model"): (4, 20, 1),
        (ACTIVE_ID, "update", "fallback"): (4, 21, None),
        (ACTIVE_ID, "update", "current_eta_s"): (4, 22, None),
        ("fallback", "update", "model"): (4, 300, 0),
        ("fallback", "update", "current_eta_s"): (4, 302, None),
    }


def test_row_of_format_1_without_updates_keeps_its_shadow(monkeypatch):
    monkeypatch.setattr(StubEtaTask, "prediction_kinds", ("promise",))
    first = make_format_1_prediction(0, 0, 610.0, shadow=make_format_1_prediction(0, 0, 900.0, SHADOW_ID))
    harness = restore_format_1_row([0, START_MS, first, None, None, 0, 1], has_updates=False)
    harness.process_events([make_label("a", 600)])
    scores = read_accuracy_scores(harness)
    assert [scores[model_id, "promise", "model"].mae for model_id in (ACTIVE_ID, SHADOW_ID)] == [10, 300]


def test_row_of_format_1_continues_its_hysteresis_and_sampling(monkeypatch):
    monkeypatch.setattr(StubEtaTask, "hysteresis", 1.0)
    latest = make_format_1_prediction(0, 1, 600.0)
    harness = restore_format_1_row([0, START_MS, None, latest, None, 2, 4])
    requests = [PredictionRequest("a", START_MS + index * MINUTE, StubFeatures(500, True)) for index in (1, 2, 3)]
    predictions = harness.process_events([*requests, make_label("a", 590)])
    assert [prediction.eta_s for prediction in predictions] == [540, 480, 420]
    score = read_accuracy_scores(harness)["fallback", "update", "model"]
    assert (score.n, score.bias) == (4, 10)


@pytest.mark.parametrize("batch_size", [1, 2, 3, 100])
def test_request_after_its_label_awaits_the_next_label(batch_size):
    events = [
        PredictionRequest("a", START_MS, StubFeatures(110)),
        make_label("a", 100),
        PredictionRequest("b", START_MS + 100_000, StubFeatures(400)),
        PredictionRequest("a", START_MS + 200_000, StubFeatures(130)),
    ]
    harness = EtaTaskHarness()
    harness.process_events(events, batch_size=batch_size)
    harness.write_checkpoint()
    harness = EtaTaskHarness(store=harness.store)
    harness.process_events([make_label("a", 300), make_label("b", 450)])
    score = read_accuracy_scores(harness)["fallback", "promise", "model"]
    assert (score.n, score.bias) == (3, 30)
    assert not harness.store.rows["stub-waiting"]


def test_prediction_of_a_model_with_an_evicted_calibration_is_evaluated():
    harness = EtaTaskHarness()
    versions = [f"v{number}-0123ab" for number in range(8)]
    for version in versions:
        model = create_stub_model(version, lambda typical_s: typical_s)
        harness.process_events([PredictionRequest(version, START_MS, StubFeatures(100))], DeployedModels(model))
    harness.process_events([make_label(version, 500) for version in versions])
    assert {model_id for model_id, _, _ in read_accuracy_scores(harness)} == {f"stub@{version}" for version in versions}
    assert harness.task._tracker.calibrator.calibrations["label_count"][:, 0].tolist() == [1] * 6 + [0]
