"""Selects the source values of a field or skip condition from a chunk, without converting them.

The values can have several types: a JSON key can hold both strings and numbers, and fallback paths can have different
dtypes. They are therefore returned as one column per type, so that no value is cast before its conversion.
"""

from collections.abc import Iterable
from functools import reduce

import polars as pl

from curbcast.schemas.mapping.rules import FieldRule, format_join_part
from curbcast.schemas.skip_rules import FieldPath, SkipCondition
from curbcast.schemas.tables.column_ops import (
    is_all_null,
    is_text_column,
    keep_where,
    make_null_column,
    map_unique_values,
)
from curbcast.schemas.tables.table_file import Chunk, split_by_type

# Columns of the chunk's length. Each row is non-null in at most one of them, and a missing value in none.
type SourceColumns = list[pl.Series]


def select_source_columns(rule: FieldRule, chunk: Chunk) -> SourceColumns:
    """Return the values of `chunk` that `rule` reads, except those that the mapping's `null` lists."""
    columns = _join_columns(rule, chunk) if rule.is_joined else _coalesce_columns(rule.paths, chunk)
    if not rule.null_tokens:
        return columns
    return [keep_where(column, ~map_unique_values(column, rule.is_null_value, pl.Boolean)) for column in columns]


def evaluate_condition(condition: SkipCondition, chunk: Chunk) -> pl.Series:
    """Return a mask of the rows of `chunk` that match `condition`."""
    columns = _coalesce_columns(condition.paths, chunk)
    masks = [map_unique_values(column, condition.matches_value, pl.Boolean) for column in columns]
    return merge_columns(masks, chunk.row_count, pl.Boolean).fill_null(condition.matches_value(None))


def merge_columns(columns: list[pl.Series], size: int, dtype: type[pl.DataType]) -> pl.Series:
    """Return each row's first non-null value in `columns`, as a column of `size` rows that can be cast to `dtype`."""
    if not columns:
        return make_null_column(size, dtype)
    return reduce(lambda merged, column: merged.cast(dtype).fill_null(column.cast(dtype)), columns)


def _coalesce_columns(paths: Iterable[FieldPath], chunk: Chunk) -> SourceColumns:
    """Return each row's first value at `paths` that is not null, empty or NaN."""
    selected: SourceColumns = []
    for path in paths:
        if any(not column.has_nulls() for column in selected):
            break
        for typed_column in split_by_type(chunk.columns[path]) if path in chunk.columns else ():
            column = _replace_blanks_with_null(typed_column)
            for earlier_column in selected:
                column = keep_where(column, earlier_column.is_null())
            if not is_all_null(column):
                selected.append(column)
    return selected


def _replace_blanks_with_null(column: pl.Series) -> pl.Series:
    # Data frame libraries write NaN for a missing number.
    if column.dtype.is_float():
        return column.fill_nan(None)
    if column.dtype in (pl.String, pl.Categorical) and (column == "").any():
        return keep_where(column, column != "")
    return column


def _join_columns(rule: FieldRule, chunk: Chunk) -> SourceColumns:
    parts = []
    for path in rule.paths:
        texts = list(map(_format_join_parts, _coalesce_columns([path], chunk)))
        parts.append(merge_columns(texts, chunk.row_count, pl.String))
    return [pl.select(pl.concat_str(*parts, separator=rule.join_separator)).to_series()]


def _format_join_parts(column: pl.Series) -> pl.Series:
    if is_text_column(column) or column.dtype.is_integer():
        return column.cast(pl.String)
    return map_unique_values(column, format_join_part, pl.String)
