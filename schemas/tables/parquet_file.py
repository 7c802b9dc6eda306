"""Reads the requested columns of a Parquet file, one batch of rows at a time.

pyarrow decodes the file, because Polars exposes no physical types and panics on a time zone such as +05:30.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, override

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from curbcast.schemas.errors import CurbcastError
from curbcast.schemas.mapping.rules import is_array_index
from curbcast.schemas.skip_rules import FieldPath
from curbcast.schemas.tables import table_file
from curbcast.schemas.tables.source_file import SourceFile
from curbcast.schemas.tables.table_file import Chunk, TableFile, extract_nested_column

# `export` marks its files with this key in the Parquet metadata.
EXPORT_METADATA_KEY = "curbcast.export"


class ParquetFile(TableFile):
    position_unit = "row"

    def __init__(self, source: SourceFile, envelopes: Sequence[FieldPath]) -> None:
        with _open_parquet(source) as parquet:
            super().__init__(source, parquet.schema_arrow.names, envelopes)
            self.is_export = EXPORT_METADATA_KEY.encode() in (parquet.metadata.metadata or {})
            self._int96_leaf_paths = [leaf.path for leaf in parquet.schema if leaf.physical_type == "INT96"]

    @override
    def has_utc_timestamps(self, path: FieldPath) -> bool:
        """Spark, Hive and Athena write INT96 timestamps in UTC, but that type cannot declare a time zone."""
        if (location := self.find_column(path)) is None:
            return False
        name = self.column_names[location.column_index]
        suffix = "".join(f".{step}" for step in location.nested_path[-1:] if not is_array_index(step))
        return any(f"{leaf}.".startswith(f"{name}.") and leaf.endswith(suffix) for leaf in self._int96_leaf_paths)

    @override
    def _read_stored_chunks(self, paths: Sequence[FieldPath]) -> Iterator[Chunk]:
        locations = self._locate_columns(paths)
        names = sorted({self.column_names[location.column_index] for location in locations.values()})
        first_row_number = 1
        with _open_parquet(self.source) as parquet:
            for batch in parquet.iter_batches(table_file.CHUNK_ROWS, columns=names):
                row_numbers = pl.int_range(first_row_number, first_row_number + batch.num_rows, eager=True)
                first_row_number += batch.num_rows
                top_level_columns = {name: _convert_array(batch[name]) for name in names}
                columns = {
                    path: extract_nested_column(top_level_columns[self.column_names[column_index]], nested_path)
                    for path, (column_index, nested_path) in locations.items()
                }
                chunk = Chunk(columns, line_numbers=row_numbers)
                if (deleted_indexes := self.source.deleted_row_indexes) is not None:
                    chunk.drop_rows((row_numbers - 1).is_in(deleted_indexes.cast(pl.Int64).implode()))
                yield chunk


@contextmanager
def _open_parquet(source: SourceFile) -> Iterator[Any]:
    """Yield pyarrow's reader for `source`, and convert its errors to a `CurbcastError`."""
    with source.open_seekable() as file:
        try:
            # In nanoseconds, an INT96 value after the year 2262 would overflow to a plausible time.
            yield pq.ParquetFile(
                file, coerce_int96_timestamp_unit="ms", pre_buffer=False, arrow_extensions_enabled=False
            )
        except (pa.ArrowException, OSError, UnicodeError) as error:
            raise CurbcastError(f"{source.path} cannot be read: {str(error).splitlines()[0]}") from None


def _convert_array(array: Any) -> pl.Series:
    return pl.Series(array.cast(_replace_time_zones(array.type)))


def _replace_time_zones(data_type: Any) -> Any:
    """Return the Arrow `data_type` with each time zone replaced by UTC, which changes no instant."""
    if pa.types.is_timestamp(data_type) and data_type.tz:
        return pa.timestamp(data_type.unit, "UTC")
    if pa.types.is_struct(data_type):
        return pa.struct([field.with_type(_replace_time_zones(field.type)) for field in data_type])
    if pa.types.is_list(data_type) or pa.types.is_large_list(data_type):
        return pa.large_list(_replace_time_zones(data_type.value_type))
    return data_type
