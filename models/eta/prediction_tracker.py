"""The stateful steps after ETA scoring: hysteresis, interval calibration, the label join and live metrics."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import override

import numpy as np

from curbcast.features.context import ProcessingContext
from curbcast.features.eta.quotes import QUOTE_DTYPE, EtaQuotes, QuoteRows
from curbcast.features.eta.requests import NO_LABELS, REQUEST_DTYPE, EtaEvents, EtaRequests, LabelRows, RequestRows
from curbcast.features.listeners import OnlineStoreListener, Stage
from curbcast.features.state.online_store_updates import OnlineStoreUpdates
from curbcast.models.eta.error_sums import EtaErrorSums
from curbcast.models.eta.feature_batch import CURRENT_ETA_BASELINE, ROUTER_BASELINE, EtaFeatureBatch
from curbcast.models.eta.label_join import NO_SLOT, join_labels
from curbcast.models.eta.pending_predictions import ACTIVE, SHADOW, PendingTable
from curbcast.models.eta.row_scoring import ScoredRows
from curbcast.models.eta.tracking_kernel import (
    BASELINE_DTYPE,
    ESTIMATE_DTYPE,
    Baselines,
    Estimates,
    track_events,
)
from curbcast.models.evaluation.conformal import ConformalCalibrator
from curbcast.models.evaluation.online_metrics import OnlineMetrics
from curbcast.schemas.predictions import FALLBACK

_MAX_ERROR_GROUPS = 256
_PENDING_ROW_FIELDS = REQUEST_DTYPE[["is_evaluated", "ts", "shard"]]
_NO_ESTIMATES = np.empty((1, 0), ESTIMATE_DTYPE)
_NO_BASELINES = np.empty(0, BASELINE_DTYPE)
_NO_DEADLINES = np.empty(0)


class EtaPredictionTracker(OnlineStoreListener):
    """Holds the predictions of the task `task_name` until their labels arrive, and learns from those.

    A key's predictions expire after `label_ttl_ms`, but not while `is_label_awaited(key)` is true.
    """

    stage = Stage.EVALUATION

    def __init__(
        self,
        context: ProcessingContext,
        task_name: str,
        online_metrics: OnlineMetrics,
        *,
        prediction_kinds: tuple[str, ...],
        label_ttl_ms: int,
        hysteresis: float,
        deadline_column: str | None,
        has_queued_events: Callable[[], bool],
        is_label_awaited: Callable[[str], bool] | None,
    ) -> None:
        self.name = f"{task_name}-label-join"
        self._context = context
        self._hysteresis = float(hysteresis)
        self._deadline_column = deadline_column
        self._label_ttl_ms = label_ttl_ms
        self._accepts_late_labels = is_label_awaited is not None
        has_updates = len(prediction_kinds) > 1
        # Timer updates have the last calibration.
        self.calibrator = ConformalCalibrator(context, task_name, len(prediction_kinds) + has_updates)
        # The watermark reaches the end of a batch before the batch's events are joined, so no row may expire while
        # events are queued.
        self._pending_table = context.tables.register_table(
            PendingTable(
                f"{task_name}-waiting",
                has_updates=has_updates,
                keyed=True,
                ttl_ms=label_ttl_ms,
                is_expiry_paused=has_queued_events,
                is_retained=is_label_awaited or (lambda _: False),
            )
        )
        self._error_sums = EtaErrorSums(online_metrics, task_name, prediction_kinds, self.calibrator)
        context.topology.subscribe_listener(self)

    def track_predictions(
        self, events: EtaEvents, features: EtaFeatureBatch, active: ScoredRows, shadow: ScoredRows | None
    ) -> EtaQuotes:
        """Apply `events` in order, and return the active model's calibrated prediction for each request among them.

        `features`, `active` and `shadow` have one row for each request.
        """
        estimates = _build_estimates(active, shadow, self.calibrator.get_or_create_slot)
        return _build_quotes(events.requests, active, self._apply_events(events, estimates, _build_baselines(features)))

    def track_labels(self, events: EtaEvents) -> None:
        """Apply `events`, which hold no request."""
        self._apply_events(events, _NO_ESTIMATES, _NO_BASELINES)

    def compute_quotes(self, requests: EtaRequests, active: ScoredRows) -> EtaQuotes:
        """Return the calibrated predictions for `requests`, as if each were its key's first. Changes no state."""
        unevaluated = replace(requests, rows=requests.rows.copy())
        unevaluated.rows["is_evaluated"] = False
        estimates = _build_estimates(active, None, self.calibrator.get_slot)
        quote_rows = self._run_kernel(unevaluated, NO_LABELS, [NO_SLOT] * len(requests), estimates, _NO_BASELINES)
        return _build_quotes(requests, active, quote_rows)

    def end_batch(self) -> None:
        """Bound the memory of pending rows and error sums."""
        self.calibrator.mark_changed()
        self._pending_table.expire_rows(self._context.watermark_ms)
        if self._error_sums.group_count > _MAX_ERROR_GROUPS:
            self._error_sums.flush_to_metrics(self._context.watermark_ms)

    @override
    def collect_updates(self, updates: OnlineStoreUpdates) -> None:
        """Flush the error sums, before the online metrics are published and checkpointed."""
        self._error_sums.flush_to_metrics(self._context.watermark_ms)

    def _apply_events(self, events: EtaEvents, estimates: Estimates, baselines: Baselines) -> QuoteRows:
        table = self._pending_table
        rows = events.requests.rows.view(_PENDING_ROW_FIELDS)
        request_slots, label_slots = join_labels(events, table.slots_by_key, partial(self._add_pending_row, rows))
        self._error_sums.reserve(table.predictions_per_row * len(label_slots))
        quote_rows = self._run_kernel(events.requests, events.labels, request_slots + label_slots, estimates, baselines)
        # A labelled row has had no key since the join, but its slot could not be reused before the kernel read it.
        for slot in label_slots:
            if slot != NO_SLOT:
                table.remove_detached_row(slot)
        return quote_rows

    def _add_pending_row(self, requests: RequestRows, key: str, request_index: int) -> int:
        is_evaluated, ts, shard = requests.item(request_index)
        return self._pending_table.add_row(key, ts, shard) if is_evaluated else NO_SLOT

    def _run_kernel(
        self, requests: EtaRequests, labels: LabelRows, slots: list[int], estimates: Estimates, baselines: Baselines
    ) -> QuoteRows:
        error_sums = self._error_sums
        table = self._pending_table
        quote_rows = np.zeros(len(requests), QUOTE_DTYPE)
        error_sums.group_count = track_events(
            requests.rows,
            labels,
            np.array(slots, np.int64),
            estimates,
            baselines,
            requests[self._deadline_column].copy() if self._deadline_column else _NO_DEADLINES,
            quote_rows,
            table.headers,
            table.predictions,
            table.dirty_flags,
            self.calibrator.calibrations,
            error_sums.groups,
            error_sums.group_count,
            self._hysteresis,
            self._label_ttl_ms,
            self._accepts_late_labels,
        )
        return quote_rows


