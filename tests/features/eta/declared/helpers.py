"""Builds engines with declared features, and reads the inputs that they log."""

from curbcast.schemas.definitions.config import ETA_MODEL_NAMES
from curbcast.schemas.events import OrderEvent
from tests.harness.engine_harness import EngineHarness

START_MS = 1_717_401_600_000


def write_file(directory, name, text):
    path = directory / name
    path.write_text(text)
    return str(path)


def create_harness(directory, features="", derived_source=None, task_names=ETA_MODEL_NAMES, **settings):
    """Return a harness that logs every prediction, with the file `features` and the module `derived_source`."""
    settings["features"] = write_file(directory, "features.toml", features)
    if derived_source is not None:
        settings["derived_features"] = write_file(directory, "derived.py", derived_source)
    return EngineHarness(list(task_names), **{"log_features": 1.0} | settings)


def build_assignment(order_id, offset_s=0, courier_id=None, place_id="store", **extras):
    ts = START_MS + offset_s * 1000
    extras = tuple(sorted(extras.items()))
    return OrderEvent("assigned", order_id, ts, courier_id or order_id, 52.5, 13.4, place_id=place_id, extras=extras)


def log_feature(harness, events, name):
    """Process `events` as one batch, and return the logged value of the feature `name` in each prediction."""
    return [record.features[name] for record in harness.process_events(events).feature_logs]
