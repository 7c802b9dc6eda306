"""The fallback forecast: a seasonal mean, scaled by the ratio of the previous interval to its own seasonal mean.

The default networks predict a multiplicative correction to it.
"""

import numpy as np

from curbcast.features.demand.inputs import DemandFeatures
from curbcast.features.demand.lags import DAYS_PER_WEEK, LAGS
from curbcast.features.demand.od_matrix import ORIGIN_SHIFT, Array, OdMatrix

LAG_DAYS = np.array([lag.days for lag in LAGS])
LAG_INTERVAL_OFFSETS = np.array([lag.intervals for lag in LAGS])
IS_PREVIOUS_INTERVAL = (LAG_DAYS == 0) & (LAG_INTERVAL_OFFSETS == 1)

# Prior weights, in requests, that shrink a pair's seasonal mean and ratio towards those of its zones...
_SEASONAL_MEAN_PRIOR_WEIGHT = 3.0
_RATIO_PRIOR_WEIGHT = 30.0
# ...and a zone's towards the city's.
_ZONE_PRIOR_WEIGHT = 20.0
# The exponent with which the previous interval's ratio persists into the forecast interval.
_RATIO_PERSISTENCE = 0.8


def compute_seasonal_weights(lag_days: Array) -> Array:
    """Return the weight in the seasonal mean of a count from each of `lag_days` earlier."""
    return np.select([lag_days >= DAYS_PER_WEEK, lag_days > 1, lag_days == 1], [1.0, 0.08, 0.4]).astype(np.float32)


_SEASONAL_WEIGHTS = compute_seasonal_weights(LAG_DAYS)


