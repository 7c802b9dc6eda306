"""Remembers the orders whose rows have expired, so that an order that reuses an id gets a promise id of its own."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

import mmh3
from msgspec import Struct

from curbcast.features.state.registry import StateRegistry
from curbcast.schemas.settings import DAY, MINUTE

# With 3 million expired orders, a bucket is under 1 KB.
_BUCKET_KEY_BYTES = 2
_HASH_BYTES = 6
# The id's hash, the day on which the order expired, its `reuse_count`, and the minute after its last event.
_ENTRY = struct.Struct(f"<{_HASH_BYTES}sHII")
_DAY_MODULUS = 2**16


class ExpiredOrderBucket(Struct, array_like=True, frozen=True, gc=False):
    """The packed entries of the expired orders whose id hashes share a prefix."""

    updated_at_ms: int
    entries: bytes


class ExpiredOrder(NamedTuple):
    reuse_count: int
    # Every event of the order is earlier than this.
    end_ms: int


class ExpiredOrderIndex:
    """A hash table from order id to its expired orders. It keeps each for at least `ttl_ms`, in 16 bytes."""

    def __init__(self, tables: StateRegistry, table_name: str, ttl_ms: int) -> None:
        self._ttl_days = -(-ttl_ms // DAY)
        self._buckets = tables.create_table(table_name, ExpiredOrderBucket, ttl_ms=ttl_ms)
        # A live view, whose truth value costs no Python frame.
        self._bucket_keys = self._buckets.keys()

    def add_order(self, order_id: str, reuse_count: int, last_event_ms: int, watermark_ms: int) -> None:
        """Remember that the order `reuse_count` of `order_id`, last seen at `last_event_ms`, has expired."""
        bucket_key, id_hash = _hash_order_id(order_id)
        day = watermark_ms // DAY % _DAY_MODULUS
        bucket = self._buckets.get(bucket_key)
        entries = bucket.entries if bucket else b""
        # Entries are in the order of their expiry.
        while entries and (day - _ENTRY.unpack_from(entries)[1]) % _DAY_MODULUS > self._ttl_days:
            entries = entries[_ENTRY.size :]
        entries += _ENTRY.pack(id_hash, day, reuse_count, last_event_ms // MINUTE + 1)
        self._buckets.put_row(bucket_key, ExpiredOrderBucket(watermark_ms, entries))

    def find_orders(self, order_id: str) -> list[ExpiredOrder]:
        """Return the expired orders with `order_id`, sorted by `reuse_count`."""
        if not self._bucket_keys:
            return []
        bucket_key, id_hash = _hash_order_id(order_id)
        bucket = self._buckets.get(bucket_key)
        if bucket is None or id_hash not in bucket.entries:
            return []
        return sorted(_iter_matches(bucket.entries, id_hash))


def _iter_matches(entries: bytes, id_hash: bytes) -> Iterator[ExpiredOrder]:
    for entry_hash, _, reuse_count, end_minute in _ENTRY.iter_unpack(entries):
        if entry_hash == id_hash:
            yield ExpiredOrder(reuse_count, end_minute * MINUTE)


def _hash_order_id(order_id: str) -> tuple[str, bytes]:
    """Return the key of the bucket of `order_id`, and the hash that identifies it there."""
    digest = mmh3.hash_bytes(order_id.encode())
    return digest[:_BUCKET_KEY_BYTES].hex(), digest[-_HASH_BYTES:]
