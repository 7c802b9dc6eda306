"""The fallback answers requests that are far from a model's training points."""

import json
import random
import shutil
from pathlib import Path

import pytest
from msgspec.structs import replace

from curbcast.features.geo import compute_distance_m
from curbcast.models.runtime.loader import ModelLoader
from curbcast.models.runtime.onnx_model import OnnxModel
from curbcast.models.runtime.training_area import AreaBuilder, find_distant_rows
from curbcast.models.task import DeployedModels
from curbcast.offline.training import TrainingReplay
from curbcast.schemas.events import OrderEvent, Report, RideEvent
from curbcast.schemas.predictions import FALLBACK
from curbcast.schemas.settings import MINUTE, Settings
from tests.golden.outputs import DEMO_MODELS
from tests.harness.engine_harness import EngineHarness, build_batch

START_MS = 1_717_401_600_000
CHICAGO = (41.88, -87.7)
# About 80 km and 120 km north of the demo city's edge.
NEARBY = (42.62, -87.7)
DISTANT = (42.99, -87.7)
BERLIN = (52.5, 13.4)
POINTS = (CHICAGO, DISTANT, NEARBY, BERLIN)
TASK_NAMES = ("pickup-eta", "trip-eta", "parking")


def load_demo_model(task_name, **metadata_changes):
    model = ModelLoader(Settings(models=str(DEMO_MODELS)), [task_name]).load_models()[task_name].active
    files = {path.stem: path.read_bytes() for path in Path(DEMO_MODELS, task_name).glob("*/*.onnx")}
    return OnnxModel(replace(model.metadata, **metadata_changes), files)


def make_request(task_name, index, point):
    if task_name == "trip-eta":
        return RideEvent(str(index), START_MS + index, "requested", *CHICAGO, *point)
    return OrderEvent("assigned", str(index), START_MS + index, f"c{index}", *point)


def run_task(task_name, models, points=POINTS):
    harness = EngineHarness([task_name], models={task_name: models})
    harness.process_events([make_request(task_name, index, point) for index, point in enumerate(points)])
    return harness


@pytest.mark.parametrize("task_name", TASK_NAMES)
def test_fallback_answers_only_distant_rows_of_a_batch(task_name):
    model = load_demo_model(task_name, area=[(41.85, -87.8, 41.9, -87.6)], references={})
    harness = run_task(task_name, DeployedModels(model, shadow=model))
    records = harness.predictions[task_name]
    assert [record.model for record in records] == [model.model_id, FALLBACK] * 2
    assert records[1::2] == run_task(task_name, DeployedModels()).predictions[task_name][1::2]
    unlimited_model = load_demo_model(task_name, area=[(-90, -180, 90, 180)])
    assert records[::2] == run_task(task_name, DeployedModels(unlimited_model)).predictions[task_name][::2]
    assert harness.diagnostic_counts[f"{task_name} requests outside the training area"] == 2


@pytest.mark.parametrize(
    ("task_name", "metadata_changes"), [("pickup-eta", {}), ("trip-eta", {}), ("pickup-eta", {"references": {}})]
)
def test_area_of_model_from_first_release_is_estimated(task_name, metadata_changes):
    model = load_demo_model(task_name, area=[], **metadata_changes)
    assert find_distant_rows(model, [(point,) for point in POINTS]) == [1, 3]


@pytest.mark.parametrize("task_name", TASK_NAMES)
def test_model_without_coordinates_takes_area_of_its_directory(task_name, tmp_path):
    shutil.copytree(DEMO_MODELS, tmp_path, dirs_exist_ok=True)
    (metadata_path,) = (tmp_path / task_name).glob("*/model.json")
    metadata = json.loads(metadata_path.read_text()) | {"area": [], "references": {}}
    metadata["features"] = [name for name in metadata["features"] if name != "lat"]
    metadata_path.write_text(json.dumps(metadata))
    (damaged_path,) = (tmp_path / "od-demand").glob("*/model.json")
    damaged_path.write_text("{")
    models = ModelLoader(Settings(models=str(tmp_path)), [task_name]).load_models()[task_name]
    records = run_task(task_name, models).predictions[task_name]
    assert [record.model for record in records] == [models.active.model_id, FALLBACK] * 2


@pytest.mark.parametrize("center", [CHICAGO, (-17.0, 179.9), (69.6, 18.9)])
def test_distance_to_area_matches_distance_to_nearest_training_point(center):
    rng = random.Random(0)

    def sample_point(radius_degrees):
        lat, lng = (coordinate + rng.uniform(-radius_degrees, radius_degrees) for coordinate in center)
        return lat, (lng + 180) % 360 - 180

    training_points = [sample_point(0.3) for _ in range(100)] + [BERLIN]
    builder = AreaBuilder()
    builder.add_points(training_points)
    model = load_demo_model("parking", area=builder.build_area())
    points = [sample_point(2.5) for _ in range(300)] + [BERLIN]
    distant_rows = find_distant_rows(model, [(point,) for point in points])
    assert 0 < len(distant_rows) < 300
    for index, point in enumerate(points):
        distance_m = min(compute_distance_m(*point, *training_point) for training_point in training_points)
        assert distance_m > 100_000 if index in distant_rows else distance_m < 110_000


@pytest.mark.parametrize("task_name", TASK_NAMES)
def test_training_area_holds_only_labelled_points(task_name):
    end_ms = START_MS + 5 * MINUTE
    events = [
        make_request(task_name, 0, CHICAGO),
        make_request(task_name, 1, BERLIN),
        OrderEvent("picked_up", "0", end_ms),
        RideEvent("0", end_ms, "completed"),
        Report("r", end_ms, *CHICAGO, "easy"),
    ]
    replay = TrainingReplay(task_name, [build_batch(events)], Settings())
    list(replay.create_job().scoring_events)
    assert replay.area_sampler.build_area() == [(*CHICAGO, *CHICAGO)]
