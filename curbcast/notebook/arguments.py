"""Converts the keyword arguments that the notebook functions share to settings and history tables."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import date
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import polars as pl

from curbcast.offline.history import History
from curbcast.schemas.catalog import TABLE_NAMES
from curbcast.schemas.definitions import load_feature_definitions
from curbcast.schemas.errors import CurbcastError
from curbcast.schemas.settings import Settings
from curbcast.schemas.tables import TablePaths, parse_time
from curbcast.settings import override_settings

# Without an offset, it is in the setting `timezone`. A number is epoch seconds or milliseconds.
type Time = str | int | date


@contextmanager
def open_history(settings: Settings | None, arguments: Mapping[str, Any]) -> Iterator[History]:
    """Yield the tables in `arguments`, under `settings` with the remaining `arguments` as overrides.

    A frame is written to a temporary Parquet file, so that it is mapped and validated exactly as a file is.
    """
    overrides = dict(arguments)
    with TemporaryDirectory(prefix="curbcast-frames-") as directory:
        paths = {name: _list_paths(overrides.pop(name, None), Path(directory, name)) for name in TABLE_NAMES}
        sources = overrides.pop("sources", None) or {}
        dates = overrides.pop("dates", None)
        bad_rows = overrides.pop("bad_rows", None)
        settings = override_settings(settings, overrides)
        # A source's name becomes part of a file name.
        load_feature_definitions(settings).validate_source_names(sources)
        source_paths = {name: _list_paths(table, Path(directory, name)) for name, table in sources.items()}
        tables = TablePaths(**paths, dates=dates, sources=source_paths)
        yield History(tables, settings, Path(bad_rows) if bad_rows else None)


def convert_time(time: Time | None, settings: Settings) -> int | None:
    """Return `time` in epoch milliseconds, or None if it is None."""
    if time is None:
        return None
    return parse_time(time.isoformat() if isinstance(time, date) else str(time), settings)


def _list_paths(table: Any, path_prefix: Path) -> list[str | Path]:
    """Return the paths in `table`. A frame among them is written to a file whose path starts with `path_prefix`."""
    if table is None:
        return []
    paths: list[str | Path] = []
    for index, item in enumerate(table if isinstance(table, list | tuple) else [table]):
        if isinstance(item, str | PathLike):
            paths.append(item if isinstance(item, str) else Path(item))
            continue
        path = Path(f"{path_prefix}-frame-{index}.parquet")
        _convert_to_lazy_frame(item, path_prefix.name).sink_parquet(path, compression="lz4")
        paths.append(path)
    return paths


def _convert_to_lazy_frame(frame: Any, table_name: str) -> pl.LazyFrame:
    if isinstance(frame, pl.DataFrame | pl.LazyFrame):
        return frame.lazy()
    try:
        # An index counts as a column only if it has a name.
        converted: pl.DataFrame = pl.from_pandas(frame, include_index=any(frame.index.names))
    except (AttributeError, TypeError, ValueError) as error:
        raise CurbcastError(f"`{table_name}` takes Polars or pandas frames, or paths: {error}") from None
    return converted.lazy()
