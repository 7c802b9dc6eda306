"""Reads history tables for a command or a notebook function, with progress and row counts on stderr."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from curbcast.offline.progress import create_progress_bar
from curbcast.schemas.batch import EventBatch
from curbcast.schemas.errors import escape_control_characters
from curbcast.schemas.settings import Settings
from curbcast.schemas.tables import TablePaths
from curbcast.schemas.tables.reader import HistoryReader


@dataclass(frozen=True)
class History:
    """`tables`, to be read under `settings`. Invalid rows go to `bad_rows_path`, or else to a temporary file."""

    tables: TablePaths
    settings: Settings
    bad_rows_path: Path | None = None

    def has_any_table(self, names: Iterable[str]) -> bool:
        return any(getattr(self.tables, name) for name in names)

    def iter_batches(self, until_ms: int | None = None) -> Iterator[EventBatch]:
        """Yield the events before `until_ms`, with a progress bar. Reading starts on first use."""
        with self.read_tables(until_ms) as reader, create_progress_bar() as progress:
            task_id = progress.add_task("events", total=reader.event_count)
            for batch in reader.iter_batches():
                yield batch
                progress.advance(task_id, len(batch.pings) + len(batch.envelopes))

    def read_tables(self, until_ms: int | None = None) -> HistoryReader:
        """Read the tables up to `until_ms`, and print the counts of used and rejected rows."""
        with create_progress_bar() as progress:
            task_id = progress.add_task("rows read", total=None)
            reader = HistoryReader(
                self.tables,
                self.settings,
                until_ms,
                self.bad_rows_path,
                lambda row_count: progress.advance(task_id, row_count),
            )
        if reader.zone_ids:
            from curbcast.features.demand.zone_id_check import validate_zone_ids

            with ExitStack() as cleanup:
                cleanup.push(reader)
                validate_zone_ids(reader.zone_ids, self.settings)
                cleanup.pop_all()
        print(*map(escape_control_characters, reader.format_summary()), sep="\n", file=sys.stderr)
        return reader
