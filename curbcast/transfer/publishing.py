"""Sends batches of events to the native input topics, with the keys of the workers' fast path."""

import time
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from operator import attrgetter

import msgspec
from confluent_kafka import TopicPartition

from curbcast.client.publisher import get_event_topic_name, get_key_field
from curbcast.schemas.batch import EventBatch, get_first_timestamp, get_timestamp
from curbcast.schemas.catalog import get_topic_name
from curbcast.schemas.definitions import load_feature_definitions
from curbcast.schemas.events import KEY_FIELDS, PINGS_TOPIC
from curbcast.schemas.extra_values import flatten_event
from curbcast.schemas.settings import SECOND, Settings
from curbcast.streams.kafka.clients import KAFKA_TIMEOUT_S, CheckedProducer, make_consumer, translate_kafka_errors

# Large batches compress well, which matters on a broker with little retention.
_BULK_OPTIONS = {"compression_type": "zstd", "linger_ms": 100, "batch_size": 900_000, "batch_num_messages": 20_000}
_PACED_OPTIONS = {"compression_type": "zstd", "linger_ms": 2}
_MAX_SLEEP_S = 0.5
_SLEEP_MARGIN_S = 0.001

# By (topic, partition): the low and the high watermark offset.
type PartitionBounds = dict[tuple[str, int], tuple[int, int]]


def publish_batches(batches: Iterable[EventBatch], settings: Settings, speed: float | None = None) -> Counter[str]:
    """Send `batches`, and return the record count of each topic once Kafka has acknowledged them all.

    `speed` is the ratio of event time to wall time. With None, events are sent as fast as possible.
    """
    producer = CheckedProducer(settings, **(_PACED_OPTIONS if speed else _BULK_OPTIONS))
    sent_counts: Counter[str] = Counter()
    extended_topic_names = {get_topic_name(field.table) for field in load_feature_definitions(settings).fields}
    if speed:
        batches = _pace_batches(batches, speed, producer)
    for batch in batches:
        other_events: dict[str, list[object]] = {}
        for envelope in batch.envelopes:
            other_events.setdefault(str(get_event_topic_name(envelope.event)), []).append(envelope.event)
        events_by_topic: dict[str, Sequence[object]] = {PINGS_TOPIC: batch.pings.list_pings(), **other_events}
        for topic_name, events in events_by_topic.items():
            if events:
                topic = settings.topic(topic_name)
                has_extras = topic_name in extended_topic_names or topic_name not in KEY_FIELDS
                records = list(map(flatten_event, events)) if has_extras else events
                keys = map(attrgetter(get_key_field(topic_name)), events)
                _send_records(producer, topic, records, keys)
                sent_counts[topic] += len(events)
        _check_deliveries(producer)
    producer.flush()
    return sent_counts


def fetch_partition_bounds(settings: Settings, topics: Sequence[str]) -> PartitionBounds:
    """Return the watermark offsets of every partition of `topics`."""
    with (
        translate_kafka_errors("cannot reach Kafka"),
        closing(make_consumer(settings, f"{settings.prefix}.reader")) as consumer,
    ):
        metadata = consumer.list_topics(timeout=KAFKA_TIMEOUT_S).topics
        return {
            (topic, partition): consumer.get_watermark_offsets(TopicPartition(topic, partition), KAFKA_TIMEOUT_S)
            for topic in topics
            for partition in metadata[topic].partitions
        }


def count_dropped_records(before: PartitionBounds, after: PartitionBounds) -> int:
    """Return how many of the records appended since `before` retention had already deleted at `after`."""
    dropped_count = 0
    for topic_partition, (_, previous_end_offset) in before.items():
        low_offset, _ = after[topic_partition]
        dropped_count += max(0, low_offset - previous_end_offset)
    return dropped_count


def _send_records(producer: CheckedProducer, topic: str, records: Sequence[object], keys: Iterable[str]) -> None:
    # One encoder call per batch, and `produce` without the `send_record` wrapper, save two Python calls per event.
    # Splitting is safe, because JSON escapes the line breaks inside strings.
    values = msgspec.json.Encoder().encode_lines(records).split(b"\n")
    produce = producer.producer.produce
    with translate_kafka_errors(f"Kafka refused a record for {topic}"):
        for value, key in zip(values, keys, strict=False):
            try:
                produce(topic, value, key)
            except BufferError:
                producer.send_record(topic, value, key)


def _check_deliveries(producer: CheckedProducer) -> None:
    producer.producer.poll(0)
    producer.raise_if_delivery_failed()


def _pace_batches(batches: Iterable[EventBatch], speed: float, producer: CheckedProducer) -> Iterator[EventBatch]:
    """Split `batches`, and yield each part when its events are due at `speed` times real time."""
    first_event_ms: int | None = None
    start_time_s = 0.0
    for batch in batches:
        while batch.pings or batch.envelopes:
            next_event_ms = get_first_timestamp(batch)
            if first_event_ms is None:
                first_event_ms = next_event_ms
                start_time_s = time.monotonic()
            due_ms = first_event_ms + (time.monotonic() - start_time_s) * speed * SECOND
            if due_ms < next_event_ms:
                time.sleep(min((next_event_ms - due_ms) / speed / SECOND + _SLEEP_MARGIN_S, _MAX_SLEEP_S))
                _check_deliveries(producer)
                continue
            ping_count = bisect_right(batch.pings.rows["ts"], due_ms)
            envelope_count = bisect_right(batch.envelopes, due_ms, key=get_timestamp)
            yield EventBatch(batch.pings.slice_rows(0, ping_count), batch.envelopes[:envelope_count], next_event_ms)
            batch = EventBatch(batch.pings.slice_rows(ping_count), batch.envelopes[envelope_count:], batch.watermark_ms)
