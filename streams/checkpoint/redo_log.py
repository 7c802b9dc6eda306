"""Lets a worker scan the broadcast tables while the leader writes them, and still end with one checkpoint's rows.

The scanning worker registers a list, to which the leader appends each checkpoint's changes in that checkpoint's
transaction. Applied in order over the scanned rows, they give the rows of the last checkpoint in the list.
"""

import secrets
from collections.abc import Mapping, Sequence
from itertools import batched
from typing import Any

import msgspec
import redis

from curbcast.streams.checkpoint.online_store_commands import RedisCommand

# The log of a worker that was killed during its scan is deleted after this time.
_LOG_TTL_S = 15
# Keeps the list in existence while it has no entry.
_HEAD_MARKER = b""

# KEYS: the registry, then the logs in it. ARGV: the entry.
_APPEND_ENTRY_SCRIPT = """
for i = 2, #KEYS do
  if redis.call('RPUSHX', KEYS[i], ARGV[1]) == 0 then redis.call('SREM', KEYS[1], KEYS[i]) end
end
"""

# For each hash, its values by field.
type RowsByHash = dict[str, dict[str, bytes]]


def build_append_command(
    registry_key: str,
    log_keys: Sequence[bytes],
    removed_keys: Mapping[str, Sequence[str]],
    changed_rows: Mapping[str, Sequence[str | bytes]],
) -> RedisCommand:
    """Append one checkpoint's `removed_keys` and flat `changed_rows`, both by hash, to each of `log_keys`.

    A log that has expired is removed from the set `registry_key`.
    """
    entry = msgspec.msgpack.encode((removed_keys, changed_rows))
    return "EVAL", _APPEND_ENTRY_SCRIPT, len(log_keys) + 1, registry_key, *log_keys, entry


class RedoLog:
    """Builds the commands for a new log in the set `registry_key`. Each method's commands need one transaction."""

    def __init__(self, registry_key: str) -> None:
        self._registry_key = registry_key
        self._key = f"{registry_key}:{secrets.token_hex(8)}"

    def build_open_commands(self) -> list[RedisCommand]:
        return [*self._build_reset_commands(), ("SADD", self._registry_key, self._key)]

    def build_drain_commands(self) -> list[RedisCommand]:
        """Take the entries and renew the TTL. Pass the replies to `apply_entries`."""
        return [
            ("LRANGE", self._key, 0, -1),
            ("SISMEMBER", self._registry_key, self._key),
            *self._build_reset_commands(),
        ]

    def build_close_commands(self) -> list[RedisCommand]:
        """Take the entries and delete the log. Pass the replies to `apply_entries`."""
        return [("LRANGE", self._key, 0, -1), ("SREM", self._registry_key, self._key), ("UNLINK", self._key)]

    def apply_entries(self, replies: Sequence[Any], rows_by_hash: RowsByHash) -> None:
        """Apply the entries in `replies` to the hashes that `rows_by_hash` has.

        Raises `redis.RedisError` if entries may be missing, because the log expired or was evicted.
        """
        entries, is_registered, *_ = replies
        if not (entries and is_registered):
            raise redis.RedisError(f"{self._key} expired or was evicted while the state was loaded")
        for entry in entries[1:]:
            removed_keys, changed_rows = msgspec.msgpack.decode(entry)
            for hash_key, rows in rows_by_hash.items():
                for key in removed_keys.get(hash_key, ()):
                    rows.pop(key, None)
                rows.update(batched(changed_rows.get(hash_key, ()), 2, strict=True))

    def _build_reset_commands(self) -> list[RedisCommand]:
        return [("UNLINK", self._key), ("RPUSH", self._key, _HEAD_MARKER), ("EXPIRE", self._key, _LOG_TTL_S)]
