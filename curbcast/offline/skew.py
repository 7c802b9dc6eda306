"""Measures training-serving skew: recomputes the inputs of logged predictions from history, and compares them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from itertools import chain
from math import isclose

from msgspec import Struct, field

from curbcast.models.eta.task import EtaTask
from curbcast.models.task import DeployedModels
from curbcast.offline.replay_utils import reduce_gc_frequency
from curbcast.schemas.batch import EventBatch
from curbcast.schemas.errors import CurbcastError
from curbcast.schemas.ping_columns import NO_PINGS
from curbcast.schemas.predictions import FeatureLog, are_same_request
from curbcast.schemas.queries import FeatureValues
from curbcast.schemas.settings import Settings
from curbcast.streams.engine import Engine

# Values match within the rounding of a float32 whose terms were summed in another order.
_RELATIVE_TOLERANCE = 1e-5
_ABSOLUTE_TOLERANCE = 1e-6


class FeatureSkew(Struct, kw_only=True):
    """The comparisons of one feature. A value that is missing on only one side is a mismatch."""

    compared_count: int = 0
    mismatch_count: int = 0
    # The mismatches in which both values are numbers, and the mean and the maximum of their absolute differences.
    numeric_mismatch_count: int = 0
    mean_difference: float = 0.0
    max_difference: float = 0.0
    # The prediction id, the served value and the recomputed value of the first mismatch.
    example: tuple[str, float | str | None, float | str | None] | None = None

    @property
    def mismatch_share(self) -> float:
        return self.mismatch_count / self.compared_count


class TaskSkew(Struct, kw_only=True):
    """The comparisons of one task's log records. A record is compared if the history reproduces its prediction id."""

    logged_count: int
    compared_count: int = 0
    # The compared records with a mismatch in any feature.
    mismatch_count: int = 0
    features: dict[str, FeatureSkew] = field(default_factory=dict)
    # The logged features that the settings of the replay do not declare.
    unknown_features: list[str] = field(default_factory=list)

    def compare_features(self, prediction_id: str, served: FeatureValues, recomputed: FeatureValues) -> None:
        """Add the comparison of the `served` inputs of one prediction with the `recomputed` ones."""
        has_mismatch = False
        for name, served_value in served.items():
            if name not in recomputed:
                if name not in self.unknown_features:
                    self.unknown_features.append(name)
                continue
            skew = self.features.get(name) or self.features.setdefault(name, FeatureSkew())
            skew.compared_count += 1
            recomputed_value = recomputed[name]
            if served_value == recomputed_value:
                continue
            if isinstance(served_value, float) and isinstance(recomputed_value, float):
                if isclose(served_value, recomputed_value, rel_tol=_RELATIVE_TOLERANCE, abs_tol=_ABSOLUTE_TOLERANCE):
                    continue
                difference = abs(served_value - recomputed_value)
                skew.numeric_mismatch_count += 1
                skew.mean_difference += (difference - skew.mean_difference) / skew.numeric_mismatch_count
                skew.max_difference = max(skew.max_difference, difference)
            skew.mismatch_count += 1
            skew.example = skew.example or (prediction_id, served_value, recomputed_value)
            has_mismatch = True
        self.compared_count += 1
        self.mismatch_count += has_mismatch


def measure_skew(
    records: Iterable[FeatureLog],
    batches: Iterable[EventBatch],
    settings: Settings,
    models: Mapping[str, DeployedModels],
) -> dict[str, TaskSkew]:
    """Replay `batches` with `models`, and compare the inputs with the distinct log `records`. Return them by task."""
    # By task name, then by prediction id. An order id may be used again after its order has expired.
    pending_records: defaultdict[str, dict[str, list[FeatureLog]]] = defaultdict(dict)
    logged_counts: Counter[str] = Counter()
    end_ms = 0
    for record in records:
        pending_records[record.task].setdefault(record.id, []).append(record)
        logged_counts[record.task] += 1
        end_ms = max(end_ms, record.ts)
    engine = _create_engine(settings, models, pending_records)
    results = {name: TaskSkew(logged_count=logged_counts[name]) for name in engine.tasks}
    with reduce_gc_frequency():
        # A worker's timers also fire after the last event.
        for batch in chain(batches, [EventBatch(NO_PINGS, [], end_ms)]):
            for recomputed in engine.process_batch(batch, models).feature_logs:
                candidates = pending_records[recomputed.task][recomputed.id]
                if served := next((item for item in candidates if are_same_request(item.ts, recomputed.ts)), None):
                    candidates.remove(served)
                    results[served.task].compare_features(served.id, served.features, recomputed.features)
            engine.discard_changes()
    return {name: result for name, result in results.items() if result.logged_count}


def _create_engine(
    settings: Settings, models: Mapping[str, DeployedModels], ids_by_task: Mapping[str, Mapping[str, object]]
) -> Engine:
    """Return an engine that logs every feature of exactly the predictions in `ids_by_task`."""
    engine = Engine(settings, task_names=ids_by_task, fires_timers=settings.refresh_ms is not None)
    engine.deploy_models(models)
    for name, task in engine.tasks.items():
        if not isinstance(task, EtaTask):
            raise CurbcastError(f"the feature log has a record of {name}, which is not an ETA model")
        task.log_sampler = ids_by_task.get(name, {}).__contains__
        engine.context.required_features[name] = task.get_required_features(None)
    return engine
