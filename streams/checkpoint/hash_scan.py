"""Reads hashes in pages, so that no command blocks Redis for long, whatever the number and the size of the rows."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from curbcast.streams.checkpoint.online_store_commands import RedisCommand
from curbcast.streams.checkpoint.packed_commands import PackedConnection, pack_command
from curbcast.streams.checkpoint.redo_log import RedoLog, RowsByHash

# Redis answers one round trip's pages in succession, so these limits together bound how long other clients wait.
_PAGES_PER_ROUND_TRIP = 8
_TARGET_PAGE_BYTES = 512 * 1024
_MAX_PAGE_ROW_COUNT = 1000
# The size of the rows is unknown at first, so the pages start small and grow.
_FIRST_PAGE_ROW_COUNT = 2
_PAGE_GROWTH_FACTOR = 8


@dataclass
class _HashCursor:
    key: str
    position: int = 0
    page_row_count: int = _FIRST_PAGE_ROW_COUNT

    def add_page(self, reply: tuple[bytes, list[bytes]], rows: dict[str, bytes]) -> None:
        """Add the `reply` to an HSCAN to `rows`, and size the next page by its bytes."""
        position, fields_and_values = reply
        values = fields_and_values[1::2]
        rows.update(zip(map(bytes.decode, fields_and_values[::2]), values, strict=True))
        self.position = int(position)
        if values:
            target_row_count = 1 + _TARGET_PAGE_BYTES * len(values) // (1 + sum(map(len, values)))
            self.page_row_count = min(target_row_count, _PAGE_GROWTH_FACTOR * self.page_row_count, _MAX_PAGE_ROW_COUNT)


def scan_hashes(
    connection: PackedConnection,
    keys: Sequence[str],
    final_commands: Sequence[RedisCommand],
    redo_log: RedoLog | None,
    on_progress: Callable[[], object],
) -> tuple[RowsByHash, list[Any]]:
    """Return the rows of the hashes `keys` as they are when `final_commands` run, and the replies to those.

    A hash that changes meanwhile must be covered by `redo_log`. `on_progress` is called after each round trip. All
    pages use `connection`, because a cursor is valid only in one server process. Raises `redis.RedisError`.
    """

    def execute_transaction(commands: Iterable[RedisCommand]) -> list[Any]:
        return connection.execute_transaction(map(pack_command, commands))

    if redo_log:
        execute_transaction(redo_log.build_open_commands())
    rows_by_hash: RowsByHash = {key: {} for key in keys}
    row_counts = connection.execute_commands([("HLEN", key) for key in keys]) if keys else []
    cursors = deque(_HashCursor(key) for key, row_count in zip(keys, row_counts, strict=True) if row_count)
    while cursors:
        active_cursors = [cursors.popleft() for _ in range(min(len(cursors), _PAGES_PER_ROUND_TRIP))]
        replies = connection.execute_commands(
            ("HSCAN", cursor.key, cursor.position, "COUNT", cursor.page_row_count) for cursor in active_cursors
        )
        for cursor, reply in zip(active_cursors, replies, strict=True):
            cursor.add_page(reply, rows_by_hash[cursor.key])
        cursors.extend(cursor for cursor in active_cursors if cursor.position)
        if redo_log:
            redo_log.apply_entries(execute_transaction(redo_log.build_drain_commands()), rows_by_hash)
        on_progress()
    replies = execute_transaction([*final_commands, *(redo_log.build_close_commands() if redo_log else ())])
    if redo_log:
        redo_log.apply_entries(replies[len(final_commands) :], rows_by_hash)
    return rows_by_hash, replies[: len(final_commands)]
