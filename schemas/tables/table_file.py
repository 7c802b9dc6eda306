"""The interface of every file format: chunks of source columns, addressed by field path."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from types import NoneType
from typing import Any, NamedTuple

import polars as pl

from curbcast.schemas.decoding.field_extractor import parse_json_text
from curbcast.schemas.errors import CurbcastError
from curbcast.schemas.mapping.rules import RECORD_KEY, is_array_index, normalize_column_name
from curbcast.schemas.skip_rules import FieldPath
from curbcast.schemas.tables.column_ops import keep_where, make_null_column, make_object_column, map_unique_values
from curbcast.schemas.tables.source_file import SourceFile
from curbcast.schemas.value_types import MAX_EXACT_FLOAT
from curbcast.schemas.wrapped_values import unwrap_value

CHUNK_ROWS = 400_000
CHUNK_BYTES = 8 * 2**20

_DTYPES_BY_PYTHON_TYPE = {str: pl.String, int: pl.Int64, float: pl.Float64, bool: pl.Boolean}


class BadRow(NamedTuple):
    """An invalid row. `content` is its cells by column name, or its text if it could not be split into cells."""

    line_number: int
    reason: str
    content: str | dict[str, str | None]


@dataclass
class Chunk:
    """Consecutive rows of a file. The malformed rows, deletions and empty exploded arrays are not in `columns`."""

    columns: dict[FieldPath, pl.Series]
    line_numbers: pl.Series
    malformed_rows: list[BadRow] = field(default_factory=list)
    deletion_line_numbers: list[int] = field(default_factory=list)
    empty_array_line_numbers: list[int] = field(default_factory=list)

    @property
    def row_count(self) -> int:
        return len(self.line_numbers)

    def drop_rows(self, mask: pl.Series) -> None:
        """Remove the rows for which `mask` is true."""
        self.columns = {path: column.filter(~mask) for path, column in self.columns.items()}
        self.line_numbers = self.line_numbers.filter(~mask)


class ColumnLocation(NamedTuple):
    """The index of a file's column, and the path into that column's nested values."""

    column_index: int
    nested_path: FieldPath


def to_column_path(path: FieldPath) -> FieldPath:
    """Replace `$key` in `path` with `key`, the column in which a topic dump has the record's key."""
    return ("key", *path[1:]) if path[0] == RECORD_KEY else path


class TableFile(ABC):
    """An open history file. A field may also be inside one of `envelopes`.

    `column_names` has the top-level `stored_names`, and then the other partition columns of `source`.
    """

    # CSV cells have no types, and are often written by hand or by a spreadsheet.
    is_csv = False
    # `export` writes the native layout, to which no mapping applies.
    is_export = False
    # What a position in the file is called in messages.
    position_unit = "line"
    # The paths at which an unreadable value does not make a row malformed.
    optional_paths: frozenset[FieldPath] = frozenset()

    def __init__(self, source: SourceFile, stored_names: Sequence[str], envelopes: Sequence[FieldPath] = ()) -> None:
        self.source = source
        self.path = source.path
        # What the user should know about how the file is read.
        self.notes: list[str] = []
        self._envelopes = envelopes
        self._stored_column_count = len(stored_names)
        normalized_stored_names = set(map(normalize_column_name, stored_names))
        self.partition_values = {
            name: value
            for name, value in source.partition_values.items()
            if normalize_column_name(name) not in normalized_stored_names
        }
        self.column_names = [*stored_names, *self.partition_values]
        self._indexes_by_normalized_name: dict[str, list[int]] = {}
        for index, name in enumerate(self.column_names):
            self._indexes_by_normalized_name.setdefault(normalize_column_name(name), []).append(index)

    def read_chunks(self, paths: Iterable[FieldPath]) -> Iterator[Chunk]:
        """Yield the columns at `paths` from the start of the file. A path that the file lacks may be omitted."""
        stored_paths = []
        constants = {}
        for path in paths:
            location = self.find_column(path)
            if location and location.column_index >= self._stored_column_count and not location.nested_path:
                constants[path] = self.partition_values[self.column_names[location.column_index]]
            elif location is None or location.column_index < self._stored_column_count:
                stored_paths.append(path)
        for chunk in self._read_stored_chunks(stored_paths):
            for path, value in constants.items():
                chunk.columns[path] = pl.repeat(value, chunk.row_count, dtype=pl.String, eager=True)
            yield chunk

    @abstractmethod
    def _read_stored_chunks(self, paths: Sequence[FieldPath]) -> Iterator[Chunk]:
        """Yield the columns at `paths`, none of which is a partition column."""

    def has_column(self, path: FieldPath) -> bool:
        return self.find_column(path) is not None

    def has_utc_timestamps(self, path: FieldPath) -> bool:
        """Return whether the format defines the naive timestamps at `path` as UTC."""
        return False

    def find_column(self, path: FieldPath) -> ColumnLocation | None:
        """Locate `path`, preferring the column whose dotted name is the longest prefix of it."""
        enveloped_paths = [(*envelope, *path) for envelope in self._envelopes]
        for full_path in (*enveloped_paths, to_column_path(path)):
            for prefix_length in range(len(full_path), 0, -1):
                column_index = self._find_column_index(".".join(full_path[:prefix_length]))
                if column_index is not None:
                    return ColumnLocation(column_index, full_path[prefix_length:])
        return None

    def _locate_columns(self, paths: Iterable[FieldPath]) -> dict[FieldPath, ColumnLocation]:
        return {path: location for path in paths if (location := self.find_column(path))}

    def _find_column_index(self, name: str) -> int | None:
        """An exact match has priority over a normalized one. Raises `CurbcastError` if the match is not unique."""
        normalized_name = normalize_column_name(name)
        similar_indexes = self._indexes_by_normalized_name.get(normalized_name, [])
        exact_indexes = [index for index in similar_indexes if self.column_names[index].strip() == name]
        indexes = exact_indexes or (similar_indexes if normalized_name else [])
        if len(indexes) > 1:
            raise CurbcastError(f"{self.path}: columns {indexes[0] + 1} and {indexes[1] + 1} are both named `{name}`")
        return indexes[0] if indexes else None


