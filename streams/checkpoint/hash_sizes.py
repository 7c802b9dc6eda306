"""Detects evicted or deleted hashes, by recording in one more hash how many fields each must have.

A checkpoint adds to each recorded size only the difference that its own writes made. So a hash that was evicted stays
short of its recorded size, even if a running worker goes on writing to it.
"""

from collections.abc import Collection, Iterable, Iterator
from itertools import chain

from curbcast.streams.checkpoint.online_store_commands import RedisCommand, split_command

# KEYS: the sizes, then the hashes that are about to change.
_SUBTRACT_SIZES_SCRIPT = """
for i = 2, #KEYS do
  local size = redis.call('HLEN', KEYS[i])
  if size > 0 then redis.call('HINCRBY', KEYS[1], KEYS[i], -size) end
end
"""
# KEYS: the sizes, the offsets, then the hashes that changed. Returns those of them that are incomplete.
# Each field of the offsets is written whole and never deleted, so rewriting a lost one repairs it.
_ADD_SIZES_SCRIPT = """
local scope_count = redis.call('HLEN', KEYS[2])
if scope_count > tonumber(redis.call('HGET', KEYS[1], KEYS[2]) or 0) then
  redis.call('HSET', KEYS[1], KEYS[2], scope_count)
end
local incomplete_keys = {}
for i = 3, #KEYS do
  local size = redis.call('HLEN', KEYS[i])
  local expected_size = redis.call('HINCRBY', KEYS[1], KEYS[i], size)
  if expected_size ~= size then table.insert(incomplete_keys, KEYS[i]) end
  if expected_size == 0 then redis.call('HDEL', KEYS[1], KEYS[i]) end
end
return incomplete_keys
"""
# KEYS: the sizes, then hashes that must be empty if they have no recorded size. Returns the incomplete keys.
_COMPARE_SIZES_SCRIPT = """
local expected_sizes = {}
for i = 2, #KEYS do expected_sizes[KEYS[i]] = 0 end
local recorded = redis.call('HGETALL', KEYS[1])
for i = 1, #recorded, 2 do expected_sizes[recorded[i]] = tonumber(recorded[i + 1]) end
local incomplete_keys = {}
for key, expected_size in pairs(expected_sizes) do
  local size = redis.call('HLEN', key)
  if size ~= expected_size then table.insert(incomplete_keys, expected_size > 0 and key or KEYS[1]) end
end
return incomplete_keys
"""
# KEYS: the sizes, then the hashes whose current sizes replace the recorded ones.
_RECORD_SIZES_SCRIPT = """
for i = 2, #KEYS do redis.call('HSET', KEYS[1], KEYS[i], redis.call('HLEN', KEYS[i])) end
"""


class HashSizes:
    """Builds the commands that maintain and check the hash `key`, which also covers the hash `offsets_key`."""

    def __init__(self, key: str, offsets_key: str) -> None:
        self.key = key
        self._offsets_key = offsets_key

    def wrap_writes(
        self, writes: Iterable[RedisCommand], changed_keys: Collection[str], deleted_keys: Iterable[str]
    ) -> Iterator[RedisCommand]:
        """Return `writes`, which change the hashes `changed_keys` and delete `deleted_keys`, with their accounting.

        All must run in one transaction. The reply to the last is that of `decode_incomplete_keys`.
        """
        return chain(
            [self._build_script_call(_SUBTRACT_SIZES_SCRIPT, *changed_keys)],
            split_command(("HDEL", self.key), deleted_keys),
            writes,
            [self._build_script_call(_ADD_SIZES_SCRIPT, self._offsets_key, *changed_keys)],
        )

    def build_check_command(self, table_keys: Iterable[str]) -> RedisCommand:
        """Check every recorded size. If the offsets or one of `table_keys` has fields but no size, `key` is lost."""
        return self._build_script_call(_COMPARE_SIZES_SCRIPT, self._offsets_key, *table_keys)

    def build_record_command(self, keys: Iterable[str]) -> RedisCommand:
        """Accept the hashes `keys` as complete."""
        return self._build_script_call(_RECORD_SIZES_SCRIPT, *keys)

    def _build_script_call(self, script: str, *keys: str) -> RedisCommand:
        return "EVAL", script, len(keys) + 1, self.key, *keys


def decode_incomplete_keys(reply: Iterable[bytes]) -> list[str]:
    """Return the distinct keys in the `reply` to a check, sorted."""
    return sorted({key.decode() for key in reply})
