"""Expands the paths of each history table to its files."""

import glob
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from curbcast.schemas.catalog import TABLE_NAMES, format_table_option
from curbcast.schemas.errors import CurbcastError
from curbcast.schemas.storage import is_url
from curbcast.schemas.tables.source_file import SourceFile
from curbcast.schemas.timestamps import DateOrder


@dataclass(frozen=True)
class TablePaths:
    """Each table's files, directories or globs, as paths or URLs. `dates` orders day and month in 01/02/2024."""

    pings: Sequence[str | Path] = ()
    orders: Sequence[str | Path] = ()
    trips: Sequence[str | Path] = ()
    od_counts: Sequence[str | Path] = ()
    reports: Sequence[str | Path] = ()
    dates: DateOrder | None = None
    # By the name of a declared source.
    sources: Mapping[str, Sequence[str | Path]] = field(default_factory=dict)

    @property
    def table_names(self) -> list[str]:
        """The tables and sources that have a path."""
        return [table for table in (*TABLE_NAMES, *sorted(self.sources)) if self.get_paths(table)]

    def get_paths(self, table: str) -> Sequence[str | Path]:
        """Return the paths of the built-in table or declared source `table`."""
        paths: Sequence[str | Path] = getattr(self, table) if table in TABLE_NAMES else self.sources.get(table, ())
        return paths

    def list_files(self, table: str) -> list[SourceFile]:
        """Return the files of `table`, without duplicates. Raises `CurbcastError` if a path matches nothing."""
        from curbcast.schemas.tables.file_listing import FileLister
        from curbcast.schemas.tables.remote_files import download_files

        lister = FileLister()
        files_by_location: dict[tuple[Path, str | None], SourceFile] = {}
        for name in self.get_paths(table):
            path = download_files(str(name)) if is_url(name) else Path(name).expanduser()
            matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))
            if not matches:
                raise CurbcastError(f"{format_table_option(table)}: no file matches {name}")
            for file in (file for match in matches for file in lister.list_files(match)):
                files_by_location.setdefault((file.disk_path.resolve(), file.member), file)
        return list(files_by_location.values())
