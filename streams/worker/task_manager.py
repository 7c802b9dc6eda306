"""The worker's top-level service: runs a stream task for each shard assignment, and replaces it after any failure."""

import asyncio
import gc
import logging
import time
from contextlib import ExitStack, closing
from typing import override

from curbcast.schemas.decoding import RegistryUnavailable
from curbcast.schemas.errors import CurbcastError
from curbcast.streams.checkpoint.redis_client import RedisUnavailable
from curbcast.streams.checkpoint.redis_store import WorkerFenced
from curbcast.streams.checkpoint.state_loss import StateDeleted
from curbcast.streams.kafka.clients import KafkaUnavailable
from curbcast.streams.kafka.group_member import GroupMember, ShardAssignment
from curbcast.streams.kafka.topics import ensure_topics, list_output_topics
from curbcast.streams.source.poison_records import EngineFailed
from curbcast.streams.worker.agents import BatchAgent
from curbcast.streams.worker.checkpoint_writer import CheckpointWriter
from curbcast.streams.worker.context import WorkerContext
from curbcast.streams.worker.handover import Handover
from curbcast.streams.worker.reader_service import ReaderService
from curbcast.streams.worker.stall_tracker import PartitionReturned
from curbcast.streams.worker.state_restore import preload_replica
from curbcast.streams.worker.stream_task import NoShardsAssigned, StreamTask, TopicsChanged
from curbcast.streams.worker.supervision import SupervisedService, supervise_services

log = logging.getLogger("curbcast.worker")

_POLL_INTERVAL_S = 0.02
_MIN_BACKOFF_S = 0.5
_MAX_BACKOFF_S = 5.0
_BACKOFF_FACTOR = 1.5
# A task that still wrote a checkpoint this long after its start was healthy, so the backoff is reset.
_MIN_HEALTHY_DURATION_S = 1.0


class TaskManager(SupervisedService):
    def __init__(self, context: WorkerContext, batch_agent: BatchAgent) -> None:
        super().__init__()
        self._context = context
        self._batch_agent = batch_agent
        self._backoff_s = _MIN_BACKOFF_S
        self._handover = Handover(context)
        # The last assignment that contained no shard.
        self._empty_assignment: ShardAssignment | None = None

    @override
    async def run(self) -> None:
        """Run until the worker is stopping. Raises `CurbcastError` for a failure that needs an operator."""
        settings = self._context.settings
        with closing(self._handover):
            self._handover.start_clients()
            # The first restore's collection then skips the objects of the imported modules.
            gc.freeze()
            self._handover.retained_state = await asyncio.to_thread(preload_replica, self._context)
            member = GroupMember(settings)
            try:
                await self._serve_assignments(member)
            finally:
                await asyncio.to_thread(member.leave_group)

    async def _serve_assignments(self, member: GroupMember) -> None:
        while not self._context.is_stopping:
            assignment = member.assignment
            if member.join_error:
                prefix = self._context.settings.prefix
                raise CurbcastError(f"cannot join the consumer group {prefix}: {member.join_error}")
            if assignment is None or assignment.is_revoked or assignment is self._empty_assignment:
                await self._sleep_unless_interrupted(_POLL_INTERVAL_S)
            else:
                await self._run_task_and_handle_failure(assignment, member)

    async def _run_task_and_handle_failure(self, assignment: ShardAssignment, member: GroupMember) -> None:
        stats = self._context.stats
        start_time_s = time.monotonic()
        try:
            await self._run_task(assignment, member)
        except NoShardsAssigned:
            log.info("standing by: other workers own all the shards")
            stats.last_error = None
            stats.stalled_partitions = []
            stats.is_standby = True
            self._empty_assignment = assignment
        except WorkerFenced:
            log.warning("fenced: Redis no longer holds this worker's last checkpoint; rejoining the consumer group")
            member.rejoin_group(assignment)
        except StateDeleted:
            pass  # The next task rebuilds the state.
        except TopicsChanged:
            log.warning("a source topic has changed; restoring the last checkpoint")
        except PartitionReturned:
            log.info("restoring the last checkpoint, to read a partition that was stalled")
        except EngineFailed:
            stats.last_error = "the engine failed; restoring the last checkpoint"
        except (KafkaUnavailable, RedisUnavailable, RegistryUnavailable) as error:
            if stats.last_checkpoint_time_s > start_time_s + _MIN_HEALTHY_DURATION_S:
                self._backoff_s = _MIN_BACKOFF_S
            log.warning("%s; retrying in %.1f s", error, self._backoff_s)
            stats.last_error = str(error)
            await self._sleep_unless_interrupted(self._backoff_s, assignment)
            self._backoff_s = min(_BACKOFF_FACTOR * self._backoff_s, _MAX_BACKOFF_S)

    async def _run_task(self, assignment: ShardAssignment, member: GroupMember) -> None:
        context = self._context
        if context.stats.last_error:
            # Input topics are not recreated: whoever deleted one may be about to create it with their own settings.
            await asyncio.to_thread(ensure_topics, context.settings, list_output_topics(context.settings))
        with assignment.ownership_lock, ExitStack() as resources:
            resources.callback(context.stats.record_task_end)
            # A restore freezes its state, which the next restore must be able to collect.
            resources.callback(gc.unfreeze)
            task = await asyncio.to_thread(
                StreamTask, context, assignment.shards, self._handover, resources, member.commit_offsets
            )
            log.info("serving shards %s", ", ".join(map(str, task.shards)))
            writer = CheckpointWriter(task.store, task.coordinator)
            reader = ReaderService(context, assignment, task, self._batch_agent)
            await supervise_services(self, [writer, reader])
        if not context.is_stopping:
            self._handover.retained_state = task.retained_state
            self._handover.start_clients()

    async def _sleep_unless_interrupted(self, duration_s: float, assignment: ShardAssignment | None = None) -> None:
        """Sleep for `duration_s`, or until the worker is stopping or `assignment` is revoked."""
        deadline_s = time.monotonic() + duration_s
        while time.monotonic() < deadline_s:
            if self._context.is_stopping or (assignment and assignment.is_revoked):
                return
            self._context.stats.record_progress()
            await asyncio.sleep(_POLL_INTERVAL_S)
