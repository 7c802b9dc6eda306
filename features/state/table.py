"""State tables: the containers of all checkpointed state, with change tracking and expiry by event time."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, ItemsView, Iterable, Iterator, KeysView, Mapping, Set, ValuesView
from itertools import batched, chain
from operator import attrgetter
from typing import Self, TypedDict, Unpack, cast, get_origin, override

import msgspec

from curbcast.features.state.expiry_schedule import ExpirySchedule

# For each scope, rows as key, value, key, value...
type EncodedRows = dict[int, list[str | bytes]]
# The (scope, key) of each removed row, and the changed rows.
type TableChanges = tuple[set[tuple[int, str]], EncodedRows]

# A scope is the number of a shard, or this value for broadcast state.
BROADCAST_SCOPE = -1

_encode_msgpack = msgspec.msgpack.Encoder().encode


class TableOptions[V](TypedDict, total=False):
    """The optional keyword arguments of a table with rows of type `V`."""

    # True for keyed state: each row has a `shard`, and only that shard's owner holds it.
    # The default is broadcast state, of which every worker holds a replica.
    keyed: bool
    # A row expires when the watermark is this far past its update time. By default rows do not expire.
    ttl_ms: int
    # Returns a row's update time, which must never decrease. The default reads `updated_at_ms`.
    get_updated_at_ms: Callable[[V], int]
    # Called with the key and the row, after an expired row was removed.
    on_expiry: Callable[[str, V], None]
    # No row expires while this returns True.
    is_expiry_paused: Callable[[], bool]
    # If two shards stored the same key, loading keeps the row with the higher priority: by default, the newer one.
    get_priority: Callable[[V], tuple[int | str, ...]]


class CheckpointedTable(ABC):
    """The part of a table that the engine and the checkpoint store use, whatever its row type."""

    name: str
    keyed: bool

    @abstractmethod
    def load_rows(self, rows: Iterable[tuple[str, bytes]]) -> None:
        """Add `rows`, the (key, encoded row) pairs of a checkpoint, without marking them as changed."""

    @abstractmethod
    def encode_rows(self) -> EncodedRows:
        """Return all rows, as a checkpoint stores them."""

    def adopt_rows(self, source: Self, scopes: Collection[int]) -> None:
        """Fill this empty table with the rows of `scopes` in `source`, as loading its checkpoint would.

        `source` is the same table of another engine, and must not be used afterwards.
        """
        for scope, keys_and_rows in source.encode_rows().items():
            if scope in scopes:
                self.load_rows(cast("Iterator[tuple[str, bytes]]", batched(keys_and_rows, 2, strict=True)))

    @abstractmethod
    def take_changes(self) -> TableChanges:
        """Return the changes since the last call, and forget them. The caller must store the removals first."""

    @abstractmethod
    def discard_changes(self) -> None:
        """Forget the changes without encoding them."""

    @abstractmethod
    def expire_rows(self, watermark_ms: int) -> int:
        """Remove the rows whose TTL has passed at `watermark_ms`, and return their number."""


class _TrackedTable[V, R](CheckpointedTable, Mapping[str, R]):
    """A read-only mapping from key to `R`, whose rows of type `V` are written with `put_row` and `remove_row`.

    The iteration order differs after a restart, so no result may depend on it.
    """

    # The slot holds the bound `get` of the underlying dict, which saves a Python frame on every lookup.
    __slots__ = ("get",)

    def __init__(self, name: str, row_type: type[V], **options: Unpack[TableOptions[V]]) -> None:
        self.name = name
        self.row_type = row_type
        self.keyed = options.get("keyed", False)
        self._rows: dict[str, V] = {}
        self._readable_rows = cast("Mapping[str, R]", self._rows)
        self._dirty_keys: set[str] = set()
        self._removed_keys: set[tuple[int, str]] = set()
        self._encode_row: Callable[[V], bytes] = _encode_msgpack
        self._decode_row: Callable[[bytes], V] = msgspec.msgpack.Decoder(row_type).decode
        self._get_shard: Callable[[V], int] = attrgetter("shard")
        self._get_updated_at_ms: Callable[[V], int] = options.get("get_updated_at_ms") or attrgetter("updated_at_ms")
        self._get_priority = options.get("get_priority") or self._get_default_priority
        self._on_expiry = options.get("on_expiry")
        self._is_expiry_paused = options.get("is_expiry_paused")
        self._expiry_schedule = ExpirySchedule(options["ttl_ms"]) if "ttl_ms" in options else None
        self.get = self._readable_rows.get  # type: ignore[method-assign]

    @override
    def __getitem__(self, key: str) -> R:
        return self._readable_rows[key]

    @override
    def __contains__(self, key: object) -> bool:
        return key in self._rows

    @override
    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    @override
    def __len__(self) -> int:
        return len(self._rows)

    @override
    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r}, {self._rows!r})"

    @override
    def keys(self) -> KeysView[str]:
        return self._readable_rows.keys()

    @override
    def values(self) -> ValuesView[R]:
        return self._readable_rows.values()

    @override
    def items(self) -> ItemsView[str, R]:
        return self._readable_rows.items()

    @property
    def dirty_keys(self) -> Set[str]:
        """The keys of the rows that were written since the last checkpoint."""
        return self._dirty_keys

    def get_rows(self, keys: Iterable[str]) -> list[R]:
        """Return the row of each of `keys`. Raise `KeyError` if one has none."""
        rows = self._readable_rows
        return [rows[key] for key in keys]

    def put_row(self, key: str, row: V) -> None:
        """Add or replace the row of `key`. A `row` with another `shard` than the old row moves to that shard."""
        old_row = self._rows.get(key)
        if old_row is None:
            if self._expiry_schedule is not None:
                self._expiry_schedule.add_key(key, self._get_updated_at_ms(row))
        elif self.keyed and self._get_shard(old_row) != self._get_shard(row):
            self._removed_keys.add((self._get_shard(old_row), key))
        self._rows[key] = row
        self._dirty_keys.add(key)

    def update_row(self, key: str, row: V) -> None:
        """A faster `put_row`, for a `row` with the `shard` and the index values of the row that it replaces, if any."""
        rows = self._rows
        if key in rows:
            rows[key] = row
            self._dirty_keys.add(key)
        else:
            self.put_row(key, row)

    def remove_row(self, key: str) -> V | None:
        """Remove and return the row of `key`, or return None if there is none."""
        row = self._rows.pop(key, None)
        if row is not None:
            self._removed_keys.add((self._get_scope(row), key))
            self._dirty_keys.discard(key)
        return row

    def is_row_expired(self, row: V, watermark_ms: int) -> bool:
        """Return whether `row` has expired at `watermark_ms`, even if `expire_rows` has not removed it yet."""
        schedule = self._expiry_schedule
        return schedule is not None and schedule.is_expired(self._get_updated_at_ms(row), watermark_ms)

    @override
    def expire_rows(self, watermark_ms: int) -> int:
        schedule = self._expiry_schedule
        if schedule is None or not schedule.has_due_keys(watermark_ms):
            return 0
        if self._is_expiry_paused and self._is_expiry_paused():
            return 0
        expired_count = 0
        for key in schedule.take_due_keys(watermark_ms):
            row = self._rows.get(key)
            if row is None:
                continue
            updated_at_ms = self._get_updated_at_ms(row)
            if not schedule.is_expired(updated_at_ms, watermark_ms):
                schedule.add_key(key, updated_at_ms)
                continue
            self.remove_row(key)
            expired_count += 1
            if self._on_expiry:
                self._on_expiry(key, row)
        return expired_count

    @override
    def load_rows(self, rows: Iterable[tuple[str, bytes]]) -> None:
        for key, encoded_row in rows:
            row = self._decode_row(encoded_row)
            if key in self._rows:
                superseded_row, row = sorted((self._rows[key], row), key=self._get_priority)
                self._removed_keys.add((self._get_scope(superseded_row), key))
            elif self._expiry_schedule is not None:
                self._expiry_schedule.add_key(key, self._get_updated_at_ms(row))
            self._rows[key] = row

    @override
    def encode_rows(self) -> EncodedRows:
        return self._encode_selected_rows(list(self._rows))

    @override
    def adopt_rows(self, source: Self, scopes: Collection[int]) -> None:
        # Decoding dominates, and is needed only to select shards or to run a subclass's own `load_rows`.
        if self.keyed or type(self).load_rows is not _TrackedTable.load_rows:
            super().adopt_rows(source, scopes)
        else:
            self._rows.update(source._rows)
            self._expiry_schedule = source._expiry_schedule

    @override
    def take_changes(self) -> TableChanges:
        if not (self._dirty_keys or self._removed_keys):
            return set(), {}
        changes = (self._removed_keys, self._encode_selected_rows(list(self._dirty_keys)))
        self.discard_changes()
        return changes

    @override
    def discard_changes(self) -> None:
        self._dirty_keys.clear()
        self._removed_keys = set()

    def _encode_selected_rows(self, keys: list[str]) -> EncodedRows:
        rows = list(map(self._rows.__getitem__, keys))
        encoded_rows = map(self._encode_row, rows)
        rows_by_scope: defaultdict[int, list[str | bytes]] = defaultdict(list)
        if self.keyed:
            for key, shard, encoded_row in zip(keys, map(self._get_shard, rows), encoded_rows, strict=True):
                rows_by_scope[shard] += key, encoded_row
        elif keys:
            rows_by_scope[BROADCAST_SCOPE] += chain.from_iterable(zip(keys, encoded_rows, strict=True))
        return rows_by_scope

    def _get_scope(self, row: V) -> int:
        return self._get_shard(row) if self.keyed else BROADCAST_SCOPE

    def _get_default_priority(self, row: V) -> tuple[int | str, ...]:
        return (self._get_updated_at_ms(row),)


class StateTable[V](_TrackedTable[V, V]):
    """A table of immutable rows: numbers, tuples or frozen structs. To change a row, put a new one."""

    def __init__(self, name: str, row_type: type[V], **options: Unpack[TableOptions[V]]) -> None:
        """Raise `TypeError` if `row_type` is mutable, since a change in place would not reach the checkpoint."""
        if is_mutable_type(row_type):
            raise TypeError(
                f"table {name!r} has the mutable row type {row_type}: "
                "declare it with frozen=True, or use create_mutable_table"
            )
        super().__init__(name, row_type, **options)


class MutableStateTable[V, R = object](_TrackedTable[V, R]):
    """A table of rows that are too large, or change too often, to be copied for each change.

    Only `edit_row` returns a row as the mutable type `V`. The mapping methods return it as `R`, a read-only supertype
    such as a protocol of properties, so the type checker rejects a write that skips change tracking.
    """

    def edit_row(self, key: str) -> V | None:
        """Mark the row of `key` as changed and return it, or return None if there is none.

        The caller may change the row, except for its `shard`, until the next checkpoint, and must not keep it longer.
        """
        row = self._rows.get(key)
        if row is not None:
            self._dirty_keys.add(key)
        return row


def is_mutable_type(row_type: type) -> bool:
    """Return whether `row_type` is a mutable container or a struct that is not frozen. Its fields are not checked."""
    base_type = get_origin(row_type) or row_type
    if isinstance(base_type, type) and issubclass(base_type, msgspec.Struct):
        return not base_type.__struct_config__.frozen
    return base_type.__hash__ is None
