"""`PredictionTask`: the stateful part of scoring, which the engine runs around a pure `Predictor`."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, ClassVar, override

import numpy as np
from numpy.typing import NDArray

from curbcast.features.context import ProcessingContext
from curbcast.features.eta.declared.selection import DeclaredFeatures
from curbcast.features.listeners import PredictionListener
from curbcast.features.operator import EventQueue, PredictionRequest, ScoringEvent
from curbcast.models.evaluation.drift import DriftMonitor
from curbcast.models.evaluation.online_metrics import OnlineMetrics
from curbcast.models.evaluation.report import BacktestEvaluator
from curbcast.models.registry import TASK_SPECS, get_task_spec
from curbcast.models.runtime.onnx_model import ModelError, OnnxModel
from curbcast.models.runtime.training_area import Point
from curbcast.models.spec import TaskSpec
from curbcast.schemas.predictions import FeatureLog, Prediction
from curbcast.schemas.settings import Settings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DeployedModels:
    """A task's `active` model (None means the fallback), and a `shadow` that is evaluated but never published."""

    active: OnnxModel | None = None
    shadow: OnnxModel | None = None
    # Serves while `active` waits for a view's window to fill.
    previous: OnnxModel | None = None


@dataclass(slots=True)
class TaskOutput[R]:
    """The `records` to publish, and the `results` that the engine passes to the task's `prediction_listener`."""

    records: list[Prediction]
    results: Sequence[R] = ()
    # The inputs of a sample of `records`.
    feature_logs: Sequence[FeatureLog] = ()


class PredictionTask[E = Any, R = Any](ABC):
    """Turns prediction requests into records and results `R`, and evaluates them on labels. An `E` holds either.

    A subclass scores each batch with a `BatchScorer`, which changes no state. It then runs the steps that do: model
    error counts, calibration, the label join, live metrics and drift.
    """

    spec: ClassVar[TaskSpec[Any]]
    # The names of the features that the task computes. A model that needs any other is incompatible. The class has the
    # built-in ones, and an instance also those of `declared_features`.
    feature_names: tuple[str, ...]
    declared_features = DeclaredFeatures()
    # The column names of `sample_drift_features`, and the minimum number of its rows in a drift window.
    drift_feature_names: tuple[str, ...] = ()
    min_drift_rows: ClassVar[int] = 200
    # If true, a live worker calls `process_events_in_chunks`, and handles other batches between the chunks.
    is_long_running: ClassVar[bool] = False

    # Set by the subclass: the requesting operator's queue, and that operator if it needs the results.
    scoring_queue: EventQueue[E]
    prediction_listener: PredictionListener[R] | None = None

    def __init__(self, context: ProcessingContext) -> None:
        self.context = context
        self.online_metrics = OnlineMetrics(context, self.spec.name)
        self.drift_monitor = DriftMonitor(context, self.spec.name, self.drift_feature_names, self.min_drift_rows)
        self._distant_counter_name = f"{self.spec.name} requests outside the training area"

    @classmethod
    def get_compatibility_settings(cls, settings: Settings) -> dict[str, Any]:
        """Return the values in `settings` that must be equal in training and serving, as JSON values."""
        return {"timezone": settings.timezone}

    @classmethod
    @abstractmethod
    def warm_up_model(cls, model: OnnxModel) -> None:
        """Run `model` on a sample request, which builds its constants. Raises if it cannot serve."""

    def get_required_features(self, deployed_models: DeployedModels | None) -> frozenset[str]:
        """Return the names of the features that `deployed_models` read; for None, those that training reads."""
        return frozenset(self.feature_names)

    def prepare_batch(self, deployed_models: DeployedModels) -> None:  # noqa: B027
        """Receive `deployed_models` before the first batch, and whenever they have changed."""

    @abstractmethod
    def process_events(self, events: list[E], deployed_models: DeployedModels) -> TaskOutput[R]:
        """Score the requests in `events` with `deployed_models`, and evaluate earlier ones on its labels.

        Requests are scored together, but state changes follow the order of `events`, so that the results do not
        depend on batch sizes.
        """

    def process_events_in_chunks(self, events: list[E], deployed_models: DeployedModels) -> Iterator[TaskOutput[R]]:
        """Like `process_events`, in chunks. Between them, later events are applied but no checkpoint is taken."""
        yield self.process_events(events, deployed_models)

    def record_model_errors(self, errors: Mapping[str, ModelError]) -> None:
        """Count `errors`, which are keyed by model id, and log each model's first."""
        for model_id, error in errors.items():
            if not self.get_model_error_count(model_id):
                log.error("%s", error)
            self.context.diagnostic_counts[_format_error_counter_name(model_id)] += 1

    def get_model_error_count(self, model_id: str) -> int:
        """Return the number of batches on which the model `model_id` has failed."""
        return self.context.diagnostic_counts[_format_error_counter_name(model_id)]

    def record_distant_requests(self, count: int) -> None:
        """Count `count` requests that the fallback answered because they are outside the active model's area."""
        if count:
            self.context.diagnostic_counts[self._distant_counter_name] += count

    def get_distant_request_count(self) -> int:
        """Return the total that `record_distant_requests` has received."""
        return self.context.diagnostic_counts[self._distant_counter_name]

    @abstractmethod
    def sample_drift_features(self, events: list[E], should_sample: Callable[[int], bool]) -> NDArray[Any]:
        """Return a row of `drift_feature_names` for each sampled request in `events`. NaN means missing.

        `should_sample` is called in order with the event time of each request that counts for drift.
        """

    def create_backtest_evaluator(self, start_ms: int) -> BacktestEvaluator | None:
        """Return the evaluator of this task's predictions from `start_ms` on, or None if it has no report section."""
        return None


class RowwiseTask[F = Any, L = Any, R = Any](PredictionTask[ScoringEvent[F, L], R]):
    """A task with one object for each request, whose features are `F`, and for each label, whose value is `L`."""

    def get_request_points(self, features: F) -> Sequence[Point]:
        """Return the locations of the request with `features`. Those of labelled requests form a model's area."""
        return ()

    def get_label_points(self, value: L) -> Sequence[Point]:
        """Return the locations that the label `value` itself adds to a model's area."""
        return ()

    def build_drift_features(self, requests: list[PredictionRequest[F]]) -> NDArray[Any]:
        """Return a row for each of `requests` and a column for each of `drift_feature_names`. NaN means missing."""
        return np.empty((len(requests), 0))

    @override
    def sample_drift_features(
        self, events: list[ScoringEvent[F, L]], should_sample: Callable[[int], bool]
    ) -> NDArray[Any]:
        requests = [event for event in events if isinstance(event, PredictionRequest) and should_sample(event.ts)]
        return self.build_drift_features(requests) if requests else np.empty((0, len(self.drift_feature_names)))


def get_task_class(name: str) -> type[PredictionTask]:
    """Import and return the task class of the registered model `name`."""
    spec = get_task_spec(name)
    task_class: type[PredictionTask] = resolve_name(f"{spec.package}.task:{spec.task_class_name}")
    return task_class


def get_enabled_task_names(settings: Settings) -> list[str]:
    """Return the names of the models that `settings.predict` selects."""
    return list(TASK_SPECS) if settings.predict == "all" else [name.strip() for name in settings.predict.split(",")]


def _format_error_counter_name(model_id: str) -> str:
    return f"errors of {model_id}"
