"""Builds the parking section of the backtest report."""

from collections import Counter
from typing import override

import numpy as np

from curbcast.features.calendar import LocalCalendar
from curbcast.features.operator import ScoringEvent
from curbcast.features.parking.cells import HOURS_PER_DAY, get_time_slot
from curbcast.features.parking.parking_operator import ParkingFeatures
from curbcast.models.evaluation.report import BacktestEvaluator, MetricsTable, Plot, ReportSection, Verdict
from curbcast.models.evaluation.verdict import build_verdict, group_by_time_of_day
from curbcast.models.parking.online_evaluator import EvaluatedPrediction, EvaluationConfig
from curbcast.models.parking.rewards import LEVELS, MEDIUM_LEVEL_INDEX, Array, compute_bnr, debias_labels
from curbcast.schemas.predictions import ParkingDifficulty, Prediction

# Whether a label is limited, the published level's index, the fallback's, and the prediction's local hour.
type _Row = tuple[bool, int, int, int]


class ParkingBacktestEvaluator(BacktestEvaluator):
    """Reports BNR against reports and against arrivals, for the predictions from `start_ms` on."""

    def __init__(self, start_ms: int, calendar: LocalCalendar) -> None:
        self._start_ms = start_ms
        self._calendar = calendar
        self._config = EvaluationConfig()
        # By local hour and level.
        self._level_counts: Counter[tuple[int, str]] = Counter()
        self._report_rows: list[_Row] = []
        self._arrival_rows: list[_Row] = []

    @override
    def observe_batch(self, events: list[ScoringEvent[ParkingFeatures, bytes]], predictions: list[Prediction]) -> None:
        for prediction in predictions:
            if isinstance(prediction, ParkingDifficulty) and prediction.ts >= self._start_ms:
                hour = get_time_slot(self._calendar, prediction.ts) % HOURS_PER_DAY
                self._level_counts[hour, prediction.level] += 1

    def record_evaluation(self, evaluated: EvaluatedPrediction) -> None:
        """Keep the label and levels of `evaluated`, unless it was predicted before the start."""
        if evaluated.pending.updated_at_ms < self._start_ms:
            return
        self._config = evaluated.config
        published, *_, fallback = evaluated.pending.predictions
        rows = self._arrival_rows if evaluated.is_arrival else self._report_rows
        hour = get_time_slot(self._calendar, evaluated.pending.updated_at_ms) % HOURS_PER_DAY
        rows.append((evaluated.is_limited, published.level_index, fallback.level_index, hour))

    @override
    def build_report_section(self) -> ReportSection:
        config = self._config
        section = ReportSection()
        for title, rows, label_noise_rate in (
            (
                f"Against reports, {config.wrong_reports:.0%} of them taken to be wrong",
                self._report_rows,
                config.wrong_reports,
            ),
            (f"Against arrivals, limited if over {config.extra_limit_s:g} s of extra time", self._arrival_rows, 0.0),
        ):
            if {is_limited for is_limited, *_ in rows} != {False, True}:
                continue
            noisy_labels, published_levels, fallback_levels, hours = np.array(rows).T
            labels = debias_labels(noisy_labels, label_noise_rate)
            levels_by_source = {
                "model": published_levels,
                "fallback": fallback_levels,
                "always medium": np.full_like(published_levels, MEDIUM_LEVEL_INDEX),
            }
            section.tables[title] = self._build_table(levels_by_source, labels)
            section.verdict = section.verdict or self._build_verdict(levels_by_source, labels, hours)
        if self._level_counts:
            section.plots.append(self._build_level_plot())
            if not section.tables:
                section.notes.append("BNR needs both easy and limited labels, from later reports or arrivals.")
        return section

    def _build_verdict(self, levels_by_source: dict[str, Array], labels: Array, hours: Array) -> Verdict | None:
        rewards = np.array(self._config.rewards)
        return build_verdict(
            "BNR",
            levels_by_source,
            lambda levels, indexes: compute_bnr(levels[indexes], labels[indexes], rewards),
            # BNR needs labels of both classes.
            {name: indexes for name, indexes in group_by_time_of_day(hours).items() if np.ptp(labels[indexes])},
            higher_is_better=True,
        )

    def _build_table(self, levels_by_source: dict[str, Array], labels: Array) -> MetricsTable:
        return {
            source: {
                "BNR": compute_bnr(levels, labels, np.array(self._config.rewards)),
                "medium": float((levels == MEDIUM_LEVEL_INDEX).mean()),
                "n": len(levels),
            }
            for source, levels in levels_by_source.items()
        }

    def _build_level_plot(self) -> Plot:
        hours = sorted({hour for hour, _ in self._level_counts})
        counts = np.array([[self._level_counts[hour, level] for hour in hours] for level in LEVELS])
        shares = counts / counts.sum(axis=0)
        return Plot(
            title="Levels by hour",
            x_title="hour",
            y_title="share of assignments",
            x=[str(hour) for hour in hours],
            series=dict(zip(map(str, LEVELS), shares.tolist(), strict=True)),
        )
