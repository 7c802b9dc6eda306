"""Declared features from training to serving: gains, encodings, compatibility, waiting, and a custom ONNX file."""

import json
import random
import shutil
from contextlib import redirect_stdout
from io import StringIO

import numpy as np
import polars as pl
import pytest
from onnx import TensorProto, helper, numpy_helper

from curbcast.cli import main
from curbcast.models.runtime.loader import ModelLoader
from curbcast.models.training.dataset import build_dataset
from curbcast.models.training.declared_features import DeclaredFeatureFitter
from curbcast.offline.history import History
from curbcast.offline.training import create_training_job
from curbcast.schemas.errors import CurbcastError
from curbcast.schemas.events import RideEvent
from curbcast.schemas.settings import MINUTE, Settings
from curbcast.schemas.tables import TablePaths
from tests.features.eta.declared.helpers import START_MS, write_file
from tests.harness.engine_harness import EngineHarness

FIELDS = '[fields.trips]\nvehicle = "category"\nstop_count = "number"\nunused = "number"\n'
VIEW = """
[views.city]
source = "trips"
event = "requested"
aggregations = [{ name = "count", function = "count", window = "10m" }]
"""
DERIVED_SOURCE = "def stop_time_s(columns):\n    return 60 * columns['stop_count']\n"
DURATIONS_S = {"bike": 900, "car": 400, "van": 600}