def _build_estimates(active: ScoredRows, shadow: ScoredRows | None, get_model_slot: Callable[[str], int]) -> Estimates:
    estimates = np.empty((2 if shadow else 1, len(active.estimates.eta_s)), ESTIMATE_DTYPE)
    _write_estimates(estimates[ACTIVE], active, get_model_slot)
    if shadow:
        # A shadow has no prediction where it fails or is outside its training area.
        _write_estimates(
            estimates[SHADOW], shadow, lambda model_id: NO_SLOT if model_id == FALLBACK else get_model_slot(model_id)
        )
    return estimates


def _write_estimates(estimates: Estimates, scored: ScoredRows, get_model_slot: Callable[[str], int]) -> None:
    estimates["eta_s"] = scored.estimates.eta_s
    estimates["scale_s"] = scored.estimates.scale_s
    estimates["model_slot"] = get_model_slot(scored.model_id)
    if scored.distant_rows:
        estimates["model_slot"][scored.distant_rows] = get_model_slot(FALLBACK)


def _build_baselines(features: EtaFeatureBatch) -> Baselines:
    baselines = np.empty(len(features.x), BASELINE_DTYPE)
    baselines["fallback_s"] = features.fallback_s
    baselines["current_eta_s"] = features.baselines.get(CURRENT_ETA_BASELINE, np.nan)
    baselines["router_s"] = features.baselines.get(ROUTER_BASELINE, np.nan)
    return baselines


def _build_quotes(requests: EtaRequests, active: ScoredRows, rows: QuoteRows) -> EtaQuotes:
    model_ids = [active.model_id] * len(rows)
    if active.model_id == FALLBACK:
        rows["is_fallback"] = True
    elif active.distant_rows:
        rows["is_fallback"][active.distant_rows] = True
        for index in active.distant_rows:
            model_ids[index] = FALLBACK
    return EtaQuotes(requests, rows, active.model_id, model_ids)
