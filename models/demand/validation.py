"""Scores a trained model and the baselines on the validation intervals, through the serving code."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from curbcast.features.calendar import LocalCalendar
from curbcast.features.demand.od_matrix import Array
from curbcast.models.demand.baseline import SeasonalBaseline, compute_seasonal_naive_baselines
from curbcast.models.demand.dataset import LabeledInterval
from curbcast.models.demand.labels import IntervalLabels
from curbcast.models.demand.predictor import DemandModel, get_demand_model
from curbcast.models.training.job import ValidationRows
from curbcast.schemas.accuracy import MODEL_SOURCE, ErrorAccumulator
from curbcast.schemas.predictions import FALLBACK
from curbcast.schemas.settings import DAY


@dataclass(frozen=True)
class ValidationScores:
    """RMSE by source, for the sources that forecast every validation interval."""

    top_pairs: dict[str, float]
    other_pairs: dict[str, float]


def build_validation_rows(
    model: DemandModel, intervals: list[LabeledInterval], calendar: LocalCalendar
) -> ValidationRows:
    """Return the summed squared error of `model` over all pairs for each of `intervals`, in `calendar`'s local time."""

    def compute_losses(demand_model: DemandModel) -> Array:
        losses = []
        for interval in intervals:
            baseline = SeasonalBaseline(interval.features)
            errors = IntervalLabels(baseline, interval.label.counts).compute_errors(
                demand_model.predict_counts(baseline, calendar)
            )
            losses.append(np.square(errors, dtype=np.float64).sum())
        return np.array(losses)

    return ValidationRows(
        measure="squared error of an interval",
        ts=np.array([interval.features.start for interval in intervals]),
        losses=compute_losses(model),
        compute_losses=lambda other_model: compute_losses(get_demand_model(other_model)),
        min_row_count=DAY // calendar.interval_ms,
    )


def validate_model(model: DemandModel, intervals: list[LabeledInterval], calendar: LocalCalendar) -> ValidationScores:
    """Score `model` and the baselines on `intervals`, in the local time of `calendar`."""
    top_pair_errors: defaultdict[str, ErrorAccumulator] = defaultdict(ErrorAccumulator)
    other_pair_errors: defaultdict[str, ErrorAccumulator] = defaultdict(ErrorAccumulator)
    for interval in intervals:
        baseline = SeasonalBaseline(interval.features)
        labels = IntervalLabels(baseline, interval.label.counts)
        is_top_pair = np.isin(labels.pair_codes, model.top_pairs.get_codes(interval.features.zones).pairs)
        # A top pair without history or requests is absent from `labels`, and its error is 0.
        absent_pair_errors = np.zeros(len(model.top_pairs) - is_top_pair.sum())
        forecasts = {
            MODEL_SOURCE: model.predict_counts(baseline, calendar),
            FALLBACK: baseline.forecast,
            **compute_seasonal_naive_baselines(baseline),
        }
        for source, forecast in forecasts.items():
            errors = labels.compute_errors(forecast).astype(np.float64)
            top_pair_errors[source].add_errors(np.concatenate([errors[is_top_pair], absent_pair_errors]))
            other_pair_errors[source].add_errors(errors[~is_top_pair])
    row_count = len(model.top_pairs) * len(intervals)
    sources = [source for source, accumulator in top_pair_errors.items() if accumulator.n == row_count]
    return ValidationScores(
        top_pairs={source: top_pair_errors[source].rmse for source in sources},
        other_pairs={source: other_pair_errors[source].rmse for source in sources if other_pair_errors[source].n},
    )
