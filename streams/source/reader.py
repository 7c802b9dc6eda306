"""Fetches a worker's partitions, and merges their events by event time into batches."""

import time
from collections.abc import Callable, Collection

from curbcast.schemas.erasure import ErasureFilter
from curbcast.schemas.events import PINGS_TOPIC
from curbcast.schemas.internal import (
    CONTROL_TOPIC,
    ErasureRequest,
)
from curbcast.schemas.ping_columns import CourierInterner
from curbcast.schemas.settings import Settings
from curbcast.streams.kafka.future_rejections import FutureRejections
from curbcast.streams.kafka.records import PartitionKey, RecordBatch
from curbcast.streams.source.event_time_merger import EventTimeMerger
from curbcast.streams.source.fetcher import PartitionFetcher
from curbcast.streams.source.input_batch import InputBatch
from curbcast.streams.source.partition_buffer import BROADCAST_EVENTS, DecodedRecords, PartitionBuffer, PartitionSlice
from curbcast.streams.source.poison_records import FailedOffsetRanges
from curbcast.streams.source.record_decoder import RecordDecoder

# Limits for one batch, in `RecordBatch.memory_weight`.
_MAX_MERGED_WEIGHT = 12_000
_MAX_FETCHED_WEIGHT = 16_000
# Each batch has a fixed cost, so a batch with no prediction request waits this long for more events.
_LINGER_S = 0.006
# The client does not block for a shorter timeout.
_MIN_FETCH_TIMEOUT_S = 0.001
_PREDICTION_REQUEST_EVENT_TYPES = ("assigned", "requested")


