"""Distributes the shards among workers through a Kafka consumer group. This consumer never fetches a record."""

import logging
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field

from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition

from curbcast.schemas.errors import CurbcastError
from curbcast.schemas.internal import PING_RELAY_TOPIC
from curbcast.schemas.settings import Settings
from curbcast.streams.kafka.clients import make_consumer

log = logging.getLogger("curbcast.worker")

# A rebalance waits this long for the final checkpoint. Without one, the next owner only repeats more predictions.
_REVOCATION_TIMEOUT_S = 4.0
_LEAVE_TIMEOUT_S = 2.0
_POLL_TIMEOUT_S = 0.2
_FATAL_JOIN_ERRORS = (KafkaError.GROUP_AUTHORIZATION_FAILED, KafkaError.INVALID_SESSION_TIMEOUT)


@dataclass(eq=False)
class ShardAssignment:
    """The shards that one rebalance assigned to this worker. Hold `ownership_lock` while processing them."""

    shards: list[int]
    is_revoked: bool = False
    ownership_lock: threading.Lock = field(default_factory=threading.Lock)


class GroupMember:
    """Polls in its own thread, so that the worker stays in the group while its event loop is blocked."""

    def __init__(self, settings: Settings) -> None:
        self.assignment: ShardAssignment | None = None
        # Set if the group refuses this worker for a reason that a retry cannot fix.
        self.join_error: str | None = None
        # The last assignment, until it is revoked. It outlives `assignment` if the coordinator is unreachable.
        self._unrevoked_assignment: ShardAssignment | None = None
        self._settings = settings
        # The range assignor sorts the members by id, which begins with the client's. In the order of their start, a
        # worker that joins takes the last shards, and the leader stays the same.
        self._client_id = f"{settings.prefix}-{time.time_ns()}"
        self._consumer = self._create_consumer()
        self._rejoin_requested = threading.Event()
        self._leave_requested = threading.Event()
        self._pending_offsets: list[TopicPartition] = []
        self._thread = threading.Thread(target=self._poll_group, name="group-member", daemon=True)
        self._thread.start()

    def rejoin_group(self, assignment: ShardAssignment) -> None:
        """Give up `assignment` and ask for a new one. A fenced worker may be a zombie, and must not reclaim shards."""
        if not assignment.is_revoked:
            assignment.is_revoked = True
            self._rejoin_requested.set()

    def commit_offsets(self, offsets: list[TopicPartition]) -> None:
        """Commit `offsets` asynchronously, for lag monitoring tools. Recovery never resumes from them."""
        self._pending_offsets = offsets

    def leave_group(self) -> None:
        """Commit the pending offsets and leave. Blocks for up to `_LEAVE_TIMEOUT_S`."""
        self._leave_requested.set()
        self._thread.join(_LEAVE_TIMEOUT_S)

    def _poll_group(self) -> None:
        while not self._leave_requested.is_set():
            event = self._consumer.poll(_POLL_TIMEOUT_S)
            if event is not None and (error := event.error()):
                log.warning("consumer group: %s", error.str())
                if error.code() in _FATAL_JOIN_ERRORS:
                    self.join_error = error.str()
            self._commit_pending_offsets()
            if self._rejoin_requested.is_set() and not self._leave_requested.is_set():
                self._rejoin_requested.clear()
                # Resubscribing would be deferred until after the revocation, and librdkafka aborts the process if the
                # consumer is closed meanwhile. So the consumer is replaced.
                self._consumer.close()
                try:
                    self._consumer = self._create_consumer()
                except CurbcastError as failure:
                    self.join_error = str(failure)
                    return
        self._commit_pending_offsets()
        self._consumer.close()

    def _create_consumer(self) -> Consumer:
        consumer = make_consumer(
            self._settings,
            client_id=self._client_id,
            session_timeout_ms=6000,
            heartbeat_interval_ms=500,
            max_poll_interval_ms=30_000,
            partition_assignment_strategy="range",
        )
        topics = [self._settings.topic(PING_RELAY_TOPIC)]
        consumer.subscribe(topics, on_assign=self._on_assign, on_revoke=self._on_revoke, on_lost=self._on_lost)
        return consumer

    def _on_assign(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        self._revoke_assignment()
        consumer.assign([])
        self._rejoin_requested.clear()
        self.join_error = None
        self.assignment = ShardAssignment(sorted(partition.partition for partition in partitions))
        self._unrevoked_assignment = self.assignment

    def _on_revoke(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        self._revoke_assignment()

    def _on_lost(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        """Start no new task, but let a running one go on: the coordinator's failure should not stop predictions.

        If the group has given the shards to another worker, that worker fences the task.
        """
        self.assignment = None

    def _revoke_assignment(self) -> None:
        assignment = self._unrevoked_assignment
        self._unrevoked_assignment = None
        self.assignment = None
        if assignment:
            assignment.is_revoked = True
            if assignment.ownership_lock.acquire(timeout=_REVOCATION_TIMEOUT_S):
                assignment.ownership_lock.release()

    def _commit_pending_offsets(self) -> None:
        if offsets := self._pending_offsets:
            self._pending_offsets = []
            with suppress(KafkaException):
                self._consumer.commit(offsets=offsets, asynchronous=True)
