"""Tests of the reader on generated partitions, where a seed decides the order and size of fetches."""

import json
import random

import msgspec
import pytest
from confluent_kafka import Message

from curbcast.schemas import ping_columns
from curbcast.schemas.events import ORDERS_TOPIC, PINGS_TOPIC
from curbcast.schemas.settings import Settings
from curbcast.streams.kafka.records import RecordBatch
from curbcast.streams.source import event_time_merger
from curbcast.streams.source.input_batch import InputBatch
from curbcast.streams.source.partition_buffer import BROADCAST_EVENTS, PartitionBuffer
from curbcast.streams.source.pipe_codec import BatchEncoder, ReplyDecoder
from curbcast.streams.source.reader import SourceReader
from tests.harness.event_generator import HOUR, START_MS

SETTINGS = Settings()
NOW_MS = START_MS + 1000 * HOUR
TOPIC_KINDS = {SETTINGS.topic(PINGS_TOPIC): PINGS_TOPIC, SETTINGS.topic(ORDERS_TOPIC): BROADCAST_EVENTS}
END_OFFSET = 10**6
MAX_BUFFERED_EVENTS = 200


class StubFetcher:
    """Serves `logs`, which has each partition's values by offset. The first partition gets most of the fetches."""

    def __init__(self, logs, rng, timestamps_by_offset=None):
        self.pause_count = 0
        self._timestamps_by_offset = timestamps_by_offset or {}
        self._unread_records = {key: sorted(log.items()) for key, log in logs.items()}
        self._rng = rng
        self._paused = set()
        self._ended = set()

    def assign_partitions(self, positions):
        assert {(topic, partition) for topic, partition, *_ in positions} == set(self._unread_records)

    def pause_partitions(self, partitions):
        self._paused.update(partitions)
        self.pause_count += 1

    def resume_partitions(self, partitions):
        self._paused.difference_update(partitions)
        self._ended.difference_update(partitions)

    def fetch_batches(self, _timeout_s):
        partitions = [key for key in self._unread_records if key not in self._paused | self._ended]
        if not partitions or self._rng.random() < 0.1:
            return []
        key = partitions[0] if self._rng.random() < 0.5 else self._rng.choice(partitions)
        records = self._unread_records[key]
        fetch_size = self._rng.choice((1, 3, 20))
        if not records:
            self._ended.add(key)
            return [RecordBatch(*key, next_offset=END_OFFSET, end_offset=END_OFFSET)]
        offsets, values = zip(*records[:fetch_size], strict=True)
        del records[:fetch_size]
        timestamps_ms = [self._timestamps_by_offset.get(offset, 0) for offset in offsets]
        has_gaps = offsets[-1] - offsets[0] != len(offsets) - 1
        batch = RecordBatch(
            *key,
            next_offset=offsets[-1] + 1,
            end_offset=END_OFFSET,
            first_offset=offsets[0],
            record_count=len(offsets),
            sparse_offsets=list(offsets) if has_gaps else None,
            first_published_at_ms=timestamps_ms[0],
            last_published_at_ms=timestamps_ms[-1],
            messages=[
                Message(key=b"key %d" % offset, value=value, timestamp=(1, timestamp_ms))
                for offset, value, timestamp_ms in zip(offsets, values, timestamps_ms, strict=True)
            ],
        )
        return [batch]


class GeneratedSource:
    """A `reader` of two ping partitions and two order partitions, generated from `seed`."""

    def __init__(self, seed, failed_offset_ranges=None, padding_length=0):
        rng = random.Random(seed)
        self.logs = {
            (topic, partition): generate_partition_log(rng, topic, partition, padding_length)
            for topic in TOPIC_KINDS
            for partition in range(2)
        }
        self.fetcher = StubFetcher(self.logs, rng)
        self.buffers = make_buffers(self.logs)
        self.reader = make_reader(self.fetcher, self.buffers, failed_offset_ranges or {})


def generate_partition_log(rng, topic, partition, padding_length):
    """Return values by offset, with gaps, tombstones, invalid records and future events. Ids encode the location."""
    log = {}
    offset = 0
    for ts in sorted(START_MS + rng.randrange(3 * HOUR) for _ in range(rng.randrange(300, 900))):
        offset += rng.choice((1, 1, 1, 1, 1, 1, 1, 4))
        event_id = f"{topic} {partition} {offset}"
        event = {"courier_id": event_id, "order_id": event_id, "type": "picked_up", "ts": ts, "lat": 1, "lng": 2}
        if rng.random() < 0.01:
            event["ts"] = 2 * NOW_MS
        value = json.dumps(event | {"padding": "x" * padding_length}).encode()
        (log[offset],) = rng.choices((value, None, b"{"), weights=(30, 1, 1))
    return log


def make_buffers(logs):
    return [PartitionBuffer(topic, partition, TOPIC_KINDS[topic], next_offset=0) for topic, partition in logs]


