"""The parking task: predicts the difficulty at each order's pickup point, on its first assignment."""

from collections.abc import Sequence
from typing import Never, override

import numpy as np

from curbcast.features.context import ProcessingContext
from curbcast.features.operator import PredictionRequest, ScoringEvent
from curbcast.features.parking.bucket_statistics import STATISTIC_NAMES
from curbcast.features.parking.cells import get_cell_token
from curbcast.features.parking.observations import MICRODEGREES_PER_DEGREE, ParkingObservation
from curbcast.features.parking.parking_operator import ParkingFeatures, ParkingOperator
from curbcast.features.parking.spatial_aggregates import WEIGHTED_SUM_NAMES, ZERO_SUMS
from curbcast.models.parking.backtest_evaluator import ParkingBacktestEvaluator
from curbcast.models.parking.map_publisher import ParkingMapPublisher
from curbcast.models.parking.online_evaluator import EvaluationConfig, LevelPredictions, OnlineEvaluator
from curbcast.models.parking.predictor import (
    ARRIVAL_COUNT_COLUMN,
    REPORT_COUNT_COLUMN,
    ParkingFeatureBatch,
    ParkingPredictions,
    ParkingPredictor,
    needs_statistics,
)
from curbcast.models.parking.rewards import LEVELS, Array
from curbcast.models.parking.spec import SPEC
from curbcast.models.runtime.onnx_model import OnnxModel
from curbcast.models.runtime.scorer import BatchScorer, ModelOutput
from curbcast.models.runtime.training_area import Point, find_distant_rows
from curbcast.models.task import DeployedModels, RowwiseTask, TaskOutput
from curbcast.schemas.predictions import FALLBACK, ParkingDifficulty, Prediction

# Each drift feature is a mean: a weighted sum divided by a weighted count.
_DRIFT_MEANS = {
    "recent_extra_s": ("block_today_extra_s", "block_today_arrivals"),
    "recent_walk_m": ("block_today_walk_m", "block_today_arrivals"),
    "recent_limited_share": ("block_today_limited", "block_today_reports"),
}
_DRIFT_SUM_NAMES, _DRIFT_COUNT_NAMES = zip(*_DRIFT_MEANS.values(), strict=True)
_MIN_DRIFT_COUNT = 0.5
_PREDICTOR = ParkingPredictor()


class ParkingTask(RowwiseTask[ParkingFeatures, bytes, Never]):
    """A label is a packed observation. On the leader, the task also maintains the parking map."""

    spec = SPEC
    feature_names = (*WEIGHTED_SUM_NAMES, *STATISTIC_NAMES)
    drift_feature_names = tuple(_DRIFT_MEANS)
    # Neighboring rows share observations, so a drift window needs more rows than usual.
    min_drift_rows = 600

    def __init__(self, context: ProcessingContext) -> None:
        super().__init__(context)
        operator = context.get_operator(ParkingOperator)
        self.scoring_queue = operator.scoring_queue
        self._evaluator = OnlineEvaluator(context, self.online_metrics)
        self._deployed_models: DeployedModels | None = None
        if context.ownership.is_leader:
            publisher = ParkingMapPublisher(operator, self._score_map_cells, self._get_active_model_id)
            context.topology.subscribe_listener(publisher)

    @classmethod
    @override
    def warm_up_model(cls, model: OnnxModel) -> None:
        features = ParkingFeatures(
            cell=0, point=(0.0, 0.0), sums=ZERO_SUMS, statistics=np.zeros(len(STATISTIC_NAMES), np.float32)
        )
        _PREDICTOR.predict(model, ParkingFeatureBatch([features]))

    @override
    def prepare_batch(self, deployed_models: DeployedModels) -> None:
        self._deployed_models = deployed_models

    @override
    def get_required_features(self, deployed_models: DeployedModels | None) -> frozenset[str]:
        if deployed_models and (needs_statistics(deployed_models.active) or needs_statistics(deployed_models.shadow)):
            return frozenset(self.feature_names)
        return frozenset(WEIGHTED_SUM_NAMES)

    @override
    def process_events(
        self, events: list[ScoringEvent[ParkingFeatures, bytes]], deployed_models: DeployedModels
    ) -> TaskOutput[Never]:
        config = EvaluationConfig.from_model(deployed_models.active)
        requests = [event for event in events if type(event) is PredictionRequest]
        if not requests:
            self._evaluator.process_events(events, (), config)
            return TaskOutput([])
        features = ParkingFeatureBatch([request.features for request in requests])
        scorer = BatchScorer(_PREDICTOR, features)
        published, distant_row_count = _score_active(scorer, deployed_models.active, features)
        predictions = [published]
        if shadow_output := scorer.score_shadow(deployed_models.shadow):
            shadow = _list_predictions(shadow_output)
            for row_index in _find_distant_rows(deployed_models.shadow, features):
                shadow.model_ids[row_index] = ""
            predictions.append(shadow)
        predictions.append(_list_predictions(scorer.score_fallback()))

        self.record_model_errors(scorer.errors)
        self.record_distant_requests(distant_row_count)
        self._evaluator.process_events(events, predictions, config)
        latest_ts = requests[-1].ts
        if self.drift_monitor.should_sample(latest_ts):
            self.drift_monitor.observe_features(deployed_models.active, latest_ts, _compute_drift_features(features))
        return TaskOutput(_build_records(requests, published, features))

    @override
    def get_label_points(self, value: bytes) -> Sequence[Point]:
        observation = ParkingObservation.from_bytes(value)
        return ((observation.micro_lat / MICRODEGREES_PER_DEGREE, observation.micro_lng / MICRODEGREES_PER_DEGREE),)

    @override
    def build_drift_features(self, requests: list[PredictionRequest[ParkingFeatures]]) -> Array:
        return _compute_drift_features(ParkingFeatureBatch([request.features for request in requests]))

    @override
    def create_backtest_evaluator(self, start_ms: int) -> ParkingBacktestEvaluator:
        backtest_evaluator = ParkingBacktestEvaluator(start_ms, self.context.calendar)
        self._evaluator.subscribe_to_evaluations(backtest_evaluator.record_evaluation)
        return backtest_evaluator

    def _score_map_cells(self, features: ParkingFeatureBatch) -> LevelPredictions:
        scorer = BatchScorer(_PREDICTOR, features)
        predictions, _ = _score_active(
            scorer, self._deployed_models.active if self._deployed_models else None, features
        )
        self.record_model_errors(scorer.errors)
        return predictions

    def _get_active_model_id(self) -> str | None:
        if self._deployed_models is None:
            return None
        return self._deployed_models.active.model_id if self._deployed_models.active else FALLBACK


