import random
from types import SimpleNamespace

import pytest

from curbcast.streams.kafka.records import RecordBatch
from curbcast.streams.source.event_chunk import EventChunk
from curbcast.streams.source.event_time_merger import MAX_BUFFERED_EVENTS, EventTimeMerger
from curbcast.streams.source.partition_buffer import BROADCAST_EVENTS, PartitionBuffer
from tests.harness.event_generator import HOUR, START_MS

NOW_MS = START_MS + 1000 * HOUR


def make_merger(partition_count):
    buffers = [PartitionBuffer("topic", partition, "kind", next_offset=0) for partition in range(partition_count)]
    return EventTimeMerger(buffers, interval_ms=HOUR, watermark_ms=0, max_event_time_ms=0)


def add_events(merger, partition, timestamps, is_at_end=False, published_at_ms=0):
    events = [SimpleNamespace(ts=ts) for ts in timestamps]
    merger.add_events(
        merger.partition_buffers[partition],
        EventChunk(RecordBatch("topic", partition, next_offset=0, end_offset=0), events, range(len(events))),
        max(timestamps),
        published_at_ms,
    )
    merger.partition_buffers[partition].is_at_end = is_at_end


def release_timestamps(merger, now_ms=NOW_MS, is_connected=True):
    slices = merger.release_events(now_ms, is_connected)
    return sorted(event.ts for _, chunks in slices for chunk in chunks for event in chunk.events)


@pytest.mark.parametrize("seed", range(10))
def test_backlog_is_released_in_time_order_and_never_behind_watermark(seed):
    rng = random.Random(seed)
    merger = make_merger(3)
    logs = [
        sorted(START_MS + rng.randrange(300) for _ in range(rng.randrange(1, 400))) for _ in merger.partition_buffers
    ]
    expected = sorted(ts for log in logs for ts in log)
    released = []
    while any(logs):
        partition = rng.choice([index for index, log in enumerate(logs) if log])
        fetched = logs[partition][: rng.randint(1, 30)]
        del logs[partition][: len(fetched)]
        add_events(merger, partition, fetched, is_at_end=not logs[partition])
        watermark_ms = merger.watermark_ms
        timestamps = release_timestamps(merger)
        if timestamps:
            assert timestamps[0] >= watermark_ms
            assert not released or timestamps[0] > released[-1]
        released += timestamps
    assert released == expected and merger.watermark_ms == expected[-1] + 1


def test_merge_does_not_wait_for_idle_or_live_partitions():
    merger = make_merger(3)
    merger.partition_buffers[0].is_at_end = True
    add_events(merger, 1, [NOW_MS - 100])
    add_events(merger, 2, [NOW_MS - 50], is_at_end=True)
    assert release_timestamps(merger) == [NOW_MS - 100, NOW_MS - 50]


@pytest.mark.parametrize(("topic_kind", "holds_watermark"), [(BROADCAST_EVENTS, True), ("courier-pings", False)])
def test_stalled_partition_delays_no_event_and_holds_watermark_for_at_most_a_minute(topic_kind, holds_watermark):
    merger = make_merger(2)
    add_events(merger, 1, [START_MS], is_at_end=True)
    assert release_timestamps(merger) == []
    merger.partition_buffers[0].topic_kind = topic_kind
    merger.partition_buffers[0].stalled_since_ms = NOW_MS
    assert release_timestamps(merger, NOW_MS + 59_000) == [START_MS]
    assert merger.watermark_ms == (0 if holds_watermark else START_MS + 1)
    release_timestamps(merger, NOW_MS + 60_000)
    assert merger.watermark_ms == START_MS + 1


def test_wall_clock_advances_watermark_only_when_live():
    merger = make_merger(1)
    add_events(merger, 0, [START_MS], is_at_end=True)
    release_timestamps(merger, START_MS + 3 * HOUR)
    assert (merger.watermark_ms, merger.is_live) == (START_MS + 1, False)
    release_timestamps(merger, START_MS + HOUR, is_connected=False)
    assert (merger.watermark_ms, merger.is_live) == (START_MS + 1, False)
    release_timestamps(merger, START_MS + HOUR)
    assert (merger.watermark_ms, merger.is_live) == (START_MS + HOUR - 1000, True)


@pytest.mark.parametrize(("published_at_ms", "resumed_at_ms"), [(NOW_MS, 0), (START_MS, NOW_MS)])
def test_recently_published_history_advances_watermark_after_one_second(published_at_ms, resumed_at_ms):
    merger = make_merger(1)
    merger.partition_buffers[0].resumed_at_ms = resumed_at_ms
    add_events(merger, 0, [START_MS], is_at_end=True, published_at_ms=published_at_ms)
    assert release_timestamps(merger, NOW_MS + 10) == [START_MS] and merger.watermark_ms < START_MS
    release_timestamps(merger, NOW_MS + 1000)
    assert merger.watermark_ms == START_MS + 1


def test_sparse_backlog_is_released_24_intervals_at_a_time():
    merger = make_merger(1)
    add_events(merger, 0, [START_MS + hour * HOUR for hour in range(60)], is_at_end=True)
    assert [len(release_timestamps(merger)) for _ in range(3)] == [24, 24, 12] and not merger.has_more


def test_memory_is_bounded_by_pausing_partitions_and_releasing_equal_timestamps():
    merger = make_merger(2)
    add_events(merger, 0, [START_MS + HOUR] * MAX_BUFFERED_EVENTS)
    add_events(merger, 1, [START_MS] * 10)
    assert release_timestamps(merger) == [] and merger.update_paused_partitions() == ([merger.partition_buffers[0]], [])
    add_events(merger, 1, [START_MS] * MAX_BUFFERED_EVENTS)
    assert len(release_timestamps(merger)) == MAX_BUFFERED_EVENTS + 10
    add_events(merger, 1, [START_MS + 2 * HOUR])
    assert merger.update_paused_partitions() == ([], [merger.partition_buffers[0]])
