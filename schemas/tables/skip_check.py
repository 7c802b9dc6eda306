"""Detects a `skip` condition whose field no file has, such as a misspelled one."""

from collections.abc import Sequence
from difflib import get_close_matches

import polars as pl

from curbcast.schemas.errors import CurbcastError
from curbcast.schemas.mapping.rules import TableMapping
from curbcast.schemas.skip_rules import SkipCondition
from curbcast.schemas.tables.column_ops import is_all_null
from curbcast.schemas.tables.table_file import Chunk, TableFile


class SkipFieldCheck:
    """Tracks which required `skip` conditions of `table_mapping` have no source in `file`."""

    def __init__(self, file: TableFile, table_mapping: TableMapping) -> None:
        self.file = file
        self.conditions = table_mapping.get_required_skip_conditions()
        self.unresolved_conditions = [condition for condition in self.conditions if not self._has_column(condition)]

    def add_chunk(self, chunk: Chunk) -> None:
        """Resolve the conditions whose nested field, or JSON key that the first lines lack, is in `chunk`."""
        self.unresolved_conditions = [
            condition
            for condition in self.unresolved_conditions
            if not any(_has_source(chunk.columns[path]) for path in condition.paths if path in chunk.columns)
        ]

    def _has_column(self, condition: SkipCondition) -> bool:
        return any(location and not location.nested_path for location in map(self.file.find_column, condition.paths))


def _has_source(column: pl.Series) -> bool:
    # A path that does not exist is read as null strings.
    return column.dtype != pl.String or not is_all_null(column)


def validate_skip_fields(checks: Sequence[SkipFieldCheck]) -> list[str]:
    """Raise `CurbcastError` if a condition is unresolved in all `checks`, which are those of one table's files.

    Returns a note for each condition that only some files lack.
    """
    notes = []
    checks = [check for check in checks if check.conditions]
    for condition in checks[0].conditions if checks else ():
        files = [check.file for check in checks if condition in check.unresolved_conditions]
        if not files:
            continue
        problem = f"{files[0].path} has no column {condition.label}, which the mapping's `skip` reads"
        if len(files) == len(checks):
            similar_names = get_close_matches(".".join(condition.paths[0]), files[0].column_names, n=1)
            suggestion = f"Did you mean `{similar_names[0]}`? " if similar_names else ""
            raise CurbcastError(f"{problem}. {suggestion}If it can be absent, add `optional = true` to the condition")
        notes.append(problem)
    return notes
