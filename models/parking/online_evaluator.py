"""Joins a cell's prediction with the next report and the next arrival in that cell, for the live metrics."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import NamedTuple, Self

from msgspec import Struct
from msgspec.structs import replace

from curbcast.features.context import ProcessingContext
from curbcast.features.operator import Label, PredictionRequest, ScoringEvent
from curbcast.features.parking.observations import ARRIVAL, LIMITED, ParkingObservation
from curbcast.features.parking.parking_operator import ParkingFeatures
from curbcast.models.evaluation.label_join import JoinWindow, LabelJoin
from curbcast.models.evaluation.online_metrics import OnlineMetrics
from curbcast.models.parking.options import Options
from curbcast.models.parking.rewards import parse_rewards
from curbcast.models.runtime.onnx_model import OnnxModel
from curbcast.schemas.accuracy import MODEL_SOURCE
from curbcast.schemas.predictions import FALLBACK
from curbcast.schemas.settings import DAY, MINUTE

# An earlier report may describe an arrival that was already among the prediction's features.
_MIN_LABEL_DELAY_MS = 3 * MINUTE
_MAX_LABEL_DELAY_MS = 30 * MINUTE
# The `kind` of a live metric, by (is_arrival, is_limited).
_METRIC_KINDS = {
    (False, False): "easy report",
    (False, True): "limited report",
    (True, False): "quick arrival",
    (True, True): "slow arrival",
}


class LevelPrediction(NamedTuple):
    """One model's prediction for one request. `level_index` is an index into `LEVELS`."""

    model_id: str
    level_index: int
    p_limited: float


class LevelPredictions(Struct, gc=False):
    """The columns of a `LevelPrediction` for each request of a batch. A request that was skipped has no model id."""

    model_ids: list[str]
    level_indexes: list[int]
    p_limited: list[float]


class EvaluationConfig(NamedTuple):
    """The training options that also define the evaluation, named as in a model's `parameters`."""

    rewards: list[list[float]] = parse_rewards(Options().rewards).tolist()
    wrong_reports: float = Options().wrong_reports
    extra_limit_s: float = Options().extra_limit_s

    @classmethod
    def from_model(cls, model: OnnxModel | None) -> Self:
        """Return the options that `model` was trained with, or the defaults for the fallback."""
        return cls._make(model.parameters[name] for name in cls._fields) if model else cls()


class PendingCellPredictions(Struct, array_like=True, frozen=True, gc=False):
    """The first request of a cell in the join window."""

    shard: int
    updated_at_ms: int
    # The published prediction, the shadow's if there is one, and the fallback's.
    predictions: tuple[LevelPrediction, ...]
    # Whether it still awaits a report, and an arrival.
    awaiting_label: tuple[bool, bool] = (True, True)


class EvaluatedPrediction(NamedTuple):
    """`pending` joined with a label, which came from an arrival or from a report."""

    pending: PendingCellPredictions
    is_arrival: bool
    is_limited: bool
    config: EvaluationConfig


class OnlineEvaluator:
    """Adds each joined prediction to `online_metrics`, and passes it to any subscriber."""

    def __init__(self, context: ProcessingContext, online_metrics: OnlineMetrics) -> None:
        self._online_metrics = online_metrics
        self._pending = context.tables.create_table("parking-said", PendingCellPredictions, keyed=True, ttl_ms=DAY)
        self._label_join = LabelJoin[str, PendingCellPredictions](
            self._pending,
            window=JoinWindow(
                get_start_ms=lambda pending: pending.updated_at_ms,
                min_delay_ms=_MIN_LABEL_DELAY_MS,
                max_delay_ms=_MAX_LABEL_DELAY_MS,
            ),
            allow_multiple_labels=True,
            get_request_key=_get_request_key,
            get_label_key=_get_label_key,
        )
        self._callbacks: list[Callable[[EvaluatedPrediction], None]] = []

    def subscribe_to_evaluations(self, callback: Callable[[EvaluatedPrediction], None]) -> None:
        """Call `callback` with each prediction that gets a label."""
        self._callbacks.append(callback)

    def process_events(
        self,
        events: list[ScoringEvent[ParkingFeatures, bytes]],
        predictions: Sequence[LevelPredictions],
        config: EvaluationConfig,
    ) -> None:
        """Join `events` in order, and evaluate the matches under `config`.

        `predictions` has those of the requests in `events`, in the order of `PendingCellPredictions.predictions`.
        """
        request_indexes = count()

        def keep_first_request(
            request: PredictionRequest[ParkingFeatures], previous: PendingCellPredictions | None
        ) -> PendingCellPredictions | None:
            index = next(request_indexes)
            if previous:
                return None
            request_predictions = tuple(
                LevelPrediction(columns.model_ids[index], columns.level_indexes[index], columns.p_limited[index])
                for columns in predictions
                if columns.model_ids[index]
            )
            return PendingCellPredictions(request.features.shard, request.ts, request_predictions)

        for pending, label in self._label_join.join_events(events, keep_first_request):
            observation = ParkingObservation.from_bytes(label.value)
            is_arrival = observation.kind == ARRIVAL
            awaits_report, awaits_arrival = pending.awaiting_label
            if not (awaits_arrival if is_arrival else awaits_report):
                continue
            awaiting_label = (awaits_report, False) if is_arrival else (False, awaits_arrival)
            self._pending.put_row(_get_label_key(label), replace(pending, awaiting_label=awaiting_label))
            is_limited = observation.extra_s > config.extra_limit_s if is_arrival else observation.kind == LIMITED
            evaluated = EvaluatedPrediction(pending, is_arrival, is_limited, config)
            self._update_metrics(evaluated, observation.ts)
            for callback in self._callbacks:
                callback(evaluated)

    def _update_metrics(self, evaluated: EvaluatedPrediction, ts: int) -> None:
        is_limited = evaluated.is_limited
        kind = _METRIC_KINDS[evaluated.is_arrival, is_limited]
        *model_predictions, fallback_prediction = evaluated.pending.predictions
        for model_prediction in model_predictions:
            predictions_by_source = {MODEL_SOURCE: model_prediction}
            if model_prediction.model_id != FALLBACK:
                predictions_by_source[FALLBACK] = fallback_prediction
            for source, prediction in predictions_by_source.items():
                accumulator = self._online_metrics.get_accumulator(ts, model_prediction.model_id, kind, source)
                accumulator.add_error(prediction.p_limited - is_limited)
                accumulator.reward += evaluated.config.rewards[prediction.level_index][is_limited]


def _get_request_key(request: PredictionRequest[ParkingFeatures]) -> str:
    return f"{request.features.cell:x}"


def _get_label_key(label: Label[bytes]) -> str:
    return f"{ParkingObservation.from_bytes(label.value).cell:x}"