def run_command(*arguments):
    with redirect_stdout(StringIO()) as output:
        assert main(list(map(str, arguments))) == 0
    return output.getvalue()


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Has `trips.parquet`, whose durations depend on the extra fields, and the files that declare them."""
    directory = tmp_path_factory.mktemp("declared")
    rng = random.Random(0)
    rows = []
    for index in range(1200):
        vehicle = rng.choice(list(DURATIONS_S))
        stop_count = rng.randrange(4)
        ts = START_MS + index * MINUTE + rng.randrange(MINUTE)
        duration_s = DURATIONS_S[vehicle] + 60 * stop_count + rng.randrange(20)
        points = {"origin_lat": 52.5, "origin_lng": 13.4, "dest_lat": 52.52 + rng.random() / 1000, "dest_lng": 13.42}
        times = {"requested_at": ts, "completed_at": ts + duration_s * 1000}
        rows.append({"request_id": f"r{index}", "vehicle": vehicle, "stop_count": stop_count} | points | times)
    pl.DataFrame(rows).write_parquet(directory / "trips.parquet")
    write_file(directory, "features.toml", FIELDS + VIEW)
    write_file(directory, "derived.py", DERIVED_SOURCE)
    return directory


def list_training_arguments(directory):
    declarations = ["--features", directory / "features.toml", "--derived-features", directory / "derived.py"]
    return ["train", "trip-eta", "--trips", directory / "trips.parquet", *declarations]


@pytest.fixture(scope="module")
def training_output(directory):
    return run_command(*list_training_arguments(directory), "--models", directory / "models")


@pytest.fixture
def options(directory, training_output):
    return {
        "predict": "trip-eta",
        "features": str(directory / "features.toml"),
        "derived_features": str(directory / "derived.py"),
    }


def load_models(models_directory, options):
    return ModelLoader(Settings(models=str(models_directory), **options)).load_models()


def predict_trip(harness, minute, **extras):
    ts = START_MS + minute * MINUTE
    extras = tuple(sorted(extras.items()))
    harness.process_events([RideEvent(f"r{minute}", ts, "requested", 52.5, 13.4, 52.52, 13.42, extras=extras)])
    return harness.predictions["trip-eta"][-1]


def test_train_reports_each_gain(directory, training_output):
    [path] = directory.glob("models/trip-eta/*/model.json")
    metadata = json.loads(path.read_text())
    figures = metadata["validation"]["figures"]
    assert list(metadata["definitions"]) == ["stop_count", "unused", "vehicle", "city.count", "stop_time_s"]
    assert all(f"gain from feature {name} (s)" in training_output for name in metadata["definitions"])
    assert figures["gain from feature vehicle (s)"]["mean"] > 50
    assert figures["gain from feature city.count (s)"]["mean"] < 10
    assert "constant or missing" in figures["gain from feature unused (s)"]


def test_model_uses_categories_and_treats_a_new_one_as_missing(directory, options):
    models = load_models(directory / "models", options)

    def predict_eta_s(**extras):
        return predict_trip(EngineHarness(["trip-eta"], models=models, **options), 0, **extras).eta_s

    assert predict_eta_s(vehicle="car") + 100 < predict_eta_s(vehicle="van") < predict_eta_s(vehicle="bike") - 100
    assert predict_eta_s(vehicle="van", stop_count=3.0) > predict_eta_s(vehicle="van", stop_count=0.0) + 90
    assert predict_eta_s(vehicle="tandem") == predict_eta_s()


@pytest.mark.parametrize(
    ("features", "derived_source", "expected_message"),
    [
        (FIELDS, DERIVED_SOURCE, r"needs the feature `city.count` \(count\(\) of requested trips by city over 600 s"),
        (FIELDS + VIEW.replace("10m", "20m"), DERIVED_SOURCE, "`city.count` was .* 600 s .* here it is .* 1200 s"),
        (FIELDS.replace("category", "number") + VIEW, DERIVED_SOURCE, "`vehicle` was a category field of trips"),
        (FIELDS + VIEW, DERIVED_SOURCE.replace("60", "90"), "`stop_time_s` was a derived function"),
    ],
)
def test_lacking_or_changed_definition_is_named(
    directory, options, tmp_path, features, derived_source, expected_message
):
    options["features"] = write_file(tmp_path, "features.toml", features)
    options["derived_features"] = write_file(tmp_path, "derived.py", derived_source)
    with pytest.raises(CurbcastError, match=expected_message):
        load_models(directory / "models", options)


def test_further_definitions_do_not_change_predictions(directory, options, tmp_path):
    etas_s = []
    for features in (FIELDS + VIEW, FIELDS + 'added = "category"\n' + VIEW):
        options["features"] = write_file(tmp_path, "features.toml", features)
        harness = EngineHarness(["trip-eta"], models=load_models(directory / "models", options), **options)
        etas_s.append(predict_trip(harness, 0, vehicle="van", added="value").eta_s)
    assert etas_s[0] == etas_s[1]


def test_another_version_is_validated_with_its_own_encoding(directory, options):
    settings = Settings(**options)
    batches = History(TablePaths(trips=[directory / "trips.parquet"]), settings).iter_batches()
    job = create_training_job("trip-eta", batches, settings)
    dataset = DeclaredFeatureFitter(job).prepare_dataset(build_dataset(job))
    validation_rows = dataset.build_validation_rows(dataset.label_s, job.task)
    assert validation_rows.compute_losses(load_models(directory / "models", options)["trip-eta"].active).mean() < 60


def add_custom_model(arguments, output_directory, weights_by_column):
    """Export rows with the `train` `arguments`, and add an active linear model to `output_directory`/models."""
    rows_path = output_directory / "rows.parquet"
    run_command(*arguments, "--export-rows", rows_path)
    names = pl.read_parquet(rows_path).select("^x_.*$").columns
    constants = {
        "columns": np.array(list(map(names.index, weights_by_column))),
        "weights": np.array(list(weights_by_column.values()), np.float32),
    }
    graph = helper.make_graph(
        [
            helper.make_node("Gather", ["x", "columns"], ["selected"], axis=1),
            helper.make_node("MatMul", ["selected", "weights"], ["eta_s"]),
        ],
        "linear",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["rows", len(names)])],
        [helper.make_tensor_value_info("eta_s", TensorProto.FLOAT, ["rows"])],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    onnx_path = output_directory / "own.onnx"
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)
    onnx_path.write_bytes(model.SerializeToString())
    run_command("models", "add", "trip-eta", onnx_path, "--rows", rows_path, "--models", output_directory / "models")
    run_command("models", "promote", "trip-eta", "latest", "--models", output_directory / "models")


def test_custom_model_reads_exported_columns(directory, options, tmp_path):
    add_custom_model(list_training_arguments(directory), tmp_path, {"x_stop_time_s": 2, "x_stop_count": 1})
    rows = pl.read_parquet(tmp_path / "rows.parquet")
    rows = rows.join(pl.read_parquet(directory / "trips.parquet"), left_on="id", right_on="request_id")
    assert (rows["x_stop_count"] == rows["stop_count"]).all()
    assert rows["x_vehicle"].n_unique() == rows.select("x_vehicle", "vehicle").n_unique() == len(DURATIONS_S)
    assert rows["x_city.count"].median() == 10
    harness = EngineHarness(["trip-eta"], models=load_models(tmp_path / "models", options), **options)
    assert predict_trip(harness, 0, stop_count=3.0).eta_s == 363


@pytest.mark.parametrize("has_previous_model", [False, True])
def test_model_waits_until_its_added_view_is_full(directory, options, tmp_path, has_previous_model):
    if has_previous_model:
        add_custom_model(["train", "trip-eta", "--trips", directory / "trips.parquet"], tmp_path, {"x_distance_m": 1})
        add_custom_model(list_training_arguments(directory), tmp_path, {"x_city.count": 1})
    else:
        shutil.copytree(directory / "models", tmp_path / "models")
    harness = EngineHarness(["trip-eta"])
    predict_trip(harness, 0)
    harness.restart_engine(**options)
    harness.models = load_models(tmp_path / "models", options)
    deployed = harness.models["trip-eta"]

    model_ids = [predict_trip(harness, minute, vehicle="van").model for minute in range(1, 15)]

    assert set(model_ids[:9]) == {deployed.previous.model_id if has_previous_model else "fallback"}
    assert model_ids[-1] == deployed.active.model_id
    notice = f"batches in which {deployed.active.model_id} waited for the window of city.count to fill"
    assert harness.diagnostic_counts[notice] >= 9
