"""Accounts for every row of a table, and writes the invalid rows to a file."""

import os
import tempfile
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import msgspec
import polars as pl

from curbcast.schemas.catalog import format_table_option
from curbcast.schemas.tables.table_file import BadRow

_MAX_EXAMPLES = 5
_MAX_ROW_TEXT_LENGTH = 2000
_OWNER_ONLY_MODE = 0o600


@dataclass
class IngestionReport:
    """`row_count` is the sum of the used, duplicate, after-cutoff, skipped and invalid rows; not of empty lines."""

    table: str
    row_count: int = 0
    used_count: int = 0
    # Valid rows that the engine merges with an earlier row of the same id.
    duplicate_count: int = 0
    # Valid rows that have no event before `--until`.
    after_cutoff_count: int = 0
    skipped_counts: Counter[str] = field(default_factory=Counter)
    invalid_counts: Counter[str] = field(default_factory=Counter)
    # By reason: the invalid values of extra fields. Their rows are used without them.
    invalid_value_counts: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)
    # By reason: the location and line number of the first few rows.
    _examples: dict[str, list[tuple[str, int]]] = field(default_factory=dict)

    def add_note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def record_skipped_rows(self, reason: str, location: str, line_numbers: pl.Series) -> None:
        """Count the rows at `line_numbers` as skipped. `location` names their file, as in "orders.csv, line"."""
        self.skipped_counts[reason] += len(line_numbers)
        self._add_examples(reason, location, line_numbers.head(_MAX_EXAMPLES))

    def record_invalid_row(self, reason: str, location: str, line_number: int) -> None:
        """Count the row at `line_number` of `location` as invalid."""
        self.invalid_counts[reason] += 1
        self._add_examples(reason, location, [line_number])

    def record_invalid_values(self, reason: str, location: str, line_numbers: pl.Series) -> None:
        """Count an extra field's value as invalid in each row at `line_numbers` of `location`."""
        if len(line_numbers):
            self.invalid_value_counts[reason] += len(line_numbers)
            self._add_examples(reason, location, line_numbers.head(_MAX_EXAMPLES))

    def format_summary(self) -> list[str]:
        """Return a line of totals, then a line for each reason and note."""
        counts = {
            "used": self.used_count,
            "merged as duplicates": self.duplicate_count,
            "after --until": self.after_cutoff_count,
            "skipped": self.skipped_counts.total(),
            "bad": self.invalid_counts.total(),
        }
        totals = ", ".join(f"{count:,} {category}" for category, count in counts.items() if count or category == "used")
        return [
            f"{format_table_option(self.table)}: {self.row_count:,} rows: {totals}",
            *self.format_reasons("skipped", self.skipped_counts),
            *self.format_reasons("bad", self.invalid_counts),
            *self.format_reasons("treated as missing", self.invalid_value_counts),
            *(f"  note: {note}" for note in self.notes),
        ]

    def format_reasons(self, category: str, counter: Counter[str]) -> list[str]:
        """Return a line for each reason in `counter`, most frequent first, with example line numbers."""
        lines = []
        for reason, count in counter.most_common():
            numbers_by_location: dict[str, list[str]] = {}
            for location, line_number in self._examples[reason]:
                numbers_by_location.setdefault(location, []).append(str(line_number))
            examples = "; ".join(
                f"{location} {', '.join(numbers)}" for location, numbers in numbers_by_location.items()
            )
            if count > _MAX_EXAMPLES:
                examples += ", ..."
            lines.append(f"  {count:,} {category}: {reason} ({examples})")
        return lines

    def _add_examples(self, reason: str, location: str, line_numbers: Iterable[int]) -> None:
        examples = self._examples.setdefault(reason, [])
        examples += [(location, line_number) for line_number in line_numbers]
        del examples[_MAX_EXAMPLES:]


class BadRowWriter:
    """Writes invalid rows as JSON Lines to `path`, or else to a temporary file. The first row creates the file."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path
        self.row_count = 0
        self._file: IO[bytes] | None = None

    def write_row(self, source_path: Path, bad_row: BadRow) -> None:
        """Append `bad_row`, which was read from the file at `source_path`."""
        self._file = self._file or self._create_file()
        content = bad_row.content
        record = {
            "file": os.fsencode(source_path).decode(errors="replace"),
            "line": bad_row.line_number,
            "reason": bad_row.reason,
            "row": content[:_MAX_ROW_TEXT_LENGTH] if isinstance(content, str) else content,
        }
        self._file.write(msgspec.json.encode(record) + b"\n")
        self.row_count += 1

    def close(self) -> None:
        if self._file:
            self._file.close()
        elif self.path and self.path.is_file():
            # Otherwise the rows of an earlier run would appear to belong to this one.
            self.path.write_bytes(b"")

    def _create_file(self) -> IO[bytes]:
        if self.path is None:
            descriptor, name = tempfile.mkstemp(prefix="curbcast-bad-rows-", suffix=".jsonl")
            self.path = Path(name)
        else:
            descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, _OWNER_ONLY_MODE)
        return os.fdopen(descriptor, "wb")
