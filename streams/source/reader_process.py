"""The worker's handle on its reader process, which fetches and decodes records.

A thread would not help, because both reading and scoring hold the GIL. The process has no durable state. It ends with
its stream task, or as soon as this end of a pipe closes.
"""

import asyncio
import fcntl
import logging
import pickle
import time
from contextlib import suppress
from multiprocessing.connection import Pipe

from curbcast.schemas.errors import CurbcastError
from curbcast.schemas.settings import HOUR, SECOND, Settings
from curbcast.streams.kafka.clients import KafkaUnavailable
from curbcast.streams.kafka.records import PartitionKey
from curbcast.streams.source.input_batch import InputBatch, ReadPosition
from curbcast.streams.source.module_process import start_module_process
from curbcast.streams.source.partition_buffer import PartitionBuffer
from curbcast.streams.source.pipe_codec import Notification, ReplyDecoder
from curbcast.streams.source.pipe_polling import ReadableWaiter, make_poll_function
from curbcast.streams.source.poison_records import FailedOffsetRanges

# Holds a few backlog batches, so that neither process waits for the other. It is Linux's default maximum.
_PIPE_SIZE_BYTES = 1 << 20
_MAX_COMBINED_EVENT_COUNT = 20_000
# Each interval that a batch closes adds a forecast to its outputs.
_MAX_COMBINED_DURATION_MS = HOUR
# Longer than the timeouts of the reader's clients.
_READER_TIMEOUT_S = 60.0
# Waits up to this long block the event loop, which takes less CPU time than suspending the coroutine.
_MAX_BLOCKING_WAIT_S = 0.002


class ReaderProcess:
    """Its methods raise what the reader raised, or `KafkaUnavailable` if the reader has exited or hangs."""

    def __init__(self, settings: Settings, topics: list[str]) -> None:
        """Start a reader of `topics` and return at once, so that it connects while the state is restored."""
        child_input, self._requests = Pipe(duplex=False)
        self._replies, child_output = Pipe(duplex=False)
        with suppress(AttributeError, OSError):
            fcntl.fcntl(self._replies, fcntl.F_SETPIPE_SZ, _PIPE_SIZE_BYTES)
        with child_input, child_output:
            self._process = start_module_process(
                "curbcast.streams.source.reader_main", stdin=child_input.fileno(), stdout=child_output.fileno()
            )
        self._reply_decoder = ReplyDecoder()
        self._poll_replies = make_poll_function(self._replies)
        self._last_reply_time_s = time.monotonic()
        self._broker_status: tuple[float, frozenset[PartitionKey]] = (0.0, frozenset())
        self._readable_waiter = ReadableWaiter(self._replies)
        self._can_combine_batches = False
        # A batch that was received, but could not be combined with its predecessor.
        self._deferred_batch: InputBatch | None = None
        # The settings contain passwords, which a command line would expose.
        self._send_request((settings, topics))

    def start_reading(
        self,
        partition_buffers: list[PartitionBuffer],
        read_position: ReadPosition,
        failed_offset_ranges: FailedOffsetRanges,
    ) -> None:
        """Block until the reader is connected, then have it read `partition_buffers` from `read_position`.

        Batches that overlap `failed_offset_ranges` will include their pings' records.
        """
        while not self._has_reply(timeout_s=1) or self._receive_reply() is not None:
            pass
        self._can_combine_batches = not failed_offset_ranges
        self._send_request((partition_buffers, read_position, failed_offset_ranges))

    async def read_batch(
        self,
        timeout_s: float,
        connected_until_s: float,
        stalled_partitions: frozenset[PartitionKey],
        may_block: bool = True,
    ) -> InputBatch | None:
        """Return the next batch, or None if there is none within `timeout_s`.

        The reader treats the broker as reachable until the monotonic time `connected_until_s`, and does not wait for
        `stalled_partitions`. With `may_block`, a short wait blocks the event loop.
        """
        if (broker_status := (connected_until_s, stalled_partitions)) != self._broker_status:
            self._broker_status = broker_status
            self._send_request(broker_status)
        if (batch := self._deferred_batch) is not None:
            self._deferred_batch = None
        elif timeout_s > (_MAX_BLOCKING_WAIT_S if may_block else 0):
            await self._readable_waiter.wait_until_readable(timeout_s)
            batch = self._receive_batch()
        else:
            batch = self._receive_batch(timeout_s)
            if batch is None:
                # The caller will poll again at once, so the loop's other tasks must run now.
                await asyncio.sleep(0)
        if batch is None or not self._can_combine_batches:
            return batch
        # Each batch has a fixed cost, so those that are already waiting are combined.
        max_watermark_ms = batch.read_position.watermark_ms + _MAX_COMBINED_DURATION_MS
        while batch.event_count < _MAX_COMBINED_EVENT_COUNT and batch.read_position.watermark_ms <= max_watermark_ms:
            next_batch = self._receive_batch()
            if next_batch is None:
                break
            # Control records would be applied before the events of `batch`, which their erasures did not filter.
            if next_batch.control_records or next_batch.courier_ids is not batch.courier_ids:
                self._deferred_batch = next_batch
                break
            batch.append_batch(next_batch)
        return batch

    def close(self) -> None:
        self._readable_waiter.close()
        self._process.kill()
        self._process.wait()
        self._requests.close()
        self._replies.close()

    def _send_request(self, request: object) -> None:
        # If the reader has exited, the next read reports why.
        with suppress(BrokenPipeError):
            self._requests.send(request)

    def _has_reply(self, timeout_s: float) -> bool:
        if self._poll_replies(timeout_s * SECOND):
            self._last_reply_time_s = time.monotonic()
            return True
        if time.monotonic() - self._last_reply_time_s > _READER_TIMEOUT_S:
            raise KafkaUnavailable(f"the reader process has not responded for {_READER_TIMEOUT_S:g} s")
        return False

    def _receive_batch(self, timeout_s: float = 0) -> InputBatch | None:
        reply = self._receive_reply() if self._has_reply(timeout_s) else None
        return reply if isinstance(reply, InputBatch) else None

    def _receive_reply(self) -> InputBatch | logging.LogRecord | None:
        try:
            reply = self._reply_decoder.decode_reply(self._replies.recv_bytes())
        except EOFError, OSError:
            raise KafkaUnavailable(f"the reader process exited with status {self._process.wait()}") from None
        if isinstance(reply, InputBatch):
            return reply
        notification: Notification = pickle.loads(reply)
        if isinstance(notification, CurbcastError):
            raise notification
        if notification:
            logging.getLogger(notification.name).handle(notification)
        return notification
