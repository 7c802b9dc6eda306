"""Applies a mapping's `explode` to a file of any format."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import override

import polars as pl

from curbcast.schemas.decoding.explode import flatten_arrays
from curbcast.schemas.decoding.field_extractor import get_nested
from curbcast.schemas.mapping.rules import is_array_index
from curbcast.schemas.skip_rules import FieldPath
from curbcast.schemas.tables.column_ops import cast_to_string, is_all_null, make_null_column, make_object_column
from curbcast.schemas.tables.table_file import Chunk, ColumnLocation, TableFile, build_column, extract_nested_column


class ExplodedFile(TableFile):
    """`file` with one row for each element of the array at `array_path`. A row keeps its record's line number."""

    def __init__(self, file: TableFile, array_path: FieldPath) -> None:
        self._file = file
        self._array_path = array_path
        super().__init__(replace(file.source, partition_values={}), self._read_element_keys())
        self.column_names += file.column_names
        self.notes = file.notes
        self.is_csv = file.is_csv
        self.position_unit = file.position_unit

    @override
    def find_column(self, path: FieldPath) -> ColumnLocation | None:
        if is_array_index(path[0]):
            return ColumnLocation(0, path[1:])
        return super().find_column(path) or self._file.find_column(path)

    @override
    def has_utc_timestamps(self, path: FieldPath) -> bool:
        element_path = (*self._array_path, "0", *self._resolve_element_path(path))
        return self._file.has_utc_timestamps(element_path) or self._file.has_utc_timestamps(path)

    @override
    def read_chunks(self, paths: Iterable[FieldPath]) -> Iterator[Chunk]:
        return self._read_stored_chunks(list(paths))

    @override
    def _read_stored_chunks(self, paths: Sequence[FieldPath]) -> Iterator[Chunk]:
        for chunk in self._file.read_chunks([self._array_path, *paths]):
            elements, rows = self._explode_chunk(chunk)
            columns = {}
            for path in paths:
                column = self._extract_element_column(elements, path)
                columns[path] = _coalesce(column, chunk.columns[path].gather(rows)) if path in chunk.columns else column
            is_empty = ~pl.int_range(chunk.row_count, eager=True).is_in(rows.implode())
            yield replace(
                chunk,
                columns=columns,
                line_numbers=chunk.line_numbers.gather(rows),
                empty_array_line_numbers=chunk.line_numbers.filter(is_empty).to_list(),
            )

    def _read_element_keys(self) -> list[str]:
        """Return the keys of the elements in the first chunk that has any."""
        if not self._file.has_column(self._array_path):
            return []
        for chunk in self._file.read_chunks([self._array_path]):
            elements, _ = self._explode_chunk(chunk)
            if isinstance(elements.dtype, pl.Struct):
                return elements.struct.fields
            if not is_all_null(elements):
                return list(dict.fromkeys(key for item in elements.to_list() if type(item) is dict for key in item))
        return []

    def _explode_chunk(self, chunk: Chunk) -> tuple[pl.Series, pl.Series]:
        """Return the elements of the arrays in `chunk`, and the index of each element's row."""
        arrays = chunk.columns.get(self._array_path, make_null_column(chunk.row_count, pl.String))
        if not isinstance(arrays.dtype, pl.List):
            elements, rows = flatten_arrays(arrays.to_list())
            return make_object_column(elements), pl.Series(rows, dtype=pl.Int64)
        frame = arrays.to_frame("element").with_row_index("row")
        frame = frame.explode("element", empty_as_null=False, keep_nulls=True)
        return frame["element"], frame["row"].cast(pl.Int64)

    def _resolve_element_path(self, path: FieldPath) -> FieldPath:
        """Return `path` with its first key spelled as in the elements."""
        location = None if is_array_index(path[0]) else super().find_column(path)
        return (self.column_names[location.column_index], *location.nested_path) if location else path

    def _extract_element_column(self, elements: pl.Series, path: FieldPath) -> pl.Series:
        element_path = self._resolve_element_path(path)
        if elements.dtype != pl.Object:
            return extract_nested_column(elements, element_path)
        column = build_column(get_nested(elements.to_list(), element_path))
        return cast_to_string(column) if self.is_csv else column


def _coalesce(element_column: pl.Series, record_column: pl.Series) -> pl.Series:
    """Return `element_column` with each null replaced from `record_column`, without casting any value."""
    if not element_column.has_nulls() or is_all_null(record_column):
        return element_column
    if is_all_null(element_column):
        return record_column
    pairs = zip(element_column.to_list(), record_column.to_list(), strict=True)
    return build_column([record_value if value is None else value for value, record_value in pairs])
