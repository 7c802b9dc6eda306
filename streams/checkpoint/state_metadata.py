"""The metadata hash: the topics and settings that the stored state depends on, and the checks that they still match."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import cast

import msgspec
import redis
from confluent_kafka import OFFSET_BEGINNING, Consumer, TopicPartition

from curbcast.schemas.catalog import TABLE_TOPICS
from curbcast.schemas.decoding import build_topic_decoders
from curbcast.schemas.errors import CurbcastError
from curbcast.schemas.events import PINGS_TOPIC
from curbcast.schemas.internal import CONTROL_TOPIC, PING_RELAY_TOPIC
from curbcast.schemas.settings import Settings
from curbcast.streams.checkpoint.contents import CheckpointOffsets
from curbcast.streams.checkpoint.redis_client import translate_redis_errors
from curbcast.streams.checkpoint.redis_store import (
    DELETING_FIELD,
    MIGRATING_FIELD,
    STATE_FORMAT_VERSION,
    RedisCheckpointStore,
    WorkerFenced,
)
from curbcast.streams.kafka.clients import KAFKA_TIMEOUT_S, translate_kafka_errors
from curbcast.streams.kafka.group_offsets import fetch_group_offsets
from curbcast.streams.kafka.records import PartitionKey
from curbcast.streams.kafka.topics import INTERNAL_TOPICS, TopicInfo
from curbcast.streams.source.partition_buffer import BROADCAST_EVENTS


class StateMismatch(CurbcastError):
    """Continuing would lose or miscount events. Only an operator can decide, so the worker stops."""


class StoredTopicMetadata(msgspec.Struct):
    id: str
    # For each partition, the offset at which this state began to read it. `OFFSET_BEGINNING` if it was stalled then.
    origins: list[int]


@dataclass(frozen=True)
class StateMetadata:
    shard_count: int
    topics: Mapping[str, TopicInfo]
    stored_topics: Mapping[str, StoredTopicMetadata]

    def get_start_offset(self, topic: str, partition: int) -> int:
        """Return the offset at which the state began to read `partition` of `topic`; 0 for one added later."""
        start_offsets = self.stored_topics[topic].origins
        return start_offsets[partition] if partition < len(start_offsets) else 0

    def get_min_offset(
        self, topic: str, partition: int, shards: Iterable[int], stored_offsets: Mapping[int, CheckpointOffsets]
    ) -> int:
        """Return the offset in `partition` of `topic` that all of `shards` have reached, given `stored_offsets`."""
        name = f"{topic}/{partition}"
        start_offset = self.get_start_offset(topic, partition)
        scopes = (stored_offsets.get(shard) or CheckpointOffsets() for shard in shards)
        return max(0, min(scope.offsets.get(name, start_offset) for scope in scopes))


def get_source_topic_kinds(settings: Settings) -> dict[str, str]:
    """Return the kind of each topic that a worker reads, by full name.

    The kind is `BROADCAST_EVENTS`, `PINGS_TOPIC`, or an internal topic's name without the prefix.
    """
    decoders = build_topic_decoders(settings)
    ping_topic = decoders[PINGS_TOPIC].topic
    topic_kinds = {decoder.topic: BROADCAST_EVENTS for name, decoder in decoders.items() if name != PINGS_TOPIC}
    if ping_topic in topic_kinds:
        raise CurbcastError(f"pings need a topic of their own, but the mapping has other events in {ping_topic}")
    topic_kinds[ping_topic] = PINGS_TOPIC
    return topic_kinds | {settings.topic(name): name for name in INTERNAL_TOPICS}


def get_optional_topics(settings: Settings) -> set[str]:
    """Return the topics that only declared sources read. A worker runs without those that are missing."""
    decoders = build_topic_decoders(settings).values()
    built_in_topics = {decoder.topic for decoder in decoders if decoder.table in TABLE_TOPICS}
    return {decoder.topic for decoder in decoders} - built_in_topics


def reconcile_state_metadata(
    settings: Settings,
    store: RedisCheckpointStore,
    consumer: Consumer,
    topics: Mapping[str, TopicInfo],
    stalled_partitions: Collection[PartitionKey] = (),
) -> StateMetadata:
    """Store whatever the metadata lacks about `settings` and `topics`, and return it. `consumer` fetches offsets.

    `stalled_partitions` are not queried.

    Raises `StateMismatch` if the stored metadata contradicts them, and `WorkerFenced` if the state needs a migration:
    call `migrate_state` first.
    """
    immutable = build_immutable_metadata(settings, topics[settings.topic(PING_RELAY_TOPIC)].partition_count)
    stored = read_state_metadata(settings, store)
    check_immutable_metadata(stored, immutable)
    if needs_migration(stored):
        raise WorkerFenced
    new_fields = {field: value for field, value in immutable.items() if field not in stored}
    for name, topic in topics.items():
        if f"topic:{name}" not in stored:
            first_offsets = [
                low for low, _ in fetch_offset_bounds(consumer, name, topic.partition_count, stalled_partitions)
            ]
            if name != settings.topic(CONTROL_TOPIC):
                _check_state_can_be_rebuilt(consumer, name, first_offsets)
            new_fields[f"topic:{name}"] = msgspec.json.encode(StoredTopicMetadata(topic.id, first_offsets)).decode()
    if new_fields:
        stored = _add_metadata_fields(settings, store, new_fields, expected_fields=set(stored))
        check_immutable_metadata(stored, immutable)
    stored_topics = {name: msgspec.json.decode(stored[f"topic:{name}"], type=StoredTopicMetadata) for name in topics}
    for name, topic in topics.items():
        if stored_topics[name].id != topic.id:
            raise StateMismatch(
                f"the topic {name} was deleted and recreated. Run `curbcast recover` to read it from its beginning"
            )
    return StateMetadata(int(stored["shards"]), topics, stored_topics)


def _add_metadata_fields(
    settings: Settings, store: RedisCheckpointStore, fields: Mapping[str, str], expected_fields: set[str]
) -> dict[str, str]:
    """Add those of `fields` that are missing, and return all the metadata.

    Raises `WorkerFenced` if the state was replaced: one of `expected_fields` is gone, or a migration is needed.
    """
    with translate_redis_errors(settings):
        while True:
            with suppress(redis.WatchError), store.redis.pipeline() as transaction:
                transaction.watch(store.metadata_key)
                stored = read_state_metadata(settings, store)
                check_format_version(stored)
                if needs_migration(stored) or DELETING_FIELD in stored or not stored.keys() >= expected_fields:
                    raise WorkerFenced
                transaction.multi()
                for field, value in fields.items():
                    transaction.hsetnx(store.metadata_key, field, value)
                store.queue_legacy_guard(transaction)
                transaction.execute()
                return {**fields, **stored}


def read_state_metadata(settings: Settings, store: RedisCheckpointStore) -> dict[str, str]:
    """Return the fields of the metadata hash in `store`, which are empty if there is no state."""
    with translate_redis_errors(settings):
        fields = cast(dict[bytes, bytes], store.redis.hgetall(store.metadata_key))
    return {field.decode(): value.decode() for field, value in fields.items()}


def build_immutable_metadata(settings: Settings, shard_count: int) -> dict[str, str]:
    """Return the metadata fields that are fixed when a state with `settings` and `shard_count` is created."""
    return {
        "format_version": str(STATE_FORMAT_VERSION),
        "interval": settings.interval,
        "timezone": settings.timezone,
        "demand_source": settings.demand_source,
        "shards": str(shard_count),
    }


def get_format_version(stored: Mapping[str, str]) -> int:
    return int(stored.get("format_version", STATE_FORMAT_VERSION))


def needs_migration(stored: Mapping[str, str]) -> bool:
    return get_format_version(stored) < STATE_FORMAT_VERSION or MIGRATING_FIELD in stored


def check_settings(settings: Settings, stored: Mapping[str, str]) -> None:
    """Raise `StateMismatch` if the `stored` metadata has a newer format, or was built with other `settings`."""
    check_immutable_metadata(stored, build_immutable_metadata(settings, int(stored.get("shards", 1))))


def check_format_version(stored: Mapping[str, str]) -> None:
    """Raise `StateMismatch` if the `stored` metadata has a newer format than this release's."""
    if (version := get_format_version(stored)) > STATE_FORMAT_VERSION:
        raise StateMismatch(f"the state in Redis has format version {version}: it needs a newer curbcast")


