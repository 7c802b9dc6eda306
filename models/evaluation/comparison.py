"""Compares the losses of two model versions on the same requests."""

from collections.abc import Iterable
from math import inf, sqrt

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from curbcast.schemas.accuracy import MODEL_SOURCE, PUBLISHED_SOURCE, ErrorAccumulator, HourlyErrors

# A difference of more than this many standard errors is measurable.
_MIN_STANDARD_ERRORS = 2.0
# Neighbouring requests have correlated errors, so the standard error comes from the means of consecutive blocks.
_BLOCK_COUNT = 20
_MIN_HOUR_COUNT = 6
_MIN_LIVE_LABEL_COUNT = 100
# The kind of live metrics whose number depends on `refresh`, and not on the number of labels.
_UPDATE_KIND = "update"


class Comparison(Struct, frozen=True):
    """The mean `measure` of a version and of `rival_id` on the same `row_count` rows, with lower being better."""

    rival_id: str
    measure: str
    row_count: int
    loss: float
    rival_loss: float
    # Of the difference between the two losses.
    standard_error: float

    @property
    def is_measurably_worse(self) -> bool:
        return self.loss - self.rival_loss > _MIN_STANDARD_ERRORS * self.standard_error

    def describe(self) -> str:
        """Return the figures as a clause."""
        return (
            f"{self.measure} {self.loss:.4g} against {self.rival_loss:.4g} for {self.rival_id}"
            f" ({self.row_count:,} rows, standard error {self.standard_error:.2g})"
        )


def compare_losses(
    rival_id: str, measure: str, losses: NDArray[np.floating], rival_losses: NDArray[np.floating]
) -> Comparison:
    """Compare `losses` with `rival_losses`, which have one value for each row, in time order."""
    differences = losses.astype(np.float64) - rival_losses
    block_means = [block.mean() for block in np.array_split(differences, min(_BLOCK_COUNT, len(differences)))]
    standard_error = float(np.std(block_means, ddof=1)) / sqrt(len(block_means))
    return Comparison(rival_id, measure, len(losses), float(losses.mean()), float(rival_losses.mean()), standard_error)


def compare_live_errors(
    rows: Iterable[HourlyErrors], shadow_id: str, active_id: str, by_reward: bool
) -> Comparison | None:
    """Compare `shadow_id` with `active_id` in the hours of `rows` in which both ran. None if they are too few.

    An ETA is judged by its absolute error. Any other prediction is judged by its squared error, or `by_reward`.
    """
    sources_by_key = {(row.version, row.shard, row.start, row.kind): row.sources for row in rows}
    shadow_total = ErrorAccumulator()
    rival_total = ErrorAccumulator()
    # By hour: the number of labels, and the summed losses of the shadow and of its rival.
    sums_by_hour: dict[int, NDArray[np.float64]] = {}
    is_eta = False
    for (version, shard, start, kind), sources in sources_by_key.items():
        shadow = sources.get(MODEL_SOURCE)
        active = sources_by_key.get((active_id, shard, start, kind), {}).get(MODEL_SOURCE)
        if version != shadow_id or kind == _UPDATE_KIND or shadow is None or active is None:
            continue
        rival = sources.get(PUBLISHED_SOURCE, active)
        if not shadow.n or rival.n != shadow.n:
            continue
        is_eta = PUBLISHED_SOURCE in sources
        losses = [_get_summed_loss(sums, is_eta, by_reward) for sums in (shadow, rival)]
        sums_by_hour[start] = sums_by_hour.get(start, np.zeros(3)) + np.array([shadow.n, *losses])
        shadow_total.add_accumulator(shadow)
        rival_total.add_accumulator(rival)
    if shadow_total.n < _MIN_LIVE_LABEL_COUNT:
        return None
    label_counts, losses_by_hour, rival_losses_by_hour = np.array(list(sums_by_hour.values())).T
    loss = float(losses_by_hour.sum()) / shadow_total.n
    rival_loss = float(rival_losses_by_hour.sum()) / shadow_total.n
    standard_error = inf
    if is_eta:
        # An upper bound for independent requests, since it ignores that both versions err on the same ones.
        variance = sum(max(total.rmse**2 - total.mae**2, 0) for total in (shadow_total, rival_total))
        standard_error = sqrt(variance / shadow_total.n)
    if (hour_count := len(sums_by_hour)) >= _MIN_HOUR_COUNT:
        residuals = losses_by_hour - rival_losses_by_hour - (loss - rival_loss) * label_counts
        standard_error = sqrt(float(residuals @ residuals) * hour_count / (hour_count - 1)) / shadow_total.n
    if standard_error == inf:
        return None
    measure = "MAE (s)" if is_eta else "negative reward" if by_reward else "mean squared error"
    return Comparison(active_id, measure, round(shadow_total.n), loss, rival_loss, standard_error)


def _get_summed_loss(sums: ErrorAccumulator, is_eta: bool, by_reward: bool) -> float:
    if is_eta:
        return sums.absolute
    return -sums.reward if by_reward else sums.squared
