import numpy as np
import pytest

from curbcast.features.operator import PredictionRequest
from curbcast.models.task import DeployedModels
from tests.models.eta.stub_task import (
    START_MS,
    EtaTaskHarness,
    StubFeatures,
    create_stub_model,
    generate_scoring_events,
)


def predict_late_probabilities(harness, deadlines_s):
    requests = [
        PredictionRequest(f"probe-{index}", START_MS, StubFeatures(600, deadline_ms=START_MS + 1000 * deadline_s))
        for index, deadline_s in enumerate(deadlines_s)
    ]
    return [prediction.late_probability for prediction in harness.process_events(requests)]


def test_first_prediction_agrees_with_its_interval():
    harness = EtaTaskHarness()
    [eta] = harness.process_events([PredictionRequest("a", START_MS, StubFeatures(600))])
    assert eta.late_probability is None
    deadlines_s = [-60, 0, 0.001, eta.low_s, eta.eta_s, eta.high_s, 10**9]
    assert predict_late_probabilities(harness, deadlines_s) == [1, 1, 0.999, 0.9, 0.5, 0.1, 0]


@pytest.mark.parametrize(("model_factor", "noise", "hours"), [(1, 0.3, 200), (0.85, 0.3, 200), (1.2, 0.5, 6)])
def test_probability_is_calibrated_for_a_biased_model(model_factor, noise, hours):
    events, labels_s = generate_scoring_events(9000, hours, noise=noise)
    model = create_stub_model("v1", lambda typical_s: model_factor * typical_s)
    predictions = EtaTaskHarness().process_events(events, DeployedModels(model))
    requests = [event for event in events if isinstance(event, PredictionRequest)]
    deadlines_s = np.array([request.features.deadline_ms - request.ts for request in requests]) / 1000
    is_late = (labels_s > deadlines_s)[3000:]
    probabilities = np.array([prediction.late_probability for prediction in predictions[3000:]])
    for indexes in np.array_split(np.argsort(probabilities), 6):
        assert is_late[indexes].mean() == pytest.approx(probabilities[indexes].mean(), abs=0.04)


@pytest.mark.parametrize("slowdown", [0.2, 1, 5])
def test_learned_probability_decreases_and_agrees_with_the_interval(slowdown):
    harness = EtaTaskHarness()
    harness.process_events(generate_scoring_events(500, 50, get_slowdown=lambda _: slowdown)[0])
    [eta] = harness.process_events([PredictionRequest("a", START_MS, StubFeatures(600))])
    probabilities = predict_late_probabilities(harness, range(0, 9000, 30))
    assert probabilities == sorted(probabilities, reverse=True)
    at_low, at_high = predict_late_probabilities(harness, [eta.low_s, eta.high_s])
    assert at_low >= 0.8
    assert at_high <= 0.2
