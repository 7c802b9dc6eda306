"""Finds the keys of a table that may have expired, without scanning the table."""

from collections.abc import Iterator
from heapq import heappop, heappush

from curbcast.schemas.settings import MINUTE

BUCKET_MS = 10 * MINUTE


def get_expiry_cutoff_ms(ttl_ms: int, watermark_ms: int) -> int:
    """Return the earliest update time of a row with `ttl_ms` that has not expired at `watermark_ms`."""
    return (watermark_ms - ttl_ms) // BUCKET_MS * BUCKET_MS


class ExpirySchedule:
    """Groups keys into buckets by update time, so a row outlives its TTL by less than one bucket.

    An update does not move a key. The table reschedules it when its old bucket is due.
    """

    def __init__(self, ttl_ms: int) -> None:
        self._ttl_ms = ttl_ms
        self._keys_by_bucket: dict[int, list[str]] = {}
        self._bucket_heap: list[int] = []

    def add_key(self, key: str, updated_at_ms: int) -> None:
        """Schedule `key` to be due one TTL after `updated_at_ms`."""
        bucket = updated_at_ms // BUCKET_MS
        if bucket in self._keys_by_bucket:
            self._keys_by_bucket[bucket].append(key)
        else:
            self._keys_by_bucket[bucket] = [key]
            heappush(self._bucket_heap, bucket)

    def is_expired(self, updated_at_ms: int, watermark_ms: int) -> bool:
        """Return whether a row that was last updated at `updated_at_ms` has expired at `watermark_ms`."""
        return updated_at_ms < get_expiry_cutoff_ms(self._ttl_ms, watermark_ms)

    def has_due_keys(self, watermark_ms: int) -> bool:
        """Return whether any key is due at `watermark_ms`."""
        return bool(self._bucket_heap) and self._bucket_heap[0] < (watermark_ms - self._ttl_ms) // BUCKET_MS

    def take_due_keys(self, watermark_ms: int) -> Iterator[str]:
        """Unschedule and yield the keys that are due at `watermark_ms`, oldest bucket first."""
        while self.has_due_keys(watermark_ms):
            yield from self._keys_by_bucket.pop(heappop(self._bucket_heap))
