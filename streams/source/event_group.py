"""Events other than pings as they cross the pipe. Their records stay packed, since few are ever needed."""

from collections.abc import Iterator
from functools import cached_property
from itertools import repeat
from typing import Any

import msgspec
from msgspec import Struct

from curbcast.schemas.batch import EventEnvelope, build_envelope
from curbcast.streams.kafka.records import KafkaRecord, encode_msgpack
from curbcast.streams.source.event_chunk import EventChunk

_decode_records = msgspec.msgpack.Decoder(tuple[list[int], list[bytes | None], list[bytes | None]]).decode


class EventGroup[E](Struct, array_like=True, dict=True):
    """`events` of one type from one partition, and the offset of each."""

    topic: str
    partition: int
    events: list[E]
    offsets: list[int]
    # The offsets, the keys and the values of the records. One with several events occurs once.
    packed_records: bytes

    @cached_property
    def records_by_offset(self) -> dict[int, KafkaRecord]:
        return {
            offset: KafkaRecord(self.topic, self.partition, offset, key, value)
            for offset, key, value in zip(*_decode_records(self.packed_records), strict=True)
        }

    def iter_envelopes(self) -> Iterator[EventEnvelope]:
        """Yield each event's envelope, whose `source` is a `RecordReference`."""
        events: list[Any] = self.events
        return map(build_envelope, events, map(RecordReference, repeat(self), self.offsets, strict=False), strict=True)


class RecordReference(Struct, gc=False):
    """The record at `offset` in `group`."""

    group: EventGroup[Any]
    offset: int

    @property
    def topic(self) -> str:
        return self.group.topic

    @property
    def partition(self) -> int:
        return self.group.partition

    @property
    def location(self) -> tuple[str, int, int]:
        return self.topic, self.partition, self.offset

    def load_record(self) -> KafkaRecord:
        return self.group.records_by_offset[self.offset]


def build_event_groups(chunk: EventChunk) -> Iterator[tuple[type, EventGroup[Any]]]:
    """Yield each event type in `chunk` with the group of its events."""
    event_types = set(map(type, chunk.events))
    for event_type in event_types:
        subset = chunk
        if len(event_types) > 1:
            other_indexes = {index for index, event in enumerate(chunk.events) if type(event) is not event_type}
            subset = chunk.remove_events(other_indexes)
        records = chunk.records
        packed_records = encode_msgpack(records.slice_records(subset.offsets[0], subset.offsets[-1]))
        yield event_type, EventGroup(records.topic, records.partition, subset.events, [*subset.offsets], packed_records)
