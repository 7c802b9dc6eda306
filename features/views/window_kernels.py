"""The kernel that reads windows. Each series caches its last read, so most reads visit only the newest cell."""

from math import ceil, floor, isnan, nan, sqrt
from typing import Any

from curbcast.features.views.cell_index import find_slot
from curbcast.features.views.cell_kernels import compute_series_id
from curbcast.features.views.cell_layout import (
    DISTINCT,
    HISTOGRAM,
    NO_SLOT,
    Accumulators,
    Cells,
    Reads,
    SeriesRows,
)
from curbcast.features.views.summaries import (
    BIN_COUNT,
    EMPTY_SUMMARY,
    Summary,
    compute_bin_value,
    get_summary,
    merge_summaries,
    set_summary,
)
from curbcast.schemas.kernels import Float64Array, Float64Matrix, Int32Array, Int64Array, kernel

# A read's `function` indexes this. `series_slot` is the slot of the key's series, or `NO_SLOT`.
FUNCTIONS = ("count", "distinct_count", "sum", "mean", "min", "max", "std", "last", "quantile", "series_slot")
_COUNT, _DISTINCT_COUNT, _SUM, _MEAN, _MIN, _MAX, _STD, _LAST, _QUANTILE, _SERIES_SLOT = range(len(FUNCTIONS))


@kernel
def read_windows(
    accumulators: Accumulators,
    series: SeriesRows,
    series_buckets: Int32Array,
    cells: Cells,
    histogram: Float64Array,
    reads: Reads,
    keys: Float64Matrix,
    timestamps: Int64Array,
    includes_later_steps: bool,
    values: Float64Matrix,
) -> None:
    """For each row of `keys`, write the results of `reads` to that row of `values`.

    A row's windows are those at its one of `timestamps`, and end with that step unless `includes_later_steps`.
    `histogram` has `BIN_COUNT` zeros.
    """
    for key_index in range(len(keys)):
        ts = timestamps[key_index]
        read_key_windows(
            accumulators,
            series,
            series_buckets,
            cells,
            histogram,
            reads,
            keys[key_index],
            ts,
            includes_later_steps,
            values[key_index],
        )


def read_key_windows(
    accumulators: Accumulators,
    series: SeriesRows,
    series_buckets: Int32Array,
    cells: Cells,
    histogram: Float64Array,
    reads: Reads,
    keys: Float64Array,
    ts: int,
    includes_later_steps: bool,
    values: Float64Array,
) -> None:
    """In a kernel: write the results of `reads` for one row of `keys` at `ts` to `values`."""
    # Adjacent reads of one accumulator share its series and its summary.
    previous_accumulator = -1
    slot = NO_SLOT
    summary = EMPTY_SUMMARY
    value = 0.0
    for index in range(len(reads)):
        read = reads[index]
        key = keys[read["key_column"]]
        if isnan(key):
            values[index] = nan
            continue
        accumulator = accumulators[read["accumulator"]]
        kind = accumulator["kind"]
        if read["accumulator"] != previous_accumulator:
            previous_accumulator = read["accumulator"]
            slot = find_slot(series, series_buckets, compute_series_id(accumulator, key))
            summary = EMPTY_SUMMARY
            if slot != NO_SLOT:
                row = series[slot]
                start_step = (ts - accumulator["window_ms"]) // accumulator["step_ms"]
                end_step = cells[row["newest"]]["step"]
                if not includes_later_steps and end_step * accumulator["step_ms"] > ts:
                    end_step = ts // accumulator["step_ms"]
                if kind == DISTINCT:
                    value = _count_distinct(row, cells, start_step)
                elif kind == HISTOGRAM:
                    value = _read_quantile(row, cells, start_step, end_step, accumulator["q"], histogram)
                else:
                    summary = _read_summary(row, cells, start_step, end_step)
        if read["function"] == _SERIES_SLOT:
            values[index] = slot
        elif slot != NO_SLOT and kind in (DISTINCT, HISTOGRAM):
            values[index] = value
        else:
            values[index] = _apply_function(read["function"], summary)


