"""Builds an ETA task's section of the backtest report from its labelled predictions."""

from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from itertools import pairwise
from typing import Any

import numpy as np

from curbcast.features.calendar import LocalCalendar
from curbcast.models.eta.feature_batch import Array
from curbcast.models.eta.labelled_predictions import LabelledPredictions
from curbcast.models.evaluation.conformal import TARGET_COVERAGE
from curbcast.models.evaluation.metrics import ErrorMetrics, compute_error_percentile, compute_mae
from curbcast.models.evaluation.report import MetricsTable, Plot, ReportSection, Verdict
from curbcast.models.evaluation.verdict import build_verdict, group_by_time_of_day
from curbcast.schemas.accuracy import MODEL_SOURCE
from curbcast.schemas.predictions import FALLBACK
from curbcast.schemas.settings import DAY, HOUR, MINUTE

_MEDIAN_BASELINE = "the median, in hindsight"
_COUNTDOWN_BASELINE = "promise less time elapsed"
_MIN_LABEL_FOR_MAPE_S = 60
_MIN_ROWS_PER_POINT = 10
_MAX_UNBINNED_VALUES = 16
_QUANTILE_BIN_COUNT = 10
_TARGET_TIME_BUCKET_COUNT = 40
_TARGET_ROWS_PER_TIME_BUCKET = 100

# Row indexes, by the group's label on a plot's x axis.
type _Groups = dict[str, Array]


