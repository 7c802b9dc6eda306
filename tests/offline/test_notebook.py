import polars as pl
import pytest
from polars.testing import assert_frame_equal

import curbcast
from curbcast.schemas.errors import CurbcastError
from curbcast.schemas.settings import HOUR
from tests.offline.conftest import TRAINING_CUTOFF_MS, run_cli
from tests.schemas.helpers import WEATHER_FEATURES, write_input_file

END_MS = TRAINING_CUTOFF_MS + 3 * HOUR


@pytest.fixture(scope="module")
def trips(table_paths):
    return pl.read_parquet(table_paths["trips"])


def select_trips(trips, start_ms, end_ms):
    return trips.filter(pl.col("requested_at").dt.epoch("ms").is_between(start_ms, end_ms, closed="left"))


def test_rows_of_frames_equal_those_that_the_command_exports(table_paths, trips, tmp_path):
    until_ms = TRAINING_CUTOFF_MS - 26 * HOUR
    path = tmp_path / "rows.parquet"
    assert run_cli("train", "trip-eta", trips=table_paths["trips"], until=until_ms, export_rows=path) == 0
    parts = [trips.head(100).lazy(), trips.slice(100).to_pandas().set_index("request_id")]
    rows = curbcast.build_training_rows("trip-eta", trips=parts, until=until_ms)
    assert len(rows) > 100
    assert_frame_equal(rows, pl.read_parquet(path))


def test_backtest_returns_the_records_and_metrics_that_it_writes(trips, trained_models_directory, tmp_path):
    result = curbcast.backtest(
        trips=trips, start=TRAINING_CUTOFF_MS, until=END_MS, models=trained_models_directory, out=tmp_path
    )
    predictions = result.predictions["trip-eta"]
    assert_frame_equal(predictions, pl.read_ndjson(tmp_path / "trip-etas.jsonl"))
    assert set(predictions["request_id"]) == set(select_trips(trips, TRAINING_CUTOFF_MS, END_MS)["request_id"])
    title, table = next(iter(result.report.tasks["trip-eta"].review.tables.items()))
    cells = result.metrics.filter(model="trip-eta", table=title, row="model")
    assert dict(cells.select("metric", "value").rows()) == table["model"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"trips": 5}, "takes Polars or pandas frames"),
        ({"trip": "a.csv"}, "unknown field `trip`"),
        ({}, "needs --trips"),
    ],
)
def test_invalid_argument_is_named(arguments, message):
    with pytest.raises(CurbcastError, match=message):
        curbcast.build_training_rows("trip-eta", **arguments)


def test_bootstrap_replaces_missing_history_and_adds_nothing_to_complete_history(trips, models_directory):
    def get_etas(first_event_ms):
        history = select_trips(trips, first_event_ms, END_MS)
        result = curbcast.backtest(trips=history, start=TRAINING_CUTOFF_MS, models=models_directory, predict="trip-eta")
        return result.predictions["trip-eta"]["eta_s"].head(30)

    etas_with_bootstrap = [get_etas(0), get_etas(TRAINING_CUTOFF_MS)]
    (metadata_path,) = models_directory.glob("trip-eta/v1-*/model.json")
    metadata_path.write_text(metadata_path.read_text().replace('"bootstrap":', '"ignored":'))
    warm_etas = get_etas(0)
    cold_etas = get_etas(TRAINING_CUTOFF_MS)
    assert etas_with_bootstrap[0].equals(warm_etas)
    assert (etas_with_bootstrap[1] - warm_etas).abs().mean() < (cold_etas - warm_etas).abs().mean() / 2


def test_source_frame_gives_each_row_the_latest_value(trips, tmp_path):
    features_path = write_input_file(tmp_path, WEATHER_FEATURES, "features.toml")
    trips = select_trips(trips, TRAINING_CUTOFF_MS, END_MS)
    weather = pl.DataFrame({"ts": [TRAINING_CUTOFF_MS - HOUR, TRAINING_CUTOFF_MS + HOUR], "rain_mm": [0.5, 2.0]})
    arguments = {"trips": trips, "features": features_path, "sources": {"weather": weather.to_pandas()}}
    rows = curbcast.build_training_rows("trip-eta", **arguments)
    expected = [0.5 if ts < TRAINING_CUTOFF_MS + HOUR else 2.0 for ts in rows["ts"]]
    assert rows["x_weather.rain_mm"].to_list() == expected
    assert set(expected) == {0.5, 2.0}
    curbcast.backtest(**arguments | {"sources": {"weather": weather}}, log_features=1, out=tmp_path / "backtest")
    logged_features = pl.read_ndjson(tmp_path / "backtest" / "feature-log.jsonl")["features"]
    assert set(logged_features.struct.field("weather.rain_mm")) == {0.5, 2.0}
    with pytest.raises(CurbcastError, match="'rain' is not a source"):
        curbcast.build_training_rows("trip-eta", **arguments | {"sources": {"rain": weather}})


def test_max_rows_limits_the_rows_to_a_sample(trips):
    trips = select_trips(trips, TRAINING_CUTOFF_MS, END_MS)
    all_ids = set(curbcast.build_training_rows("trip-eta", trips=trips, max_rows=None)["id"])
    sampled_ids = set(curbcast.build_training_rows("trip-eta", trips=trips, max_rows=len(all_ids) // 2)["id"])
    assert sampled_ids < all_ids
