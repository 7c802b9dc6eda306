"""Random access to the records of one partition, to compare its log with what was read from it earlier."""

import time
from collections.abc import Sequence

from confluent_kafka import OFFSET_BEGINNING, OFFSET_END, Consumer, KafkaError, TopicPartition

from curbcast.schemas.settings import Settings
from curbcast.streams.kafka.clients import KAFKA_TIMEOUT_S, KafkaUnavailable, make_consumer, translate_kafka_errors
from curbcast.streams.kafka.records import PartitionKey, RecordFingerprint, compute_fingerprint, describe_partition


def make_random_access_consumer(settings: Settings) -> Consumer:
    """Create a consumer for `PartitionLog`, which uses only the first record of each fetch."""
    return make_consumer(settings, max_partition_fetch_bytes=16_384, queued_min_messages=1, fetch_wait_max_ms=2)


def open_partition_logs(consumer: Consumer, keys: Sequence[PartitionKey]) -> list[PartitionLog]:
    """Return the logs of the partitions `keys`, after two requests to each leader. Raises `KafkaUnavailable`."""
    if not keys:
        return []
    first_offsets = _fetch_offsets(consumer, keys, OFFSET_BEGINNING)
    end_offsets = _fetch_offsets(consumer, keys, OFFSET_END)
    return [PartitionLog(consumer, key, first_offsets[key], end_offsets[key]) for key in keys]


def _fetch_offsets(consumer: Consumer, keys: Sequence[PartitionKey], logical_offset: int) -> dict[PartitionKey, int]:
    """Resolve `logical_offset` in each of `keys`. Kafka takes those two values in place of a timestamp."""
    with translate_kafka_errors(f"cannot read the offsets of {', '.join(sorted({topic for topic, _ in keys}))}"):
        results = consumer.offsets_for_times([TopicPartition(*key, logical_offset) for key in keys], KAFKA_TIMEOUT_S)
    for result in results:
        if result.error or result.offset < 0:
            cause = result.error.str() if result.error else "its leader does not respond"
            raise KafkaUnavailable(f"cannot read {describe_partition((result.topic, result.partition))}: {cause}")
    return {(result.topic, result.partition): result.offset for result in results}


class PartitionLog:
    """The committed records of the partition `key`, read through `consumer`. Methods raise `KafkaUnavailable`."""

    def __init__(self, consumer: Consumer, key: PartitionKey, first_offset: int, end_offset: int) -> None:
        self._consumer = consumer
        self._key = key
        self._error_prefix = f"cannot read {describe_partition(key)}"
        self._fingerprints: dict[int, RecordFingerprint | None] = {}
        self.first_offset = first_offset
        self.end_offset = end_offset

    def read_fingerprint(self, offset: int) -> RecordFingerprint | None:
        """Return the fingerprint of the first record at or after `offset`, or None if there is none."""
        if offset >= self.end_offset:
            return None
        if offset not in self._fingerprints:
            with translate_kafka_errors(self._error_prefix):
                self._consumer.assign([TopicPartition(*self._key, offset)])
                self._fingerprints[offset] = self._poll_fingerprint()
                self._consumer.unassign()
        return self._fingerprints[offset]

    def read_last_epoch(self) -> int:
        """Return the leader epoch of the last record, which may precede a transaction marker, or -1 if unknown."""
        for offset in (self.end_offset - 1, self.end_offset - 2):
            if offset >= self.first_offset and (fingerprint := self.read_fingerprint(offset)):
                return fingerprint.leader_epoch
        return -1

    def find_offset_after(self, published_at_ms: int) -> int:
        """Return the first offset whose Kafka timestamp is later than `published_at_ms`, or the end offset."""
        with translate_kafka_errors(self._error_prefix):
            query = TopicPartition(*self._key, published_at_ms + 1)
            (result,) = self._consumer.offsets_for_times([query], KAFKA_TIMEOUT_S)
        return result.offset if result.offset >= 0 else self.end_offset

    def _poll_fingerprint(self) -> RecordFingerprint | None:
        deadline_s = time.monotonic() + KAFKA_TIMEOUT_S
        while (timeout_s := deadline_s - time.monotonic()) > 0:
            if (message := self._consumer.poll(timeout_s)) is None:
                continue
            if (error := message.error()) is None:
                return compute_fingerprint(message)
            if error.code() == KafkaError._PARTITION_EOF:
                return None
            raise KafkaUnavailable(f"{self._error_prefix}: {error.str()}")
        raise KafkaUnavailable(f"{self._error_prefix}: no response within {KAFKA_TIMEOUT_S:g} s")
