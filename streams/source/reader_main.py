"""The entry point of a worker's reader process. `ReaderProcess` is at the other end of its stdin and stdout."""

import gc
import logging
import os
import pickle
import signal
import sys
import time
from contextlib import suppress
from functools import partial
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection
from types import SimpleNamespace

from curbcast.schemas.errors import CurbcastError
from curbcast.schemas.settings import MINUTE
from curbcast.streams.kafka.future_rejections import FutureRejections
from curbcast.streams.kafka.records import encode_msgpack
from curbcast.streams.source.event_time_merger import EventTimeMerger
from curbcast.streams.source.fetcher import PartitionFetcher
from curbcast.streams.source.gc_tuning import GC_THRESHOLDS
from curbcast.streams.source.pipe_codec import BatchEncoder, Notification
from curbcast.streams.source.pipe_polling import make_poll_function
from curbcast.streams.source.reader import SourceReader
from curbcast.streams.source.wall_clock import get_wall_clock_ms

_READ_TIMEOUT_S = 0.1


def main() -> None:
    # A process supervisor may signal both processes, and the worker must still reach its final checkpoint.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    requests = Connection(sys.stdin.fileno(), writable=False)
    replies = Connection(os.dup(sys.stdout.fileno()), readable=False)
    # Nothing that a library prints may get into the pipe.
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    logging.getLogger().addHandler(QueueHandler(SimpleNamespace(put_nowait=partial(_send_notification, replies))))
    gc.set_threshold(*GC_THRESHOLDS)
    with suppress(EOFError, BrokenPipeError):
        try:
            _send_batches(_create_reader(requests, replies), requests, replies)
        except CurbcastError as error:
            _send_notification(replies, error)
    # Closing the consumer would wait for a broker that may be unreachable.
    os._exit(0)


def _create_reader(requests: Connection, replies: Connection) -> SourceReader:
    settings, topics = requests.recv()
    fetcher = PartitionFetcher(settings, topics)
    _send_notification(replies, None)
    buffers, position, failed_offset_ranges = requests.recv()
    merger = EventTimeMerger(buffers, settings.interval_ms, position.watermark_ms, position.max_event_time_ms)
    # The notifications keep a long read of the dead letters from exceeding the worker's timeout.
    future_rejections = FutureRejections(settings, get_wall_clock_ms, partial(_send_notification, replies, None))
    return SourceReader(settings, fetcher, merger, failed_offset_ranges, get_wall_clock_ms, future_rejections)


def _send_batches(reader: SourceReader, requests: Connection, replies: Connection) -> None:
    poll_requests = make_poll_function(requests)
    connected_until_s = 0.0
    sent_status = None
    encoder = BatchEncoder()
    while True:
        while poll_requests(0):
            connected_until_s, stalled_partitions = requests.recv()
            reader.set_stalled_partitions(stalled_partitions)
        now_s = time.monotonic()
        batch = reader.read_batch(_READ_TIMEOUT_S, is_connected=now_s < connected_until_s)
        position = batch.read_position
        position.read_time_s = time.monotonic()
        # An empty batch is sent only if this changes. The last item makes one a second serve as a heartbeat.
        status = (
            position.next_offsets,
            position.watermark_ms // MINUTE,
            position.is_catching_up,
            position.is_live,
            int(now_s),
        )
        if batch.has_records or status != sent_status:
            replies.send_bytes(encoder.encode_batch(batch))
            sent_status = status


def _send_notification(replies: Connection, notification: Notification) -> None:
    replies.send_bytes(encode_msgpack(pickle.dumps(notification)))


if __name__ == "__main__":
    main()
