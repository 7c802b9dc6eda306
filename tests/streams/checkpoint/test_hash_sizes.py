"""Detection of evicted hashes and the deletion of a state, on a real Redis and without workers."""

import random
import threading
from contextlib import closing

import pytest

from curbcast.features.state.online_store_updates import OnlineStoreUpdates
from curbcast.features.state.table import BROADCAST_SCOPE, StateTable
from curbcast.schemas.settings import Settings
from curbcast.streams.checkpoint import liveness
from curbcast.streams.checkpoint.contents import Checkpoint, CheckpointOffsets
from curbcast.streams.checkpoint.redis_store import DELETING_FIELD, RedisCheckpointStore, WorkerFenced
from curbcast.streams.checkpoint.state_deletion import delete_state, finish_state_deletion
from curbcast.streams.checkpoint.state_metadata import build_immutable_metadata

SHARDS = [0, 1]


@pytest.fixture
def settings(redis_url, prefix):
    return Settings(redis=redis_url, prefix=prefix)


@pytest.fixture
def store(settings):
    with closing(RedisCheckpointStore(settings)) as store:
        store.redis.hset(store.metadata_key, mapping=build_immutable_metadata(settings, len(SHARDS)))
        store.fence_and_restore(SHARDS, [])
        yield store


def write_random_checkpoint(store, rng, scopes=(BROADCAST_SCOPE, *SHARDS)):
    """Write and delete random fields, among 20, of a table and of an online store hash."""

    def choose_fields():
        return [str(index) for index in rng.sample(range(20), rng.randrange(1, 6))]

    updates = OnlineStoreUpdates()
    updates.deleted_hash_fields["od:0"] = choose_fields()
    updates.hash_fields["od:0"] = dict.fromkeys(choose_fields(), 1)
    updates.hash_fields["od:1"] = dict.fromkeys(choose_fields(), 1)
    updates.deleted_keys += rng.choice([[], ["od:1"]])
    checkpoint = Checkpoint(updates, {scope: CheckpointOffsets() for scope in scopes})
    checkpoint.removed_keys[BROADCAST_SCOPE, "example"] = choose_fields()
    checkpoint.changed_rows[BROADCAST_SCOPE, "example"] = [part for key in choose_fields() for part in (key, b"\1")]
    store.write_checkpoint(checkpoint)


def restore_incomplete_keys(settings):
    with closing(RedisCheckpointStore(settings)) as store:
        store.fence_and_restore(SHARDS, [StateTable("example", int)])
        return [key.removeprefix(settings.key("")) for key in store.incomplete_keys]


@pytest.mark.parametrize("later_checkpoint_count", [0, 30])
@pytest.mark.parametrize("lost_key", [None, "state:city:example", "od:0", "state:sizes"])
def test_lost_hash_is_detected_even_if_written_again(settings, store, lost_key, later_checkpoint_count):
    rng = random.Random(1)
    for _ in range(30):
        write_random_checkpoint(store, rng)
        assert not store.incomplete_keys
    if lost_key:
        assert store.redis.delete(settings.key(lost_key))
    for _ in range(later_checkpoint_count):
        write_random_checkpoint(store, rng)
    incomplete_keys = restore_incomplete_keys(settings)
    if lost_key == "state:sizes":
        assert incomplete_keys
    else:
        assert incomplete_keys == ([lost_key] if lost_key else [])


@pytest.mark.parametrize(("rewritten_scopes", "expected"), [([1], ["state:offsets"]), ([BROADCAST_SCOPE, 0, 1], [])])
def test_lost_offsets_are_detected_unless_every_scope_is_rewritten(settings, store, rewritten_scopes, expected):
    write_random_checkpoint(store, random.Random(1))
    store.redis.delete(store.offsets_key)
    write_random_checkpoint(store, random.Random(2), rewritten_scopes)
    assert restore_incomplete_keys(settings) == expected


def test_interrupted_deletion_blocks_restores_until_finished(settings, store):
    write_random_checkpoint(store, random.Random(1))
    store.redis.hset(store.metadata_key, DELETING_FIELD, "interrupted")
    with pytest.raises(WorkerFenced):
        restore_incomplete_keys(settings)
    finish_state_deletion(settings, store)
    with pytest.raises(WorkerFenced):
        write_random_checkpoint(store, random.Random(2))
    assert not store.redis.keys(settings.key("*"))


def test_slow_deletion_spares_the_next_state(settings, store, monkeypatch):
    write_random_checkpoint(store, random.Random(1))
    scan_keys = store.redis.scan_iter

    def scan_then_replace_state(*arguments, **options):
        keys = list(scan_keys(*arguments, **options))
        with closing(RedisCheckpointStore(settings)) as other_store:
            finish_state_deletion(settings, other_store)
            other_store.redis.hset(store.metadata_key, mapping=build_immutable_metadata(settings, len(SHARDS)))
            other_store.fence_and_restore(SHARDS, [])
        return keys

    monkeypatch.setattr(store.redis, "scan_iter", scan_then_replace_state)
    delete_state(settings, store)
    assert store.read_fencing_tokens()


def test_checkpoints_without_heartbeat_count_as_running_worker(settings, store, monkeypatch):
    with closing(RedisCheckpointStore(settings)) as observer:
        timer = threading.Timer(0.3, write_random_checkpoint, (store, random.Random(1)))
        timer.start()
        assert liveness.has_running_workers(settings, observer)
        timer.join()
        monkeypatch.setattr(liveness, "_FENCE_OBSERVATION_S", 0.2)
        assert not liveness.has_running_workers(settings, observer)
