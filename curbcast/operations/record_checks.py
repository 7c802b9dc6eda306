"""Read-only checks of the newest input records: decoding, partitioning and clock skew."""

import statistics
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from confluent_kafka import Message, murmur2

from curbcast.operations.check_result import CheckResult, make_failure, make_success, make_warning
from curbcast.schemas.decoding import TopicDecoder, build_topic_decoders
from curbcast.schemas.decoding.schema_headers import get_prefixed_values
from curbcast.schemas.events import PINGS_TOPIC, InputEvent, Ping
from curbcast.schemas.settings import MINUTE, SECOND, Settings, parse_duration_ms
from curbcast.streams.kafka.clients import fetch_cluster_metadata
from curbcast.streams.kafka.topic_reader import TopicReader
from curbcast.streams.source.wall_clock import get_wall_clock_ms

_SAMPLE_SIZE = 1000
_MAX_CLOCK_SKEW_MS = 5 * SECOND
_MAX_PUBLISH_DELAY_MS = 5 * MINUTE


def check_records(settings: Settings) -> Iterator[CheckResult]:
    """Check a sample of the newest records of each existing input topic."""
    topics = fetch_cluster_metadata(settings).topics
    for topic_name, decoder in build_topic_decoders(settings).items():
        if decoder.topic in topics:
            partition_count = len(topics[decoder.topic].partitions)
            tail_count = _SAMPLE_SIZE // partition_count + 1
            with closing(TopicReader(settings, decoder.topic, tail_count=tail_count)) as reader:
                messages = list(reader.iter_messages())
            yield from _check_sample(settings, topic_name, decoder, messages, partition_count)


def _check_sample(
    settings: Settings, topic_name: str, decoder: TopicDecoder, messages: list[Message], partition_count: int
) -> Iterator[CheckResult]:
    topic = decoder.topic
    if not messages:
        yield make_success(f"{topic} has no records yet")
        return
    decoded = decoder.decode_messages(messages)
    if decoded.errors:
        [(top_reason, _)] = Counter(reason for _, reason in decoded.errors).most_common(1)
        make_result = make_failure if len(decoded.errors) > len(messages) / 2 else make_warning
        yield make_result(
            f"{len(decoded.errors):,} of the newest {len(messages):,} records of {topic} are invalid; "
            f"most common reason: {top_reason}",
            "fix the producer, or describe its layout with --mapping (see `curbcast mapping`)",
        )
    elif not decoded.events:
        yield make_warning(f"the newest records of {topic} yield no {topic_name}", "check the mapping's `skip` rules")
    else:
        yield make_success(f"the newest {len(messages):,} records of {topic} parse")
    for field_name, value_count in decoded.invalid_value_counts.items():
        yield make_warning(
            f"the newest {len(messages):,} records of {topic} have {value_count:,} invalid values of {field_name}",
            "they count as missing: fix the producer, or the field's type in the `features` file",
        )
    for condition in decoder.find_absent_skip_fields(get_prefixed_values(messages)):
        yield make_warning(
            f"none of the newest records of {topic} has {condition.label}, which the mapping's `skip` reads",
            "check its spelling, or add `optional = true` to the condition",
        )
    if not decoded.events:
        return
    yield from _check_extra_fields(decoder, decoded.events)
    source_messages = [messages[index] for index in decoded.record_indexes or range(len(messages))]
    samples: list[tuple[Any, Message]] = list(zip(decoded.events, source_messages, strict=False))
    yield from _check_clock_skew(settings, topic, samples)
    if topic_name == PINGS_TOPIC:
        yield _check_ping_partitioning(samples, partition_count)


def _check_extra_fields(decoder: TopicDecoder, events: list[Any]) -> Iterator[CheckResult]:
    present_names = {name for event in events for name, _ in getattr(event, "extras", ())}
    for field in decoder.extra_fields:
        if field.name not in present_names:
            yield make_warning(
                f"none of the newest records of {decoder.topic} has a value for the declared field `{field.name}`",
                "check its spelling, or name its source in the mapping",
            )


def _check_ping_partitioning(samples: list[tuple[Ping, Message]], partition_count: int) -> CheckResult:
    misrouted_count = sum(
        murmur2(ping.courier_id.encode(), partition_count) != message.partition() for ping, message in samples
    )
    if not misrouted_count:
        return make_success("pings are keyed for the fast path")
    return make_warning(
        f"{misrouted_count / len(samples):.0%} of the pings are not on their courier's partition, which is correct "
        "but slower with several workers",
        "key pings by courier_id with Java's partitioner (librdkafka: partitioner=murmur2_random)",
    )


def _check_clock_skew(
    settings: Settings, topic: str, samples: list[tuple[InputEvent, Message]]
) -> Iterator[CheckResult]:
    now_ms = get_wall_clock_ms()
    skew_ms = statistics.median(_compute_skew_ms(event, message, now_ms) for event, message in samples)
    remediation = "check the producers' clocks, and --timezone if their times have no UTC offset"
    if skew_ms > _MAX_CLOCK_SKEW_MS:
        median_event_ms = statistics.median(event.ts for event, _ in samples)
        is_rejected = median_event_ms > now_ms + parse_duration_ms(settings.max_future)
        make_result = make_failure if is_rejected else make_warning
        yield make_result(f"event times in {topic} are {skew_ms / SECOND:,.0f} s ahead of the clock", remediation)
    elif skew_ms < -_MAX_PUBLISH_DELAY_MS:
        yield make_warning(
            f"events in {topic} are {-skew_ms / MINUTE:,.0f} minutes old when they are published",
            f"unless this is replayed history, {remediation}",
        )


def _compute_skew_ms(event: InputEvent, message: Message, now_ms: int) -> int:
    """Return how far the time of `event` is ahead of the time at which `message` was published."""
    _, published_ms = message.timestamp()
    if published_ms > 0:
        return event.ts - min(now_ms, published_ms)
    # Without a Kafka timestamp, only an event time in the future is evidence of skew.
    return max(0, event.ts - now_ms)
