"""The `od-demand` task: publishes a forecast for each interval, and evaluates it when the interval closes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import batched
from typing import Any, override

import numpy as np

from curbcast.features.calendar import LocalCalendar
from curbcast.features.context import ProcessingContext
from curbcast.features.demand.forecast_operator import DemandForecastOperator
from curbcast.features.demand.inputs import (
    MAX_PENDING_FORECASTS,
    DemandEvent,
    DemandFeatures,
    DemandForecast,
    DemandLabel,
)
from curbcast.features.demand.lags import DAYS_PER_WEEK, LAGS, Lag
from curbcast.features.demand.od_matrix import Array, OdMatrix
from curbcast.features.demand.zone_file import compute_zones_fingerprint, read_zone_geometries
from curbcast.features.operator import Label, PredictionRequest
from curbcast.models.demand.backtest_evaluator import DemandBacktestEvaluator
from curbcast.models.demand.baseline import SeasonalBaseline
from curbcast.models.demand.feature_definitions import list_feature_names
from curbcast.models.demand.horizon_intervals import HorizonCalibrator, HorizonForecast
from curbcast.models.demand.horizons import compute_four_week_means, forecast_totals
from curbcast.models.demand.labels import ALL_PAIRS, BUSIEST_PAIRS, IntervalLabels
from curbcast.models.demand.predictor import DemandPredictor, get_demand_model
from curbcast.models.demand.records import build_published_forecast, iter_records, list_known_origins
from curbcast.models.demand.spec import SPEC
from curbcast.models.evaluation.label_join import InMemoryStore, LabelJoin
from curbcast.models.runtime.onnx_model import OnnxModel
from curbcast.models.runtime.scorer import BatchScorer, ModelOutput
from curbcast.models.task import DeployedModels, RowwiseTask, TaskOutput
from curbcast.schemas.accuracy import MODEL_SOURCE
from curbcast.schemas.predictions import FALLBACK
from curbcast.schemas.settings import SECOND, Settings, parse_duration_ms

_RECORDS_PER_CHUNK = 64
# The value of the `zones` condition in `model.json` when there is no zones file.
_NO_ZONES_FILE = "the events' ids or H3 cells"


def _compute_log_total(features: DemandFeatures, days_ago: int) -> float:
    """Return log(1 + the city's requests) for the previous interval, `days_ago` days earlier; NaN if unavailable."""
    matrix = features.lags[LAGS.index(Lag(days=days_ago, intervals=1))]
    return np.nan if matrix is None else float(np.log1p(matrix.total))


_DRIFT_FEATURES: dict[str, Callable[[DemandFeatures], float]] = {
    "requests (log)": lambda features: _compute_log_total(features, days_ago=0),
    "requests over last week's (log)": lambda features: (
        _compute_log_total(features, days_ago=0) - _compute_log_total(features, days_ago=DAYS_PER_WEEK)
    ),
}


@dataclass(frozen=True)
class _PendingForecast:
    """The forecasts for one interval, which await its label."""

    baseline: SeasonalBaseline
    published: ModelOutput[Array]
    shadow: ModelOutput[Array] | None


class DemandTask(RowwiseTask[DemandFeatures, DemandLabel, DemandForecast]):
    spec = SPEC
    feature_names = list_feature_names()
    drift_feature_names = tuple(_DRIFT_FEATURES)
    min_drift_rows = 6
    is_long_running = True

    def __init__(self, context: ProcessingContext) -> None:
        super().__init__(context)
        operator = self._operator = context.get_operator(DemandForecastOperator)
        self._calibrator = HorizonCalibrator(context)
        self.scoring_queue = operator.scoring_queue
        self.prediction_listener = operator
        self._predictor = DemandPredictor(context.calendar)
        self._file_zone_ids = tuple(read_zone_geometries(context.settings))
        # Not checkpointed, so the interval that is open at a restart is not evaluated.
        self._label_join = LabelJoin(InMemoryStore[str, _PendingForecast](max_rows=MAX_PENDING_FORECASTS))
        self._backtest_evaluator: DemandBacktestEvaluator | None = None
        # A backtest makes no forecast during its warm-up, which ends at this time.
        self._forecast_from_ms = 0
        # The (model id, zone id) pairs that "zones new since training" has already counted.
        self._counted_new_zones: set[tuple[str, str]] = set()

    @override
    @classmethod
    def get_compatibility_settings(cls, settings: Settings) -> dict[str, Any]:
        zones = compute_zones_fingerprint(read_zone_geometries(settings)) if settings.zones else _NO_ZONES_FILE
        conditions = super().get_compatibility_settings(settings) | {"interval": settings.interval, "zones": zones}
        # The defaults are omitted, as they are in a model of release 0.1.0.
        if settings.demand_source != "trips":
            conditions["demand_source"] = settings.demand_source
        if settings.region:
            conditions["region"] = settings.region.upper()
        return conditions

    @override
    def prepare_batch(self, deployed_models: DeployedModels) -> None:
        self._operator.horizons_from_ms = self._forecast_from_ms

    @override
    @classmethod
    def warm_up_model(cls, model: OnnxModel) -> None:
        top_pairs = get_demand_model(model).top_pairs
        zone_ids = tuple(top_pairs.zones)
        one_request = OdMatrix.from_pairs(top_pairs.get_codes(zone_ids).pairs[:1], np.ones(1, int))
        features = DemandFeatures(
            start=model.metadata.trained_until,
            zones=zone_ids,
            lags=(one_request,) * len(LAGS),
            history=one_request,
            interval_count=1,
        )
        conditions = model.metadata.conditions
        calendar = LocalCalendar(conditions["timezone"], parse_duration_ms(conditions["interval"]))
        DemandPredictor(calendar).predict(model, SeasonalBaseline(features))

    @override
    def process_events(self, events: list[DemandEvent], deployed_models: DeployedModels) -> TaskOutput[DemandForecast]:
        chunks = list(self.process_events_in_chunks(events, deployed_models))
        return TaskOutput(
            records=[record for chunk in chunks for record in chunk.records],
            results=[result for chunk in chunks for result in chunk.results],
        )

    @override
    def process_events_in_chunks(
        self, events: list[DemandEvent], deployed_models: DeployedModels
    ) -> Iterator[TaskOutput[DemandForecast]]:
        for event in events:
            if isinstance(event, Label):
                self._evaluate_forecast(event)
                yield TaskOutput(records=[])
            elif event.ts >= self._forecast_from_ms:
                yield from self._forecast_interval(event, deployed_models)

    @override
    def build_drift_features(self, requests: list[PredictionRequest[DemandFeatures]]) -> Array:
        functions = _DRIFT_FEATURES.values()
        return np.array([[compute_feature(request.features) for compute_feature in functions] for request in requests])

    @override
    def create_backtest_evaluator(self, start_ms: int) -> DemandBacktestEvaluator:
        self._forecast_from_ms = start_ms
        self._backtest_evaluator = DemandBacktestEvaluator(self.context.calendar, self.context.diagnostic_counts)
        return self._backtest_evaluator

    def _forecast_interval(
        self, request: PredictionRequest[DemandFeatures], deployed_models: DeployedModels
    ) -> Iterator[TaskOutput[DemandForecast]]:
        """Yield an empty chunk after each costly step, so that a live worker can process other batches."""
        baseline = SeasonalBaseline(request.features)
        yield TaskOutput(records=[])
        scorer = BatchScorer(self._predictor, baseline)
        usable_models = self._select_usable_models(deployed_models, request.features)
        published = scorer.score_active(usable_models.active)
        yield TaskOutput(records=[])
        yield from self._build_output_chunks(baseline, published)

        pending = _PendingForecast(baseline, published, shadow=scorer.score_shadow(usable_models.shadow))
        self._label_join.add_request(request, lambda *_: pending)
        self.record_model_errors(scorer.errors)
        for model in (deployed_models.active, deployed_models.shadow):
            if model is not None:
                self._count_new_zones(model, request.features.zones)
        self.drift_monitor.observe_features(deployed_models.active, request.ts, self.build_drift_features([request]))

    def _select_usable_models(self, deployed_models: DeployedModels, features: DemandFeatures) -> DeployedModels:
        """Return `deployed_models`, or no models if `features` shows a collapse, which only the fallback forecasts."""
        if features.collapsed_total is None:
            return deployed_models
        if deployed_models.active is not None:
            self.context.diagnostic_counts["od-demand intervals with collapsed demand"] += 1
        return DeployedModels(active=None, shadow=None)

    def _build_output_chunks(
        self, baseline: SeasonalBaseline, output: ModelOutput[Array]
    ) -> Iterator[TaskOutput[DemandForecast]]:
        forecast = build_published_forecast(baseline, output.predictions)
        yield TaskOutput(records=[], results=[forecast])
        origin_ids = list_known_origins(baseline, self._file_zone_ids)
        horizons = self._forecast_horizons(baseline, forecast)
        records = iter_records(
            forecast, horizons, origin_ids, output.model_id, self.context.calendar.interval_ms // SECOND
        )
        for chunk in batched(records, _RECORDS_PER_CHUNK, strict=False):
            yield TaskOutput(records=list(chunk))

    def _forecast_horizons(self, baseline: SeasonalBaseline, forecast: DemandForecast) -> dict[int, HorizonForecast]:
        """Return the totals by interval start, beginning with those of the published `forecast`."""
        history = baseline.features.outbound_history
        assert history is not None
        mean_rates, _ = baseline.zone_mean_rate
        current_totals = np.bincount(forecast.origins, forecast.values, len(forecast.zones))
        totals = forecast_totals(history, current_totals, mean_rates, baseline.features.collapsed_total is not None)
        totals[:, mean_rates == 0] = np.nan
        self._calibrator.expire_forecasts(forecast.start)
        rows = zip(history.future_starts, totals, compute_four_week_means(history), strict=True)
        return {
            start: self._calibrator.add_forecast(start, index, horizon_totals, four_week_means)
            for index, (start, horizon_totals, four_week_means) in enumerate(rows)
        }

    def _count_new_zones(self, model: OnnxModel, zone_ids: tuple[str, ...]) -> None:
        """Count, once for each model, the `zone_ids` that the training data of `model` lacked."""
        training_zones = get_demand_model(model).training_zones
        new_zones = {(model.model_id, zone_id) for zone_id in zone_ids if zone_id and zone_id not in training_zones}
        uncounted_zones = new_zones - self._counted_new_zones
        if uncounted_zones:
            self.context.diagnostic_counts["zones new since training"] += len(uncounted_zones)
            still_in_use = {(model_id, zone_id) for model_id, zone_id in self._counted_new_zones if zone_id in zone_ids}
            self._counted_new_zones = new_zones | still_in_use

    def _evaluate_forecast(self, label: Label[DemandLabel]) -> None:
        for labelled_horizon in self._calibrator.apply_label(label.value):
            if self._backtest_evaluator:
                self._backtest_evaluator.record_horizon(labelled_horizon)
        pending = self._label_join.match_label(label)
        if pending is None:
            return
        labels = IntervalLabels(pending.baseline, label.value.counts)
        busiest_indices = labels.find_busiest_indices()
        outputs = {output.model_id: output.predictions for output in (pending.published, pending.shadow) if output}
        for model_id, predictions in outputs.items():
            forecasts = {MODEL_SOURCE: predictions}
            if model_id != FALLBACK:
                forecasts[FALLBACK] = pending.baseline.forecast
            for source, forecast in forecasts.items():
                errors = labels.compute_errors(forecast)
                for group, group_errors in ((ALL_PAIRS, errors), (BUSIEST_PAIRS, errors[busiest_indices])):
                    self.online_metrics.get_accumulator(label.ts, model_id, group, source).add_errors(group_errors)
        if self._backtest_evaluator:
            self._backtest_evaluator.record_interval(pending.baseline, pending.published.predictions, labels)
