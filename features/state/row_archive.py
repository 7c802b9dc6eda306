"""`RowArchive`: the cold tier of a `TieredTable`. It holds no Python object for a row."""

from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from itertools import accumulate, batched, chain, compress, count
from operator import attrgetter
from typing import Self, override

from msgspec import Struct
from msgspec.structs import replace

from curbcast.features.state.archive_page import (
    MAX_PAGE_ROWS,
    ArchivePage,
    PageColumns,
    compress_columns,
    compute_hash,
    decompress_columns,
    encode_page_rows,
    pack_hashes,
    unpack_hashes,
)
from curbcast.features.state.page_index import SLOT_MASK, PageIndex
from curbcast.features.state.table import StateTable

_MAX_CACHED_PAGES = 64

_get_key_hashes = attrgetter("key_hashes")
_get_value_hashes = attrgetter("value_hashes")


class RowArchive[V: Struct](StateTable[ArchivePage]):
    """A state table of pages, which hold rows of type `V`. A checkpoint writes only new and changed pages.

    A key has several rows only if several shards archived it.
    """

    def __init__(
        self,
        name: str,
        row_type: type[V],
        get_index_values: Callable[[V], tuple[str | None, ...]],
        *,
        keyed: bool,
        ttl_ms: int,
        on_row_expiry: Callable[[str, V], None],
    ) -> None:
        """`row_type` must be `array_like`. `on_row_expiry` receives the key and the row of each expired row."""
        super().__init__(name, ArchivePage, keyed=keyed, ttl_ms=ttl_ms, on_expiry=self._on_page_expiry)
        self._archived_type = row_type
        self._get_index_values = get_index_values
        self._on_row_expiry = on_row_expiry
        # The indexes refer to a page by its slot, a hash of its key that other pages may share.
        self._page_keys_by_slot: dict[int, tuple[str, ...]] = {}
        self._key_index = PageIndex()
        self._value_index = PageIndex()
        # True from a load until `build_indexes`.
        self._has_stale_indexes = False
        # One event looks the same key up several times.
        self._last_missing_key: str | None = None
        # By page key, oldest first. A replay reads neighbouring rows in succession.
        self._cached_columns: dict[str, PageColumns] = {}

    def archive_rows(self, shard: int, updated_at_ms: int, rows: Mapping[str, V]) -> None:
        """Add `rows` of `shard`, whose keys are not archived yet. They expire like a row with `updated_at_ms`."""
        self.build_indexes()
        self._last_missing_key = None
        page_keys = (f"{shard}:{updated_at_ms}:{number}" for number in count())
        for page_items in batched(rows.items(), MAX_PAGE_ROWS, strict=False):
            row_keys, page_rows = zip(*page_items, strict=True)
            key_hashes = list(map(compute_hash, row_keys))
            row_values = [set(filter(None, values)) for values in map(self._get_index_values, page_rows)]
            value_hashes = [compute_hash(value) for values in row_values for value in values]
            compressed_columns = compress_columns(encode_page_rows(row_keys, list(map(len, row_values)), page_rows))
            page_key = next(page_key for page_key in page_keys if page_key not in self._rows)
            self.put_row(
                page_key,
                ArchivePage(
                    shard, updated_at_ms, pack_hashes(key_hashes), pack_hashes(value_hashes), compressed_columns
                ),
            )
            slot = self._register_page(page_key)
            self._key_index.add_hashes(key_hashes, slot)
            self._value_index.add_hashes(value_hashes, slot)

    def find_archived_rows(self, key: str) -> list[V]:
        """Return the rows of `key`."""
        if key == self._last_missing_key or not self._rows:
            return []
        return [
            row
            for _, columns, index in self._locate_rows(key)
            for _, row in columns.build_rows(self._archived_type, [index])
        ]

    def find_archived_keys(self, index_value: str) -> list[str]:
        """Return the keys of the rows that have `index_value`."""
        return [
            key
            for _, columns, indexes in self._locate_indexed_rows([index_value])
            for key, row in columns.build_rows(self._archived_type, indexes)
            if index_value in self._get_index_values(row)
        ]

    def remove_archived_rows(self, key: str) -> list[V]:
        """Remove and return the rows of `key`. Their pages are rewritten, so that nothing of them stays stored."""
        if key == self._last_missing_key or not self._rows:
            return []
        return [
            row
            for page_key, columns, index in self._locate_rows(key)
            for _, row in self._remove_from_page(page_key, columns, [index])
        ]

    def remove_indexed_rows(self, index_values: Iterable[str]) -> list[tuple[str, V]]:
        """Remove and return, with their keys, the rows that have the hash of one of `index_values`.

        Each page is rewritten once.
        """
        locations = self._locate_indexed_rows(index_values)
        return [item for location in locations for item in self._remove_from_page(*location)]

    def iter_archived_rows(self) -> Iterator[tuple[str, V]]:
        """Yield the key and the row of each row, a page at a time. The archive may change between two items."""
        for page_key in list(self._rows):
            if page := self._rows.get(page_key):
                yield from decompress_columns(page).build_rows(self._archived_type)

    def build_indexes(self) -> None:
        """Index all pages at once, if any were loaded since the last call."""
        if not self._has_stale_indexes:
            return
        self._has_stale_indexes = False
        self._page_keys_by_slot.clear()
        slots = list(map(self._register_page, self._rows))
        self._key_index = PageIndex(slots, list(map(_get_key_hashes, self._rows.values())))
        self._value_index = PageIndex(slots, list(map(_get_value_hashes, self._rows.values())))

    @override
    def load_rows(self, rows: Iterable[tuple[str, bytes]]) -> None:
        super().load_rows(rows)
        self._has_stale_indexes = True
        self._last_missing_key = None

    @override
    def adopt_rows(self, source: Self, scopes: Collection[int]) -> None:
        for page_key, page in source.items():
            if page.shard in scopes:
                self.put_row(page_key, page)
        self.discard_changes()
        self._has_stale_indexes = True

    @override
    def remove_row(self, key: str) -> ArchivePage | None:
        self.build_indexes()
        page = super().remove_row(key)
        if page is not None:
            slot = _compute_slot(key)
            self._key_index.remove_hashes(unpack_hashes(page.key_hashes), slot)
            self._value_index.remove_hashes(unpack_hashes(page.value_hashes), slot)
            if other_keys := tuple(page_key for page_key in self._page_keys_by_slot.pop(slot) if page_key != key):
                self._page_keys_by_slot[slot] = other_keys
            self._cached_columns.pop(key, None)
        return page

    def _locate_rows(self, key: str) -> list[tuple[str, PageColumns, int]]:
        """Return the page key, the page's columns and the index in them of each row of `key`."""
        if self._has_stale_indexes:
            self.build_indexes()
        key_hash = compute_hash(key)
        locations = []
        if slots := self._key_index.find_slots(key_hash):
            for page_key in self._list_page_keys(slots):
                if pack_hashes([key_hash]) not in self._rows[page_key].key_hashes:
                    continue
                columns = self._read_page(page_key)
                if key in columns.keys:
                    locations.append((page_key, columns, columns.keys.index(key)))
        if not locations:
            self._last_missing_key = key
        return locations

    def _locate_indexed_rows(self, index_values: Iterable[str]) -> Iterator[tuple[str, PageColumns, list[int]]]:
        """Yield each page's key, its columns, and the indexes of its rows with the hash of one of `index_values`."""
        self.build_indexes()
        value_hashes = set(map(compute_hash, index_values))
        for page_key in self._list_page_keys(chain.from_iterable(map(self._value_index.find_slots, value_hashes))):
            page_hashes = unpack_hashes(self._rows[page_key].value_hashes)
            if positions := list(compress(count(), map(value_hashes.__contains__, page_hashes))):
                columns = self._read_page(page_key)
                end_positions = list(accumulate(columns.value_counts))
                yield page_key, columns, sorted({bisect_right(end_positions, position) for position in positions})

    def _list_page_keys(self, slots: Iterable[int]) -> list[str]:
        """Return the keys of the pages in `slots`, which may repeat."""
        return [page_key for slot in dict.fromkeys(slots) for page_key in self._page_keys_by_slot[slot]]

    def _read_page(self, page_key: str) -> PageColumns:
        cache = self._cached_columns
        if page_key not in cache:
            if len(cache) >= _MAX_CACHED_PAGES:
                del cache[next(iter(cache))]
            cache[page_key] = decompress_columns(self._rows[page_key])
        return cache[page_key]

    def _remove_from_page(self, page_key: str, columns: PageColumns, indexes: list[int]) -> list[tuple[str, V]]:
        """Remove and return the rows at the ascending `indexes` in `columns`, the cached columns of `page_key`."""
        rows = columns.build_rows(self._archived_type, indexes)
        if len(rows) == len(columns.keys):
            self.remove_row(page_key)
            return rows
        page = self._rows[page_key]
        slot = _compute_slot(page_key)
        key_hashes = unpack_hashes(page.key_hashes)
        self._key_index.remove_hashes(map(key_hashes.pop, reversed(indexes)), slot)
        value_hashes = unpack_hashes(page.value_hashes)
        start_positions = list(accumulate(columns.value_counts, initial=0))
        for index in reversed(indexes):
            row_positions = slice(start_positions[index], start_positions[index + 1])
            self._value_index.remove_hashes(value_hashes[row_positions], slot)
            del value_hashes[row_positions]
        columns.delete_rows(indexes)
        page = replace(
            page,
            key_hashes=pack_hashes(key_hashes),
            value_hashes=pack_hashes(value_hashes),
            compressed_columns=compress_columns(columns),
        )
        self.put_row(page_key, page)
        return rows

    def _register_page(self, page_key: str) -> int:
        """Make the page `page_key` reachable from its slot, and return that slot."""
        slot = _compute_slot(page_key)
        self._page_keys_by_slot[slot] = (*self._page_keys_by_slot.get(slot, ()), page_key)
        return slot

    def _on_page_expiry(self, _page_key: str, page: ArchivePage) -> None:
        for key, row in decompress_columns(page).build_rows(self._archived_type):
            self._on_row_expiry(key, row)


def _compute_slot(page_key: str) -> int:
    return compute_hash(page_key) & SLOT_MASK
