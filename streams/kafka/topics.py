"""Lists, creates and describes the topics that curbcast needs."""

import logging
import time
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

from confluent_kafka import KafkaError, KafkaException, TopicCollection, TopicPartition
from confluent_kafka.admin import AclOperation, AdminClient, OffsetSpec
from confluent_kafka.cimpl import NewTopic

from curbcast.models.registry import PREDICTION_TOPICS, TASK_SPECS
from curbcast.schemas.definitions import load_feature_definitions
from curbcast.schemas.errors import CurbcastError
from curbcast.schemas.events import INPUT_TOPICS, PINGS_TOPIC
from curbcast.schemas.internal import CITY_RELAY_TOPIC, CONTROL_TOPIC, PING_RELAY_TOPIC
from curbcast.schemas.predictions import DEAD_LETTERS_TOPIC, FEATURE_LOG_TOPIC
from curbcast.schemas.settings import Settings
from curbcast.streams.kafka.clients import (
    KAFKA_TIMEOUT_S,
    KafkaUnavailable,
    fetch_cluster_metadata,
    make_admin_client,
    make_producer,
    translate_kafka_errors,
)

log = logging.getLogger("curbcast.worker")

INTERNAL_TOPICS = (PING_RELAY_TOPIC, CITY_RELAY_TOPIC, CONTROL_TOPIC)
OUTPUT_TOPICS = (*PREDICTION_TOPICS, DEAD_LETTERS_TOPIC)

_LEADER_TIMEOUT_S = 3 * KAFKA_TIMEOUT_S
_LEADER_POLL_INTERVAL_S = 0.05
_REFUSAL_CODES = (
    KafkaError.TOPIC_AUTHORIZATION_FAILED,
    KafkaError.CLUSTER_AUTHORIZATION_FAILED,
    KafkaError.POLICY_VIOLATION,
)


class TopicInfo(NamedTuple):
    id: str
    partition_count: int


class TopicMissing(KafkaUnavailable):
    def __init__(self, topic: str) -> None:
        super().__init__(f"the topic {topic} does not exist")
        self.topic = topic


class TopicForbidden(KafkaUnavailable):
    def __init__(self, topic: str, cause: str) -> None:
        super().__init__(f"cannot read the topic {topic}: {cause}")
        self.topic = topic


class TopicRefused(KafkaUnavailable):
    """The cluster refused to create a topic, or denies access to it."""


def is_built_in_broker(cluster_id: str | None) -> bool:
    """Return whether `cluster_id` belongs to librdkafka's mock cluster, which is the built-in broker."""
    return (cluster_id or "").startswith("mockCluster")


def list_output_topics(settings: Settings) -> list[str]:
    """Return `OUTPUT_TOPICS` without those of the optional models that `settings.predict` omits.

    The feature log is included only if `settings.log_features` enables it.
    """
    unused_topics = {
        spec.topic for name, spec in TASK_SPECS.items() if spec.is_optional and not settings.is_predicted(name)
    }
    topics = [topic for topic in OUTPUT_TOPICS if topic not in unused_topics]
    return [*topics, FEATURE_LOG_TOPIC] if settings.log_features else topics


def ensure_topics(settings: Settings, names: Iterable[str] | None = None, ping_topic: str | None = None) -> None:
    """Create whichever of `names` (without the prefix; by default all) are missing.

    The ping relay gets as many partitions as `ping_topic`, since each of its partitions represents one shard.
    """
    cluster = fetch_cluster_metadata(settings)
    names = (*INPUT_TOPICS, *INTERNAL_TOPICS, *OUTPUT_TOPICS) if names is None else names
    missing = [name for name in names if settings.topic(name) not in cluster.topics]
    if not missing:
        return
    if is_built_in_broker(cluster.cluster_id):
        # It does not support CreateTopics, but creates any topic whose metadata a producer requests.
        producer = make_producer(settings)
        for name in missing:
            producer.list_topics(settings.topic(name), KAFKA_TIMEOUT_S)
        return
    ping_metadata = cluster.topics.get(ping_topic or settings.topic(PINGS_TOPIC))
    shard_count = len(ping_metadata.partitions) if ping_metadata else settings.partitions
    new_topics = [
        NewTopic(
            settings.topic(name),
            num_partitions=shard_count if name in (PINGS_TOPIC, PING_RELAY_TOPIC) else 1,
            config={"cleanup.policy": "compact"} if name == CONTROL_TOPIC else {},
        )
        for name in missing
    ]
    admin = make_admin_client(settings)
    _create_topics(admin, new_topics)
    _wait_for_leaders(admin, [topic.topic for topic in new_topics])


def ensure_worker_topics(settings: Settings, topic_kinds: Mapping[str, str]) -> None:
    """Create the missing topics of a worker that reads `topic_kinds`, except the user's own, which a mapping names."""
    inputs = [name for name in INPUT_TOPICS if settings.topic(name) in topic_kinds]
    ping_topic = next(topic for topic, kind in topic_kinds.items() if kind == PINGS_TOPIC)
    ensure_topics(settings, (*inputs, *INTERNAL_TOPICS, *list_output_topics(settings)), ping_topic)
    source_names = load_feature_definitions(settings).source_names
    try:
        ensure_topics(settings, [name for name in source_names if settings.topic(name) in topic_kinds])
    except TopicRefused as error:
        log.warning("continuing without a declared source: %s", error)


