"""Detects that Redis lost checkpoints whose predictions were published, and keeps those from being published again.

That follows an empty restart, an older backup, a failover to a lagging replica, and the deletion for a rebuild.
"""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing

from confluent_kafka import Consumer, TopicPartition

from curbcast.schemas.batch import EventBatch
from curbcast.schemas.events import PINGS_TOPIC
from curbcast.schemas.settings import MINUTE, Settings
from curbcast.streams.checkpoint.contents import CheckpointOffsets
from curbcast.streams.checkpoint.state_metadata import StateMetadata, fetch_offset_bounds
from curbcast.streams.engine import Engine
from curbcast.streams.kafka.clients import KAFKA_TIMEOUT_S, make_consumer, translate_kafka_errors
from curbcast.streams.kafka.group_offsets import GroupOffset
from curbcast.streams.kafka.topic_reader import TopicReader
from curbcast.streams.kafka.topics import is_built_in_broker
from curbcast.streams.publication_history import PublicationHistory, TopicHistory
from curbcast.streams.source.input_batch import InputBatch, ReadPosition
from curbcast.streams.source.partition_buffer import BROADCAST_EVENTS, PartitionBuffer
from curbcast.streams.source.wall_clock import get_wall_clock_ms

log = logging.getLogger("curbcast.worker")

# One worker's clock stamps a checkpoint, and another's or the broker's can stamp the records that follow it.
_MAX_CLOCK_SKEW_MS = MINUTE

type PublishedOffsets = Mapping[tuple[str, int], int]


def find_rolled_back_partitions(
    metadata: StateMetadata,
    topic_kinds: Mapping[str, str],
    group_offsets: Mapping[tuple[str, int], GroupOffset],
    stored_offsets: Mapping[int, CheckpointOffsets],
) -> PublishedOffsets:
    """Return each published offset in `group_offsets` that is beyond the `stored_offsets` of a shard that reads it."""
    shards_by_kind: dict[str, Callable[[int], list[int] | range]] = {
        PINGS_TOPIC: lambda partition: [partition % metadata.shard_count],
        BROADCAST_EVENTS: lambda _: range(metadata.shard_count),
    }
    published_offsets = {}
    for (topic, partition), group_offset in group_offsets.items():
        if get_shards := shards_by_kind.get(topic_kinds[topic]):
            stored_offset = metadata.get_min_offset(topic, partition, get_shards(partition), stored_offsets)
            if group_offset.published_offset > stored_offset:
                published_offsets[topic, partition] = group_offset.published_offset
    return published_offsets


