"""Reads CSV files with any common separator, title lines above the header, and ragged or empty rows."""

import csv
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import compress
from typing import override

import polars as pl

from curbcast.schemas.skip_rules import FieldPath
from curbcast.schemas.tables import cell_grid, table_file
from curbcast.schemas.tables.cell_grid import LINE_COLUMN
from curbcast.schemas.tables.table_file import BadRow, Chunk, TableFile
from curbcast.schemas.tables.text_io import TextBlock, TextSource

# In order of preference.
_SEPARATORS = ",;\t|"
# A quote that is not closed within this many lines is treated as unbalanced.
_MAX_LINES_PER_CELL = 50
# Polars detects a row with too many cells only if it loads every column. Past these limits that takes too much memory.
_MAX_LOADED_COLUMNS = 1000
_MAX_LOADED_CELLS = 8_000_000


class CsvFile(TableFile):
    """Reads `text`, whose header is among its first `lines`. See `cell_grid.find_header` for the other parameters."""

    is_csv = True

    def __init__(
        self,
        text: TextSource,
        lines: list[str],
        expected_names: Collection[str],
        envelopes: Sequence[FieldPath],
        column_names: Sequence[str],
    ) -> None:
        lines = lines[: cell_grid.MAX_HEADER_LINE]
        headers = {
            separator: cell_grid.find_header(
                [_split_leniently(line, separator) for line in lines], expected_names, column_names
            )
            for separator in _SEPARATORS
        }
        self._text = text
        self._separator = max(headers, key=lambda separator: headers[separator].score)
        header = headers[self._separator]
        cell_grid.reject_missing_header(header, text.source.path)
        self._header_line_number = header.line_number
        super().__init__(text.source, header.names, envelopes)

    @override
    def _read_stored_chunks(self, paths: Sequence[FieldPath]) -> Iterator[Chunk]:
        locations = self._locate_columns(paths)
        column_indexes = sorted({0, *(location.column_index for location in locations.values())})
        max_lines = min(table_file.CHUNK_ROWS, _MAX_LOADED_CELLS // len(column_indexes))
        for block in self._text.read_blocks(self._header_line_number, max_lines, _MAX_LINES_PER_CELL):
            malformed_rows: list[BadRow] = []
            rows = self._parse_regular_rows(block)
            if rows is None:
                rows, malformed_rows = self._parse_irregular_rows(block, column_indexes)
            yield Chunk(cell_grid.select_cells(rows, locations), rows[LINE_COLUMN], malformed_rows)

    def _parse_regular_rows(self, block: TextBlock) -> pl.DataFrame | None:
        """Parse `block` with Polars. Returns None unless each line is one row that fits the header."""
        text = block.text
        column_count = self._stored_column_count
        if column_count > _MAX_LOADED_COLUMNS or column_count * block.newline_count > 2 * _MAX_LOADED_CELLS:
            return None
        # Polars does not skip spaces before a quote. Searching for one character first is much faster.
        if '"' in text and ' "' in text:
            return None
        unterminated_line = text[text.rfind("\n") + 1 :]
        if unterminated_line and len(_split_leniently(unterminated_line, self._separator)) != column_count:
            return None
        schema = {str(index): pl.String for index in range(column_count)}
        with suppress(pl.exceptions.PolarsError):
            rows = pl.read_csv(text.encode(), has_header=False, separator=self._separator, schema=schema)
            if len(rows) == block.newline_count + bool(unterminated_line):
                line_numbers = pl.int_range(block.first_line_number, block.first_line_number + len(rows))
                return cell_grid.drop_empty_rows(rows.rechunk().with_columns(line_numbers.alias(LINE_COLUMN)))
        return None

    def _parse_irregular_rows(self, block: TextBlock, column_indexes: list[int]) -> tuple[pl.DataFrame, list[BadRow]]:
        """Return the columns at `column_indexes` of the non-empty rows of `block`, and its malformed lines."""
        lines = block.text.split("\n")
        column_count = self._stored_column_count
        loaded_count = column_indexes[-1] + 1
        rows = []
        line_numbers = []
        malformed_rows = []
        end = 0
        for start in compress(range(len(lines)), lines):
            if start < end:
                continue
            cells, end = self._parse_row(lines, start)
            if cells is None:
                reason = "the row has a quote that does not close its cell"
            elif not any(map(str.strip, cells)):
                continue
            elif len(cells) > column_count and any(map(str.strip, cells[column_count:])):
                reason = "the row has more cells than the header; quote those that hold the separator"
            elif len(cells) < column_count and end == len(lines):
                reason = "the file ends in the middle of this row"
            else:
                # Spreadsheets and hand-written files omit trailing empty cells.
                cells += [""] * (loaded_count - len(cells))
                rows.append(tuple(map(cells.__getitem__, column_indexes)))
                line_numbers.append(block.first_line_number + start)
                continue
            malformed_rows.append(BadRow(block.first_line_number + start, reason, lines[start]))
        schema = {str(index): pl.String for index in column_indexes}
        frame = pl.DataFrame(list(zip(*rows, strict=True)) or None, schema, orient="col")
        return frame.with_columns(pl.Series(LINE_COLUMN, line_numbers, dtype=pl.Int64)), malformed_rows

    def _parse_row(self, lines: list[str], start: int) -> tuple[list[str] | None, int]:
        """Return the cells of the row at index `start` of `lines`, and the index of the next row.

        For an unbalanced quote the cells are None, and only that one line is consumed.
        """
        line = lines[start]
        if '"' not in line:
            return line.split(self._separator), start + 1
        row_lines = (lines[index] + "\n" for index in range(start, min(start + _MAX_LINES_PER_CELL, len(lines))))
        reader = csv.reader(row_lines, delimiter=self._separator, skipinitialspace=True, strict=True)
        with suppress(csv.Error):
            cells = next(reader)
            if reader.line_num == 1 or len(cells) == self._stored_column_count:
                return cells, start + reader.line_num
        return None if line.count('"') % 2 else _split_leniently(line, self._separator), start + 1


def _split_leniently(line: str, separator: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return [line]
