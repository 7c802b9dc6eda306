"""Enforces the order that recovery depends on: publish, wait for Kafka's acknowledgements, then write to Redis."""

import asyncio
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple, Protocol

from curbcast.streams.checkpoint.contents import Checkpoint
from curbcast.streams.checkpoint.policy import CheckpointPolicy
from curbcast.streams.kafka.sink import DeliveryTracker, KafkaSink

_ACKNOWLEDGEMENT_POLL_INTERVAL_S = 0.002
_IDLE_POLL_INTERVAL_S = 0.25


class SnapshotFunction(Protocol):
    def __call__(self, include_positions: bool, is_busy: bool) -> Checkpoint:
        """Return the changes since the previous call. `is_busy` is True while the event rate is high."""


class _UnacknowledgedCheckpoint(NamedTuple):
    checkpoint: Checkpoint
    # Tracks the records that were published before the snapshot.
    deliveries: DeliveryTracker


class CheckpointCoordinator:
    """Has at most one checkpoint in progress. All methods but `yield_gil` must be called on the event loop.

    A writer takes each checkpoint from `get_acknowledged_checkpoint` and then calls `complete_checkpoint`. If the write
    fails, the checkpoint stays in progress, so no later one can be taken without its changes.
    """

    def __init__(
        self,
        policy: CheckpointPolicy,
        sink: KafkaSink,
        take_snapshot: SnapshotFunction,
        on_checkpoint_written: Callable[[Checkpoint], None],
    ) -> None:
        self._policy = policy
        self._sink = sink
        self._take_snapshot = take_snapshot
        self._on_checkpoint_written = on_checkpoint_written
        self._is_in_progress = False
        self._unacknowledged: _UnacknowledgedCheckpoint | None = None
        self._acknowledged: asyncio.Queue[Checkpoint] = asyncio.Queue(maxsize=1)
        # Monotonic times.
        self._snapshot_time_s = 0.0
        self._positions_snapshot_time_s = 0.0
        self._snapshot_duration_s = 0.0
        self._batch_duration_s = 0.0
        self._writer_may_run = threading.Event()
        self._writer_may_run.set()
        # Since the last snapshot.
        self.has_changes = True
        self._event_count = 0

    @property
    def is_overdue(self) -> bool:
        """Whether the checkpoint in progress is so old that reading must stop."""
        return self._is_in_progress and time.monotonic() - self._snapshot_time_s > self._policy.overdue_after_s

    @property
    def poll_timeout_s(self) -> float:
        """How long the caller may wait for input before it calls `maybe_checkpoint` again."""
        if self._unacknowledged:
            return _ACKNOWLEDGEMENT_POLL_INTERVAL_S
        if self._is_in_progress or self.has_changes:
            return self._policy.interval_s / 2
        return _IDLE_POLL_INTERVAL_S

    @contextmanager
    def pause_writer(self) -> Iterator[None]:
        """Keep the writer thread from taking the GIL each time ONNX Runtime releases it. Calls may be nested."""
        was_running = self._writer_may_run.is_set()
        self._writer_may_run.clear()
        try:
            yield
        finally:
            if was_running:
                self._writer_may_run.set()

    @contextmanager
    def track_batch(self, event_count: int, is_catching_up: bool) -> Iterator[None]:
        """Wrap the processing of a batch of `event_count` events.

        If `is_catching_up` is False, the writer thread is paused meanwhile.
        """
        start_time_s = time.monotonic()
        # Set before the batch, because a write can complete while the batch is in the agent's channel.
        self.has_changes = True
        with nullcontext() if is_catching_up else self.pause_writer():
            yield
        self._batch_duration_s = time.monotonic() - start_time_s
        self._event_count += event_count

    def maybe_checkpoint(self, is_catching_up: bool) -> None:
        """Advance the checkpoint in progress, or start one if it is due. Call it only between batches.

        Raises `KafkaUnavailable` if a published record was not delivered.
        """
        self._poll_acknowledgements()
        if self._is_in_progress:
            return
        interval_s = self._policy.compute_interval_s(
            has_changes=self.has_changes,
            is_catching_up=is_catching_up,
            event_count=self._event_count,
            batch_duration_s=self._batch_duration_s,
            snapshot_duration_s=self._snapshot_duration_s,
        )
        now_s = time.monotonic()
        if now_s - self._snapshot_time_s >= interval_s:
            self._start_checkpoint(now_s - self._positions_snapshot_time_s >= self._policy.positions_interval_s)

    async def wait_for_checkpoint(self, timeout_s: float) -> bool:
        """Wait until no checkpoint is in progress. Returns False if `timeout_s` passes first."""
        deadline_s = time.monotonic() + timeout_s
        while self._is_in_progress and time.monotonic() < deadline_s:
            self._poll_acknowledgements()
            await asyncio.sleep(_ACKNOWLEDGEMENT_POLL_INTERVAL_S)
        return not self._is_in_progress

    async def force_checkpoint(self, timeout_s: float) -> bool:
        """Finish the checkpoint in progress and write one more. Returns False if `timeout_s` passes first."""
        deadline_s = time.monotonic() + timeout_s
        if not await self.wait_for_checkpoint(timeout_s):
            return False
        self._start_checkpoint(include_positions=True)
        return await self.wait_for_checkpoint(deadline_s - time.monotonic())

    async def get_acknowledged_checkpoint(self) -> Checkpoint:
        """Wait for a checkpoint whose preceding outputs Kafka has all acknowledged."""
        return await self._acknowledged.get()

    def complete_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Record that `checkpoint` is in Redis."""
        self._on_checkpoint_written(checkpoint)
        self._is_in_progress = False

    def yield_gil(self) -> None:
        """Block the writer thread while a live batch is scored, up to the policy's `max_write_delay_s`."""
        if not self._writer_may_run.is_set():
            self._writer_may_run.wait(self._snapshot_time_s + self._policy.max_write_delay_s - time.monotonic())

    def _start_checkpoint(self, include_positions: bool) -> None:
        is_busy = self._event_count >= self._policy.busy_event_count
        self._is_in_progress = True
        self._snapshot_time_s = time.monotonic()
        self.has_changes = False
        self._event_count = 0
        # The snapshot can publish pending predictions, so it precedes the rotation.
        checkpoint = self._take_snapshot(include_positions, is_busy)
        self._unacknowledged = _UnacknowledgedCheckpoint(checkpoint, self._sink.rotate_delivery_tracker())
        self._snapshot_duration_s = time.monotonic() - self._snapshot_time_s
        if include_positions:
            self._positions_snapshot_time_s = self._snapshot_time_s
        self._poll_acknowledgements()

    def _poll_acknowledgements(self) -> None:
        self._sink.poll_delivery_reports()
        if self._unacknowledged and self._unacknowledged.deliveries.is_complete():
            self._acknowledged.put_nowait(self._unacknowledged.checkpoint)
            self._unacknowledged = None
