"""Migrates the state in Redis to `STATE_FORMAT_VERSION`, as a sequence of small transactions.

The first transaction stores the new `format_version` and `MIGRATING_FIELD` in the metadata hash, and deletes the
fences: from then on no worker can restore or write. Each step's last transaction adds its journal entry to that hash.
A final one removes `MIGRATING_FIELD`. Every transaction is derived from what Redis holds, under WATCH on that hash, so
there is no lock: any number of processes can run a migration together, and any of them can be killed.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol, cast

import redis
from redis.client import Pipeline
from redis.typing import EncodableT, FieldT

from curbcast.features.state.online_store_updates import HASHES_REWRITTEN_ON_RESTORE
from curbcast.features.state.table import BROADCAST_SCOPE
from curbcast.schemas.errors import CurbcastError
from curbcast.schemas.settings import Settings
from curbcast.streams.checkpoint.format_2.pending_predictions import convert_pending_predictions
from curbcast.streams.checkpoint.format_2.pickup_state import convert_motion, convert_pickup_statistics
from curbcast.streams.checkpoint.format_2.ping_state import (
    convert_position,
    convert_speed_sample_start,
    convert_trajectory,
)
from curbcast.streams.checkpoint.format_2.trip_slowdowns import convert_slowdown_sums
from curbcast.streams.checkpoint.redis_client import translate_redis_errors
from curbcast.streams.checkpoint.redis_store import MIGRATING_FIELD, RedisCheckpointStore
from curbcast.streams.checkpoint.state_metadata import (
    check_format_version,
    get_format_version,
    needs_migration,
    read_state_metadata,
)

log = logging.getLogger("curbcast.worker")

_SCAN_COUNT = 5000


class MigrationFailed(CurbcastError):
    """A stored row cannot be converted. The migration can be resumed, and no row is lost."""


@dataclass
class MigrationContext:
    settings: Settings
    store: RedisCheckpointStore
    shard_count: int
    # Only a hint, and never stored: a restart of Redis invalidates HSCAN cursors.
    scan_cursor: int = 0

    def delete_fences(self, transaction: Pipeline) -> None:
        transaction.delete(*map(self.store.get_fence_key, range(self.shard_count)))


class MigrationStep(Protocol):
    @property
    def name(self) -> str:
        """The step's journal entry. Unique within its migration."""

    def queue_writes(self, context: MigrationContext, transaction: Pipeline) -> bool:
        """Read through `transaction`, call its `multi()`, and queue a bounded number of writes.

        Return True if those writes complete the step; otherwise it is called again. The writes may be discarded.
        """


class MoveOffsets:
    """Moves the offsets to `offsets_key`, and leaves the guard that stops release 0.1.0 from restoring the state."""

    name = "move-offsets"

    def queue_writes(self, context: MigrationContext, transaction: Pipeline) -> bool:
        store = context.store
        transaction.watch(store.legacy_progress_key)
        has_offsets = transaction.exists(store.legacy_progress_key)
        transaction.multi()
        if has_offsets:
            transaction.rename(store.legacy_progress_key, store.offsets_key)
        store.queue_legacy_guard(transaction)
        # Until this transaction, a 0.1.0 worker that was already past its format check could set its fences again.
        context.delete_fences(transaction)
        return True


@dataclass(frozen=True)
class RewriteRows:
    """Replaces each row of `table`, in every scope, with `convert(key, row)`; a result of None deletes the row.

    `convert` must be pure. Rows move to a staging key in pages of about `page_size`, so memory use does not double.
    The staging keys replace the table in the transaction that writes the journal entry.
    """

    name: str
    table: str
    convert: Callable[[str, bytes], bytes | None]
    page_size: int = 256

    def queue_writes(self, context: MigrationContext, transaction: Pipeline) -> bool:
        table_keys = [
            context.store.get_table_key(scope, self.table) for scope in (BROADCAST_SCOPE, *range(context.shard_count))
        ]
        if table_key := next(filter(transaction.exists, table_keys), None):
            self._queue_page(context, transaction, table_key)
            return False
        staged_keys = [key for key in table_keys if transaction.exists(_get_staging_key(key))]
        transaction.multi()
        for key in staged_keys:
            transaction.rename(_get_staging_key(key), key)
        return True

    def _queue_page(self, context: MigrationContext, transaction: Pipeline, table_key: str) -> None:
        page = transaction.hscan(table_key, context.scan_cursor, count=self.page_size)
        context.scan_cursor, rows = cast(tuple[int, dict[bytes, bytes]], page)
        converted_rows: dict[FieldT, EncodableT] = {}
        for key, row in rows.items():
            try:
                converted_row = self.convert(key.decode(), row)
            except Exception as error:
                raise MigrationFailed(
                    f"migration step {self.name} cannot convert row {key.decode()!r} of {table_key}: {error!r}. "
                    "Restore Redis from a backup, or run `curbcast recover --rebuild`"
                ) from error
            if converted_row is not None:
                converted_rows[key] = converted_row
        transaction.multi()
        if converted_rows:
            transaction.hset(_get_staging_key(table_key), mapping=converted_rows)
        if rows:
            transaction.hdel(table_key, *rows)


