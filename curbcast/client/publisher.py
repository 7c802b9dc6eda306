"""Validates events with the worker's decoder, and sends each to its input topic with its key."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property

import msgspec

from curbcast.schemas.catalog import TABLE_TOPICS, get_event_fields
from curbcast.schemas.decoding import TopicDecoder, build_topic_decoders
from curbcast.schemas.errors import BadRecord, CurbcastError
from curbcast.schemas.events import INPUT_TOPICS, KEY_FIELDS, InputEvent, SourceEvent
from curbcast.schemas.extra_values import flatten_event
from curbcast.schemas.settings import Settings, parse_duration_ms
from curbcast.streams.kafka.clients import CheckedProducer, KafkaUnavailable
from curbcast.streams.kafka.topics import ensure_topics
from curbcast.streams.source.wall_clock import get_wall_clock_ms

TOPICS_BY_EVENT_TYPE: dict[type, str] = {event_type: topic_name for topic_name, event_type in INPUT_TOPICS.items()}


def get_event_topic_name(event: object) -> str | None:
    """Return the native topic of `event` without the prefix, or None if it is not an input event."""
    return event.source if isinstance(event, SourceEvent) else TOPICS_BY_EVENT_TYPE.get(type(event))


def get_key_field(topic_name: str) -> str:
    """Return the Kafka key's field on `topic_name`. All events of a source share a key, which keeps their order."""
    return KEY_FIELDS.get(topic_name, "source")


def _convert_numpy_scalar(value: object) -> object:
    """Return the Python value of a numpy scalar, which is what a data frame's cells often are."""
    if hasattr(value, "item"):
        return value.item()
    raise TypeError(f"a value of type {type(value).__name__} is not a string, a number or a time")


_ENCODER = msgspec.json.Encoder(enc_hook=_convert_numpy_scalar)


def _encode_record(record: dict[str, object]) -> bytes:
    try:
        return _ENCODER.encode(record)
    except (TypeError, ValueError) as error:
        raise BadRecord(str(error)) from None


class EventPublisher:
    """The producer behind `Client.publish`. It connects, and creates missing topics, on first use."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._max_future_ms = parse_duration_ms(settings.max_future)
        self._producer: CheckedProducer | None = None
        self._ensured_topic_names: set[str] = set()

    def send_events(self, events: Iterable[InputEvent]) -> int:
        """Queue `events` for delivery, and return their count. Raises `BadRecord` at the first invalid one."""
        sent_count = 0
        for raw_event in events:
            try:
                topic_name, key, value = self._encode_event(raw_event)
            except BadRecord as error:
                raise BadRecord(f"event {sent_count} ({type(raw_event).__name__}): {error}") from None
            self._get_producer(topic_name).send_record(self._decoders[topic_name].topic, value, key)
            sent_count += 1
        if self._producer:
            with self._discard_producer_on_failure():
                self._producer.producer.poll(0)
                self._producer.raise_if_delivery_failed()
        return sent_count

    def flush(self) -> None:
        """Block until Kafka has acknowledged every event. Raises `KafkaUnavailable` if a delivery failed."""
        if self._producer:
            with self._discard_producer_on_failure():
                self._producer.flush()

    @cached_property
    def _decoders(self) -> dict[str, TopicDecoder]:
        if self._settings.mapping:
            raise CurbcastError(
                f"cannot publish with `mapping` set to {self._settings.mapping}: the client writes curbcast's "
                "native layout, which workers with that mapping would misread"
            )
        return build_topic_decoders(self._settings)

    @contextmanager
    def _discard_producer_on_failure(self) -> Iterator[None]:
        """A `CheckedProducer` keeps raising its first delivery failure, so the next call needs a new one."""
        try:
            yield
        except KafkaUnavailable:
            self._producer = None
            raise

    def _encode_event(self, event: InputEvent) -> tuple[str, str, bytes]:
        """Return the topic name, the key and the value for `event`, with its built-in fields in canonical form.

        Its extra fields are sent as given, so that a producer needs no `features` file for them.
        """
        if (topic_name := get_event_topic_name(event)) is None:
            raise BadRecord("an event is a Ping, OrderEvent, RideEvent, Report or SourceEvent")
        decoder = self._decoders.get(topic_name)
        if decoder is None or (isinstance(event, SourceEvent) and decoder.table in TABLE_TOPICS):
            raise BadRecord(f"`source` {topic_name!r} is not declared in the file that the setting `features` names")
        try:
            extra_values = dict(getattr(event, "extras", ()))
            record = flatten_event(event, _convert_numpy_scalar)
        except (TypeError, ValueError) as error:
            raise BadRecord(str(error)) from None
        if names := extra_values.keys() & get_event_fields(decoder.table).keys():
            raise BadRecord(f"`extras` has the built-in field `{min(names)}`")
        decoded = decoder.decode_values([_encode_record(record)], lambda _: None)
        if decoded.errors:
            _, reason = decoded.errors[0]
            raise BadRecord(reason)
        decoded_event: InputEvent = decoded.events[0]
        if decoded_event.ts > get_wall_clock_ms() + self._max_future_ms:
            raise BadRecord(f"`ts` is more than {self._settings.max_future} ahead of this machine's clock")
        value = _encode_record(flatten_event(decoded_event) | extra_values)
        return topic_name, getattr(decoded_event, get_key_field(topic_name)), value

    def _get_producer(self, topic_name: str) -> CheckedProducer:
        if topic_name not in self._ensured_topic_names:
            # Auto-creation would give the ping topic the broker's default partition count.
            ensure_topics(self._settings, [topic_name])
            self._ensured_topic_names.add(topic_name)
        if self._producer is None:
            self._producer = CheckedProducer(self._settings, linger_ms=1)
        return self._producer
