"""`LatestEtas`: a write-back cache of the orders' latest ETAs, and the overdue timer that follows from each."""

import struct
from math import isnan, nan
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from curbcast.features.context import ProcessingContext
from curbcast.features.eta.columns import Array, extend_array, view_records
from curbcast.features.eta.quotes import EtaQuotes, QuoteRows
from curbcast.features.eta.requests import RequestRows
from curbcast.features.eta.snapshots import PROMISE, SNAPSHOT_PREFIX_DTYPE, SnapshotPrefixRows
from curbcast.features.fleet.rows import EtaFieldNames, OrderPredictions
from curbcast.features.operator import NEVER
from curbcast.features.state.timer_schedule import get_tick_interval_ms
from curbcast.schemas.kernels import ArrayType, BoolArray, Int64Array, kernel
from curbcast.schemas.predictions import FALLBACK
from curbcast.schemas.state import Eta

_INITIAL_CAPACITY = 64
# The `model_index` of an ETA that does not exist, or that was loaded from `FleetState.order_predictions`.
_NOT_NEW = 0
_FALLBACK_MODEL_INDEX = 1

_ETA_DTYPE = np.dtype(
    [
        ("ts", np.int64),
        ("eta_s", np.float64),
        ("low_s", np.float64),
        ("high_s", np.float64),
        ("late_probability", np.float64),
        ("model_index", np.int64),
        ("overdue_since_ms", np.int64),
    ]
)
_ETA_STRUCT = struct.Struct("<qddddqq")
_ETA_SIZE = _ETA_STRUCT.size

type _EtaRows = Annotated[NDArray[np.void], ArrayType(_ETA_DTYPE)]


