"""The history table options that `publish`, `train`, `backtest` and `seed` share."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from curbcast.schemas.settings import Settings, format_option_name

if TYPE_CHECKING:
    from curbcast.offline.history import History

_TABLE_DESCRIPTIONS = {
    "pings": "couriers' GPS pings",
    "orders": "orders, with the times of assignment and outcomes",
    "trips": "ride requests, with the times of completion",
    "od_counts": "requests by interval, origin zone and destination zone",
    "reports": "parking reports",
}


def add_table_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "history tables (CSV, Parquet, JSON Lines or XLSX; files, directories, globs or ZIP)"
    )
    for name, description in _TABLE_DESCRIPTIONS.items():
        group.add_argument(
            format_option_name(name), nargs="+", action="extend", default=[], metavar="FILE", help=description
        )
    group.add_argument(
        "--source",
        action="append",
        default=[],
        type=_parse_source_option,
        metavar="NAME=FILE",
        help="events of a source that --features declares; repeatable",
    )
    group.add_argument("--dates", choices=("day-first", "month-first"), help="how to read dates such as 01/02/2024")
    group.add_argument(
        "--bad-rows", type=Path, metavar="FILE", help="the output file for invalid rows (default: a temporary file)"
    )


def get_table_arguments(args: argparse.Namespace) -> dict[str, Any]:
    """Return the table options in `args` as the keyword arguments of a notebook function."""
    arguments = {name: getattr(args, name) for name in (*_TABLE_DESCRIPTIONS, "dates", "bad_rows")}
    return arguments | {"sources": _group_source_paths(args)}


def build_history(args: argparse.Namespace, settings: Settings) -> History:
    """Return the tables in `args`, to be read under `settings`."""
    from curbcast.offline.history import History
    from curbcast.schemas.tables import TablePaths

    paths = {name: getattr(args, name) for name in _TABLE_DESCRIPTIONS}
    tables = TablePaths(**paths, dates=args.dates, sources=_group_source_paths(args))
    return History(tables, settings, args.bad_rows)


def _parse_source_option(text: str) -> tuple[str, str]:
    name, _, path = text.partition("=")
    if not (name and path):
        raise argparse.ArgumentTypeError(f"takes NAME=FILE, such as weather=weather.csv, not {text!r}")
    return name, path


def _group_source_paths(args: argparse.Namespace) -> dict[str, list[str]]:
    return {name: [path for other_name, path in args.source if other_name == name] for name, _ in args.source}
