"""Erases couriers from Redis and from running workers. The erasure survives restarts and replays."""

import time
from collections.abc import Iterable
from contextlib import closing
from typing import NamedTuple, cast

import msgspec

from curbcast.features.fleet.online_keys import FleetKeyRenderer
from curbcast.features.listeners import OnlineStoreListener
from curbcast.features.state.online_store_updates import OnlineStoreUpdates
from curbcast.features.state.table import BROADCAST_SCOPE
from curbcast.features.views.catalog import DEFINITIONS_KEY, DEFINITIONS_TABLE, VIEWS_OPERATOR_NAME, ViewCatalog
from curbcast.models.registry import TASK_SPECS
from curbcast.schemas.erasure import format_topic_key
from curbcast.schemas.errors import CurbcastError
from curbcast.schemas.internal import CONTROL_TOPIC, PING_RELAY_TOPIC, ErasureRequest
from curbcast.schemas.settings import Settings
from curbcast.streams.checkpoint.contents import Checkpoint
from curbcast.streams.checkpoint.liveness import has_running_workers, list_running_workers
from curbcast.streams.checkpoint.migrations import migrate_state
from curbcast.streams.checkpoint.redis_client import RedisUnavailable, translate_redis_errors
from curbcast.streams.checkpoint.redis_store import (
    STATE_FORMAT_VERSION,
    RedisCheckpointStore,
    WorkerFenced,
    read_checkpoint_offsets,
)
from curbcast.streams.checkpoint.state_loss import is_metadata_lost
from curbcast.streams.checkpoint.state_metadata import (
    fetch_offset_bounds,
    get_format_version,
    get_source_topic_kinds,
    read_state_metadata,
)
from curbcast.streams.engine import Engine
from curbcast.streams.kafka.clients import fetch_cluster_metadata, make_admin_client, make_consumer
from curbcast.streams.kafka.control_topic import send_control_records
from curbcast.streams.kafka.partition_log import make_random_access_consumer, open_partition_logs
from curbcast.streams.kafka.partitioning import build_shard_ownership
from curbcast.streams.kafka.topics import describe_topics
from curbcast.streams.source.wall_clock import get_wall_clock_ms

_WORKER_TIMEOUT_S = 20
_POLL_INTERVAL_S = 0.05
_FORMAT_1_TASKS_WITH_COURIER_DATA = {"pickup-eta", "trip-eta", "parking"}


class _LogEnds(NamedTuple):
    """The values of `ErasureRequest.end_offsets` and `ErasureRequest.leader_epochs`."""

    offsets: dict[str, list[int]]
    leader_epochs: dict[str, list[int]]


def erase_couriers(settings: Settings, courier_ids: list[str]) -> None:
    """Record an erasure of `courier_ids` in the control topic, and block until Redis holds no state of them.

    Running workers apply the erasure. If there are none, or they time out, it is applied to the stored state here.
    """
    with closing(RedisCheckpointStore(settings)) as store, translate_redis_errors(settings):
        store.redis.ping()
        topics = _list_source_topics(settings, store)
        relay_topics = [settings.topic(PING_RELAY_TOPIC)]
        log_ends = _fetch_log_ends(settings, topics)
        _record_and_apply_erasures(settings, store, courier_ids, log_ends)
        if not _fetch_log_ends(settings, relay_topics).offsets.items() <= log_ends.offsets.items():
            # A worker may have relayed a courier's ping past `log_ends` before it read the erasure.
            _record_and_apply_erasures(settings, store, courier_ids, _fetch_log_ends(settings, topics))


def _list_source_topics(settings: Settings, store: RedisCheckpointStore) -> set[str]:
    """Return the topics that workers read under `settings` or under the stored state's mapping, which may differ."""
    metadata = read_state_metadata(settings, store)
    stored_topics = {field.removeprefix("topic:") for field in metadata if field.startswith("topic:")}
    return stored_topics | get_source_topic_kinds(settings).keys()


def _fetch_log_ends(settings: Settings, topics: Iterable[str]) -> _LogEnds:
    """Return where each partition ends, for those of `topics` that exist."""
    log_ends = _LogEnds({}, {})
    existing_topics = fetch_cluster_metadata(settings).topics.keys() & topics
    if not existing_topics:
        return log_ends
    with closing(make_random_access_consumer(settings)) as consumer:
        for topic, info in describe_topics(make_admin_client(settings), existing_topics).items():
            logs = open_partition_logs(consumer, [(topic, partition) for partition in range(info.partition_count)])
            topic_key = format_topic_key(topic, info.id)
            log_ends.offsets[topic_key] = [log.end_offset for log in logs]
            log_ends.leader_epochs[topic_key] = [log.read_last_epoch() for log in logs]
    return log_ends


