"""Reads history tables as batches of events in event-time order. Polars is imported only when a table is read."""

from collections.abc import Iterator

from curbcast.schemas.batch import EventBatch
from curbcast.schemas.errors import BadRecord, CurbcastError
from curbcast.schemas.mapping import build_native_mappings
from curbcast.schemas.settings import Settings
from curbcast.schemas.tables.table_paths import TablePaths

__all__ = ["TablePaths", "parse_time", "read_history"]


def read_history(tables: TablePaths, settings: Settings, until: int | None = None) -> Iterator[EventBatch]:
    """Yield the events of `tables` that are before `until`. Use `HistoryReader` to get the row counts as well."""
    from curbcast.schemas.tables.reader import HistoryReader

    with HistoryReader(tables, settings, until) as history:
        yield from history.iter_batches()


def parse_time(text: str, settings: Settings) -> int:
    """Convert the `text` of an option such as `--until` to epoch milliseconds, by default in `settings.timezone`."""
    try:
        ts: int = build_native_mappings(settings)["pings"].rules["ts"].convert_value(text)
    except BadRecord:
        raise CurbcastError(
            f"{text!r} is not a time such as 2024-06-03, 2024-06-03T08:30 or 2024-06-03T08:30Z"
        ) from None
    return ts