class RecordHashSizes:
    """Ends every migration: format 1 has no sizes, and other steps do not maintain them."""

    name = "record-hash-sizes"

    def queue_writes(self, context: MigrationContext, transaction: Pipeline) -> bool:
        store = context.store
        untracked_keys = {store.metadata_key, store.hash_sizes.key}
        untracked_keys.update(map(context.settings.key, ("workers", *HASHES_REWRITTEN_ON_RESTORE)))
        hash_keys = transaction.scan_iter(context.settings.key("*"), count=_SCAN_COUNT, _type="hash")
        keys = {key.decode() for key in hash_keys} - untracked_keys
        transaction.multi()
        transaction.unlink(store.hash_sizes.key)
        transaction.execute_command(*store.hash_sizes.build_record_command(keys))
        return True


# The steps that produce each format version from the previous one, in order. Never change a released version's steps.
MIGRATIONS: Mapping[int, Sequence[MigrationStep]] = {
    2: (
        MoveOffsets(),
        RewriteRows("pack-pending-pickup-etas", "pickup-eta-waiting", convert_pending_predictions),
        RewriteRows(
            "pack-pending-trip-etas", "trip-eta-waiting", partial(convert_pending_predictions, has_updates=False)
        ),
        RewriteRows("pack-citywide-slowdowns", "traffic", convert_slowdown_sums),
        RewriteRows("pack-cell-slowdowns", "traffic-cells", convert_slowdown_sums),
        RewriteRows("pack-positions", "tracks", convert_position),
        RewriteRows("pack-speed-sample-starts", "speed-anchors", convert_speed_sample_start),
        RewriteRows("pack-trajectories", "parking-trails", convert_trajectory),
        RewriteRows("pack-courier-motions", "pickup-paces", convert_motion),
        RewriteRows("pack-place-statistics", "pickup-places", convert_pickup_statistics),
        RewriteRows("pack-courier-statistics", "pickup-couriers", convert_pickup_statistics),
    ),
}


def migrate_state(
    settings: Settings, store: RedisCheckpointStore, on_progress: Callable[[], object] = lambda: None
) -> bool:
    """Block until the state has the current format. Returns False if it already had, or if there is no state.

    `on_progress` is called after each transaction. Raises `StateMismatch` if the state has a newer format.
    """
    context = None
    with translate_redis_errors(settings):
        while True:
            with store.redis.pipeline() as transaction:
                transaction.watch(store.metadata_key)
                metadata = read_state_metadata(settings, store)
                check_format_version(metadata)
                if not needs_migration(metadata):
                    return context is not None
                if context is None:
                    log.info("migrating the state in Redis to the current format")
                    context = MigrationContext(settings, store, int(metadata["shards"]))
                try:
                    _queue_next_transaction(context, metadata, transaction)
                    transaction.execute()
                except redis.WatchError:
                    pass  # Another process advanced the migration; continue from its result.
                except MigrationFailed:
                    # If another process completed the step meanwhile, the rows that were read are already converted.
                    if read_state_metadata(settings, store) == metadata:
                        raise
            on_progress()


def _queue_next_transaction(context: MigrationContext, metadata: Mapping[str, str], transaction: Pipeline) -> None:
    metadata_key = context.store.metadata_key
    version = get_format_version(metadata)
    if MIGRATING_FIELD not in metadata:
        transaction.multi()
        transaction.hset(metadata_key, mapping={"format_version": version + 1, MIGRATING_FIELD: 1})
        context.delete_fences(transaction)
        return
    for step in (*MIGRATIONS[version], RecordHashSizes()):
        journal_field = f"migrated:{version}:{step.name}"
        if journal_field not in metadata:
            if step.queue_writes(context, transaction):
                transaction.hset(metadata_key, journal_field, 1)
            return
    transaction.multi()
    transaction.hdel(metadata_key, MIGRATING_FIELD)


def _get_staging_key(table_key: str) -> str:
    return f"{table_key}:staging"
