"""The batch that the reader process sends to the scoring process. It is plain data, so that it can cross a pipe."""

from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec import Struct

from curbcast.schemas.batch import EventEnvelope
from curbcast.schemas.events import OrderEvent, Report, RideEvent, SourceEvent
from curbcast.schemas.internal import BroadcastUpdate, ControlRecord, RelayedPings
from curbcast.schemas.ping_columns import CourierInterner, ExtraLayout, PingColumns, build_packed_dtype, unpack_rows
from curbcast.streams.kafka.records import KafkaRecord, RecordFingerprint
from curbcast.streams.source.event_chunk import EventChunk
from curbcast.streams.source.event_group import EventGroup, build_event_groups
from curbcast.streams.source.partition_buffer import PartitionSlice


class OffsetRange(NamedTuple):
    """The offsets that one partition contributes to a batch."""

    topic: str
    partition: int
    first_offset: int
    last_offset: int
    event_count: int


class ReadPosition(Struct, array_like=True):
    """The reader's position once a batch is applied. The lists are in the order of the partition buffers."""

    next_offsets: list[int] = []
    fingerprints: list[RecordFingerprint | None] = []
    watermark_ms: int = 0
    max_event_time_ms: int = 0
    is_catching_up: bool = True
    is_live: bool = False
    lag: int = 0
    # The monotonic time, which all processes share, at which the reader reached this position.
    read_time_s: float = 0


class InputBatch(Struct, array_like=True):
    read_position: ReadPosition = msgspec.field(default_factory=ReadPosition)
    # Applied before the events.
    control_records: list[tuple[ControlRecord, KafkaRecord]] = []
    # Each with the reason.
    rejected_records: list[tuple[KafkaRecord, str]] = []
    offset_ranges: list[OffsetRange] = []
    # Buffers of rows with the fields of `PING_DTYPE` and `extra_layout`, each in time order.
    ping_buffers: list[bytes] = []
    # The list that the rows index. In the pipe, it lacks its first `omitted_id_count` ids.
    courier_ids: list[str] = []
    omitted_id_count: int = 0
    # The record of each ping, only for offsets at which the engine has failed before.
    ping_records: list[KafkaRecord] | None = None
    orders: list[EventGroup[OrderEvent]] = []
    rides: list[EventGroup[RideEvent]] = []
    reports: list[EventGroup[Report]] = []
    relayed_pings: list[EventGroup[RelayedPings]] = []
    broadcast_updates: list[EventGroup[BroadcastUpdate]] = []
    # The Kafka timestamp of the first event that is not a ping, or 0 if there is none.
    first_published_at_ms: int = 0
    # Whether it was combined from batches whose event times may overlap.
    has_overlapping_times: bool = False
    # The number of pings whose `ts` was ahead, and was corrected.
    corrected_ping_count: int = 0
    source_events: list[EventGroup[SourceEvent]] = []
    extra_layout: ExtraLayout = ()
    # Each `table.field` that had invalid values, with their number.
    invalid_value_counts: list[tuple[str, int]] = []

    @property
    def event_count(self) -> int:
        return sum([offset_range.event_count for offset_range in self.offset_ranges])

    @property
    def has_records(self) -> bool:
        has_counts = self.corrected_ping_count or self.invalid_value_counts
        return bool(self.offset_ranges or self.rejected_records or self.control_records or has_counts)

    def build_pings(self) -> PingColumns:
        """Return the pings in time order."""
        rows = np.frombuffer(b"".join(self.ping_buffers), build_packed_dtype(len(self.extra_layout)))
        if self.has_overlapping_times:
            rows = rows.take(rows["ts"].argsort(kind="stable"))
        return unpack_rows(rows, self.courier_ids, self.extra_layout)

    def build_envelopes(self) -> list[EventEnvelope]:
        """Return the other events, except control records, unsorted. Each `source` is a `RecordReference`."""
        envelopes: list[EventEnvelope] = []
        for groups in self._get_lists_by_event_type().values():
            for group in groups:
                envelopes += group.iter_envelopes()
        return envelopes

    def add_slices(self, slices: list[PartitionSlice], interner: CourierInterner, include_ping_records: bool) -> None:
        """Fill the batch from `slices`, once, with the courier indexes of `interner`.

        `ping_records` is set only if `include_ping_records` is True.
        """
        self.courier_ids = interner.courier_ids
        self.extra_layout = interner.extra_layout
        ping_chunks: list[EventChunk] = []
        lists_by_type = self._get_lists_by_event_type()
        for partition_slice in slices:
            buffer, chunks = partition_slice
            self.offset_ranges.append(
                OffsetRange(
                    *buffer.key, partition_slice.first_offset, partition_slice.last_offset, partition_slice.event_count
                )
            )
            if chunks[0].courier_ids is not None:
                ping_chunks += chunks
                continue
            for chunk in chunks:
                for event_type, group in build_event_groups(chunk):
                    lists_by_type[event_type].append(group)
            published_at_ms = chunks[0].records.first_published_at_ms
            self.first_published_at_ms = min(self.first_published_at_ms or published_at_ms, published_at_ms)
        if ping_chunks or include_ping_records:
            self._add_pings(ping_chunks, interner, include_ping_records)

    def append_batch(self, next_batch: InputBatch) -> None:
        """Extend this batch with `next_batch`, which follows it and shares `courier_ids`. None has `ping_records`."""
        # The merger orders events across batches only on a backlog.
        self.has_overlapping_times |= not self.read_position.is_catching_up
        self.read_position = next_batch.read_position
        self.first_published_at_ms = self.first_published_at_ms or next_batch.first_published_at_ms
        self.corrected_ping_count += next_batch.corrected_ping_count
        self.control_records += next_batch.control_records
        self.rejected_records += next_batch.rejected_records
        self.offset_ranges += next_batch.offset_ranges
        self.ping_buffers += next_batch.ping_buffers
        self.orders += next_batch.orders
        self.rides += next_batch.rides
        self.reports += next_batch.reports
        self.source_events += next_batch.source_events
        self.invalid_value_counts += next_batch.invalid_value_counts
        self.relayed_pings += next_batch.relayed_pings
        self.broadcast_updates += next_batch.broadcast_updates

    def _add_pings(self, chunks: list[EventChunk], interner: CourierInterner, include_ping_records: bool) -> None:
        buffers = [interner.convert_rows(chunk.events, chunk.courier_ids or []).tobytes() for chunk in chunks]
        rows = np.frombuffer(b"".join(buffers), interner.dtype)
        time_order = rows["ts"].argsort(kind="stable")
        self.ping_buffers = [rows.take(time_order).tobytes()]
        if include_ping_records:
            records = [chunk.records.get_record(offset) for chunk in chunks for offset in chunk.offsets]
            self.ping_records = [records[index] for index in time_order.tolist()]

    def _get_lists_by_event_type(self) -> dict[type, list[EventGroup[Any]]]:
        return {
            OrderEvent: self.orders,
            RideEvent: self.rides,
            Report: self.reports,
            SourceEvent: self.source_events,
            RelayedPings: self.relayed_pings,
            BroadcastUpdate: self.broadcast_updates,
        }
