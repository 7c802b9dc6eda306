"""Reads and validates all history tables, and merges them into batches in event-time order."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import polars as pl

from curbcast.schemas.batch import END_OF_TIME_MS, EventBatch, build_envelope, get_sort_key
from curbcast.schemas.catalog import OD_COUNTS_TABLE, TABLE_NAMES
from curbcast.schemas.definitions import load_feature_definitions
from curbcast.schemas.errors import CurbcastError
from curbcast.schemas.mapping import build_native_mappings, load_table_mappings
from curbcast.schemas.mapping.rules import TableMapping
from curbcast.schemas.ping_columns import NO_PINGS
from curbcast.schemas.settings import Settings, format_option_name
from curbcast.schemas.tables.coordinate_check import ReferencePoint, compute_median_points, reject_swapped_coordinates
from curbcast.schemas.tables.count_table import OdCountTable
from curbcast.schemas.tables.date_resolver import DateResolver
from curbcast.schemas.tables.duplicates import report_duplicates
from curbcast.schemas.tables.event_table import EventTable
from curbcast.schemas.tables.ingestion_report import BadRowWriter, IngestionReport
from curbcast.schemas.tables.lifecycle_check import EventOrderCheck
from curbcast.schemas.tables.ping_table import PingTable
from curbcast.schemas.tables.row_reader import RowReader, has_point
from curbcast.schemas.tables.skip_check import validate_skip_fields
from curbcast.schemas.tables.table_paths import TablePaths
from curbcast.schemas.tables.time_outliers import TimeRange, YearHistogram
from curbcast.schemas.timestamps import DateOrder


class HistoryReader:
    """Reads the files of `tables` when it is constructed, so that an invalid file is refused before the first event.

    Only events before `until` are kept. Invalid rows are written to `bad_rows_path`, or else to a temporary file.
    `on_rows` is called with the number of valid rows in each chunk.
    """

    def __init__(
        self,
        tables: TablePaths,
        settings: Settings,
        until: int | None = None,
        bad_rows_path: Path | None = None,
        on_rows: Callable[[int], None] = lambda row_count: None,
    ) -> None:
        load_feature_definitions(settings).validate_source_names(tables.sources)
        if not tables.table_names:
            raise CurbcastError(f"name at least one table: {', '.join(map(format_option_name, TABLE_NAMES))}")
        self._settings = settings
        self._until_ms = END_OF_TIME_MS if until is None else until
        self._on_rows = on_rows
        row_readers = self._start_pass(tables, bad_rows_path)
        input_paths = [row_reader.file.source.disk_path for _, row_reader in row_readers]
        if bad_rows_path and bad_rows_path.exists() and any(map(bad_rows_path.samefile, input_paths)):
            raise CurbcastError(f"--bad-rows {bad_rows_path} is one of the tables")
        try:
            # The outliers are known only after all rows, so files that have any are read a second time.
            if inlier_range := self._read_files(row_readers, None).find_inlier_range():
                self.close()
                self.bad_row_writer.close()
                row_readers = self._start_pass(tables, self.bad_row_writer.path)
                self._read_files(row_readers, inlier_range)
            self._validate_tables(row_readers)
        except BaseException:
            self.close()
            raise
        finally:
            self.bad_row_writer.close()
        self.event_count = sum(table.event_count for table in self._tables.values())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for table in self._tables.values():
            table.sorter.close()

    def format_summary(self) -> list[str]:
        """Return the lines that report how many rows were used, skipped and invalid."""
        lines = [line for report in self.ingestion_reports.values() for line in report.format_summary()]
        if self.bad_row_writer.row_count:
            lines.append(f"The bad rows are in {self.bad_row_writer.path}")
        return lines

    def iter_batches(self) -> Iterator[EventBatch]:
        """Yield all events in batches, keeping equal timestamps in one batch. It can be called repeatedly.

        The watermark stops at the end of the built-in tables, even if a declared source has later events.
        """
        cursors = {name: _TableCursor(table) for name, table in self._tables.items()}
        built_in_cursors = [cursor for name, cursor in cursors.items() if name in TABLE_NAMES]
        while (end_ms := min(cursor.get_batch_end_ms() for cursor in cursors.values())) < END_OF_TIME_MS:
            events_by_table = {name: cursor.take_events(end_ms) for name, cursor in cursors.items()}
            watermark_ms = min(cursor.next_timestamp_ms for cursor in cursors.values())
            if watermark_ms == END_OF_TIME_MS:
                # A batch's end is one millisecond after its last event.
                watermark_ms = end_ms
            if built_in_cursors and all(cursor.next_timestamp_ms == END_OF_TIME_MS for cursor in built_in_cursors):
                watermark_ms = min(watermark_ms, max(cursor.last_timestamp_ms for cursor in built_in_cursors) + 1)
            pings = events_by_table.pop("pings", None) or NO_PINGS
            envelopes = [envelope for events in events_by_table.values() for envelope in map(build_envelope, events)]
            envelopes.sort(key=get_sort_key)
            yield EventBatch(pings, envelopes, watermark_ms)

    def _start_pass(self, tables: TablePaths, bad_rows_path: Path | None) -> list[tuple[str, RowReader]]:
        """Reset everything that reading accumulates, and open the files of `tables`."""
        self.ingestion_reports = {table: IngestionReport(table) for table in tables.table_names}
        self.bad_row_writer = BadRowWriter(bad_rows_path)
        # If there is a zones file: the zone ids that rows give in place of a point.
        self.zone_ids: set[str] = set()
        self._median_points: dict[str, ReferencePoint] = {}
        self._tables = {name: self._create_table(name) for name in self.ingestion_reports}
        return self._open_files(tables, self._settings)

    def _create_table(self, name: str) -> EventTable | OdCountTable:
        if name == OD_COUNTS_TABLE:
            return OdCountTable(self._settings, self._until_ms)
        fields = [rule.field for rule in build_native_mappings(self._settings)[name].extra_rules]
        return PingTable(self._until_ms, fields) if name == "pings" else EventTable(name, self._until_ms, fields)

    def _open_files(self, tables: TablePaths, settings: Settings) -> list[tuple[str, RowReader]]:
        table_mappings = load_table_mappings(settings)
        native_mappings = build_native_mappings(settings)
        row_readers = []
        for name, report in self.ingestion_reports.items():
            date_resolvers: list[DateResolver] = []
            for source in tables.list_files(name):
                row_reader = RowReader(
                    source,
                    table_mapping=_override_date_order(table_mappings[name], tables.dates),
                    native_mapping=_override_date_order(native_mappings[name], tables.dates),
                    ingestion_report=report,
                    date_resolvers=date_resolvers,
                )
                row_readers.append((name, row_reader))
            messages = [row_reader.missing_start_message for table, row_reader in row_readers if table == name]
            if messages and all(messages):
                raise CurbcastError(messages[0])
        for name, row_reader in row_readers:
            if settings.timezone == "UTC" and (timezone := row_reader.timezone_name) != "UTC":
                self.ingestion_reports[name].add_note(
                    f"the mapping's times are in {timezone}, but hours and weekdays follow --timezone UTC"
                )
        return row_readers

    def _read_files(self, row_readers: list[tuple[str, RowReader]], inlier_range: TimeRange | None) -> YearHistogram:
        """Add the valid rows of `row_readers` to the tables, and return the histogram of their times."""
        histogram = YearHistogram()
        native_mappings = build_native_mappings(self._settings)
        order_checks = {
            name: EventOrderCheck(native_mappings[name])
            for name, row_reader in row_readers
            if row_reader.has_separate_events
        }
        for name, row_reader in row_readers:
            report = self.ingestion_reports[name]
            for rows in row_reader.read_rows(self.bad_row_writer, inlier_range):
                histogram.add_times(row_reader.get_row_times(rows))
                self._median_points |= {
                    point.name: point for point in compute_median_points(rows, row_reader.file.path)
                }
                if name in order_checks and not row_reader.file.is_export:
                    order_checks[name].add_rows(rows)
                if self._settings.zones:
                    self.zone_ids.update(_iter_zone_ids(rows))
                used_count = self._tables[name].add_rows(rows)
                report.used_count += used_count
                report.after_cutoff_count += len(rows) - used_count
                self._on_rows(len(rows))
        for order_check in order_checks.values():
            order_check.validate_order()
        return histogram

    def _validate_tables(self, row_readers: list[tuple[str, RowReader]]) -> None:
        """Run the checks that need all of a table's files."""
        reject_swapped_coordinates(list(self._median_points.values()), self._settings)
        for name, table in self._tables.items():
            report = self.ingestion_reports[name]
            table_readers = [row_reader for table_name, row_reader in row_readers if table_name == name]
            for note in validate_skip_fields([row_reader.skip_field_check for row_reader in table_readers]):
                report.add_note(note)
            if isinstance(table, OdCountTable):
                table.validate_intervals()
            else:
                is_export = all(row_reader.file.is_export for row_reader in table_readers)
                report_duplicates(table.sorter.iter_windows(), report, self._settings, allows_conflicts=is_export)
        if not any(report.used_count + report.after_cutoff_count for report in self.ingestion_reports.values()):
            raise CurbcastError("\n".join(["the tables have no rows to use:", *self.format_summary()]))