def add_first_prediction_metrics(section: ReportSection, rows: LabelledPredictions, calendar: LocalCalendar) -> None:
    """Add the errors and the interval coverage of `rows`, which holds no updates, to `section`."""
    baselines = {name: values for name, values in rows.baselines.items() if not np.isnan(values).all()}
    median_s = np.full(len(rows), np.median(rows.label_s))
    section.tables["Error in seconds"] = _build_error_table(rows, baselines | {_MEDIAN_BASELINE: median_s})
    section.tables["80% ranges, and by thirds of their width"] = _build_interval_table(rows)
    section.notes.append("MAPE excludes durations of under a minute.")
    local_ms = _convert_to_local_ms(rows.ts, calendar)
    section.verdict = _build_verdict(rows, baselines | {_MEDIAN_BASELINE: median_s}, local_ms % DAY // HOUR)
    hour_groups = _group_by_value(local_ms % DAY // HOUR, str)
    section.plots.append(_build_error_plot("Error by hour", "local hour", hour_groups, rows, baselines))
    for title, values in rows.plot_features.items():
        section.plots.append(_build_error_plot(f"Error by {title}", title, _group_by_bin(values), rows, baselines))
    section.plots.append(_build_coverage_plot("Coverage over time", "local time", _group_by_time(local_ms), rows))
    section.plots.append(_build_coverage_plot("Coverage by hour", "local hour", hour_groups, rows))


def add_update_metrics(section: ReportSection, rows: LabelledPredictions) -> None:
    """Add the errors and the stability of the updates in `rows`, which also holds their promises, to `section`."""
    if len(timer_updates := rows.select_rows(rows.is_timer_update)):
        section.tables["Timer updates: error in seconds"] = _build_update_table(timer_updates, {})
    rows = rows.select_rows(~rows.is_timer_update)
    if not rows.is_update.any():
        return
    rows = rows.select_rows(np.lexsort((rows.ts, rows.entity_index)))
    elapsed_s = (rows.ts - rows.ts[0]) / 1000
    arrival_s = elapsed_s + rows.eta_s
    promised_arrival_s = np.full(rows.entity_index.max() + 1, np.nan)
    promised_arrival_s[rows.entity_index[~rows.is_update]] = arrival_s[~rows.is_update]
    countdown_s = (promised_arrival_s[rows.entity_index] - elapsed_s).clip(0)
    updates = rows.select_rows(rows.is_update)
    baselines = {_COUNTDOWN_BASELINE: countdown_s[rows.is_update], FALLBACK: updates.baselines[FALLBACK]}
    section.tables["Updates: error in seconds"] = _build_update_table(updates, baselines)
    has_predecessor = (np.diff(rows.entity_index) == 0) & rows.is_update[1:]
    shifts_s = np.abs(np.diff(arrival_s))[has_predecessor]
    if len(shifts_s):
        section.tables["Updates: how far each moves the arrival time, in seconds"] = {
            MODEL_SOURCE: {
                "n": len(shifts_s),
                "mean": float(shifts_s.mean()),
                "p50": float(np.median(shifts_s)),
                "p95": float(np.percentile(shifts_s, 95)),
                "over a minute %": _compute_percentage(shifts_s > 60),
            }
        }
    groups = _group_by_bin(updates.label_s / 60)
    # The fallback comes first, so that it has the same color as in the other plots.
    plotted_baselines = {name: baselines[name] for name in (FALLBACK, _COUNTDOWN_BASELINE)}
    section.plots.append(
        _build_error_plot("Updates' error by time left", "minutes left", groups, updates, plotted_baselines)
    )


def _build_verdict(rows: LabelledPredictions, baselines: dict[str, Array], local_hours: Array) -> Verdict | None:
    groups = group_by_time_of_day(local_hours)
    for title, values in rows.plot_features.items():
        for indexes in _group_by_bin(values).values():
            bounds = dict.fromkeys(f"{bound:,.0f}" for bound in (values[indexes].min(), values[indexes].max()))
            groups[f"where {title} is {' to '.join(bounds)}"] = indexes
    errors_s = {name: abs(values - rows.label_s) for name, values in ({MODEL_SOURCE: rows.eta_s} | baselines).items()}
    if rows.is_fallback.all():
        # The fallback is no baseline for itself, even where a lower bound has raised what it published.
        del errors_s[FALLBACK]
    return build_verdict("MAE", errors_s, lambda values, indexes: float(values[indexes].mean()), groups, unit="s")


def _build_update_table(updates: LabelledPredictions, baselines: dict[str, Array]) -> MetricsTable:
    table = _build_error_table(updates, baselines)
    table[MODEL_SOURCE]["coverage %"] = _compute_percentage(updates.is_covered)
    return table


def _build_error_table(rows: LabelledPredictions, baselines: dict[str, Array]) -> MetricsTable:
    """Each baseline is evaluated on the rows where it has a value, beside the model's MAE on the same rows."""
    table: MetricsTable = {}
    for name, values in ({MODEL_SOURCE: rows.eta_s} | baselines).items():
        is_present = ~np.isnan(values)
        if not is_present.any():
            continue
        estimates_s = values[is_present]
        labels_s = rows.label_s[is_present]
        metrics = ErrorMetrics(min_label_for_mape=_MIN_LABEL_FOR_MAPE_S)
        metrics.add_errors(estimates_s - labels_s, labels_s)
        table[name] = {
            "n": len(labels_s),
            "MAE": metrics.errors.mae,
            "RMSE": metrics.errors.rmse,
            "MAPE %": metrics.mape_percent,
            "p50": compute_error_percentile(estimates_s, labels_s, 50),
            "p95": compute_error_percentile(estimates_s, labels_s, 95),
            "bias": metrics.errors.bias,
        }
        if not is_present.all():
            table[name]["model's MAE there"] = compute_mae(rows.eta_s[is_present], labels_s)
    return table


def _build_interval_table(rows: LabelledPredictions) -> MetricsTable:
    narrowest, middle, widest = np.array_split(np.argsort(rows.high_s - rows.low_s, kind="stable"), 3)
    groups = {"all": np.arange(len(rows)), "narrowest": narrowest, "middle": middle, "widest": widest}
    table: MetricsTable = {}
    for name, indexes in groups.items():
        if len(indexes):
            group = rows.select_rows(indexes)
            table[name] = {
                "n": len(group),
                "coverage %": _compute_percentage(group.is_covered),
                "ended later %": _compute_percentage(group.label_s > group.high_s),
                "ended sooner %": _compute_percentage(group.label_s < group.low_s),
                "mean width": float((group.high_s - group.low_s).mean()),
                "MAE": compute_mae(group.eta_s, group.label_s),
            }
    return table


def _build_error_plot(
    title: str, x_title: str, groups: _Groups, rows: LabelledPredictions, baselines: dict[str, Array]
) -> Plot:
    series = {
        name: _compute_group_maes(groups.values(), values, rows.label_s)
        for name, values in ({MODEL_SOURCE: rows.eta_s} | baselines).items()
    }
    return Plot(title=title, x_title=x_title, y_title="MAE (s)", x=list(groups), series=series)


def _compute_group_maes(groups: Iterable[Array], estimates_s: Array, labels_s: Array) -> list[float | None]:
    present_groups = (indexes[~np.isnan(estimates_s[indexes])] for indexes in groups)
    return [
        compute_mae(estimates_s[indexes], labels_s[indexes]) if len(indexes) >= _MIN_ROWS_PER_POINT else None
        for indexes in present_groups
    ]


def _build_coverage_plot(title: str, x_title: str, groups: _Groups, rows: LabelledPredictions) -> Plot:
    is_covered = rows.is_covered
    percentages = [
        _compute_percentage(is_covered[indexes]) if len(indexes) >= _MIN_ROWS_PER_POINT else None
        for indexes in groups.values()
    ]
    return Plot(
        title=title,
        x_title=x_title,
        y_title="coverage (%)",
        x=list(groups),
        series={MODEL_SOURCE: percentages},
        goal=100 * TARGET_COVERAGE,
    )


def _compute_percentage(flags: Array) -> float:
    return 100 * float(flags.mean())


def _convert_to_local_ms(timestamps_ms: Array, calendar: LocalCalendar) -> Array:
    """Truncate to the minute, so that each distinct minute is converted only once."""
    minutes_ms, inverse = np.unique(timestamps_ms // MINUTE * MINUTE, return_inverse=True)
    return np.array([calendar.to_local_ms(minute_ms) for minute_ms in minutes_ms.tolist()])[inverse]


def _group_by_value(values: Array, format_label: Callable[[Any], str]) -> _Groups:
    distinct_values = np.unique(values[~np.isnan(values)]).tolist()
    return {format_label(value): np.flatnonzero(values == value) for value in distinct_values}


def _group_by_bin(values: Array) -> _Groups:
    """Return a group for each distinct value if there are few, else quantile bins labelled by their medians."""
    present_values = values[~np.isnan(values)]
    if len(np.unique(present_values)) <= _MAX_UNBINNED_VALUES:
        return _group_by_value(values, lambda value: f"{value:g}")
    quantiles = np.arange(_QUANTILE_BIN_COUNT) / _QUANTILE_BIN_COUNT
    edges = [*np.unique(np.quantile(present_values, quantiles, method="lower")), np.inf]
    groups = {}
    for low, high in pairwise(edges):
        indexes = np.flatnonzero((low <= values) & (values < high))
        rounded_median = float(f"{np.median(values[indexes]):.3g}")
        groups[f"{rounded_median:g}"] = indexes
    return groups


def _group_by_time(local_ms: Array) -> _Groups:
    """Return buckets of whole hours or days, sized so that there are neither too many nor too sparse ones."""
    span_ms = int(np.ptp(local_ms))
    target_ms = max(span_ms // _TARGET_TIME_BUCKET_COUNT, span_ms * _TARGET_ROWS_PER_TIME_BUCKET // len(local_ms), HOUR)
    unit_ms = HOUR if target_ms < DAY else DAY
    bucket_ms = target_ms // unit_ms * unit_ms
    return _group_by_value(
        local_ms // bucket_ms * bucket_ms,
        lambda start_ms: f"{datetime.fromtimestamp(start_ms / 1000, UTC):%b %d %H:%M}",
    )
