"""Restores a checkpoint, and continues with the demo's models. Runs as a script in a modified copy of the package."""

import pickle
import sys
from pathlib import Path

import curbcast
from curbcast.features.eta.pickup_features import FEATURE_NAMES
from curbcast.features.eta.requests import concatenate_events
from curbcast.models.runtime.loader import ModelLoader
from curbcast.schemas.settings import Settings
from tests.harness.engine_harness import EngineHarness

TASK_NAMES = ["pickup-eta", "trip-eta"]
DEMO_MODELS = Path(curbcast.__file__).parent / "demo" / "models"


def create_harness(store=None):
    predict = ",".join(TASK_NAMES)
    models = ModelLoader(Settings(predict=predict, models=str(DEMO_MODELS))).load_models()
    return EngineHarness(models=models, store=store, predict=predict)


def resume_checkpoint(store, events):
    """Return the predictions for `events` by task, and the (order id, features by name) of the pickup requests."""
    harness = create_harness(store)
    harness.process_events(events, checkpoint=False)
    requests = concatenate_events(harness.scoring_events["pickup-eta"]).requests
    rows = harness.engine.tasks["pickup-eta"].build_features(requests).x.tolist()
    features = [(key, dict(zip(FEATURE_NAMES, row, strict=True))) for key, row in zip(requests.keys, rows, strict=True)]
    return dict(harness.predictions), features


if __name__ == "__main__":
    input_path, output_path = map(Path, sys.argv[1:])
    output_path.write_bytes(pickle.dumps(resume_checkpoint(*pickle.loads(input_path.read_bytes()))))
