"""Merges partitions by event time and maintains the watermark. It does no I/O: the wall clock is an argument."""

from bisect import bisect_left
from heapq import heappop, heappush
from operator import attrgetter

from curbcast.schemas.batch import END_OF_TIME_MS
from curbcast.schemas.internal import CONTROL_TOPIC
from curbcast.schemas.settings import SECOND
from curbcast.streams.source.event_chunk import EventChunk
from curbcast.streams.source.input_batch import ReadPosition
from curbcast.streams.source.partition_buffer import BROADCAST_EVENTS, PartitionBuffer, PartitionSlice

# Above this total, partitions that are far ahead in event time are paused.
MAX_BUFFERED_EVENTS = 400_000
# How many records of each partition are fetched before the merge needs them.
_PREFETCH_WEIGHT = 10_000
_MIN_MERGING_EVENTS = 100
_MAX_RELEASED_EVENTS = 20_000
# Each interval that a batch closes adds a whole forecast to its outputs.
_MAX_RELEASED_INTERVALS = 24
# A partition whose last event is younger than this has no backlog, and the merge does not wait for it.
_MAX_LIVE_EVENT_AGE_MS = 5 * SECOND
# How long a producer may take to get the events of one instant into all their partitions.
_MAX_PUBLISH_SKEW_MS = SECOND
# The wall clock drives the watermark only if the watermark is within this many intervals of it.
_MAX_LIVE_LAG_INTERVALS = 2
# How long a stalled partition of broadcast events holds the watermark. A leader election then closes no interval early.
_MAX_STALLED_WATERMARK_MS = 60 * SECOND
_get_last_event_time = attrgetter("last_event_time_ms")


