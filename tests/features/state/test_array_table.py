import random

from curbcast.features.state.array_table import ArrayTable, RowLayout
from curbcast.features.state.expiry_schedule import ExpirySchedule
from curbcast.schemas.settings import HOUR, MINUTE

LAYOUT = RowLayout([("value", "<f8", -1.0)], [("scratch", "<i8", 7)])


def read_rows(table):
    return {key: table.rows[slot].tolist()[:3] for key, slot in table.slots_by_key.items()}


def apply_changes(stored_rows, table):
    removed_keys, changed_rows = table.take_changes()
    for removed_key in removed_keys:
        stored_rows.pop(removed_key, None)
    for shard, items in changed_rows.items():
        stored_rows.update({(shard, key): row for key, row in zip(items[::2], items[1::2], strict=True)})


def test_rows_equal_a_dict_across_checkpoints_and_restarts():
    rng = random.Random(0)
    table = ArrayTable("rows", LAYOUT, keyed=True, ttl_ms=HOUR)
    expected_rows = {}
    stored_rows = {}
    for step in range(3000):
        now_ms = step // 10 * MINUTE
        key = str(rng.randrange(300))
        if rng.random() < 0.2:
            table.remove_row(key)
            expected_rows.pop(key, None)
        else:
            expected_rows[key] = (now_ms, rng.randrange(3), rng.random())
            slot = table.slots_by_key[key] if key in table else table.add_row(key, now_ms, 0)
            table.move_row(slot, expected_rows[key][1])
            table.rows[["updated_at_ms", "value", "is_dirty"]][slot] = (now_ms, expected_rows[key][2], True)
        table.expire_rows(now_ms)
        schedule = ExpirySchedule(HOUR)
        expected_rows = {key: row for key, row in expected_rows.items() if not schedule.is_expired(row[0], now_ms)}
        if step % 50 == 0:
            apply_changes(stored_rows, table)
            assert set(stored_rows) == {(row[1], key) for key, row in expected_rows.items()}
        if step % 250 == 0:
            table = ArrayTable("rows", LAYOUT, keyed=True, ttl_ms=HOUR)
            table.load_rows((key, row) for (_, key), row in stored_rows.items())
        assert read_rows(table) == expected_rows


def test_load_keeps_the_newer_of_two_shards_rows_and_fills_added_fields():
    encoded_rows = []
    for updated_at_ms, shard in [(9, 1), (5, 2)]:
        old_table = ArrayTable("rows", RowLayout([]), keyed=True)
        old_table.add_row("a", updated_at_ms, shard)
        encoded_rows.append(tuple(old_table.take_changes()[1][shard]))
    table = ArrayTable("rows", LAYOUT, keyed=True)
    table.load_rows(encoded_rows)
    assert read_rows(table) == {"a": (9, 1, -1.0)}
    assert table.rows["scratch"][table.slots_by_key["a"]] == 7
    assert table.take_changes() == ({(2, "a")}, {})