class LatestEtas:
    """Holds the ETAs of one outcome in each order's slot of `OpenOrders`, which copies them to the fleet's state.

    So an order costs a Python call for each checkpoint in which it changed, and none for each update.
    """

    def __init__(
        self, context: ProcessingContext, fields: EtaFieldNames, *, updates_missing_etas: bool = False
    ) -> None:
        """The ETAs are stored in `fields`. With `updates_missing_etas`, an order that lacks one is overdue at once."""
        self.fields = fields
        self._updates_missing_etas = updates_missing_etas
        self._tick_interval_ms = get_tick_interval_ms(context.settings)
        self._refresh_ms = context.settings.refresh_ms or self._tick_interval_ms
        # By `model_index`.
        self._model_ids = ["", FALLBACK]
        self._promises = np.zeros(0, _ETA_DTYPE)
        self._latest = np.zeros(0, _ETA_DTYPE)
        # By slot: whether it has changes to write back.
        self.is_dirty = np.zeros(0, bool)
        self._due_times_ms = np.zeros(0, np.int64)
        self._is_pending = np.zeros(0, bool)
        self.reserve_slots(_INITIAL_CAPACITY)

    def reserve_slots(self, slot_count: int) -> None:
        """Ensure that there are at least `slot_count` slots. This may replace the arrays and their views."""
        if slot_count > len(self._latest):
            self._promises = extend_array(self._promises, 2 * slot_count)
            self._latest = extend_array(self._latest, 2 * slot_count)
            self.is_dirty = extend_array(self.is_dirty, 2 * slot_count)
            self._due_times_ms = extend_array(self._due_times_ms, 2 * slot_count)
            self._is_pending = extend_array(self._is_pending, 2 * slot_count)
            # Python reads and writes an item of a memory view several times faster than one of an array.
            self._promise_memory = self._promises.view(np.uint8).data
            self._latest_memory = self._latest.view(np.uint8).data
            self._due_time_memory = self._due_times_ms.data
            self.dirty_flags = self.is_dirty.data
            # By slot: whether an owned courier has yet to reach the outcome. Only then can its timer fire.
            self.pending_flags = self._is_pending.data

    def load_slot(self, slot: int, predictions: OrderPredictions | None) -> None:
        """Fill `slot`, which has no changes to write back, from the stored `predictions` of its order."""
        if predictions and (eta := getattr(predictions, self.fields.latest)):
            overdue_since_ms = getattr(predictions, self.fields.overdue_since_ms)
            self._latest[slot] = (eta.ts, eta.eta_s, eta.low_s, eta.high_s, nan, _NOT_NEW, overdue_since_ms)
            self._due_times_ms[slot] = _compute_due_ms(eta.ts, eta.at, self._tick_interval_ms, self._refresh_ms)
            return
        _clear_eta(self._latest_memory, slot)
        due_ms = NEVER
        if predictions and self._updates_missing_etas:
            due_ms = (predictions.assigned_at // self._tick_interval_ms + 1) * self._tick_interval_ms
        self._due_time_memory[slot] = due_ms

    def store_quotes(self, quotes: EtaQuotes) -> None:
        """Keep each of `quotes` as its order's latest ETA, unless that is newer, and keep a promise as such."""
        if quotes.model_id not in self._model_ids:
            self._model_ids.append(quotes.model_id)
        _store_quotes(
            quotes.requests.rows,
            view_records(quotes.requests.values, SNAPSHOT_PREFIX_DTYPE),
            quotes.rows,
            self._model_ids.index(quotes.model_id),
            self._promises,
            self._latest,
            self.is_dirty,
            self._due_times_ms,
            self._tick_interval_ms,
            self._refresh_ms,
        )

    def take_changes(self, slot: int, predictions: OrderPredictions | None, changes: dict[str, Any]) -> None:
        """Add to `changes` the fields of the stored `predictions` that `slot` changes. None discards them.

        A promise never replaces another, nor an ETA a newer one.
        """
        self.dirty_flags[slot] = False
        fields = self.fields
        promise, _ = self._read_new_eta(self._promise_memory, slot)
        if promise:
            _clear_eta(self._promise_memory, slot)
            if predictions and getattr(predictions, fields.promise) is None:
                changes[fields.promise] = promise
        latest, overdue_since_ms = self._read_new_eta(self._latest_memory, slot)
        if latest and predictions:
            stored = getattr(predictions, fields.latest)
            if stored is None or latest.ts >= stored.ts:
                changes[fields.latest] = latest
                changes[fields.overdue_since_ms] = overdue_since_ms

    def get_earliest_due_ms(self) -> int | None:
        """Return the due time of the earliest timer, or None if there is none."""
        due_ms = int(self._due_times_ms.min(where=self._is_pending, initial=NEVER))
        return None if due_ms == NEVER else due_ms

    def list_due_timers(self, tick_ms: int) -> tuple[Array, list[int]]:
        """Return the slots whose timers are due at `tick_ms`, and the due time of each.

        The due time depends on the ETA alone, so it identifies the update.
        """
        slots = ((self._due_times_ms <= tick_ms) & self._is_pending).nonzero()[0]
        return slots, self._due_times_ms[slots].tolist()

    def take_timers(self, slots: Array, tick_ms: int) -> list[int]:
        """Remove the timers of `slots`, and return the `overdue_since_ms` of each: `tick_ms` if it has no ETA."""
        self._due_times_ms[slots] = NEVER
        etas = self._latest[slots]
        predicted_times_ms = etas["ts"] + np.rint(etas["eta_s"] * 1000).astype(np.int64)
        overdue_since_ms = np.where(etas["overdue_since_ms"], etas["overdue_since_ms"], predicted_times_ms)
        times_ms: list[int] = np.where(etas["ts"], overdue_since_ms, tick_ms).tolist()
        return times_ms

    def _read_new_eta(self, etas: memoryview, slot: int) -> tuple[Eta | None, int]:
        values = _ETA_STRUCT.unpack_from(etas, slot * _ETA_SIZE)
        ts, eta_s, low_s, high_s, probability, model_index, overdue_since_ms = values
        if model_index == _NOT_NEW:
            return None, 0
        late_probability = None if isnan(probability) else probability
        return Eta(ts, eta_s, low_s, high_s, self._model_ids[model_index], late_probability), overdue_since_ms


def _clear_eta(etas: memoryview, slot: int) -> None:
    _ETA_STRUCT.pack_into(etas, slot * _ETA_SIZE, 0, 0, 0, 0, 0, _NOT_NEW, 0)


def _compute_due_ms(ts: int, predicted_ms: int, tick_interval_ms: int, refresh_ms: int) -> int:
    """Return the first tick after `predicted_ms`, or else the last within `refresh_ms` of the ETA's `ts`."""
    latest_due_ms = max(predicted_ms + tick_interval_ms, ts + refresh_ms)
    return latest_due_ms - latest_due_ms % tick_interval_ms


def _copy_quote(eta: Any, ts: int, quote: Any, model_index: int) -> None:
    eta["ts"] = ts
    eta["eta_s"] = quote["eta_s"]
    eta["low_s"] = quote["low_s"]
    eta["high_s"] = quote["high_s"]
    eta["late_probability"] = quote["late_probability"]
    eta["model_index"] = _FALLBACK_MODEL_INDEX if quote["is_fallback"] else model_index


@kernel
def _store_quotes(
    requests: RequestRows,
    snapshots: SnapshotPrefixRows,
    quotes: QuoteRows,
    model_index: int,
    promises: _EtaRows,
    latest: _EtaRows,
    is_dirty: BoolArray,
    due_times_ms: Int64Array,
    tick_interval_ms: int,
    refresh_ms: int,
) -> None:
    for index in range(len(requests)):
        ts = requests[index]["ts"]
        quote = quotes[index]
        slot = int(snapshots[index]["eta_slot"])
        is_dirty[slot] = True
        if requests[index]["kind"] == PROMISE and promises[slot]["model_index"] == _NOT_NEW:
            _copy_quote(promises[slot], ts, quote, model_index)
        if ts >= latest[slot]["ts"]:
            _copy_quote(latest[slot], ts, quote, model_index)
            latest[slot]["overdue_since_ms"] = snapshots[index]["overdue_since"]
            due_times_ms[slot] = _compute_due_ms(ts, ts + round(quote["eta_s"] * 1000), tick_interval_ms, refresh_ms)
