"""Reads JSON Lines files with the field extractor that topics use."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import compress
from typing import Any, override

import polars as pl

from curbcast.schemas.decoding.connect_json import decode_connect_decimals
from curbcast.schemas.decoding.field_extractor import ExtractedColumns, get_nested, parse_json_text
from curbcast.schemas.decoding.lenient_extractor import LenientExtractor
from curbcast.schemas.skip_rules import FieldPath
from curbcast.schemas.tables.table_file import BadRow, Chunk, TableFile, build_column, to_column_path
from curbcast.schemas.tables.text_io import TextSource


class JsonLinesFile(TableFile):
    """`column_names` and `sample` come from the first `lines`, but a key that first appears later is also read."""

    def __init__(self, text: TextSource, lines: list[str], envelopes: Sequence[FieldPath]) -> None:
        self._text = text
        records = []
        for line in lines:
            with suppress(ValueError, RecursionError):
                # Unlike msgspec, the standard library accepts the NaN that it writes.
                records.append(decode_connect_decimals(line.encode()) or json.loads(line))
        unwrapped_rows = [
            row for envelope in envelopes for row in map(parse_json_text, get_nested(records, envelope)) if row
        ]
        self._record_envelopes = envelopes if unwrapped_rows else ()
        rows = [row for row in unwrapped_rows or records if type(row) is dict]
        super().__init__(text.source, list(dict.fromkeys(key for row in rows for key in row)))
        self.sample: list[dict[str, Any]] = [row | self.partition_values for row in rows]

    @override
    def _read_stored_chunks(self, paths: Sequence[FieldPath]) -> Iterator[Chunk]:
        json_paths = {path: self._resolve_json_path(path) for path in paths}
        required_paths = {json_path for path, json_path in json_paths.items() if path not in self.optional_paths}
        optional_paths = set(json_paths.values()) - required_paths
        extractor = LenientExtractor(json_paths.values(), self._record_envelopes, optional_paths)
        for block in self._text.read_blocks():
            lines = block.text.encode().split(b"\n")
            if not lines[-1]:
                lines.pop()
            line_numbers: Sequence[int] = range(block.first_line_number, block.first_line_number + len(lines))
            # One empty line would send the whole block through the extractor's slow path.
            if not all(lines):
                line_numbers = list(compress(line_numbers, lines))
                lines = list(filter(None, lines))
            extracted = extractor.extract_columns(lines)
            row_line_numbers = pl.Series(line_numbers, dtype=pl.Int64)
            if extracted.record_indexes is not None:
                row_line_numbers = row_line_numbers.gather(pl.Series(extracted.record_indexes, dtype=pl.Int64))
            yield Chunk(
                columns={path: build_column(extracted.columns[json_paths[path]]) for path in json_paths},
                line_numbers=row_line_numbers,
                malformed_rows=[
                    BadRow(line_numbers[index], reason, lines[index].decode())
                    for index, reason in extracted.errors
                    if lines[index].strip()
                ],
                deletion_line_numbers=[line_numbers[index] for index in _find_deletions(extracted, len(lines))],
            )

    def _resolve_json_path(self, path: FieldPath) -> FieldPath:
        """Return `path` with its first key spelled as in the file."""
        if location := self.find_column(path):
            return (self.column_names[location.column_index], *location.nested_path)
        return to_column_path(path)


def _find_deletions(extracted: ExtractedColumns, line_count: int) -> list[int]:
    """Return the indexes of the lines that gave neither a row nor an error."""
    if extracted.row_count + len(extracted.errors) == line_count:
        return []
    error_indexes = [index for index, _ in extracted.errors]
    return sorted(set(range(line_count)).difference(extracted.get_record_indexes(), error_indexes))
