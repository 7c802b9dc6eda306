import json
from functools import cache
from typing import NamedTuple

import numpy as np
import pytest

from curbcast.models.demand import feature_definitions
from curbcast.models.demand.baseline import SeasonalBaseline
from curbcast.models.demand.dataset import collect_labeled_intervals
from curbcast.models.demand.options import DEFAULT_VARIANT, VARIANTS, Options
from curbcast.models.demand.predictor import DemandPredictor
from curbcast.models.demand.task import DemandTask
from curbcast.models.runtime.loader import check_compatibility
from curbcast.models.runtime.onnx_model import OnnxModel
from curbcast.models.training.runner import run_trainer
from curbcast.offline.training import TrainingReplay, build_model_metadata
from curbcast.schemas.accuracy import summarise
from curbcast.schemas.errors import CurbcastError
from curbcast.schemas.settings import DAY, HOUR, WEEK, Settings
from tests.features.demand.harness import (
    MONDAY_MS,
    DemandHarness,
    make_hourly_requests,
    make_od_counts,
    make_square,
    run_events,
    write_zones_file,
)
from tests.harness.engine_harness import build_batch

ZONES = list("abcde")
PAIR_COUNT = len(ZONES) ** 2
ORIGINS, DESTS = np.divmod(np.arange(PAIR_COUNT), len(ZONES))
TRAINING_HOURS = 10 * 24
TOTAL_HOURS = 13 * 24
# The end of the first day after the training data.
NEXT_DAY_END_HOUR = TRAINING_HOURS + 24


def generate_hourly_counts():
    """Return counts, hours by pairs. Random crowds enter zone a and leave 2 h later, which the fallback misses."""
    rng = np.random.default_rng(0)
    daily_seasonality = 1.5 + np.sin(np.arange(TOTAL_HOURS) * np.pi / 12)
    rates = np.outer(daily_seasonality, 60 / (1 + ORIGINS) / (1 + DESTS))
    crowds = rng.lognormal(0, 0.35, (TOTAL_HOURS, 1))
    return rng.poisson(rates * np.where(DESTS == 0, crowds, 1) * np.where(ORIGINS == 0, np.roll(crowds, 2), 1))


HOURLY_COUNTS = generate_hourly_counts()


class TrainedModel(NamedTuple):
    model: OnnxModel
    files: dict
    scores: dict
    extra_metrics: dict


def make_events(start_hour, end_hour, zones=ZONES):
    hours = range(start_hour, end_hour)
    return [make_od_counts(MONDAY_MS + hour * HOUR, zones, ORIGINS, DESTS, HOURLY_COUNTS[hour]) for hour in hours]


def get_pair_index(origin, dest):
    return len(ZONES) * ZONES.index(origin) + ZONES.index(dest)


def create_replay(events, settings=None):
    return TrainingReplay("od-demand", [build_batch(events, events[-1].ts + 1)], settings or Settings())


def train_demand_model(events, pair_count=4, settings=None, **job_options):
    replay = create_replay(events, settings)
    job = replay.create_job(options=Options(pairs=pair_count), **job_options)
    result = run_trainer(job)
    model = OnnxModel(build_model_metadata(replay, job, result), result.files)
    DemandTask.warm_up_model(model)
    return TrainedModel(model, result.files, result.scores, result.extra_metrics)


@cache
def get_trained_model(hour_count=TRAINING_HOURS):
    """Train once for each `hour_count`, because the ONNX export takes seconds."""
    return train_demand_model(make_events(0, hour_count))


def compute_serving_rmse(model, start_hour, end_hour, pair_indices=slice(None), first_event_hour=0):
    """Return the RMSE of the forecasts that `model` (None for the fallback) publishes for a range of hours."""
    harness = run_events(make_events(first_event_hour, end_hour), MONDAY_MS + end_hour * HOUR - 1, active_model=model)
    assert {forecast.model for forecast in harness.forecasts} == {model.model_id if model else "fallback"}
    predictions = np.zeros((end_hour, PAIR_COUNT))
    for forecast in harness.forecasts:
        hour = (forecast.interval_start - MONDAY_MS) // HOUR
        for dest, demand in forecast.demand.items():
            predictions[hour, get_pair_index(forecast.origin_zone, dest)] = demand
    errors = (predictions - HOURLY_COUNTS[:end_hour])[start_hour:, pair_indices]
    return np.sqrt(np.square(errors).mean())


