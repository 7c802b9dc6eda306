"""`curbcast recover`: makes the state usable again, once an operator has accepted a loss in Kafka or Redis."""

from collections.abc import Mapping
from contextlib import closing

import msgspec

from curbcast.schemas.errors import CurbcastError
from curbcast.schemas.internal import CONTROL_TOPIC, PING_RELAY_TOPIC
from curbcast.schemas.settings import Settings
from curbcast.streams.checkpoint.contents import CheckpointOffsets
from curbcast.streams.checkpoint.liveness import list_running_workers, wait_for_workers_to_exit
from curbcast.streams.checkpoint.log_truncation import realign_offsets
from curbcast.streams.checkpoint.migrations import migrate_state
from curbcast.streams.checkpoint.offset_tracker import SHARDED_TOPIC_KINDS
from curbcast.streams.checkpoint.redis_client import translate_redis_errors
from curbcast.streams.checkpoint.redis_store import STATE_FORMAT_VERSION, RedisCheckpointStore, read_checkpoint_offsets
from curbcast.streams.checkpoint.state_deletion import delete_state, finish_state_deletion
from curbcast.streams.checkpoint.state_loss import find_lost_keys, format_key_list
from curbcast.streams.checkpoint.state_metadata import (
    StateMetadata,
    StoredTopicMetadata,
    build_immutable_metadata,
    check_immutable_metadata,
    check_settings,
    fetch_offset_bounds,
    get_optional_topics,
    get_source_topic_kinds,
    read_state_metadata,
)
from curbcast.streams.checkpoint.worker_settings import format_task_names, list_outdated_tasks
from curbcast.streams.kafka.clients import make_admin_client, make_consumer
from curbcast.streams.kafka.topics import describe_existing_topics, ensure_worker_topics


def recover_state(settings: Settings, rebuild: bool) -> list[str]:
    """Make the state consistent with the source topics, and return one message for each action taken.

    If `rebuild` is True, every key of the prefix is deleted first, so that workers rebuild the state from Kafka.
    """
    topic_kinds = get_source_topic_kinds(settings)
    ensure_worker_topics(settings, topic_kinds)
    topics = describe_existing_topics(make_admin_client(settings), topic_kinds, get_optional_topics(settings))
    topic_kinds = {topic: topic_kinds[topic] for topic in topics}
    with closing(make_consumer(settings)) as consumer:
        bounds = {name: fetch_offset_bounds(consumer, name, topic.partition_count) for name, topic in topics.items()}
    with closing(RedisCheckpointStore(settings)) as store, translate_redis_errors(settings):
        if rebuild:
            _delete_unused_state(settings, store)
        finish_state_deletion(settings, store)
        check_settings(settings, read_state_metadata(settings, store))
        is_migrated = migrate_state(settings, store)
        accepted_losses = _accept_lost_keys(settings, store) + _accept_outdated_tasks(settings, store)
        stored_metadata = read_state_metadata(settings, store)
        offsets_by_scope = read_checkpoint_offsets(store)
        immutable = build_immutable_metadata(settings, topics[settings.topic(PING_RELAY_TOPIC)].partition_count)
        check_immutable_metadata(stored_metadata, immutable)
        metadata = immutable | stored_metadata
        messages = [] if stored_metadata else ["Workers will build the state from all that Kafka holds."]
        stored_topics = {}
        for name, topic in topics.items():
            field = f"topic:{name}"
            stored_topic = msgspec.json.decode(stored_metadata.get(field, "null"), type=StoredTopicMetadata | None)
            if stored_topic is None or stored_topic.id != topic.id:
                if stored_topic:
                    messages.append(f"{name} is a new topic, and will be read from its beginning.")
                stored_topic = StoredTopicMetadata(topic.id, [low for low, _ in bounds[name]])
                _drop_topic_offsets(name, offsets_by_scope)
            elif topic_kinds[name] != CONTROL_TOPIC:
                messages += _skip_deleted_records(name, topic_kinds[name], stored_topic, bounds[name], offsets_by_scope)
            metadata[field] = msgspec.json.encode(stored_topic).decode()
            stored_topics[name] = stored_topic
        state_metadata = StateMetadata(int(metadata["shards"]), topics, stored_topics)
        truncations = realign_offsets(settings, state_metadata, topic_kinds, offsets_by_scope)
        messages += [truncation.describe() for truncation in truncations]
        if messages:
            _write_recovered_state(settings, store, stored_metadata, metadata, offsets_by_scope)
    if is_migrated:
        messages.insert(0, f"Migrated the state in Redis to format version {STATE_FORMAT_VERSION}.")
    return accepted_losses + messages


