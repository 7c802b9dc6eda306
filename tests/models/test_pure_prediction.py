"""Predicting leaves every table, counter and calibration of a running engine unchanged."""

from dataclasses import replace

import pytest

from curbcast.demo.scenario import DEMO_MODELS_DIRECTORY, DEMO_SCENARIO
from curbcast.features.eta.requests import NO_LABELS, EtaEvents
from curbcast.models.registry import TASK_SPECS
from curbcast.models.runtime.loader import create_warmed_up_model
from curbcast.models.runtime.onnx_model import OnnxModel
from curbcast.models.runtime.repository import ModelRepository
from curbcast.models.runtime.scorer import BatchScorer
from curbcast.models.task import DeployedModels
from curbcast.schemas.predictions import FALLBACK
from curbcast.schemas.storage import open_directory
from curbcast.simulator.simulation import simulate_windows
from tests.harness.engine_harness import EngineHarness, build_batch
from tests.harness.engine_state import capture_state

SCENARIO = replace(DEMO_SCENARIO, days=0.5, couriers=12, ping_s=0, rides_per_day=1000)


@pytest.fixture(scope="module")
def events():
    return [event for window in simulate_windows(SCENARIO) for event in window.merge_events()]


@pytest.fixture(scope="module")
def models():
    models = {}
    for name in TASK_SPECS:
        repository = ModelRepository(open_directory(DEMO_MODELS_DIRECTORY), name)
        if version := repository.read_aliases().active:
            metadata = repository.read_metadata(version)
            models[name] = DeployedModels(create_warmed_up_model(metadata, repository.read_onnx_files(metadata)))
    return models


def test_scoring_changes_no_state_in_any_task(events, models, monkeypatch):
    harness = EngineHarness(models=models)
    score_active = BatchScorer.score_active
    scored_model_ids = set()

    def score_and_compare_state(scorer, model):
        harness.engine.discard_changes()
        expected_state = capture_state(harness)
        output = score_active(scorer, model)
        scorer.score_fallback()
        assert capture_state(harness) == expected_state
        scored_model_ids.add(output.model_id)
        return output

    monkeypatch.setattr(BatchScorer, "score_active", score_and_compare_state)
    harness.process_events(events, checkpoint=False)
    assert scored_model_ids == {deployed_models.active.model_id for deployed_models in models.values()}


@pytest.mark.parametrize("task_name", ["pickup-eta", "trip-eta"])
@pytest.mark.parametrize("model_state", ["calibrated", "absent", "failing"])
def test_quote_leaves_no_trace_and_equals_the_published_prediction(events, models, task_name, model_state):
    harness = EngineHarness([task_name], models={task_name: models[task_name]})
    middle = len(events) // 2
    harness.process_events(events[:middle])
    task = harness.engine.tasks[task_name]
    [later_events] = harness.engine.apply_batch(build_batch(events[middle:]))[task_name]
    requests = later_events.requests.select_rows(later_events.requests.rows["kind"] == 0).slice_rows(0, 20)
    model = models[task_name].active
    quoted_model = {"calibrated": model, "absent": None, "failing": OnnxModel(model.metadata, files={})}[model_state]
    harness.engine.discard_changes()
    expected_state = capture_state(harness)

    quotes = task.compute_quotes(requests, DeployedModels(quoted_model))

    assert capture_state(harness) == expected_state
    assert set(quotes.model_ids) == {model.model_id if model_state == "calibrated" else FALLBACK}
    records = task.process_events([EtaEvents(requests, NO_LABELS, [])], DeployedModels(quoted_model)).records
    assert len(records) == 20
    assert list(zip(quotes.model_ids, *quotes.list_durations(), strict=True)) == [
        (record.model, record.eta_s, record.low_s, record.high_s) for record in records
    ]
    assert capture_state(harness) != expected_state