def _iter_zone_ids(rows: pl.DataFrame) -> Iterator[str]:
    """Yield the distinct zone ids of each origin or destination in `rows` that has no point."""
    for prefix in ("origin_", "dest_"):
        if f"{prefix}zone" in rows:
            rows_without_point = rows.filter(~has_point(prefix)) if f"{prefix}lat" in rows else rows
            yield from rows_without_point[f"{prefix}zone"].unique().drop_nulls()


def _override_date_order(table_mapping: TableMapping, order: DateOrder | None) -> TableMapping:
    if order is None:
        return table_mapping
    return replace(table_mapping, date_parser=replace(table_mapping.date_parser, order=order))


class _TableCursor:
    """A read position in one table's sorted events."""

    def __init__(self, table: EventTable | OdCountTable) -> None:
        self._windows = table.iter_windows()
        self._batch_size = table.batch_size
        self._window = next(self._windows, None)
        self._index = 0
        # The time of the last event that was taken.
        self.last_timestamp_ms = 0

    @property
    def next_timestamp_ms(self) -> int:
        return int(self._window.timestamps_ms[self._index]) if self._window else END_OF_TIME_MS

    def get_batch_end_ms(self) -> int:
        """Return an exclusive end time, later than the next event, that gives about one batch of events."""
        if not self._window:
            return END_OF_TIME_MS
        end_index = min(self._index + self._batch_size, len(self._window.timestamps_ms))
        return int(self._window.timestamps_ms[end_index - 1]) + 1

    def take_events(self, end_ms: int) -> Any:
        """Return the unread events before `end_ms`, as the window builds them or as an empty list, and advance."""
        if not self._window:
            return []
        end_index = int(self._window.timestamps_ms.searchsorted(end_ms))
        if end_index <= self._index:
            return []
        events = self._window.build_events(self._index, end_index)
        self._index = end_index
        self.last_timestamp_ms = int(self._window.timestamps_ms[end_index - 1])
        if end_index == len(self._window.timestamps_ms):
            self._window = next(self._windows, None)
            self._index = 0
        return events
