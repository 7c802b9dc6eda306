"""The service that reads a stream task's batches and sends them to the agent."""

import logging
from typing import override

from curbcast.streams.kafka.group_member import ShardAssignment
from curbcast.streams.worker.agents import BatchAgent
from curbcast.streams.worker.context import WorkerContext
from curbcast.streams.worker.stream_task import StreamTask
from curbcast.streams.worker.supervision import SupervisedService

log = logging.getLogger("curbcast.worker")


class ReaderService(SupervisedService):
    """Has one batch in flight at a time.

    Checkpoints are taken here, between batches, and not by a timer: a timer could fire after a batch was read and
    before it was processed, when the offsets are ahead of the state.
    """

    def __init__(
        self, context: WorkerContext, assignment: ShardAssignment, task: StreamTask, batch_agent: BatchAgent
    ) -> None:
        super().__init__()
        self._context = context
        self._assignment = assignment
        self._task = task
        self._batch_agent = batch_agent

    @override
    async def run(self) -> None:
        """Read until the worker is stopping or the assignment is revoked, then write a final checkpoint."""
        self._context.run_query = self._task.run_query
        try:
            await self._read_batches()
        finally:
            self._context.run_query = None
        if not await self._task.write_final_checkpoint():
            log.warning("the final checkpoint timed out: the shards' next owner will repeat some predictions")

    async def _read_batches(self) -> None:
        task = self._task
        while not (self._context.is_stopping or self._assignment.is_revoked):
            self._context.stats.record_progress()
            task.maybe_checkpoint()
            batch = await task.read_batch()
            if batch is None:
                continue
            with task.coordinator.track_batch(batch.event_count, batch.read_position.is_catching_up):
                await self._batch_agent.submit_batch(task, batch)
