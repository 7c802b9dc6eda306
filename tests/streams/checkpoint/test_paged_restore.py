"""Restores that scan a real Redis while the leader goes on writing checkpoints."""

import random
from contextlib import closing

import pytest

from curbcast.features.state.online_store_updates import OnlineStoreUpdates
from curbcast.features.state.table import BROADCAST_SCOPE, StateTable
from curbcast.schemas.settings import Settings
from curbcast.streams.checkpoint.contents import Checkpoint, CheckpointOffsets
from curbcast.streams.checkpoint.packed_commands import PackedConnection
from curbcast.streams.checkpoint.redis_client import RedisUnavailable
from curbcast.streams.checkpoint.redis_store import RedisCheckpointStore, WorkerFenced
from curbcast.streams.checkpoint.state_metadata import build_immutable_metadata

KEY_COUNT = 6000


def create_tables():
    return [StateTable("first", bytes), StateTable("second", bytes)]


class Leader:
    """Owns shard 0, and remembers the rows of each of its checkpoints, whose `clock` is their index."""

    def __init__(self, settings):
        self.store = RedisCheckpointStore(settings)
        self.store.redis.hset(self.store.metadata_key, mapping=build_immutable_metadata(settings, 3))
        self.tables = create_tables()
        self.store.fence_and_restore([0], self.tables)
        self.snapshots = []
        self._rng = random.Random(0)

    def write_random_checkpoint(self, change_count=300, row_size=70):
        for table in self.tables:
            for key in map(str, self._rng.sample(range(KEY_COUNT), change_count)):
                if self._rng.random() < 0.3:
                    table.remove_row(key)
                else:
                    table.put_row(key, self._rng.randbytes(row_size))
        offsets = CheckpointOffsets(clock=len(self.snapshots))
        checkpoint = Checkpoint(OnlineStoreUpdates(), {BROADCAST_SCOPE: offsets})
        checkpoint.collect_table_changes(self.tables)
        self.store.write_checkpoint(checkpoint)
        self.snapshots.append([dict(table) for table in self.tables])


@pytest.fixture
def settings(redis_url, prefix):
    return Settings(redis=redis_url, prefix=prefix)


@pytest.fixture
def leader(settings):
    leader = Leader(settings)
    with closing(leader.store):
        leader.write_random_checkpoint(KEY_COUNT)
        yield leader


def restore_shard(settings, shard, on_progress):
    """Return the restored rows, and the `clock` of their checkpoint."""
    tables = create_tables()
    with closing(RedisCheckpointStore(settings)) as store:
        store.fence_shards([shard])
        offsets = store.restore_tables(tables, on_progress=on_progress)
        assert not store.incomplete_keys
    return [dict(table) for table in tables], offsets[BROADCAST_SCOPE].clock


def list_log_keys(leader, settings):
    return leader.store.redis.keys(settings.key("state:redo-logs*"))


def test_restore_equals_one_checkpoint_while_leader_writes_between_pages(settings, leader):
    rows, clock = restore_shard(settings, 1, leader.write_random_checkpoint)
    assert clock > 4
    assert rows == leader.snapshots[clock]
    assert not list_log_keys(leader, settings)


def test_overlapping_restores_each_equal_one_checkpoint(settings, leader):
    results = []

    def write_and_restore_once():
        leader.write_random_checkpoint()
        if len(leader.snapshots) == 4:
            results.append(restore_shard(settings, 2, leader.write_random_checkpoint))

    results.append(restore_shard(settings, 1, write_and_restore_once))
    assert [rows == leader.snapshots[clock] for rows, clock in results] == [True, True]


def test_checkpoint_is_logged_if_a_restore_begins_just_before_its_transaction(settings, leader, monkeypatch):
    execute_transaction = PackedConnection.execute_transaction
    log_key = settings.key("state:redo-logs:late")

    def open_log_and_execute(connection, commands):
        monkeypatch.undo()
        leader.store.redis.rpush(log_key, "")
        leader.store.redis.sadd(settings.key("state:redo-logs"), log_key)
        return execute_transaction(connection, commands)

    monkeypatch.setattr(PackedConnection, "execute_transaction", open_log_and_execute)
    leader.write_random_checkpoint()
    assert leader.store.redis.llen(log_key) == 2
    assert restore_shard(settings, 1, lambda: None) == (leader.snapshots[1], 1)


@pytest.mark.parametrize("pattern", ["state:redo-logs", "state:redo-logs:*"])
def test_restore_fails_if_its_log_is_lost(settings, leader, pattern):
    def delete_keys_and_write():
        leader.store.redis.delete(*leader.store.redis.keys(settings.key(pattern)))
        leader.write_random_checkpoint()

    with pytest.raises(RedisUnavailable, match="expired or was evicted"):
        restore_shard(settings, 1, delete_keys_and_write)


def test_log_of_killed_worker_expires_and_is_unregistered(settings, leader):
    with pytest.raises(ZeroDivisionError):
        restore_shard(settings, 1, lambda: 1 / 0)
    (log_key,) = leader.store.redis.smembers(settings.key("state:redo-logs"))
    assert leader.store.redis.ttl(log_key) > 0
    leader.store.redis.delete(log_key)
    leader.write_random_checkpoint()
    assert not list_log_keys(leader, settings)


def test_restore_fails_if_its_shard_is_fenced_between_pages(settings, leader):
    with closing(RedisCheckpointStore(settings)) as other_store, pytest.raises(WorkerFenced):
        restore_shard(settings, 1, lambda: other_store.fence_shards([1]))


def test_pages_of_large_rows_are_bounded_in_bytes(settings, leader, monkeypatch):
    leader.write_random_checkpoint(KEY_COUNT, row_size=4000)
    execute_commands = PackedConnection.execute_commands
    page_sizes = []

    def record_page_sizes(connection, commands):
        commands = list(commands)
        replies = execute_commands(connection, commands)
        if commands[0][0] == "HSCAN":
            page_sizes.extend(sum(map(len, rows)) for _, rows in replies)
        return replies

    monkeypatch.setattr(PackedConnection, "execute_commands", record_page_sizes)
    assert restore_shard(settings, 1, lambda: None) == (leader.snapshots[1], 1)
    assert sum(page_sizes) > 30e6
    assert max(page_sizes) < 1e6
