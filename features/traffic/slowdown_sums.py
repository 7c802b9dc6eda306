"""The rows and kernels of trip slowdowns: exponentially decayed sums of log(duration / baseline)."""

from math import exp, log, nan
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from curbcast.features.state.array_table import RowLayout
from curbcast.schemas.kernels import ArrayType, kernel
from curbcast.schemas.settings import DAY, HOUR, MINUTE

# The time constant of the decay for each window of a row. The last is the long term.
CITYWIDE_DECAYS_MS = (15 * MINUTE, HOUR, 6 * HOUR, 7 * DAY)
CELL_DECAYS_MS = (HOUR, 7 * DAY)
_CITYWIDE_15M, _CITYWIDE_1H, _CITYWIDE_6H, _CITYWIDE_LONG_TERM = range(len(CITYWIDE_DECAYS_MS))
_CELL_1H, _CELL_LONG_TERM = range(len(CELL_DECAYS_MS))

# The number of trips and the sum of their log ratios, decayed to the last completion: the row's `updated_at_ms`.
_WINDOW_DTYPE = np.dtype([("count", "<f8"), ("total", "<f8")])
CITYWIDE_LAYOUT = RowLayout([("windows", (_WINDOW_DTYPE, len(CITYWIDE_DECAYS_MS)), 0)])
# For the trips that start or end in one cell. Their log ratios are relative to the city's last hour.
CELL_LAYOUT = RowLayout([("windows", (_WINDOW_DTYPE, len(CELL_DECAYS_MS)), 0)])
NO_SLOT = -1

# A window's mean is shrunk towards that of the next longer window with the weight of this many trips.
_PRIOR_WEIGHT = 5.0
# One trip counts as at most three times slower or faster than the long-term mean.
_MAX_LOG_DEVIATION = log(3)

type CitywideRows = Annotated[NDArray[np.void], ArrayType(CITYWIDE_LAYOUT.dtype)]
type CellRows = Annotated[NDArray[np.void], ArrayType(CELL_LAYOUT.dtype)]


@kernel
def compute_slowdowns(
    citywide_rows: CitywideRows,
    cell_rows: CellRows,
    distance_slot: int,
    router_slot: int,
    origin_slot: int,
    dest_slot: int,
    ts: int,
    has_route: bool,
) -> tuple[float, ...]:
    """Return the values that `TrafficFeatures.get_trip_slowdowns` describes. Each slot may be `NO_SLOT`."""
    distance_values = _compute_citywide_slowdowns(citywide_rows, distance_slot, ts)
    router_values = (nan, nan, nan, nan, nan)
    if has_route:
        router_values = _compute_citywide_slowdowns(citywide_rows, router_slot, ts)
    origin_values = _compute_cell_slowdowns(cell_rows, origin_slot, ts)
    return distance_values + router_values + origin_values + _compute_cell_slowdowns(cell_rows, dest_slot, ts)


@kernel
def add_trip(
    citywide_rows: CitywideRows,
    cell_rows: CellRows,
    distance_slot: int,
    router_slot: int,
    origin_slot: int,
    dest_slot: int,
    ts: int,
    distance_log_ratio: float,
    router_log_ratio: float,
) -> None:
    """Add a trip that ended at `ts`. `router_log_ratio` is ignored if `router_slot` is `NO_SLOT`."""
    if router_slot != NO_SLOT:
        _add_citywide_trip(citywide_rows[router_slot], ts, router_log_ratio)
    residual = _add_citywide_trip(citywide_rows[distance_slot], ts, distance_log_ratio)
    _add_to_windows(cell_rows[origin_slot], CELL_DECAYS_MS, ts, residual)
    if dest_slot != origin_slot:
        _add_to_windows(cell_rows[dest_slot], CELL_DECAYS_MS, ts, residual)


def _compute_citywide_slowdowns(rows: CitywideRows, slot: int, ts: int) -> tuple[float, float, float, float, float]:
    if slot == NO_SLOT:
        return 0.0, 0.0, 0.0, 0.0, 0.0
    windows = rows[slot]["windows"]
    age_ms = max(ts - rows[slot]["updated_at_ms"], 0)
    decay_6h = exp(-age_ms / CITYWIDE_DECAYS_MS[_CITYWIDE_6H])
    long_term_slowdown = _shrink_mean(windows[_CITYWIDE_LONG_TERM], 1.0, 0.0)
    slowdown_6h = _shrink_mean(windows[_CITYWIDE_6H], decay_6h, long_term_slowdown)
    slowdown_1h = _shrink_mean(windows[_CITYWIDE_1H], exp(-age_ms / CITYWIDE_DECAYS_MS[_CITYWIDE_1H]), slowdown_6h)
    slowdown_15m = _shrink_mean(windows[_CITYWIDE_15M], exp(-age_ms / CITYWIDE_DECAYS_MS[_CITYWIDE_15M]), slowdown_1h)
    evidence = 1 - _PRIOR_WEIGHT / (windows[_CITYWIDE_6H]["count"] * decay_6h + _PRIOR_WEIGHT)
    return slowdown_15m, slowdown_1h, slowdown_6h, long_term_slowdown, evidence


def _compute_cell_slowdowns(rows: CellRows, slot: int, ts: int) -> tuple[float, float]:
    if slot == NO_SLOT:
        return 0.0, 0.0
    windows = rows[slot]["windows"]
    decay = exp(-max(ts - rows[slot]["updated_at_ms"], 0) / CELL_DECAYS_MS[_CELL_1H])
    long_term_slowdown = _shrink_mean(windows[_CELL_LONG_TERM], 1.0, 0.0)
    count_1h = windows[_CELL_1H]["count"]
    excess_total = windows[_CELL_1H]["total"] - count_1h * long_term_slowdown
    return excess_total * decay / (count_1h * decay + _PRIOR_WEIGHT), long_term_slowdown


def _add_citywide_trip(row: Any, ts: int, log_ratio: float) -> float:
    """Add a trip that ended at `ts`, and return its clipped `log_ratio` minus the last hour's mean."""
    long_term_slowdown = _shrink_mean(row["windows"][_CITYWIDE_LONG_TERM], 1.0, 0.0)
    slowdown_1h = _shrink_mean(row["windows"][_CITYWIDE_1H], 1.0, long_term_slowdown)
    log_ratio = min(max(log_ratio, long_term_slowdown - _MAX_LOG_DEVIATION), long_term_slowdown + _MAX_LOG_DEVIATION)
    _add_to_windows(row, CITYWIDE_DECAYS_MS, ts, log_ratio)
    return log_ratio - slowdown_1h


def _add_to_windows(row: Any, decays_ms: tuple[int, ...], ts: int, value: float) -> None:
    """Add `value` at `ts` to each window of `row`. The older side decays, so a late trip counts as if on time."""
    elapsed_ms = ts - row["updated_at_ms"]
    for index in range(len(decays_ms)):
        decay = exp(-abs(elapsed_ms) / decays_ms[index])
        window_weight = decay if elapsed_ms >= 0 else 1.0
        trip_weight = 1.0 if elapsed_ms >= 0 else decay
        window = row["windows"][index]
        window["count"] = window["count"] * window_weight + trip_weight
        window["total"] = window["total"] * window_weight + value * trip_weight
    row["updated_at_ms"] = max(ts, row["updated_at_ms"])
    row["is_dirty"] = True


def _shrink_mean(window: Any, decay: float, prior_mean: float) -> float:
    mean: float = (window["total"] * decay + prior_mean * _PRIOR_WEIGHT) / (window["count"] * decay + _PRIOR_WEIGHT)
    return mean
