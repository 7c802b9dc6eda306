"""Decodes a partition's record batches to event chunks, and checks the events' times against the clocks."""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from curbcast.schemas.decoding import DecodeResult, build_topic_decoders
from curbcast.schemas.decoding.repeated_hour import TimestampsGetter
from curbcast.schemas.definitions import load_feature_definitions
from curbcast.schemas.device_clock import MAX_CLOCK_SKEW_MS, correct_ping_time, may_have_wrong_clock
from curbcast.schemas.errors import BadRecord, escape_surrogates
from curbcast.schemas.events import PINGS_TOPIC
from curbcast.schemas.internal import (
    CITY_RELAY_TOPIC,
    CONTROL_TOPIC,
    PING_RELAY_TOPIC,
    BroadcastUpdate,
    ControlRecord,
    RelayedPings,
)
from curbcast.schemas.ping_columns import CourierInterner
from curbcast.schemas.settings import Settings, parse_duration_ms
from curbcast.streams.kafka.future_rejections import FutureRejections, format_future_event_reason
from curbcast.streams.kafka.records import RecordBatch
from curbcast.streams.source.event_chunk import EventChunk
from curbcast.streams.source.partition_buffer import BROADCAST_EVENTS, DecodedRecords, PartitionBuffer

_INTERNAL_RECORD_TYPES: dict[str, object] = {
    PING_RELAY_TOPIC: RelayedPings,
    CITY_RELAY_TOPIC: BroadcastUpdate,
    CONTROL_TOPIC: ControlRecord,
}

# Takes the records' values, a function that returns the key at an index, and one that returns all Kafka timestamps.
type DecodeFunction = Callable[[list[bytes | None], Callable[[int], bytes | None], TimestampsGetter], DecodeResult]


