"""Follows one topic for `curbcast tail`: decodes, deduplicates, filters and prints its records."""

import select
import sys
from collections.abc import Callable, Sequence
from contextlib import closing
from zoneinfo import ZoneInfo

import msgspec
from confluent_kafka import Message

from curbcast.client.predictions import DEFAULT_DEDUPLICATION_CAPACITY, OUTPUT_RECORD_TYPES, RecordDeduplicator
from curbcast.schemas.decoding import TopicDecoder, build_topic_decoders
from curbcast.schemas.errors import CurbcastError, escape_control_characters
from curbcast.schemas.events import INPUT_TOPICS, SourceEvent
from curbcast.schemas.extra_values import flatten_event
from curbcast.schemas.settings import Settings
from curbcast.streams.kafka.topic_reader import TopicReader
from curbcast.terminal.formatting import format_json_line
from curbcast.terminal.record_table import RecordTable

_FIELDS_BY_FILTER = {
    "courier": ("courier_id",),
    "order": ("order_id",),
    "request": ("request_id",),
    "zone": ("origin_zone", "dest_zone"),
}
_RECORD_TYPES: dict[str, type[msgspec.Struct]] = {**OUTPUT_RECORD_TYPES, **INPUT_TOPICS}
_POLL_TIMEOUT_S = 0.2

type MessageDecoder = Callable[[list[Message]], Sequence[object]]


def tail_topic(
    settings: Settings,
    topic: str,
    filters: dict[str, set[str]],
    *,
    from_beginning: bool,
    follow: bool,
    max_records: int | None,
    as_json: bool,
) -> None:
    """Print up to `max_records` records of `topic`, whose name may omit the prefix.

    `filters` maps a filter option to its accepted ids, and a record must match every filter. Reading starts at the
    oldest record with `from_beginning`, and ends at the topic's current end without `follow`. The output is a table
    on a terminal, and JSON Lines in a pipe or with `as_json`.
    """
    input_decoders = build_topic_decoders(settings)
    topics_by_name = {name: settings.topic(name) for name in OUTPUT_RECORD_TYPES}
    topics_by_name |= {name: decoder.topic for name, decoder in input_decoders.items()}
    name = _resolve_topic_name(settings, topic, topics_by_name)
    matches_filters = _build_record_filter(name, filters)
    decode_messages = (
        _build_input_decoder(input_decoders[name]) if name in input_decoders else _build_output_decoder(name)
    )
    table = None
    if sys.stdout.isatty() and not as_json:
        table = RecordTable(_RECORD_TYPES.get(name, SourceEvent), ZoneInfo(settings.timezone))
    format_json = _format_input_json if name in input_decoders else format_json_line
    format_record = table.format_row if table else format_json
    tail_count = None if from_beginning else 0
    with closing(TopicReader(settings, topics_by_name[name], follow=follow, tail_count=tail_count)) as reader:
        if not reader.topic_exists:
            if not follow:
                raise CurbcastError(f"there is no topic {reader.topic}")
            _print_warning(f"there is no topic {reader.topic} yet; waiting for it")
        if table:
            print(table.format_header(), flush=True)
        remaining_count = max_records
        while remaining_count != 0 and not reader.is_finished and not _is_stdout_closed():
            decoded_records = decode_messages(reader.poll_messages(_POLL_TIMEOUT_S))
            if records := list(filter(matches_filters, decoded_records))[:remaining_count]:
                print("\n".join(map(format_record, records)), flush=True)
                if remaining_count is not None:
                    remaining_count -= len(records)


def _format_input_json(event: object) -> str:
    return format_json_line(flatten_event(event))


def _resolve_topic_name(settings: Settings, topic: str, topics_by_name: dict[str, str]) -> str:
    if topic in topics_by_name:
        return topic
    for name, full_name in topics_by_name.items():
        if full_name == topic:
            return name
    raise CurbcastError(
        f"{topic} is not a topic of the prefix {settings.prefix}; choose from {', '.join(topics_by_name)}"
    )


def _build_record_filter(topic_name: str, filters: dict[str, set[str]]) -> Callable[[object], bool]:
    conditions = []
    for option, ids in filters.items():
        fields_by_topic = {
            name: fields
            for name, record_type in _RECORD_TYPES.items()
            if (fields := [field for field in _FIELDS_BY_FILTER[option] if field in record_type.__struct_fields__])
        }
        if topic_name not in fields_by_topic:
            raise CurbcastError(
                f"records of {topic_name} have no {option} field; --{option} works on {', '.join(fields_by_topic)}"
            )
        conditions.append((fields_by_topic[topic_name], ids))
    if not conditions:
        return lambda _: True
    return lambda record: all(any(getattr(record, field) in ids for field in fields) for fields, ids in conditions)


def _build_input_decoder(decoder: TopicDecoder) -> MessageDecoder:
    def decode_messages(messages: list[Message]) -> Sequence[object]:
        decoded = decoder.decode_messages(messages)
        for index, reason in decoded.errors:
            _report_skipped_message(messages[index], reason)
        return list(decoded.events)

    return decode_messages


def _build_output_decoder(topic_name: str) -> MessageDecoder:
    decoder = msgspec.json.Decoder(OUTPUT_RECORD_TYPES[topic_name])
    deduplicator = RecordDeduplicator(DEFAULT_DEDUPLICATION_CAPACITY)

    def decode_messages(messages: list[Message]) -> Sequence[object]:
        records = []
        for message in messages:
            if (value := message.value()) is None:
                continue
            try:
                record = decoder.decode(value)
            except (ValueError, RecursionError) as error:
                _report_skipped_message(message, str(error))
            else:
                if deduplicator.add_if_new(record):
                    records.append(record)
        return records

    return decode_messages


def _is_stdout_closed() -> bool:
    """Detect a closed pipe by polling, since an idle topic may never cause the write that would raise."""
    closed_mask = select.POLLERR | select.POLLHUP
    poller = select.poll()
    poller.register(sys.stdout, closed_mask)
    return any(events & closed_mask for _, events in poller.poll(0))


def _report_skipped_message(message: Message, reason: str) -> None:
    _print_warning(f"skipped partition {message.partition()}, offset {message.offset()}: {reason}")


def _print_warning(text: str) -> None:
    print(f"curbcast tail: {escape_control_characters(text)}", file=sys.stderr)
