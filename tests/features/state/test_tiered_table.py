"""`TieredTable` behaves like a table without an archive, and stores its finished rows compactly."""

import random
import tracemalloc
from compression import zstd
from itertools import batched
from unittest.mock import Mock

import msgspec
import pytest

from curbcast.features.state import archive_page, column_codec, page_index, row_archive, tiered_table
from curbcast.features.state.indexed_table import IndexedStateTable
from curbcast.features.state.tiered_table import TieredTable
from curbcast.schemas.settings import DAY, HOUR, MINUTE

START_MS = 1_709_280_000_000


class Row(msgspec.Struct, array_like=True, frozen=True):
    shard: int
    updated_at_ms: int
    owner_ids: tuple[str | None, ...] = ()
    is_finished: bool = True


class ExtendedRow(Row, array_like=True, frozen=True):
    added_field: int = 7


def create_table(row_type=Row, ttl_ms=DAY, **options):
    return TieredTable(
        "rows",
        row_type,
        lambda row: row.owner_ids,
        lambda row, _: row.is_finished,
        ttl_ms=ttl_ms,
        keyed=True,
        **options,
    )


def write_checkpoint(table, stored_rows):
    """Apply the changes of both tiers to `stored_rows`, and return the number of bytes written."""
    written_bytes = 0
    for tier in (table, table.archive):
        removed_keys, changed_rows = tier.take_changes()
        for scope, key in removed_keys:
            stored_rows.pop((tier.name, scope, key), None)
        for scope, keys_and_rows in changed_rows.items():
            for key, row in batched(keys_and_rows, 2, strict=True):
                stored_rows[tier.name, scope, key] = row
                written_bytes += len(row)
    return written_bytes


def load_checkpoint(table, stored_rows):
    for tier in (table, table.archive):
        tier.load_rows((key, row) for (name, _, key), row in stored_rows.items() if name == tier.name)
    table.finish_load()
    return table


def archive_rows(rows, stored_rows):
    table = create_table()
    for key, row in rows.items():
        table.put_row(key, row)
    write_checkpoint(table, stored_rows)
    while table:
        table.expire_rows(START_MS + HOUR)
    write_checkpoint(table, stored_rows)
    return table


@pytest.mark.parametrize(
    ("seed", "ttl_ms", "has_collisions"), [(0, 3 * HOUR, False), (1, 95 * MINUTE, True), (2, 5 * MINUTE, False)]
)
def test_tiered_table_equals_indexed_table(seed, ttl_ms, has_collisions, monkeypatch):
    monkeypatch.setattr(row_archive, "MAX_PAGE_ROWS", 3)
    monkeypatch.setattr(row_archive, "_MAX_CACHED_PAGES", 4)
    monkeypatch.setattr(column_codec, "_MIN_PACKED_LENGTH", 2)
    monkeypatch.setattr(tiered_table, "_MIN_ARCHIVED_ROWS", 5)
    if has_collisions:
        monkeypatch.setattr(row_archive, "compute_hash", lambda text: archive_page.compute_hash(text) & 0x80000041)
    rng = random.Random(seed)
    expired_rows = {}
    expected_expired_rows = {}
    options = {"ttl_ms": ttl_ms, "on_expiry": expired_rows.__setitem__}
    table = create_table(**options)
    expected = IndexedStateTable(
        "rows", Row, lambda row: row.owner_ids, keyed=True, ttl_ms=ttl_ms, on_expiry=expected_expired_rows.__setitem__
    )
    stored_rows = {}
    watermark_ms = START_MS
    max_page_count = 0
    for _ in range(4000):
        key = str(rng.randrange(150))
        action = rng.random()
        if action < 0.7:
            updated_at_ms = watermark_ms + rng.randrange(-HOUR, 20 * MINUTE)
            updated_at_ms = max(updated_at_ms, expected[key].updated_at_ms if key in expected else 0)
            row = Row(rng.randrange(2), updated_at_ms, tuple(rng.choices(["a", "b", "é", None], k=2)), action < 0.6)
            table.put_row(key, row)
            expected.put_row(key, row)
        elif action < 0.75:
            assert table.remove_row(key) == expected.remove_row(key)
        elif action < 0.755:
            owner_id = rng.choice("abé")
            table.unarchive_rows([owner_id, "unknown"])
            assert set(expected.find_keys(owner_id)) <= table.keys()
        elif action < 0.85:
            watermark_ms += rng.choice((1, 1, 7, 30)) * MINUTE
            assert table.expire_rows(watermark_ms) == expected.expire_rows(watermark_ms)
            assert expired_rows == expected_expired_rows
        elif action < 0.98:
            write_checkpoint(table, stored_rows)
            owner_id = rng.choice("abé")
            assert table.find_keys(owner_id) == expected.find_keys(owner_id)
        elif action < 0.99:
            write_checkpoint(table, stored_rows)
            table = load_checkpoint(create_table(**options), stored_rows)
        else:
            write_checkpoint(table, stored_rows)
            source = table
            table = create_table(**options)
            table.adopt_rows(source, {0, 1})
            table.archive.adopt_rows(source.archive, {0, 1})
        key = str(rng.randrange(150))
        assert (table.get(key), key in table) == (expected.get(key), key in expected)
        max_page_count = max(max_page_count, len(table.archive))
    assert dict(table.items()) | dict(table.archive.iter_archived_rows()) == expected
    assert (max_page_count > 10) == (ttl_ms > HOUR)