def check_immutable_metadata(stored: Mapping[str, str], expected: Mapping[str, str]) -> None:
    """Raise `StateMismatch` if the `stored` metadata is incompatible with the `expected` immutable fields."""
    check_format_version(stored)
    if "shards" in stored:
        # Release 0.1.0 counted only trips.
        stored = {"demand_source": "trips", **stored}
    for name in ("interval", "timezone", "demand_source"):
        if stored.get(name, expected[name]) != expected[name]:
            raise StateMismatch(
                f"the state in Redis was built with `{name}` {stored[name]}, not {expected[name]}. "
                "Use that value or another prefix, or run `curbcast recover --rebuild` to rebuild it from Kafka"
            )
    if int(stored.get("shards", 0)) > int(expected["shards"]):
        raise StateMismatch(
            f"the state in Redis has {stored['shards']} shards, but the {PING_RELAY_TOPIC} topic has only "
            f"{expected['shards']} partitions. Add partitions to it, or run `curbcast recover --rebuild`"
        )


def fetch_offset_bounds(
    consumer: Consumer, topic: str, partition_count: int, stalled_partitions: Collection[PartitionKey] = ()
) -> list[tuple[int, int]]:
    """Return the first offset and the end offset of each of the `partition_count` partitions of `topic`.

    Both are `OFFSET_BEGINNING` for `stalled_partitions`.
    """
    with translate_kafka_errors(f"cannot read the offsets of {topic}"):
        return [
            (OFFSET_BEGINNING, OFFSET_BEGINNING)
            if (topic, partition) in stalled_partitions
            else consumer.get_watermark_offsets(TopicPartition(topic, partition), KAFKA_TIMEOUT_S)
            for partition in range(partition_count)
        ]


def _check_state_can_be_rebuilt(consumer: Consumer, topic: str, first_offsets: list[int]) -> None:
    """Tell a first start from a lost state by the group's offsets, which outlive Redis and carry the start offsets."""
    for (_, partition), group_offset in fetch_group_offsets(consumer, {topic: len(first_offsets)}).items():
        if group_offset.start_offset < first_offsets[partition]:
            raise StateMismatch(
                f"Redis has lost its state, and {topic} no longer has the records from which that state began. Restore "
                "Redis from a backup, or run `curbcast recover` to rebuild from what Kafka still holds"
            )
