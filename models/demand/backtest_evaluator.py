"""Builds the `od-demand` section of the backtest report."""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple, override

import numpy as np

from curbcast.features.calendar import LocalCalendar
from curbcast.features.demand.inputs import DemandEvent
from curbcast.features.demand.od_matrix import Array
from curbcast.models.demand.baseline import SeasonalBaseline, compute_seasonal_naive_baselines
from curbcast.models.demand.horizon_intervals import LabelledHorizon
from curbcast.models.demand.labels import BUSIEST_PAIR_COUNT, BUSIEST_PAIRS, OTHER_PAIRS, IntervalLabels
from curbcast.models.evaluation.metrics import ErrorMetrics
from curbcast.models.evaluation.report import BacktestEvaluator, MetricsTable, Plot, ReportSection, Verdict
from curbcast.models.evaluation.verdict import build_verdict, group_by_time_of_day
from curbcast.schemas.accuracy import MODEL_SOURCE, ErrorAccumulator
from curbcast.schemas.demand import ZONE_LIMIT_MESSAGE, ZONE_LIMIT_NOTICE, ZONE_LIMIT_REMEDIATION
from curbcast.schemas.predictions import FALLBACK, Prediction

_MAX_PLOTTED_INTERVALS = 336
# Percentage errors are uninformative for smaller counts.
_MIN_COUNT_FOR_MAPE = 5
_HOURS_PER_DAY = 24


class _CityTotal(NamedTuple):
    start: int
    forecast: float
    actual: float


@dataclass
class _HorizonErrors:
    model: ErrorAccumulator = field(default_factory=ErrorAccumulator)
    four_week_mean: ErrorAccumulator = field(default_factory=ErrorAccumulator)
    covered_count: int = 0


