"""Read-only checks of the Kafka cluster: connection, topics, permissions, retention and replication."""

from collections.abc import Iterator, Mapping
from contextlib import closing

from confluent_kafka import KafkaError, KafkaException, TopicCollection, TopicPartition
from confluent_kafka.admin import AclOperation, AdminClient, ClusterMetadata, ConfigResource

from curbcast.operations.check_result import CheckResult, make_failure, make_success, make_warning
from curbcast.operations.replication_checks import TopicConfig, check_replication, get_config_value
from curbcast.schemas.definitions import load_feature_definitions
from curbcast.schemas.events import INPUT_TOPICS, PINGS_TOPIC
from curbcast.schemas.internal import CITY_RELAY_TOPIC, CONTROL_TOPIC, PING_RELAY_TOPIC
from curbcast.schemas.settings import HOUR, Settings, parse_duration_ms
from curbcast.streams.checkpoint.state_metadata import get_optional_topics, get_source_topic_kinds
from curbcast.streams.kafka.clients import KAFKA_TIMEOUT_S, fetch_cluster_metadata, make_admin_client, make_consumer
from curbcast.streams.kafka.topics import INTERNAL_TOPICS, is_built_in_broker, list_output_topics
from curbcast.streams.source.partition_buffer import BROADCAST_EVENTS

# For the topics whose retention need not cover `keep_orders`.
_MIN_RETENTION_MS = 12 * HOUR


def check_topics(settings: Settings) -> Iterator[CheckResult]:
    """Check the topics that a worker with `settings` uses. Raises `KafkaUnavailable` if Kafka is unreachable."""
    cluster = fetch_cluster_metadata(settings)
    source_kinds = get_source_topic_kinds(settings)
    yield make_success(f"Kafka is reachable at {settings.kafka}")
    sink_topics = [settings.topic(name) for name in (*list_output_topics(settings), PING_RELAY_TOPIC, CITY_RELAY_TOPIC)]
    required_topics = dict.fromkeys([*source_kinds, *sink_topics])
    yield from _report_missing_topics(settings, [topic for topic in required_topics if topic not in cluster.topics])
    if is_built_in_broker(cluster.cluster_id):
        yield make_warning(
            "this is the built-in broker, which keeps 5 MB per partition in memory", "use it for demos only"
        )
        return
    if existing_topics := sorted(topic for topic in required_topics if topic in cluster.topics):
        admin = make_admin_client(settings)
        yield _check_permissions(settings, admin, existing_topics, source_kinds, sink_topics)
        configs, warnings = _fetch_topic_configs(admin, existing_topics)
        yield from warnings
        yield from _check_retention(settings, source_kinds, configs)
        yield from check_replication([cluster.topics[topic] for topic in existing_topics], configs)
    yield from _check_partition_counts(cluster, source_kinds)


def _report_missing_topics(settings: Settings, missing_topics: list[str]) -> Iterator[CheckResult]:
    source_names = load_feature_definitions(settings).source_names
    optional_topics = get_optional_topics(settings)
    native_topics = {
        settings.topic(name) for name in (*INPUT_TOPICS, *source_names, *INTERNAL_TOPICS, *list_output_topics(settings))
    }
    if missing_native_topics := [topic for topic in missing_topics if topic in native_topics]:
        yield make_warning(
            f"missing, or hidden from this user: {', '.join(missing_native_topics)}",
            f"a worker creates them if permitted; otherwise create them, with {settings.topic(CONTROL_TOPIC)} "
            "compacted",
        )
    for topic in missing_topics:
        if topic not in native_topics:
            make_result = make_warning if topic in optional_topics else make_failure
            yield make_result(
                f"the mapping's topic {topic} is missing, or hidden from this user", "check its name and its ACLs"
            )


def _check_partition_counts(cluster: ClusterMetadata, source_kinds: Mapping[str, str]) -> Iterator[CheckResult]:
    metadata_by_kind = {kind: cluster.topics.get(topic) for topic, kind in source_kinds.items()}
    pings = metadata_by_kind[PINGS_TOPIC]
    relay = metadata_by_kind[PING_RELAY_TOPIC]
    if pings and relay and len(pings.partitions) % len(relay.partitions):
        yield make_warning(
            f"{pings.topic} has {len(pings.partitions)} partitions and {relay.topic} {len(relay.partitions)}, so with "
            "several workers most pings take the slow path",
            "give both the same partition count, then run `curbcast recover --rebuild`",
        )


