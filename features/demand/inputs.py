"""The values that the demand operators exchange with the `od-demand` task."""

from dataclasses import dataclass

from curbcast.features.demand.od_matrix import Array, OdMatrix
from curbcast.features.demand.outbound_history import OutboundHistory
from curbcast.features.operator import ScoringEvent

# A forecast awaits its label for this many intervals, since a collapse is first taken for an outage.
MAX_PENDING_FORECASTS = 12


@dataclass(frozen=True)
class DemandFeatures:
    """A point-in-time snapshot at `start`, the start of the interval to forecast. It shares the counters' arrays."""

    start: int
    # Zone ids by zone index, with "" at an unused index.
    zones: tuple[str, ...]
    # One matrix for each of `LAGS`, or None if that interval's counts are unavailable.
    lags: tuple[OdMatrix | None, ...]
    # The sum of all the retained closed intervals, and their number.
    history: OdMatrix
    interval_count: int
    # While demand has collapsed, the city's expected requests at the new level; otherwise None.
    collapsed_total: float | None = None
    # For the totals of later intervals. Training does not use it.
    outbound_history: OutboundHistory | None = None


@dataclass(frozen=True)
class DemandLabel:
    """The counts of the interval at `start` when it closed. An outage has no label."""

    start: int
    zones: tuple[str, ...]
    counts: OdMatrix


@dataclass(frozen=True)
class DemandForecast:
    """Each pair's expected requests in `values`. `origins` is sorted; it and `dests` index `zones`."""

    start: int
    zones: tuple[str, ...]
    origins: Array
    dests: Array
    values: Array


type DemandEvent = ScoringEvent[DemandFeatures, DemandLabel]
