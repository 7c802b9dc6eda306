"""Converts a chunk's source columns to canonical columns, and collects the reasons for invalid rows."""

from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

import polars as pl

from curbcast.schemas.errors import BadRecord
from curbcast.schemas.mapping.rules import FieldRule
from curbcast.schemas.tables.column_ops import is_text_column, keep_where, make_object_column, map_unique_values
from curbcast.schemas.tables.csv_ids import restore_csv_ids
from curbcast.schemas.tables.fast_paths import convert_common_values
from curbcast.schemas.tables.source_columns import SourceColumns, merge_columns, select_source_columns
from curbcast.schemas.tables.table_file import Chunk
from curbcast.schemas.timestamps import QUARTER_HOUR_MS, get_timezone_converter
from curbcast.schemas.value_types import AMBIGUOUS_NUMBER_PATTERN, NumberType, ValueKind

DTYPES: dict[ValueKind, type[pl.DataType]] = {
    "id": pl.String,
    "enum": pl.String,
    "time": pl.Int64,
    "number": pl.Float64,
    "count": pl.Int64,
}
# The years 69 and 9892: within the range of Python's `datetime`, and outside that of valid timestamps.
_DATETIME_CLIP_RANGE_MS = (-60 * 10**12, 250 * 10**12)


class RowError(NamedTuple):
    """The rows in `mask` are invalid for `reason`."""

    mask: pl.Series
    reason: str


class ColumnParser:
    """Applies `rules` to `chunk`. `rows` is the result, and a row's first entry in `row_errors` is its reason.

    An invalid value of an extra field is null in `rows`, and is in `value_errors` instead.
    """

    def __init__(self, chunk: Chunk, rules: list[FieldRule], is_csv: bool) -> None:
        self._row_count = chunk.row_count
        self._is_csv = is_csv
        self._rules = {rule.field.name: rule for rule in rules}
        self._sources = {name: select_source_columns(rule, chunk) for name, rule in self._rules.items()}
        self._decimal_marks: dict[str, set[str]] = {}
        self.row_errors: list[RowError] = []
        self.value_errors: list[RowError] = []
        self.rows = pl.DataFrame({rule.field.column_name: self._parse_field(rule) for rule in rules})
        if self.row_errors:
            self._diagnose_swapped_coordinates()

    def add_error(self, mask: pl.Series, reason: str) -> None:
        """Mark the rows in `mask` as invalid for `reason`."""
        if mask.any():
            self.row_errors.append(RowError(mask.fill_null(False), reason))

    def compute_fold_shifts_ms(self, field_name: str) -> pl.Series | None:
        """Return how much later each time of the field would be in the second occurrence of a repeated hour.

        The shift is 0 for a time outside such an hour or with a UTC offset. Returns None if no time is in such an hour.
        """
        rule = self._rules[field_name]
        converter = rule.options.timezone_converter
        quarter_hours = self.rows[field_name] // QUARTER_HOUR_MS
        repeated_quarter_hours = [
            quarter_hour
            for quarter_hour in quarter_hours.unique().drop_nulls().to_list()
            if converter.is_repeated_time(quarter_hour * QUARTER_HOUR_MS)
        ]
        if not repeated_quarter_hours:
            return None
        is_repeated = quarter_hours.is_in(repeated_quarter_hours)
        sources = [keep_where(column, is_repeated) for column in self._sources[field_name]]
        second_fold_rule = rule.replace_options(timezone_converter=get_timezone_converter(converter.timezone_name, 1))
        second_times, _ = self._convert_sources(second_fold_rule, sources)
        return (second_times - self.rows[field_name]).fill_null(0)

    def _parse_field(self, rule: FieldRule) -> pl.Series:
        field = rule.field
        if not rule.paths:
            return pl.repeat(rule.constant, self._row_count, dtype=DTYPES[field.kind], eager=True)
        sources = self._sources[field.name]
        if self._is_csv and field.kind == "id" and not rule.value_map:
            sources = [self._restore_ids(rule, column) for column in sources]
        values, errors = self._convert_sources(rule, sources)
        (self.value_errors if field.is_extra else self.row_errors).extend(errors)
        if field.required and values.has_nulls():
            self.add_error(values.is_null(), rule.missing_message)
        return values if field.default is None else values.fill_null(field.default)

    def _restore_ids(self, rule: FieldRule, ids: pl.Series) -> pl.Series:
        ids, error_masks = restore_csv_ids(ids)
        for reason, mask in error_masks.items():
            if not rule.field.is_extra:
                self.add_error(mask, f"{rule.label} {reason}")
            elif mask.any():
                self.value_errors.append(RowError(mask.fill_null(False), f"{rule.label} {reason}"))
                ids = keep_where(ids, ~mask)
        return ids

    def _convert_sources(self, rule: FieldRule, sources: SourceColumns) -> tuple[pl.Series, list[RowError]]:
        """Convert with a fast path where one recognises the value, and with `rule.convert_value` elsewhere."""
        if any(_has_ambiguous_numbers(rule, column) for column in sources):
            rule = rule.replace_options(decimal_mark=self._find_decimal_mark(rule))
        converted_columns = []
        errors = []
        for column in sources:
            converted = None if rule.value_map else convert_common_values(column, rule.field.value_type, rule.options)
            if converted is not None:
                converted_columns.append(converted)
                if converted.null_count() == column.null_count():
                    continue
            remaining = column if converted is None else keep_where(column, converted.is_null())
            converted, scalar_errors = _convert_each_value(rule, remaining)
            converted_columns.append(converted)
            errors += scalar_errors
        return merge_columns(converted_columns, self._row_count, DTYPES[rule.field.kind]), errors

    def _find_decimal_mark(self, rule: FieldRule) -> str | None:
        """Return the decimal mark of the chunk's unambiguous numbers, or None if they show none or both.

        No extra field is evidence for the `rule` of another field, so that declaring one changes no other value.
        """
        names = [name for name, other in self._rules.items() if not other.field.is_extra or name == rule.field.name]
        for name in names - self._decimal_marks.keys():
            self._decimal_marks[name] = _collect_decimal_marks(self._rules[name], self._sources[name])
        marks = {mark for name in names for mark in self._decimal_marks[name]}
        return marks.pop() if len(marks) == 1 else None

    def _diagnose_swapped_coordinates(self) -> None:
        """Give a more specific reason to the rows whose point would be valid with its coordinates exchanged."""
        for lat_name, lat_rule in self._rules.items():
            if lat_rule.field.is_extra or not lat_name.endswith("lat"):
                continue
            lng_name = lat_name.removesuffix("lat") + "lng"
            lng_rule = self._rules[lng_name]
            is_rejected = self.rows[lat_name].is_null() & (self.rows[lng_name].abs() <= 90)
            if not is_rejected.any():
                continue
            sources = [keep_where(column, is_rejected) for column in self._sources[lat_name]]
            as_longitudes, _ = self._convert_sources(replace(lat_rule, field=lng_rule.field), sources)
            if (is_swapped := as_longitudes.is_not_null()).any():
                reason = f"{lat_rule.label} is beyond 90 degrees: it looks swapped with {lng_rule.label}"
                self.row_errors.insert(0, RowError(is_swapped, reason))


