"""The base class of the tasks that predict a duration."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import ClassVar, override

import numpy as np

from curbcast.features.context import ProcessingContext
from curbcast.features.eta.declared.category_texts import CategoryTexts
from curbcast.features.eta.declared.columns import DeclaredColumnBuilder
from curbcast.features.eta.declared.selection import select_declared_features
from curbcast.features.eta.quotes import EtaQuotes
from curbcast.features.eta.request_queue import EtaRequestQueue
from curbcast.features.eta.requests import EntityStatus, EtaEvents, EtaRequests
from curbcast.models.eta.backtest_evaluator import EtaBacktestEvaluator
from curbcast.models.eta.feature_batch import Array, EtaFeatureBatch
from curbcast.models.eta.feature_log import PredictionSampler, build_feature_logs, create_prediction_sampler
from curbcast.models.eta.prediction_tracker import EtaPredictionTracker
from curbcast.models.eta.predictor import EtaPredictor
from curbcast.models.eta.row_scoring import score_rows
from curbcast.models.runtime.onnx_model import CUSTOM_VARIANT, OnnxModel
from curbcast.models.task import DeployedModels, PredictionTask, TaskOutput
from curbcast.schemas.predictions import FeatureLog, Prediction
from curbcast.schemas.queries import FeatureValues
from curbcast.schemas.settings import parse_duration_ms

SCORING_BATCH_SIZE = 512
# Several sizes reveal a model that accepts only a fixed number of rows.
_WARM_UP_ROW_COUNTS = (1, 3)


class EtaTask(PredictionTask[EtaEvents, EtaQuotes]):
    """Predicts a duration, with a prediction interval, live metrics, drift and a report.

    `feature_names` names the columns of `EtaFeatureBatch.x`. Only requests of the first kind count for drift, since
    the number of updates depends on settings. A `prediction_listener` receives the quotes for every request.
    """

    predictor: ClassVar[EtaPredictor]
    # Each kind has its own calibration and metrics. A key has one request of the first kind, and any number of others.
    prediction_kinds: ClassVar[tuple[str, ...]] = ("promise",)
    # The name of the setting that limits how long a prediction awaits its label, unless `has_entity_status`.
    label_ttl_setting: ClassVar[str] = "keep_requests"
    # Whether the task implements `get_entity_status`. A prediction then awaits its label while its key has a status.
    has_entity_status: ClassVar[bool] = False
    # Reduces jitter: an update keeps the previous arrival time if that is within this many scales of its estimate.
    hysteresis: ClassVar[float] = 0.0
    # The snapshot column with a request's deadline in epoch milliseconds, from which `late_probability` follows.
    deadline_column: ClassVar[str | None] = None
    # Features whose change is not drift: calendar values, category codes and cumulative counts.
    drift_exempt_features: ClassVar[tuple[str, ...]] = ()
    # The features along which the report plots the error, by axis title.
    error_plot_features: ClassVar[Mapping[str, str]] = {}
    # The latitude and longitude columns of each location in a snapshot. Those of labelled requests form a model's area.
    point_columns: ClassVar[tuple[tuple[str, str], ...]] = ()

    scoring_queue: EtaRequestQueue

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # An abstract subclass has no features yet.
        feature_names = getattr(cls, "feature_names", ())
        cls.drift_feature_names = tuple(name for name in feature_names if name not in cls.drift_exempt_features)

    def __init__(self, context: ProcessingContext) -> None:
        declared = select_declared_features(self.spec.name, context.settings, context.definitions)
        declared.validate_names(self.spec.name, self.feature_names)
        self._column_builder = DeclaredColumnBuilder(
            self.spec.name,
            self.feature_names,
            declared,
            context.get_operator(CategoryTexts).get_text,
            context.diagnostic_counts,
        )
        self.declared_features = declared
        self.feature_names += declared.names
        self.drift_feature_names += tuple(name for name in declared.names if name not in declared.category_names)
        super().__init__(context)
        # Selects the predictions whose inputs are in `TaskOutput.feature_logs`.
        self.log_sampler = create_prediction_sampler(context.settings.log_features)
        self.label_ttl_ms = parse_duration_ms(getattr(context.settings, self.label_ttl_setting))
        self._tracker = EtaPredictionTracker(
            context,
            self.spec.name,
            self.online_metrics,
            prediction_kinds=self.prediction_kinds,
            label_ttl_ms=self.label_ttl_ms,
            hysteresis=self.hysteresis,
            deadline_column=self.deadline_column,
            has_queued_events=lambda: len(self.scoring_queue) > 0,
            is_label_awaited=(lambda key: bool(self.get_entity_status(key))) if self.has_entity_status else None,
        )
        self._backtest_evaluator: EtaBacktestEvaluator | None = None

    @abstractmethod
    def build_built_in_features(self, requests: EtaRequests) -> EtaFeatureBatch:
        """Return the class's features of `requests`, from their snapshots alone: training calls it long afterwards."""

    @abstractmethod
    def build_records(self, quotes: EtaQuotes) -> list[Prediction]:
        """Return the records to publish for `quotes`."""

    @classmethod
    def build_sample_features(cls) -> EtaFeatureBatch:
        """Return one row on which to warm up a trained model. Override it if the models take `extra_inputs`."""
        return _build_row_of_ones(len(cls.feature_names))

    @classmethod
    @override
    def warm_up_model(cls, model: OnnxModel) -> None:
        # The task's sample may have missing values, which a user's own model need not accept.
        is_custom = model.metadata.variant == CUSTOM_VARIANT
        sample = _build_row_of_ones(len(cls.feature_names)) if is_custom else cls.build_sample_features()
        sample.declared_names = tuple(model.metadata.definitions)
        sample.x = np.hstack([sample.x, np.ones((len(sample), len(sample.declared_names)), np.float32)])
        for row_count in _WARM_UP_ROW_COUNTS:
            cls.predictor.predict(model, sample.select_rows(np.zeros(row_count, int)))

    def get_entity_status(self, key: str) -> EntityStatus | None:
        """Return the status of the order or trip `key` if the state still has it, so that its label can arrive."""
        return None

    def build_features(self, requests: EtaRequests) -> EtaFeatureBatch:
        """Return all features of `requests`: the built-in ones, and then those of `declared_features`."""
        features = self.build_built_in_features(requests)
        if self.declared_features.names:
            features.x = self._column_builder.append_columns(features.x, requests)
            features.declared_names = self.declared_features.names
        return features

    def list_categories(self, requests: EtaRequests) -> dict[str, list[str | None]]:
        """Return the text of each declared categorical feature in each of `requests`, by feature name."""
        list_texts = self._column_builder.list_categories
        return {name: list_texts(name, requests.values) for name in self.declared_features.category_names}

    def select_points(self, requests: EtaRequests) -> Array:
        """Return the values of `point_columns` in `requests`, shaped (requests, points, 2)."""
        return requests.values.take(self._point_indexes, 1)

    def compute_quotes(
        self, requests: EtaRequests, deployed_models: DeployedModels, features: EtaFeatureBatch | None = None
    ) -> EtaQuotes:
        """Return what `process_events` would now publish for `requests` as first predictions. Changes no state.

        `features`, if given, replace those of `requests`.
        """
        features = features or self.build_features(requests)
        scored = score_rows(self.predictor, deployed_models.active, features, self.select_points(requests))
        return self._tracker.compute_quotes(requests, scored)

    @override
    def process_events(self, events: list[EtaEvents], deployed_models: DeployedModels) -> TaskOutput[EtaQuotes]:
        records: list[Prediction] = []
        results: list[EtaQuotes] = []
        feature_logs: list[FeatureLog] = []
        for batch in events:
            if not batch.requests.keys:
                self._tracker.track_labels(batch)
                continue
            for chunk in batch.split_chunks(SCORING_BATCH_SIZE):
                features = self.build_features(chunk.requests)
                quotes = self._process_chunk(chunk, features, deployed_models)
                chunk_records = self.build_records(quotes)
                if self.log_sampler:
                    feature_logs += self._sample_feature_logs(chunk.requests, features, chunk_records, self.log_sampler)
                records += chunk_records
                results.append(quotes)
        self._tracker.end_batch()
        return TaskOutput(records, results, feature_logs)

    @override
    def sample_drift_features(self, events: list[EtaEvents], should_sample: Callable[[int], bool]) -> Array:
        matrices = [np.empty((0, len(self.feature_names)), np.float32)]
        for batch in events:
            rows = batch.requests.rows
            indexes = np.flatnonzero(rows["kind"] == 0)
            indexes = indexes[list(map(should_sample, rows["ts"][indexes].tolist()))]
            if len(indexes):
                matrices.append(self.build_features(batch.requests.select_rows(indexes)).x)
        return np.concatenate(matrices).take(self._drift_indexes, 1)

    @override
    def create_backtest_evaluator(self, start_ms: int) -> EtaBacktestEvaluator:
        self._backtest_evaluator = EtaBacktestEvaluator(self, start_ms)
        return self._backtest_evaluator

    @cached_property
    def _point_indexes(self) -> Array:
        index_by_name = self.scoring_queue.layout.index
        return np.array([[index_by_name[name] for name in names] for names in self.point_columns], int).reshape(-1, 2)

    @cached_property
    def _drift_indexes(self) -> Array:
        return np.array(list(map(self.feature_names.index, self.drift_feature_names)), int)

    def _describe_inputs(self, requests: EtaRequests, x: Array) -> list[FeatureValues]:
        """Return each row of `x`, the feature matrix of `requests`, by name and with declared categories as text.

        An on-demand feature that no deployed model requires is omitted, since it was not computed.
        """
        values = x.astype(object)
        values[np.isnan(x)] = None
        layout = self._column_builder.layout
        for name, texts in self.list_categories(requests).items():
            values[:, layout.index[name]] = texts
        required_names = self.context.required_features[self.spec.name]
        names = tuple(name for name in layout.names if name in required_names)
        return [dict(zip(names, row, strict=True)) for row in values[:, layout.get_indices(names)].tolist()]

    def _sample_feature_logs(
        self, requests: EtaRequests, features: EtaFeatureBatch, records: list[Prediction], is_sampled: PredictionSampler
    ) -> list[FeatureLog]:
        """`records` has one item for each of `requests`, or only for each of those of the first kind."""
        sampled_indexes = [index for index, record in enumerate(records) if is_sampled(record.id)]
        if not sampled_indexes:
            return []
        rows = np.array(sampled_indexes)
        if len(records) < len(requests):
            rows = np.flatnonzero(requests.rows["kind"] == 0)[rows]
        inputs = self._describe_inputs(requests.select_rows(rows), features.x[rows])
        return build_feature_logs(self.spec.name, map(records.__getitem__, sampled_indexes), inputs)

    def _process_chunk(
        self, events: EtaEvents, features: EtaFeatureBatch, deployed_models: DeployedModels
    ) -> EtaQuotes:
        requests = events.requests
        points = self.select_points(requests)
        active = score_rows(self.predictor, deployed_models.active, features, points)
        shadow = None
        if deployed_models.shadow:
            shadow = score_rows(self.predictor, deployed_models.shadow, features, points)
        # Nothing above changed any state.
        self.record_model_errors(active.errors | shadow.errors if shadow else active.errors)
        self.record_distant_requests(len(active.distant_rows))
        quotes = self._tracker.track_predictions(events, features, active, shadow)
        self._monitor_drift(requests, features, deployed_models.active)
        if self._backtest_evaluator:
            self._backtest_evaluator.record_quotes(quotes, features)
        return quotes

    def _monitor_drift(self, requests: EtaRequests, features: EtaFeatureBatch, model: OnnxModel | None) -> None:
        timestamp_ms = requests.rows["ts"].item(-1)
        if self.drift_monitor.should_sample(timestamp_ms):
            x = features.x.compress(requests.rows["kind"] == 0, 0).take(self._drift_indexes, 1)
            self.drift_monitor.observe_features(model, timestamp_ms, x)


def _build_row_of_ones(feature_count: int) -> EtaFeatureBatch:
    x = np.ones((1, feature_count), np.float32)
    return EtaFeatureBatch(x=x, fallback_s=np.ones(1), fallback_scale_s=np.ones(1), shard=[0])
