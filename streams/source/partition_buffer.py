"""One partition's buffered input: fetched record batches, then decoded events, which are released in slices."""

from array import array
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from curbcast.schemas.device_clock import MAX_CLOCK_SKEW_MS, get_publish_time_ms
from curbcast.schemas.erasure import ErasureFilter, format_topic_key
from curbcast.streams.kafka.records import (
    KafkaRecord,
    PartitionKey,
    RecordBatch,
    RecordFingerprint,
    format_partition_name,
)
from curbcast.streams.source.event_chunk import EventChunk

# The topic kind of order events, ride requests, reports and declared sources, which every worker reads.
BROADCAST_EVENTS = "city-events"


@dataclass(slots=True)
class DecodedRecords:
    """The outcome of decoding one record batch."""

    chunk: EventChunk
    # Each with the reason.
    rejected_records: list[tuple[KafkaRecord, str]]
    max_event_time_ms: int = 0
    corrected_ping_count: int = 0
    # By `table.field`.
    invalid_value_counts: dict[str, int] = field(default_factory=dict)


class PendingBatch(NamedTuple):
    """`records` that the merge has not needed yet, with their size in `RecordBatch.memory_weight`."""

    records: RecordBatch
    weight: int
    # None unless they were decoded when they were fetched.
    decoded: DecodedRecords | None


class PartitionSlice(NamedTuple):
    """Consecutive events of one partition, in non-empty `chunks`."""

    partition_buffer: PartitionBuffer
    chunks: list[EventChunk]

    @property
    def first_offset(self) -> int:
        return self.chunks[0].offsets[0]

    @property
    def last_offset(self) -> int:
        return self.chunks[-1].offsets[-1]

    @property
    def event_count(self) -> int:
        return sum([len(chunk.offsets) for chunk in self.chunks])

    def remove_erased_couriers(self, erasure_filter: ErasureFilter) -> PartitionSlice:
        """Return the slice as `erasure_filter` leaves it, which may be without chunks."""
        buffer = self.partition_buffer
        topic_key = format_topic_key(buffer.topic, buffer.topic_id)
        if not erasure_filter.may_cover_offset(topic_key, buffer.partition, self.first_offset):
            return self
        chunks = [chunk.remove_erased_couriers(erasure_filter, topic_key) for chunk in self.chunks]
        return PartitionSlice(buffer, [chunk for chunk in chunks if chunk.offsets])


@dataclass(eq=False, slots=True)
class PartitionBuffer:
    topic: str
    partition: int
    topic_kind: str
    # The offset of the first record in `pending_batches`, or of the next one to fetch.
    next_offset: int
    pending_batches: deque[PendingBatch] = field(default_factory=deque)
    # The total weight of `pending_batches`.
    pending_weight: int = 0
    # The events that take part in the merge, and the time of each.
    chunks: deque[EventChunk] = field(default_factory=deque)
    times_ms: array[int] = field(default_factory=lambda: array("q"))
    last_event_time_ms: int = 0
    end_offset: int = 0
    # Whether every record of the partition has entered the merge.
    is_at_end: bool = False
    is_paused: bool = False
    # When records last arrived after the end was reached. None was published earlier, whatever its timestamp says.
    resumed_at_ms: int = 0
    topic_id: str = ""
    # Of the furthest record that entered the merge or is in the checkpoint. It verifies every offset up to its own.
    fingerprint: RecordFingerprint | None = None
    # The wall-clock time since which the partition has had no leader that responds, or None.
    stalled_since_ms: int | None = None
    # Whether it was stalled when the task started. Its stored offsets are then unverified, so it is not fetched.
    is_excluded: bool = False
    # After a rollback of the state, the records before this offset had already been processed.
    replay_end_offset: int = 0

    @property
    def key(self) -> PartitionKey:
        return self.topic, self.partition

    @property
    def name(self) -> str:
        """The partition's name in checkpoints."""
        return format_partition_name(self.key)

    @property
    def first_unreleased_offset(self) -> int:
        return self.chunks[0].offsets[0] if self.chunks else self.next_offset

    @property
    def expects_records(self) -> bool:
        """Whether there are pending or unfetched records that the merge should wait for."""
        return not self.is_at_end and (self.stalled_since_ms is None or bool(self.pending_batches))

    @property
    def buffered_weight(self) -> int:
        return self.pending_weight + len(self.times_ms)

    def get_publish_time_ms(self, record_timestamp_ms: int, now_ms: int) -> int:
        """Return when the fetched record with `record_timestamp_ms` was published, even by a slow producer's clock."""
        published_at_ms = get_publish_time_ms(record_timestamp_ms, now_ms)
        return self.resumed_at_ms if published_at_ms < self.resumed_at_ms - MAX_CLOCK_SKEW_MS else published_at_ms

    def mark_records_fetched(self, now_ms: int) -> None:
        """Record that a non-empty batch arrived at the wall-clock time `now_ms`."""
        if self.is_at_end:
            self.is_at_end = False
            self.resumed_at_ms = now_ms

    def append_pending_batch(self, records: RecordBatch, decoded: DecodedRecords | None) -> int:
        """Buffer `records`, with what was `decoded` from them, and return their weight."""
        weight = max(records.memory_weight, len(decoded.chunk.offsets) if decoded else 0)
        self.pending_batches.append(PendingBatch(records, weight, decoded))
        self.pending_weight += weight
        self.end_offset = records.end_offset
        return weight

    def pop_pending_batch(self) -> PendingBatch:
        """Remove the oldest batch. `next_offset` moves past it, so add its events before releasing anything."""
        batch = self.pending_batches.popleft()
        records = batch.records
        self.pending_weight -= batch.weight
        self.next_offset = max(self.next_offset, records.next_offset)
        self.advance_fingerprint(records.fingerprint)
        # The end offset of a paused partition is stale.
        self.is_at_end = records.next_offset >= records.end_offset and not (self.pending_batches or self.is_paused)
        return batch

    def append_chunk(self, chunk: EventChunk) -> None:
        """Add `chunk`, which is not empty, to the events of the merge."""
        self.chunks.append(chunk)
        self.times_ms.frombytes(chunk.get_times_ms().tobytes())
        self.last_event_time_ms = self.times_ms[-1]

    def advance_fingerprint(self, fingerprint: RecordFingerprint | None) -> None:
        """Keep `fingerprint` if its record is further in the log than the current one."""
        if fingerprint and (self.fingerprint is None or fingerprint.offset > self.fingerprint.offset):
            self.fingerprint = fingerprint

    def take_slice(self, event_count: int) -> PartitionSlice:
        """Remove the first `event_count` events. Only a prefix is released, so one offset describes the progress."""
        del self.times_ms[:event_count]
        chunks = []
        remaining_count = event_count
        while remaining_count:
            chunk = self.chunks.popleft()
            if remaining_count < len(chunk.offsets):
                self.chunks.appendleft(chunk.slice_events(remaining_count))
                chunk = chunk.slice_events(0, remaining_count)
            chunks.append(chunk)
            remaining_count -= len(chunk.offsets)
        return PartitionSlice(self, chunks)
