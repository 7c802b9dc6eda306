"""`ArrayTable`: a checkpointed table whose rows are one structured array, which kernels read and write."""

import struct
from collections.abc import Callable, Iterable, Sequence
from itertools import filterfalse
from typing import Any, TypedDict, Unpack, override

import numpy as np
from numpy.typing import NDArray

from curbcast.features.state.expiry_schedule import get_expiry_cutoff_ms
from curbcast.features.state.table import BROADCAST_SCOPE, CheckpointedTable, EncodedRows, TableChanges

# A name, a little-endian numpy type, and the value in a new row. A subarray's type is a pair such as ("<f8", 3).
type RowField = tuple[str, Any, Any]
type Rows = NDArray[np.void]

_INITIAL_CAPACITY = 64
COMMON_FIELDS: tuple[RowField, ...] = (("updated_at_ms", "<i8", 0), ("shard", "<i4", BROADCAST_SCOPE))
_COMMON_FORMAT = "<qi"
_FLAG_FIELDS: tuple[RowField, ...] = (("is_used", "?", True), ("is_dirty", "?", True))


class RowLayout:
    """The fields of a row: `updated_at_ms`, `shard`, `stored_fields`, `transient_fields`, `is_used` and `is_dirty`.

    A checkpoint holds the packed bytes up to the end of `stored_fields`. A field that is added at that end needs no
    migration: a shorter stored row gets its default, as every loaded row does for `transient_fields`.
    """

    def __init__(
        self,
        stored_fields: Sequence[RowField],
        transient_fields: Sequence[RowField] = (),
        *,
        omits_trailing_zeros: bool = False,
    ) -> None:
        """With `omits_trailing_zeros`, a stored row ends at its last nonzero byte.

        The defaults of `stored_fields` must then be zero, and a row must have another value in one of them.
        """
        stored_fields = (*COMMON_FIELDS, *stored_fields)
        fields = (*stored_fields, *transient_fields, *_FLAG_FIELDS)
        self.dtype = np.dtype([(name, field_type) for name, field_type, _ in fields])
        self.default_row = np.zeros((), self.dtype)
        for name, _, default in fields:
            self.default_row[name] = default
        self.stored_size = sum(np.dtype(field_type).itemsize for _, field_type, _ in stored_fields)
        # numpy strips the trailing zeros of a byte string, but not those of a void.
        self.stored_dtype = np.dtype((np.bytes_ if omits_trailing_zeros else np.void, self.stored_size))

    def get_offset(self, field_name: str) -> int:
        """Return the offset of the field `field_name` in a row, in bytes."""
        assert self.dtype.fields is not None
        return self.dtype.fields[field_name][1]


class ArrayTableOptions(TypedDict, total=False):
    """The optional keyword arguments of an `ArrayTable`. See `TableOptions` for those without a comment."""

    keyed: bool
    ttl_ms: int
    # Called with the key and the slot of an expired row, before it is removed.
    on_expiry: Callable[[str, int], None]
    is_expiry_paused: Callable[[], bool]
    # Called with the key of each row past `ttl_ms`, at every expiry. The row is kept for as long as it returns True.
    is_retained: Callable[[str], bool]
    # The fields that decide which row is loaded if two shards stored the same key: by default, `updated_at_ms`.
    priority_fields: tuple[str, ...]


