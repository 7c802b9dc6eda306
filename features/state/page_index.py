"""`PageIndex`: a multimap from a 32-bit hash to the pages that may contain it, in 4 bytes an entry."""

from array import array
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np

HASH_DTYPE = np.dtype("<u4")
# An entry is the next `_FINGERPRINT_BITS` of the hash after those that select its bucket, and then a page's slot.
_BUCKET_BITS = 12
_FINGERPRINT_BITS = 14
_SLOT_BITS = 18
SLOT_MASK = (1 << _SLOT_BITS) - 1
_BUCKET_SHIFT = 32 - _BUCKET_BITS
_FINGERPRINT_SHIFT = _BUCKET_SHIFT - _FINGERPRINT_BITS
_FINGERPRINT_MASK = (1 << _FINGERPRINT_BITS) - 1


class PageIndex:
    """Each bucket is a sorted array. With 5 million entries, 7% of the lookups return a false positive."""

    def __init__(self, slots: Sequence[int] = (), packed_hashes: Sequence[bytes] = ()) -> None:
        """Index the pages with `slots`, each with its item of `packed_hashes`, in one vectorized pass."""
        self._buckets: defaultdict[int, array[int]] = defaultdict(partial(array, "I"))
        # The bucket number is in the upper half of each value, and the entry in the lower half.
        values = np.frombuffer(b"".join(packed_hashes), HASH_DTYPE).astype(np.uint64)
        values >>= _FINGERPRINT_SHIFT
        values <<= _SLOT_BITS
        hash_counts = [len(hashes) // HASH_DTYPE.itemsize for hashes in packed_hashes]
        values |= np.array(slots, np.uint32).repeat(hash_counts)
        values.sort()
        bounds = values.searchsorted(np.arange(2**_BUCKET_BITS + 1, dtype=np.uint64) << 32)
        for bucket_number in np.flatnonzero(np.diff(bounds)).tolist():
            entries = values[bounds[bucket_number] : bounds[bucket_number + 1]].astype(np.uint32)
            self._buckets[bucket_number] = array("I", entries.tobytes())

    def add_hashes(self, hashes: Iterable[int], slot: int) -> None:
        """Add an entry for each of `hashes`, which may repeat, with the page's `slot`."""
        buckets = self._buckets
        for value in hashes:
            insort(buckets[value >> _BUCKET_SHIFT], _get_entry_prefix(value) | slot)

    def remove_hashes(self, hashes: Iterable[int], slot: int) -> None:
        """Remove one entry for each of `hashes`, which must have been added with `slot`."""
        for value in hashes:
            bucket = self._buckets[value >> _BUCKET_SHIFT]
            del bucket[bisect_left(bucket, _get_entry_prefix(value) | slot)]

    def find_slots(self, value: int) -> list[int]:
        """Return the slots that were added with the hash `value`, with repeats, and possibly others."""
        bucket = self._buckets.get(value >> _BUCKET_SHIFT)
        if not bucket:
            return []
        prefix = _get_entry_prefix(value)
        index = bisect_left(bucket, prefix)
        slots = []
        while index < len(bucket) and (slot := bucket[index] - prefix) <= SLOT_MASK:
            slots.append(slot)
            index += 1
        return slots


def _get_entry_prefix(value: int) -> int:
    return (value >> _FINGERPRINT_SHIFT & _FINGERPRINT_MASK) << _SLOT_BITS
