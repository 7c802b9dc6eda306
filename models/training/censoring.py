"""Imputes the end times of the orders or trips that are still open when a history is cut.

Those are mostly the slow ones, so a model that is trained without them underestimates.
"""

import numpy as np

from curbcast.features.eta.requests import NOT_ENDED
from curbcast.models.evaluation.survival import Array, SurvivalCurve

# Below this fraction of the entities, omitting the open ones shifts the median by less than its sampling error.
MIN_IMPUTED_FRACTION = 0.02
_MIN_CLOSED_COUNT = 20
# An entity that is open for this multiple of the observed durations' quantile has lost its outcome event.
_LOST_OUTCOME_FACTOR = 2
_LOST_OUTCOME_QUANTILE = 0.99


def impute_end_times(started_at_ms: Array, closed_at_ms: Array, is_cancelled: Array, cut_ms: int) -> Array:
    """Return an end time after `cut_ms` for each entity that is open then, and `NOT_ENDED` for all others.

    `closed_at_ms` is `NOT_ENDED` for an open entity, and `is_cancelled` marks those that closed without an outcome.
    Each open entity gets the duration of a closed one that lasted longer, drawn by its Kaplan-Meier weight. It gets
    `NOT_ENDED` instead if that one was cancelled, or if the draw says that its outcome will never be reported.
    """
    end_times_ms = np.full(len(started_at_ms), NOT_ENDED)
    is_open = closed_at_ms == NOT_ENDED
    durations_ms = np.where(is_open, cut_ms, closed_at_ms) - started_at_ms
    observed_ms = durations_ms[~is_open & ~is_cancelled]
    if len(observed_ms) < _MIN_CLOSED_COUNT or not is_open.any():
        return end_times_ms
    curve = SurvivalCurve.fit(durations_ms, ~is_open)
    elapsed_ms = durations_ms[is_open]
    ranks = curve.draw_ranks(elapsed_ms, np.random.default_rng(0))
    is_beyond_observed = ranks == len(curve.values)
    donors = curve.indexes.take(ranks, mode="clip")
    tail_ms = np.maximum(elapsed_ms, curve.values[-1]) + max(int(np.median(observed_ms)), 1)
    drawn_ms = np.where(is_beyond_observed, tail_ms, durations_ms[donors])
    has_outcome = is_beyond_observed | ~is_cancelled[donors]
    # A history that is too short to show a lost outcome cannot tell one from a long duration.
    if elapsed_ms.max() > _LOST_OUTCOME_FACTOR * np.quantile(observed_ms, _LOST_OUTCOME_QUANTILE):
        has_outcome &= ~is_beyond_observed
    if has_outcome.sum() >= MIN_IMPUTED_FRACTION * len(observed_ms):
        end_times_ms[is_open] = np.where(has_outcome, started_at_ms[is_open] + drawn_ms, NOT_ENDED)
    return end_times_ms