class RollbackReplay:
    """After a rollback, gives `engine` a `PublicationHistory` until it has caught up with what was published."""

    def __init__(
        self,
        engine: Engine,
        topic_kinds: Mapping[str, str],
        published_offsets: PublishedOffsets,
        published_before_ms: int | None,
        on_progress: Callable[[], object],
    ) -> None:
        """Read what the tasks of `engine` published after `published_before_ms`, if that can be repeated.

        `published_offsets` are those of `find_rolled_back_partitions`. `published_before_ms` is None if the shards have
        no checkpoint. Blocks, and calls `on_progress` regularly.
        """
        self._engine = engine
        self._topic_kinds = topic_kinds
        self.published_offsets = published_offsets
        self._published_before_ms = published_before_ms or 0
        self._has_reached_log_end = False
        # A new state may replace one whose consumer group offsets have expired.
        if not published_offsets and published_before_ms is not None:
            return
        history = _read_history(engine, (published_before_ms or 0) - _MAX_CLOCK_SKEW_MS, on_progress)
        if published_offsets or history.max_event_time_ms:
            log.warning("Redis is behind the published predictions, which are not published again")
            engine.publication_history = history

    def start_batch(self, input_batch: InputBatch, batch: EventBatch) -> None:
        """Tell the history which events of `batch`, which was built from `input_batch`, had been processed before."""
        history = self._engine.publication_history
        if history is None:
            return
        replayed_times_ms: list[int] = []
        new_times_ms: list[int] = []
        for envelope in batch.envelopes:
            topic, partition, offset = envelope.source.location
            if self._topic_kinds[topic] == BROADCAST_EVENTS:
                is_new = offset >= self.published_offsets.get((topic, partition), 0)
                (new_times_ms if is_new else replayed_times_ms).append(envelope.ts)
        # Pings carry no offsets, so the new ones are taken to be the latest.
        new_ping_count = 0
        for topic, partition, _, last_offset, event_count in input_batch.offset_ranges:
            if self._topic_kinds[topic] == PINGS_TOPIC:
                new_offset_count = last_offset + 1 - self.published_offsets.get((topic, partition), 0)
                new_ping_count += min(event_count, max(0, new_offset_count))
        ping_times_ms = batch.pings.rows["ts"].tolist()
        replayed_ping_count = max(0, len(ping_times_ms) - new_ping_count)
        replayed_times_ms += ping_times_ms[:replayed_ping_count]
        new_times_ms += ping_times_ms[replayed_ping_count:]
        history.start_batch(replayed_times_ms, new_times_ms)

    def finish_batch(self, read_position: ReadPosition) -> None:
        """Remove the engine's history once no prediction after `read_position` can be a repeat."""
        engine = self._engine
        history = engine.publication_history
        if history is None:
            return
        self._has_reached_log_end |= not read_position.is_catching_up
        # The watermark causes predictions too, and can trail the events.
        is_watermark_behind = engine.context.watermark_ms + MINUTE <= history.max_event_time_ms
        if self._has_reached_log_end and not (is_watermark_behind or engine.pending_predictions):
            engine.publication_history = None

    def get_published_before_ms(self, buffers: Sequence[PartitionBuffer], read_position: ReadPosition) -> int:
        """Return `CheckpointOffsets.published_before_ms` for a checkpoint at `read_position` in `buffers`."""
        if self.published_offsets:
            for buffer, next_offset in zip(buffers, read_position.next_offsets, strict=True):
                if max(0, next_offset) < self.published_offsets.get(buffer.key, 0):
                    return self._published_before_ms
        return get_wall_clock_ms()


def _read_history(engine: Engine, start_time_ms: int, on_progress: Callable[[], object]) -> PublicationHistory:
    settings = engine.context.settings
    histories = {}
    with closing(make_consumer(settings)) as consumer:
        for name, task in engine.tasks.items():
            topic = settings.topic(task.spec.topic)
            start_offsets, is_complete = _find_start_offsets(consumer, topic, start_time_ms)
            values = _iter_values(settings, topic, start_offsets, on_progress) if start_offsets else ()
            histories[name] = TopicHistory(task.spec, values, engine.stores_published_values(name), is_complete)
    return PublicationHistory(histories)


def _find_start_offsets(consumer: Consumer, topic: str, start_time_ms: int) -> tuple[dict[int, int], bool]:
    """Return each partition's first offset from `start_time_ms` on, or no offsets if there is no such record.

    The second value is False if retention may have deleted records from that time on.
    """
    with translate_kafka_errors(f"cannot read the offsets of {topic}"):
        cluster = consumer.list_topics(topic, KAFKA_TIMEOUT_S)
        bounds = fetch_offset_bounds(consumer, topic, len(cluster.topics[topic].partitions))
        start_offsets = {partition: first_offset for partition, (first_offset, _) in enumerate(bounds)}
        # The built-in broker cannot search by time.
        if bounds and start_time_ms > 0 and not is_built_in_broker(cluster.cluster_id):
            queries = [TopicPartition(topic, partition, start_time_ms) for partition in start_offsets]
            for result in consumer.offsets_for_times(queries, KAFKA_TIMEOUT_S):
                _, end_offset = bounds[result.partition]
                start_offsets[result.partition] = result.offset if result.offset >= 0 else end_offset
    is_complete = not any(0 < first_offset == start_offsets[index] for index, (first_offset, _) in enumerate(bounds))
    has_records = any(start_offsets[index] < end_offset for index, (_, end_offset) in enumerate(bounds))
    return start_offsets if has_records else {}, is_complete


def _iter_values(
    settings: Settings, topic: str, start_offsets: Mapping[int, int], on_progress: Callable[[], object]
) -> Iterator[bytes | None]:
    with closing(TopicReader(settings, topic, start_offsets=start_offsets)) as reader:
        for messages in reader.iter_batches():
            on_progress()
            for message in messages:
                yield message.value()
