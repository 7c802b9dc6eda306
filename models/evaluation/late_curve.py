"""The probability of missing a deadline, as a learned function of the deadline's position in the prediction interval.

The function is piecewise linear in log-odds, with evenly spaced knots from the position -3 to 3. Each label moves its
two nearest knots (online logistic regression). The knots always decrease, and agree with an 80% prediction interval.
"""

from math import exp, log, log2

import numpy as np
from numpy.typing import NDArray

# At the interval's ends the probability starts at 90% and 10%. The upper tail of a duration is the heavier one.
INITIAL_LOG_ODDS = (6.5, 5.3, 4.2, 3.1, log(9), 1.1, 0.0, -1.1, -log(9), -2.9, -3.6, -4.4, -5.2)
KNOT_COUNT = len(INITIAL_LOG_ODDS)
# A knot's precision is the sum of p * (1 - p) over its labels, and its step size is the inverse of that.
INITIAL_PRECISION = 3.0

_KNOTS_PER_UNIT = 2
# The knots at the estimate, and at the interval's ends.
_ESTIMATE_KNOT = KNOT_COUNT // 2
_LOW_KNOT = _ESTIMATE_KNOT - _KNOTS_PER_UNIT
_HIGH_KNOT = _ESTIMATE_KNOT + _KNOTS_PER_UNIT
# At most 20% of the durations are outside the interval, on either side.
_MIN_INTERVAL_LOG_ODDS = log(4)
_MAX_LOG_ODDS = 9.0
# The decrease of the log-odds for each unit of position beyond the outer knots.
_TAIL_SLOPE = 1.5
# Bounding the precision makes a knot follow change. It remembers about 200 labels at a probability of 50%.
_MAX_PRECISION = 50.0
_PRECISION_PER_OUTSTANDING_LABEL = 0.1

type Knots = NDArray[np.float64]


def compute_deadline_position(deadline_s: float, eta_s: float, lower_width_s: float, upper_width_s: float) -> float:
    """Return 0 for a `deadline_s` at `eta_s`, and -1 or 1 at an end of the interval. Further out it is logarithmic.

    The interval extends `lower_width_s` below `eta_s` and `upper_width_s` above it.
    """
    position = (deadline_s - eta_s) / (upper_width_s if deadline_s > eta_s else lower_width_s)
    if position > 1:
        return 1 + log2(position)
    return -1 - log2(-position) if position < -1 else position


def compute_late_probability(log_odds: Knots, position: float) -> float:
    """Return the probability of missing a deadline at `position`, from the `log_odds` at the knots."""
    knot, fraction = _find_segment(position)
    value = log_odds[knot] + fraction * (log_odds[knot + 1] - log_odds[knot])
    value -= _TAIL_SLOPE * (position - (knot + fraction - _ESTIMATE_KNOT) / _KNOTS_PER_UNIT)
    return 1 / (1 + exp(-value))


def update_late_curve(
    log_odds: Knots, precisions: Knots, position: float, is_late: bool, weight: int, mean_label_delay: float
) -> None:
    """Adapt `log_odds` and `precisions` to the outcome `is_late` of `weight` predictions with a deadline at `position`.

    `mean_label_delay` is the number of predictions that are made between a prediction and its label.
    """
    probability = compute_late_probability(log_odds, position)
    residual = (1.0 if is_late else 0.0) - probability
    # Punctual outcomes are labelled first. With many labels outstanding, large steps would learn from them alone.
    min_precision = max(_PRECISION_PER_OUTSTANDING_LABEL * mean_label_delay, weight)
    first_knot, fraction = _find_segment(position)
    for knot in range(first_knot, first_knot + 2):
        knot_weight = weight * (1 - fraction if knot == first_knot else fraction)
        precisions[knot] = min(precisions[knot] + knot_weight * probability * (1 - probability), _MAX_PRECISION)
        log_odds[knot] += knot_weight * residual / max(precisions[knot], min_precision)
    _constrain_knots(log_odds)


def _find_segment(position: float) -> tuple[int, float]:
    """Return the knot that starts the segment nearest to `position`, and the fraction of that segment before it."""
    offset = min(max(position * _KNOTS_PER_UNIT + _ESTIMATE_KNOT, 0.0), KNOT_COUNT - 1.0)
    knot = min(int(offset), KNOT_COUNT - 2)
    return knot, offset - knot


def _constrain_knots(log_odds: Knots) -> None:
    log_odds[_LOW_KNOT] = min(max(log_odds[_LOW_KNOT], _MIN_INTERVAL_LOG_ODDS), _MAX_LOG_ODDS)
    log_odds[_HIGH_KNOT] = max(min(log_odds[_HIGH_KNOT], -_MIN_INTERVAL_LOG_ODDS), -_MAX_LOG_ODDS)
    for knot in range(_LOW_KNOT + 1, _HIGH_KNOT):
        log_odds[knot] = min(max(log_odds[knot], log_odds[_HIGH_KNOT]), log_odds[knot - 1])
    for distance in range(1, _LOW_KNOT + 1):
        knot = _LOW_KNOT - distance
        log_odds[knot] = min(max(log_odds[knot], log_odds[knot + 1]), _MAX_LOG_ODDS)
        knot = _HIGH_KNOT + distance
        log_odds[knot] = max(min(log_odds[knot], log_odds[knot - 1]), -_MAX_LOG_ODDS)
