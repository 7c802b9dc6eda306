"""Reads one sheet of an XLSX workbook as text cells."""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import override
from zipfile import ZipFile

import polars as pl
from fastexcel import ExcelReader, read_excel

from curbcast.schemas.errors import CurbcastError
from curbcast.schemas.skip_rules import FieldPath
from curbcast.schemas.tables import cell_grid, table_file
from curbcast.schemas.tables.cell_grid import LINE_COLUMN, Header
from curbcast.schemas.tables.source_file import SourceFile, check_archive
from curbcast.schemas.tables.table_file import Chunk, TableFile

# fastexcel allocates the whole rectangle around a sheet's values, and aborts the process if that fails.
MAX_SHEET_CELLS = 30_000_000
# The column letters and the row number of a cell element that is not empty.
_CELL_REFERENCE = re.compile(rb"""[<:]c\s(?:[^<>]{0,200}\s)?r=["']([A-Za-z]+)([0-9]{1,10})["'][^<>/]{0,200}>""")
# fastexcel formats a time of day with this date, and a date with this time.
_TIME_ONLY_PREFIX = "1899-12-31 "
_DATE_ONLY_SUFFIX = " 00:00:00"
# A numeric cell holds 15 significant digits.
_LONG_INTEGER_PATTERN = r"^[0-9]{16,}$"


class WorkbookFile(TableFile):
    """The visible sheet of `source` whose header has the most `expected_names`. See `cell_grid.find_header`."""

    is_csv = True
    position_unit = "row"

    def __init__(
        self,
        source: SourceFile,
        expected_names: Collection[str],
        envelopes: Sequence[FieldPath],
        column_names: Sequence[str],
    ) -> None:
        _check_workbook(source)
        headers = _find_sheet_headers(source, expected_names, column_names)
        if not headers:
            raise CurbcastError(f"{source.path} is empty")
        ranks = {name: (header.score.expected_count, header.score.is_header_like) for name, header in headers.items()}
        self._sheet_name, *tied_names = (name for name, rank in ranks.items() if rank == max(ranks.values()))
        if tied_names and expected_names and max(ranks.values()) > (0, False):
            raise CurbcastError(
                f"{source.path}: the sheets {self._sheet_name!r} and {tied_names[0]!r} fit equally well; "
                "save each sheet to read as a file of its own"
            )
        self._header = headers.pop(self._sheet_name)
        cell_grid.reject_missing_header(self._header, source.path)
        super().__init__(source, self._header.names, envelopes)
        if headers:
            self.notes.append(
                f"{source.path}: read the sheet {self._sheet_name!r}, not {', '.join(map(repr, headers))}"
            )

    @override
    def _read_stored_chunks(self, paths: Sequence[FieldPath]) -> Iterator[Chunk]:
        locations = self._locate_columns(paths)
        workbook = _open_workbook(self.source)
        rows = _load_cells(workbook, self._sheet_name, self._header.line_number)
        if rows.is_empty():
            return
        first_line_number = self._header.line_number + 1
        rows = rows.with_columns(pl.int_range(first_line_number, first_line_number + len(rows)).alias(LINE_COLUMN))
        for index in {location.column_index for location in locations.values()}:
            cells = rows.get_column(str(index), default=pl.Series(str(index), [None] * len(rows), pl.String))
            rows = rows.with_columns(self._restore_cell_formats(workbook, cells, index))
        for chunk_rows in cell_grid.drop_empty_rows(rows).iter_slices(table_file.CHUNK_ROWS):
            yield Chunk(cell_grid.select_cells(chunk_rows, locations), chunk_rows[LINE_COLUMN])

    def _restore_cell_formats(self, workbook: ExcelReader, cells: pl.Series, column_index: int) -> pl.Series:
        """Return the `cells` of the column at `column_index` as a spreadsheet would write them to CSV."""
        cells = cells.str.strip_prefix(_TIME_ONLY_PREFIX)
        if cells.str.ends_with(_DATE_ONLY_SUFFIX).all():
            return cells.str.strip_suffix(_DATE_ONLY_SUFFIX)
        is_long = cells.str.contains(_LONG_INTEGER_PATTERN)
        if not is_long.any():
            return cells
        sheet = workbook.load_sheet(
            self._sheet_name,
            header_row=None,
            skip_rows=self._header.line_number,
            schema_sample_rows=None,
            use_columns=lambda column: column.index == column_index,
        )
        if sheet.selected_columns[0].dtype == "string":
            return cells
        # In this form, an id is reported as having lost digits.
        return cells.scatter(is_long.arg_true(), [f"{float(cell):.14E}" for cell in cells.filter(is_long)])


def _open_workbook(source: SourceFile) -> ExcelReader:
    # Given a path, fastexcel would choose the format by the file's extension.
    with source.open_seekable() as file:
        return read_excel(file.read())


def _load_cells(
    workbook: ExcelReader, sheet_name: str, skipped_rows: int, row_count: int | None = None
) -> pl.DataFrame:
    """Return `row_count` rows of a sheet after the first `skipped_rows`, with each column named by its index."""
    sheet = workbook.load_sheet(sheet_name, header_row=None, skip_rows=skipped_rows, n_rows=row_count, dtypes="string")
    cells = pl.DataFrame(sheet if sheet.visible == "visible" else None)
    cells.columns = list(map(str, range(cells.width)))
    return cells


def _find_sheet_headers(
    source: SourceFile, expected_names: Collection[str], column_names: Sequence[str]
) -> dict[str, Header]:
    """Return the header of each visible sheet of `source` that is not empty."""
    workbook = _open_workbook(source)
    headers = {}
    for sheet_name in workbook.sheet_names:
        if rows := _load_cells(workbook, sheet_name, 0, cell_grid.MAX_HEADER_LINE).fill_null("").rows():
            headers[sheet_name] = cell_grid.find_header(rows, expected_names, column_names)
    return headers


def _check_workbook(source: SourceFile) -> None:
    """Raise `CurbcastError` if `source` is not an XLSX workbook, or exceeds a limit."""
    with source.open_seekable() as file, ZipFile(file) as archive:
        if "xl/workbook.xml" not in archive.namelist():
            raise CurbcastError(f"{source.path} is not XLSX: save it as XLSX or CSV, or unpack it")
        check_archive(archive, source.path)
        for info in archive.infolist():
            if _count_sheet_cells(archive.read(info)) > MAX_SHEET_CELLS:
                raise CurbcastError(
                    f"{source.path} has a sheet that spans more than {MAX_SHEET_CELLS:,} cells, the limit: "
                    "delete any stray cell far from the table, or save it as CSV"
                )


def _count_sheet_cells(sheet_xml: bytes) -> int:
    """Return the area of the rectangle from A1 to the last row and column of `sheet_xml` that have a value."""
    column_labels = set()
    row_count = 0
    for match in _CELL_REFERENCE.finditer(sheet_xml):
        column_labels.add(match[1])
        row_count = max(row_count, int(match[2]))
    column_count = 0
    for letter in max(column_labels, key=lambda label: (len(label), label.upper()), default=b"").upper():
        column_count = column_count * 26 + letter - ord("A") + 1
    return row_count * column_count
