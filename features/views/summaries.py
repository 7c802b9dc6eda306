"""The mergeable values in a cell: summary statistics and histogram bins. Kernels call these functions."""

from typing import Any

import numpy as np

# The values of `SUMMARY_FIELDS`.
type Summary = tuple[float, float, float, float, float, float, float]

EMPTY_SUMMARY: Summary = (0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0)

# A bin is a value rounded to 6 significant bits, which is within 1.6%. Magnitudes are limited to 2**-32 to 2**64.
_DROPPED_BITS = 47
_BINS_PER_OCTAVE = 32
_MIN_MAGNITUDE_INDEX = (1023 - 32) * _BINS_PER_OCTAVE
_ZERO_BIN = 96 * _BINS_PER_OCTAVE
BIN_COUNT = 2 * _ZERO_BIN + 1


def get_summary(row: Any) -> Summary:
    """Return the summary fields of the cell, series or record `row`."""
    return row["count"], row["last_ts"], row["last"], row["sum"], row["min"], row["max"], row["squared_deviations"]


def set_summary(row: Any, summary: Summary) -> None:
    """Write `summary` to the fields of `row`."""
    row["count"] = summary[0]
    row["last_ts"] = summary[1]
    row["last"] = summary[2]
    row["sum"] = summary[3]
    row["min"] = summary[4]
    row["max"] = summary[5]
    row["squared_deviations"] = summary[6]


def merge_summaries(left: Summary, right: Summary) -> Summary:
    """Return the summary of both. `right` wins a tie for the last value.

    A negative count in `right` retracts its values. That leaves the extremes and the last value as they are.
    """
    left_count, last_ts, last, left_sum, minimum, maximum, left_deviations = left
    right_count, right_ts, right_last, right_sum, right_min, right_max, right_deviations = right
    count = left_count + right_count
    if count <= 0:
        return EMPTY_SUMMARY
    if left_count == 0:
        return right
    if right_count == 0:
        return left
    if right_count > 0:
        minimum = min(minimum, right_min)
        maximum = max(maximum, right_max)
        if right_ts >= last_ts:
            last_ts = right_ts
            last = right_last
    # Chan's formula, which does not lose precision when the mean is large.
    difference = right_sum / right_count - left_sum / left_count
    deviations = left_deviations + right_deviations + difference * difference * left_count * right_count / count
    return count, last_ts, last, left_sum + right_sum, minimum, maximum, max(deviations, 0.0) if count > 1 else 0.0


def get_float_bits(value: float) -> int:
    """Return the representation of `value` as an integer. Both zeros give 0."""
    return int(np.float64(value + 0.0).view(np.int64))


def compute_bin(value: float) -> int:
    """Return the bin of `value`, below `BIN_COUNT`. Bins are in the order of their values."""
    magnitude_index = (get_float_bits(abs(value)) + (1 << (_DROPPED_BITS - 1))) >> _DROPPED_BITS
    offset = min(max(magnitude_index - _MIN_MAGNITUDE_INDEX, 0), _ZERO_BIN)
    return _ZERO_BIN - offset if value < 0 else _ZERO_BIN + offset


def compute_bin_value(bin_index: int) -> float:
    """Return the value that represents `bin_index`."""
    if bin_index == _ZERO_BIN:
        return 0.0
    magnitude = float(np.int64((abs(bin_index - _ZERO_BIN) + _MIN_MAGNITUDE_INDEX) << _DROPPED_BITS).view(np.float64))
    return -magnitude if bin_index < _ZERO_BIN else magnitude
