"""Publishes a worker's outputs immediately, and tracks when Kafka has acknowledged all that precede a checkpoint."""

from base64 import b64encode
from collections.abc import Iterable
from itertools import batched
from operator import attrgetter
from typing import Any

import msgspec
from confluent_kafka import KafkaError, Message

from curbcast.models.registry import SPECS_BY_TOPIC
from curbcast.schemas.errors import escape_surrogates
from curbcast.schemas.events import MAX_RECORD_BYTES, Ping
from curbcast.schemas.internal import CITY_RELAY_TOPIC, PING_RELAY_TOPIC, ErasureRequest, RelayedPings
from curbcast.schemas.predictions import DEAD_LETTERS_TOPIC, FEATURE_LOG_TOPIC, DeadLetter, FeatureLog, Prediction
from curbcast.schemas.settings import Settings
from curbcast.streams.engine import EngineOutputs
from curbcast.streams.kafka.clients import (
    DELIVERY_TIMEOUT_MS,
    QUEUE_FULL_WAIT_S,
    KafkaUnavailable,
    describe_delivery_error,
    make_producer,
    translate_kafka_errors,
)
from curbcast.streams.kafka.records import KafkaRecord, encode_msgpack
from curbcast.streams.kafka.resend_buffer import OutputRecord, ResendBuffer

_RELAY_BATCH_SIZE = 500
_MAX_KEY_BYTES = 4096
_MAX_REASON_LENGTH = 1000
_MAX_QUEUED_KILOBYTES = 128 * 1024
_PARTITION_BY_KEY = -1
_encode_json = msgspec.json.Encoder().encode


def build_relay_records(misrouted_pings: list[Ping]) -> list[RelayedPings]:
    """Group `misrouted_pings` into records for the ping relay topic."""
    chunks = batched(misrouted_pings, _RELAY_BATCH_SIZE, strict=False)
    return [RelayedPings(chunk[-1].ts, list(chunk)) for chunk in chunks]


class DeliveryTracker:
    """Counts the unacknowledged records among those published between two checkpoints."""

    def __init__(self) -> None:
        self.pending_count = 0
        self.delivery_error: str | None = None

    def on_delivery(self, error: KafkaError | None, message: Message) -> None:
        if error is None:
            self.pending_count -= 1
        elif self.delivery_error is None:
            self.delivery_error = describe_delivery_error(error, message)

    def raise_if_delivery_failed(self) -> None:
        if self.delivery_error:
            raise KafkaUnavailable(self.delivery_error)

    def is_complete(self) -> bool:
        """Return whether every record is acknowledged. Raises `KafkaUnavailable` if one has failed."""
        self.raise_if_delivery_failed()
        return not self.pending_count


class KafkaSink:
    """Use it from one thread: each delivery report served in another thread would have to wait for the GIL.

    The `publish_` methods block while the producer's queue is full, and raise `KafkaUnavailable` on a failure.
    """

    def __init__(self, settings: Settings, resend_buffer: ResendBuffer | None = None) -> None:
        """`resend_buffer`, if given, receives every record."""
        self._settings = settings
        self._resend_buffer = resend_buffer
        self._producer = make_producer(
            settings,
            linger_ms=0,
            message_timeout_ms=DELIVERY_TIMEOUT_MS,
            queue_buffering_max_kbytes=_MAX_QUEUED_KILOBYTES,
        )
        self._deliveries = DeliveryTracker()

    def publish_predictions(self, topic: str, predictions: list[Prediction]) -> None:
        """Publish `predictions` to `topic`, which is named without the prefix."""
        keys = map(attrgetter(SPECS_BY_TOPIC[topic].key_field), predictions)
        self.produce_records(topic, zip(map(_encode_json, predictions), keys, strict=True))

    def publish_feature_logs(self, records: list[FeatureLog]) -> None:
        """Publish `records` to the feature log, keyed by their order or ride request."""
        keys = (record.order_id or record.request_id for record in records)
        self.produce_records(FEATURE_LOG_TOPIC, zip(map(_encode_json, records), keys, strict=True))

    def publish_relay_records(self, outputs: EngineOutputs) -> None:
        """Publish the misrouted pings and the broadcast updates of `outputs` to the relay topics."""
        for shard, pings in outputs.misrouted_pings.items():
            records = [(encode_msgpack(record), None) for record in build_relay_records(pings)]
            self.produce_records(PING_RELAY_TOPIC, records, partition=shard)
        if outputs.broadcast_updates:
            records = [(encode_msgpack(update), None) for update in outputs.broadcast_updates]
            self.produce_records(CITY_RELAY_TOPIC, records, partition=0)

    def add_erasure(self, erasure: ErasureRequest) -> None:
        """Never send the pings that `erasure` covers again."""
        if self._resend_buffer:
            self._resend_buffer.add_erasure(erasure)

    def publish_dead_letter(self, record: KafkaRecord, reason: str) -> None:
        """Publish `record` with `reason`, both truncated to their limits, to the dead-letter topic."""
        value = record.value or b""
        dead_letter = DeadLetter(
            *record.location,
            reason=escape_surrogates(reason[:_MAX_REASON_LENGTH]),
            value_base64=b64encode(value[:MAX_RECORD_BYTES]).decode(),
            key_base64=None if record.key is None else b64encode(record.key[:_MAX_KEY_BYTES]).decode(),
            cut=len(value) > MAX_RECORD_BYTES,
        )
        key = f"{record.topic}/{record.partition}/{record.offset}"
        self.produce_records(DEAD_LETTERS_TOPIC, [(_encode_json(dead_letter), key)])

    def rotate_delivery_tracker(self) -> DeliveryTracker:
        """Return the tracker of everything published since the previous call, and start a new one."""
        deliveries = self._deliveries
        self._deliveries = DeliveryTracker()
        return deliveries

    def poll_delivery_reports(self, timeout_s: float = 0) -> None:
        """Serve delivery reports for up to `timeout_s`. Raises `KafkaUnavailable` after a failure."""
        with translate_kafka_errors("cannot write to Kafka"):
            self._producer.poll(timeout_s)
        self._deliveries.raise_if_delivery_failed()

    def close(self) -> None:
        """Discard unsent records. They follow the last checkpoint, so the next task produces them again."""
        self._producer.purge(blocking=False)

    def produce_records(self, topic: str, records: Iterable[OutputRecord], partition: int = _PARTITION_BY_KEY) -> None:
        """Enqueue (value, key) pairs in one call. Separately, each would wake the client's thread and be a request."""
        records = list(records)
        if self._resend_buffer and records:
            self._resend_buffer.add_batch(topic, partition, records)
        topic = self._settings.topic(topic)
        unsent: list[dict[str, Any]] = [{"value": value, "key": key} for value, key in records]
        self._deliveries.pending_count += len(unsent)
        while self._producer.produce_batch(topic, unsent, partition, self._deliveries.on_delivery) < len(unsent):
            unsent = [record for record in unsent if "_error" in record]
            for record in unsent:
                error = record.pop("_error")
                if error.code() != KafkaError._QUEUE_FULL:
                    raise KafkaUnavailable(f"Kafka refused a record for {topic}: {error.str()}")
            self.poll_delivery_reports(QUEUE_FULL_WAIT_S)
