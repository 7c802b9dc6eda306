"""Detects a file's format from its content, and opens it."""

import gzip
import zlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from zipfile import BadZipFile

import polars as pl
from fastexcel import FastExcelError

from curbcast.schemas.errors import CurbcastError
from curbcast.schemas.skip_rules import FieldPath
from curbcast.schemas.tables.csv_file import CsvFile
from curbcast.schemas.tables.json_array import JsonArrayText
from curbcast.schemas.tables.json_file import JsonLinesFile
from curbcast.schemas.tables.parquet_file import ParquetFile
from curbcast.schemas.tables.source_file import ZIP_MAGIC, SourceFile
from curbcast.schemas.tables.table_file import TableFile
from curbcast.schemas.tables.text_io import TextSource
from curbcast.schemas.tables.workbook_file import WorkbookFile

_PARQUET_MAGIC = b"PAR1"
_XLS_MAGIC = b"\xd0\xcf\x11\xe0"
_COMMENT_PREFIXES = ("//", "#", "```")
_READ_ERRORS = (
    pl.exceptions.PolarsError,
    FastExcelError,
    BadZipFile,
    gzip.BadGzipFile,
    zlib.error,
    EOFError,
)


@contextmanager
def wrap_read_errors(path: Path) -> Iterator[None]:
    """Convert the errors from reading a corrupt or truncated file to a `CurbcastError` that names `path`."""
    try:
        yield
    except _READ_ERRORS as error:
        reason = str(error).partition("\n")[0] or "it is truncated"
        raise CurbcastError(f"{path} cannot be read: {reason}") from None


def open_table(
    source: SourceFile,
    expected_names: Collection[str] = (),
    envelopes: Sequence[FieldPath] = (),
    column_names: Sequence[str] = (),
) -> TableFile:
    """Open the Parquet, XLSX, JSON or CSV file `source`. Raises `CurbcastError` for any other file.

    `expected_names` are the normalized column names that distinguish a header from a title line. `column_names` apply
    to a CSV file or a sheet that has no header.
    """
    with wrap_read_errors(source.path):
        magic = source.read_prefix(len(_PARQUET_MAGIC))
        if magic == _PARQUET_MAGIC:
            return ParquetFile(source, envelopes)
        if magic == ZIP_MAGIC:
            return WorkbookFile(source, expected_names, envelopes, column_names)
        if magic == _XLS_MAGIC:
            raise CurbcastError(f"{source.path} is an XLS or encrypted workbook: save it as XLSX or CSV")
        text = TextSource(source)
        file = _open_text_table(text, expected_names, envelopes, column_names)
    if not text.encoding.lower().startswith("utf"):
        file.notes.append(f"{source.path} is read as {text.encoding}; if it has another encoding, save it as UTF-8")
    return file


def _open_text_table(
    text: TextSource, expected_names: Collection[str], envelopes: Sequence[FieldPath], column_names: Sequence[str]
) -> TableFile:
    lines = text.read_first_lines()
    if not any(map(str.strip, lines)):
        raise CurbcastError(f"{text.source.path} is empty, or starts with too many blank lines")
    first_line = next((line.strip() for line in lines if line.strip() and not line.startswith(_COMMENT_PREFIXES)), "")
    if first_line == "[" or first_line.replace(" ", "").startswith("[{"):
        array_text = JsonArrayText(text.source)
        file = JsonLinesFile(array_text, array_text.read_first_lines(), envelopes)
        file.position_unit = "element"
        return file
    if first_line == "{":
        raise CurbcastError(f"{text.source.path} has objects that span lines: write one object a line (jq -c .)")
    if first_line.startswith("{"):
        return JsonLinesFile(text, lines, envelopes)
    return CsvFile(text, lines, expected_names, envelopes, column_names)