def _drop_topic_offsets(topic: str, offsets_by_scope: Mapping[int, CheckpointOffsets]) -> None:
    for scope in offsets_by_scope.values():
        for name in [name for name in scope.offsets if name.startswith(f"{topic}/")]:
            del scope.offsets[name]
            scope.fingerprints.pop(name, None)


def _skip_deleted_records(
    topic: str,
    kind: str,
    stored_topic: StoredTopicMetadata,
    bounds: list[tuple[int, int]],
    offsets_by_scope: Mapping[int, CheckpointOffsets],
) -> list[str]:
    """Move each offset that precedes `bounds` to its partition's first offset, and return a message for each."""
    messages = []
    stored_topic.origins += [0] * (len(bounds) - len(stored_topic.origins))
    for partition, (low, _) in enumerate(bounds):
        name = f"{topic}/{partition}"
        scopes = [scope for scope in offsets_by_scope.values() if name in scope.offsets]
        offsets = [scope.offsets[name] for scope in scopes]
        # Every scope reads a broadcast partition, from its start offset if it has no offset of its own.
        if not scopes or (kind not in SHARDED_TOPIC_KINDS and len(scopes) < len(offsets_by_scope)):
            offsets.append(stored_topic.origins[partition])
        min_offset = min(offsets)
        if 0 <= min_offset < low:
            lost_count = low - min_offset
            messages.append(f"{topic} partition {partition}: {lost_count:,} unread records are gone, and skipped.")
            stored_topic.origins[partition] = low
            for scope in scopes:
                scope.offsets[name] = max(low, scope.offsets[name])
    return messages


def _write_recovered_state(
    settings: Settings,
    store: RedisCheckpointStore,
    expected_metadata: Mapping[str, str],
    metadata: Mapping[str, str],
    offsets_by_scope: Mapping[int, CheckpointOffsets],
) -> None:
    with store.redis.pipeline() as transaction:
        transaction.watch(store.metadata_key)
        if read_state_metadata(settings, store) != expected_metadata:
            raise CurbcastError(f"another process changed {store.metadata_key}: run `curbcast recover` again")
        transaction.multi()
        store.queue_legacy_guard(transaction)
        # Fence running workers, so that they restore these offsets instead of overwriting them.
        transaction.delete(*map(store.get_fence_key, range(int(metadata["shards"]))))
        for field, value in metadata.items():
            transaction.hset(store.metadata_key, field, value)
        for scope, offsets in offsets_by_scope.items():
            transaction.hset(store.offsets_key, str(scope), msgspec.json.encode(offsets))
        transaction.execute()


def _delete_unused_state(settings: Settings, store: RedisCheckpointStore) -> None:
    if not wait_for_workers_to_exit(settings, store):
        worker_ids = ", ".join(heartbeat.worker for heartbeat in list_running_workers(settings, store.redis))
        raise CurbcastError(f"stop the workers before a rebuild: {worker_ids or 'one is writing checkpoints'}")
    delete_state(settings, store)
    store.redis.unlink(settings.key("workers"))


def _accept_lost_keys(settings: Settings, store: RedisCheckpointStore) -> list[str]:
    """Delete the state if a part of its checkpoint is lost, or accept the loss of online store keys alone."""
    lost_keys = find_lost_keys(settings, store)
    if not lost_keys:
        return []
    if any(key.startswith(settings.key("state:")) for key in lost_keys):
        _delete_unused_state(settings, store)
        return [f"Redis had lost all or part of {format_key_list(lost_keys)}, so the state is deleted."]
    store.redis.execute_command(*store.hash_sizes.build_record_command(lost_keys))
    return [f"Redis has lost all or part of {format_key_list(lost_keys)}. Workers continue without that."]


def _accept_outdated_tasks(settings: Settings, store: RedisCheckpointStore) -> list[str]:
    """Let workers enable the models in `settings.predict` again, although their state has missed events."""
    metadata = read_state_metadata(settings, store)
    task_names = list_outdated_tasks(settings, store, metadata)
    if not task_names or not wait_for_workers_to_exit(settings, store):
        return []
    store.redis.hset(store.metadata_key, "predict", format_task_names([*metadata["predict"].split(","), *task_names]))
    return [f"{name} can run again. Its state lacks the events from while it was disabled." for name in task_names]
