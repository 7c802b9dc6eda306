"""What CSV files and worksheets share: finding the header among rows of text cells, and cleaning the cells."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import polars as pl

from curbcast.schemas.errors import CurbcastError
from curbcast.schemas.mapping.rules import normalize_column_name
from curbcast.schemas.skip_rules import FieldPath
from curbcast.schemas.tables.table_file import ColumnLocation, extract_nested_column
from curbcast.schemas.value_types import NULL_TOKENS

MAX_HEADER_LINE = 100
LINE_COLUMN = "line"
_MAX_HEADER_CELL_LENGTH = 200
# A row looks like a header if at least this fraction of its cells do not start with a digit.
_MIN_HEADER_NAME_FRACTION = 0.75
# With this many known names, a row is a header even if the mapping has `columns`.
_MIN_KNOWN_NAMES = 2
# A coordinate, a time or an epoch.
_DATA_CELL = re.compile(r"\s*-?(?:[0-9]+[.,:/-][0-9]|[0-9]{9})[0-9.,:/+TZ -]*")
_NULL_CELLS = sorted({"NaN", *(cell for token in NULL_TOKENS for cell in (token, token.upper(), token.title()))})


class HeaderScore(NamedTuple):
    """Of two candidates for the header, the one with the greater score is chosen."""

    expected_count: int
    is_header_like: bool
    has_names: bool
    negative_line_number: int
    width: int


class Header(NamedTuple):
    """The column `names`, and the `line_number` after which the data starts."""

    names: list[str]
    line_number: int
    score: HeaderScore


def find_header(rows: Sequence[Sequence[str]], expected_names: Collection[str], column_names: Sequence[str]) -> Header:
    """Choose the first of `rows` with the most `expected_names`, or else the first that is as wide as the data rows.

    If no row has known names and the mapping gives `column_names`, those are the header, and all `rows` are data.
    """
    known_names = {*expected_names, *map(normalize_column_name, column_names)}
    width_counts = Counter(len(row) for row in rows if row)
    modal_width = max(width_counts, key=width_counts.__getitem__, default=0)
    # A spreadsheet pads every row to the last column that was ever formatted.
    used_width = sum(map(any, zip(*(row for row in rows if len(row) == modal_width), strict=True)))
    scores = []
    for line_number, row in enumerate(rows, start=1):
        names = {normalize_column_name(cell[:_MAX_HEADER_CELL_LENGTH]) for cell in set(row)} - {""}
        non_numeric_count = sum(not name[0].isdigit() for name in names)
        is_header_like = 1 < modal_width <= len(row) and non_numeric_count >= _MIN_HEADER_NAME_FRACTION * used_width
        scores.append(HeaderScore(len(names & known_names), is_header_like, bool(names), -line_number, len(row)))
    score = max(scores)
    if column_names and score.expected_count < _MIN_KNOWN_NAMES:
        return Header(list(column_names), 0, HeaderScore(0, modal_width == len(column_names), True, 0, modal_width))
    line_number = -score.negative_line_number
    return Header([name.strip() for name in rows[line_number - 1]], line_number, score)


def reject_missing_header(header: Header, path: Path) -> None:
    """Raise a `CurbcastError` that names `path` if `header` is a row of data."""
    if header.score.expected_count or not header.line_number:
        return
    if data_cell := next(filter(_DATA_CELL.fullmatch, header.names), None):
        raise CurbcastError(
            f"{path}: the header is missing; line {header.line_number} has values such as {data_cell[:40]}. "
            'Add a header, or name the columns in the mapping: columns = ["courier_id", ...]'
        )


def drop_empty_rows(rows: pl.DataFrame) -> pl.DataFrame:
    """Return `rows` without those whose cells, other than `LINE_COLUMN`, are all blank."""
    # Checking the first column alone is enough for most chunks.
    if not (rows.to_series(0).str.strip_chars().fill_null("") == "").any():
        return rows
    is_blank = pl.exclude(LINE_COLUMN).str.strip_chars().fill_null("") == ""
    return rows.filter(~pl.all_horizontal(is_blank))


def select_cells(rows: pl.DataFrame, locations: Mapping[FieldPath, ColumnLocation]) -> dict[FieldPath, pl.Series]:
    """Return the cleaned cells at each of `locations`. A column of `rows` is named by its index in the file."""
    indexes = {location.column_index for location in locations.values()}
    cells = {index: _normalize_cells(rows[str(index)]) for index in indexes}
    return {
        path: extract_nested_column(cells[location.column_index], location.nested_path)
        for path, location in locations.items()
    }


def _normalize_cells(cells: pl.Series) -> pl.Series:
    """Strip whitespace from `cells`, and replace the null tokens with null."""
    cells = cells.str.strip_chars()
    is_null_token = cells.is_in(_NULL_CELLS).fill_null(False)
    return cells.set(is_null_token, None) if is_null_token.any() else cells
