"""Reads one file as valid canonical rows. Orders and trips are always returned as wide rows."""

from collections import Counter
from collections.abc import Iterator
from functools import reduce
from operator import and_, attrgetter

import polars as pl

from curbcast.schemas.catalog import (
    LIFECYCLE_STAGES,
    OD_COUNTS_TABLE,
    get_coordinate_prefixes,
    get_event_time_fields,
    get_start_event_fields,
)
from curbcast.schemas.errors import CurbcastError
from curbcast.schemas.mapping.rules import TableMapping, normalize_column_name
from curbcast.schemas.settings import DAY
from curbcast.schemas.tables.column_ops import cast_to_string
from curbcast.schemas.tables.column_parser import ColumnParser, RowError
from curbcast.schemas.tables.count_table import FOLD_SHIFT_COLUMN
from curbcast.schemas.tables.date_resolver import DateResolver
from curbcast.schemas.tables.event_table import ID_PREFIX_COLUMN
from curbcast.schemas.tables.exploded_file import ExplodedFile
from curbcast.schemas.tables.field_timezones import select_timezone_converter
from curbcast.schemas.tables.formats import open_table, wrap_read_errors
from curbcast.schemas.tables.header_check import (
    describe_missing_fields,
    find_missing_fields,
    has_outcomes_only,
    has_source_columns,
    has_wide_rows,
)
from curbcast.schemas.tables.ingestion_report import BadRowWriter, IngestionReport
from curbcast.schemas.tables.lifecycle_check import LifecycleOrderCheck
from curbcast.schemas.tables.skip_check import SkipFieldCheck
from curbcast.schemas.tables.source_columns import evaluate_condition
from curbcast.schemas.tables.source_file import SourceFile
from curbcast.schemas.tables.table_file import BadRow, Chunk, to_column_path
from curbcast.schemas.tables.time_outliers import MAX_GAP_MS, MAX_GAP_YEARS, TimeRange

# Each row layout has one of these. The row's other times are resolved relative to it.
_PRIMARY_TIME_FIELDS = ("ts", "interval_start", "assigned_at", "requested_at")
# A time without a year that is further than this from its row's primary time belongs to the adjacent year.
_MAX_ROW_SPAN_MS = 300 * DAY
_OUTLIER_REASON = f"its time is over {MAX_GAP_YEARS} years from those of the other rows"


