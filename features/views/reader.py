"""`ViewReader`: reads a fixed list of aggregations for an order or a trip, in one kernel call."""

from collections.abc import Sequence

import numpy as np

from curbcast.features.fleet.rows import Order
from curbcast.features.views.accumulators import build_accumulator
from curbcast.features.views.categories import CITY_CODE
from curbcast.features.views.cell_layout import READ_DTYPE, Accumulators, Cells, Reads, SeriesRows
from curbcast.features.views.cell_store import CellStore
from curbcast.features.views.event_buffer import EventBuffer
from curbcast.features.views.event_rows import FieldReader, ZoneResolver
from curbcast.features.views.window_kernels import FUNCTIONS
from curbcast.schemas.definitions.model import AggregationDefinition, FeatureDefinitions
from curbcast.schemas.events import RideEvent
from curbcast.schemas.kernels import Float64Array, Float64Matrix, Int32Array, Int64Array


class ViewReader:
    """A row of results has a value for each aggregation. A missing value is NaN, and a category is its code."""

    def __init__(
        self,
        store: CellStore,
        buffer: EventBuffer,
        definitions: FeatureDefinitions,
        resolve_zone: ZoneResolver,
        aggregations: Sequence[AggregationDefinition],
    ) -> None:
        self._store = store
        self._codes = store.codes
        self._buffer = buffer
        self.defer_read = buffer.defer_read
        self.run_deferred_reads = buffer.run_deferred_reads
        self._key_names = sorted({item.selection.key for item in aggregations if item.selection.key})
        key_columns = [None, *self._key_names]
        self._reads = build_reads(store, aggregations)
        self._reads["key_column"] = [key_columns.index(item.selection.key) for item in aggregations]
        self.key_count = len(key_columns)
        self._keys = np.empty((1, self.key_count))
        self._timestamps = np.empty(1, np.int64)
        self._values = np.empty((1, len(aggregations)))
        self._order_reader = FieldReader(definitions, "orders", self._key_names, resolve_zone)
        self._trip_reader = FieldReader(definitions, "trips", self._key_names, resolve_zone)

    def encode_keys(self, entity: Order | RideEvent) -> list[float]:
        """Return the `key_count` codes of the order or request `entity`. They stay valid indefinitely."""
        fields = (self._order_reader if type(entity) is Order else self._trip_reader).read_fields(entity)
        codes = self._codes
        return [CITY_CODE, *[codes[fields.get(name)] for name in self._key_names]]

    def read_rows(self, keys: Float64Matrix, timestamps: Int64Array, values: Float64Matrix) -> None:
        """For each row of `keys`, which must not be empty, write the values at its one of `timestamps` to `values`.

        The latest order or ride event is the trigger, and is in no window, if it has the first of `timestamps`.
        """
        self._buffer.read_windows(self._reads, keys, timestamps, values)

    def prepare_kernel_arguments(
        self, trigger_ms: int
    ) -> tuple[Accumulators, SeriesRows, Int32Array, Cells, Float64Array, Reads]:
        """Return the first arguments of `read_key_windows`. They hide the latest event if it is at `trigger_ms`."""
        self._buffer.add_visible_events(trigger_ms)
        accumulators, series, series_buckets, cells = self._store.arrays[:4]
        return accumulators, series, series_buckets, cells, self._buffer.histogram, self._reads

    def read_entity(self, entity: Order | RideEvent, ts: int) -> Float64Array:
        """`read_rows` for the order or request `entity` at `ts`. The next call overwrites the result."""
        self._keys[0] = self.encode_keys(entity)
        self._timestamps[0] = ts
        self.read_rows(self._keys, self._timestamps, self._values)
        values: Float64Array = self._values[0]
        return values


def build_reads(store: CellStore, aggregations: Sequence[AggregationDefinition], function: str | None = None) -> Reads:
    """Return a read of key column 0 for each of `aggregations`, with its own function or else with `function`."""
    rows = [
        (store.indexes_by_id[build_accumulator(item).id], FUNCTIONS.index(function or item.function), 0)
        for item in aggregations
    ]
    return np.array(rows, READ_DTYPE)