def add_feature_to_each_table(monkeypatch):
    """Insert a feature at the front of each table, which shifts every existing column, and return their names."""
    new_features = {
        "CITY_FEATURES": {"is weekend": lambda source: source.calendar.is_weekend(source.start)},
        "ZONE_FEATURES": {"squared level": lambda source: source.outbound_lag_features["usual 0"] ** 2},
        "TOP_PAIR_FEATURES": {"has history": lambda source: source.baseline_forecast > 0},
        "SHARED_PAIR_FEATURES": {"is sparse": lambda source: source.baseline.mean_rate < 5},
    }
    for table_name, features in new_features.items():
        monkeypatch.setattr(feature_definitions, table_name, features | getattr(feature_definitions, table_name))
    monkeypatch.setattr(DemandTask, "feature_names", feature_definitions.list_feature_names())
    return {name for features in new_features.values() for name in features}


def assert_no_network_gets_an_empty_batch(trained):
    """Serve a stream whose counters all expire, and check the size of every input that reaches ONNX Runtime."""
    input_sizes = []

    class RecordingModel(OnnxModel):
        def run(self, file_name, inputs):
            input_sizes.extend(array.size for array in inputs.values())
            return super().run(file_name, inputs)

    model = RecordingModel(trained.model.metadata, trained.files)
    harness = run_events(make_events(0, 2), MONDAY_MS + 6 * HOUR, active_model=model, keep_demand="2h")
    assert {bool(request.features.history) for request in harness.requests} == {True, False}
    assert min(input_sizes) > 0
    assert not harness.diagnostic_counts[f"errors of {model.model_id}"]


def test_fallback_tracks_constant_demand_seasonality_and_a_surge():
    counts = [60 if hour % 24 == 9 else 20 for hour in range(7 * 24)] + [20] * 9 + [60, 20, 20, 40]
    counts[3] = 50
    harness = run_events(make_hourly_requests(MONDAY_MS, counts), MONDAY_MS + len(counts) * HOUR)
    assert harness.get_forecast_demand(MONDAY_MS + 3 * HOUR) == pytest.approx(20)
    assert harness.get_forecast_demand(MONDAY_MS + 2 * DAY + 9 * HOUR) == pytest.approx(60, rel=0.15)
    assert 30 < harness.get_forecast_demand(MONDAY_MS + WEEK + 3 * HOUR) < 50
    assert 28 < harness.get_forecast_demand(MONDAY_MS + WEEK + 13 * HOUR) < 40


def test_both_networks_outperform_the_fallback_on_held_out_days():
    trained = get_trained_model()
    assert trained.scores["model"] < 0.85 * trained.scores["fallback"]
    top_indices = [get_pair_index(origin, dest) for origin, dest in trained.model.parameters["pairs"]]
    assert sorted(top_indices) == sorted(np.argsort(-HOURLY_COUNTS[1:TRAINING_HOURS].sum(axis=0))[:4])
    for pair_indices in (top_indices, np.setdiff1d(np.arange(PAIR_COUNT), top_indices)):
        model_rmse = compute_serving_rmse(trained.model, TRAINING_HOURS, TOTAL_HOURS, pair_indices)
        assert model_rmse < 0.85 * compute_serving_rmse(None, TRAINING_HOURS, TOTAL_HOURS, pair_indices)


def test_model_serves_a_cold_started_worker():
    model_rmse, fallback_rmse = (
        compute_serving_rmse(model, TRAINING_HOURS + 1, NEXT_DAY_END_HOUR, first_event_hour=TRAINING_HOURS)
        for model in (get_trained_model().model, None)
    )
    assert model_rmse < 1.1 * fallback_rmse


def test_model_trained_on_one_day_stays_accurate_when_older_lags_become_available():
    model_rmse = compute_serving_rmse(get_trained_model(24).model, TRAINING_HOURS, TOTAL_HOURS)
    assert model_rmse < 1.15 * compute_serving_rmse(None, TRAINING_HOURS, TOTAL_HOURS)


def test_training_is_reproducible():
    retrained = train_demand_model(make_events(0, 24))
    assert retrained.files == get_trained_model(24).files
    assert retrained.extra_metrics["intervals"] == 23


def test_training_data_excludes_an_outage():
    events = make_events(0, 28) + make_events(31, 36)
    job = create_replay(events).create_job(options=Options(pairs=4))
    intervals = collect_labeled_intervals(job.scoring_events, top_pair_count=4)
    assert [interval.label.start for interval in intervals] == [event.interval_start for event in events[1:]]