def make_reader(fetcher, buffers, failed_offset_ranges):
    merger = event_time_merger.EventTimeMerger(buffers, interval_ms=HOUR, watermark_ms=0, max_event_time_ms=0)
    return SourceReader(SETTINGS, fetcher, merger, failed_offset_ranges, clock=lambda: NOW_MS)


def iter_input_batches(reader):
    """Yield batches, as they arrive through the pipe, until `reader` has caught up."""
    encoder = BatchEncoder()
    decoder = ReplyDecoder()
    for _ in range(10_000):
        batch = decoder.decode_reply(encoder.encode_batch(reader.read_batch(0, is_connected=True)))
        yield batch
        if not batch.read_position.is_catching_up:
            return
    pytest.fail("the reader did not catch up within 10,000 batches")


def list_pings(batch):
    return batch.build_pings().list_pings()


def list_events_with_records(batch):
    return [(envelope.event, envelope.source.load_record()) for envelope in batch.build_envelopes()]


def parse_record_location(event):
    topic, partition, offset = event.courier_id.split()
    return topic, int(partition), int(offset)


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr("curbcast.streams.source.reader._MAX_MERGED_WEIGHT", 30)
    monkeypatch.setattr("curbcast.streams.source.reader._MAX_FETCHED_WEIGHT", 40)
    monkeypatch.setattr(event_time_merger, "_PREFETCH_WEIGHT", 20)
    monkeypatch.setattr(event_time_merger, "_MIN_MERGING_EVENTS", 3)
    monkeypatch.setattr(event_time_merger, "MAX_BUFFERED_EVENTS", MAX_BUFFERED_EVENTS)


@pytest.mark.parametrize("seed", range(12))
def test_each_record_is_read_once_in_time_order_and_offsets_skip_none(seed, monkeypatch):
    if seed % 3:
        monkeypatch.setattr(ping_columns, "MAX_INTERNED_IDS", 100)
    failed_offset_ranges = {(SETTINGS.topic(PINGS_TOPIC), 0): 100} if seed % 2 else {}
    source = GeneratedSource(seed, failed_offset_ranges)
    unread = {(*key, offset) for key, log in source.logs.items() for offset, value in log.items() if value}
    max_event_time_ms = 0
    ping_record_offsets = set()
    for batch in iter_input_batches(source.reader):
        pings = list_pings(batch)
        events_with_records = list_events_with_records(batch)
        events = pings + [event for event, _ in events_with_records]
        if batch.ping_records is not None:
            events_with_records += zip(pings, batch.ping_records, strict=True)
            ping_record_offsets.update(record.offset for record in batch.ping_records)
        rejected_records = [record for record, _ in batch.rejected_records]
        assert all(record.location == parse_record_location(event) for event, record in events_with_records)
        for record in [record for _, record in events_with_records] + rejected_records:
            assert record.key == b"key %d" % record.offset
            assert record.value == source.logs[record.topic, record.partition][record.offset]

        assert batch.event_count == len(events)
        assert [ping.ts for ping in pings] == sorted(ping.ts for ping in pings)
        assert all(max_event_time_ms <= event.ts < NOW_MS for event in events)
        max_event_time_ms = max([max_event_time_ms, *(event.ts for event in events)])

        for location in [*map(parse_record_location, events), *(record.location for record in rejected_records)]:
            unread.remove(location)
        next_offsets = dict(zip(source.logs, batch.read_position.next_offsets, strict=True))
        assert all(offset >= next_offsets[topic, partition] for topic, partition, offset in unread)
        assert sum(buffer.buffered_weight for buffer in source.buffers) < 2 * MAX_BUFFERED_EVENTS
    assert not unread
    assert source.fetcher.pause_count
    assert bool(ping_record_offsets) == bool(failed_offset_ranges)
    assert all(offset < 300 for offset in ping_record_offsets)


