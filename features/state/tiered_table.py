"""`TieredTable`: a state table that moves its finished rows, without loss, into compressed pages."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Unpack, override

from msgspec import Struct

from curbcast.features.state.expiry_schedule import BUCKET_MS, ExpirySchedule
from curbcast.features.state.indexed_table import IndexedStateTable
from curbcast.features.state.row_archive import RowArchive
from curbcast.features.state.table import TableOptions

# One call of `expire_rows` archives this many due rows, or this fraction of them if that is more.
_MIN_ARCHIVED_ROWS = 4096
_ARCHIVED_FRACTION = 0.25


class TieredTable[V: Struct](IndexedStateTable[V]):
    """Lookups, writes and expiry cover both tiers. Iteration, `len` and `dirty_keys` cover only the hot one.

    Reading an archived row decompresses its page, and writing it moves it back to the hot tier.
    """

    def __init__(
        self,
        name: str,
        row_type: type[V],
        get_index_values: Callable[[V], tuple[str | None, ...]],
        is_finished: Callable[[V, int], bool],
        **options: Unpack[TableOptions[V]],
    ) -> None:
        """`options` must have `ttl_ms`. `archive` must be registered too, after this table.

        `is_finished` receives a row that is at least `BUCKET_MS` past its update time, and that idle time in
        milliseconds. It returns whether the row is unlikely to be used again. A dirty row is never archived.
        """
        super().__init__(name, row_type, get_index_values, **options)
        ttl_ms = options["ttl_ms"]
        self.archive = RowArchive(
            f"{name}-archive",
            row_type,
            get_index_values,
            keyed=self.keyed,
            ttl_ms=ttl_ms,
            on_row_expiry=self._on_row_expiry,
        )
        self._is_finished = is_finished
        self._ttl_schedule = ExpirySchedule(ttl_ms)
        # A hot row is first due this much before its expiry. Whole buckets keep the expiry time exact.
        self._first_check_lead_ms = max(0, ttl_ms // BUCKET_MS - 1) * BUCKET_MS
        self._expiry_schedule = self._check_schedule = ExpirySchedule(ttl_ms - self._first_check_lead_ms)
        self._expired_count = 0
        self._has_new_rows = True
        # Unlike `get`, this costs no Python frame.
        self.get_hot_row = self._rows.get
        self.get = self._get_row  # type: ignore[method-assign,assignment]

    @override
    def __getitem__(self, key: str) -> V:
        row = self._get_row(key)
        if row is None:
            raise KeyError(key)
        return row

    @override
    def __contains__(self, key: object) -> bool:
        return key in self._rows or (isinstance(key, str) and bool(self.archive.find_archived_rows(key)))

    @override
    def get_rows(self, keys: Iterable[str]) -> list[V]:
        rows = self._rows
        return [rows[key] if key in rows else self[key] for key in keys]

    @override
    def find_keys(self, index_value: str) -> list[str]:
        self.finish_load()
        return sorted({*super().find_keys(index_value), *self.archive.find_archived_keys(index_value)})

    @override
    def put_row(self, key: str, row: V) -> None:
        if key in self._rows:
            IndexedStateTable.put_row(self, key, row)
            return
        self.archive.remove_archived_rows(key)
        self._check_schedule.add_key(key, self._get_updated_at_ms(row))
        self._rows[key] = row
        self._dirty_keys.add(key)
        self._add_to_index(key, self._get_index_values(row))

    @override
    def remove_row(self, key: str) -> V | None:
        archived_row = self._select_row(self.archive.remove_archived_rows(key))
        return super().remove_row(key) or archived_row

    def unarchive_rows(self, index_values: Iterable[str]) -> None:
        """Move the rows that have one of `index_values` to the hot tier, which is faster than a write of each."""
        self.finish_load()
        for key, row in self.archive.remove_indexed_rows(index_values):
            # Other shards may have archived the same key.
            other_rows = [self._rows[key]] if key in self._rows else self.archive.find_archived_rows(key)
            self.put_row(key, max([row, *other_rows], key=self._get_priority) if other_rows else row)

    def count_rows(self) -> int:
        """Return the number of rows in both tiers."""
        return len(self) + sum(page.row_count for page in self.archive.values())

    def finish_load(self) -> None:
        """Index the loaded pages. If one shard stored a key as hot and another as archived, keep one row."""
        if not self._has_new_rows:
            return
        self._has_new_rows = False
        self.archive.build_indexes()
        if not (self.keyed and self.archive):
            return
        for key, row in list(self._rows.items()):
            if archived_rows := self.archive.remove_archived_rows(key):
                self.put_row(key, max(row, *archived_rows, key=self._get_priority))

    @override
    def load_rows(self, rows: Iterable[tuple[str, bytes]]) -> None:
        super().load_rows(rows)
        self._has_new_rows = True

    @override
    def is_row_expired(self, row: V, watermark_ms: int) -> bool:
        return self._ttl_schedule.is_expired(self._get_updated_at_ms(row), watermark_ms)

    @override
    def expire_rows(self, watermark_ms: int) -> int:
        """Also archive the hot rows that are due and finished. The result counts the expired rows of both tiers."""
        self._expired_count = 0
        self.archive.expire_rows(watermark_ms)
        if self._check_schedule.has_due_keys(watermark_ms):
            self._archive_rows(self._check_due_rows(watermark_ms))
        return self._expired_count

    def _get_row(self, key: str, default: V | None = None) -> V | None:
        row = self._rows.get(key)
        if row is not None:
            return row
        archived_rows = self.archive.find_archived_rows(key)
        return self._select_row(archived_rows) if archived_rows else default

    def _select_row(self, rows: list[V]) -> V | None:
        return max(rows, key=self._get_priority, default=None)

    def _check_due_rows(self, watermark_ms: int) -> list[str]:
        """Expire or reschedule the hot rows that are due at `watermark_ms`, and return the keys to archive."""
        schedule = self._check_schedule
        finished_keys = []
        for key in dict.fromkeys(schedule.take_due_keys(watermark_ms)):
            row = self._rows.get(key)
            if row is None:
                continue
            updated_at_ms = self._get_updated_at_ms(row)
            idle_ms = watermark_ms - updated_at_ms
            if not schedule.is_expired(updated_at_ms, watermark_ms):
                schedule.add_key(key, updated_at_ms)
            elif self._ttl_schedule.is_expired(updated_at_ms, watermark_ms):
                super().remove_row(key)
                self._on_row_expiry(key, row)
            elif key not in self._dirty_keys and self._is_finished(row, idle_ms):
                finished_keys.append(key)
            else:
                # The interval between two checks grows with the idle time, and the last check is at the expiry.
                schedule.add_key(key, min(watermark_ms + idle_ms // 2, updated_at_ms + self._first_check_lead_ms))
        return finished_keys

    def _archive_rows(self, keys: list[str]) -> None:
        """Move the rows of `keys` to the archive. Of many rows, leave most to later calls, which bounds the pause."""
        row_limit = max(_MIN_ARCHIVED_ROWS, int(len(keys) * _ARCHIVED_FRACTION))
        for key in keys[row_limit:]:
            self._check_schedule.add_key(key, self._get_updated_at_ms(self._rows[key]))
        groups: defaultdict[tuple[int, int], dict[str, V]] = defaultdict(dict)
        for key in keys[:row_limit]:
            row = IndexedStateTable.remove_row(self, key)
            assert row is not None
            groups[self._get_scope(row), self._get_updated_at_ms(row) // BUCKET_MS][key] = row
        for (scope, bucket), rows in groups.items():
            self.archive.archive_rows(scope, bucket * BUCKET_MS, rows)

    def _on_row_expiry(self, key: str, row: V) -> None:
        self._expired_count += 1
        if self._on_expiry:
            self._on_expiry(key, row)