@pytest.mark.parametrize("has_model", [False, True])
def test_collapse_is_forecast_and_scored(has_model):
    collapsed_counts = np.random.default_rng(0).poisson(HOURLY_COUNTS / 40)
    hours = range(TRAINING_HOURS, TRAINING_HOURS + 12)
    collapse = [
        make_od_counts(MONDAY_MS + hour * HOUR, ZONES, ORIGINS, DESTS, collapsed_counts[hour]) for hour in hours
    ]
    harness = DemandHarness(active_model=get_trained_model().model if has_model else None)
    evaluator = harness.engine.tasks["od-demand"].create_backtest_evaluator(collapse[0].interval_start)
    harness.process_events(make_events(0, TRAINING_HOURS) + collapse, collapse[-1].ts + 1)
    totals = evaluator.build_report_section().plots[0].series
    assert totals["actual"] == [collapsed_counts[hour].sum() for hour in hours]
    assert totals["forecast"][0] > 300
    assert all(
        total < HOURLY_COUNTS[hour].sum() / 15 for total, hour in zip(totals["forecast"][3:], hours[3:], strict=True)
    )


def test_collapse_is_attributed_to_the_fallback_and_counted():
    collapse = [
        make_od_counts(MONDAY_MS + hour * HOUR, ZONES, ORIGINS, DESTS, HOURLY_COUNTS[hour] // 20)
        for hour in range(24, 30)
    ]
    model = get_trained_model().model
    harness = run_events(make_events(0, 24) + collapse + make_events(30, 32), MONDAY_MS + 32 * HOUR, active_model=model)
    fallback_hours = {
        (forecast.interval_start - MONDAY_MS) // HOUR for forecast in harness.forecasts if forecast.model == "fallback"
    }
    assert fallback_hours == {27, 28, 29, 30}
    assert harness.forecasts[-1].model == model.model_id
    assert harness.diagnostic_counts["od-demand intervals with collapsed demand"] == 4


def test_short_history_error_states_the_minimum():
    with pytest.raises(CurbcastError, match=r"needs 12 whole intervals of 1h .* there are 5"):
        train_demand_model(make_events(0, 6))


def test_training_succeeds_with_one_pair():
    trained = train_demand_model(make_hourly_requests(MONDAY_MS, [20, 30] * 8), pair_count=100)
    assert trained.model.parameters["pairs"] == [["a", "b"]]


@pytest.mark.parametrize("variant", [variant for variant in VARIANTS if variant != DEFAULT_VARIANT])
def test_rmgc_variants_train_and_serve(variant, tmp_path):
    zones = [({"zone": zone_id, "people": index}, [make_square(index, 0)]) for index, zone_id in enumerate(ZONES)]
    settings = Settings(zones=write_zones_file(tmp_path / "zones.json", *zones))
    trained = train_demand_model(make_events(0, 30), settings=settings, variant=variant)
    assert len(trained.extra_metrics["graphs"]) == (0 if variant == "no-graphs" else 7)
    assert (b"LSTM" in trained.files["busy"]) == (variant != "no-lstm")
    assert compute_serving_rmse(trained.model, 6, 30) < 0.6 * np.sqrt(np.square(HOURLY_COUNTS[6:30]).mean())
    assert_no_network_gets_an_empty_batch(trained)


def test_default_networks_never_run_on_an_empty_batch():
    assert_no_network_gets_an_empty_batch(get_trained_model())


def test_new_features_do_not_change_a_trained_models_forecasts(monkeypatch):
    trained = get_trained_model()
    expected = run_events(make_events(0, 30), active_model=trained.model).forecasts
    add_feature_to_each_table(monkeypatch)
    check_compatibility(trained.model.metadata, Settings())
    reloaded_model = OnnxModel(trained.model.metadata, trained.files)
    forecasts = run_events(make_events(0, 30), active_model=reloaded_model).forecasts
    assert {forecast.model for forecast in forecasts} == {reloaded_model.model_id}
    assert forecasts == expected


def test_retrained_model_uses_new_features(monkeypatch):
    new_names = add_feature_to_each_table(monkeypatch)
    model = train_demand_model(make_events(0, 16)).model
    assert new_names <= set(model.input_names)
    assert {forecast.model for forecast in run_events(make_events(0, 3), active_model=model).forecasts} == {
        model.model_id
    }


def test_predictor_is_pure():
    model = get_trained_model().model
    harness = run_events(make_events(0, 30, zones=["new", *ZONES[1:]]))
    predictor = DemandPredictor(harness.context.calendar)
    first_baseline, second_baseline = (SeasonalBaseline(request.features) for request in harness.requests[-2:])
    fallback_forecast = first_baseline.forecast.copy()
    diagnostic_counts = harness.diagnostic_counts.copy()

    forecast = predictor.predict(model, first_baseline)
    predictor.predict(model, second_baseline)
    assert predictor.predict(model, first_baseline).tolist() == forecast.tolist()
    assert predictor.predict(None, first_baseline).tolist() == fallback_forecast.tolist() != forecast.tolist()
    assert harness.diagnostic_counts == diagnostic_counts


def test_zones_absent_from_training_are_counted_and_forecast():
    events = make_events(0, 4, zones=["new", *ZONES[1:]])
    harness = run_events(events, MONDAY_MS + 4 * HOUR, active_model=get_trained_model().model)
    assert harness.diagnostic_counts["zones new since training"] == 1
    assert 20 < harness.get_forecast_demand(MONDAY_MS + 4 * HOUR, "new", "b") < 200


def test_model_forecasts_are_independent_of_batching_and_restarts():
    model = get_trained_model().model
    harness = DemandHarness(active_model=model)
    for hour in range(0, 40, 5):
        harness.process_events(make_events(hour, hour + 5))
        harness.restart_engine()
    assert harness.forecasts == run_events(make_events(0, 40), active_model=model).forecasts


def test_fallback_is_published_when_the_model_fails():
    trained = get_trained_model()
    failing_model = OnnxModel(trained.model.metadata, trained.files | {"busy": trained.files["shared"]})
    harness = run_events(make_events(0, 3), active_model=failing_model)
    assert {forecast.model for forecast in harness.forecasts} == {"fallback"}
    assert harness.diagnostic_counts[f"errors of {failing_model.model_id}"] == 2


def test_shadow_model_is_evaluated_but_never_published():
    model = get_trained_model().model
    harness = run_events(make_events(0, NEXT_DAY_END_HOUR), MONDAY_MS + NEXT_DAY_END_HOUR * HOUR, shadow_model=model)
    assert {forecast.model for forecast in harness.forecasts} == {"fallback"}
    scores = summarise(harness.online_keys["accuracy"].values(), hours=23).scores
    rmse = {(score.version, score.source): score.rmse for score in scores if score.kind == "all pairs"}
    model_rmse = compute_serving_rmse(model, TRAINING_HOURS, NEXT_DAY_END_HOUR)
    fallback_rmse = compute_serving_rmse(None, TRAINING_HOURS, NEXT_DAY_END_HOUR)
    assert rmse[model.model_id, "model"] == pytest.approx(model_rmse, rel=1e-3)
    assert rmse[model.model_id, "fallback"] == rmse["fallback", "model"] == pytest.approx(fallback_rmse, rel=1e-3)


def test_backtest_evaluator_skips_the_warm_up_and_scores_published_forecasts():
    start_ms = MONDAY_MS + TRAINING_HOURS * HOUR
    harness = DemandHarness()
    evaluator = harness.engine.tasks["od-demand"].create_backtest_evaluator(start_ms)
    harness.process_events(make_events(0, NEXT_DAY_END_HOUR), start_ms + DAY)
    assert harness.get_forecast_starts()[0] == start_ms

    section = evaluator.build_report_section()
    metrics = section.tables["Requests an interval, busiest pairs"]
    hours = np.arange(TRAINING_HOURS, NEXT_DAY_END_HOUR)
    fallback_rmse = compute_serving_rmse(None, TRAINING_HOURS, NEXT_DAY_END_HOUR)
    assert metrics["model"]["RMSE"] == pytest.approx(fallback_rmse, rel=1e-3)
    assert metrics["last week"]["MAE"] == pytest.approx(
        abs(HOURLY_COUNTS[hours] - HOURLY_COUNTS[hours - 7 * 24]).mean()
    )
    assert section.plots[0].series["actual"] == HOURLY_COUNTS[hours].sum(axis=1).tolist()


def test_compatibility_settings_include_interval_timezone_and_zones(tmp_path):
    path = write_zones_file(tmp_path / "zones.json", ({"zone": "a"}, [make_square(0, 0)]))
    all_settings = [Settings(), Settings(interval="15m"), Settings(timezone="Europe/Berlin"), Settings(zones=path)]
    assert len({json.dumps(DemandTask.get_compatibility_settings(settings)) for settings in all_settings}) == 4