class RowReader:
    """Opens `source` and validates its header.

    The file is read with `table_mapping`, unless it is an export or only `native_mapping` fits its columns.
    `date_resolvers` is shared by the readers of one table.
    """

    def __init__(
        self,
        source: SourceFile,
        table_mapping: TableMapping,
        native_mapping: TableMapping,
        ingestion_report: IngestionReport,
        date_resolvers: list[DateResolver],
    ) -> None:
        path = source.path
        expected_names = _collect_column_names(table_mapping, native_mapping)
        self.file = open_table(source, expected_names, table_mapping.envelopes, table_mapping.column_names)
        self.file.optional_paths = table_mapping.extra_only_paths
        if table_mapping.explode_path and not self.file.is_export:
            with wrap_read_errors(path):
                self.file = ExplodedFile(self.file, table_mapping.explode_path)
        for note in self.file.notes:
            ingestion_report.add_note(note)
        self._report = ingestion_report
        # If the file lacks the columns of a start event: the error message that names them.
        self.missing_start_message: str | None = None
        self._mapping = self._choose_mapping(table_mapping, native_mapping)
        self._table = self._mapping.table
        self._is_wide = has_wide_rows(self.file, self._mapping)
        self._location = f"{path}, {self.file.position_unit}"
        self._invalid_counts: Counter[str] = Counter()
        self.skip_field_check = SkipFieldCheck(self.file, self._mapping)
        self._order_check = LifecycleOrderCheck(str(self.file.path), self._mapping)
        rules = self._mapping.get_rules(self._is_wide)
        time_rules = [rule for rule in rules if rule.field.kind == "time"]
        time_rules.sort(key=lambda rule: rule.field.name not in _PRIMARY_TIME_FIELDS)
        self._primary_time, *self._secondary_times = (rule.field.name for rule in time_rules)
        self._date_resolver = DateResolver(
            self.file, time_rules, self._mapping.date_parser, date_resolvers, ingestion_report.add_note
        )
        self._rules = [
            rule.replace_options(
                date_parser=self._date_resolver.resolve_midnight_ms,
                timezone_converter=select_timezone_converter(self.file, rule, self._mapping),
                has_spreadsheet_times=True,
            )
            for rule in rules
        ]
        self.timezone_name = rules[0].options.timezone_converter.timezone_name
        for rule in () if self.missing_start_message else rules:
            is_expected = (rule.is_explicit or rule.field.is_extra) and not rule.is_column_optional
            if is_expected and not has_source_columns(self.file, rule):
                ingestion_report.add_note(f"{path} has no column for {rule.label}")

    @property
    def has_separate_events(self) -> bool:
        """Whether the events of one order or trip can be in several rows."""
        return self._table in LIFECYCLE_STAGES and (not self._is_wide or self.missing_start_message is not None)

    def read_rows(self, bad_row_writer: BadRowWriter, inlier_range: TimeRange | None) -> Iterator[pl.DataFrame]:
        """Yield frames of valid rows, and write the invalid rows to `bad_row_writer`.

        A row outside `inlier_range`, if that is given, is invalid. Raises `CurbcastError` at the end of the file if
        more than half of its rows were invalid for other reasons, or were not in lifecycle order.
        """
        valid_count = 0
        with wrap_read_errors(self.file.path):
            for chunk in self.file.read_chunks(self._mapping.get_source_paths(self._is_wide)):
                self._report.row_count += chunk.row_count + len(chunk.malformed_rows)
                self.skip_field_check.add_chunk(chunk)
                self._drop_skipped_rows(chunk)
                rows = self._parse_chunk(chunk, bad_row_writer, inlier_range)
                self._order_check.add_rows(rows)
                valid_count += len(rows)
                if len(rows):
                    yield rows
        del self._invalid_counts[_OUTLIER_REASON]
        invalid_count = self._invalid_counts.total()
        if invalid_count > valid_count:
            lines = [
                f"{self.file.path} is refused, since {invalid_count:,} of its {invalid_count + valid_count:,} rows are "
                "bad:",
                *self._report.format_reasons("bad", self._invalid_counts),
                f"They are in {bad_row_writer.path}",
            ]
            raise CurbcastError("\n".join(lines))
        for note in () if self.file.is_export else self._order_check.validate_order():
            self._report.add_note(note)

    def get_row_times(self, rows: pl.DataFrame) -> pl.Series:
        """Return the time of the first event of each of this file's `rows`."""
        names = [self._primary_time] if self._table == OD_COUNTS_TABLE else get_event_time_fields(self._table)
        return rows.select(pl.coalesce(names)).to_series()

    def _choose_mapping(self, table_mapping: TableMapping, native_mapping: TableMapping) -> TableMapping:
        file = self.file
        chosen = native_mapping if file.is_export else table_mapping
        if not (missing_rules := find_missing_fields(file, chosen)):
            return chosen
        if find_missing_fields(file, native_mapping):
            self.missing_start_message = describe_missing_fields(file, chosen.table, missing_rules)
            for candidate in (chosen, native_mapping):
                if has_outcomes_only(file, candidate):
                    self._report.add_note(f"{file.path} has only outcomes")
                    return candidate
            raise CurbcastError(self.missing_start_message)
        self._report.add_note(f"{file.path} lacks the mapping's columns, and is read in curbcast's own layout")
        return native_mapping

    def _drop_skipped_rows(self, chunk: Chunk) -> None:
        omitted_lines = {"a deletion": chunk.deletion_line_numbers, "an empty array": chunk.empty_array_line_numbers}
        for reason, line_numbers in omitted_lines.items():
            if line_numbers:
                self._report.row_count += len(line_numbers)
                self._report.record_skipped_rows(reason, self._location, pl.Series(line_numbers))
        for skip_rule in self._mapping.skip_rules:
            is_skipped = reduce(and_, (evaluate_condition(condition, chunk) for condition in skip_rule.conditions))
            if is_skipped.any():
                self._report.record_skipped_rows(
                    skip_rule.reason, self._location, chunk.line_numbers.filter(is_skipped)
                )
                chunk.drop_rows(is_skipped)

    def _parse_chunk(self, chunk: Chunk, bad_row_writer: BadRowWriter, inlier_range: TimeRange | None) -> pl.DataFrame:
        parser = ColumnParser(chunk, self._rules, is_csv=self.file.is_csv)
        rows = self._align_secondary_times(parser)
        if self._table == OD_COUNTS_TABLE:
            fold_shifts_ms = parser.compute_fold_shifts_ms(self._primary_time)
            shift_column = pl.lit(0, pl.Int64) if fold_shifts_ms is None else fold_shifts_ms
            rows = rows.with_columns(shift_column.alias(FOLD_SHIFT_COLUMN))
        if self._table in LIFECYCLE_STAGES:
            rows = rows if self._is_wide else _widen_event_rows(rows, self._table)
            if self.missing_start_message and rows[get_event_time_fields(self._table)[0]].count():
                raise CurbcastError(self.missing_start_message)
            for reason, is_violated in self._build_start_event_checks().items():
                parser.add_error(rows.select(is_violated).to_series(), reason)
        # Workers have already accepted the events of an export.
        if not self.file.is_export:
            self._reject_distant_times(parser, rows, inlier_range)
        is_valid, invalid_rows = _collect_invalid_rows(chunk, parser.row_errors)
        for bad_row in sorted([*chunk.malformed_rows, *invalid_rows], key=attrgetter("line_number")):
            self._invalid_counts[bad_row.reason] += 1
            self._report.record_invalid_row(bad_row.reason, self._location, bad_row.line_number)
            bad_row_writer.write_row(self.file.path, bad_row)
        for mask, reason in parser.value_errors:
            self._report.record_invalid_values(reason, self._location, chunk.line_numbers.filter(mask & is_valid))
        if id_prefix := next((rule.generated_id_prefix for rule in self._rules if rule.generated_id_prefix), None):
            rows = rows.with_columns(pl.lit(id_prefix).alias(ID_PREFIX_COLUMN))
        return rows.filter(is_valid) if invalid_rows else rows

    def _reject_distant_times(self, parser: ColumnParser, rows: pl.DataFrame, inlier_range: TimeRange | None) -> None:
        """Mark the `rows` that are outside `inlier_range`, or whose own events are decades apart, as invalid."""
        row_times = self.get_row_times(rows)
        if inlier_range:
            parser.add_error(~row_times.is_between(*inlier_range, closed="left"), _OUTLIER_REASON)
        for name in get_event_time_fields(self._table)[1:]:
            reason = (
                f"{self._mapping.rules[name].label} is over {MAX_GAP_YEARS} years from the row's first event; "
                "list a placeholder in the mapping's `null`"
            )
            parser.add_error((rows[name] - row_times).abs() > MAX_GAP_MS, reason)

    def _align_secondary_times(self, parser: ColumnParser) -> pl.DataFrame:
        """Resolve the year and the repeated hour of each secondary time, so that it is near the row's primary time."""
        rows = parser.rows
        primary_time = pl.col(self._primary_time)
        for name in self._secondary_times:
            time = pl.col(name)
            if self._date_resolver.has_yearless_dates:
                year_offset = (
                    pl.when(primary_time - time > _MAX_ROW_SPAN_MS)
                    .then(pl.lit("1y"))
                    .when(time - primary_time > _MAX_ROW_SPAN_MS)
                    .then(pl.lit("-1y"))
                    .otherwise(pl.lit("0y"))
                )
                rows = rows.with_columns(time.cast(pl.Datetime("ms")).dt.offset_by(year_offset).dt.epoch("ms"))
            is_early = rows[name] < rows[self._primary_time]
            if is_early.any() and (fold_shifts_ms := parser.compute_fold_shifts_ms(name)) is not None:
                rows = rows.with_columns(pl.when(is_early).then(time + fold_shifts_ms).otherwise(time).alias(name))
        return rows

    def _build_start_event_checks(self) -> dict[str, pl.Expr]:
        """Return, by reason, the expressions that are true for a wide row whose start event would be invalid.

        They mirror the events' `__post_init__`, so that such a row is reported with its line number.
        """
        rules = self._mapping.rules
        start_time, *outcome_times = (f"{stage}_at" for stage in LIFECYCLE_STAGES[self._table])
        has_start = pl.col(start_time).is_not_null()
        start_fields = [name for name in get_start_event_fields(self._table) if rules[name].constant is None]
        has_outcome = pl.any_horizontal(pl.col(outcome_times).is_not_null())
        is_outcome_only = has_outcome & pl.all_horizontal(pl.col(start_fields).is_null())
        checks = {rules[start_time].missing_message: ~has_start & ~is_outcome_only}
        if self._table == "orders":
            for name in ("courier_id", "lat", "lng"):
                checks[rules[name].missing_message] = has_start & pl.col(name).is_null()
            checks["`lat`, `lng` must be a real pickup point, not (0, 0)"] = has_start & ~has_point("")
            return checks
        for prefix in get_coordinate_prefixes(self._table):
            reason = f"a request needs `{prefix}lat` and `{prefix}lng` (not 0, 0), or `{prefix}zone`"
            checks[reason] = has_start & ~has_point(prefix) & pl.col(f"{prefix}zone").is_null()
        return checks


