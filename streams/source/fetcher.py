"""Fetches assigned partitions from Kafka as record batches, and detects a log that is truncated meanwhile."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from confluent_kafka import KafkaError, Message, TopicPartition

from curbcast.schemas.settings import Settings
from curbcast.streams.kafka.clients import KAFKA_TIMEOUT_S, KafkaUnavailable, make_consumer, translate_kafka_errors
from curbcast.streams.kafka.records import (
    PartitionKey,
    RecordBatch,
    RecordFingerprint,
    compute_fingerprint,
    describe_partition,
    get_leader_epoch,
)

# Large enough to amortize the fixed cost of a fetch and of its record batches.
_CONSUME_BATCH_SIZE = 4000
_CONSUMER_OPTIONS: dict[str, Any] = {
    # The merger buffers one fetch of every partition, which favours a small value. But a producer batch that is larger
    # than this is returned only for the request's first partition, and the others starve.
    "max_partition_fetch_bytes": 512 * 1024,
    "queued_min_messages": 10_000,
    # This also limits a whole fetch, without conflicting with a user's `message.max.bytes`.
    "queued_max_messages_kbytes": 8192,
}
_READ_ERROR_PREFIX = "cannot read from Kafka"


class LogChanged(KafkaUnavailable):
    """A record that was read is no longer in its log. The next task compares the checkpoint with the log."""


@dataclass(slots=True)
class _FetchCursor:
    next_offset: int
    # Of the furthest record that this fetcher or a checkpoint has seen.
    fingerprint: RecordFingerprint | None
    # A record of a later epoch is accepted only after a verification.
    leader_epoch: int
    # The partition's end offset, if the caller already knows that it has reached it.
    reported_end_offset: int = -1
    is_paused: bool = False
    # Whether the next fetch is of the record `fingerprint`, to verify that the log still has it.
    is_verifying: bool = False


class PartitionFetcher:
    """Verifies a partition after a new leader epoch or a lost connection, since a broker may have lost records.

    librdkafka's own validation covers neither a partition that has delivered no record yet nor a repeated epoch.
    """

    def __init__(self, settings: Settings, topics: Iterable[str]) -> None:
        """Connect, and block until the metadata of `topics` is known."""
        self._consumer = make_consumer(settings, error_cb=self._on_client_error, **_CONSUMER_OPTIONS)
        self._has_schema_registry = bool(settings.schema_registry)
        self._cursors: dict[PartitionKey, _FetchCursor] = {}
        self._has_lost_connection = False
        # Without this, the client takes half a second or more to find the partitions' leaders.
        with translate_kafka_errors(_READ_ERROR_PREFIX):
            for topic in topics:
                self._consumer.list_topics(topic, KAFKA_TIMEOUT_S)

    def assign_partitions(self, positions: Iterable[tuple[str, int, int, RecordFingerprint | None]]) -> None:
        """Start fetching at each (topic, partition, offset, fingerprint of a record in its log) of `positions`."""
        self._cursors = {
            (topic, partition): _FetchCursor(offset, fingerprint, fingerprint.leader_epoch if fingerprint else -1)
            for topic, partition, offset, fingerprint in positions
        }
        self.resume_partitions(list(self._cursors))

    def pause_partitions(self, partitions: list[PartitionKey]) -> None:
        for key in partitions:
            self._cursors[key].is_paused = True
        # Unlike the client's `pause` and `resume`, reassigning makes the offset at which reading resumes explicit.
        with translate_kafka_errors(_READ_ERROR_PREFIX):
            self._consumer.incremental_unassign([TopicPartition(*key) for key in partitions])

    def resume_partitions(self, partitions: list[PartitionKey]) -> None:
        assignments = []
        for key in partitions:
            cursor = self._cursors[key]
            cursor.is_paused = False
            cursor.reported_end_offset = -1
            offset = cursor.fingerprint.offset if cursor.is_verifying and cursor.fingerprint else cursor.next_offset
            assignments.append(TopicPartition(*key, offset))
        with translate_kafka_errors(_READ_ERROR_PREFIX):
            self._consumer.incremental_assign(assignments)

    def verify_partitions(self, partitions: list[PartitionKey]) -> None:
        """Have `fetch_batches` check that the logs of `partitions` are intact, and report their ends again."""
        for key in partitions:
            self._cursors[key].is_verifying = self._cursors[key].fingerprint is not None
        self._reassign_partitions([key for key in partitions if not self._cursors[key].is_paused])

    def fetch_batches(self, timeout_s: float) -> list[RecordBatch]:
        """Block for up to `timeout_s`. Raises `KafkaUnavailable`, of which `LogChanged` is a subclass."""
        with translate_kafka_errors(_READ_ERROR_PREFIX):
            # `consume` alone would wait for the whole timeout unless its batch filled up.
            first_message = self._consumer.poll(timeout_s)
            messages = [] if first_message is None else [first_message, *self._consumer.consume(_CONSUME_BATCH_SIZE, 0)]
            if self._has_lost_connection:
                self._has_lost_connection = False
                self.verify_partitions(list(self._cursors))
                return []
            batches: list[RecordBatch] = []
            # Their remaining messages were fetched from the previous offset.
            reassigned_partitions: set[PartitionKey] = set()
            for topic, topic_messages in groupby(messages, Message.topic):
                for partition, grouped_messages in groupby(topic_messages, Message.partition):
                    key = (topic or "", partition or 0)
                    partition_messages = list(grouped_messages)
                    if key in reassigned_partitions:
                        continue
                    if (new_batches := self._build_batches(key, partition_messages)) is None:
                        reassigned_partitions.add(key)
                    else:
                        batches += new_batches
            return batches

    def close(self) -> None:
        self._consumer.close()

    def _on_client_error(self, error: KafkaError) -> None:
        self._has_lost_connection |= error.code() == KafkaError._TRANSPORT

    def _reassign_partitions(self, partitions: list[PartitionKey]) -> None:
        self.pause_partitions(partitions)
        self.resume_partitions(partitions)

    # The client's type stubs make a message's offset optional, so these methods take `Any`.
    def _build_batches(self, key: PartitionKey, messages: list[Any]) -> list[RecordBatch] | None:
        """Return the batches of `messages`, or None if they are discarded and the partition `key` is reassigned."""
        # The common case runs no Python code per message.
        has_events = any(map(Message.error, messages))
        records = messages
        if has_events:
            for event in filter(Message.error, messages):
                _raise_unless_end_of_partition(key, event.error())
            records = [message for message in messages if not message.error()]
        cursor = self._cursors[key]
        if cursor.is_verifying:
            if not records or compute_fingerprint(records[0]) != cursor.fingerprint:
                raise LogChanged(f"{describe_partition(key)} no longer has a record that was read from it")
            cursor.is_verifying = False
            self._reassign_partitions([key])
            return None
        fingerprint = compute_fingerprint(records[-1]) if records else None
        if fingerprint and fingerprint.leader_epoch > cursor.leader_epoch:
            cursor.leader_epoch = fingerprint.leader_epoch
            if cursor.fingerprint:
                self.verify_partitions([key])
                return None
        batches = [self._build_record_batch(key, records, fingerprint)] if fingerprint else []
        if has_events and messages[-1].error():
            batches += self._report_end_offset(key, messages[-1].offset())
        return batches

    def _build_record_batch(
        self, key: PartitionKey, messages: list[Any], last_record: RecordFingerprint
    ) -> RecordBatch:
        first_offset = messages[0].offset()
        next_offset = last_record.offset + 1
        _, first_published_at_ms = messages[0].timestamp()
        _, end_offset = self._consumer.get_watermark_offsets(TopicPartition(*key), cached=True)
        cursor = self._cursors[key]
        cursor.next_offset = next_offset
        cursor.reported_end_offset = end_offset if next_offset >= end_offset else -1
        if cursor.fingerprint is None or last_record.offset > cursor.fingerprint.offset:
            cursor.fingerprint = last_record
        has_gaps = next_offset - first_offset != len(messages)
        has_several_epochs = get_leader_epoch(messages[0]) != last_record.leader_epoch
        return RecordBatch(
            *key,
            next_offset=next_offset,
            end_offset=end_offset,
            first_offset=first_offset,
            record_count=len(messages),
            sparse_offsets=[message.offset() for message in messages] if has_gaps else None,
            first_published_at_ms=first_published_at_ms,
            last_published_at_ms=last_record.published_at_ms,
            fingerprint=last_record,
            leader_epochs=list(map(get_leader_epoch, messages)) if has_several_epochs else None,
            messages=messages,
            has_schema_headers=self._has_schema_registry and any(map(Message.headers, messages)),
        )

    def _report_end_offset(self, key: PartitionKey, end_offset: int) -> list[RecordBatch]:
        """Return an empty batch for the `end_offset` of the partition `key`, unless it is already reported."""
        cursor = self._cursors[key]
        end_offset = max(cursor.next_offset, end_offset)
        if cursor.reported_end_offset == end_offset:
            return []
        cursor.next_offset = end_offset
        cursor.reported_end_offset = end_offset
        return [RecordBatch(*key, next_offset=end_offset, end_offset=end_offset)]


def _raise_unless_end_of_partition(key: PartitionKey, error: KafkaError) -> None:
    topic, _ = key
    if error.code() == KafkaError._AUTO_OFFSET_RESET:
        raise LogChanged(f"{describe_partition(key)} no longer has the offset that was being read: {error.str()}")
    if error.code() != KafkaError._PARTITION_EOF:
        raise KafkaUnavailable(f"cannot read {topic or 'from Kafka'}: {error.str()}")