class RecordDecoder:
    def __init__(self, settings: Settings, future_rejections: FutureRejections | None) -> None:
        """The events in `future_rejections` stay rejected after the wall clock has reached them."""
        # The caller may replace it between two record batches.
        self.interner = CourierInterner(load_feature_definitions(settings).ping_layout)
        self._future_rejections = future_rejections
        self._max_future_ms = parse_duration_ms(settings.max_future)
        self._future_event_reason = format_future_event_reason(settings)
        topic_decoders = build_topic_decoders(settings)
        self._ping_decoder = topic_decoders.pop(PINGS_TOPIC)
        # A mapping can read several event types from one topic, so a topic can have several decoders.
        self._decoders: dict[str, list[DecodeFunction]] = {
            settings.topic(name): [_make_internal_decoder(record_type)]
            for name, record_type in _INTERNAL_RECORD_TYPES.items()
        }
        for decoder in topic_decoders.values():
            self._decoders.setdefault(decoder.topic, []).append(decoder.decode_values)

    def decode_records(self, buffer: PartitionBuffer, records: RecordBatch, now_ms: int) -> DecodedRecords:
        """Decode `records`, which belong to `buffer`, at the wall-clock time `now_ms`."""
        decoded = self._decode_values(buffer, records)
        if not decoded.chunk.offsets or buffer.topic_kind == CONTROL_TOPIC:
            return decoded
        times_ms = decoded.chunk.get_times_ms()
        decoded.max_event_time_ms = max_time_ms = int(times_ms[times_ms.argmax()])
        chunk = decoded.chunk
        if rejected_indexes := self._find_future_events(buffer, chunk, times_ms, max_time_ms, now_ms):
            self._reject_future_events(decoded, rejected_indexes)
        if buffer.topic_kind == PINGS_TOPIC:
            published_at_ms = buffer.get_publish_time_ms(records.first_published_at_ms, now_ms)
            if may_have_wrong_clock(int(times_ms[times_ms.argmin()]), max_time_ms, published_at_ms):
                self._correct_ping_times(buffer, decoded, now_ms)
        if decoded.chunk is not chunk:
            decoded.max_event_time_ms = int(decoded.chunk.get_times_ms().max(initial=0))
        return decoded

    def _decode_values(self, buffer: PartitionBuffer, records: RecordBatch) -> DecodedRecords:
        arguments = (records.read_values(), records.get_key, records.get_timestamps)
        courier_ids = None
        if buffer.topic_kind == PINGS_TOPIC:
            result = self._ping_decoder.decode_pings(*arguments, self.interner)
            courier_ids = self.interner.courier_ids
        else:
            result = _merge_results([decode(*arguments) for decode in self._decoders[records.topic]])
        record_offsets = records.offsets
        indexes = result.record_indexes
        offsets = record_offsets if indexes is None else list(map(record_offsets.__getitem__, indexes))
        rejected_records = [
            (records.get_record(record_offsets[index]), escape_surrogates(reason)) for index, reason in result.errors
        ]
        chunk = EventChunk(records, result.events, offsets, courier_ids)
        return DecodedRecords(chunk, rejected_records, invalid_value_counts=result.invalid_value_counts)

    def _find_future_events(
        self, buffer: PartitionBuffer, chunk: EventChunk, times_ms: NDArray[np.int64], max_time_ms: int, now_ms: int
    ) -> set[int]:
        """Return the indexes of the `times_ms` that are too far ahead of `now_ms`, or were for an earlier reader."""
        indexes: set[int] = set()
        if max_time_ms > (max_allowed_ms := now_ms + self._max_future_ms):
            indexes.update(np.flatnonzero(times_ms > max_allowed_ms).tolist())
        if self._future_rejections and self._may_have_been_rejected(buffer, chunk, max_time_ms, now_ms):
            indexes.update(
                self._future_rejections.find_rejected_indexes(
                    buffer.key, times_ms.tolist(), chunk.offsets, lambda offset: chunk.records.get_record(offset).value
                )
            )
        return indexes

    def _may_have_been_rejected(
        self, buffer: PartitionBuffer, chunk: EventChunk, max_time_ms: int, now_ms: int
    ) -> bool:
        """Return whether an earlier reader may have rejected an event of `chunk` that is valid at `now_ms`."""
        records = chunk.records
        if records.first_offset < buffer.replay_end_offset:
            return True
        max_future_ms = self._max_future_ms
        if buffer.topic_kind != BROADCAST_EVENTS or max_time_ms <= records.first_published_at_ms + max_future_ms:
            return False
        return any(
            max(timestamp_ms, buffer.resumed_at_ms) < event.ts - max_future_ms <= now_ms
            for event, timestamp_ms in zip(chunk.events, records.select_timestamps(chunk.offsets), strict=True)
        )

    def _reject_future_events(self, decoded: DecodedRecords, rejected_indexes: set[int]) -> None:
        chunk = decoded.chunk
        # A record can give several events, but gets only one dead letter.
        offsets = {chunk.offsets[index] for index in rejected_indexes}
        offsets.difference_update(record.offset for record, _ in decoded.rejected_records)
        decoded.rejected_records += [
            (chunk.records.get_record(offset), self._future_event_reason) for offset in sorted(offsets)
        ]
        decoded.chunk = chunk.remove_events(rejected_indexes)

    def _correct_ping_times(self, buffer: PartitionBuffer, decoded: DecodedRecords, now_ms: int) -> None:
        """Apply `correct_ping_time` to each ping of `decoded` that was not published as it was taken."""
        chunk = decoded.chunk
        rows = chunk.events.copy()
        times_ms = rows["ts"]
        timestamps_ms = np.array(chunk.records.select_timestamps(chunk.offsets))
        is_skewed = (np.abs(times_ms - timestamps_ms) > MAX_CLOCK_SKEW_MS) | (timestamps_ms > now_ms)
        rejected_indexes = set()
        for index in np.flatnonzero(is_skewed).tolist():
            ts = int(times_ms[index])
            published_at_ms = buffer.get_publish_time_ms(int(timestamps_ms[index]), now_ms)
            try:
                times_ms[index] = corrected_ts = correct_ping_time(ts, published_at_ms, self._max_future_ms)
                decoded.corrected_ping_count += corrected_ts != ts
            except BadRecord as error:
                decoded.rejected_records.append((chunk.records.get_record(chunk.offsets[index]), str(error)))
                rejected_indexes.add(index)
        corrected_chunk = EventChunk(chunk.records, rows, chunk.offsets, chunk.courier_ids)
        decoded.chunk = corrected_chunk.remove_events(rejected_indexes)


def _merge_results(results: Sequence[DecodeResult]) -> DecodeResult:
    """Return the `results` of several decoders for the same records as one, with the events in record order."""
    if len(results) == 1:
        return results[0]
    events: list[Any] = []
    record_indexes: list[int] = []
    for result in results:
        events += result.events
        record_indexes += range(len(result.events)) if result.record_indexes is None else result.record_indexes
    order = sorted(range(len(events)), key=record_indexes.__getitem__)
    reasons = {index: reason for result in results for index, reason in result.errors}
    counts = {name: count for result in results for name, count in result.invalid_value_counts.items()}
    return DecodeResult([events[index] for index in order], sorted(record_indexes), list(reasons.items()), counts)


def _make_internal_decoder(record_type: object) -> DecodeFunction:
    decode = msgspec.msgpack.Decoder(record_type).decode

    def decode_values(values: list[bytes | None], *_getters: object) -> DecodeResult:
        events = []
        record_indexes = []
        errors = []
        for index, value in enumerate(values):
            if value is not None:
                try:
                    events.append(decode(value))
                    record_indexes.append(index)
                except (ValueError, RecursionError) as error:
                    errors.append((index, f"not a record of this internal topic: {error}"))
        return DecodeResult(events, record_indexes, errors)

    return decode_values
