"""Applies a mapping's `explode`, which gives one row for each element of an array."""

from typing import Any

from curbcast.schemas.decoding.field_extractor import Column, ExtractedColumns, get_nested, parse_json_text
from curbcast.schemas.skip_rules import FieldPath


def flatten_arrays(arrays: Column) -> tuple[Column, list[int]]:
    """Return the elements of all `arrays`, and the index of each element's array.

    An array may be JSON text. Any other value, including None, counts as an array with itself as the only element.
    """
    elements: list[Any] = []
    array_indexes: list[int] = []
    for index, value in enumerate(map(parse_json_text, arrays)):
        array = value if type(value) is list else [value]
        elements += array
        array_indexes += [index] * len(array)
    return elements, array_indexes


def explode_rows(extracted: ExtractedColumns, array_path: FieldPath) -> None:
    """Replace each row of `extracted` with one for each element at `array_path`. An element's values have priority."""
    elements, rows = flatten_arrays(extracted.columns[array_path])
    extracted.columns = {
        path: [
            column[row] if value is None else value for value, row in zip(get_nested(elements, path), rows, strict=True)
        ]
        for path, column in extracted.columns.items()
    }
    extracted.record_indexes = list(map(extracted.get_record_indexes().__getitem__, rows))
    extracted.row_count = len(rows)
