"""Checkpoints in Redis: fences shards, restores their state, and writes state and offsets in one transaction."""

import secrets
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, cast

import msgspec
import redis
from redis.client import Pipeline

from curbcast.features.state.online_store_updates import HASHES_REWRITTEN_ON_RESTORE
from curbcast.features.state.table import BROADCAST_SCOPE, CheckpointedTable
from curbcast.schemas.settings import Settings
from curbcast.streams.checkpoint.contents import Checkpoint, CheckpointOffsets, StateVersion
from curbcast.streams.checkpoint.hash_scan import scan_hashes
from curbcast.streams.checkpoint.hash_sizes import HashSizes, decode_incomplete_keys
from curbcast.streams.checkpoint.online_store_commands import RedisCommand, build_online_store_commands, split_command
from curbcast.streams.checkpoint.packed_commands import PackedConnection, borrow_connection, pack_command
from curbcast.streams.checkpoint.redis_client import make_redis_client, translate_redis_errors
from curbcast.streams.checkpoint.redo_log import RedoLog, build_append_command

STATE_FORMAT_VERSION = 2
# A field of the metadata hash, present while the migration to its `format_version` is incomplete.
MIGRATING_FIELD = "migrating"
# A field of the metadata hash, present while the state is being deleted.
DELETING_FIELD = "deleting"

_encode_json = msgspec.json.Encoder().encode

# KEYS: the metadata hash, the state's id, then the fences.
# ARGV: the format version, the fencing token, then the fields that must be absent.
# Returns the state's id and the previous tokens. A state's id is the token of its first owner.
_SET_FENCES_IF_FORMAT_MATCHES = """
local metadata = redis.call('HMGET', KEYS[1], 'format_version', ARGV[3], ARGV[4])
if metadata[1] ~= ARGV[1] or metadata[2] or metadata[3] then return false end
local values = {redis.call('SET', KEYS[2], ARGV[2], 'NX', 'GET') or ARGV[2]}
for i = 3, #KEYS do table.insert(values, redis.call('SET', KEYS[i], ARGV[2], 'GET') or '') end
return values
"""
# KEYS: the fences. ARGV: the fencing token.
_DELETE_FENCES_IF_OWNED = """
for _, key in ipairs(KEYS) do
  if redis.call('GET', key) == ARGV[1] then redis.call('UNLINK', key) end
end
"""


class WorkerFenced(Exception):
    """Redis no longer holds this worker's fencing token: another worker owns a shard, or Redis lost data."""


