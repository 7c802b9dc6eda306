"""Computes a task's start offsets, which events are replays, and the offsets that each checkpoint stores."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from confluent_kafka import OFFSET_BEGINNING, TopicPartition

from curbcast.features.state.table import BROADCAST_SCOPE
from curbcast.schemas.batch import EMIT_ONLY, STATE_ONLY, ReplayMode
from curbcast.schemas.events import PINGS_TOPIC
from curbcast.schemas.internal import CONTROL_TOPIC, PING_RELAY_TOPIC
from curbcast.streams.checkpoint.contents import CheckpointOffsets
from curbcast.streams.checkpoint.state_metadata import StateMetadata
from curbcast.streams.kafka.group_offsets import GroupOffset
from curbcast.streams.kafka.records import RecordFingerprint
from curbcast.streams.source.input_batch import ReadPosition
from curbcast.streams.source.partition_buffer import PartitionBuffer

SHARDED_TOPIC_KINDS = (PINGS_TOPIC, PING_RELAY_TOPIC)


class _ReplayBounds(NamedTuple):
    # Events before this offset are already in the broadcast state.
    applied_offset: int
    # All of this task's shards have already published their outputs for the events before this offset.
    published_offset: int


_NO_REPLAY = _ReplayBounds(applied_offset=0, published_offset=0)


class OffsetTracker:
    """Each ping partition is read for one shard. Every worker reads all other partitions, the broadcast ones."""

    def __init__(
        self,
        state_metadata: StateMetadata,
        topic_kinds: Mapping[str, str],
        shards: Sequence[int],
        stored_offsets: Mapping[int, CheckpointOffsets],
    ) -> None:
        """Create a buffer for each partition of `topic_kinds` that `shards` need, positioned by `stored_offsets`."""
        self._metadata = state_metadata
        self._shards = shards
        self._stored_offsets = stored_offsets
        self.reemit_until_ms = stored_offsets[BROADCAST_SCOPE].reemit_until_ms
        self.partition_buffers: list[PartitionBuffer] = []
        # Has exactly the broadcast partitions.
        self._replay_bounds: dict[PartitionBuffer, _ReplayBounds] = {}
        for topic, kind in topic_kinds.items():
            for partition in range(state_metadata.topics[topic].partition_count):
                buffer = PartitionBuffer(topic, partition, kind, next_offset=OFFSET_BEGINNING)
                buffer.topic_id = state_metadata.topics[topic].id
                if kind not in SHARDED_TOPIC_KINDS:
                    self._add_broadcast_partition(buffer)
                elif self.owns_partition(buffer):
                    buffer.next_offset = self._get_stored_offset(self._get_shard(buffer), buffer)
                    self.partition_buffers.append(buffer)
                for scope_offsets in stored_offsets.values():
                    buffer.advance_fingerprint(scope_offsets.fingerprints.get(buffer.name))

    def get_start_position(self) -> ReadPosition:
        broadcast = self._stored_offsets[BROADCAST_SCOPE]
        return ReadPosition(
            next_offsets=[buffer.next_offset for buffer in self.partition_buffers],
            fingerprints=[buffer.fingerprint for buffer in self.partition_buffers],
            watermark_ms=broadcast.clock,
            max_event_time_ms=broadcast.newest,
        )

    def owns_partition(self, buffer: PartitionBuffer) -> bool:
        return self._get_shard(buffer) in self._shards

    def get_replay_mode(self, buffer: PartitionBuffer, offset: int) -> ReplayMode | None:
        """Return which half of its processing the event at `offset` of `buffer` needs, or None if it is new."""
        bounds = self._replay_bounds.get(buffer, _NO_REPLAY)
        if offset < bounds.applied_offset:
            return EMIT_ONLY
        return STATE_ONLY if offset < bounds.published_offset else None

    def is_already_processed(self, buffer: PartitionBuffer, offset: int) -> bool:
        """Return whether the record at `offset` of the broadcast partition `buffer` is both applied and published."""
        return offset < min(self._replay_bounds[buffer])

    def should_send_dead_letter(self, buffer: PartitionBuffer, offset: int) -> bool:
        """Return whether this task must publish the dead letter for the record at `offset` of `buffer`."""
        return self.owns_partition(buffer) and offset >= self._replay_bounds.get(buffer, _NO_REPLAY).published_offset

    def build_checkpoint_offsets(self, read_position: ReadPosition, watermark_ms: int) -> dict[int, CheckpointOffsets]:
        """Return, by scope, the offsets to store for `read_position`, with the engine's `watermark_ms`.

        No offset decreases: a scope that is ahead of the reader keeps its own. Only the owner of shard 0 stores the
        broadcast scope.
        """
        scopes = [BROADCAST_SCOPE, *self._shards] if 0 in self._shards else self._shards
        return self._advance_offsets(scopes, read_position, watermark_ms)

    def build_replica_offsets(self, read_position: ReadPosition, watermark_ms: int) -> CheckpointOffsets:
        """Return what this task would store for the broadcast scope, whether or not it owns shard 0."""
        return self._advance_offsets([BROADCAST_SCOPE, *self._shards], read_position, watermark_ms)[BROADCAST_SCOPE]

    def build_group_offsets(
        self,
        offsets_by_scope: Mapping[int, CheckpointOffsets],
        all_offsets: Mapping[int, CheckpointOffsets],
        min_published_offsets: Mapping[tuple[str, int], int],
    ) -> list[TopicPartition]:
        """Convert a checkpoint's `offsets_by_scope` to consumer group offsets.

        Their published offsets follow the slowest shard in `all_offsets`, or `min_published_offsets` if that is later.
        """
        group_offsets = []
        for buffer in self.partition_buffers:
            scope = self._get_shard(buffer) if buffer.topic_kind in SHARDED_TOPIC_KINDS else BROADCAST_SCOPE
            if scope in offsets_by_scope:
                start_offset = max(0, self._metadata.get_start_offset(*buffer.key))
                offset = max(0, offsets_by_scope[scope].offsets.get(buffer.name, start_offset))
                shards = range(self._metadata.shard_count) if scope == BROADCAST_SCOPE else [scope]
                published_offset = max(
                    self._metadata.get_min_offset(*buffer.key, shards, all_offsets),
                    min_published_offsets.get(buffer.key, 0),
                )
                group_offset = GroupOffset(offset, start_offset, published_offset)
                group_offsets.append(group_offset.to_topic_partition(*buffer.key))
        return group_offsets

    def _advance_offsets(
        self, scopes: Sequence[int], read_position: ReadPosition, watermark_ms: int
    ) -> dict[int, CheckpointOffsets]:
        offsets_by_scope = {scope: _copy_offsets(self._stored_offsets[scope]) for scope in scopes}
        positions = zip(self.partition_buffers, read_position.next_offsets, read_position.fingerprints, strict=True)
        for buffer, next_offset, fingerprint in positions:
            if buffer.is_excluded:
                continue
            name = buffer.name
            if buffer.topic_kind in SHARDED_TOPIC_KINDS:
                _set_offset(offsets_by_scope[self._get_shard(buffer)], name, next_offset, fingerprint)
                continue
            for scope_offsets in offsets_by_scope.values():
                if next_offset > scope_offsets.offsets.get(name, 0):
                    _set_offset(scope_offsets, name, next_offset, fingerprint)
        if broadcast := offsets_by_scope.get(BROADCAST_SCOPE):
            broadcast.clock = watermark_ms
            broadcast.newest = read_position.max_event_time_ms
            broadcast.reemit_until_ms = self.reemit_until_ms
        return offsets_by_scope

    def _add_broadcast_partition(self, buffer: PartitionBuffer) -> None:
        bounds = _ReplayBounds(
            applied_offset=self._get_stored_offset(BROADCAST_SCOPE, buffer),
            published_offset=min(self._get_stored_offset(shard, buffer) for shard in self._shards),
        )
        self._replay_bounds[buffer] = bounds
        # The control topic is always read from its beginning, because the set of erased couriers is not checkpointed.
        if buffer.topic_kind != CONTROL_TOPIC:
            buffer.next_offset = min(bounds)
        self.partition_buffers.append(buffer)

    def _get_shard(self, buffer: PartitionBuffer) -> int:
        return buffer.partition % self._metadata.shard_count

    def _get_stored_offset(self, scope: int, buffer: PartitionBuffer) -> int:
        return self._stored_offsets[scope].offsets.get(buffer.name, self._metadata.get_start_offset(*buffer.key))


def _copy_offsets(stored: CheckpointOffsets) -> CheckpointOffsets:
    return CheckpointOffsets(dict(stored.offsets), fingerprints=dict(stored.fingerprints))


def _set_offset(stored: CheckpointOffsets, name: str, offset: int, fingerprint: RecordFingerprint | None) -> None:
    stored.offsets[name] = offset
    if fingerprint:
        stored.fingerprints[name] = fingerprint
