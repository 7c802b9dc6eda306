"""Compares a model with its best baseline on the same rows, for the opening of the backtest report."""

from collections.abc import Callable, Mapping
from math import sqrt
from typing import Any

import numpy as np
from numpy.typing import NDArray

from curbcast.models.evaluation.report import Comparison, Verdict
from curbcast.schemas.accuracy import MODEL_SOURCE
from curbcast.schemas.predictions import FALLBACK

type Array = NDArray[Any]

# Errors that are close in time are correlated, so the jackknife leaves out blocks of consecutive rows.
_BLOCK_COUNT = 20
# The 97.5th percentile of Student's t distribution for that many blocks.
_T_QUANTILE = 2.093
# A subset of the rows is compared only if it has this many, and this fraction of all.
_MIN_SUBSET_ROWS = 10
_MIN_SUBSET_FRACTION = 0.02
_HOURS_PER_GROUP = 3


def build_verdict(
    measure: str,
    values_by_source: Mapping[str, Array],
    compute_score: Callable[[Array, Array], float],
    groups: Mapping[str, Array],
    *,
    unit: str = "",
    higher_is_better: bool = False,
) -> Verdict | None:
    """Return the comparison with the baseline against which the model does worst, or None if there is no baseline.

    `values_by_source` has a value for each row, in time order, for `MODEL_SOURCE` and each baseline; NaN is a missing
    one. `compute_score(values, indexes)` returns the `measure` of some rows. `groups` has the row indexes of the
    subsets among which the weakest is chosen, by description. The fallback is ignored if it is the model.
    """
    model_values = values_by_source[MODEL_SOURCE]
    row_count = len(model_values)
    min_row_count = min(max(_MIN_SUBSET_ROWS, _MIN_SUBSET_FRACTION * row_count), row_count)

    def compare_rows(baseline: str, indexes: Array) -> Comparison:
        model_score = compute_score(model_values, indexes)
        baseline_score = compute_score(values_by_source[baseline], indexes)
        gain = model_score - baseline_score if higher_is_better else baseline_score - model_score
        return Comparison(n=len(indexes), model=model_score, baseline=baseline_score, gain=gain)

    def compute_rank(comparison: Comparison) -> float:
        """Errors grow with the size of what is predicted, so their gains are ranked by ratio."""
        return comparison.gain / (1 if higher_is_better else comparison.model + comparison.baseline or 1)

    indexes_by_baseline = {
        name: indexes
        for name, values in values_by_source.items()
        if len(indexes := np.flatnonzero(~np.isnan(values))) >= min_row_count
        and name != MODEL_SOURCE
        and not (name == FALLBACK and np.allclose(values, model_values))
    }
    if not indexes_by_baseline:
        return None
    comparisons = {name: compare_rows(name, indexes) for name, indexes in indexes_by_baseline.items()}
    baseline = min(comparisons, key=lambda name: compute_rank(comparisons[name]))
    indexes = indexes_by_baseline[baseline]
    verdict = Verdict(measure, unit, higher_is_better, baseline, comparisons[baseline])
    if len(indexes) >= _BLOCK_COUNT:
        blocks = np.array_split(np.arange(len(indexes)), _BLOCK_COUNT)
        gains = [compare_rows(baseline, np.delete(indexes, block)).gain for block in blocks]
        verdict.margin = _T_QUANTILE * sqrt((_BLOCK_COUNT - 1) * np.var(gains))
    is_present = ~np.isnan(values_by_source[baseline])
    group_comparisons = {
        name: compare_rows(baseline, present_indexes)
        for name, group_indexes in groups.items()
        if min_row_count <= len(present_indexes := group_indexes[is_present[group_indexes]]) < len(indexes)
    }
    if group_comparisons:
        verdict.weakest_group = min(group_comparisons, key=lambda name: compute_rank(group_comparisons[name]))
        verdict.weakest = group_comparisons[verdict.weakest_group]
    return verdict


def group_by_time_of_day(local_hours: Array) -> dict[str, Array]:
    """Return the indexes of `local_hours` for each part of the day, by its description."""
    first_hours = local_hours // _HOURS_PER_GROUP * _HOURS_PER_GROUP
    return {
        f"from {hour:02}:00 to {hour + _HOURS_PER_GROUP:02}:00": np.flatnonzero(first_hours == hour)
        for hour in np.unique(first_hours).tolist()
    }