def test_exploded_record_has_one_dead_letter_and_is_committed_after_its_last_event(tmp_path, monkeypatch):
    mapping_path = tmp_path / "mapping.toml"
    mapping_path.write_text('[orders]\ntopic = "jobs"\nexplode = "changes"')
    settings = Settings(mapping=str(mapping_path))
    monkeypatch.setattr(event_time_merger, "_MAX_RELEASED_EVENTS", 4)
    # Every record has two future events, and every other one also has two invalid elements.
    log = {}
    for offset in range(6):
        times = [START_MS + 10 * offset + index for index in range(10)] + [2 * NOW_MS] * 2 + ["?"] * (offset % 2 * 2)
        record = {"order_id": offset, "type": "picked_up", "changes": [{"ts": ts} for ts in times]}
        log[offset] = json.dumps(record).encode()
    buffers = [PartitionBuffer("jobs", 0, BROADCAST_EVENTS, next_offset=0)]
    merger = event_time_merger.EventTimeMerger(buffers, interval_ms=HOUR, watermark_ms=0, max_event_time_ms=0)
    reader = SourceReader(settings, StubFetcher({("jobs", 0): log}, random.Random(0)), merger, {}, lambda: NOW_MS)
    times = []
    rejected_offsets = []
    event_counts = []
    for batch in iter_input_batches(reader):
        for event, record in list_events_with_records(batch):
            assert record.value == log[record.offset] == log[int(event.order_id)]
            times.append(event.ts)
        rejected_offsets += [record.offset for record, _ in batch.rejected_records]
        event_counts.append(len(times))
        assert len(times) == 60 or batch.read_position.next_offsets == [len(times) // 10]
        assert sum(len(group.records_by_offset) for group in batch.orders) <= 2
    assert times == list(range(START_MS, START_MS + 60))
    assert sorted(rejected_offsets) == list(log)
    assert any(event_count % 10 for event_count in event_counts)


def test_large_records_count_against_buffer_limit_by_size():
    source = GeneratedSource(seed=0, padding_length=2500)
    buffered_record_counts = [
        sum(
            batch.records.record_count
            for buffer in source.buffers
            for batch in buffer.pending_batches
            if b"padding" in batch.records.packed_values
        )
        for _ in iter_input_batches(source.reader)
    ]
    assert 0 < max(buffered_record_counts) < MAX_BUFFERED_EVENTS / 2


def test_courier_ids_cross_pipe_once_and_list_is_replaced_past_limit(monkeypatch):
    monkeypatch.setattr(ping_columns, "MAX_INTERNED_IDS", 100)
    reader = GeneratedSource(seed=0).reader
    encoder = BatchEncoder()
    decoder = ReplyDecoder()
    id_lists = {}
    sent_id_count = 0
    for _ in range(300):
        message = encoder.encode_batch(reader.read_batch(0, is_connected=True))
        sent_id_count += len(msgspec.msgpack.decode(message, type=InputBatch).courier_ids)
        courier_ids = decoder.decode_reply(message).courier_ids
        id_lists[id(courier_ids)] = courier_ids
    id_counts = [len(courier_ids) for courier_ids in id_lists.values() if courier_ids]
    assert sum(id_counts) == sent_id_count
    assert len(id_counts) > 3
    assert min(id_counts[:-1]) > 100
    assert max(id_counts) < 100 + MAX_BUFFERED_EVENTS


def test_request_is_released_as_soon_as_every_partition_is_at_end():
    ping_key, order_key = ((topic, 0) for topic in TOPIC_KINDS)
    event = {"type": "assigned", "order_id": "a", "courier_id": "c", "ts": START_MS, "lat": 1, "lng": 2}
    messages = [Message(value=json.dumps(event).encode(), timestamp=(1, NOW_MS))]
    fetcher = StubFetcher({ping_key: {}, order_key: {}}, random.Random(0))
    # The empty fetch is what a repeated end-of-partition event gives. A fourth fetch would raise `StopIteration`.
    fetches = iter(
        [
            [],
            [RecordBatch(*order_key, next_offset=1, end_offset=1, record_count=1, messages=messages)],
            [RecordBatch(*ping_key, next_offset=0, end_offset=0)],
        ]
    )
    fetcher.fetch_batches = lambda _timeout_s: next(fetches)
    batch = make_reader(fetcher, make_buffers([ping_key, order_key]), {}).read_batch(60, is_connected=True)
    assert [envelope.event.order_id for envelope in batch.build_envelopes()] == ["a"]


def test_combined_batch_has_all_events_with_pings_in_time_order():
    second, first, *_ = [batch for batch in iter_input_batches(GeneratedSource(2).reader) if batch.event_count > 20]
    pings = [*list_pings(first), *list_pings(second)]
    other_events = [*list_events_with_records(first), *list_events_with_records(second)]
    first.read_position.is_catching_up = False
    first.append_batch(second)
    assert list_pings(first) == sorted(pings, key=lambda ping: ping.ts) != pings
    assert list_events_with_records(first) == other_events
    assert first.event_count == len(pings) + len(other_events)
    assert first.read_position == second.read_position


def test_outlier_timestamp_at_end_of_fetch_does_not_delay_its_partition():
    rng = random.Random(0)
    # Every fetch has 20 records, so offset 19 is the last of one.
    rng.choice = lambda options: options[-1]
    logs = {}
    for partition in range(2):
        timestamps = [START_MS + 1000 * offset for offset in range(2000)]
        if partition == 0:
            timestamps[19] += 5 * HOUR
        values = [msgspec.json.encode({"courier_id": "c", "ts": ts, "lat": 1, "lng": 2}) for ts in timestamps]
        logs[SETTINGS.topic(PINGS_TOPIC), partition] = dict(enumerate(values))
    watermark_ms = 0
    max_lateness_ms = 0
    for batch in iter_input_batches(make_reader(StubFetcher(logs, rng), make_buffers(logs), {})):
        max_lateness_ms = max([max_lateness_ms, *(watermark_ms - ping.ts for ping in list_pings(batch))])
        watermark_ms = batch.read_position.watermark_ms
    assert max_lateness_ms < 60_000
