import numpy as np
import pytest

from curbcast.features.operator import Label, PredictionRequest
from curbcast.features.state.ownership import ShardOwnership
from curbcast.models.runtime.onnx_model import ModelError
from curbcast.models.task import DeployedModels
from curbcast.schemas.accuracy import summarise
from curbcast.schemas.settings import DAY, MINUTE
from tests.harness.engine_harness import InMemoryStore
from tests.models.eta.stub_task import (
    START_MS,
    EtaTaskHarness,
    StubEtaTask,
    StubFeatures,
    compute_coverage,
    create_stub_model,
    generate_scoring_events,
)


def read_accuracy_scores(harness, hours=24):
    harness.write_checkpoint()
    scores = summarise(harness.accuracy_hash.values(), hours).scores
    return {(score.version, score.kind, score.source): score for score in scores}


def make_label(key, elapsed_s):
    ended_at_ms = START_MS + elapsed_s * 1000
    return Label(key, ended_at_ms, ended_at_ms)


def raise_model_error(typical_s):
    raise ModelError("broken")


def test_each_version_is_compared_with_its_baselines_on_the_same_requests():
    harness = EtaTaskHarness()
    models = DeployedModels(
        active=create_stub_model("v1", lambda typical_s: typical_s + 10),
        shadow=create_stub_model("v2", lambda typical_s: typical_s - 30),
    )
    events = [
        PredictionRequest("a", START_MS, StubFeatures(100, current_eta_s=300)),
        PredictionRequest("b", START_MS, StubFeatures(200)),
        make_label("a", 100),
        make_label("a", 100),
        make_label("b", 500),
    ]
    predictions = harness.process_events(events, models)
    assert [(prediction.model, prediction.eta_s) for prediction in predictions] == [("stub@v1", 110), ("stub@v1", 210)]
    scores = read_accuracy_scores(harness)
    active_score = scores["stub@v1", "promise", "model"]
    assert (active_score.n, active_score.mae, active_score.bias, active_score.coverage) == (2, 150, -140, 0.5)
    assert active_score.rmse == pytest.approx(((10**2 + 290**2) / 2) ** 0.5)
    assert scores["stub@v2", "promise", "model"].mae == 180
    assert scores["stub@v2", "promise", "published"].mae == 150
    assert scores["stub@v1", "promise", "fallback"].mae == 150
    baseline_score = scores["stub@v1", "promise", "current_eta_s"]
    assert (baseline_score.n, baseline_score.mae, baseline_score.model_mae) == (1, 200, 10)


def test_cancelled_instant_and_timed_out_requests_are_neither_evaluated_nor_kept():
    harness = EtaTaskHarness()
    requests = [PredictionRequest(key, START_MS, StubFeatures(100)) for key in ("cancelled", "instant", "late", "open")]
    labels = [
        Label("cancelled", START_MS + 9000, None),
        make_label("instant", 0),
        make_label("late", 2 * 86_400),
        make_label("unknown", 2 * 86_400),
    ]
    harness.process_events(requests + labels)
    assert read_accuracy_scores(harness) == {}
    assert not harness.store.rows["stub-waiting"]


def test_overdue_predictions_count_as_misses_and_widen_the_interval_before_their_labels():
    def run_harness(open_count):
        harness = EtaTaskHarness()
        events = [PredictionRequest(f"open{index}", START_MS, StubFeatures(400)) for index in range(open_count)]
        events += [PredictionRequest("a", START_MS, StubFeatures(900)), make_label("a", 900)]
        probe = harness.process_events([*events, PredictionRequest("b", START_MS + 900_000, StubFeatures(400))])[-1]
        return harness, probe

    harness, probe = run_harness(open_count=9)
    score = read_accuracy_scores(harness)["fallback", "promise", "model"]
    assert (score.n, score.overdue, score.coverage) == (1, 9, 0.1)
    assert probe.high_s > run_harness(open_count=0)[1].high_s + 30
    harness.process_events([make_label("open0", 1000)])
    score = read_accuracy_scores(harness)["fallback", "promise", "model"]
    assert (score.n, score.overdue, score.coverage) == (2, 8, 0.1)
    # The others have lost their outcomes by now.
    harness.process_events([make_label("b", 3000)])
    assert read_accuracy_scores(harness)["fallback", "promise", "model"].overdue == 0


