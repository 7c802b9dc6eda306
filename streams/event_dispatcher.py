"""Applies a batch to the state: its pings, its other events and the watermark's advances, in event-time order."""

from collections.abc import Callable

from curbcast.features.context import ProcessingContext
from curbcast.features.eta.snapshots import DELIVERY_TASK, PICKUP_TASK
from curbcast.features.eta.trip_operator import TASK_NAME as TRIP_TASK
from curbcast.features.fleet.orders import OrderProcessor
from curbcast.features.fleet.pings import PingProcessor
from curbcast.features.fleet.reports import ParkingReportProcessor
from curbcast.features.fleet.rides import RideProcessor
from curbcast.features.fleet.sources import SourceProcessor
from curbcast.features.listeners import BroadcastListener
from curbcast.features.operator import NEVER
from curbcast.features.state.timer_schedule import get_tick_interval_ms
from curbcast.features.views.task_features import select_aggregations
from curbcast.schemas.batch import EMIT_ONLY, EventBatch, EventEnvelope, OdCounts, ReplayMode
from curbcast.schemas.errors import BadRecord
from curbcast.schemas.events import OrderEvent, Ping, Report, RideEvent, SourceEvent
from curbcast.schemas.internal import BroadcastUpdate, RelayedPings
from curbcast.schemas.ping_columns import CourierInterner
from curbcast.schemas.settings import MINUTE

# The name on a broadcast update that only advances the receivers' watermarks. No listener has it.
_WATERMARK_UPDATE_NAME = "clock"
# The events that neither read what pings change, nor change what ping listeners read at each ping.
# Views can create such a dependency.
_PING_INDEPENDENT_TYPES = (RideEvent, Report, SourceEvent, OdCounts)

# Receives the first and the last of the ticks that the watermark has just passed.
type TickCallback = Callable[[int, int], None]


