"""Copies the input topics into an export directory, resuming from the offsets of the previous export."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field

from confluent_kafka import Message

from curbcast.schemas.decoding import DecodeResult, TopicDecoder
from curbcast.schemas.decoding.schema_headers import get_prefixed_values
from curbcast.schemas.device_clock import correct_ping_time, get_publish_time_ms
from curbcast.schemas.erasure import ErasureFilter, format_topic_key
from curbcast.schemas.errors import BadRecord
from curbcast.schemas.events import InputEvent, Ping
from curbcast.schemas.settings import Settings, parse_duration_ms
from curbcast.streams.kafka.clients import make_admin_client
from curbcast.streams.kafka.control_topic import RecordedErasure
from curbcast.streams.kafka.future_rejections import FutureRejections
from curbcast.streams.kafka.records import get_leader_epoch
from curbcast.streams.kafka.topic_reader import TopicReader
from curbcast.streams.kafka.topics import describe_topics
from curbcast.streams.source.wall_clock import get_wall_clock_ms
from curbcast.transfer.event_rows import convert_events_to_rows, get_erasure_times_ms, remove_erased_couriers
from curbcast.transfer.export_directory import ExportDirectory

EVENTS_PER_FILE = 250_000
_FUTURE_EVENT_REASON = "`ts` is more than `max_future` ahead"


@dataclass
class ExportSummary:
    """The counts of one table's export. `lost_record_count` records expired in Kafka since the previous export."""

    record_count: int = 0
    row_count: int = 0
    lost_record_count: int = 0
    rejected_counts: Counter[str] = field(default_factory=Counter)
    # By `table.field`, for extra fields.
    invalid_value_counts: Counter[str] = field(default_factory=Counter)


def export_table(
    table: str,
    decoder: TopicDecoder,
    settings: Settings,
    export_directory: ExportDirectory,
    erasures: Sequence[RecordedErasure],
    on_records: Callable[[int], None],
) -> ExportSummary:
    """Append the new records of the topic of `decoder` to `table` in `export_directory`.

    The couriers in `erasures` are removed first. `on_records` receives the size of each batch that is read.
    """
    topic_id = describe_topics(make_admin_client(settings), [decoder.topic])[decoder.topic].id
    checkpoint = export_directory.get_checkpoint(table, decoder.topic, topic_id)
    topic_key = format_topic_key(decoder.topic, topic_id)
    erasure_times_ms = get_erasure_times_ms(erasure.request for erasure in erasures)
    erasure_filter = ErasureFilter(erasure.request for erasure in erasures)
    future_rejections = FutureRejections(settings, get_wall_clock_ms)
    summary = ExportSummary()
    pending_events: list[InputEvent] = []
    with closing(TopicReader(settings, decoder.topic, start_offsets=checkpoint.offsets)) as reader:

        def write_pending_events() -> None:
            rows = convert_events_to_rows(table, pending_events, decoder.extra_fields)
            rows = remove_erased_couriers(table, rows, erasure_times_ms)
            export_directory.append_rows(table, rows, reader.next_offsets)
            summary.row_count += len(rows)
            pending_events.clear()

        for messages in reader.iter_batches():
            decoded = decoder.decode_messages(messages)
            summary.invalid_value_counts.update(decoded.invalid_value_counts)
            if future_rejections.may_include_events(decoder.topic, [event.ts for event in decoded.events]):
                decoded = _repeat_rejections(settings, decoded, messages, decoder.topic, future_rejections)
            if decoded.events and isinstance(decoded.events[0], Ping):
                decoded = _correct_ping_times(decoded, messages, parse_duration_ms(settings.max_future))
            events = _filter_events(decoded, messages, topic_key, erasure_filter) if erasures else decoded.events
            max_timestamp_ms = get_wall_clock_ms() + parse_duration_ms(settings.max_future)
            accepted_events = [event for event in events if event.ts <= max_timestamp_ms]
            summary.rejected_counts.update(reason for _, reason in decoded.errors)
            if future_count := len(events) - len(accepted_events):
                summary.rejected_counts[_FUTURE_EVENT_REASON] += future_count
            summary.record_count += len(messages)
            pending_events += accepted_events
            on_records(len(messages))
            if len(pending_events) >= EVENTS_PER_FILE:
                write_pending_events()
        write_pending_events()
        summary.lost_record_count = reader.lost_record_count
    return summary


def _repeat_rejections(
    settings: Settings, decoded: DecodeResult, messages: list[Message], topic: str, future_rejections: FutureRejections
) -> DecodeResult:
    """Return what was `decoded` from `messages` of `topic`, with the events in `future_rejections` as errors."""
    # These are the values that a worker puts in its dead letters.
    values = get_prefixed_values(messages) if settings.schema_registry else [message.value() for message in messages]
    event_indexes_by_partition = defaultdict(list)
    record_indexes = decoded.record_indexes or range(len(decoded.events))
    for event_index, record_index in enumerate(record_indexes):
        event_indexes_by_partition[messages[record_index].partition() or 0].append(event_index)
    rejected_indexes: set[int] = set()
    for partition, event_indexes in event_indexes_by_partition.items():
        source_indexes = [record_indexes[index] for index in event_indexes]
        offsets = [messages[index].offset() or 0 for index in source_indexes]
        values_by_offset = {offset: values[index] for offset, index in zip(offsets, source_indexes, strict=True)}
        times_ms = [decoded.events[index].ts for index in event_indexes]
        indexes = future_rejections.find_rejected_indexes((topic, partition), times_ms, offsets, values_by_offset.get)
        rejected_indexes.update(event_indexes[index] for index in indexes)
    accepted_indexes = [index for index in range(len(decoded.events)) if index not in rejected_indexes]
    return DecodeResult(
        [decoded.events[index] for index in accepted_indexes],
        [record_indexes[index] for index in accepted_indexes],
        [*decoded.errors, *((record_indexes[index], _FUTURE_EVENT_REASON) for index in rejected_indexes)],
    )


def _correct_ping_times(decoded: DecodeResult, messages: list[Message], max_future_ms: int) -> DecodeResult:
    """Return the pings that were `decoded` from `messages`, with the times and rejections that a worker gives them."""
    now_ms = get_wall_clock_ms()
    pings = []
    record_indexes = []
    errors = list(decoded.errors)
    for ping, index in zip(decoded.events, decoded.record_indexes or range(len(messages)), strict=True):
        _, timestamp_ms = messages[index].timestamp()
        try:
            ping.ts = correct_ping_time(ping.ts, get_publish_time_ms(timestamp_ms, now_ms), max_future_ms)
        except BadRecord as error:
            errors.append((index, str(error)))
        else:
            pings.append(ping)
            record_indexes.append(index)
    return DecodeResult(pings, record_indexes, errors)


def _filter_events(
    decoded: DecodeResult, messages: list[Message], topic_key: str, erasure_filter: ErasureFilter
) -> list[InputEvent]:
    """Return what `erasure_filter` leaves of the events that were `decoded` from `messages`."""
    source_messages = messages if decoded.record_indexes is None else map(messages.__getitem__, decoded.record_indexes)
    events = (
        erasure_filter.filter_event(
            event, topic_key, message.partition() or 0, message.offset() or 0, get_leader_epoch(message)
        )
        for event, message in zip(decoded.events, source_messages, strict=True)
    )
    return list(filter(None, events))
