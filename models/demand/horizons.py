"""Forecasts each origin's total for the intervals after the current one.

A total is its seasonal mean times a ratio. That starts at the ratio which the current interval's forecast implies, and
approaches a damped ratio of the last day's requests to their seasonal mean.
"""

import numpy as np

from curbcast.features.demand.lags import DAYS_PER_WEEK
from curbcast.features.demand.od_matrix import Array
from curbcast.features.demand.outbound_history import HISTORY_LAG_DAYS, OutboundHistory
from curbcast.models.demand.baseline import compute_seasonal_weights, shrink_ratio
from curbcast.schemas.settings import HOUR

_LAG_DAYS = np.array(HISTORY_LAG_DAYS)
_SEASONAL_WEIGHTS = compute_seasonal_weights(_LAG_DAYS)
_FOUR_WEEK_WEIGHTS = (_LAG_DAYS >= DAYS_PER_WEEK).astype(np.float32)
# The weight of the weekly lags' median, which one unusual day does not distort.
_MEDIAN_WEIGHT = 0.5
_CURRENT_RATIO_DECAY_MS = 4 * HOUR
_DAILY_RATIO_EXPONENT = 0.55
# Prior weights, in requests, that shrink a zone's ratio towards the city's.
_CURRENT_RATIO_PRIOR_WEIGHT = 5.0
_DAILY_RATIO_PRIOR_WEIGHT = 20.0
# The weight of a zone's mean rate in its seasonal mean, so that one that had no request at that time is not at 0.
_MEAN_RATE_WEIGHT = 0.02


def forecast_totals(history: OutboundHistory, current_totals: Array, mean_rates: Array, is_collapsed: bool) -> Array:
    """Return the totals shaped (intervals of `history`, zones), whose first row is `current_totals`.

    `mean_rates` has each zone's mean outbound requests in an interval. If `is_collapsed`, the current ratio persists.
    """
    seasonal_means = _average_lags(history.future_lags, _SEASONAL_WEIGHTS) + _compute_median_shifts(history.future_lags)
    # Before a day has passed, nothing is known of the daily cycle.
    has_seasons = ~np.isnan(seasonal_means) & ~np.isnan(seasonal_means[0])
    seasonal_means = np.where(has_seasons, seasonal_means + _MEAN_RATE_WEIGHT * (mean_rates - seasonal_means), 0)
    if is_collapsed:
        ratios = np.divide(current_totals.sum(), max(seasonal_means[0].sum(), 1))
    else:
        lead_times_ms = np.array(history.future_starts)[:, None] - history.future_starts[0]
        current_weights = np.exp(-lead_times_ms / _CURRENT_RATIO_DECAY_MS)
        current_ratios = _compute_ratios(current_totals, seasonal_means[0], _CURRENT_RATIO_PRIOR_WEIGHT)
        daily_ratios = _compute_daily_ratios(history.past_lags) ** _DAILY_RATIO_EXPONENT
        ratios = current_ratios**current_weights * daily_ratios ** (1 - current_weights)
    totals = np.where(has_seasons, seasonal_means * ratios, current_totals)
    totals[0] = current_totals
    return totals


def compute_four_week_means(history: OutboundHistory) -> Array:
    """Return the baseline for `forecast_totals`: the mean at the same time of the last four weeks, or NaN."""
    return _average_lags(history.future_lags, _FOUR_WEEK_WEIGHTS)


def _average_lags(lags: Array, weights: Array) -> Array:
    """Return the mean of the known `lags` under `weights`, or NaN where none is known."""
    total_weights = weights @ ~np.isnan(lags)
    means: Array = (weights @ np.nan_to_num(lags)) / np.where(total_weights > 0, total_weights, np.nan)
    return means


def _compute_median_shifts(lags: Array) -> Array:
    """Return what moves the mean of the weekly `lags` towards their median, or 0 unless all four are known."""
    weekly_lags = lags[:, _FOUR_WEEK_WEIGHTS > 0]
    shifts: Array = np.nan_to_num(_MEDIAN_WEIGHT * (np.median(weekly_lags, 1) - weekly_lags.mean(1)))
    return shifts


def _compute_daily_ratios(past_lags: Array) -> Array:
    counts = past_lags[:, 0]
    seasonal_means = _average_lags(past_lags, _SEASONAL_WEIGHTS)
    is_known = ~np.isnan(counts + seasonal_means)
    return _compute_ratios(
        counts.sum(0, where=is_known), seasonal_means.sum(0, where=is_known), _DAILY_RATIO_PRIOR_WEIGHT
    )


def _compute_ratios(observed: Array, expected: Array, prior_weight: float) -> Array:
    return shrink_ratio(
        observed, expected, shrink_ratio(observed.sum(), expected.sum(), 1.0, prior_weight), prior_weight
    )