def _record_and_apply_erasures(
    settings: Settings, store: RedisCheckpointStore, courier_ids: list[str], log_ends: _LogEnds
) -> None:
    erasures = [ErasureRequest(courier_id, get_wall_clock_ms(), *log_ends) for courier_id in courier_ids]
    send_control_records(settings, erasures)
    metadata = read_state_metadata(settings, store)
    if not metadata:
        if is_metadata_lost(settings, store):
            raise CurbcastError(
                f"the erasure is recorded, but cannot be confirmed, since Redis has lost {store.metadata_key}. Stop "
                "the workers and run `curbcast recover`, which deletes the state for a rebuild"
            )
        return
    if _wait_for_workers(settings, store):
        _check_older_workers_ran_all_tasks(settings, store)
    else:
        _migrate_unless_in_use(settings, store)
        settings_without_zones = msgspec.structs.replace(settings, zones=None)
        _erase_stored_state(settings_without_zones, store, int(metadata["shards"]), erasures)


def _check_older_workers_ran_all_tasks(settings: Settings, store: RedisCheckpointStore) -> None:
    """Raise if workers on state format 1 applied the erasure with a narrow `predict`: they skip other tasks' tables."""
    if get_format_version(read_state_metadata(settings, store)) > 1:
        return
    workers = list_running_workers(settings, store.redis)
    if any(not worker.models.keys() >= _FORMAT_1_TASKS_WITH_COURIER_DATA for worker in workers):
        raise CurbcastError(
            "the erasure is recorded, but workers of release 0.1.0 do not erase the state of models that their "
            "`predict` omits. Upgrade or stop them, and run this again"
        )


def _migrate_unless_in_use(settings: Settings, store: RedisCheckpointStore) -> None:
    """Migrate, since only the current format can be erased here. Raise if that would stop older workers."""
    version = get_format_version(read_state_metadata(settings, store))
    if version < STATE_FORMAT_VERSION and has_running_workers(settings, store):
        raise CurbcastError(
            f"the erasure is recorded, but the workers on state format version {version} have not applied it within "
            f"{_WORKER_TIMEOUT_S} s. Run this again once they have caught up, or after upgrading them"
        )
    migrate_state(settings, store)


def _wait_for_workers(settings: Settings, store: RedisCheckpointStore) -> bool:
    """Return whether running workers checkpoint past the end of the control topic before the timeout."""
    topic = settings.topic(CONTROL_TOPIC)
    deadline_s = time.monotonic() + _WORKER_TIMEOUT_S
    partition_count = len(fetch_cluster_metadata(settings).topics[topic].partitions)
    with closing(make_consumer(settings)) as consumer:
        bounds = fetch_offset_bounds(consumer, topic, partition_count)
    end_offsets = {f"{topic}/{partition}": end_offset for partition, (_, end_offset) in enumerate(bounds)}
    while has_running_workers(settings, store) and time.monotonic() < deadline_s:
        checkpoints = read_checkpoint_offsets(store).values()
        if checkpoints and all(
            checkpoint.offsets.get(partition_key, 0) >= end_offset
            for checkpoint in checkpoints
            for partition_key, end_offset in end_offsets.items()
        ):
            return True
        time.sleep(_POLL_INTERVAL_S)
    return False


def _use_stored_features(settings: Settings, store: RedisCheckpointStore) -> Settings:
    """Return `settings` with the features file of the state in `store`. An engine deletes the views that it lacks."""
    row = cast(
        "bytes | None", store.redis.hget(store.get_table_key(BROADCAST_SCOPE, DEFINITIONS_TABLE), DEFINITIONS_KEY)
    )
    text = None if row is None else msgspec.msgpack.decode(row, type=str)
    return msgspec.structs.replace(settings, features=text and "the stored features file", features_text=text)


def _erase_stored_state(
    settings: Settings, store: RedisCheckpointStore, shard_count: int, erasures: list[ErasureRequest]
) -> None:
    """Apply `erasures` as a worker would, without advancing offsets. A running worker is fenced, and reloads."""
    shards = list(range(shard_count))
    engine = Engine(_use_stored_features(settings, store), build_shard_ownership(shards, shard_count), TASK_SPECS)
    updates = OnlineStoreUpdates()
    try:
        checkpoint = Checkpoint(updates, store.fence_and_restore(shards, engine.context.tables.values()))
        engine.context.watermark_ms = checkpoint.offsets_by_scope[BROADCAST_SCOPE].clock
        engine.context.get_operator(ViewCatalog).on_restore()
        engine.prepare_erasures(erasures)
        for erasure in erasures:
            engine.erase_courier(erasure, is_already_applied=False)
        FleetKeyRenderer(engine.context).collect_updates(updates, include_positions=False)
        if isinstance(views := engine.context.topology.get_listener(VIEWS_OPERATOR_NAME), OnlineStoreListener):
            views.collect_updates(updates)
        checkpoint.collect_table_changes(engine.context.tables.values())
        store.write_checkpoint(checkpoint)
    except WorkerFenced:
        raise RedisUnavailable(
            "a worker started during the erasure and will apply it; run this again to confirm"
        ) from None
