"""Builds a stream task's engine from the rows that the worker has retained and those that it must load."""

import gc
import logging
from collections.abc import Callable
from contextlib import closing, suppress

from curbcast.features.state.table import BROADCAST_SCOPE
from curbcast.streams.checkpoint.contents import CheckpointOffsets
from curbcast.streams.checkpoint.liveness import list_running_workers
from curbcast.streams.checkpoint.offset_tracker import OffsetTracker
from curbcast.streams.checkpoint.redis_client import RedisUnavailable, translate_redis_errors
from curbcast.streams.checkpoint.redis_store import RedisCheckpointStore, WorkerFenced
from curbcast.streams.checkpoint.retained_state import RetainedState, load_replica
from curbcast.streams.checkpoint.state_loss import KeysLost, schedule_key_rewrites
from curbcast.streams.engine import Engine
from curbcast.streams.source.input_batch import ReadPosition
from curbcast.streams.worker.context import WorkerContext

log = logging.getLogger("curbcast.worker")


def restore_engine(
    engine: Engine,
    store: RedisCheckpointStore,
    retained_state: RetainedState | None = None,
    on_progress: Callable[[], object] = lambda: None,
) -> dict[int, CheckpointOffsets]:
    """Fence the shards of the new `engine` in `store`, fill its tables, and return their offsets by scope.

    Only the rows that `retained_state` lacks are loaded, and `on_progress` is called after each page of them.
    Raises `WorkerFenced`, `KeysLost` or `RedisUnavailable`.
    """
    context = engine.context
    shards = sorted(context.ownership.shards)
    version = store.fence_shards(shards)
    retained_scopes = retained_state.transfer_rows(context.tables, version) if retained_state else set()
    # Free the previous task's state before any is loaded.
    gc.collect()
    stored_offsets = store.restore_tables(context.tables.values(), retained_scopes, on_progress)
    if lost_keys := schedule_key_rewrites(context.settings, engine, store.incomplete_keys):
        raise KeysLost(lost_keys)
    if retained_state and BROADCAST_SCOPE in retained_scopes:
        stored_offsets[BROADCAST_SCOPE] = retained_state.replica_offsets
        loaded_shards = [shard for shard in shards if shard not in retained_scopes]
        log.info("kept the broadcast state; loaded shards: %s", ", ".join(map(str, loaded_shards)) or "none")
    engine.finish_restore(stored_offsets[BROADCAST_SCOPE].clock)
    # The state is long-lived, so later collections need not scan it.
    gc.freeze()
    return stored_offsets


def retain_engine_state(
    engine: Engine, store: RedisCheckpointStore, offset_tracker: OffsetTracker, read_position: ReadPosition
) -> RetainedState:
    """Return the state of `engine`, whose final checkpoint, at `read_position`, was just written through `store`."""
    context = engine.context
    return RetainedState(
        tables=context.tables,
        shards=sorted(context.ownership.shards),
        version=store.get_state_version(),
        replica_offsets=offset_tracker.build_replica_offsets(read_position, context.watermark_ms),
    )


def preload_replica(context: WorkerContext) -> RetainedState | None:
    """Load the broadcast state if other workers are running, so that no shard waits for it once this one has joined.

    Blocks. Returns None after any failure, which the first stream task then meets and handles.
    """
    settings = context.settings
    with closing(RedisCheckpointStore(settings)) as store, suppress(RedisUnavailable, WorkerFenced):
        with translate_redis_errors(settings):
            if not any(worker.owns_city for worker in list_running_workers(settings, store.redis)):
                return None
        engine = Engine(settings)
        engine.register_disabled_tasks()
        return load_replica(engine.context.tables, store, context.stats.record_progress)
    return None
