"""Computes the views of a features file at each order's assignment, with DuckDB's window functions.

The tables must have a `zone` column, and no other event may have the time of an assignment.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

import duckdb
import polars as pl

from curbcast.schemas.definitions.model import DURATION_FIELD, AggregationDefinition, ViewDefinition

_START_COLUMNS = {"orders": "assigned_at", "trips": "requested_at"}
_FUNCTION_TEMPLATES = {
    "count": "count({field})",
    "sum": "sum({field})",
    "mean": "avg({field})",
    "min": "min({field})",
    "max": "max({field})",
    "std": "stddev_pop({field})",
    "last": "last_value({field} IGNORE NULLS)",
    "quantile": "quantile_cont({field}, {q})",
    "distinct_count": "count(DISTINCT {field})",
}


def query_view_values(views: Sequence[ViewDefinition], table_paths: Mapping[str, Path]) -> pl.DataFrame:
    """Returns `order_id` and a column for each aggregation of `views`, sorted by `order_id`."""
    with duckdb.connect() as connection:
        connection.execute("SET enable_progress_bar = false")
        for name, path in table_paths.items():
            connection.read_parquet(str(path)).create(name)
        frames = [connection.sql(_build_view_query(view)).pl() for view in views]
    return pl.DataFrame({column.name: column for frame in frames for column in frame})


def _build_view_query(view: ViewDefinition) -> str:
    """Interleaves the view's events with one row for each assignment, whose fields are null."""
    selection = view.selection
    key = selection.key or "0"
    time_column = f"{selection.event}_at"
    fields = "".join(f", {name}" for name in sorted({item.field for item in view.aggregations if item.field}))
    filters = ["true"]
    for rule in selection.skip_rules:
        (condition,) = rule.conditions
        assert condition.below is not None, "only `below` conditions are translated"
        filters.append(f"{condition.paths[0][0]} >= {condition.below}")
    return f"""
        WITH events AS (
            SELECT *, ({time_column} - {_START_COLUMNS[selection.source]}) / 1000 AS {DURATION_FIELD}
            FROM {selection.source}
        )
        SELECT order_id, {", ".join(map(_build_window_expression, view.aggregations))}
        FROM (
            SELECT {key} AS view_key, {time_column} AS ts, true AS is_event{fields}
            FROM events WHERE {" AND ".join(filters)}
            UNION ALL BY NAME
            SELECT {key} AS view_key, assigned_at AS ts, order_id FROM orders
        )
        QUALIFY order_id IS NOT NULL
        ORDER BY order_id
    """


def _build_window_expression(aggregation: AggregationDefinition) -> str:
    call = _FUNCTION_TEMPLATES[aggregation.function].format(field=aggregation.field or "is_event", q=aggregation.q)
    start = f"(ts - {aggregation.window_ms}) // {aggregation.step_ms} * {aggregation.step_ms}"
    expression = f"{call} OVER (PARTITION BY view_key ORDER BY ts RANGE BETWEEN ts - {start} PRECEDING AND 1 PRECEDING)"
    if aggregation.function == "sum":
        expression = f"coalesce({expression}, 0)"
    return f'({expression})::DOUBLE AS "{aggregation.feature_name}"'