class EventDispatcher:
    """Applies the pings in ranges, each of which ends at a tick or at an event that depends on pings."""

    def __init__(self, context: ProcessingContext) -> None:
        self._context = context
        self._ping_processor = PingProcessor(context)
        self._relayed_ping_processor = PingProcessor(context)
        self._relay_interner = CourierInterner(context.definitions.ping_layout)
        self._order_processor = OrderProcessor(context)
        self._ride_processor = RideProcessor(context)
        self._report_processor = ParkingReportProcessor(context)
        self._source_processor = SourceProcessor(context)
        self._ping_independent_types = _list_ping_independent_types(context)
        self._rejected_events: list[tuple[EventEnvelope, str]] = []
        # The ping-independent events within the current range, which are applied after its pings.
        self._deferred_envelopes: list[EventEnvelope] = []
        # The events of `_batched_types` since the last tick or relay record.
        self._batched_envelopes: list[EventEnvelope] = []
        self._batched_types: tuple[type, ...] = ()
        # How far the current batch lets the watermark advance.
        self._max_watermark_ms = 0
        # An event at or after this time first advances the watermark.
        self._next_advance_ms = 0
        self._tick_interval_ms = get_tick_interval_ms(context.settings)
        self._last_tick_ms = 0
        self._on_ticks: TickCallback | None = None

    def apply_batch(self, batch: EventBatch, on_ticks: TickCallback | None = None) -> None:
        """Apply `batch` so that each order event and tick sees exactly the pings up to its own time.

        `on_ticks` is called as the watermark advances, before the watermark listeners and before rows expire.
        """
        if self._context.topology.has_new_listeners:
            self.update_batching()
        self._on_ticks = on_ticks
        self._max_watermark_ms = batch.watermark_ms
        self._next_advance_ms = 0
        ping_processor = self._ping_processor
        ping_processor.start_batch(batch.pings)
        for envelope in batch.envelopes:
            if envelope.ts >= self._next_advance_ms:
                self._pass_ticks(envelope.ts)
            event_type = type(envelope.event)
            if event_type in self._batched_types:
                self._batched_envelopes.append(envelope)
            elif event_type in self._ping_independent_types:
                self._deferred_envelopes.append(envelope)
            else:
                self._finish_range(envelope.ts)
                self._apply_envelope(envelope)
        self._pass_ticks(NEVER - 1)
        self._finish_range(NEVER - 1)
        self._apply_batched_envelopes()
        ping_processor.finish_batch()

    def update_batching(self) -> None:
        """Decide whether ride events are applied in runs. Call this after the required features have changed.

        In a run, their code and data stay in the CPU's caches.
        """
        self._context.topology.has_new_listeners = False
        is_coupled = self._context.definitions.views or self._context.topology.couples_rides()
        self._batched_types = () if is_coupled else (RideEvent, OdCounts)

    def take_rejected_events(self) -> list[tuple[EventEnvelope, str]]:
        """Return the events that were rejected since the last call, each with the reason."""
        rejected_events = self._rejected_events
        self._rejected_events = []
        return rejected_events

    def take_misrouted_pings(self) -> dict[int, list[Ping]]:
        """Return the pings of other workers' couriers since the last call, by shard."""
        pings_by_shard = self._ping_processor.take_misrouted_pings()
        for shard, pings in self._relayed_ping_processor.take_misrouted_pings().items():
            pings_by_shard.setdefault(shard, []).extend(pings)
        return pings_by_shard

    def _pass_ticks(self, ts: int) -> None:
        """Apply everything before the last tick at or before `ts`, and advance the watermark to that tick."""
        while ts >= self._next_advance_ms:
            self._finish_range(self._next_advance_ms - 1)
            self._apply_batched_envelopes()
            self._ping_processor.notify_deferred_listeners()
            self._advance_watermark(min(ts, self._ping_processor.next_ping_ms))

    def _finish_range(self, until_ms: int) -> None:
        """Apply the pings up to `until_ms`, and then the deferred events."""
        self._ping_processor.apply_pings_until(until_ms)
        if self._deferred_envelopes:
            for envelope in self._deferred_envelopes:
                self._apply_envelope(envelope)
            self._deferred_envelopes.clear()

    def _apply_batched_envelopes(self) -> None:
        for envelope in self._batched_envelopes:
            self._apply_envelope(envelope)
        self._batched_envelopes.clear()

    def _apply_envelope(self, envelope: EventEnvelope) -> None:
        event = envelope.event
        try:
            if isinstance(event, OrderEvent):
                self._order_processor.apply_event(event, envelope.replay_mode)
            elif isinstance(event, RideEvent):
                self._ride_processor.apply_event(event, envelope.replay_mode)
            elif isinstance(event, Report):
                self._report_processor.apply_event(event, envelope.replay_mode)
            elif isinstance(event, SourceEvent):
                self._source_processor.apply_event(event, envelope.replay_mode)
            elif isinstance(event, OdCounts):
                for od_counts_listener in self._context.topology.od_counts_listeners:
                    od_counts_listener.update_on_od_counts(event)
            else:
                self._apply_relay_record(event, envelope.replay_mode)
        except BadRecord as error:
            self._rejected_events.append((envelope, str(error)))

    def _apply_relay_record(self, record: RelayedPings | BroadcastUpdate, replay_mode: ReplayMode | None) -> None:
        self._apply_batched_envelopes()
        self._ping_processor.notify_deferred_listeners()
        if isinstance(record, RelayedPings):
            if self._relay_interner.is_full:
                self._relay_interner = CourierInterner(self._relay_interner.extra_layout)
            rows = self._relay_interner.pack_pings(record.pings)
            self._relayed_ping_processor.apply_pings(self._relay_interner.unpack_rows(rows))
        elif replay_mode is not EMIT_ONLY:
            listener = self._context.topology.get_listener(record.feature)
            if isinstance(listener, BroadcastListener):
                listener.update_on_broadcast(record.payload)

    def _advance_watermark(self, ts: int) -> None:
        """Advance to the last tick at or before `ts`, as far as the batch allows. Every whole minute is a tick."""
        interval_ms = self._tick_interval_ms
        next_tick_ms = max(self._last_tick_ms, self._context.watermark_ms) + interval_ms
        tick_ms = min(ts, self._max_watermark_ms) // interval_ms * interval_ms
        if tick_ms >= next_tick_ms:
            if self._on_ticks:
                self._on_ticks(next_tick_ms, tick_ms)
            if (watermark_ms := tick_ms // MINUTE * MINUTE) > self._context.watermark_ms:
                self._set_watermark(watermark_ms)
            self._last_tick_ms = tick_ms
            next_tick_ms = tick_ms + interval_ms
        self._next_advance_ms = next_tick_ms if next_tick_ms <= self._max_watermark_ms else NEVER

    def _set_watermark(self, watermark_ms: int) -> None:
        context = self._context
        if not context.ownership.is_leader and context.calendar.get_interval_start(watermark_ms) > context.watermark_ms:
            # The only events of the new interval may be this worker's pings, which the leader never sees.
            context.broadcast_updates.append(BroadcastUpdate(watermark_ms, _WATERMARK_UPDATE_NAME, b""))
        context.watermark_ms = watermark_ms
        for listener in context.topology.watermark_listeners:
            listener.on_watermark(watermark_ms)
        for table in context.tables.values():
            if expired_count := table.expire_rows(watermark_ms):
                context.diagnostic_counts[f"expired {table.name}"] += expired_count
        self._ping_processor.refresh_routes()


def _list_ping_independent_types(context: ProcessingContext) -> tuple[type, ...]:
    """Return `_PING_INDEPENDENT_TYPES` without those that a model's views tie to the pings."""

    def list_view_sources(*task_names: str) -> set[str]:
        return {
            aggregation.selection.source
            for name in context.task_names.intersection(task_names)
            for aggregation in select_aggregations(context.definitions, name)
        }

    # The streams that an update reads when a ping triggers it.
    update_sources = set() if context.settings.refresh_ms is None else list_view_sources(PICKUP_TASK, DELIVERY_TASK)
    is_dependent = {
        RideEvent: "trips" in update_sources or "pings" in list_view_sources(TRIP_TASK),
        SourceEvent: not update_sources.isdisjoint(context.definitions.source_names),
    }
    return tuple(event_type for event_type in _PING_INDEPENDENT_TYPES if not is_dependent.get(event_type))
