"""Maintains the hash `features:<view>`, from each key to a JSON object of its current values."""

from collections import defaultdict

import msgspec
import numpy as np

from curbcast.features.operator import NEVER
from curbcast.features.state.online_store_updates import OnlineStoreUpdates
from curbcast.features.views.accumulators import build_accumulator
from curbcast.features.views.catalog import ONLINE_KEY_PREFIX
from curbcast.features.views.categories import CITY_KEY
from curbcast.features.views.cell_store import CellStore, Slots
from curbcast.features.views.view_values import ViewValuesReader

# The most series whose keys one checkpoint renders, and the same while the event rate is high.
_MAX_RENDERED_SERIES = 2000
_MAX_RENDERED_SERIES_WHEN_BUSY = 250

_encode_json = msgspec.json.Encoder().encode


class ViewKeyRenderer:
    """A key is rendered after its cells change, and at each step while its window has events."""

    def __init__(self, store: CellStore, readers: list[ViewValuesReader]) -> None:
        """Write the hashes of the views of `readers`."""
        self._store = store
        self._readers = {ONLINE_KEY_PREFIX + reader.view.name: reader for reader in readers}
        self._hashes_by_accumulator: defaultdict[int, set[str]] = defaultdict(set)
        for key, reader in self._readers.items():
            for aggregation in reader.view.aggregations:
                self._hashes_by_accumulator[store.indexes_by_id[build_accumulator(aggregation).id]].add(key)
        # By series slot: when its rendered values are out of date.
        self._stale_at_ms = np.zeros(0, np.int64)
        self._next_slot = 0
        # By hash: the keys that the next checkpoint must render or delete, whatever their number.
        self._urgent_keys: defaultdict[str, set[str]] = defaultdict(set)
        self._lost_hashes: list[str] = []
        self._is_started = False
        store.removal_callbacks.append(self._record_removals)

    def start_rendering(self) -> None:
        """Render every key again, and track removals from now on. Without a checkpoint they would accumulate."""
        self._is_started = True
        self._stale_at_ms = np.zeros(0, np.int64)
        for key, reader in self._readers.items():
            if reader.view.selection.key is None:
                self._urgent_keys[key].add(CITY_KEY)

    def schedule_hash_rewrite(self, key: str) -> None:
        """Have the hash `key` deleted and written in full, if this worker writes it."""
        if key in self._readers:
            self._lost_hashes.append(key)
            self.start_rendering()

    def schedule_cell_keys(self, cell_slots: Slots) -> None:
        """Have the next checkpoint render or delete the keys of the cells in `cell_slots`, whatever their number."""
        self._add_series_keys(self._store.cells["series"][cell_slots].astype(np.int64), self._urgent_keys)

    def collect_updates(self, updates: OnlineStoreUpdates, now_ms: int) -> None:
        """Add to `updates` the keys whose values at `now_ms` may differ from the rendered ones."""
        updates.deleted_keys += self._lost_hashes
        self._lost_hashes = []
        keys_by_hash = self._urgent_keys
        self._urgent_keys = defaultdict(set)
        self._add_series_keys(self._take_stale_series(updates, now_ms), keys_by_hash)
        for hash_key, keys in keys_by_hash.items():
            self._render_keys(updates, hash_key, list(keys), now_ms)

    def _take_stale_series(self, updates: OnlineStoreUpdates, now_ms: int) -> Slots:
        store = self._store
        if (old_capacity := len(self._stale_at_ms)) < len(store.series):
            new_values = np.where(store.series["cell_count"][old_capacity:] > 0, 0, NEVER)
            self._stale_at_ms = np.concatenate((self._stale_at_ms, new_values))
        if store.state["dirty_count"]:
            self._stale_at_ms[store.cells["series"][store.list_dirty_slots()]] = 0
        slots = np.flatnonzero(self._stale_at_ms <= now_ms)
        if not len(slots):
            return slots
        max_count = _MAX_RENDERED_SERIES_WHEN_BUSY if updates.is_busy else _MAX_RENDERED_SERIES
        if len(slots) > max_count:
            updates.is_incomplete = True
            slots = np.roll(slots, -slots.searchsorted(self._next_slot))[:max_count]
            self._next_slot = slots[-1] + 1
        series = store.series.take(slots)
        window_ms = store.accumulator_rows["window_ms"][series["accumulator"]]
        step_ms = store.accumulator_rows["step_ms"][series["accumulator"]]
        start_steps = (now_ms - window_ms) // step_ms
        is_used = series["cell_count"] > 0
        has_events = is_used & (store.cells["step"][series["newest"]] >= start_steps)
        self._stale_at_ms[slots] = np.where(has_events, (start_steps + 1) * step_ms + window_ms, NEVER)
        used_slots: Slots = slots[is_used]
        return used_slots

    def _record_removals(self, cell_slots: Slots) -> None:
        if self._is_started and self._readers:
            slots = np.unique(self._store.cells["series"][cell_slots]).astype(np.int64)
            self._add_series_keys(slots[self._store.series["cell_count"][slots] == 0], self._urgent_keys)
            self._stale_at_ms[slots[slots < len(self._stale_at_ms)]] = 0

    def _add_series_keys(self, slots: Slots, keys_by_hash: defaultdict[str, set[str]]) -> None:
        series = self._store.series
        texts = self._store.codes.texts
        for accumulator, code in zip(series["accumulator"][slots].tolist(), series["key"][slots].tolist(), strict=True):
            for hash_key in self._hashes_by_accumulator[accumulator]:
                keys_by_hash[hash_key].add(texts[code].decode())

    def _render_keys(self, updates: OnlineStoreUpdates, hash_key: str, keys: list[str], now_ms: int) -> None:
        reader = self._readers[hash_key]
        for key, values, has_cells in zip(
            keys, *reader.read_values(keys, now_ms, includes_all_events=True), strict=True
        ):
            if has_cells or reader.view.selection.key is None:
                # msgspec writes NaN as null.
                updates.hash_fields[hash_key][key] = _encode_json(values)
            else:
                updates.deleted_hash_fields[hash_key].append(key)