def _score_active(
    scorer: BatchScorer[ParkingFeatureBatch, ParkingPredictions], model: OnnxModel | None, features: ParkingFeatureBatch
) -> tuple[LevelPredictions, int]:
    """Return the predictions to publish, and how many are the fallback's because they are far from `model`'s area."""
    predictions = _list_predictions(scorer.score_active(model))
    if distant_rows := _find_distant_rows(model, features):
        fallback = _list_predictions(scorer.score_fallback())
        for row_index in distant_rows:
            predictions.model_ids[row_index] = FALLBACK
            predictions.level_indexes[row_index] = fallback.level_indexes[row_index]
            predictions.p_limited[row_index] = fallback.p_limited[row_index]
    return predictions, len(distant_rows)


def _find_distant_rows(model: OnnxModel | None, features: ParkingFeatureBatch) -> list[int]:
    return find_distant_rows(model, features.points) if model else []


def _list_predictions(output: ModelOutput[ParkingPredictions]) -> LevelPredictions:
    levels, p_limited = output.predictions
    return LevelPredictions([output.model_id] * len(levels), levels.tolist(), p_limited.round(3).tolist())


def _build_records(
    requests: list[PredictionRequest[ParkingFeatures]],
    predictions: LevelPredictions,
    features: ParkingFeatureBatch,
) -> list[Prediction]:
    rows = zip(
        requests,
        predictions.model_ids,
        predictions.level_indexes,
        predictions.p_limited,
        features.sums.values[:, ARRIVAL_COUNT_COLUMN].tolist(),
        features.sums.values[:, REPORT_COUNT_COLUMN].tolist(),
        strict=True,
    )
    return [
        ParkingDifficulty(
            id=request.features.prediction_id,
            model=model_id,
            order_id=request.features.order_id,
            ts=request.ts,
            cell=get_cell_token(request.features.cell),
            level=LEVELS[level_index],
            p_limited=p_limited,
            arrivals=round(arrival_count),
            reports=round(report_count),
        )
        for request, model_id, level_index, p_limited, arrival_count, report_count in rows
    ]


def _compute_drift_features(features: ParkingFeatureBatch) -> Array:
    counts = features.sums.select_columns(_DRIFT_COUNT_NAMES)
    means: Array = features.sums.select_columns(_DRIFT_SUM_NAMES) / np.where(counts > _MIN_DRIFT_COUNT, counts, np.nan)
    return means