class SourceReader:
    def __init__(
        self,
        settings: Settings,
        fetcher: PartitionFetcher,
        merger: EventTimeMerger,
        failed_offset_ranges: FailedOffsetRanges,
        clock: Callable[[], int],
        future_rejections: FutureRejections | None = None,
    ) -> None:
        """Assign the partitions of `merger` to `fetcher`. `clock` returns the wall clock in milliseconds.

        The events in `future_rejections` stay rejected after `clock` has reached them.
        """
        self._decoder = RecordDecoder(settings, future_rejections)
        self._fetcher = fetcher
        self._merger = merger
        self._failed_offset_ranges = failed_offset_ranges
        self._clock = clock
        self._erasure_filter = ErasureFilter()
        # Whether the merger holds an event that requests a prediction.
        self._has_buffered_request = False
        buffers = merger.partition_buffers
        self._buffers = {buffer.key: buffer for buffer in buffers}
        fetcher.assign_partitions(
            [(*buffer.key, buffer.next_offset, buffer.fingerprint) for buffer in buffers if not buffer.is_excluded]
        )
        self.set_stalled_partitions(())

    def set_stalled_partitions(self, partitions: Collection[PartitionKey]) -> None:
        """Have the merge go on without `partitions` and the excluded ones, and wait for all others again."""
        for buffer in self._buffers.values():
            # No input may precede the erasures that the control topic is known to hold.
            is_stalled = buffer.is_excluded or (buffer.key in partitions and buffer.topic_kind != CONTROL_TOPIC)
            if is_stalled and buffer.stalled_since_ms is None:
                buffer.stalled_since_ms = self._clock()
            elif not is_stalled and buffer.stalled_since_ms is not None:
                buffer.stalled_since_ms = None
                # The new leader may have accepted records already.
                buffer.is_at_end = False
                self._fetcher.verify_partitions([buffer.key])

    def read_batch(self, timeout_s: float, is_connected: bool) -> InputBatch:
        """Block for up to `timeout_s` and return a batch, which may be empty.

        The wall clock advances the watermark only if `is_connected`.
        """
        batch = InputBatch()
        merger = self._merger
        if self._decoder.interner.is_full:
            self._decoder.interner = CourierInterner(self._decoder.interner.extra_layout)
        if not merger.has_more:
            self._fill_buffers(timeout_s, batch)
        slices = self._remove_erased_couriers(merger.release_events(self._clock(), is_connected))
        self._has_buffered_request &= merger.is_catching_up
        has_failed_before = bool(self._failed_offset_ranges) and any(map(self._overlaps_failed_range, slices))
        batch.add_slices(slices, self._decoder.interner, include_ping_records=has_failed_before)
        paused, resumed = merger.update_paused_partitions()
        if paused:
            self._fetcher.pause_partitions([buffer.key for buffer in paused])
        if resumed:
            self._fetcher.resume_partitions([buffer.key for buffer in resumed])
        batch.read_position = merger.get_read_position()
        return batch

    def _remove_erased_couriers(self, slices: list[PartitionSlice]) -> list[PartitionSlice]:
        """This runs at the release, since an erasure can arrive while the events that it covers are buffered."""
        if self._erasure_filter.is_empty:
            return slices
        filtered_slices = [partition_slice.remove_erased_couriers(self._erasure_filter) for partition_slice in slices]
        return [partition_slice for partition_slice in filtered_slices if partition_slice.chunks]

    def _overlaps_failed_range(self, partition_slice: PartitionSlice) -> bool:
        return partition_slice.first_offset <= self._failed_offset_ranges.get(partition_slice.partition_buffer.key, -1)

    def _fill_buffers(self, timeout_s: float, batch: InputBatch) -> None:
        """Fetch and merge until a limit is reached, a prediction request can be released, or the time runs out."""
        merger = self._merger
        deadline_s = time.monotonic() + timeout_s
        merged_weight = 0
        fetched_weight = 0
        while True:
            now_ms = self._clock()
            while merged_weight < _MAX_MERGED_WEIGHT and (buffer := merger.select_next_buffer(now_ms)):
                records, weight, decoded = buffer.pop_pending_batch()
                if records.record_count:
                    deadline_s = min(deadline_s, time.monotonic() + _LINGER_S)
                    decoded = decoded or self._decoder.decode_records(buffer, records, now_ms)
                    self._add_decoded_records(buffer, decoded, now_ms, batch)
                    merged_weight += weight
            is_full = merged_weight >= _MAX_MERGED_WEIGHT
            if fetched_weight >= _MAX_FETCHED_WEIGHT or (is_full and not merger.needs_prefetch()):
                return
            if self._has_buffered_request and not merger.has_backlog(now_ms):
                return
            fetch_timeout_s = 0 if is_full else max(deadline_s - time.monotonic(), 0)
            fetched = self._fetcher.fetch_batches(fetch_timeout_s)
            # A fetch also returns nothing for a repeated end-of-partition event, which often just precedes a request.
            if not fetched and (is_full or deadline_s - time.monotonic() < _MIN_FETCH_TIMEOUT_S):
                return
            fetched_weight += sum(map(self._buffer_records, fetched))

    def _buffer_records(self, records: RecordBatch) -> int:
        """Add `records` to their partition's pending batches, and return their weight.

        Pings are decoded at once, because their rows are smaller than their records, which are rarely needed again.
        Other events are larger than their packed records, so those are decoded only when the merge needs them.
        """
        buffer = self._buffers[records.topic, records.partition]
        decoded = None
        if records.record_count:
            now_ms = self._clock()
            buffer.mark_records_fetched(now_ms)
            if buffer.topic_kind == PINGS_TOPIC:
                decoded = self._decoder.decode_records(buffer, records, now_ms)
            # Packing also makes rejected records count by their size.
            records.release_messages(decoded is None or bool(decoded.rejected_records or self._failed_offset_ranges))
        return buffer.append_pending_batch(records, decoded)

    def _add_decoded_records(
        self, buffer: PartitionBuffer, decoded: DecodedRecords, now_ms: int, batch: InputBatch
    ) -> None:
        """Add the events of `decoded` to the merger. Control records and rejected records go straight to `batch`."""
        batch.rejected_records += decoded.rejected_records
        batch.corrected_ping_count += decoded.corrected_ping_count
        batch.invalid_value_counts += decoded.invalid_value_counts.items()
        chunk = decoded.chunk
        if buffer.topic_kind == CONTROL_TOPIC:
            batch.control_records += zip(chunk.events, map(chunk.records.get_record, chunk.offsets), strict=True)
            for event in chunk.events:
                if isinstance(event, ErasureRequest):
                    self._erasure_filter.add_erasure(event)
        elif chunk.offsets:
            published_at_ms = min(now_ms, chunk.records.last_published_at_ms)
            # An event from a fast clock is no evidence that its time has been reached.
            self._merger.add_events(buffer, chunk, min(decoded.max_event_time_ms, now_ms), published_at_ms)
            if buffer.topic_kind == BROADCAST_EVENTS and not self._has_buffered_request:
                self._has_buffered_request = any(
                    getattr(event, "type", "") in _PREDICTION_REQUEST_EVENT_TYPES for event in chunk.events
                )
