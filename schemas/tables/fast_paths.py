"""Vectorised conversion of the common valid values in a file's column.

Each fast path returns null for any value that it does not recognise, and never rejects one. `ColumnParser` passes
those values to `FieldRule.convert_value`, which defines the result.
"""

import polars as pl

from curbcast.schemas.events import MAX_ID_LENGTH
from curbcast.schemas.tables.column_ops import is_text_column, keep_between, keep_where
from curbcast.schemas.tables.timestamp_fast_paths import convert_timestamps
from curbcast.schemas.value_types import (
    AMBIGUOUS_NUMBER_PATTERN,
    COORDINATE_PAIR_PATTERN,
    MAX_EXACT_FLOAT,
    MAX_NUMBER_LENGTH,
    CategoryType,
    ConversionOptions,
    CountType,
    IdType,
    NumberType,
    TimestampType,
    ValueType,
)


def convert_common_values(column: pl.Series, value_type: ValueType, options: ConversionOptions) -> pl.Series | None:
    """Return the canonical values of `column`, with null for each unrecognised one, or None if no fast path applies."""
    match value_type:
        case CategoryType():
            return None
        case IdType():
            return _convert_ids(column)
        case TimestampType():
            return convert_timestamps(column, options)
        case CountType():
            numbers = _convert_numbers(column, value_type, options)
            return None if numbers is None else keep_where(numbers, numbers == numbers.round()).cast(pl.Int64)
        case NumberType():
            return _convert_numbers(column, value_type, options)
    return None


def _convert_ids(column: pl.Series) -> pl.Series | None:
    if column.dtype.is_integer():
        return column.cast(pl.String)
    if column.dtype.is_numeric():
        integers = column.cast(pl.Int64, strict=False)
        is_exact = (integers == column) & integers.is_between(-MAX_EXACT_FLOAT, MAX_EXACT_FLOAT, closed="none")
        return keep_where(integers, is_exact).cast(pl.String)
    if column.dtype == pl.String:
        has_valid_length = column.str.len_chars().is_between(1, MAX_ID_LENGTH)
        return column if has_valid_length.all() else keep_where(column, has_valid_length)
    # A categorical column keeps its encoding, which saves hashing every row's zone id in an OD count table.
    if is_text_column(column) and all(0 < len(value) <= MAX_ID_LENGTH for value in column.unique().drop_nulls()):
        return column
    return None


def _convert_numbers(column: pl.Series, number_type: NumberType, options: ConversionOptions) -> pl.Series | None:
    if options.coordinate_index is not None:
        numbers = _extract_coordinates(column, options.coordinate_index)
    elif column.dtype.is_numeric():
        numbers = column.cast(pl.Float64)
    elif is_text_column(column):
        numbers = _parse_numbers(_keep_short_text(column), number_type, options)
    else:
        return None
    if numbers is None:
        return None
    if options.scale:
        # Polars divides by multiplying with the reciprocal, which can differ from true division in the last bit.
        scaled = numbers.to_numpy() * options.scale.multiplier / options.scale.divisor
        numbers = pl.Series(scaled, nan_to_null=True)
    return keep_between(numbers, number_type.min_value, number_type.max_value)


def _keep_short_text(column: pl.Series) -> pl.Series:
    text = column.cast(pl.String)
    is_short = text.str.len_bytes() <= MAX_NUMBER_LENGTH
    return text if is_short.all() else keep_where(text, is_short)


def _parse_numbers(text: pl.Series, number_type: NumberType, options: ConversionOptions) -> pl.Series:
    if not number_type.is_coordinate and (is_ambiguous := text.str.contains(AMBIGUOUS_NUMBER_PATTERN)).any():
        is_recognised = ~is_ambiguous
        if decimal_mark := options.decimal_mark or number_type.default_decimal_mark:
            is_recognised |= text.str.contains(decimal_mark, literal=True)
        text = keep_where(text, is_recognised)
    numbers = text.cast(pl.Float64, strict=False)
    if numbers.null_count() == text.null_count():
        return numbers
    return text.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)


def _extract_coordinates(points: pl.Series, index: int) -> pl.Series | None:
    if is_text_column(points):
        return _keep_short_text(points).str.extract(COORDINATE_PAIR_PATTERN, index + 1).cast(pl.Float64)
    if isinstance(points.dtype, pl.List) and points.dtype.inner.is_numeric():
        return keep_where(points.list.get(index, null_on_oob=True), points.list.len() == 2).cast(pl.Float64)
    return None
