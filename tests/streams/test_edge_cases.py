"""Compares wrong clocks, backfills, timers and the fallback's rules with the reference model."""

import random

import msgspec
import pytest

from curbcast.demo.scenario import DEMO_MODELS_DIRECTORY
from curbcast.models.runtime.loader import ModelLoader
from curbcast.schemas.events import INPUT_TOPICS
from curbcast.schemas.settings import Settings
from tests.harness import reference_etas
from tests.harness.deployment import Deployment
from tests.harness.edge_case_generator import insert_edge_cases
from tests.harness.engine_harness import EngineHarness
from tests.harness.event_generator import generate_events
from tests.harness.live_scenario import LIVE_SETTINGS, LiveScenario
from tests.harness.reference_model import MINUTE, build_actual_state, compute_expected_state, diff_states

TASK_NAMES = ["pickup-eta", "trip-eta", "parking"]


def run_engine_with_restarts(rng, events, models):
    harness = EngineHarness(TASK_NAMES, models=models)
    remaining_events = [msgspec.convert(event, INPUT_TOPICS[topic]) for topic, event in events]
    while remaining_events:
        batch_size = rng.choice((1, 5, 40))
        harness.process_events(remaining_events[:batch_size])
        del remaining_events[:batch_size]
        if rng.random() < 0.2:
            harness.restart_engine()
    return harness


@pytest.mark.parametrize("ping_fraction", [0.5, 1.0], ids=["trained fallback", "initial fallback"])
@pytest.mark.parametrize("seed", range(2))
def test_engine_matches_reference_model(seed, ping_fraction):
    rng = random.Random(seed)
    events = generate_events(seed, 300, courier_count=4, ping_fraction=ping_fraction)
    insert_edge_cases(rng, events, group_count=4)
    models = ModelLoader(Settings(models=str(DEMO_MODELS_DIRECTORY)), TASK_NAMES).load_models()
    harness = run_engine_with_restarts(rng, events, models)

    def read_values(key_type):
        return [harness.read_json(key) for key in harness.online_keys if key.startswith(f"{key_type}:")]

    expected = compute_expected_state(events)
    actual = build_actual_state(read_values("courier"), read_values("order"), expected["od"], expected["positions"])
    assert not diff_states(actual, expected)
    records = {name: msgspec.to_builtins(harness.predictions[name]) for name in TASK_NAMES}
    etas = records["pickup-eta"]
    for task_records in records.values():
        assert len({record["model"] for record in task_records}) == 2
        assert not reference_etas.find_wrong_models(events, task_records)
    assert not reference_etas.find_wrong_promises(events, etas)
    watermark_ms = max(event["ts"] for _, event in events)
    assert not reference_etas.find_wrong_timer_updates(events, etas, read_values("order"), watermark_ms, MINUTE)
    updates = {eta["id"]: eta["eta_s"] for eta in etas if ":timer:silent-" in eta["id"]}
    assert updates
    assert updates == reference_etas.compute_timer_updates(events, watermark_ms)


def test_live_worker_matches_reference_model_also_after_rebuild(kafka, redis_url, prefix, tmp_path):
    with Deployment(kafka, redis_url, prefix, tmp_path, **LIVE_SETTINGS) as deployment:
        deployment.start_worker()
        scenario = LiveScenario(deployment, seed=0)
        scenario.wait_for_live_watermark()
        for key_strategy in ("ideal", "random"):
            deployment.send_events(scenario.generate_events(), key_strategy)
        scenario.assert_expected_outputs()

        deployment.wait_for_end_offsets()
        deployment.redis.delete(*deployment.redis.keys(deployment.settings.key("*")))
        deployment.send_events(scenario.generate_events())
        scenario.assert_expected_outputs()