def test_bulk_index_equals_incremental_index():
    rng = random.Random(0)
    pages = {slot: [0, 2**32 - 1, *(rng.getrandbits(32) for _ in range(50))] for slot in (0, 5, 2**18 - 1)}
    bulk_index = page_index.PageIndex(list(pages), list(map(archive_page.pack_hashes, pages.values())))
    incremental_index = page_index.PageIndex()
    for slot, hashes in pages.items():
        incremental_index.add_hashes(hashes, slot)
    for value in (value for hashes in pages.values() for value in hashes):
        expected_slots = [slot for slot, hashes in pages.items() if value in hashes]
        assert bulk_index.find_slots(value) == incremental_index.find_slots(value) == expected_slots


def test_removal_rewrites_one_page_without_the_row():
    stored_rows = {}
    table = archive_rows({f"key-{index}": Row(0, START_MS, (f"owner-{index}",)) for index in range(1000)}, stored_rows)
    total_bytes = sum(map(len, stored_rows.values()))
    table.remove_row("key-777")
    assert 0 < write_checkpoint(table, stored_rows) < total_bytes / 6
    pages = [msgspec.msgpack.decode(page, type=archive_page.ArchivePage) for page in stored_rows.values()]
    content = b"".join(zstd.decompress(page.compressed_columns) + page.value_hashes for page in pages)
    for owner_id, is_stored in (("owner-776", True), ("owner-777", False)):
        assert (owner_id.encode() in content) == is_stored
        assert (archive_page.pack_hashes([archive_page.compute_hash(owner_id)]) in content) == is_stored


def test_unarchiving_rewrites_each_page_once(monkeypatch):
    table = archive_rows({f"key-{index}": Row(0, START_MS, (f"owner-{index % 10}",)) for index in range(1000)}, {})
    compress_columns = Mock(wraps=archive_page.compress_columns)
    monkeypatch.setattr(row_archive, "compress_columns", compress_columns)
    table.unarchive_rows(["owner-1", "owner-2"])
    assert (len(table), table.count_rows(), compress_columns.call_count) == (200, 1000, len(table.archive))


@pytest.mark.parametrize("is_archived_row_newer", [False, True])
@pytest.mark.parametrize("is_other_row_archived", [False, True])
def test_key_in_two_shards_has_the_row_of_higher_priority(is_archived_row_newer, is_other_row_archived):
    stored_rows = {}
    archived_row = Row(0, START_MS)
    other_row = Row(1, START_MS + (-1 if is_archived_row_newer else 1))
    archive_rows({"key": archived_row}, stored_rows)
    if is_other_row_archived:
        archive_rows({"key": other_row}, stored_rows)
    else:
        stored_rows["rows", 1, "key"] = msgspec.msgpack.encode(other_row)
    table = load_checkpoint(create_table(), stored_rows)
    assert table["key"] == (archived_row if is_archived_row_newer else other_row)
    table.remove_row("key")
    write_checkpoint(table, stored_rows)
    assert stored_rows == {}


def test_page_opens_after_row_type_gains_a_field():
    stored_rows = {}
    archive_rows({"key": Row(0, START_MS)}, stored_rows)
    assert load_checkpoint(create_table(ExtendedRow), stored_rows)["key"] == ExtendedRow(0, START_MS)


def test_loaded_rows_are_not_python_objects():
    row_count = 20_000
    stored_rows = {}
    archive_rows({f"key-{index}": Row(0, START_MS, ("owner",)) for index in range(row_count)}, stored_rows)
    tracemalloc.start()
    table = load_checkpoint(create_table(), stored_rows)
    heap_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert heap_bytes / row_count < 64
    assert table["key-123"] == Row(0, START_MS, ("owner",))