def test_failing_active_model_is_replaced_by_fallback_and_failing_shadow_is_ignored():
    working_model = create_stub_model("v1", lambda typical_s: typical_s)
    failing_model = create_stub_model("v2", raise_model_error)
    events = [PredictionRequest("a", START_MS, StubFeatures(9))]
    harness = EtaTaskHarness()
    assert harness.process_events(events, DeployedModels(failing_model))[0].model == "fallback"
    assert harness.process_events(events, DeployedModels(working_model, shadow=failing_model))[0].model == "stub@v1"
    assert harness.context.diagnostic_counts["errors of stub@v2"] == 2


def test_many_updates_are_sampled_without_bias_in_a_small_row():
    rng = np.random.default_rng(0)
    events = []
    errors_s = []
    for key in map(str, range(300)):
        start_ms = START_MS + int(rng.integers(DAY // 2))
        update_count = int(rng.integers(1, 90))
        for index in range(update_count):
            # The error grows with each update, which exposes a sample that favors either end.
            error_s = index
            features = StubFeatures((update_count - index) * 60 + error_s, is_update=True)
            events.append(PredictionRequest(key, start_ms + index * MINUTE, features))
            errors_s.append(error_s)
        ended_at_ms = start_ms + update_count * MINUTE
        events.append(Label(key, ended_at_ms, ended_at_ms))
    events.sort(key=lambda event: event.ts)
    harness = EtaTaskHarness()
    harness.process_events(events[:7000])
    harness.write_checkpoint()
    assert max(map(len, harness.store.rows["stub-waiting"].values())) < 800
    harness.process_events(events[7000:])
    score = read_accuracy_scores(harness)["fallback", "update", "model"]
    assert score.n == pytest.approx(len(errors_s), rel=0.03)
    assert score.mae == pytest.approx(np.mean(errors_s), rel=0.04)


def test_update_keeps_the_arrival_time_within_the_hysteresis(monkeypatch):
    monkeypatch.setattr(StubEtaTask, "hysteresis", 0.5)
    requests = [
        PredictionRequest("a", START_MS + index * MINUTE, StubFeatures(typical_s, is_update=index > 0))
        for index, typical_s in enumerate([600, 560, 1000, 10])
    ]
    assert [prediction.eta_s for prediction in EtaTaskHarness().process_events(requests)] == [600, 540, 900, 11]


def test_metrics_of_two_workers_add_up():
    events, labels_s = generate_scoring_events(2000, hours=5)
    store = InMemoryStore()
    predictions = []
    for shard in (0, 1):
        ownership = ShardOwnership(frozenset({shard}), shard_count=2, get_shard=lambda key: int(key) % 2)
        harness = EtaTaskHarness(ownership, store)
        predictions += harness.process_events([event for event in events if int(event.key) % 2 == shard])
        harness.write_checkpoint()
    predictions.sort(key=lambda prediction: int(prediction.id))
    (score,) = read_accuracy_scores(harness).values()
    assert score.n == 2000
    errors_s = [prediction.eta_s for prediction in predictions] - labels_s
    assert score.mae == pytest.approx(np.abs(errors_s).mean(), abs=0.01)
    assert score.coverage == pytest.approx(compute_coverage(predictions, labels_s).mean(), abs=0.002)


def test_accuracy_hash_retains_one_day():
    harness = EtaTaskHarness()
    events, _ = generate_scoring_events(2400, hours=240)
    for offset in range(0, len(events), 20):
        harness.process_events(events[offset : offset + 20])
        harness.write_checkpoint()
    assert 24 <= len(harness.accuracy_hash) <= 27
    assert 200 < read_accuracy_scores(harness)["fallback", "promise", "model"].n < 300
    assert read_accuracy_scores(harness, hours=1)["fallback", "promise", "model"].n < 40
