"""`ViewOperator`: maintains every view. Its cells are broadcast state, except those of a courier's own pings."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import groupby
from typing import override

import numpy as np

from curbcast.features.context import ProcessingContext
from curbcast.features.demand.counter_operator import OdCounterOperator
from curbcast.features.fleet.rows import Order, Ride
from curbcast.features.listeners import (
    ErasureListener,
    OnlineStoreListener,
    OrderChangeListener,
    RestoreListener,
    RideChangeListener,
    SeedListener,
    SourceListener,
    WatermarkListener,
    WriteBackListener,
)
from curbcast.features.operator import Operator
from curbcast.features.state.online_store_updates import OnlineStoreUpdates
from curbcast.features.views import seeds
from curbcast.features.views.accumulators import (
    COURIER_FIELD,
    PINGS_SOURCE,
    build_ping_field_aggregations,
    is_keyed_view,
    list_aggregations,
)
from curbcast.features.views.catalog import ONLINE_KEY_PREFIX, VIEWS_OPERATOR_NAME, ViewCatalog
from curbcast.features.views.categories import encode_category
from curbcast.features.views.cell_store import CellStore
from curbcast.features.views.cell_table import CellTable
from curbcast.features.views.distinct_sampling import sample_distinct_values
from curbcast.features.views.event_buffer import EventBuffer
from curbcast.features.views.event_rows import FieldReader, RowPacker, RowSchema
from curbcast.features.views.lifecycle_events import diff_order_events, is_order_event_counted, list_ride_events
from curbcast.features.views.online_keys import ViewKeyRenderer
from curbcast.features.views.ping_operator import PingViewOperator
from curbcast.features.views.reader import ViewReader
from curbcast.features.views.summaries import get_float_bits
from curbcast.features.views.view_values import ViewValuesReader
from curbcast.schemas.definitions.model import AggregationDefinition
from curbcast.schemas.events import OrderEvent, RideEvent, SourceEvent
from curbcast.schemas.settings import MINUTE

_MAX_EXPIRY_INTERVAL_MS = 15 * MINUTE
_MAX_CACHED_POINTS = 8192


class ViewOperator(
    Operator,
    OrderChangeListener,
    RideChangeListener,
    SourceListener,
    WatermarkListener,
    RestoreListener,
    WriteBackListener,
    OnlineStoreListener,
    ErasureListener,
    SeedListener,
):
    """Create it only if the definitions have a view or an extra field of pings."""

    name = VIEWS_OPERATOR_NAME

    def __init__(self, context: ProcessingContext) -> None:
        super().__init__(context)
        definitions = context.definitions
        self.aggregations = list_aggregations(definitions)
        self.ping_field_aggregations = build_ping_field_aggregations(definitions)
        self.catalog = context.get_operator(ViewCatalog)
        self.store = CellStore(self.catalog.accumulators)
        for keyed in (False, True):
            context.tables.register_table(CellTable(self.store, keyed=keyed))
        zones = context.get_operator(OdCounterOperator).counters.zones
        self._resolve_zone = lru_cache(_MAX_CACHED_POINTS)(zones.resolve_zone_id)
        schemas = dict(self._build_schemas())
        if ping_schema := schemas.pop((PINGS_SOURCE, None), None):
            context.topology.subscribe_listener(PingViewOperator(context, self.store, ping_schema, zones))
        self._buffer = EventBuffer(self.store, schemas.values())
        # By source and event type.
        self._packers = {
            stream: RowPacker(
                self.store, schema, FieldReader(definitions, schema.source, schema.field_names, self._resolve_zone)
            )
            for stream, schema in schemas.items()
        }
        self._sources = {source for source, _ in schemas}
        # By the view's name.
        self.values_readers = {
            view.name: ViewValuesReader(self.store, self._buffer, view) for view in definitions.views
        }
        rendered_readers = [
            reader
            for reader in self.values_readers.values()
            if context.ownership.is_leader or is_keyed_view(reader.view)
        ]
        self._key_renderer = ViewKeyRenderer(self.store, rendered_readers)
        min_window_ms = min(accumulator.window_ms for accumulator in self.store.accumulators)
        self._expiry_interval_ms = min(max(min_window_ms, MINUTE), _MAX_EXPIRY_INTERVAL_MS)
        self._last_expiry_index = 0
        # The couriers who were erased since this operator was created.
        self.erased_courier_ids: list[str] = []

    def create_reader(self, aggregations: Sequence[AggregationDefinition]) -> ViewReader:
        """Return a reader of `aggregations`, which must be among `self.aggregations`."""
        return ViewReader(self.store, self._buffer, self.context.definitions, self._resolve_zone, aggregations)

    def decode_category(self, code: float) -> str | None:
        """Return the text of a `code` that a reader has just returned, or None for NaN."""
        return self.store.codes.decode_category(code)

    def list_filling_features(self, ts: int) -> frozenset[str]:
        """See `ViewCatalog.list_filling_features`."""
        return self.catalog.list_filling_features(ts)

    @override
    def update_on_order_change(self, event: OrderEvent, old_order: Order, order: Order) -> None:
        self._buffer.start_trigger(event.ts)
        if event.ts > old_order.last_event_ms:
            packer = self._packers.get(("orders", event.type))
            if packer and is_order_event_counted(event, old_order, order):
                self._buffer.append_event(packer, order, event.ts, order.assigned_at, 1)
        elif "orders" in self._sources:
            retracted_events, added_events = diff_order_events(old_order, event, self.context.fleet.order_ttl_ms)
            for weight, events in ((-1, retracted_events), (1, added_events)):
                for event_type, ts, entity in events:
                    self._append_event("orders", event_type, entity, ts, entity.assigned_at, weight)

    @override
    def update_on_ride_change(self, event: RideEvent, old_ride: Ride, ride: Ride) -> None:
        self._buffer.start_trigger(event.ts)
        if "trips" not in self._sources:
            return
        if event.type != "requested":
            events = list_ride_events(event.request_id, ride)[1:]
        elif old_ride.requested_at or ride.completed_at or ride.cancelled_at:
            for event_type, ts, request in list_ride_events(event.request_id, old_ride):
                self._append_event("trips", event_type, request, ts, request.ts, -1)
            events = list_ride_events(event.request_id, ride)
        else:
            events = [(event.type, event.ts, event)]
        for event_type, ts, request in events:
            self._append_event("trips", event_type, request, ts, request.ts, 1)

    @override
    def update_on_source_event(self, event: SourceEvent) -> None:
        self._append_event(event.source, None, event, event.ts, event.ts, 1)

    @override
    def on_watermark(self, watermark_ms: int) -> None:
        if (expiry_index := watermark_ms // self._expiry_interval_ms) > self._last_expiry_index:
            self._last_expiry_index = expiry_index
            self.write_back_state()
            self.store.expire_cells(watermark_ms)
            sample_distinct_values(self.store)

    @override
    def on_restore(self) -> None:
        self._last_expiry_index = self.context.watermark_ms // self._expiry_interval_ms
        seeds.load_seeded_ranges(self.store, self.catalog)
        self._key_renderer.start_rendering()

    @override
    def write_back_state(self) -> None:
        self._buffer.flush_events()
        if dropped_count := int(self.store.state["dropped_count"]):
            self.context.diagnostic_counts["view updates past the limit on keys or cells"] += dropped_count
            self.store.state["dropped_count"] = 0

    @override
    def collect_updates(self, updates: OnlineStoreUpdates) -> None:
        # The watermark is a whole minute. Within that minute, the latest event tells the time.
        watermark_ms = self.context.watermark_ms
        last_event_ms = int(self.store.accumulator_rows["last_event_ms"].max())
        self._key_renderer.collect_updates(updates, min(max(watermark_ms, last_event_ms), watermark_ms + MINUTE))

    @override
    def schedule_key_rewrite(self, key: str) -> bool:
        self._key_renderer.schedule_hash_rewrite(key)
        return key.startswith(ONLINE_KEY_PREFIX)

    @override
    def erase_courier(self, courier_id: str) -> None:
        """Remove the courier's own keys, and each cell that has the courier as its distinct or last value."""
        self.erased_courier_ids.append(courier_id)
        self.remove_courier_cells(courier_id)

    def remove_courier_cells(self, courier_id: str) -> None:
        """Remove every cell that names `courier_id`."""
        self.write_back_state()
        store = self.store
        code = encode_category(courier_id)
        slots = store.find_cells(lambda accumulator: accumulator.selection.key == COURIER_FIELD)
        key_slots = slots[store.series["key"][store.cells["series"][slots]] == code]
        slots = store.find_cells(lambda accumulator: accumulator.field == COURIER_FIELD)
        has_value = (store.cells["last"][slots] == code) | (store.cells["item"][slots] == get_float_bits(code))
        slots = np.union1d(key_slots, slots[has_value])
        self._key_renderer.schedule_cell_keys(slots)
        store.remove_cells(slots)

    @override
    def export_seeds(self) -> Iterator[tuple[str, bytes]]:
        self.write_back_state()
        return seeds.export_seeds(self.store)

    @override
    def apply_seed(self, key: str, payload: bytes) -> None:
        self.write_back_state()
        seeds.apply_seed(self.store, self.catalog, payload)
        self.catalog.refresh_coverage()

    def _build_schemas(self) -> Iterator[tuple[tuple[str, str | None], RowSchema]]:
        start = 0
        streams = ((item.selection.source, item.selection.event) for item in self.store.accumulators)
        for stream, group in groupby(streams):
            end = start + len(list(group))
            yield stream, RowSchema(self.store, range(start, end))
            start = end

    def _append_event(
        self, source: str, event_type: str | None, entity: object, ts: int, started_at_ms: int, weight: int
    ) -> None:
        if packer := self._packers.get((source, event_type)):
            self._buffer.append_event(packer, entity, ts, started_at_ms, weight)