def _collect_column_names(*table_mappings: TableMapping) -> set[str]:
    """Return the normalized names that a header for any of `table_mappings` could have."""
    rules = [rule for table_mapping in table_mappings for rule in table_mapping.rules.values()]
    paths = [to_column_path(path) for rule in rules for path in rule.paths]
    return {normalize_column_name(name) for path in paths for name in (path[0], "".join(path))}


def has_point(prefix: str) -> pl.Expr:
    """True if both coordinates are present and are not (0, 0)."""
    return ((pl.col(f"{prefix}lat").abs() + pl.col(f"{prefix}lng").abs()) > 0).fill_null(False)


def _collect_invalid_rows(chunk: Chunk, row_errors: list[RowError]) -> tuple[pl.Series, list[BadRow]]:
    """Return the mask of valid rows, and each other row with the first of `row_errors` that applies to it."""
    is_valid = pl.repeat(True, chunk.row_count, eager=True)
    invalid_rows = []
    for row_error in row_errors:
        mask = row_error.mask & is_valid
        if not mask.any():
            continue
        is_valid &= ~mask
        cells = {".".join(path): cast_to_string(column.filter(mask)) for path, column in chunk.columns.items()}
        for line_number, content in zip(chunk.line_numbers.filter(mask), pl.DataFrame(cells).to_dicts(), strict=True):
            invalid_rows.append(BadRow(line_number, row_error.reason, content))
    return is_valid, invalid_rows


def _widen_event_rows(events: pl.DataFrame, table: str) -> pl.DataFrame:
    """Convert each event to a wide row that has only that event's stage."""
    stages = LIFECYCLE_STAGES[table]
    stage_times = {f"{stage}_at": pl.when(pl.col("type") == stage).then("ts") for stage in stages}
    is_start = pl.col("type") == stages[0]
    start_fields = [pl.when(is_start).then(name).alias(name) for name in get_start_event_fields(table)]
    return events.with_columns(*start_fields, **stage_times).drop("type", "ts")