def _apply_function(function: int, summary: Summary) -> float:
    count, _, last, total, minimum, maximum, squared_deviations = summary
    if function == _SUM:
        return total
    if function <= _DISTINCT_COUNT:
        return count
    if count == 0:
        return nan
    if function == _MEAN:
        return total / count
    if function == _STD:
        return sqrt(squared_deviations / count)
    if function == _LAST:
        return last
    return minimum if function == _MIN else maximum


def _read_summary(row: Any, cells: Cells, start_step: int, end_step: int) -> Summary:
    """The cache omits `end_step`, so that rounding does not depend on when it was filled."""
    newest_summary = EMPTY_SUMMARY
    slot = row["newest"]
    while slot != NO_SLOT and cells[slot]["step"] >= end_step:
        if cells[slot]["step"] == end_step >= start_step:
            newest_summary = merge_summaries(get_summary(cells[slot]), newest_summary)
        slot = cells[slot]["older"]
    if row["cached_start"] != start_step or row["cached_end"] != end_step:
        summary = EMPTY_SUMMARY
        while slot != NO_SLOT and cells[slot]["step"] >= start_step:
            summary = merge_summaries(get_summary(cells[slot]), summary)
            slot = cells[slot]["older"]
        set_summary(row, summary)
        row["cached_start"] = start_step
        row["cached_end"] = end_step
    return merge_summaries(get_summary(row), newest_summary)


def _count_distinct(row: Any, cells: Cells, start_step: int) -> float:
    """A value has only its latest step, so the window has no end."""
    if row["cached_start"] != start_step:
        row["cached_start"] = start_step
        row["count"] = 0.0
        slot = row["newest"]
        while slot != NO_SLOT and cells[slot]["step"] >= start_step:
            row["count"] += cells[slot]["count"]
            slot = cells[slot]["older"]
    return float(row["count"])


def _read_quantile(row: Any, cells: Cells, start_step: int, end_step: int, q: float, histogram: Float64Array) -> float:
    """Interpolate linearly between the two nearest ranks. The cache serves for as long as both are in its bin."""
    if row["cached_start"] == start_step and row["cached_end"] == end_step and row["count"]:
        rank = q * (row["count"] - 1)
        if row["count_below_bin"] <= rank <= row["count_below_bin"] + row["count_in_bin"] - 1:
            return compute_bin_value(row["bin"])
    count = 0.0
    min_bin = BIN_COUNT
    max_bin = -1
    slot = row["newest"]
    while slot != NO_SLOT and cells[slot]["step"] >= start_step:
        cell = cells[slot]
        if cell["step"] <= end_step:
            histogram[cell["item"]] += cell["count"]
            count += cell["count"]
            min_bin = min(min_bin, cell["item"])
            max_bin = max(max_bin, cell["item"])
        slot = cell["older"]
    row["cached_start"] = start_step
    row["cached_end"] = end_step
    row["count"] = count
    row["count_in_bin"] = 0.0
    rank = q * (count - 1)
    lower_rank = floor(rank)
    upper_rank = ceil(rank)
    lower_value = nan
    upper_value = nan
    count_below = 0.0
    for bin_index in range(min_bin, max_bin + 1):
        count_in_bin = histogram[bin_index]
        if count_in_bin > 0:
            histogram[bin_index] = 0.0
            if count_below <= lower_rank:
                lower_value = compute_bin_value(bin_index)
                row["bin"] = bin_index
                row["count_below_bin"] = count_below
                row["count_in_bin"] = count_in_bin
            if count_below <= upper_rank:
                upper_value = compute_bin_value(bin_index)
            count_below += count_in_bin
    return lower_value + (upper_value - lower_value) * (rank - lower_rank)
