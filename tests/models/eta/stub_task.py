"""An ETA task whose requests carry their own estimates, and a generator of such requests with known labels."""

from dataclasses import replace
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from curbcast.features.context import ProcessingContext
from curbcast.features.eta.columns import ColumnLayout
from curbcast.features.eta.request_queue import EtaRequestQueue
from curbcast.features.operator import Label, PredictionRequest
from curbcast.features.state.online_store_updates import OnlineStoreUpdates
from curbcast.models.eta.feature_batch import EtaFeatureBatch
from curbcast.models.eta.predictor import EtaPredictor
from curbcast.models.eta.task import EtaTask
from curbcast.models.registry import get_task_spec
from curbcast.models.task import DeployedModels
from curbcast.schemas.accuracy import ACCURACY_KEY
from curbcast.schemas.predictions import TripEta
from curbcast.schemas.settings import HOUR, MINUTE, Settings
from tests.harness.engine_harness import InMemoryStore

START_MS = 1_772_409_600_000
SCALE_FRACTION = 0.2


class StubFeatures(NamedTuple):
    # The fallback's estimate, and the only feature.
    typical_s: float
    is_update: bool = False
    current_eta_s: float = np.nan
    deadline_ms: float = np.nan


class StubEta(TripEta):
    late_probability: float | None


class StubPredictor(EtaPredictor):
    def run_model(self, model, model_inputs, features):
        typical_s = model_inputs[:, 0]
        return model.compute_eta_s(typical_s), SCALE_FRACTION * typical_s


class StubEtaTask(EtaTask):
    spec = replace(get_task_spec("trip-eta"), name="stub")
    feature_names = ("typical_s",)
    predictor = StubPredictor(feature_names)
    prediction_kinds = ("promise", "update")
    deadline_column = "deadline_ms"

    def __init__(self, context):
        super().__init__(context)
        self.scoring_queue = EtaRequestQueue(ColumnLayout(("typical_s", "current_eta_s", "deadline_ms")))

    def build_built_in_features(self, requests):
        typical_s, current_eta_s, _ = requests.values.T
        return EtaFeatureBatch(
            x=typical_s[:, None],
            fallback_s=typical_s,
            fallback_scale_s=SCALE_FRACTION * typical_s,
            shard=requests.rows["shard"],
            kind=requests.rows["kind"],
            baselines={"current_eta_s": current_eta_s},
        )

    def build_records(self, quotes):
        requests = quotes.requests
        columns = (quotes.list_late_probabilities(), requests.rows["ts"].tolist(), *quotes.list_durations())
        rows = zip(requests.keys, quotes.model_ids, *columns, strict=True)
        return [StubEta(key, model_id, key, *row, 0, probability) for key, model_id, probability, *row in rows]


def create_stub_model(version, compute_eta_s):
    metadata = SimpleNamespace(variant="stub", references={}, area=[], parameters={})
    model = SimpleNamespace(
        parameters=metadata.parameters,
        model_id=f"stub@{version}",
        input_names=("typical_s",),
        metadata=metadata,
        compute_eta_s=compute_eta_s,
    )
    model.get_constants = lambda build_constants: build_constants(model)
    return model


def generate_scoring_events(count, hours, get_slowdown=lambda hour: 1.0, noise=0.3, cancelled_fraction=0.0):
    """Return the events in time order, and each request's true duration in seconds (NaN if cancelled)."""
    rng = np.random.default_rng(0)
    offsets_ms = np.sort(rng.integers(0, round(hours * HOUR), count))
    typical_s = rng.uniform(200, 1200, count)
    durations_ms = (1000 * typical_s * get_slowdown(offsets_ms / HOUR) * rng.lognormal(0, noise, count)).astype(int)
    # Only durations above the typical one are cancelled, which biases the labels.
    is_cancelled = (durations_ms > 1000 * typical_s) & (rng.random(count) < 2 * cancelled_fraction)
    deadlines_ms = START_MS + offsets_ms + 1000 * typical_s * rng.uniform(0.5, 2, count)
    events = []
    for index in range(count):
        requested_at_ms = START_MS + int(offsets_ms[index])
        ended_at_ms = requested_at_ms + int(durations_ms[index])
        features = StubFeatures(typical_s[index], deadline_ms=deadlines_ms[index])
        events.append(PredictionRequest(str(index), requested_at_ms, features))
        events.append(Label(str(index), ended_at_ms, None if is_cancelled[index] else ended_at_ms))
    return sorted(events, key=lambda event: event.ts), np.where(is_cancelled, np.nan, durations_ms / 1000)


class EtaTaskHarness:
    """Passes scoring events directly to a `StubEtaTask`, which is restored from `store` if one is given."""

    def __init__(self, ownership=None, store=None):
        self.context = ProcessingContext(Settings(), ownership)
        self.task = StubEtaTask(self.context)
        self.store = store or InMemoryStore()
        self.store.load_tables(self.context)
        for listener in self.context.topology.restore_listeners:
            listener.on_restore()

    def process_events(self, events, deployed_models=None, batch_size=1000):
        queue = self.task.scoring_queue
        predictions = []
        for offset in range(0, len(events), batch_size):
            for event in events[offset : offset + batch_size]:
                if isinstance(event, Label):
                    queue.add_label(event.key, event.ts, event.value)
                else:
                    typical_s, is_update, *other_values = event.features
                    shard = self.context.ownership.get_shard(event.key)
                    queue.add_request(event.key, event.ts, shard, (typical_s, *other_values), int(is_update))
            self.context.watermark_ms = event.ts // MINUTE * MINUTE
            for table in self.context.tables.values():
                table.expire_rows(self.context.watermark_ms)
            predictions += self.task.process_events(queue.take_events(), deployed_models or DeployedModels()).records
        return predictions

    def write_checkpoint(self):
        updates = OnlineStoreUpdates()
        for listener in self.context.topology.online_store_listeners:
            listener.collect_updates(updates)
        self.store.write_online_keys(updates)
        self.store.write_tables(self.context)

    @property
    def accuracy_hash(self):
        return self.store.online_keys.get(ACCURACY_KEY, {})


def compute_coverage(predictions, labels_s):
    """Return 1 or 0 for each prediction whose interval does or does not hold its label; NaN if it has no label."""
    low_s, high_s = np.array([(prediction.low_s, prediction.high_s) for prediction in predictions]).T
    return np.where(np.isnan(labels_s), np.nan, (low_s <= labels_s) & (labels_s <= high_s))
