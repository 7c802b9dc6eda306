"""Counts the rows of a table that the engine merges with an earlier row of the same id."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import polars as pl

from curbcast.schemas.catalog import (
    LIFECYCLE_STAGES,
    TABLE_TOPICS,
    format_table_option,
    get_event_time_fields,
    get_id_field,
)
from curbcast.schemas.errors import CurbcastError
from curbcast.schemas.events import RESEND_WINDOW_MS
from curbcast.schemas.settings import MINUTE, Settings, parse_duration_ms
from curbcast.schemas.tables.ingestion_report import IngestionReport

type _Windows = Iterable[tuple[pl.DataFrame, int]]

_MIN_CONFLICTS_FOR_REFUSAL = 3
# A resent row can differ by this much. Pings with a coarse timestamp can be kilometres apart.
_TIME_TOLERANCE_MS = MINUTE
_POINT_TOLERANCE_DEGREES = 0.0005
_PING_TOLERANCE_DEGREES = 0.05
# The columns that the rows of one order, request or report agree on. An order's courier and assignment time can change.
_IDENTITY_COORDINATES = ("lat", "lng", "dropoff_lat", "dropoff_lng", "origin_lat", "origin_lng", "dest_lat", "dest_lng")
_IDENTITY_TIMES = ("requested_at", "completed_at", "picked_up_at", "delivered_at")
_IDENTITY_ZONES = ("origin_zone", "dest_zone")


@dataclass
class _DuplicateCounts:
    """Of the `merged_count` rows, `conflict_count` contradict the previous row of their id, such as `example_id`."""

    merged_count: int = 0
    conflict_count: int = 0
    # The conflicts, and the first rows that they contradict.
    conflicting_row_count: int = 0
    example_id: str | None = None


def report_duplicates(windows: _Windows, report: IngestionReport, settings: Settings, allows_conflicts: bool) -> None:
    """Move the duplicates among the sorted `windows` of a table from the used count of `report` to their own.

    Unless `allows_conflicts`, raises `CurbcastError` if most rows conflict with another row of their id.
    """
    counts = _count_duplicates(report.table, windows, settings)
    if counts.conflict_count:
        id_column = get_id_field(report.table)
        problem = (
            f"{counts.conflicting_row_count:,} of the {report.used_count:,} valid rows share their `{id_column}`, "
            f"such as {counts.example_id}, with a row whose location or time contradicts them"
        )
        is_majority = 2 * counts.conflicting_row_count > report.used_count
        if is_majority and counts.conflict_count >= _MIN_CONFLICTS_FOR_REFUSAL and not allows_conflicts:
            alternative = "" if report.table == "pings" else ", `join` several, or `generate` the id"
            if report.table not in TABLE_TOPICS:
                alternative = ", or `join` several"
            raise CurbcastError(
                f"{format_table_option(report.table)} is refused, since {problem}. "
                f"In a --mapping, read `{id_column}` from another column{alternative}"
            )
        report.add_note(problem)
    report.used_count -= counts.merged_count
    report.duplicate_count = counts.merged_count


def _count_duplicates(table: str, windows: _Windows, settings: Settings) -> _DuplicateCounts:
    id_column = get_id_field(table)
    horizon_ms = {"pings": 0, "orders": RESEND_WINDOW_MS}.get(table, parse_duration_ms(settings.keep_requests))
    counts = _DuplicateCounts()
    carried_rows = pl.DataFrame()
    for window, end_ms in windows:
        if id_column not in window:
            continue
        time_columns = [name for name in get_event_time_fields(table) if name in window]
        rows = window.drop_nulls(id_column).with_columns(
            expiry_ms=pl.max_horizontal(time_columns) + horizon_ms, is_carried=False
        )
        rows = pl.concat([carried_rows, rows], how="diagonal")
        keys = rows.select(id_column, "ts").hash_rows() if table == "pings" else rows[id_column].hash()
        if not np.diff(np.sort(keys.to_numpy())).all():
            _add_duplicates(counts, table, rows.filter(keys.is_duplicated()), id_column)
        carried_rows = rows.filter(pl.col("expiry_ms") >= end_ms).with_columns(is_carried=True)
    return counts


def _add_duplicates(counts: _DuplicateCounts, table: str, rows: pl.DataFrame, id_column: str) -> None:
    """Compare each of `rows` with the previous one that has the same id and first event type."""
    time_columns = [name for name in get_event_time_fields(table) if name in rows]
    first_stage = pl.coalesce(
        pl.when(pl.col(name).is_not_null()).then(index) for index, name in enumerate(time_columns)
    )
    courier_columns = ["courier_id"] if table == "orders" and "courier_id" in rows else []
    rows = rows.with_columns(first_stage=first_stage).sort(id_column, "first_stage", "ts", *courier_columns)
    is_repeated = _equals_previous(id_column, "first_stage") & (pl.col("ts") <= pl.col("expiry_ms").shift())
    is_conflict = (is_repeated & _build_conflict_predicate(table, rows.columns)).fill_null(False)
    # Any other repeated order row is a reassignment or an update.
    is_merged = is_conflict | (
        is_repeated & _equals_previous("ts", *courier_columns) if table == "orders" else is_repeated
    )
    merged_rows = rows.with_columns(
        is_merged=is_merged,
        is_conflict=is_conflict,
        is_first_conflict=is_conflict & ~is_conflict.shift(fill_value=False),
    ).filter("is_merged", ~pl.col("is_carried"))
    conflicts = merged_rows.filter("is_conflict")
    counts.merged_count += len(merged_rows)
    counts.conflict_count += len(conflicts)
    counts.conflicting_row_count += len(conflicts) + int(conflicts["is_first_conflict"].sum())
    if counts.example_id is None and len(conflicts):
        counts.example_id = conflicts[id_column][0]


def _equals_previous(*names: str) -> pl.Expr:
    return pl.all_horizontal(pl.col(name).eq_missing(pl.col(name).shift()) for name in names)


def _build_conflict_predicate(table: str, column_names: list[str]) -> pl.Expr:
    """True if a row and the previous one have different values in an identity column. A null differs from nothing."""
    tolerance_degrees = _PING_TOLERANCE_DEGREES if table == "pings" else _POINT_TOLERANCE_DEGREES
    time_names = _IDENTITY_TIMES if table in LIFECYCLE_STAGES else ("ts",)
    tolerances = dict.fromkeys(_IDENTITY_COORDINATES, tolerance_degrees) | dict.fromkeys(time_names, _TIME_TOLERANCE_MS)
    return pl.any_horizontal(
        False,
        *(pl.col(name).diff().abs() > tolerance for name, tolerance in tolerances.items() if name in column_names),
        *(pl.col(name) != pl.col(name).shift() for name in _IDENTITY_ZONES if name in column_names),
    )