class SeasonalBaseline:
    """The fallback `forecast` for one interval, with the intermediate values that the networks use as inputs.

    Per-pair arrays are aligned with `features.history.pairs`. Per-zone arrays have two rows: requests from the zone,
    and requests to it.
    """

    def __init__(self, features: DemandFeatures) -> None:
        self.features = features
        self.lag_available = np.array([counts is not None for counts in features.lags])
        history = features.history
        self.origins = history.origins.astype(np.intp)
        self.dests = history.dests.astype(np.intp)
        # A dense lookup table saves a binary search per lag. Only the entries of `history.pairs` are ever read.
        self._index_by_pair_code = np.empty(len(features.zones) << ORIGIN_SHIFT, np.intp)
        self._index_by_pair_code[history.pairs] = np.arange(len(history))

        interval_count = np.float32(max(features.interval_count, 1))
        self.mean_rate = history.counts.astype(np.float32) / interval_count
        self.zone_mean_rate = self._stack_marginals((history,))[0] / interval_count
        self.zone_lags = self._stack_marginals(features.lags)

        weights = self._get_seasonal_weights(interval_offset=0)
        previous_weights = self._get_seasonal_weights(interval_offset=1)
        self.seasonal_mean, previous_zone_means = self._compute_seasonal_means(weights)
        self.previous_seasonal_mean = self.seasonal_mean
        if weights.any() and previous_weights.any():
            self.previous_seasonal_mean, previous_zone_means = self._compute_seasonal_means(previous_weights)

        self.previous_counts = self.previous_seasonal_mean
        self.forecast = self.seasonal_mean
        if self.lag_available[IS_PREVIOUS_INTERVAL].item():
            self.previous_counts = self.sum_weighted_lags(IS_PREVIOUS_INTERVAL)
            ratio = self._compute_previous_ratio(previous_zone_means)
            self.forecast = self.seasonal_mean * (ratio**_RATIO_PERSISTENCE if weights.any() else ratio)
        if features.collapsed_total is not None and self.forecast.sum() > features.collapsed_total:
            # The priors above would hold the forecast at several times the new level.
            self.forecast = self.forecast * (features.collapsed_total / self.forecast.sum())

    def sum_weighted_lags(self, weights: Array) -> Array:
        """Return each pair's sum of its available lags, with one of `weights` for each of `LAGS`."""
        sums = np.zeros(len(self.mean_rate), np.float32)
        for lag_index in np.flatnonzero(weights):
            if matrix := self.features.lags[lag_index]:
                indices = self._index_by_pair_code.take(matrix.pairs)
                np.add.at(sums, indices, matrix.counts.astype(np.float32) * weights[lag_index])
        return sums

    def find_pair_indices(self, pair_codes: Array) -> tuple[Array, Array]:
        """Return the index of each of `pair_codes` in the per-pair arrays, and a mask of the codes that were found."""
        history_codes = self.features.history.pairs
        if not len(history_codes):
            return np.zeros(len(pair_codes), np.intp), np.zeros(len(pair_codes), bool)
        indices = history_codes.searchsorted(pair_codes).clip(max=len(history_codes) - 1)
        return indices, history_codes[indices] == pair_codes

    def _stack_marginals(self, matrices: tuple[OdMatrix | None, ...]) -> Array:
        """Return one per-zone array for each of `matrices`, with zeros for None."""
        stacked = np.zeros((len(matrices), 2, len(self.features.zones)), np.float32)
        for marginals, matrix in zip(stacked, matrices, strict=True):
            if matrix:
                marginals[:, : matrix.marginals.shape[1]] = matrix.marginals
        return stacked

    def _get_seasonal_weights(self, interval_offset: int) -> Array:
        """Return the lag weights of the seasonal mean for `interval_offset` intervals before the forecast interval."""
        weights: Array = _SEASONAL_WEIGHTS * (self.lag_available & (interval_offset == LAG_INTERVAL_OFFSETS))
        return weights

    def _compute_seasonal_means(self, weights: Array) -> tuple[Array, Array]:
        """Return the per-pair and per-zone means of the lags under `weights`; the mean rates if all weights are 0."""
        total_weight = weights.sum()
        if not total_weight:
            return self.mean_rate, self.zone_mean_rate
        zone_sums = np.tensordot(weights, self.zone_lags, axes=1)
        city_ratio = (zone_sums.sum() + 1) / (total_weight * self.zone_mean_rate.sum() + 1)
        zone_ratios = shrink_ratio(zone_sums, total_weight * self.zone_mean_rate, city_ratio, _ZONE_PRIOR_WEIGHT)
        prior_mean = self.mean_rate * self._combine_zone_ratios(zone_ratios)
        pair_means = (
            prior_mean
            * (self.sum_weighted_lags(weights) + _SEASONAL_MEAN_PRIOR_WEIGHT)
            / (prior_mean * total_weight + _SEASONAL_MEAN_PRIOR_WEIGHT)
        )
        return pair_means, self.zone_mean_rate * zone_ratios

    def _compute_previous_ratio(self, previous_zone_means: Array) -> Array:
        """Return each pair's ratio of the previous interval's count to its seasonal mean, with shrinkage."""
        (zone_counts,) = self.zone_lags[IS_PREVIOUS_INTERVAL]
        city_ratio = shrink_ratio(zone_counts.sum(), previous_zone_means.sum(), 1.0, _ZONE_PRIOR_WEIGHT)
        zone_ratios = shrink_ratio(zone_counts, previous_zone_means, city_ratio, _ZONE_PRIOR_WEIGHT)
        prior_ratio = self._combine_zone_ratios(zone_ratios)
        return shrink_ratio(self.previous_counts, self.previous_seasonal_mean, prior_ratio, _RATIO_PRIOR_WEIGHT)

    def _combine_zone_ratios(self, zone_ratios: Array) -> Array:
        """Return each pair's geometric mean of its origin's outbound ratio and its destination's inbound ratio."""
        outbound, inbound = np.sqrt(zone_ratios)
        product: Array = outbound.take(self.origins) * inbound.take(self.dests)
        return product


def shrink_ratio(observed: Array, expected: Array, prior_ratio: Array | float, prior_weight: float) -> Array:
    """Return `observed / expected`, shrunk towards `prior_ratio` by `prior_weight` pseudo-requests."""
    ratio: Array = (observed + prior_weight * prior_ratio) / (expected + prior_weight)
    return ratio


def compute_seasonal_naive_baselines(baseline: SeasonalBaseline) -> dict[str, Array]:
    """Return the seasonal naive forecasts by name, omitting any for which `baseline` has no available lag."""
    is_same_time = baseline.lag_available & (LAG_INTERVAL_OFFSETS == 0)
    lag_masks = {
        "last week": is_same_time & (LAG_DAYS == DAYS_PER_WEEK),
        "four-week mean": is_same_time & (LAG_DAYS >= DAYS_PER_WEEK),
    }
    return {
        name: baseline.sum_weighted_lags(mask / np.float32(mask.sum()))
        for name, mask in lag_masks.items()
        if mask.any()
    }
