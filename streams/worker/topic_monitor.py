"""Polls the metadata of the source topics, to detect changed topics and an unreachable broker."""

import time
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from curbcast.schemas.settings import Settings
from curbcast.streams.checkpoint.state_metadata import get_optional_topics, get_source_topic_kinds
from curbcast.streams.kafka.clients import make_admin_client
from curbcast.streams.kafka.topics import TopicInfo, TopicMissing, describe_existing_topics

_BROKER_TIMEOUT_S = 4.0


class TopicSnapshot(NamedTuple):
    # Empty if a required topic was missing.
    topics: Mapping[str, TopicInfo]
    # The monotonic time of the request.
    request_time_s: float


class TopicMonitor:
    def __init__(self, settings: Settings) -> None:
        self.topic_kinds = get_source_topic_kinds(settings)
        self.optional_topics = get_optional_topics(settings)
        self._admin_client = make_admin_client(settings)
        self._snapshot = TopicSnapshot({}, 0.0)

    @property
    def connected_until_s(self) -> float:
        """The monotonic time until which the broker counts as reachable.

        To a consumer, an unreachable broker looks like idle topics. If the wall clock went on advancing the watermark,
        intervals would close with no demand.
        """
        return self._snapshot.request_time_s + _BROKER_TIMEOUT_S

    @property
    def last_contact_time_s(self) -> float:
        """The monotonic time of the last request to which the cluster responded."""
        return self._snapshot.request_time_s

    def fetch_topics(self) -> dict[str, TopicInfo]:
        """Describe the source topics now. Raises `KafkaUnavailable` if a required one is missing, or on a failure."""
        request_time_s = time.monotonic()
        topics = describe_existing_topics(self._admin_client, self.topic_kinds, self.optional_topics)
        self._snapshot = TopicSnapshot(topics, request_time_s)
        return topics

    def get_topic_kinds(self, topics: Iterable[str]) -> dict[str, str]:
        """Return the kind of each of `topics`."""
        return {topic: self.topic_kinds[topic] for topic in topics}

    def have_topics_changed(self, expected: Mapping[str, TopicInfo], since_s: float) -> bool:
        """Return whether a refresh that began after the monotonic time `since_s` differs from `expected`."""
        snapshot = self._snapshot
        return snapshot.request_time_s > since_s and snapshot.topics != expected

    def refresh_topics(self) -> None:
        """Update the snapshot. Blocks, and raises `KafkaUnavailable` if the broker does not respond."""
        # Serve the client's log queue, which would otherwise grow throughout an outage.
        self._admin_client.poll(0)
        request_time_s = time.monotonic()
        try:
            topics = describe_existing_topics(
                self._admin_client, self.topic_kinds, self.optional_topics, _BROKER_TIMEOUT_S
            )
        except TopicMissing:
            topics = {}
        self._snapshot = TopicSnapshot(topics, request_time_s)
