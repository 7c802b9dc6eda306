"""Finds the records in Kafka that a backfill must read."""

from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass, field

from confluent_kafka import Consumer, TopicPartition

from curbcast.features.state.table import BROADCAST_SCOPE
from curbcast.features.views.accumulators import Accumulator
from curbcast.schemas.catalog import get_topic_name
from curbcast.schemas.decoding import build_topic_decoders
from curbcast.schemas.internal import CONTROL_TOPIC, PING_RELAY_TOPIC
from curbcast.schemas.settings import HOUR, Settings, parse_duration_ms
from curbcast.streams.backfill.job import BackfillJob
from curbcast.streams.checkpoint.state_metadata import StateMetadata, fetch_offset_bounds, get_source_topic_kinds
from curbcast.streams.kafka.clients import KAFKA_TIMEOUT_S, KafkaUnavailable, make_consumer, translate_kafka_errors
from curbcast.streams.kafka.records import PartitionKey, describe_partition, format_partition_name
from curbcast.streams.source.partition_buffer import PartitionBuffer

# How far a producer's clock, which sets a record's Kafka timestamp, may be behind the event's time.
_MAX_CLOCK_SKEW_MS = HOUR


@dataclass
class HistoryRange:
    """`buffers`, each at its first offset, and their `end_offsets`."""

    buffers: list[PartitionBuffer] = field(default_factory=list)
    end_offsets: dict[PartitionKey, int] = field(default_factory=dict)
    # By topic: the time before which Kafka has deleted records that are needed.
    deleted_before_ms: dict[str, int] = field(default_factory=dict)


def list_source_topics(settings: Settings, accumulator: Accumulator) -> list[str]:
    """Return the topics that have the events of `accumulator`."""
    topic = build_topic_decoders(settings)[get_topic_name(accumulator.selection.source)].topic
    return [topic, settings.topic(PING_RELAY_TOPIC)] if accumulator.is_on_pings else [topic]


def find_history_range(
    settings: Settings, metadata: StateMetadata, job: BackfillJob, accumulators: Iterable[Accumulator]
) -> HistoryRange:
    """Return what `job`, which is for `accumulators`, must read, and the control topic. Raises `KafkaUnavailable`."""
    added_at_ms = min(coverage.from_ms for coverage in job.coverages)
    since_ms_by_topic = {settings.topic(CONTROL_TOPIC): 0}
    for accumulator in accumulators:
        since_ms = added_at_ms - _compute_lookback_ms(settings, accumulator)
        for topic in list_source_topics(settings, accumulator):
            since_ms_by_topic[topic] = min(since_ms, since_ms_by_topic.get(topic, since_ms))
    topic_kinds = get_source_topic_kinds(settings)
    history = HistoryRange()
    with closing(make_consumer(settings)) as consumer, translate_kafka_errors("cannot read the history of a view"):
        for topic in since_ms_by_topic.keys() & metadata.topics.keys():
            kind = topic_kinds[topic]
            bounds = fetch_offset_bounds(consumer, topic, metadata.topics[topic].partition_count)
            for partition, (first_offset, log_end_offset) in enumerate(bounds):
                key = (topic, partition)
                start_offset = first_offset
                end_offset = log_end_offset
                if kind != CONTROL_TOPIC:
                    if job.scope not in (BROADCAST_SCOPE, partition % metadata.shard_count):
                        continue
                    end_offset = min(end_offset, job.end_offsets.get(format_partition_name(key), 0))
                    start_offset = max(first_offset, _find_offset(consumer, key, since_ms_by_topic[topic]))
                    if end_offset and start_offset == first_offset > max(0, metadata.get_start_offset(*key)):
                        has_records = first_offset < end_offset
                        first_ms = _fetch_timestamp_ms(consumer, key, first_offset) if has_records else added_at_ms
                        history.deleted_before_ms[topic] = max(first_ms, history.deleted_before_ms.get(topic, 0))
                if start_offset < end_offset:
                    history.buffers.append(
                        PartitionBuffer(*key, kind, start_offset, topic_id=metadata.topics[topic].id)
                    )
                    history.end_offsets[key] = end_offset
    return history


def _compute_lookback_ms(settings: Settings, accumulator: Accumulator) -> int:
    """An order's or a ride's earlier events decide whether an event is a duplicate, and give an outcome its fields."""
    row_ttls = {"orders": settings.keep_orders, "trips": settings.keep_requests}
    row_ttl_ms = parse_duration_ms(row_ttls.get(accumulator.selection.source, "0s"))
    return accumulator.retention_ms + accumulator.step_ms + row_ttl_ms + _MAX_CLOCK_SKEW_MS


def _find_offset(consumer: Consumer, key: PartitionKey, since_ms: int) -> int:
    """Return the first offset of `key` with a timestamp from `since_ms` on. It is negative if the broker finds none."""
    (result,) = consumer.offsets_for_times([TopicPartition(*key, max(since_ms, 0))], KAFKA_TIMEOUT_S)
    return result.offset


def _fetch_timestamp_ms(consumer: Consumer, key: PartitionKey, offset: int) -> int:
    """Return the Kafka timestamp of the first record of `key` from `offset` on."""
    consumer.assign([TopicPartition(*key, offset)])
    message = consumer.poll(KAFKA_TIMEOUT_S)
    if message is None or message.error():
        raise KafkaUnavailable(f"cannot read offset {offset} of {describe_partition(key)}")
    return message.timestamp()[1]
