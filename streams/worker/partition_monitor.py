"""Polls the leaders of the source and output partitions, to detect those that stall while Kafka is reachable."""

import time
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from curbcast.schemas.settings import Settings
from curbcast.streams.kafka.clients import KafkaUnavailable, make_admin_client
from curbcast.streams.kafka.partition_probe import find_unavailable_partitions
from curbcast.streams.kafka.records import PartitionKey
from curbcast.streams.kafka.topics import TopicInfo, TopicMissing, describe_topics, list_output_topics
from curbcast.streams.worker.topic_monitor import TopicMonitor


class ProbeResult(NamedTuple):
    stalled_partitions: frozenset[PartitionKey]
    # The monotonic time at which the probe began.
    request_time_s: float


class PartitionMonitor:
    def __init__(self, settings: Settings, topic_monitor: TopicMonitor) -> None:
        self._admin_client = make_admin_client(settings)
        self._topic_monitor = topic_monitor
        self._output_topics = [settings.topic(name) for name in list_output_topics(settings)]
        self._partitions: list[PartitionKey] = []
        self.last_result = ProbeResult(frozenset(), 0.0)

    def watch_topics(self, source_topics: Mapping[str, TopicInfo]) -> ProbeResult:
        """Have `probe_partitions` poll `source_topics` and the outputs, and probe now. Raises `KafkaUnavailable`."""
        topics = dict(source_topics)
        # The sink reports a missing output topic.
        with suppress(TopicMissing):
            topics |= describe_topics(self._admin_client, self._output_topics)
        self._partitions = [
            (name, partition) for name, topic in topics.items() for partition in range(topic.partition_count)
        ]
        return self._run_probe()

    def list_partitions(self, topic: str) -> list[PartitionKey]:
        """Return the watched partitions of the topic with the full name `topic`."""
        return [key for key in self._partitions if key[0] == topic]

    def probe_partitions(self) -> None:
        """Update `last_result`. Blocks, and raises `KafkaUnavailable` if the whole cluster is unreachable."""
        # Serve the client's log queue, which would otherwise grow throughout an outage.
        self._admin_client.poll(0)
        if self._partitions:
            self.last_result = self._run_probe()

    def _run_probe(self) -> ProbeResult:
        request_time_s = time.monotonic()
        partitions = self._partitions
        unavailable = find_unavailable_partitions(self._admin_client, partitions)
        if len(unavailable) == len(partitions) and self._topic_monitor.last_contact_time_s < request_time_s:
            raise KafkaUnavailable("cannot reach Kafka: no partition leader responds")
        return ProbeResult(unavailable, request_time_s)
