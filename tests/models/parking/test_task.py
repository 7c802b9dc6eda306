import random

import msgspec
import pytest
import s2cell

from curbcast.features.state.ownership import ShardOwnership
from curbcast.models.parking.map_publisher import CELL_BATCH_SIZE
from curbcast.models.runtime.onnx_model import OnnxModel
from curbcast.models.task import DeployedModels
from curbcast.schemas.accuracy import ACCURACY_KEY, summarise
from curbcast.schemas.events import Report
from curbcast.schemas.parking import PARKING_KEY, ParkingCell
from curbcast.schemas.settings import DAY, HOUR, MINUTE
from tests.features.parking.synthetic_arrivals import (
    DESTINATION,
    NOON_MS,
    ArrivalBuilder,
    make_assignment,
    make_easy_arrival,
    make_hard_arrival,
    to_lat_lng,
)
from tests.harness.engine_harness import EngineHarness
from tests.models.parking.scenario import MORNING_MS, TEST_START_MS, generate_history, get_trained_model


def create_harness(active=None, shadow=None, ownership=None):
    return EngineHarness(["parking"], ownership=ownership, models={"parking": DeployedModels(active, shadow)})


def predict_parking(events, active=None):
    harness = create_harness(active)
    harness.process_events(events)
    return harness.predictions["parking"]


def generate_arrivals(builder, count=12):
    events = []
    for index in range(count):
        events += builder.build_events(f"o{index}", f"c{index}", NOON_MS + index * MINUTE)
    return events


def read_parking_map(harness):
    fields = harness.online_keys.get(PARKING_KEY, {})
    return {token: msgspec.json.decode(value, type=ParkingCell) for token, value in fields.items()}


def count_written_cells(harness):
    return len(harness.online_store_updates.hash_fields[PARKING_KEY])


@pytest.mark.parametrize("variant", ["fallback", "nearby", "network-published"])
def test_level_is_medium_without_observations(variant):
    model = None if variant == "fallback" else get_trained_model(variant)
    (prediction,) = predict_parking([make_assignment("o")], model)
    assert (prediction.id, prediction.order_id, prediction.ts) == ("parking:o", "o", NOON_MS)
    assert (prediction.level, prediction.arrivals, prediction.reports) == ("medium", 0, 0)
    assert prediction.cell == s2cell.lat_lon_to_token(*DESTINATION, 16)


def test_only_first_assignment_gets_prediction():
    assignments = [make_assignment("o"), make_assignment("o"), make_assignment("o", "other", NOON_MS + MINUTE)]
    assert len(predict_parking(assignments)) == 1


@pytest.mark.parametrize(
    ("builder", "level", "arrival_count"),
    [
        (make_easy_arrival(), "easy", 12),
        (make_hard_arrival(), "limited", 12),
        (ArrivalBuilder().drive_to(-5 + 0j).wait_seconds(15), "medium", 0),
    ],
)
def test_fallback_uses_arrivals_but_not_drop_offs(builder, level, arrival_count):
    *_, prediction = predict_parking([*generate_arrivals(builder), make_assignment("last", ts=NOON_MS + HOUR)])
    assert (prediction.model, prediction.level, prediction.arrivals) == ("fallback", level, arrival_count)


def test_fallback_uses_deduplicated_reports():
    reports = [Report(str(index), NOON_MS + index, *DESTINATION, "limited") for index in range(8)]
    (prediction,) = predict_parking([*reports, *reports, make_assignment("o", ts=NOON_MS + HOUR)])
    assert (prediction.level, prediction.arrivals, prediction.reports) == ("limited", 0, 8)


def test_fallback_replaces_failing_model():
    harness = create_harness(OnnxModel(get_trained_model().metadata, {}))
    harness.process_events([make_assignment("o")])
    assert harness.predictions["parking"][0].model == "fallback"
    assert harness.diagnostic_counts["errors of parking@new"] == 1


def test_predictions_do_not_depend_on_later_events():
    early_predictions = predict_parking(
        [event for event in generate_history() if event.ts < MORNING_MS + DAY + 3 * HOUR]
    )
    assert len(early_predictions) > 100
    assert early_predictions == predict_parking(generate_history())[: len(early_predictions)]