class RedisCheckpointStore:
    """One owner's access to the state. Its fencing token is a random id plus the count of checkpoints written."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._key_prefix = settings.key("")
        self.redis = make_redis_client(settings)
        self.metadata_key = settings.key("state:layout")
        self.offsets_key = settings.key("state:offsets")
        # Holds the offsets in format 1, and the guard of `queue_legacy_guard` in later formats.
        self.legacy_progress_key = settings.key("state:progress")
        self.hash_sizes = HashSizes(settings.key("state:sizes"), self.offsets_key)
        self._state_id_key = settings.key("state:id")
        self._redo_logs_key = settings.key("state:redo-logs")
        # The hashes that the last restore found incomplete, or that the last checkpoint did among those that it wrote.
        self.incomplete_keys: list[str] = []
        # The fields of `offsets_key` after the last restore or checkpoint.
        self._encoded_offsets: Mapping[bytes, bytes] = {}
        self._shards: Sequence[int] = []
        self._fence_keys: list[str] = []
        self._state_id = b""
        # The token of shard 0 with which the rows of the last restore were stored, if that shard is not owned.
        self.restored_leader_token: bytes | None = None
        self._owner_id = secrets.token_hex(8)
        self._checkpoint_count = 0

    def get_fence_key(self, shard: int) -> str:
        return self._settings.key(f"state:fence:{shard}")

    def get_table_key(self, scope: int, name: str) -> str:
        return f"{self._key_prefix}state:{'city' if scope == BROADCAST_SCOPE else scope}:{name}"

    def queue_legacy_guard(self, transaction: Pipeline) -> None:
        """Make a restore by release 0.1.0 fail with WRONGTYPE: it reads this key as a hash, but not the version."""
        transaction.set(self.legacy_progress_key, "this state needs a curbcast newer than 0.1.0")

    def fence_and_restore(
        self, shards: Sequence[int], tables: Collection[CheckpointedTable]
    ) -> dict[int, CheckpointOffsets]:
        """Call `fence_shards` for `shards`, and then `restore_tables` for all their `tables`."""
        self.fence_shards(shards)
        return self.restore_tables(tables)

    def fence_shards(self, shards: Sequence[int]) -> StateVersion:
        """Fence the previous owners of `shards`, and return the version that those left.

        Raises `WorkerFenced`, with nothing written, unless the state exists and is entirely in `STATE_FORMAT_VERSION`.
        """
        self._shards = shards
        self._fence_keys = [self.get_fence_key(shard) for shard in shards]
        keys = (self.metadata_key, self._state_id_key, *self._fence_keys)
        arguments = (STATE_FORMAT_VERSION, self._build_fencing_token(0), MIGRATING_FIELD, DELETING_FIELD)
        with translate_redis_errors(self._settings):
            reply = self.redis.execute_command("EVAL", _SET_FENCES_IF_FORMAT_MATCHES, len(keys), *keys, *arguments)
        if reply is None:
            raise WorkerFenced
        self._state_id, *previous_tokens = reply
        return StateVersion(self._state_id, dict(zip(shards, previous_tokens, strict=True)))

    def restore_tables(
        self,
        tables: Collection[CheckpointedTable],
        skipped_scopes: Collection[int] = (),
        on_progress: Callable[[], object] = lambda: None,
    ) -> dict[int, CheckpointOffsets]:
        """Fill `tables` with the broadcast rows and those of the fenced shards, and return their offsets by scope.

        The rows of `skipped_scopes` are not loaded. `on_progress` is called after each page. If `incomplete_keys` is
        then not empty, `tables` may lack rows. Raises `WorkerFenced` if another worker has fenced a shard meanwhile.
        """
        scoped_tables = [
            (table, scope) for table in tables for scope in (self._shards if table.keyed else [BROADCAST_SCOPE])
        ]
        tables_by_key = {
            self.get_table_key(scope, table.name): table
            for table, scope in scoped_tables
            if scope not in skipped_scopes
        }
        final_commands: list[RedisCommand] = [
            ("MGET", self.get_fence_key(0), *self._fence_keys),
            ("HGETALL", self.offsets_key),
            self.hash_sizes.build_check_command(
                self.get_table_key(scope, table.name) for table, scope in scoped_tables
            ),
        ]
        has_concurrent_writer = 0 not in self._shards and BROADCAST_SCOPE not in skipped_scopes
        redo_log = RedoLog(self._redo_logs_key) if has_concurrent_writer else None
        with translate_redis_errors(self._settings), borrow_connection(self.redis) as connection:
            rows_by_key, replies = scan_hashes(connection, list(tables_by_key), final_commands, redo_log, on_progress)
        (self.restored_leader_token, *tokens), offset_fields, check_reply = replies
        self._check_fences(tokens)
        self._record_replies(check_reply, offset_fields)
        for key, table in tables_by_key.items():
            table.load_rows(_pop_rows(rows_by_key.pop(key)))
            on_progress()
        stored_offsets = self.decode_all_offsets()
        return {scope: stored_offsets.get(scope) or CheckpointOffsets() for scope in (BROADCAST_SCOPE, *self._shards)}

    def get_state_version(self) -> StateVersion:
        """Return the version of the fenced shards after the last checkpoint."""
        return StateVersion(
            self._state_id, dict.fromkeys(self._shards, self._build_fencing_token(self._checkpoint_count))
        )

    def decode_all_offsets(self) -> dict[int, CheckpointOffsets]:
        """Return the offsets of every scope, whoever owns it, as of the last restore or checkpoint."""
        return _decode_offsets(self._encoded_offsets)

    def find_incomplete_keys(self, tables: Iterable[CheckpointedTable], shard_count: int) -> list[str]:
        """Return what `incomplete_keys` would be after restoring all `shard_count` shards of `tables`."""
        scopes = (BROADCAST_SCOPE, *range(shard_count))
        table_keys = [self.get_table_key(scope, table.name) for table in tables for scope in scopes]
        return decode_incomplete_keys(self.redis.execute_command(*self.hash_sizes.build_check_command(table_keys)))

    def read_fencing_tokens(self) -> set[bytes]:
        """Return the tokens in the fences of all shards, whoever owns them."""
        shard_count = int(cast(bytes | None, self.redis.hget(self.metadata_key, "shards")) or 1)
        tokens = cast(list[bytes | None], self.redis.mget(map(self.get_fence_key, range(shard_count))))
        return {token for token in tokens if token}

    def release_fences(self) -> None:
        """Delete the fences that this store still holds, so that commands need not wait to see them change."""
        token = self._build_fencing_token(self._checkpoint_count)
        with suppress(redis.RedisError):
            self.redis.eval(_DELETE_FENCES_IF_OWNED, len(self._fence_keys), *self._fence_keys, token)

    def verify_ownership(self) -> None:
        """Raise `WorkerFenced` unless this store still owns its shards. Do not call it during a write."""
        with translate_redis_errors(self._settings):
            self._check_fences(self.redis.mget(self._fence_keys))

    def write_checkpoint(self, checkpoint: Checkpoint, yield_gil: Callable[[], object] = lambda: None) -> None:
        """Write `checkpoint` atomically. After any exception the outcome is unknown, and the state must be restored.

        `yield_gil` is called after each command is encoded, and may block while another thread needs the GIL.
        """
        packed_commands = []
        for command in self._build_commands(checkpoint):
            packed_commands.append(pack_command(command))
            yield_gil()
        with translate_redis_errors(self._settings), borrow_connection(self.redis) as connection:
            *_, check_reply, offset_fields = self._execute_if_owned(connection, checkpoint, packed_commands)
            if checkpoint.audited_keys:
                checkpoint.missing_keys = self._find_missing_keys(connection, checkpoint.audited_keys)
        self._checkpoint_count += 1
        self._record_replies(check_reply, offset_fields)

    def close(self) -> None:
        self.redis.close()

    def _execute_if_owned(
        self, connection: PackedConnection, checkpoint: Checkpoint, packed_commands: list[bytes]
    ) -> list[Any]:
        """Run the `packed_commands` of `checkpoint` atomically, and append its broadcast rows to every redo log."""
        queries: list[RedisCommand] = [
            ("WATCH", self._redo_logs_key, *self._fence_keys),
            ("MGET", *self._fence_keys),
            ("SMEMBERS", self._redo_logs_key),
        ]
        while True:
            _, tokens, log_keys = connection.execute_commands(queries)
            self._check_fences(tokens)
            log_commands = []
            if log_keys and BROADCAST_SCOPE in checkpoint.offsets_by_scope:
                removed_keys = self._select_broadcast_changes(checkpoint.removed_keys)
                changed_rows = self._select_broadcast_changes(checkpoint.changed_rows)
                command = build_append_command(self._redo_logs_key, log_keys, removed_keys, changed_rows)
                log_commands.append(pack_command(command))
            # Nothing was written if a log was opened or closed meanwhile, or if a fence has changed.
            with suppress(redis.WatchError):
                return connection.execute_transaction([*log_commands, *packed_commands])

    def _find_missing_keys(self, connection: PackedConnection, keys: Sequence[str]) -> list[str]:
        prefixed_keys = list(map(self._key_prefix.__add__, keys))
        if connection.execute_commands([("EXISTS", *prefixed_keys)]) == [len(keys)]:
            return []
        (values,) = connection.execute_commands([("MGET", *prefixed_keys)])
        return [key for key, value in zip(keys, values, strict=True) if value is None]

    def _select_broadcast_changes[T](self, changes: Mapping[tuple[int, str], T]) -> dict[str, T]:
        """Return those of `changes`, which are by scope and table name, that have the broadcast scope, by hash."""
        return {
            self.get_table_key(scope, name): values
            for (scope, name), values in changes.items()
            if scope == BROADCAST_SCOPE
        }

    def _record_replies(self, check_reply: Iterable[bytes], offset_fields: Sequence[bytes]) -> None:
        self.incomplete_keys = decode_incomplete_keys(check_reply)
        self._encoded_offsets = dict(zip(offset_fields[::2], offset_fields[1::2], strict=True))

    def _build_commands(self, checkpoint: Checkpoint) -> Iterator[RedisCommand]:
        token = self._build_fencing_token(self._checkpoint_count + 1)
        fence_pairs: list[str | bytes] = []
        for key in self._fence_keys:
            fence_pairs += key, token
        offset_fields: list[int | bytes] = []
        for scope, offsets in checkpoint.offsets_by_scope.items():
            offset_fields += scope, _encode_json(offsets)
        table_keys = {table: self.get_table_key(*table) for table in checkpoint.removed_keys | checkpoint.changed_rows}
        updates = checkpoint.online_store_updates
        writes = chain(
            *(split_command(("HDEL", table_keys[table]), keys) for table, keys in checkpoint.removed_keys.items()),
            *(split_command(("HSET", table_keys[table]), rows) for table, rows in checkpoint.changed_rows.items()),
            build_online_store_commands(updates, self._key_prefix),
        )
        add_prefix = self._key_prefix.__add__
        changed_keys = [
            *table_keys.values(),
            *map(add_prefix, updates.get_changed_hash_keys() - HASHES_REWRITTEN_ON_RESTORE),
        ]
        return chain(
            [("MSET", *fence_pairs), ("HSET", self.offsets_key, *offset_fields)],
            self.hash_sizes.wrap_writes(writes, changed_keys, map(add_prefix, updates.deleted_keys)),
            [("HGETALL", self.offsets_key)],
        )

    def _check_fences(self, stored_tokens: Iterable[object]) -> None:
        if set(stored_tokens) - {self._build_fencing_token(self._checkpoint_count)}:
            raise WorkerFenced

    def _build_fencing_token(self, checkpoint_count: int) -> bytes:
        return f"{self._owner_id}:{checkpoint_count}".encode()


def read_checkpoint_offsets(store: RedisCheckpointStore) -> Mapping[int, CheckpointOffsets]:
    """Read the offsets in `store` by scope, even if the state is not migrated yet."""
    with store.redis.pipeline() as transaction:
        transaction.hgetall(store.offsets_key)
        transaction.hgetall(store.legacy_progress_key)
        current, legacy = transaction.execute(raise_on_error=False)
    stored = legacy if legacy and isinstance(legacy, dict) else current
    if isinstance(stored, redis.RedisError):
        raise stored
    return _decode_offsets(stored)


def _decode_offsets(stored: Mapping[bytes, bytes]) -> dict[int, CheckpointOffsets]:
    return {int(scope): msgspec.json.decode(value, type=CheckpointOffsets) for scope, value in stored.items()}


def _pop_rows(rows: dict[str, bytes]) -> Iterator[tuple[str, bytes]]:
    """Yield the items of `rows` and remove them, so that each encoded row is freed once it is decoded."""
    while rows:
        yield rows.popitem()
