"""State tables: change tracking, expiry, and the writes that they refuse."""

import operator

import pytest
from msgspec import Struct, msgpack

from curbcast.features.state.registry import StateRegistry
from curbcast.features.state.table import BROADCAST_SCOPE, MutableStateTable, StateTable
from curbcast.schemas.settings import HOUR


class FrozenRow(Struct, array_like=True, frozen=True):
    shard: int
    updated_at_ms: int = 0


class MutableRow(Struct, array_like=True):
    count: int


@pytest.mark.parametrize("row_type", [MutableRow, dict[int, int], list[int], bytearray])
def test_state_table_rejects_mutable_row_type(row_type):
    with pytest.raises(TypeError, match="'counts' has the mutable row type"):
        StateTable("counts", row_type)


@pytest.mark.parametrize("table_class", [StateTable, MutableStateTable])
def test_table_has_no_dict_mutators(table_class):
    table = table_class("counts", int)
    table.put_row("a", 1)
    with pytest.raises(TypeError):
        operator.setitem(table, "a", 2)
    with pytest.raises(TypeError):
        operator.delitem(table, "a")
    assert not [name for name in ("pop", "popitem", "update", "setdefault", "clear") if hasattr(table, name)]
    assert table == {"a": 1}


def test_edit_row_marks_row_as_changed_and_read_does_not():
    table = MutableStateTable("counts", MutableRow)
    table.load_rows([("read", msgpack.encode([1])), ("edited", msgpack.encode([1]))])
    assert table["read"].count == 1
    assert table.edit_row("missing") is None
    table.edit_row("edited").count += 1
    assert table.take_changes() == (set(), {BROADCAST_SCOPE: ["edited", msgpack.encode([2])]})
    assert table.take_changes() == (set(), {})


def test_row_put_with_another_shard_is_removed_from_old_shard():
    table = StateTable("rows", FrozenRow, keyed=True)
    table.load_rows([("a", msgpack.encode(FrozenRow(shard=1)))])
    table.put_row("a", FrozenRow(shard=2))
    assert table.take_changes() == ({(1, "a")}, {2: ["a", msgpack.encode(FrozenRow(shard=2))]})


def test_loading_key_from_two_shards_keeps_newer_row():
    table = StateTable("rows", FrozenRow, keyed=True)
    newer_row = FrozenRow(shard=1, updated_at_ms=HOUR)
    table.load_rows([("a", msgpack.encode(newer_row)), ("a", msgpack.encode(FrozenRow(shard=2)))])
    assert table == {"a": newer_row}
    assert table.take_changes() == ({(2, "a")}, {})


def test_ttl_counts_from_last_update():
    expired_keys = []
    table = StateTable("rows", FrozenRow, ttl_ms=HOUR, on_expiry=lambda key, _: expired_keys.append(key))
    table.put_row("idle", FrozenRow(shard=0))
    table.put_row("updated", FrozenRow(shard=0))
    table.put_row("updated", FrozenRow(shard=0, updated_at_ms=2 * HOUR))
    assert [table.expire_rows(hours * HOUR) for hours in (1, 2, 3, 4)] == [0, 1, 0, 1]
    assert expired_keys == ["idle", "updated"]


def test_registry_rejects_duplicate_table_name():
    registry = StateRegistry()
    registry.create_table("counts", int)
    with pytest.raises(ValueError, match="'counts'"):
        registry.create_mutable_table("counts", MutableRow)