class ArrayTable(CheckpointedTable):
    """Each key has a slot, which indexes `rows`. Whoever changes a stored field must set the row's `is_dirty`.

    Adding a row may replace `rows` with a larger array. Slots are reused, and differ after a restart, so no result and
    no stored field may depend on one.
    """

    def __init__(self, name: str, layout: RowLayout, **options: Unpack[ArrayTableOptions]) -> None:
        self.name = name
        self.keyed = options.get("keyed", False)
        self.layout = layout
        self.slots_by_key: dict[str, int] = {}
        # By slot. That of a free slot is empty.
        self.keys: list[str] = []
        self._options = options
        self._default_bytes = layout.default_row.tobytes()
        # `COMMON_FIELDS`, then the defaults of the other fields.
        self._default_tail = self._default_bytes[struct.calcsize(_COMMON_FORMAT) :]
        self._new_row = struct.Struct(f"{_COMMON_FORMAT}{len(self._default_tail)}s")
        self._free_slots: list[int] = []
        self._removed_keys: set[tuple[int, str]] = set()
        self._last_expiry_watermark_ms = 0
        self._set_rows(np.zeros(_INITIAL_CAPACITY, layout.dtype))

    def __len__(self) -> int:
        return len(self.slots_by_key)

    def __contains__(self, key: str) -> bool:
        return key in self.slots_by_key

    def add_row(self, key: str, updated_at_ms: int, shard: int = BROADCAST_SCOPE) -> int:
        """Give the new `key` a row of default values, and return its slot."""
        if self._free_slots:
            slot = self._free_slots.pop()
            self.keys[slot] = key
        else:
            slot = len(self.keys)
            self.keys.append(key)
            if slot == len(self.rows):
                self._grow_rows()
        self.slots_by_key[key] = slot
        self._new_row.pack_into(self._memory, slot * self._new_row.size, updated_at_ms, shard, self._default_tail)
        return slot

    def remove_row(self, key: str) -> int | None:
        """Remove the row of `key`, if any, and return its slot. Its values stay readable until a row is added."""
        slot = self.slots_by_key.pop(key, None)
        if slot is not None:
            self._removed_keys.add((self._shards.item(slot), key))
            self._is_used[slot] = False
            self._is_dirty[slot] = False
            self.keys[slot] = ""
            self._free_slots.append(slot)
        return slot

    def remove_detached_row(self, slot: int) -> None:
        """Remove the row in `slot`, whose key the caller has popped from `slots_by_key` and may have added again."""
        key = self.keys[slot]
        new_slot = self.slots_by_key.get(key)
        self.slots_by_key[key] = slot
        self.remove_row(key)
        if new_slot is not None:
            self.slots_by_key[key] = new_slot

    def move_row(self, slot: int, shard: int) -> None:
        """Have the row in `slot` stored with `shard` from now on."""
        if self._shards[slot] != shard:
            self._removed_keys.add((self._shards.item(slot), self.keys[slot]))
            self._shards[slot] = shard
            self._is_dirty[slot] = True

    def list_dirty_slots(self) -> NDArray[np.intp]:
        """Return the slots of the rows that were written since the last checkpoint."""
        slots: NDArray[np.intp] = self._is_dirty[: len(self.keys)].nonzero()[0]
        return slots

    @override
    def expire_rows(self, watermark_ms: int) -> int:
        if "ttl_ms" not in self._options or watermark_ms == self._last_expiry_watermark_ms:
            return 0
        if "is_expiry_paused" in self._options and self._options["is_expiry_paused"]():
            return 0
        self._last_expiry_watermark_ms = watermark_ms
        is_expired = self._updated_at_ms < get_expiry_cutoff_ms(self._options["ttl_ms"], watermark_ms)
        expired_keys = sorted(self.keys[slot] for slot in (is_expired & self._is_used).nonzero()[0].tolist())
        if "is_retained" in self._options:
            expired_keys = list(filterfalse(self._options["is_retained"], expired_keys))
        on_expiry = self._options.get("on_expiry")
        for key in expired_keys:
            if on_expiry:
                on_expiry(key, self.slots_by_key[key])
            self.remove_row(key)
        return len(expired_keys)

    @override
    def load_rows(self, rows: Iterable[tuple[str, bytes]]) -> None:
        pairs = list(rows)
        keys = [key for key, _ in pairs]
        loaded_rows = self._decode_rows(encoded_row for _, encoded_row in pairs)
        first_slot = len(self.keys)
        self.keys += keys
        while len(self.keys) > len(self.rows):
            self._grow_rows()
        self.rows[first_slot : len(self.keys)].view(np.uint8)[:] = loaded_rows.view(np.uint8)
        for slot, key in enumerate(keys, first_slot):
            if (other_slot := self.slots_by_key.setdefault(key, slot)) != slot:
                superseded_slot, kept_slot = sorted((other_slot, slot), key=self._get_priority)
                self.slots_by_key[key] = kept_slot
                self.remove_detached_row(superseded_slot)

    @override
    def encode_rows(self) -> EncodedRows:
        return self._encode_slots(np.flatnonzero(self._is_used))

    @override
    def take_changes(self) -> TableChanges:
        slots = self.list_dirty_slots()
        changed_rows = self._encode_slots(slots)
        removed_keys = self._removed_keys
        self._is_dirty[slots] = False
        self._removed_keys = set()
        return removed_keys, changed_rows

    @override
    def discard_changes(self) -> None:
        self._is_dirty[:] = False
        self._removed_keys = set()

    def _encode_slots(self, slots: NDArray[np.intp]) -> EncodedRows:
        if not len(slots):
            return {}
        shards = self._shards[slots]
        slots = slots[shards.argsort(kind="stable")]
        keys_and_rows: list[str | bytes] = [b""] * (2 * len(slots))
        keys_and_rows[::2] = map(self.keys.__getitem__, slots.tolist())
        keys_and_rows[1::2] = self._stored_bytes[slots].tolist()
        rows_by_scope: EncodedRows = {}
        start = 0
        for scope, row_count in enumerate(np.bincount(shards - BROADCAST_SCOPE).tolist(), BROADCAST_SCOPE):
            if row_count:
                rows_by_scope[scope] = keys_and_rows[start : start + 2 * row_count]
                start += 2 * row_count
        return rows_by_scope

    def _decode_rows(self, encoded_rows: Iterable[bytes]) -> Rows:
        buffer = bytearray()
        for encoded_row in encoded_rows:
            if len(encoded_row) > self.layout.stored_size:
                raise ValueError(f"a row of table {self.name!r} has {len(encoded_row)} bytes, more than its layout")
            buffer += encoded_row + self._default_bytes[len(encoded_row) :]
        rows = np.frombuffer(buffer, self.layout.dtype)
        rows["is_dirty"] = False
        return rows

    def _get_priority(self, slot: int) -> list[Any]:
        return [self.rows[name].item(slot) for name in self._options.get("priority_fields", ("updated_at_ms",))]

    def _grow_rows(self) -> None:
        rows = np.zeros(2 * len(self.rows), self.layout.dtype)
        # As bytes, since numpy copies a structured array field by field.
        rows.view(np.uint8)[: self.rows.nbytes] = self.rows.view(np.uint8)
        self._set_rows(rows)

    def _set_rows(self, rows: Rows) -> None:
        self.rows = rows
        self._memory = rows.view(np.uint8).data
        self._stored_bytes = rows.getfield(self.layout.stored_dtype)
        self._updated_at_ms = rows["updated_at_ms"]
        self._shards = rows["shard"]
        self._is_used = rows["is_used"]
        self._is_dirty = rows["is_dirty"]
