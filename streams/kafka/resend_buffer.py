"""Keeps a worker's most recent output records, so that those which a log truncation removes can be sent again."""

import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from curbcast.schemas.device_clock import MAX_CLOCK_SKEW_MS
from curbcast.schemas.internal import ErasureRequest, RelayedPings
from curbcast.schemas.settings import HOUR, SECOND
from curbcast.streams.kafka.records import encode_msgpack

MAX_BUFFER_BYTES = 64 * 1024 * 1024
_MAX_AGE_MS = HOUR
# The memory that a `SentBatch` takes besides its packed records.
_BATCH_OVERHEAD_BYTES = 200

# A value and a key.
type OutputRecord = tuple[bytes, str | None]

_decode_records = msgspec.msgpack.Decoder(list[OutputRecord]).decode


class SentBatch(NamedTuple):
    # Without the prefix.
    topic: str
    # -1 if each record's key selects it.
    partition: int
    sent_at_ms: int
    packed_records: bytes

    def iter_records(self) -> Iterator[OutputRecord]:
        return iter(_decode_records(self.packed_records))


class ResendBuffer:
    """Thread-safe. It outlives stream tasks, because the outage that truncates a log usually ends the task."""

    def __init__(self, max_bytes: int = MAX_BUFFER_BYTES) -> None:
        self._max_bytes = max_bytes
        self._byte_count = 0
        self._batches: deque[SentBatch] = deque()
        self._lock = threading.Lock()
        # By courier id: the latest time that a ping from before the erasure can have.
        self._erased_until_ms: dict[str, int] = {}

    def add_erasure(self, erasure: ErasureRequest) -> None:
        """Have `remove_erased_pings` cover the courier of `erasure`."""
        self._erased_until_ms[erasure.courier_id] = erasure.ts + MAX_CLOCK_SKEW_MS

    def remove_erased_pings(self, relay_value: bytes) -> bytes:
        """Return the ping relay's `relay_value` without erased pings. At a new offset, no reader would drop them."""
        record = msgspec.msgpack.decode(relay_value, type=RelayedPings)
        pings = [ping for ping in record.pings if ping.ts > self._erased_until_ms.get(ping.courier_id, 0)]
        return relay_value if len(pings) == len(record.pings) else encode_msgpack(replace(record, pings=pings))

    def add_batch(self, topic: str, partition: int, records: Sequence[OutputRecord]) -> None:
        """Keep `records` for `partition` of `topic`, and evict the oldest batches beyond the size limit."""
        batch = SentBatch(topic, partition, int(time.time() * SECOND), encode_msgpack(records))
        with self._lock:
            self._batches.append(batch)
            self._byte_count += len(batch.packed_records) + _BATCH_OVERHEAD_BYTES
            while self._byte_count > self._max_bytes:
                self._evict_oldest_batch()

    def list_batches(self, topic: str) -> list[SentBatch]:
        """Return the batches of `topic`, oldest first."""
        with self._lock:
            batches = list(self._batches)
        return [batch for batch in batches if batch.topic == topic]

    def expire_batches(self, now_ms: int) -> None:
        """Evict the batches that were sent more than `_MAX_AGE_MS` before `now_ms`."""
        with self._lock:
            while self._batches and self._batches[0].sent_at_ms < now_ms - _MAX_AGE_MS:
                self._evict_oldest_batch()

    def _evict_oldest_batch(self) -> None:
        self._byte_count -= len(self._batches.popleft().packed_records) + _BATCH_OVERHEAD_BYTES
