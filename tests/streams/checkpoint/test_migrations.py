"""State migrations on a real Redis: interruption, concurrency, fencing, and the commands run on an old format."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest
import redis

from curbcast.cli import main
from curbcast.features.state.online_store_updates import OnlineStoreUpdates
from curbcast.operations import erasure
from curbcast.operations.redis_checks import check_redis
from curbcast.schemas.settings import Settings
from curbcast.streams.checkpoint import migrations
from curbcast.streams.checkpoint.contents import Checkpoint
from curbcast.streams.checkpoint.migrations import MigrationFailed, MoveOffsets, RewriteRows, migrate_state
from curbcast.streams.checkpoint.redis_store import RedisCheckpointStore, WorkerFenced, read_checkpoint_offsets
from curbcast.streams.checkpoint.state_metadata import StateMismatch, _add_metadata_fields, build_immutable_metadata

OFFSETS = {b"-1": b'{"offsets":{"orders/0":7}}', b"0": b'{"offsets":{"pings/0":9}}'}
# Over 64 bytes, so that Redis uses a hash table and HSCAN returns pages.
ROW = b"r" * 70
# Shard 1 has no rows, and every row of shard 2 is deleted.
TABLES = {
    "city": {b"deleted": ROW} | {b"%d" % index: ROW for index in range(12)},
    "0": {b"a": ROW, b"b": ROW},
    "2": {b"deleted": ROW},
}


class Killed(BaseException):
    pass


def append_suffix(key, row):
    return None if key == "deleted" else row + b"+"


@pytest.fixture
def settings(redis_url, prefix):
    return Settings(redis=redis_url, prefix=prefix)


@pytest.fixture
def store(settings):
    with closing(RedisCheckpointStore(settings)) as store:
        write_format_1_state(settings, store.redis)
        yield store


@pytest.fixture
def rewrite_steps(monkeypatch):
    steps = [MoveOffsets(), *(RewriteRows(name, "example", append_suffix, page_size=4) for name in ("one", "two"))]
    monkeypatch.setitem(migrations.MIGRATIONS, 2, steps)


def write_format_1_state(settings, client):
    for key in client.keys(settings.key("*")):
        client.delete(key)
    client.hset(settings.key("state:layout"), mapping=build_immutable_metadata(settings, 3) | {"format_version": "1"})
    client.hset(settings.key("state:progress"), mapping=OFFSETS)
    client.set(settings.key("state:fence:0"), "token:5")
    for scope, rows in TABLES.items():
        client.hset(settings.key(f"state:{scope}:example"), mapping=rows)


def dump_state(settings, client):
    return {
        key.decode().removeprefix(settings.key("state:")): (
            client.hgetall(key) if client.type(key) == b"hash" else client.get(key)
        )
        for key in client.keys(settings.key("state:*"))
    }


def assert_rewritten_once_per_step(settings, client):
    state = dump_state(settings, client)
    metadata = state.pop("layout")
    assert metadata[b"format_version"] == b"2"
    assert b"migrating" not in metadata
    assert isinstance(state.pop("progress"), bytes)
    assert state.pop("sizes") == {settings.key(f"state:{name}").encode(): b"%d" % len(state[name]) for name in state}
    assert state == {
        "offsets": OFFSETS,
        "city:example": {b"%d" % index: ROW + b"++" for index in range(12)},
        "0:example": {b"a": ROW + b"++", b"b": ROW + b"++"},
    }


@contextmanager
def open_intercepted_store(settings, command_index, action):
    """Yield a store that calls `action` before sending its command number `command_index`, even within MULTI."""
    counter = itertools.count()

    class InterceptedConnection(redis.Connection):
        def send_command(self, *arguments, **options):
            if next(counter) == command_index:
                action()
            super().send_command(*arguments, **options)

        def pack_commands(self, commands):
            for command in commands:
                if next(counter) == command_index:
                    action()
                yield from self.pack_command(*command)

    with closing(RedisCheckpointStore(settings)) as store:
        store.redis.connection_pool.connection_class = InterceptedConnection
        yield store


def kill_process():
    raise Killed


def test_migration_resumes_after_interruption_at_every_command(settings, store, rewrite_steps):
    for command_index in itertools.count():
        write_format_1_state(settings, store.redis)
        try:
            with open_intercepted_store(settings, command_index, kill_process) as interrupted_store:
                migrate_state(settings, interrupted_store)
            break
        except Killed:
            migrate_state(settings, store)
        assert_rewritten_once_per_step(settings, store.redis)
    assert command_index > 100


def test_second_process_can_overtake_at_every_command(settings, store, monkeypatch):
    def convert_unconverted_row(key, row):
        assert row == ROW
        return None if key == "deleted" else row + b"++"

    monkeypatch.setitem(
        migrations.MIGRATIONS, 2, [MoveOffsets(), RewriteRows("one", "example", convert_unconverted_row)]
    )
    results = []
    for command_index in itertools.count():
        write_format_1_state(settings, store.redis)
        with open_intercepted_store(
            settings, command_index, lambda: results.append(migrate_state(settings, store))
        ) as slow_store:
            migrate_state(settings, slow_store)
        assert_rewritten_once_per_step(settings, store.redis)
        if len(results) == command_index:
            break
    assert sum(results) > 40


def test_concurrent_migrations_rewrite_each_row_once(settings, store, rewrite_steps):
    with ThreadPoolExecutor(4) as pool:
        for _ in range(10):
            write_format_1_state(settings, store.redis)
            assert any(list(pool.map(lambda _: migrate_state(settings, store), range(4))))
            assert_rewritten_once_per_step(settings, store.redis)


def test_large_table_is_moved_in_bounded_pages(settings, store, rewrite_steps):
    key = settings.key("state:1:example")
    store.redis.hset(key, mapping=dict.fromkeys(range(500), ROW))
    row_counts = [0]
    migrate_state(settings, store, lambda: row_counts.append(store.redis.hlen(f"{key}:staging")))
    assert 0 < max(after - before for before, after in itertools.pairwise(row_counts)) < 20
    assert store.redis.hvals(key) == [ROW + b"++"] * 500


def test_unconvertible_row_is_named_and_migration_can_resume(settings, store, rewrite_steps, monkeypatch):
    def reject_row(key, row):
        if key == "b":
            raise ValueError("truncated")
        return append_suffix(key, row)

    with monkeypatch.context() as patch:
        patch.setitem(migrations.MIGRATIONS, 2, [MoveOffsets(), RewriteRows("one", "example", reject_row)])
        with pytest.raises(MigrationFailed, match=r"step one cannot convert row 'b' of .*:0:example"):
            migrate_state(settings, store)
    migrate_state(settings, store)
    assert_rewritten_once_per_step(settings, store.redis)


def test_state_without_checkpoint_is_migrated(settings, store):
    store.redis.delete(store.legacy_progress_key)
    assert migrate_state(settings, store)
    assert not migrate_state(settings, store)
    assert read_checkpoint_offsets(store) == {} and store.redis.type(store.legacy_progress_key) == b"string"


@pytest.mark.parametrize("fields", [{"format_version": 1}, {"format_version": 3}, {"migrating": 1}])
def test_restore_of_another_format_writes_nothing(settings, store, fields):
    migrate_state(settings, store)
    store.fence_and_restore([0], [])
    store.redis.hset(store.metadata_key, mapping=fields)
    state = dump_state(settings, store.redis)
    with closing(RedisCheckpointStore(settings)) as other_store, pytest.raises(WorkerFenced):
        other_store.fence_and_restore([0, 1], [])
    assert dump_state(settings, store.redis) == state


def test_next_migration_fences_current_workers_and_is_refused_by_them(settings, store, monkeypatch):
    migrate_state(settings, store)
    checkpoint = Checkpoint(OnlineStoreUpdates(), store.fence_and_restore([0], []))
    with monkeypatch.context() as patch:
        patch.setattr("curbcast.streams.checkpoint.state_metadata.STATE_FORMAT_VERSION", 3)
        patch.setitem(migrations.MIGRATIONS, 3, [])
        assert migrate_state(settings, store)
    with pytest.raises(WorkerFenced):
        store.write_checkpoint(checkpoint)
    with pytest.raises(StateMismatch, match="format version 3"):
        migrate_state(settings, store)


def test_new_metadata_gets_guard_and_does_not_overwrite_format_1(settings, store):
    state = dump_state(settings, store.redis)
    with pytest.raises(WorkerFenced):
        _add_metadata_fields(settings, store, build_immutable_metadata(settings, 3), set())
    assert dump_state(settings, store.redis) == state
    store.redis.delete(store.metadata_key, store.legacy_progress_key)
    _add_metadata_fields(settings, store, build_immutable_metadata(settings, 3), set())
    assert store.redis.type(store.legacy_progress_key) == b"string"


OLD_METADATA = {"has format version 1": {"format_version": 1}, "is incomplete": {"format_version": 2, "migrating": 1}}


@pytest.mark.parametrize("expected", OLD_METADATA)
def test_doctor_reports_pending_migration_and_changes_nothing(settings, store, expected):
    store.redis.hset(store.metadata_key, mapping=OLD_METADATA[expected])
    state = dump_state(settings, store.redis)
    assert [finding.level for finding in check_redis(settings) if expected in finding.message] == ["warn"]
    assert dump_state(settings, store.redis) == state


@pytest.fixture
def options(apache_kafka, redis_url, prefix):
    return ["--kafka", apache_kafka, "--redis", redis_url, "--prefix", prefix, "--partitions", "3"]


@pytest.mark.parametrize("fields", OLD_METADATA.values())
@pytest.mark.parametrize("command", [["recover"], ["erase", "c1"]])
def test_command_completes_migration(store, options, command, fields):
    store.redis.hset(store.metadata_key, mapping=fields)
    assert main([*command, *options]) == 0
    assert store.fence_and_restore([0], [])[0].offsets == {"pings/0": 9}


def test_recover_with_other_settings_does_not_migrate(settings, store, options):
    state = dump_state(settings, store.redis)
    assert main(["recover", *options, "--interval", "15m"]) == 1
    assert dump_state(settings, store.redis) == state


def test_state_without_metadata_fails_erase_and_is_deleted_by_recover(settings, store, options, capsys):
    store.redis.delete(store.metadata_key, store.get_fence_key(0))
    assert main(["erase", "c1", *options]) == 1
    assert "cannot be confirmed" in capsys.readouterr().err
    assert main(["recover", *options]) == 0
    assert dump_state(settings, store.redis).keys() == {"layout", "progress"}


def test_erase_does_not_migrate_under_lagging_old_workers(settings, store, options, monkeypatch, capsys):
    monkeypatch.setattr(erasure, "_WORKER_TIMEOUT_S", 0.1)
    monkeypatch.setattr(erasure, "has_running_workers", lambda *_: True)
    state = dump_state(settings, store.redis)
    assert main(["erase", "c1", *options]) == 1
    assert "the erasure is recorded" in capsys.readouterr().err
    assert dump_state(settings, store.redis) == state
