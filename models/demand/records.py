"""Converts a forecast into `OdDemand` records, one for each known origin."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from curbcast.features.demand.inputs import DemandForecast
from curbcast.features.demand.od_matrix import Array
from curbcast.models.demand.baseline import SeasonalBaseline
from curbcast.models.demand.horizon_intervals import HorizonForecast
from curbcast.schemas.predictions import DemandHorizon, OdDemand

MIN_PUBLISHED_DEMAND = 0.01
_PUBLISHED_DECIMALS = 3


def build_published_forecast(baseline: SeasonalBaseline, values: Array) -> DemandForecast:
    """Round `values`, which has one entry for each pair of `baseline`, and drop any below `MIN_PUBLISHED_DEMAND`."""
    indices = np.flatnonzero(values >= MIN_PUBLISHED_DEMAND)
    return DemandForecast(
        start=baseline.features.start,
        zones=baseline.features.zones,
        origins=baseline.origins[indices].astype(np.int16),
        dests=baseline.dests[indices].astype(np.int16),
        values=values[indices].astype(np.float64).round(_PUBLISHED_DECIMALS),
    )


def list_known_origins(baseline: SeasonalBaseline, file_zone_ids: Iterable[str]) -> list[str]:
    """Return the sorted union of `file_zone_ids` and the origins in the history of `baseline`."""
    outbound_rates, _ = baseline.zone_mean_rate
    history_origins = (baseline.features.zones[index] for index in np.flatnonzero(outbound_rates).tolist())
    return sorted({*file_zone_ids, *history_origins})


def iter_records(
    forecast: DemandForecast,
    horizons: Mapping[int, HorizonForecast],
    origin_ids: list[str],
    model_id: str,
    interval_s: int,
) -> Iterator[OdDemand]:
    """Yield a record of `forecast`, and of `horizons` by interval start, for each of `origin_ids`.

    An origin without a pair has an empty `demand`.
    """
    # Shaped (zones, horizons, 3).
    horizon_values = np.array([horizon[:3] for horizon in horizons.values()], np.float64).transpose(2, 0, 1)
    values_by_origin = dict(zip(forecast.zones, np.nan_to_num(horizon_values).round(_PUBLISHED_DECIMALS), strict=True))
    no_values = np.zeros((len(horizons), 3))
    zone_ids = np.array(forecast.zones, object)
    offsets = forecast.origins.searchsorted(np.arange(len(zone_ids) + 1)).tolist()
    rows_by_origin = {
        zone_id: slice(offsets[index], offsets[index + 1]) for index, zone_id in enumerate(forecast.zones)
    }
    for origin_id in origin_ids:
        rows = rows_by_origin.get(origin_id, slice(0))
        dest_ids = zone_ids[forecast.dests[rows]].tolist()
        yield OdDemand(
            id=f"demand:{forecast.start}:{origin_id}",
            model=model_id,
            interval_start=forecast.start,
            interval_s=interval_s,
            origin_zone=origin_id,
            demand=dict(zip(dest_ids, forecast.values[rows].tolist(), strict=True)),
            horizons=[
                DemandHorizon(start, *values)
                for start, values in zip(horizons, values_by_origin.get(origin_id, no_values).tolist(), strict=True)
            ],
        )
