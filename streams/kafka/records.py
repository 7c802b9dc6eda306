"""Kafka records as plain data. A buffered one is packed, so it costs only its bytes."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property
from typing import Any
from zlib import crc32

import msgspec
from confluent_kafka import Message
from msgspec import Struct

from curbcast.schemas.decoding.schema_headers import get_prefixed_key, get_prefixed_values

# A topic's full name and a partition number.
type PartitionKey = tuple[str, int]

_TYPICAL_RECORD_BYTES = 256
encode_msgpack = msgspec.msgpack.Encoder().encode
decode_bytes_list = msgspec.msgpack.Decoder(list[bytes | None]).decode
_decode_timestamps = msgspec.msgpack.Decoder(list[tuple[int, int]]).decode


def format_partition_name(key: PartitionKey) -> str:
    """Return the name of the partition `key` in checkpoints and heartbeats."""
    topic, partition = key
    return f"{topic}/{partition}"


def describe_partition(key: PartitionKey) -> str:
    """Return the name of the partition `key` in messages."""
    topic, partition = key
    return f"{topic} partition {partition}"


class RecordFingerprint(Struct, array_like=True, frozen=True, gc=False):
    """Distinguishes a record from one that takes its offset after a log truncation."""

    offset: int
    # -1 if the broker has no leader epochs.
    leader_epoch: int
    published_at_ms: int
    value_crc32: int


def get_leader_epoch(message: Any) -> int:
    """Return the leader epoch of `message`, a record from a consumer, or -1 if the broker has no epochs."""
    leader_epoch: int | None = message.leader_epoch()
    return -1 if leader_epoch is None else leader_epoch


def compute_fingerprint(message: Any) -> RecordFingerprint:
    """Return the fingerprint of `message`, a record from a consumer."""
    _, published_at_ms = message.timestamp()
    value_crc32 = crc32(message.value() or b"")
    return RecordFingerprint(message.offset(), get_leader_epoch(message), published_at_ms, value_crc32)


class KafkaRecord(Struct, array_like=True, gc=False):
    topic: str
    partition: int
    offset: int
    key: bytes | None
    value: bytes | None

    @property
    def location(self) -> tuple[str, int, int]:
        return self.topic, self.partition, self.offset


class RecordBatch(Struct, dict=True):
    """Consecutive records of one partition. An empty batch only reports the partition's end offset."""

    topic: str
    partition: int
    # Transaction markers and aborted records can put it further than one past the last record.
    next_offset: int
    # The partition's end offset, as of the last fetch.
    end_offset: int
    first_offset: int = 0
    record_count: int = 0
    # The offset of each record, only if compaction or transactions left gaps.
    sparse_offsets: list[int] | None = None
    packed_values: bytes = encode_msgpack([])
    packed_keys: bytes = encode_msgpack([])
    # For each record, the type and the value of its Kafka timestamp.
    packed_timestamps: bytes = encode_msgpack([])
    first_published_at_ms: int = 0
    last_published_at_ms: int = 0
    # Of the last record.
    fingerprint: RecordFingerprint | None = None
    # The leader epoch of each record, only if they differ.
    leader_epochs: list[int] | None = None
    # The client's messages, which stand in for the packed fields until `release_messages`.
    messages: list[Any] | None = None
    has_schema_headers: bool = False

    @property
    def memory_weight(self) -> int:
        """The size that counts against buffer limits: the record count, or more if the records are large."""
        return max(self.record_count, len(self.packed_values) // _TYPICAL_RECORD_BYTES)

    @property
    def offsets(self) -> Sequence[int]:
        return self.sparse_offsets or range(self.first_offset, self.first_offset + self.record_count)

    @cached_property
    def values(self) -> list[bytes | None]:
        return self.read_values()

    @cached_property
    def keys(self) -> list[bytes | None]:
        return self._read_keys()

    def release_messages(self, packs_records: bool) -> None:
        """Free `messages`. Unless `packs_records`, only the offsets and leader epochs remain."""
        if self.messages and packs_records:
            self.packed_values = encode_msgpack(self.read_values())
            self.packed_keys = encode_msgpack(self._read_keys())
            self.packed_timestamps = encode_msgpack(list(map(Message.timestamp, self.messages)))
        self.messages = None
        vars(self).clear()

    def read_values(self) -> list[bytes | None]:
        """Return each record's value. Unlike `values`, it does not keep them unpacked."""
        if self.messages is None:
            return decode_bytes_list(self.packed_values)
        return (
            get_prefixed_values(self.messages) if self.has_schema_headers else list(map(Message.value, self.messages))
        )

    def get_key(self, index: int) -> bytes | None:
        return self.keys[index]

    def get_timestamps(self) -> list[int]:
        """Return each record's Kafka timestamp."""
        pairs = map(Message.timestamp, self.messages) if self.messages else _decode_timestamps(self.packed_timestamps)
        return [timestamp_ms for _, timestamp_ms in pairs]

    def select_timestamps(self, offsets: Sequence[int]) -> list[int]:
        """Return the Kafka timestamp of the record at each of `offsets`."""
        timestamps_ms = self.get_timestamps()
        if offsets == self.offsets:
            return timestamps_ms
        return [timestamps_ms[self._get_index(offset)] for offset in offsets]

    def slice_records(
        self, first_offset: int, last_offset: int
    ) -> tuple[list[int], list[bytes | None], list[bytes | None]]:
        """Return the offsets, the keys and the values from `first_offset` to `last_offset`, inclusive."""
        indexes = slice(self._get_index(first_offset), self._get_index(last_offset) + 1)
        return list(self.offsets[indexes]), self.keys[indexes], self.values[indexes]

    def get_record(self, offset: int) -> KafkaRecord:
        index = self._get_index(offset)
        return KafkaRecord(self.topic, self.partition, offset, self.keys[index], self.values[index])

    def get_leader_epoch(self, offset: int) -> int:
        """Return the leader epoch of the record at `offset`, or -1 if it is unknown."""
        if self.leader_epochs:
            return self.leader_epochs[self._get_index(offset)]
        return self.fingerprint.leader_epoch if self.fingerprint else -1

    def _read_keys(self) -> list[bytes | None]:
        if self.messages is None:
            return decode_bytes_list(self.packed_keys)
        return list(map(get_prefixed_key if self.has_schema_headers else Message.key, self.messages))

    def _get_index(self, offset: int) -> int:
        return bisect_left(self.sparse_offsets, offset) if self.sparse_offsets else offset - self.first_offset
