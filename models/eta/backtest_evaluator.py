"""Joins a backtest's ETA predictions with their labels."""

from collections.abc import Mapping
from typing import Protocol, override

import numpy as np

from curbcast.features.context import ProcessingContext
from curbcast.features.eta.quotes import EtaQuotes
from curbcast.features.eta.requests import NOT_ENDED, EntityStatus, EtaEvents
from curbcast.models.eta.entity_history import EntityHistory
from curbcast.models.eta.feature_batch import CURRENT_ETA_BASELINE, ROUTER_BASELINE, Array, EtaFeatureBatch
from curbcast.models.eta.labelled_predictions import LabelledPredictions, Outcome
from curbcast.models.eta.late_report import add_late_probability_metrics
from curbcast.models.eta.outcome_report import add_censored_coverage, add_outcome_counts
from curbcast.models.eta.report_section import add_first_prediction_metrics, add_update_metrics
from curbcast.models.evaluation.report import BacktestEvaluator, ReportSection
from curbcast.models.runtime.feature_batch import FeatureBatch
from curbcast.schemas.predictions import FALLBACK, Prediction

_OPTIONAL_BASELINES = (CURRENT_ETA_BASELINE, ROUTER_BASELINE)
_QUOTE_COLUMNS = ("eta_s", "low_s", "high_s", "late_probability", "is_fallback")


class EvaluatedTask(Protocol):
    """The members of `EtaTask` that its evaluator reads."""

    context: ProcessingContext
    label_ttl_ms: int

    @property
    def feature_names(self) -> tuple[str, ...]: ...

    @property
    def error_plot_features(self) -> Mapping[str, str]: ...

    @property
    def deadline_column(self) -> str | None: ...

    def get_entity_status(self, key: str) -> EntityStatus | None: ...


class EtaBacktestEvaluator(BacktestEvaluator):
    """Keeps a few numbers for each prediction of `task` from `start_ms` on. An entity is an order or a trip."""

    def __init__(self, task: EvaluatedTask, start_ms: int) -> None:
        self._task = task
        self._start_ms = start_ms
        request_names = ("kind", "is_evaluated", "deadline_s")
        baseline_names = (FALLBACK, *_OPTIONAL_BASELINES)
        self._column_names = (*_QUOTE_COLUMNS, *request_names, *baseline_names, *task.error_plot_features)
        # Each of these lists holds the parts of one array, with a row for each included prediction.
        self._matrices: list[Array] = []
        self._timestamps_ms: list[Array] = []
        self._request_entities: list[Array] = []
        self._history = EntityHistory(task.label_ttl_ms)

    def record_quotes(self, quotes: EtaQuotes, features: EtaFeatureBatch) -> None:
        """Keep `quotes` and their `features`, whose requests the next call of `observe_batch` will receive."""
        task = self._task
        rows = quotes.requests.rows
        is_included = rows["ts"] >= self._start_ms
        if not is_included.any():
            return
        missing = np.full(len(features), np.nan)
        deadlines_ms = quotes.requests[task.deadline_column] if task.deadline_column else missing
        columns = (
            *(quotes.rows[name] for name in _QUOTE_COLUMNS),
            rows["kind"],
            rows["is_evaluated"],
            (deadlines_ms - rows["ts"]) / 1000,
            features.fallback_s,
            *(features.baselines.get(name, missing) for name in _OPTIONAL_BASELINES),
            FeatureBatch(task.feature_names, features.x).select_columns(tuple(task.error_plot_features.values())),
        )
        self._matrices.append(np.column_stack(columns).astype(np.float32)[is_included])

    @override
    def observe_batch(self, events: list[EtaEvents], predictions: list[Prediction]) -> None:
        for batch in events:
            request_entities, _ = self._history.join_events(batch)
            is_included = batch.requests.rows["ts"] >= self._start_ms
            self._timestamps_ms.append(batch.requests.rows["ts"][is_included])
            self._request_entities.append(request_entities[is_included])

    @override
    def build_report_section(self) -> ReportSection:
        section = ReportSection()
        if not self._matrices:
            return section
        all_rows = self._collect_rows()
        rows = all_rows.select_rows(all_rows.outcome == Outcome.SCORED)
        if not rows.is_update.all():
            add_first_prediction_metrics(section, rows.select_rows(~rows.is_update), self._task.context.calendar)
            add_censored_coverage(section, all_rows.select_rows(~all_rows.is_update))
        add_late_probability_metrics(section, rows)
        add_update_metrics(section, rows)
        add_outcome_counts(section, all_rows)
        return section

    def _collect_rows(self) -> LabelledPredictions:
        columns = dict(zip(self._column_names, np.concatenate(self._matrices).T, strict=True))
        timestamps_ms = np.concatenate(self._timestamps_ms)
        entity_indexes = np.concatenate(self._request_entities)
        entity_outcomes, closed_at_ms = self._classify_entities()
        label_s = (closed_at_ms[entity_indexes] - timestamps_ms) / 1000
        outcomes = entity_outcomes[entity_indexes]
        outcomes[(outcomes == Outcome.SCORED) & (label_s <= 0)] = Outcome.ENDED_BEFORE_THE_PREDICTION
        return LabelledPredictions(
            ts=timestamps_ms,
            entity_index=entity_indexes,
            is_update=columns["kind"] > 0,
            is_timer_update=columns["is_evaluated"] == 0,
            is_fallback=columns["is_fallback"] > 0,
            outcome=outcomes,
            label_s=label_s,
            eta_s=columns["eta_s"],
            low_s=columns["low_s"],
            high_s=columns["high_s"],
            deadline_s=columns["deadline_s"],
            late_probability=columns["late_probability"],
            baselines={name: columns[name] for name in (FALLBACK, *_OPTIONAL_BASELINES)},
            plot_features={title: columns[title] for title in self._task.error_plot_features},
        )

    def _classify_entities(self) -> tuple[Array, Array]:
        """Return each entity's `Outcome`, and the time of its end, of its cancellation, or else of the watermark."""
        labels = self._history.collect_labels()
        end_ms = self._task.context.watermark_ms
        is_ended = labels["ended_at_ms"] != NOT_ENDED
        has_label = labels["ts"] > 0
        outcomes = np.select(
            (is_ended, labels["is_time_missing"], has_label),
            (Outcome.SCORED, Outcome.TIME_NOT_REPORTED, Outcome.CANCELLED),
            Outcome.EXPIRED,
        )
        for key, entity in self._history.entities_by_key.items():
            status = self._task.get_entity_status(key)
            if status == "unassigned":
                outcomes[entity] = Outcome.UNASSIGNED
            elif status or end_ms - self._history.started_at_ms[entity] <= self._task.label_ttl_ms:
                outcomes[entity] = Outcome.STILL_OPEN
        return outcomes, np.select((is_ended, has_label), (labels["ended_at_ms"], labels["ts"]), end_ms)
