"""Translates `OnlineStoreUpdates` into Redis commands."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import batched, chain

import msgspec

from curbcast.features.state.online_store_updates import MergeRule, OnlineStoreUpdates

type RedisArgument = str | bytes | int | float
type RedisCommand = tuple[RedisArgument, ...]

# Short commands release the GIL to the scoring thread sooner. The value is a multiple of 2 and 3, so that no
# field-value pair or GEOADD triple is split.
_MAX_ARGUMENT_COUNT = 1200

_encode_json_lines = msgspec.json.Encoder().encode_lines

# KEYS: the documents' keys. ARGV: a `MergeRule` as JSON, then one JSON object for each key.
# Documents are decoded only to be compared. Their text is copied, because cjson would encode numbers with 14 digits.
_MERGE_DOCUMENTS_SCRIPT = r"""
local rule = cjson.decode(ARGV[1])

local function is_null(value)
  return value == nil or value == cjson.null
end

local function is_equal(left, right)
  if type(left) ~= 'table' or type(right) ~= 'table' then return left == right end
  for name, value in pairs(left) do
    if not is_equal(value, right[name]) then return false end
  end
  for name in pairs(right) do
    if left[name] == nil then return false end
  end
  return true
end

local function is_greater(left, right)
  if type(left) ~= 'string' then return left > right end
  -- Compare bytes, because > on strings depends on the server's locale.
  for index = 1, math.min(#left, #right) do
    if left:byte(index) ~= right:byte(index) then return left:byte(index) > right:byte(index) end
  end
  return #left > #right
end

local function has_greater_version(left, right)
  for _, name in ipairs(rule.version_fields) do
    if is_null(left[name]) then return false end
    if left[name] ~= right[name] then return is_greater(left[name], right[name]) end
  end
  return false
end

local function mask_text(text)
  return string.rep('_', #text)
end

-- Return the text of each top-level `"name":value` member by name, and the names in order.
local function split_members(json)
  local body = json:match('^%s*{(.*)}%s*$')
  -- Mask escapes, strings and nested values, so that only the top-level commas remain.
  local masked = body:gsub('\\.', '__'):gsub('"[^"]*"', mask_text):gsub('%b{}', mask_text):gsub('%b[]', mask_text)
  local members = {}
  local names = {}
  for start, stop in masked:gmatch('()[^,]+()') do
    local member = body:sub(start, stop - 1)
    local name = next(cjson.decode('{' .. member .. '}'))
    members[name] = member
    table.insert(names, name)
  end
  return members, names
end

local function copy_member(name, source_json, target_json)
  local members, names = split_members(target_json)
  if not members[name] then table.insert(names, name) end
  members[name] = split_members(source_json)[name]
  local parts = {}
  for index, member_name in ipairs(names) do parts[index] = members[member_name] end
  return '{' .. table.concat(parts, ',') .. '}'
end

local function merge_documents(stored_json, new_json)
  local stored = cjson.decode(stored_json)
  local new = cjson.decode(new_json)
  local is_stale = has_greater_version(stored, new)
  local merged_json = is_stale and stored_json or new_json
  if (stored[rule.generation_field] or 0) ~= (new[rule.generation_field] or 0) then return merged_json end
  for _, name in ipairs(rule.write_once_fields) do
    if is_stale then
      if is_null(stored[name]) and not is_null(new[name]) then
        merged_json = copy_member(name, new_json, merged_json)
      end
    elseif not is_null(stored[name]) and not is_equal(stored[name], new[name]) then
      merged_json = copy_member(name, stored_json, merged_json)
    end
  end
  return merged_json
end

for index, key in ipairs(KEYS) do
  local new_json = ARGV[index + 1]
  local stored_json = redis.call('GET', key)
  redis.call('SET', key, stored_json and merge_documents(stored_json, new_json) or new_json)
end
"""

# KEYS: the documents' keys. ARGV: a `MergeRule` as JSON, then for each key the greatest version to delete.
_EXPIRE_DOCUMENTS_SCRIPT = """
local version_field = cjson.decode(ARGV[1]).version_fields[1]
for index, key in ipairs(KEYS) do
  local stored_json = redis.call('GET', key)
  if stored_json and (cjson.decode(stored_json)[version_field] or 0) <= tonumber(ARGV[index + 1]) then
    redis.call('UNLINK', key)
  end
end
"""


def build_online_store_commands(updates: OnlineStoreUpdates, key_prefix: str) -> Iterator[RedisCommand]:
    """Yield the commands that apply `updates`, deletions first, with `key_prefix` prepended to each key."""
    add_prefix = key_prefix.__add__
    yield from split_command(("UNLINK",), map(add_prefix, updates.deleted_keys))
    for rule, max_versions in updates.expired_documents.items():
        yield from _build_script_commands(_EXPIRE_DOCUMENTS_SCRIPT, rule, max_versions, key_prefix)
    for key, members in updates.deleted_geo_members.items():
        yield from split_command(("ZREM", add_prefix(key)), members)
    for key, fields in updates.deleted_hash_fields.items():
        yield from split_command(("HDEL", add_prefix(key)), fields)
    for key, pairs in updates.iter_hashes():
        yield from split_command(("HSET", add_prefix(key)), chain.from_iterable(pairs))
    # One string is written for each courier that moved, so this iterates without running Python code.
    strings = zip(map(add_prefix, updates.strings), updates.strings.values(), strict=True)
    yield from split_command(("MSET",), chain.from_iterable(strings))
    for key, arguments in updates.geo_members.items():
        # msgspec formats a float ten times as fast as hiredis does.
        encoded_arguments: list[RedisArgument] = list(arguments)
        for start in (0, 1):
            encoded_arguments[start::3] = _encode_json_lines(arguments[start::3]).splitlines()
        yield from split_command(("GEOADD", add_prefix(key)), encoded_arguments)
    for rule, documents in updates.documents.items():
        yield from _build_script_commands(_MERGE_DOCUMENTS_SCRIPT, rule, documents, key_prefix)


def _build_script_commands(
    script: str, rule: MergeRule, values_by_key: Mapping[str, RedisArgument], key_prefix: str
) -> Iterator[RedisCommand]:
    rule_json = msgspec.json.encode(rule)
    for keys in batched(values_by_key, _MAX_ARGUMENT_COUNT, strict=False):
        values = [values_by_key[key] for key in keys]
        yield "EVAL", script, len(keys), *map(key_prefix.__add__, keys), rule_json, *values


def split_command(command: RedisCommand, arguments: Iterable[RedisArgument]) -> Iterator[RedisCommand]:
    """Return `command` once for each chunk of `arguments`, and not at all if there are none."""
    return map(command.__add__, batched(arguments, _MAX_ARGUMENT_COUNT, strict=False))