def extract_nested_column(column: pl.Series, steps: FieldPath) -> pl.Series:
    """Follow `steps` into the structs, lists or JSON text of `column`."""
    for index, step in enumerate(steps):
        if column.dtype == pl.String:
            json_path = "".join(f"[{key}]" if is_array_index(key) else f"['{key}']" for key in steps[index:])
            return _unwrap_json_cells(column.str.json_path_match("$" + json_path))
        if isinstance(column.dtype, pl.Struct) and step in column.struct.fields:
            column = column.struct.field(step)
        elif isinstance(column.dtype, pl.List | pl.Array) and is_array_index(step):
            lists = column if isinstance(column.dtype, pl.List) else column.arr.to_list()
            column = lists.list.get(int(step), null_on_oob=True)
        else:
            return make_null_column(len(column), pl.String)
    return column


def _unwrap_json_cells(cells: pl.Series) -> pl.Series:
    """Replace each JSON object in `cells` that encodes a scalar, such as MongoDB's `$oid`, with that scalar's text."""

    def unwrap_cell(text: str) -> str:
        scalar = unwrap_value(parse_json_text(text))
        return text if scalar is None or type(scalar) in (dict, bytes) else str(scalar)

    is_object = cells.str.starts_with("{")
    if not is_object.any():
        return cells
    return map_unique_values(keep_where(cells, is_object), unwrap_cell, pl.String).fill_null(cells)


def build_column(values: list[Any]) -> pl.Series:
    """Return the JSON `values` as a typed column if one dtype holds them all exactly, else as an Object column."""
    value_types = set(map(type, values)) - {NoneType} or {str}
    with suppress(TypeError, OverflowError):
        if value_types == {int, float}:
            column = pl.Series(values, dtype=pl.Float64)
            if (column.abs() < MAX_EXACT_FLOAT).all():
                return column
        elif len(value_types) == 1 and (dtype := _DTYPES_BY_PYTHON_TYPE.get(value_types.pop())):
            return pl.Series(values, dtype=dtype)
    return make_object_column(values)


def split_by_type(column: pl.Series) -> list[pl.Series]:
    """Split an Object `column` into one column for each type of value. Any other column is returned whole."""
    if column.dtype != pl.Object:
        return [column]
    values = column.to_list()
    return [
        build_column([value if type(value) is value_type else None for value in values])
        for value_type in dict.fromkeys(map(type, values))
        if value_type is not NoneType
    ]