class DemandBacktestEvaluator(BacktestEvaluator):
    def __init__(self, calendar: LocalCalendar, diagnostic_counts: Counter[str]) -> None:
        self._calendar = calendar
        self._diagnostic_counts = diagnostic_counts
        # By group of pairs and source.
        self._metrics: defaultdict[tuple[str, str], ErrorMetrics] = defaultdict(
            lambda: ErrorMetrics(_MIN_COUNT_FOR_MAPE)
        )
        # The busiest pairs' errors by source and local hour.
        self._hourly_errors: defaultdict[str, list[ErrorAccumulator]] = defaultdict(
            lambda: [ErrorAccumulator() for _ in range(_HOURS_PER_DAY)]
        )
        # For each interval: its local hour, its number of busiest pairs, and by source their mean squared error.
        self._interval_hours: list[int] = []
        self._pair_counts: list[int] = []
        self._squared_errors: defaultdict[str, dict[int, float]] = defaultdict(dict)
        self._city_totals: deque[_CityTotal] = deque(maxlen=_MAX_PLOTTED_INTERVALS)
        self._horizon_errors: defaultdict[int, _HorizonErrors] = defaultdict(_HorizonErrors)

    def record_horizon(self, labelled: LabelledHorizon) -> None:
        """Score the origins' totals in `labelled`."""
        index, forecast, counts = labelled
        errors = self._horizon_errors[index]
        errors.model.add_errors(forecast.total - counts)
        errors.covered_count += int(((forecast.low <= counts) & (counts <= forecast.high)).sum())
        has_baseline = ~np.isnan(forecast.four_week_mean)
        errors.four_week_mean.add_errors((forecast.four_week_mean - counts)[has_baseline])

    @override
    def observe_batch(self, events: list[DemandEvent], predictions: list[Prediction]) -> None:
        """Do nothing: the task calls `record_interval` with the unrounded arrays behind `predictions`."""

    def record_interval(self, baseline: SeasonalBaseline, forecast: Array, labels: IntervalLabels) -> None:
        """Score the published `forecast`, and the baselines that derive from `baseline`, against `labels`."""
        start = baseline.features.start
        hour = self._calendar.get_minute_of_week(start) // 60 % _HOURS_PER_DAY
        self._city_totals.append(_CityTotal(start, forecast=float(forecast.sum()), actual=float(labels.counts.sum())))
        is_busiest = np.zeros(len(labels.counts), bool)
        is_busiest[labels.find_busiest_indices()] = True
        forecasts = {MODEL_SOURCE: forecast, FALLBACK: baseline.forecast, **compute_seasonal_naive_baselines(baseline)}
        for source, values in forecasts.items():
            errors = labels.compute_errors(values)
            for group, mask in ((BUSIEST_PAIRS, is_busiest), (OTHER_PAIRS, ~is_busiest)):
                self._metrics[group, source].add_errors(errors[mask], labels.counts[mask])
            self._hourly_errors[source][hour].add_errors(errors[is_busiest])
            if is_busiest.any():
                self._squared_errors[source][len(self._interval_hours)] = float(np.square(errors[is_busiest]).mean())
        if is_busiest.any():
            self._interval_hours.append(hour)
            self._pair_counts.append(int(is_busiest.sum()))

    @override
    def build_report_section(self) -> ReportSection:
        limit_notes = []
        if request_count := self._diagnostic_counts[ZONE_LIMIT_NOTICE]:
            limit_notes.append(
                f"There were {request_count:,} {ZONE_LIMIT_NOTICE}: {ZONE_LIMIT_MESSAGE}; {ZONE_LIMIT_REMEDIATION}."
            )
        if not self._city_totals:
            return ReportSection(notes=["No interval was both forecast and closed.", *limit_notes])
        note = (
            f"The busiest pairs are the {BUSIEST_PAIR_COUNT} with the most requests before each interval; the others "
            f"are all that had any. MAPE counts pairs with {_MIN_COUNT_FOR_MAPE} requests or more. "
            "Outages are not scored."
        )
        plots = [self._build_totals_plot(), self._build_hourly_error_plot()]
        return ReportSection(
            tables=self._build_tables(), plots=plots, notes=[note, *limit_notes], verdict=self._build_verdict()
        )

    def _build_verdict(self) -> Verdict | None:
        if not self._interval_hours:
            return None
        squared_errors = {
            source: np.array([errors.get(index, np.nan) for index in range(len(self._interval_hours))])
            for source, errors in self._squared_errors.items()
        }
        pair_counts = np.array(self._pair_counts)
        return build_verdict(
            "RMSE",
            squared_errors,
            lambda values, indexes: float(np.sqrt(np.average(values[indexes], weights=pair_counts[indexes]))),
            group_by_time_of_day(np.array(self._interval_hours)),
            unit="requests",
        )

    def _build_tables(self) -> dict[str, MetricsTable]:
        tables: dict[str, MetricsTable] = {}
        for (group, source), metrics in self._metrics.items():
            if metrics.errors.n:
                tables.setdefault(f"Requests an interval, {group}", {})[source] = {
                    "n": float(metrics.errors.n),
                    "RMSE": metrics.errors.rmse,
                    "MAE": metrics.errors.mae,
                    "MAPE %": metrics.mape_percent,
                }
        tables["Requests from an origin, by intervals ahead"] = {
            str(index + 1): {
                "n": float(errors.model.n),
                "RMSE": errors.model.rmse,
                "RMSE of the four-week mean": errors.four_week_mean.rmse,
                "coverage %": 100 * errors.covered_count / max(errors.model.n, 1),
            }
            for index, errors in sorted(self._horizon_errors.items())
        }
        return tables

    def _build_totals_plot(self) -> Plot:
        times = [datetime.fromtimestamp(total.start / 1000, self._calendar.timezone) for total in self._city_totals]
        return Plot(
            title="Forecast against actual demand",
            x_title="interval",
            y_title="requests in the city",
            x=[f"{time:%m-%d %H:%M}" for time in times],
            series={
                "forecast": [total.forecast for total in self._city_totals],
                "actual": [total.actual for total in self._city_totals],
            },
        )

    def _build_hourly_error_plot(self) -> Plot:
        return Plot(
            title="Error by hour, busiest pairs",
            x_title="local hour",
            y_title="RMSE",
            x=[str(hour) for hour in range(_HOURS_PER_DAY)],
            series={
                source: [errors.rmse if errors.n else None for errors in hourly_errors]
                for source, hourly_errors in self._hourly_errors.items()
            },
        )
