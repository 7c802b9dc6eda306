"""One period of owning a set of shards, from restoring their checkpoint to writing the final one.

A task is never repaired. After any failure it is discarded, and a new one restores from Redis. After a rebalance the
new one also takes over the rows that are still valid.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from itertools import islice
from math import inf
from typing import TYPE_CHECKING

from confluent_kafka import TopicPartition

from curbcast.features.state.timer_schedule import get_tick_interval_ms
from curbcast.features.views.catalog import ViewCatalog
from curbcast.schemas.internal import CONTROL_TOPIC
from curbcast.schemas.queries import Query, QueryResult, build_unavailable_error
from curbcast.streams.backfill.job import record_end_offsets
from curbcast.streams.checkpoint.contents import Checkpoint, CheckpointOffsets
from curbcast.streams.checkpoint.coordinator import CheckpointCoordinator
from curbcast.streams.checkpoint.log_truncation import realign_offsets
from curbcast.streams.checkpoint.migrations import migrate_state
from curbcast.streams.checkpoint.offset_tracker import OffsetTracker
from curbcast.streams.checkpoint.policy import CheckpointPolicy
from curbcast.streams.checkpoint.redis_store import RedisCheckpointStore
from curbcast.streams.checkpoint.retained_state import RetainedState
from curbcast.streams.checkpoint.rollback import RollbackReplay, find_rolled_back_partitions
from curbcast.streams.checkpoint.state_deletion import finish_state_deletion
from curbcast.streams.checkpoint.state_loss import (
    KeysLost,
    StateIncomplete,
    is_metadata_lost,
    rebuild_or_refuse,
    schedule_key_rewrites,
)
from curbcast.streams.checkpoint.state_metadata import StateMetadata, reconcile_state_metadata
from curbcast.streams.engine import Engine
from curbcast.streams.kafka.clients import KafkaUnavailable, make_consumer
from curbcast.streams.kafka.group_offsets import GroupOffset, fetch_group_offsets
from curbcast.streams.kafka.partitioning import build_shard_ownership
from curbcast.streams.kafka.records import PartitionKey, format_partition_name
from curbcast.streams.kafka.topics import TopicInfo
from curbcast.streams.query_runner import QueryRunner
from curbcast.streams.source.input_batch import InputBatch
from curbcast.streams.worker.batch_processor import BatchProcessor
from curbcast.streams.worker.context import WorkerContext
from curbcast.streams.worker.freshness import FreshnessTracker
from curbcast.streams.worker.handover import Handover
from curbcast.streams.worker.stall_tracker import StallTracker
from curbcast.streams.worker.state_restore import restore_engine, retain_engine_state

if TYPE_CHECKING:
    from curbcast.streams.backfill.runner import BackfillRunner

log = logging.getLogger("curbcast.worker")

# Shorter than the group's session timeout: a worker that stalled for this long may have lost its shards.
_MAX_STALL_S = 3.0
_FINAL_CHECKPOINT_TIMEOUT_S = 3.0
# Longer than the Kafka and Redis clients' own timeouts.
_CHECKPOINT_TIMEOUT_S = 60.0
_OVERDUE_CHECKPOINT_WAIT_S = 0.2
_OFFSET_COMMIT_INTERVAL_S = 0.5
# For this long after a query no wait for input blocks the event loop, since that would delay the next query.
_QUERY_ACTIVITY_S = 60.0
# A restore does not wait to check that millions of `order:` keys exist. The checkpoints after it check a few each.
_AUDITED_KEYS_PER_CHECKPOINT = 400


class NoShardsAssigned(Exception):
    """None of the partitions that the group assigned to this worker corresponds to a shard."""


class TopicsChanged(Exception):
    """A source topic gained partitions, was deleted or was recreated. The next task determines which."""


class StreamTask:
    def __init__(
        self,
        context: WorkerContext,
        assigned_shards: list[int],
        handover: Handover,
        resources: ExitStack,
        commit_offsets: Callable[[list[TopicPartition]], None],
    ) -> None:
        """Fence `assigned_shards`, restore their state and start reading. Blocks, so call it off the event loop.

        The task takes what `handover` holds. Clients and the reader process are closed with `resources`.
        `commit_offsets` receives checkpointed offsets for the consumer group.
        Raises `NoShardsAssigned`, `WorkerFenced`, `StateDeleted` or a `CurbcastError`.
        """
        settings = context.settings
        self._context = context
        self._tick_interval_ms = get_tick_interval_ms(settings)
        self._commit_offsets = commit_offsets
        retained_state = handover.take_retained_state()
        sink, self._reader = handover.take_clients(resources)
        self.store = resources.enter_context(closing(RedisCheckpointStore(settings)))
        finish_state_deletion(settings, self.store)
        # A migration fences the older workers, so a worker that could not replace them must not start one.
        context.settings_check.check_before_loading(self.store)
        migrate_state(settings, self.store, on_progress=context.stats.record_progress)
        topics = context.topic_monitor.fetch_topics()
        topic_kinds = context.topic_monitor.get_topic_kinds(topics)
        self._metadata_time_s = time.monotonic()
        probe_result = context.partition_monitor.watch_topics(topics)
        try:
            self._metadata, group_offsets = self._reconcile_metadata(topics, probe_result.stalled_partitions)
            self.shards = [shard for shard in assigned_shards if shard < self._metadata.shard_count]
            if not self.shards:
                raise NoShardsAssigned
            self._engine = Engine(settings, build_shard_ownership(self.shards, self._metadata.shard_count))
            self._engine.register_disabled_tasks()
            stored_offsets = restore_engine(self._engine, self.store, retained_state, context.stats.record_progress)
        except StateIncomplete as error:
            rebuild_or_refuse(settings, self.store, topics, error)
        self._verify_offsets(stored_offsets, probe_result.stalled_partitions)
        self._view_catalog = self._engine.context.get_operator(ViewCatalog)
        self._backfill = self._start_backfill(stored_offsets, resources)
        scopes = [stored_offsets[shard] for shard in self.shards]
        self._rollback_replay = RollbackReplay(
            self._engine,
            topic_kinds,
            find_rolled_back_partitions(self._metadata, topic_kinds, group_offsets, self.store.decode_all_offsets()),
            min(scope.published_before_ms for scope in scopes) if any(scope.offsets for scope in scopes) else None,
            on_progress=context.stats.record_progress,
        )
        self._offset_tracker = OffsetTracker(self._metadata, topic_kinds, self.shards, stored_offsets)
        for buffer in self._offset_tracker.partition_buffers:
            buffer.replay_end_offset = self._rollback_replay.published_offsets.get(buffer.key, 0)
        self._stall_tracker = StallTracker(
            context.partition_monitor, probe_result, self._offset_tracker.partition_buffers, context.stats
        )
        self._read_position = self._offset_tracker.get_start_position()
        self._reader.start_reading(
            self._offset_tracker.partition_buffers, self._read_position, context.poison_tracker.failed_offset_ranges
        )
        self._processor = BatchProcessor(
            self._engine, self._offset_tracker, self._rollback_replay, sink, context.poison_tracker, context.stats
        )
        self.coordinator = CheckpointCoordinator(
            CheckpointPolicy(), sink, self._take_snapshot, self._on_checkpoint_written
        )
        self._last_tick_index = self._engine.context.watermark_ms // self._tick_interval_ms
        self._query_runner = QueryRunner(self._engine)
        self._freshness = FreshnessTracker()
        self._last_query_time_s = -inf
        self._last_read_time_s = time.monotonic()
        self._last_commit_time_s = 0.0
        self._reported_lost_keys: set[str] = set()
        self._unaudited_keys = iter(self._engine.list_document_keys())
        # Set once the final checkpoint is written.
        self.retained_state: RetainedState | None = None
        context.stats.record_task_start(self.shards, self._engine.context.diagnostic_counts)

    def maybe_checkpoint(self) -> None:
        """Take or advance a checkpoint if one is due. Call it only between batches."""
        if self._backfill and self._backfill.chunks:
            self.coordinator.has_changes = True
        if not self._engine.pending_predictions:
            self.coordinator.maybe_checkpoint(self._read_position.is_catching_up)

    async def read_batch(self) -> InputBatch | None:
        """Wait briefly for a batch, and return None if there is nothing to process.

        A returned batch must be passed to `process_batch` before any other method is called.
        """
        self._stall_tracker.refresh_stalled_partitions()
        if self.coordinator.is_overdue:
            await self.coordinator.wait_for_checkpoint(_OVERDUE_CHECKPOINT_WAIT_S)
            return None
        topic_monitor = self._context.topic_monitor
        if topic_monitor.have_topics_changed(self._metadata.topics, since_s=self._metadata_time_s):
            raise TopicsChanged
        has_pending_predictions = bool(self._engine.pending_predictions)
        timeout_s = 0 if has_pending_predictions else self.coordinator.poll_timeout_s
        may_block = time.monotonic() - self._last_query_time_s > _QUERY_ACTIVITY_S
        batch = await self._reader.read_batch(
            timeout_s, topic_monitor.connected_until_s, self._stall_tracker.stalled_partitions, may_block
        )
        if time.monotonic() - self._last_read_time_s > _MAX_STALL_S:
            await self._verify_ownership()
        self._last_read_time_s = time.monotonic()
        if batch is None:
            return InputBatch(self._read_position) if has_pending_predictions else None
        self._read_position = batch.read_position
        tick_index = batch.read_position.watermark_ms // self._tick_interval_ms
        advances_watermark = tick_index > self._last_tick_index
        self._last_tick_index = tick_index
        if batch.has_records or advances_watermark or has_pending_predictions:
            return batch
        self._freshness.record_position(batch.read_position)
        return None

    def process_batch(self, batch: InputBatch) -> None:
        """Apply and score `batch`, and publish its outputs. After any exception the task must be discarded."""
        previous_watermark_ms = self._engine.context.watermark_ms
        try:
            self._processor.process_batch(batch, self._context.model_watcher.models)
        except BaseException:
            self._freshness.record_failure()
            raise
        self._freshness.record_position(batch.read_position)
        if self._stall_tracker.stalled_partitions:
            self._stall_tracker.report_closed_intervals(self._engine.context, previous_watermark_ms)

    def run_query(self, query: Query) -> QueryResult:
        """Return this task's result for `query`. Raises `QueryError`, also if the state may be stale."""
        context = self._context
        now_s = time.monotonic()
        self._last_query_time_s = now_s
        if not self._freshness.is_fresh:
            raise build_unavailable_error("this worker is behind the input topics")
        if self._stall_tracker.stalled_partitions or now_s > context.topic_monitor.connected_until_s:
            raise build_unavailable_error("this worker cannot read every input partition")
        if now_s - context.stats.last_checkpoint_time_s > _MAX_STALL_S:
            raise build_unavailable_error("this worker cannot write checkpoints, and may have lost its shards")
        with self.coordinator.pause_writer():
            return self._query_runner.run_query(query, context.model_watcher.models)

    async def write_final_checkpoint(self) -> bool:
        """Checkpoint everything that was processed. Returns False on a timeout."""
        self._last_commit_time_s = 0.0
        is_written = await self.coordinator.force_checkpoint(_FINAL_CHECKPOINT_TIMEOUT_S)
        if is_written and self._context.is_stopping:
            await asyncio.to_thread(self.store.release_fences)
        elif is_written:
            self.retained_state = retain_engine_state(
                self._engine, self.store, self._offset_tracker, self._read_position
            )
        return is_written

    def _reconcile_metadata(
        self, topics: Mapping[str, TopicInfo], stalled_partitions: frozenset[PartitionKey]
    ) -> tuple[StateMetadata, Mapping[tuple[str, int], GroupOffset]]:
        """Check and complete the state's metadata, and return it with the consumer group's offsets in `topics`."""
        settings = self._context.settings
        if is_metadata_lost(settings, self.store):
            raise KeysLost([self.store.metadata_key])
        with closing(make_consumer(settings)) as consumer:
            metadata = reconcile_state_metadata(settings, self.store, consumer, topics, stalled_partitions)
            partition_counts = {name: topic.partition_count for name, topic in topics.items()}
            group_offsets = fetch_group_offsets(consumer, partition_counts)
        self._context.settings_check.record_settings(self.store)
        return metadata, group_offsets

    def _verify_offsets(
        self, stored_offsets: Mapping[int, CheckpointOffsets], stalled_partitions: frozenset[PartitionKey]
    ) -> None:
        """Rewind `stored_offsets` past any log truncation, and report it. `stalled_partitions` are not verified."""
        settings = self._context.settings
        for key in stalled_partitions:
            name = format_partition_name(key)
            is_control_partition = key[0] == settings.topic(CONTROL_TOPIC)
            if is_control_partition and any(scope.offsets.get(name) for scope in stored_offsets.values()):
                self._context.stats.stalled_partitions = sorted(map(format_partition_name, stalled_partitions))
                raise KafkaUnavailable(f"{name} is stalled, and its erasures must be read before any input")
        topic_kinds = self._context.topic_monitor.get_topic_kinds(self._metadata.topics)
        for truncation in realign_offsets(settings, self._metadata, topic_kinds, stored_offsets, stalled_partitions):
            log.warning("%s", truncation.describe())
            self._engine.context.diagnostic_counts["log truncations"] += 1

    def _start_backfill(
        self, stored_offsets: Mapping[int, CheckpointOffsets], resources: ExitStack
    ) -> BackfillRunner | None:
        """Fill the views that were added to the state from Kafka, up to `stored_offsets`, until `resources` close."""
        if not self._view_catalog.list_pending_backfills():
            return None
        # As in the engine, a deployment without views does not compile their kernels.
        from curbcast.streams.backfill.runner import BackfillRunner

        record_end_offsets(self._view_catalog, stored_offsets)
        return resources.enter_context(closing(BackfillRunner(self._engine.context, self._metadata)))

    async def _verify_ownership(self) -> None:
        if not await self.coordinator.wait_for_checkpoint(_CHECKPOINT_TIMEOUT_S):
            raise KafkaUnavailable(
                f"a checkpoint is still waiting for Kafka or Redis after {_CHECKPOINT_TIMEOUT_S:g} s"
            )
        await asyncio.to_thread(self.store.verify_ownership)

    def _take_snapshot(self, include_positions: bool, is_busy: bool) -> Checkpoint:
        self._processor.flush_pending_predictions(self._context.model_watcher.models)
        if self._backfill and self._backfill.chunks:
            self._backfill.merge_next_chunk()
        checkpoint = Checkpoint(
            self._engine.collect_online_store_updates(include_positions, is_busy),
            self._offset_tracker.build_checkpoint_offsets(self._read_position, self._engine.context.watermark_ms),
        )
        buffers = self._offset_tracker.partition_buffers
        published_before_ms = self._rollback_replay.get_published_before_ms(buffers, self._read_position)
        for offsets in checkpoint.offsets_by_scope.values():
            offsets.published_before_ms = published_before_ms
        checkpoint.collect_table_changes(self._engine.context.tables.values())
        checkpoint.audited_keys = list(islice(self._unaudited_keys, _AUDITED_KEYS_PER_CHECKPOINT))
        return checkpoint

    def _on_checkpoint_written(self, checkpoint: Checkpoint) -> None:
        now_s = time.monotonic()
        stats = self._context.stats
        stats.record_checkpoint(self._engine.context.watermark_ms, self._read_position.is_live)
        stats.filling_features = sorted(self._view_catalog.list_filling_features(self._engine.context.watermark_ms))
        if self.store.incomplete_keys:
            self._report_lost_keys()
        updates = checkpoint.online_store_updates
        for key in checkpoint.missing_keys:
            self._engine.schedule_key_rewrite(key)
        if updates.is_incomplete or updates.hash_fields or updates.lazy_hash_fields or checkpoint.audited_keys:
            # An operator may spread a large update over several checkpoints, as the audit does.
            self.coordinator.has_changes = True
        if now_s - self._last_commit_time_s >= _OFFSET_COMMIT_INTERVAL_S or not self.coordinator.has_changes:
            stats.lag = self._read_position.lag
            self._last_commit_time_s = now_s
            group_offsets = self._offset_tracker.build_group_offsets(
                checkpoint.offsets_by_scope, self.store.decode_all_offsets(), self._rollback_replay.published_offsets
            )
            self._commit_offsets(group_offsets)

    def _report_lost_keys(self) -> None:
        """Report keys that Redis lost during this task. The task continues, since its state in memory is complete."""
        lost_keys = schedule_key_rewrites(self._context.settings, self._engine, self.store.incomplete_keys)
        if new_keys := sorted(set(lost_keys) - self._reported_lost_keys):
            log.error("%s; the next restore must rebuild the state from Kafka", KeysLost(new_keys))
            self._engine.context.diagnostic_counts["keys that Redis has lost"] += len(new_keys)
            self._reported_lost_keys.update(new_keys)