def _collect_decimal_marks(rule: FieldRule, sources: SourceColumns) -> set[str]:
    value_type = rule.field.value_type
    marks: set[str] = set()
    if not isinstance(value_type, NumberType) or rule.options.coordinate_index is not None:
        return marks
    # Only in a coordinate is a separator before exactly three digits certain to be a decimal mark.
    fraction_pattern = "[0-9]+" if value_type.is_coordinate else "(?:[0-9]{1,2}|[0-9]{4,})"
    for column in filter(is_text_column, sources):
        text = column.cast(pl.String)
        # A column that has only values like 12.000 holds integers written with three decimals.
        is_zero_padded = rule.field.kind == "count" and text.str.contains(r"^[0-9]+[.,]000$").all()
        pattern = r"([.,])000$" if is_zero_padded else rf"([.,]){fraction_pattern}$"
        marks.update(text.str.extract(pattern).unique().drop_nulls())
    return marks


def _has_ambiguous_numbers(rule: FieldRule, column: pl.Series) -> bool:
    value_type = rule.field.value_type
    if not isinstance(value_type, NumberType) or value_type.is_coordinate or not is_text_column(column):
        return False
    return column.cast(pl.String).str.contains(AMBIGUOUS_NUMBER_PATTERN).any()


def _convert_each_value(rule: FieldRule, column: pl.Series) -> tuple[pl.Series, list[RowError]]:
    """Apply `rule.convert_value` to each distinct value of `column`."""
    if column.dtype in (pl.Datetime, pl.Date):
        column = _to_python_datetimes(column)
    reasons: dict[str, None] = {}

    def convert_or_record(value: Any) -> Any:
        try:
            return rule.convert_value(value)
        except BadRecord as error:
            reasons[str(error)] = None
            return None

    converted = map_unique_values(column, convert_or_record, DTYPES[rule.field.kind])
    if not reasons:
        return converted, []
    failed = keep_where(column, converted.is_null())
    row_reasons = map_unique_values(failed, lambda value: _get_rejection(rule.convert_value, value), pl.String)
    return converted, [RowError(row_reasons.eq_missing(reason), reason) for reason in sorted(reasons)]


def _get_rejection(convert_value: Callable[[Any], Any], value: Any) -> str | None:
    try:
        convert_value(value)
    except BadRecord as error:
        return str(error)
    return None


def _to_python_datetimes(column: pl.Series) -> pl.Series:
    """Unlike `to_list`, this does not fail on a year above 9999."""
    epoch = datetime(1970, 1, 1, tzinfo=UTC if getattr(column.dtype, "time_zone", None) else None)
    offsets_ms = column.dt.epoch("ms").clip(*_DATETIME_CLIP_RANGE_MS).to_list()
    return make_object_column([None if ms is None else epoch + timedelta(milliseconds=ms) for ms in offsets_ms])
