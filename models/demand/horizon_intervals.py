"""The 80% prediction intervals of the origins' totals, calibrated online for each horizon and size of total."""

from typing import NamedTuple

import numpy as np
from msgspec import Struct

from curbcast.features.context import ProcessingContext
from curbcast.features.demand.inputs import DemandLabel
from curbcast.features.demand.od_matrix import Array
from curbcast.schemas.settings import DAY

_MISS_RATE = 0.2
# A count's square root, after adding this, has a standard deviation of 0.5 under a Poisson distribution.
_ANSCOMBE_OFFSET = 0.375
_NORMAL_QUANTILE = 1.28
# Beyond Poisson noise, the error is about this fraction of the total.
_RELATIVE_ERROR = 0.12
# The totals that separate the groups with a multiplier of their own.
_GROUP_EDGES = np.array([1, 4, 16, 64, 256])
_LEARNING_RATE = 0.25
# A group with this many origins takes half of the full step.
_HALF_STEP_ORIGIN_COUNT = 10
# Counts are integers, so the smallest totals are covered too often by any interval that contains them.
_LOG_MULTIPLIER_BOUNDS = (-1.0, 3.0)
# A forecast is at most a day ahead, and its label may first be taken for an outage.
_PENDING_TTL_MS = 2 * DAY

type _LogMultipliers = tuple[float, ...]


class PendingTotals(Struct, array_like=True, frozen=True, gc=False):
    """One horizon's forecast for the interval at `start`. `values` is a float32 `HorizonForecast`."""

    start: int
    values: bytes


class HorizonForecast(NamedTuple):
    """One value for each zone index. `four_week_mean` is NaN without that history."""

    total: Array
    low: Array
    high: Array
    four_week_mean: Array


class LabelledHorizon(NamedTuple):
    """A `forecast` from `horizon_index` intervals earlier, and the `counts`, for the zones that had a record."""

    horizon_index: int
    forecast: HorizonForecast
    counts: Array


class HorizonCalibrator:
    """Holds each forecast until its interval closes. A miss widens later intervals, and a hit narrows them."""

    def __init__(self, context: ProcessingContext) -> None:
        self._horizon = context.settings.demand_horizon
        # By horizon index.
        self._log_multipliers = context.tables.create_table("demand-multipliers", tuple[float, ...])
        # By `<interval start>:<horizon index>`.
        self._pending = context.tables.create_table("demand-horizons", PendingTotals)

    def add_forecast(self, start: int, index: int, totals: Array, four_week_means: Array) -> HorizonForecast:
        """Return `totals` for the interval at `start`, `index` intervals ahead, with their prediction intervals.

        A zone whose total is NaN has no record, and is not evaluated.
        """
        multipliers = np.exp(self._get_log_multipliers(index))[np.digitize(totals, _GROUP_EDGES)]
        half_widths = multipliers * _NORMAL_QUANTILE * np.sqrt(1 + _RELATIVE_ERROR**2 * totals) / 2
        roots = np.sqrt(totals + _ANSCOMBE_OFFSET)
        low = ((roots - half_widths).clip(0) ** 2 - _ANSCOMBE_OFFSET).clip(0)
        forecast = HorizonForecast(totals, low, (roots + half_widths) ** 2 - _ANSCOMBE_OFFSET, four_week_means)
        self._pending.put_row(f"{start}:{index}", PendingTotals(start, np.array(forecast, "<f4").tobytes()))
        return forecast

    def expire_forecasts(self, start: int) -> None:
        """Remove the forecasts that got no label by the interval at `start`. The watermark may be far ahead of that."""
        for key in [key for key, pending in self._pending.items() if pending.start < start - _PENDING_TTL_MS]:
            self._pending.remove_row(key)

    def apply_label(self, label: DemandLabel) -> list[LabelledHorizon]:
        """Update the multipliers with `label`, and return the forecasts for its interval."""
        labelled_horizons = []
        for index in range(self._horizon):
            if (pending := self._pending.remove_row(f"{label.start}:{index}")) is None:
                continue
            values = np.frombuffer(pending.values, "<f4").reshape(len(HorizonForecast._fields), -1)
            zone_count = values.shape[1]
            counts = np.pad(label.counts.marginals[0], (0, zone_count))[:zone_count]
            has_record = ~np.isnan(values[0])
            labelled = LabelledHorizon(index, HorizonForecast(*values[:, has_record]), counts[has_record])
            self._update_multipliers(labelled)
            labelled_horizons.append(labelled)
        return labelled_horizons

    def _get_log_multipliers(self, index: int) -> _LogMultipliers:
        return self._log_multipliers.get(str(index), (0.0,) * (len(_GROUP_EDGES) + 1))

    def _update_multipliers(self, labelled: LabelledHorizon) -> None:
        index, forecast, counts = labelled
        groups = np.digitize(forecast.total, _GROUP_EDGES)
        is_missed = (counts < forecast.low) | (counts > forecast.high)
        excess_miss_counts = np.bincount(groups, is_missed - _MISS_RATE, len(_GROUP_EDGES) + 1)
        origin_counts = np.bincount(groups, minlength=len(_GROUP_EDGES) + 1)
        steps = _LEARNING_RATE * excess_miss_counts / (origin_counts + _HALF_STEP_ORIGIN_COUNT)
        log_multipliers = np.clip(self._get_log_multipliers(index) + steps, *_LOG_MULTIPLIER_BOUNDS)
        self._log_multipliers.put_row(str(index), tuple(log_multipliers.tolist()))
