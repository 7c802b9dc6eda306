"""Requests a demand forecast as each interval opens, and publishes the results to the online store."""

from collections.abc import Sequence
from typing import override

from curbcast.features.context import ProcessingContext
from curbcast.features.demand.counter_operator import OdCounterOperator
from curbcast.features.demand.forecast_keys import ForecastKeyRenderer
from curbcast.features.demand.history_sum import HistorySum
from curbcast.features.demand.inputs import DemandFeatures, DemandForecast, DemandLabel
from curbcast.features.demand.lags import compute_lag_starts
from curbcast.features.demand.outbound_history import OutboundHistory, build_outbound_history
from curbcast.features.listeners import (
    OnlineStoreListener,
    PredictionListener,
    RestoreListener,
    Stage,
    WatermarkListener,
)
from curbcast.features.operator import NEVER, Operator, ScoringQueue
from curbcast.features.state.online_store_updates import OnlineStoreUpdates

TASK_NAME = "od-demand"


class DemandForecastOperator(
    Operator, WatermarkListener, RestoreListener, OnlineStoreListener, PredictionListener[DemandForecast]
):
    """Also an `IntervalListener`. Only the leader requests forecasts."""

    name = "od-forecasts"
    stage = Stage.REQUESTS

    def __init__(self, context: ProcessingContext) -> None:
        super().__init__(context)
        counter_operator = context.get_operator(OdCounterOperator)
        self.scoring_queue = ScoringQueue[DemandFeatures, DemandLabel]()
        self._counters = counter_operator.counters
        self._history_sum = HistorySum(self._counters.store)
        self._key_renderer = ForecastKeyRenderer(context)
        self._evicted_until_ms = 0
        # Requests before this time have no `outbound_history`. The task sets it if it scores them.
        self.horizons_from_ms = NEVER
        self._is_forecasting = context.ownership.is_leader and TASK_NAME in context.task_names
        if self._is_forecasting:
            self._counters.add_listener(self._history_sum)
            counter_operator.interval_closer.add_listener(self)

    def on_intervals_closed(self, starts: list[int], open_start: int) -> None:
        """Queue, at `open_start`, the label of each interval in `starts` that is not an outage."""
        for start in starts:
            counts = self._counters.outage_detector.get_valid_counts(start)
            if counts is not None:
                label = DemandLabel(start=start, zones=self._counters.zones.ids, counts=counts)
                self.scoring_queue.add_label(str(start), open_start, label)

    def on_interval_opened(self, start: int) -> None:
        """Queue the request for the interval at `start`."""
        outage_detector = self._counters.outage_detector
        zone_ids = self._counters.zones.ids
        self._history_sum.update_sums(start)
        features = DemandFeatures(
            start=start,
            zones=zone_ids,
            lags=tuple(map(outage_detector.get_valid_counts, compute_lag_starts(self.context.calendar, start))),
            history=self._history_sum.build_matrix(len(zone_ids)),
            interval_count=self._history_sum.interval_count + outage_detector.count_empty_intervals(start),
            collapsed_total=outage_detector.estimate_collapsed_total(start),
            outbound_history=self._build_outbound_history(start) if start >= self.horizons_from_ms else None,
        )
        self.scoring_queue.add_request(str(start), start, features)

    @override
    def on_restore(self) -> None:
        if self._is_forecasting:
            for start in self._counters.store.interval_starts:
                self._history_sum.on_counts_changed(start)
            self._history_sum.update_sums(self._counters.cursor.row.open_start)

    @override
    def on_watermark(self, watermark_ms: int) -> None:
        # Summing seeds and late requests now keeps the work at the next interval boundary short.
        self._history_sum.update_sums(self._counters.cursor.row.open_start)
        if self._evicted_until_ms != self._counters.retention_start_ms:
            self._evict_forecasts()

    @override
    def on_predictions(self, results: Sequence[DemandForecast]) -> None:
        for forecast in results:
            self._key_renderer.add_forecast(forecast)
        self._evict_forecasts()

    @override
    def collect_updates(self, updates: OnlineStoreUpdates) -> None:
        self._key_renderer.collect_updates(updates)

    def _build_outbound_history(self, start: int) -> OutboundHistory:
        counters = self._counters
        horizon = self.context.settings.demand_horizon
        get_counts = counters.outage_detector.get_valid_counts
        return build_outbound_history(self.context.calendar, start, horizon, len(counters.zones.ids), get_counts)

    def _evict_forecasts(self) -> None:
        self._evicted_until_ms = self._counters.retention_start_ms
        self._key_renderer.evict_forecasts(self._evicted_until_ms)
