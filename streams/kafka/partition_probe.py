"""Finds the partitions that no broker serves.

It queries their leaders, because the metadata names a dead leader until that broker's session has expired.
"""

import time
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress

from confluent_kafka import KafkaException, TopicPartition
from confluent_kafka.admin import AdminClient, ListOffsetsResultInfo, OffsetSpec

from curbcast.streams.kafka.records import PartitionKey

_PROBE_TIMEOUT_S = 2.0


def find_unavailable_partitions(admin: AdminClient, partitions: Collection[PartitionKey]) -> frozenset[PartitionKey]:
    """Return those of `partitions` that fail two checks, `_PROBE_TIMEOUT_S` apart. It blocks meanwhile."""
    retry_time_s = time.monotonic() + _PROBE_TIMEOUT_S
    failed_partitions = _find_failed_partitions(admin, [partitions])
    if not failed_partitions:
        return failed_partitions
    # An ordinary leader election is over by then.
    time.sleep(max(0, retry_time_s - time.monotonic()))
    leaderless_partitions = failed_partitions & refresh_leaders(admin, {topic for topic, _ in failed_partitions})
    # One partition without a leader fails a whole request, so each now gets its own.
    requests = [[key] for key in failed_partitions - leaderless_partitions]
    return leaderless_partitions | _find_failed_partitions(admin, requests)


def refresh_leaders(admin: AdminClient, topics: Iterable[str]) -> set[PartitionKey]:
    """Fetch the metadata of `topics`, and return the partitions that it shows without a leader.

    Offset queries use cached leaders and epochs, which the client does not refresh when they fail.
    """
    leaderless_partitions = set()
    with suppress(KafkaException):
        for topic in topics:
            partitions = admin.list_topics(topic, _PROBE_TIMEOUT_S).topics[topic].partitions
            leaderless_partitions |= {(topic, index) for index, partition in partitions.items() if partition.leader < 0}
    return leaderless_partitions


def query_end_offsets(
    admin: AdminClient, requests: Iterable[Collection[PartitionKey]]
) -> dict[PartitionKey, ListOffsetsResultInfo]:
    """Send one request for each element of `requests`, concurrently. The result omits the partitions that failed."""
    futures: dict[TopicPartition, Future[ListOffsetsResultInfo]] = {}
    for partitions in requests:
        offset_specs = {TopicPartition(*key): OffsetSpec.latest() for key in partitions}
        futures |= admin.list_offsets(offset_specs, request_timeout=_PROBE_TIMEOUT_S)
    wait(futures.values(), _PROBE_TIMEOUT_S)
    # If the leader is dead, librdkafka can return a negative offset instead of an error.
    return {
        (key.topic, key.partition): future.result()
        for key, future in futures.items()
        if future.done() and not future.exception() and future.result().offset >= 0
    }


def _find_failed_partitions(
    admin: AdminClient, requests: Sequence[Collection[PartitionKey]]
) -> frozenset[PartitionKey]:
    log_ends = query_end_offsets(admin, requests)
    return frozenset(key for partitions in requests for key in partitions if key not in log_ends)