def _check_permissions(
    settings: Settings, admin: AdminClient, topics: list[str], source_kinds: Mapping[str, str], sink_topics: list[str]
) -> CheckResult:
    missing_permissions = []
    for topic, future in admin.describe_topics(TopicCollection(topics), include_authorized_operations=True).items():
        allowed_operations = future.result().authorized_operations
        if allowed_operations is None:
            continue
        if topic in source_kinds and AclOperation.READ not in allowed_operations:
            missing_permissions.append(f"READ on the topic {topic}")
        if topic in sink_topics and AclOperation.WRITE not in allowed_operations:
            missing_permissions.append(f"WRITE on the topic {topic}")
    if not _can_read_consumer_group(settings, topics[0]):
        missing_permissions.append(f"READ on the group {settings.prefix}")
    if missing_permissions:
        return make_failure(
            f"a worker would lack {', '.join(missing_permissions)}", "ask your cluster's administrator for these ACLs"
        )
    return make_success("this user has the Kafka permissions that a worker needs")


def _can_read_consumer_group(settings: Settings, topic: str) -> bool:
    with closing(make_consumer(settings)) as consumer:
        try:
            consumer.committed([TopicPartition(topic, 0)], KAFKA_TIMEOUT_S)
        except KafkaException as error:
            # An authorization error from before the request arrives as a consumer event, and the request times out.
            causes = [error.args[0], *filter(None, (event.error() for event in consumer.consume(10, 0)))]
            if any(cause.code() == KafkaError.GROUP_AUTHORIZATION_FAILED for cause in causes):
                return False
            raise
    return True


def _fetch_topic_configs(admin: AdminClient, topics: list[str]) -> tuple[dict[str, TopicConfig], list[CheckResult]]:
    """Return the configuration of each of `topics` that can be described, and a warning for each other one."""
    resources = [ConfigResource("topic", topic) for topic in topics]
    configs = {}
    warnings = []
    for resource, future in admin.describe_configs(resources, request_timeout=KAFKA_TIMEOUT_S).items():
        try:
            configs[resource.name] = future.result()
        except KafkaException as error:
            message = f"cannot read the retention and minimum ISR of {resource.name}: {error.args[0].str()}"
            warnings.append(make_warning(message, "grant DESCRIBE_CONFIGS"))
    return configs, warnings


def _check_retention(
    settings: Settings, source_kinds: Mapping[str, str], configs: Mapping[str, TopicConfig]
) -> list[CheckResult]:
    topics = [topic for topic in source_kinds if topic in configs]
    results: list[CheckResult] = []
    for topic in topics:
        results += _check_topic_config(settings, topic, source_kinds[topic], configs[topic])
    return [make_success("the topics' retention is sufficient")] if topics and not results else results


def _check_topic_config(settings: Settings, topic: str, kind: str, config: TopicConfig) -> Iterator[CheckResult]:
    cleanup_policy = config["cleanup.policy"].value or ""
    retention_ms = int(config["retention.ms"].value or -1)
    retention_bytes = int(get_config_value(config, "retention.bytes") or -1)
    has_time_limit = "delete" in cleanup_policy and retention_ms >= 0
    has_size_limit = "delete" in cleanup_policy and retention_bytes >= 0
    if kind == CONTROL_TOPIC:
        if has_time_limit or has_size_limit:
            yield make_failure(
                f"{topic} deletes old records, so erased couriers could reappear", "set cleanup.policy=compact"
            )
        return
    if "compact" in cleanup_policy and kind != PINGS_TOPIC:
        yield make_warning(f"{topic} is compacted, so a rebuild would miss events", "set cleanup.policy=delete")
    min_retention_ms = parse_duration_ms(settings.keep_orders) if kind == BROADCAST_EVENTS else _MIN_RETENTION_MS
    if has_size_limit:
        yield make_warning(
            f"{topic} keeps only {retention_bytes:,} bytes of each partition (retention.bytes), whatever their age",
            f"set retention.bytes=-1, or make sure that it holds {min_retention_ms / HOUR:.3g} h of peak traffic",
        )
    if has_time_limit and retention_ms < min_retention_ms:
        yield make_warning(
            f"{topic} keeps records for {retention_ms / HOUR:.3g} h, so a longer outage or a lost Redis loses events",
            f"raise retention.ms to {min_retention_ms} or more",
        )