def ensure_writable_topic(settings: Settings, name: str) -> None:
    """Create the topic `name` (without the prefix) if it is missing. Raise `TopicRefused` if it cannot be written."""
    ensure_topics(settings, [name])
    if is_built_in_broker(fetch_cluster_metadata(settings).cluster_id):
        return
    topic = settings.topic(name)
    admin = make_admin_client(settings)
    with translate_kafka_errors(f"cannot describe {topic}"):
        futures = admin.describe_topics(
            TopicCollection([topic]), request_timeout=KAFKA_TIMEOUT_S, include_authorized_operations=True
        )
        operations = futures[topic].result().authorized_operations
    # A broker need not report them.
    if operations is not None and AclOperation.WRITE not in operations:
        raise TopicRefused(f"this user lacks WRITE on the topic {topic}")


def describe_existing_topics(
    admin: AdminClient, topics: Collection[str], optional_topics: Collection[str], timeout_s: float = KAFKA_TIMEOUT_S
) -> dict[str, TopicInfo]:
    """Like `describe_topics`, but omit those of `optional_topics` that are missing or hidden from this user."""
    names = list(topics)
    while True:
        try:
            return describe_topics(admin, names, timeout_s)
        except (TopicMissing, TopicForbidden) as error:
            if error.topic not in optional_topics:
                raise
            names.remove(error.topic)


def describe_topics(
    admin: AdminClient, topics: Iterable[str], timeout_s: float = KAFKA_TIMEOUT_S
) -> dict[str, TopicInfo]:
    """Describe `topics`, by full name. Raises `TopicMissing`, or `KafkaUnavailable` if a request fails or times out."""
    names = list(topics)
    with translate_kafka_errors("cannot reach Kafka"):
        if is_built_in_broker(cluster_id := admin.list_topics(names[0], timeout_s).cluster_id):
            # It has no controller to describe topics, and none of its topics is ever deleted.
            existing = admin.list_topics(timeout=timeout_s).topics
            if missing := [name for name in names if name not in existing]:
                raise TopicMissing(missing[0])
            return {name: TopicInfo(cluster_id or "", len(existing[name].partitions)) for name in names}
    descriptions = {}
    for name, future in admin.describe_topics(TopicCollection(names), request_timeout=timeout_s).items():
        try:
            topic = future.result()
        except KafkaException as error:
            if error.args[0].code() == KafkaError.UNKNOWN_TOPIC_OR_PART:
                raise TopicMissing(name) from None
            if error.args[0].code() == KafkaError.TOPIC_AUTHORIZATION_FAILED:
                raise TopicForbidden(name, error.args[0].str()) from None
            raise KafkaUnavailable(f"cannot read the topic {name}: {error.args[0].str()}") from None
        descriptions[name] = TopicInfo(str(topic.topic_id), len(topic.partitions))
    return descriptions


def _create_topics(admin: AdminClient, new_topics: list[NewTopic]) -> None:
    futures = admin.create_topics(new_topics, request_timeout=KAFKA_TIMEOUT_S)
    refused = []
    cause = ""
    error_type: type[KafkaUnavailable] = TopicRefused
    for topic in new_topics:
        try:
            futures[topic.topic].result()
        except KafkaException as error:
            if error.args[0].code() != KafkaError.TOPIC_ALREADY_EXISTS:
                policy = ", cleanup.policy=compact" if topic.config else ""
                refused.append(f"  {topic.topic} (partitions: {topic.num_partitions}{policy})")
                cause = error.args[0].str()
                if error.args[0].code() not in _REFUSAL_CODES:
                    error_type = KafkaUnavailable
    if refused:
        advice = "Ask your cluster's administrator for these topics, and for access to them:"
        raise error_type("\n".join([f"cannot create topics: {cause}", advice, *refused]))


def _wait_for_leaders(admin: AdminClient, topics: list[str]) -> None:
    """Query each partition's leader, because the metadata names a leader shortly before that broker serves it."""
    deadline_s = time.monotonic() + _LEADER_TIMEOUT_S
    while time.monotonic() < deadline_s:
        with suppress(KafkaException, KafkaUnavailable):
            descriptions = describe_topics(admin, topics)
            requests = {
                TopicPartition(name, partition): OffsetSpec.latest()
                for name in topics
                for partition in range(descriptions[name].partition_count)
            }
            for future in admin.list_offsets(requests, request_timeout=KAFKA_TIMEOUT_S).values():
                future.result()
            return
        time.sleep(_LEADER_POLL_INTERVAL_S)
    raise CurbcastError(f"Kafka created {', '.join(topics)}, but does not serve them after {_LEADER_TIMEOUT_S:g} s")