@pytest.mark.parametrize("variant", [None, "network-published"])
def test_predictions_are_invariant_to_batch_size_and_restarts(variant):
    events = generate_history()[:6000]
    model = variant and get_trained_model(variant)
    rng = random.Random(1)
    harness = create_harness(model)
    start_index = 0
    while start_index < len(events):
        end_index = min(start_index + rng.choice([1, 7, 150]), len(events))
        while end_index < len(events) and events[end_index].ts == events[end_index - 1].ts:
            end_index += 1
        harness.process_events(events[start_index:end_index])
        start_index = end_index
        if rng.random() < 0.3:
            harness.restart_engine()
    undisturbed = create_harness(model)
    undisturbed.process_events(events)
    for actual, expected in zip(harness.predictions["parking"], undisturbed.predictions["parking"], strict=True):
        assert actual.p_limited == pytest.approx(expected.p_limited, abs=0.0011 if model else 0)
        assert msgspec.structs.replace(actual, p_limited=expected.p_limited) == expected
    assert harness.tables["parking-buckets"] == undisturbed.tables["parking-buckets"]


def test_map_reflects_observations_time_of_day_and_expiry():
    harness = create_harness()
    harness.process_events([*generate_arrivals(make_hard_arrival()), make_assignment("last", ts=NOON_MS + HOUR)])
    (cell,) = read_parking_map(harness).values()
    assert (cell.level, cell.model, cell.arrivals, cell.walk_m) == ("limited", "fallback", 12, 200)
    assert (cell.lat, cell.lng, len(cell.corners)) == (*DESTINATION, 4)
    harness.write_checkpoint()
    assert count_written_cells(harness) == 0
    harness.process_events(watermark_ms=NOON_MS + 12 * HOUR)
    assert read_parking_map(harness)[cell.cell].level == "medium"
    harness.process_events(watermark_ms=NOON_MS + 29 * DAY)
    assert read_parking_map(harness) == {}


def test_map_is_written_in_bounded_batches_and_rescored_by_new_model():
    harness = create_harness()
    harness.process_events([Report(str(index), NOON_MS, *to_lat_lng(index * 300j), "easy") for index in range(100)])
    for model in (None, get_trained_model()):
        harness.models = {"parking": DeployedModels(model)}
        harness.process_events(watermark_ms=NOON_MS, checkpoint=False)
        for _ in range(30):
            harness.write_checkpoint()
            assert count_written_cells(harness) <= CELL_BATCH_SIZE
        cells = read_parking_map(harness)
        assert len(cells) == 100
        assert {cell.model for cell in cells.values()} == {model.model_id if model else "fallback"}


def test_only_leader_writes_map():
    harness = create_harness(ownership=ShardOwnership(frozenset({1}), 2, lambda _: 1))
    harness.process_events(generate_arrivals(make_hard_arrival()))
    assert harness.tables["parking-buckets"]
    assert read_parking_map(harness) == {}


def test_shadow_model_is_evaluated_but_not_published():
    harness = create_harness(shadow=get_trained_model())
    harness.process_events(generate_history())
    assert {prediction.model for prediction in harness.predictions["parking"]} == {"fallback"}
    all_scores = summarise(harness.online_keys[ACCURACY_KEY].values(), hours=24).scores
    scores = {(score.version, score.source): score for score in all_scores if score.kind == "slow arrival"}
    assert scores.keys() == {("fallback", "model"), ("parking@new", "model"), ("parking@new", "fallback")}
    assert scores["parking@new", "fallback"].mae == scores["fallback", "model"].mae
    assert scores["parking@new", "model"].mae < scores["fallback", "model"].mae


def test_backtest_report_compares_bnr_with_baselines():
    harness = create_harness(get_trained_model())
    evaluator = harness.engine.tasks["parking"].create_backtest_evaluator(TEST_START_MS)
    harness.process_events(generate_history())
    evaluator.observe_batch(harness.scoring_events["parking"], harness.predictions["parking"])
    section = evaluator.build_report_section()
    assert len(section.tables) == 2
    assert len(section.plots[0].x) == 12
    for table in section.tables.values():
        assert table["model"]["BNR"] > table["always medium"]["BNR"] == 0
        assert 20 < table["model"]["n"] < 144