class EventTimeMerger:
    def __init__(
        self, partition_buffers: list[PartitionBuffer], interval_ms: int, watermark_ms: int, max_event_time_ms: int
    ) -> None:
        """`interval_ms` is the forecast interval. `watermark_ms` and `max_event_time_ms` come from the checkpoint."""
        self.partition_buffers = partition_buffers
        self.watermark_ms = watermark_ms
        # The latest time of any event read. The watermark eventually passes it.
        self.max_event_time_ms = max_event_time_ms
        self.is_catching_up = True
        # Whether another release would return more events without any reading.
        self.has_more = False
        self.is_live = False
        self._interval_ms = interval_ms
        # The latest time of any event that was published at least `_MAX_PUBLISH_SKEW_MS` ago.
        self._stable_event_time_ms = max(max_event_time_ms, watermark_ms - 1)
        # A heap of (publish time, event time) for the events that were published since.
        self._recent_publications: list[tuple[int, int]] = []

    def select_next_buffer(self, now_ms: int) -> PartitionBuffer | None:
        """Return the earliest buffer with pending batches, unless its events would only wait for another's."""
        candidates = [buffer for buffer in self.partition_buffers if buffer.pending_batches]
        if not candidates:
            return None
        for buffer in candidates:
            # Its last event time may come from a wrong clock, far ahead of the events that follow.
            if len(buffer.times_ms) < _MIN_MERGING_EVENTS:
                return buffer
        earliest = min(candidates, key=_get_last_event_time)
        if earliest.last_event_time_ms <= _compute_release_bound(self._get_min_unread_time_ms(), now_ms):
            return earliest
        return None

    def needs_prefetch(self) -> bool:
        """Return whether to fetch ahead. The client returns one partition after another, which stalls the merge."""
        has_short_buffer = any(
            buffer.pending_weight < _PREFETCH_WEIGHT and buffer.expects_records and not buffer.is_paused
            for buffer in self.partition_buffers
        )
        return has_short_buffer and not self._is_over_capacity()

    def has_backlog(self, now_ms: int) -> bool:
        """Return whether a release at `now_ms` would hold events back for a partition's unread records."""
        return _compute_release_bound(self._get_min_unread_time_ms(), now_ms) != END_OF_TIME_MS

    def add_events(
        self, buffer: PartitionBuffer, chunk: EventChunk, max_event_time_ms: int, published_at_ms: int
    ) -> None:
        """Append the events of `chunk` to `buffer`.

        `max_event_time_ms` is their latest time, and `published_at_ms` is when their last record was published.
        """
        buffer.append_chunk(chunk)
        if max_event_time_ms > self._stable_event_time_ms:
            self.max_event_time_ms = max(self.max_event_time_ms, max_event_time_ms)
            heappush(self._recent_publications, (max(published_at_ms, buffer.resumed_at_ms), max_event_time_ms))

    def release_events(self, now_ms: int, is_connected: bool) -> list[PartitionSlice]:
        """Remove and return the events that no unread event should precede, and advance `watermark_ms` to match.

        The wall clock `now_ms` drives the watermark only if the broker `is_connected`.
        """
        min_unread_ms = self._get_min_unread_time_ms()
        buffers = [buffer for buffer in self.partition_buffers if buffer.times_ms]
        max_bound_ms = _compute_release_bound(min_unread_ms, now_ms)
        bound_ms = self._limit_batch_size(buffers, max_bound_ms) if buffers else max_bound_ms
        slices = _take_events_before(buffers, bound_ms)
        if not slices and bound_ms:
            # With equal or unordered times, the partition that the merge waits for can be blocked by its own events.
            blocked_buffers = [
                buffer
                for buffer in buffers
                if buffer.last_event_time_ms == min_unread_ms and len(buffer.times_ms) > MAX_BUFFERED_EVENTS // 4
            ]
            slices = _take_events_before(blocked_buffers, END_OF_TIME_MS)
        self.is_catching_up = bound_ms != END_OF_TIME_MS
        self.has_more = bool(slices) and bound_ms < max_bound_ms
        limit_ms = self.watermark_ms if self._is_watermark_held(now_ms) else min(bound_ms, min_unread_ms)
        self._advance_watermark(limit_ms, now_ms, is_connected)
        return slices

    def get_read_position(self) -> ReadPosition:
        """Return the position after all the events released so far."""
        next_offsets = [buffer.first_unreleased_offset for buffer in self.partition_buffers]
        lag = 0
        for buffer, offset in zip(self.partition_buffers, next_offsets, strict=True):
            if buffer.topic_kind != CONTROL_TOPIC and buffer.end_offset > offset:
                lag += buffer.end_offset - offset
        return ReadPosition(
            next_offsets=next_offsets,
            fingerprints=[buffer.fingerprint for buffer in self.partition_buffers],
            watermark_ms=self.watermark_ms,
            max_event_time_ms=self.max_event_time_ms,
            is_catching_up=self.is_catching_up,
            is_live=self.is_live,
            lag=lag,
        )

    def update_paused_partitions(self) -> tuple[list[PartitionBuffer], list[PartitionBuffer]]:
        """Mark and return the buffers to pause and to resume. The one that the merge waits for is never paused."""
        buffers = self.partition_buffers
        is_over_capacity = self._is_over_capacity()
        if not (is_over_capacity or any(buffer.is_paused for buffer in buffers)):
            return [], []
        fair_share = MAX_BUFFERED_EVENTS // len(buffers)
        min_unread_ms = self._get_min_unread_time_ms()
        paused = []
        resumed = []
        for buffer in buffers:
            is_ahead = buffer.last_event_time_ms > min_unread_ms
            if buffer.is_paused:
                if buffer.buffered_weight < fair_share // 2 or not is_ahead:
                    resumed.append(buffer)
            elif is_over_capacity and is_ahead and buffer.buffered_weight > fair_share:
                paused.append(buffer)
        for buffer in (*paused, *resumed):
            buffer.is_paused = not buffer.is_paused
            buffer.is_at_end = False
        return paused, resumed

    def _limit_batch_size(self, buffers: list[PartitionBuffer], bound_ms: int) -> int:
        """Lower `bound_ms` so that the release from `buffers` stays near the limits on events and intervals."""
        fair_share = _MAX_RELEASED_EVENTS // len(buffers)
        for buffer in buffers:
            if len(buffer.times_ms) > fair_share and buffer.times_ms[0] < buffer.times_ms[fair_share] < bound_ms:
                bound_ms = buffer.times_ms[fair_share]
        start_ms = max(self.watermark_ms, min([buffer.times_ms[0] for buffer in buffers]))
        end_ms = start_ms + _MAX_RELEASED_INTERVALS * self._interval_ms
        if end_ms < min(bound_ms, max([buffer.last_event_time_ms for buffer in buffers])):
            return end_ms
        return bound_ms

    def _is_watermark_held(self, now_ms: int) -> bool:
        for buffer in self.partition_buffers:
            if (
                buffer.stalled_since_ms is not None
                and buffer.topic_kind == BROADCAST_EVENTS
                and now_ms - buffer.stalled_since_ms < _MAX_STALLED_WATERMARK_MS
            ):
                return True
        return False

    def _is_over_capacity(self) -> bool:
        return sum([buffer.buffered_weight for buffer in self.partition_buffers]) > MAX_BUFFERED_EVENTS

    def _get_min_unread_time_ms(self) -> int:
        """Return the earliest time that an event which has not entered the merge is expected to have."""
        buffers = self.partition_buffers
        # At the end of the log, the first test saves a call for each partition.
        times_ms = [buffer.last_event_time_ms for buffer in buffers if not buffer.is_at_end and buffer.expects_records]
        return min(times_ms, default=END_OF_TIME_MS)

    def _advance_watermark(self, limit_ms: int, now_ms: int, is_connected: bool) -> None:
        stable_before_ms = now_ms - _MAX_PUBLISH_SKEW_MS
        publications = self._recent_publications
        while publications and publications[0][0] <= stable_before_ms:
            _, event_time_ms = heappop(publications)
            self._stable_event_time_ms = max(self._stable_event_time_ms, event_time_ms)
        self.watermark_ms = max(self.watermark_ms, min(self._stable_event_time_ms + 1, limit_ms, stable_before_ms))
        is_recent = now_ms - self.watermark_ms < _MAX_LIVE_LAG_INTERVALS * self._interval_ms
        self.is_live = is_connected and not self.is_catching_up and is_recent
        if self.is_live:
            self.watermark_ms = max(self.watermark_ms, min(limit_ms, stable_before_ms))


def _compute_release_bound(min_unread_ms: int, now_ms: int) -> int:
    """Return the time before which events can be released, or `END_OF_TIME_MS` if no partition has a backlog."""
    return min_unread_ms if min_unread_ms < now_ms - _MAX_LIVE_EVENT_AGE_MS else END_OF_TIME_MS


def _take_events_before(buffers: list[PartitionBuffer], bound_ms: int) -> list[PartitionSlice]:
    slices = []
    for buffer in buffers:
        times_ms = buffer.times_ms
        event_count = len(times_ms) if bound_ms == END_OF_TIME_MS else bisect_left(times_ms, bound_ms)
        if event_count:
            slices.append(buffer.take_slice(event_count))
    return slices
