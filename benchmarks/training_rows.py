"""Measures point-in-time training rows with ten views, beside a DuckDB query and Feast's `get_historical_features`."""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import h3
import numpy as np
import polars as pl

import curbcast
from benchmarks.environment import PROJECT_ROOT
from benchmarks.formatting import format_table
from benchmarks.peers.catalog import FEAST_HISTORY
from benchmarks.peers.duckdb_windows import query_view_values
from benchmarks.throughput import TEN_VIEWS_PATH
from benchmarks.workload import ORDERS_PER_DAY, build_workload_scenario
from curbcast.features.demand.zones import H3_RESOLUTION
from curbcast.offline.custom_model import INPUT_COLUMN_PREFIX
from curbcast.schemas.definitions import load_feature_definitions
from curbcast.schemas.definitions.model import ViewDefinition
from curbcast.schemas.settings import DAY, MINUTE, Settings

CASE_TITLES = {
    "curbcast": "`build_training_rows`, with the built-in features and labels",
    "duckdb": "DuckDB, window functions",
    "feast": f"{FEAST_HISTORY.title}, precomputed values by each view's key",
    "feast-by-order": f"{FEAST_HISTORY.title}, precomputed values by order id",
}
_COURIERS_PER_PLACE = 5
_CITY_RADIUS_DEGREES = 0.1
_WARM_UP_ORDER_COUNT = 100
_FEAST_TIMEOUT_S = 900
# The contract's bound for `quantile`, and the precision of a float32 for the other functions.
_QUANTILE_TOLERANCE = 0.02
_EXACT_TOLERANCE = 1e-6

type TablePathsByName = dict[str, Path]


class Timing(NamedTuple):
    wall_s: float
    cpu_s: float


def write_history(directory: Path, order_count: int, courier_count: int) -> TablePathsByName:
    """Writes `order_count` random orders and as many trips, `ORDERS_PER_DAY` for each courier, to `directory`.

    Assignments have distinct even times and all other events odd ones, since the peers cannot order ties.
    """
    rng = np.random.default_rng(0)
    scenario = build_workload_scenario()
    indexes = np.arange(order_count)
    half_interval_ms = DAY // (ORDERS_PER_DAY * courier_count) // 2

    def sample_start_times() -> np.ndarray:
        return scenario.start + 2 * (indexes * half_interval_ms + rng.integers(half_interval_ms, size=order_count))

    def sample_durations(max_ms: int) -> np.ndarray:
        return 2 * rng.integers(MINUTE // 4, max_ms // 2, order_count)

    def sample_points(prefix: str, point_count: int = order_count) -> pl.DataFrame:
        points = scenario.center + rng.uniform(-_CITY_RADIUS_DEGREES, _CITY_RADIUS_DEGREES, (point_count, 2))
        return pl.DataFrame(points.round(6), [f"{prefix}lat", f"{prefix}lng"], orient="row")

    def add_zones(points: pl.DataFrame) -> pl.DataFrame:
        return points.with_columns(zone=pl.Series(h3.latlng_to_cell(*point, H3_RESOLUTION) for point in points.rows()))

    def format_ids(prefix: str, numbers: np.ndarray) -> pl.Series:
        return prefix + pl.Series(numbers).cast(pl.String).str.zfill(9)

    places = add_zones(sample_points("", courier_count // _COURIERS_PER_PLACE + 1))
    place_indexes = rng.integers(len(places), size=order_count)
    assigned_at = sample_start_times()
    picked_up_at = assigned_at + sample_durations(15 * MINUTE) + 1
    orders = places[place_indexes].with_columns(
        *sample_points("dropoff_"),
        order_id=format_ids("order-", indexes),
        courier_id=format_ids("courier-", rng.integers(courier_count, size=order_count)),
        place_id=format_ids("place-", place_indexes),
        assigned_at=assigned_at,
        picked_up_at=picked_up_at,
        delivered_at=picked_up_at + sample_durations(15 * MINUTE),
    )
    requested_at = sample_start_times() + 1
    trips = add_zones(sample_points("origin_")).with_columns(
        *sample_points("dest_"),
        request_id=format_ids("ride-", indexes),
        route_eta_s=sample_durations(30 * MINUTE) / 1000,
        requested_at=requested_at,
        completed_at=requested_at + sample_durations(30 * MINUTE),
    )
    table_paths = {name: directory / f"{name}.parquet" for name in ("orders", "trips")}
    orders.write_parquet(table_paths["orders"])
    trips.write_parquet(table_paths["trips"])
    return table_paths


def build_curbcast_rows(table_paths: TablePathsByName) -> pl.DataFrame:
    """Returns every labelled row of `pickup-eta`: the promises, and the updates that order events cause."""
    return curbcast.build_training_rows(
        "pickup-eta", **table_paths, features=str(TEN_VIEWS_PATH), refresh="off", max_rows=None
    )


def measure_call(build_rows: Callable[[], pl.DataFrame]) -> tuple[pl.DataFrame, Timing]:
    wall_start_s = time.perf_counter()
    cpu_start_s = time.process_time()
    rows = build_rows()
    return rows, Timing(time.perf_counter() - wall_start_s, time.process_time() - cpu_start_s)


def measure_curbcast(table_paths: TablePathsByName) -> tuple[pl.DataFrame, Timing]:
    """Returns the promises' features and the time for all rows. An untimed run imports modules and loads kernels."""
    with TemporaryDirectory() as directory:
        build_curbcast_rows(write_history(Path(directory), _WARM_UP_ORDER_COUNT, courier_count=10))
    rows, timing = measure_call(partial(build_curbcast_rows, table_paths))
    print(f"curbcast built {rows.height:,} rows of {rows.width} columns", file=sys.stderr)
    features = pl.selectors.starts_with(INPUT_COLUMN_PREFIX).name.map(lambda name: name[len(INPUT_COLUMN_PREFIX) :])
    return rows.filter(kind="promise").select(features, order_id="id"), timing


def measure_feast(
    views: Sequence[ViewDefinition], orders_path: Path, values: pl.DataFrame, is_keyed_by_order: bool, timeout_s: float
) -> tuple[pl.DataFrame, Timing]:
    """Stores `values` with one row for each assignment and view, and times Feast's join of them to the orders.

    `is_keyed_by_order` is Feast's best case: each key has one row. Raises `TimeoutExpired` after `timeout_s`.
    """
    python = FEAST_HISTORY.ensure_interpreter(PROJECT_ROOT)
    keys = {view.name: "order_id" if is_keyed_by_order else view.selection.key for view in views}
    entities = pl.read_parquet(orders_path).select(
        *{"order_id", *filter(None, keys.values())},
        event_timestamp=pl.from_epoch("assigned_at", "ms").dt.replace_time_zone("UTC"),
    )
    rows = entities.join(values, "order_id")
    with TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        entities.write_parquet(directory / "entities.parquet")
        view_specs = {}
        for view in views:
            features = {item.name: item.feature_name for item in view.aggregations}
            view_rows = rows.select(*filter(None, [keys[view.name]]), "event_timestamp", **features)
            view_rows.write_parquet(directory / f"{view.name}.parquet")
            view_specs[view.name] = {"key": keys[view.name], "features": list(features)}
        (directory / "views.json").write_text(json.dumps(view_specs))
        program = Path(__file__).with_name("peers") / f"{FEAST_HISTORY.module}.py"
        subprocess.run([python, "-P", program, directory], check=True, stdout=sys.stderr, timeout=timeout_s)
        feast_rows = pl.read_parquet(directory / "rows.parquet").rename(lambda name: name.replace("__", "."))
        return feast_rows, Timing(*json.loads((directory / "seconds.json").read_text()))


def assert_rows_agree(views: Sequence[ViewDefinition], actual: pl.DataFrame, expected: pl.DataFrame) -> None:
    """Raises `AssertionError` unless `actual` has the orders of `expected`, and its value of each aggregation."""
    actual = actual.sort("order_id")
    assert actual["order_id"].equals(expected["order_id"]), (
        f"{len(actual):,} orders, not the {len(expected):,} expected"
    )
    for view in views:
        for aggregation in view.aggregations:
            name = aggregation.feature_name
            tolerance = _QUANTILE_TOLERANCE if aggregation.function == "quantile" else _EXACT_TOLERANCE
            np.testing.assert_allclose(actual[name].to_numpy(), expected[name].to_numpy(), tolerance, err_msg=name)


def measure_cases(
    cases: Collection[str], order_count: int, courier_count: int, feast_timeout_s: float = _FEAST_TIMEOUT_S
) -> dict[str, Timing | None]:
    """Returns the timing of each of `cases`, or None if it timed out.

    DuckDB runs unless `cases` is only `curbcast`: its values are Feast's input, and all results must agree with them.
    """
    views = load_feature_definitions(Settings(features=str(TEN_VIEWS_PATH))).views
    timings: dict[str, Timing | None] = {}
    expected = None
    with TemporaryDirectory() as directory:
        table_paths = write_history(Path(directory), order_count, courier_count)
        if set(cases) != {"curbcast"}:
            expected, timings["duckdb"] = measure_call(partial(query_view_values, views, table_paths))
            print(f"duckdb: {timings['duckdb']}", file=sys.stderr, flush=True)
        for case in cases:
            if case == "duckdb":
                continue
            if case == "curbcast":
                rows, timings[case] = measure_curbcast(table_paths)
            else:
                try:
                    rows, timings[case] = measure_feast(
                        views, table_paths["orders"], expected, case == "feast-by-order", feast_timeout_s
                    )
                except subprocess.TimeoutExpired:
                    timings[case] = None
                    continue
            print(f"{case}: {timings[case]}", file=sys.stderr, flush=True)
            if expected is not None:
                assert_rows_agree(views, rows, expected)
    return {case: timings[case] for case in CASE_TITLES if case in timings}


def format_timings(timings: dict[str, Timing | None], feast_timeout_s: float = _FEAST_TIMEOUT_S) -> str:
    """Returns a table whose ratios are a case's time divided by curbcast's, so above 1 curbcast is faster."""
    own_timing = timings.get("curbcast")
    rows = []
    for case, timing in timings.items():
        if timing is None:
            rows.append((CASE_TITLES[case], f"stopped after {feast_timeout_s:.0f}", "", "", ""))
            continue
        ratios = [f"{ratio:.2f}" for ratio in np.divide(timing, own_timing)] if own_timing else ["", ""]
        rows.append((CASE_TITLES[case], f"{timing.wall_s:.1f}", f"{timing.cpu_s:.1f}", *ratios))
    return format_table(("case", "wall s", "CPU s", "wall time / curbcast's", "CPU time / curbcast's"), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--orders", type=int, default=1_000_000, help="and as many trips")
    parser.add_argument("--couriers", type=int, default=5000)
    parser.add_argument(
        "--cases", nargs="+", choices=CASE_TITLES, default=CASE_TITLES, help="`duckdb` also runs for any Feast case"
    )
    parser.add_argument("--feast-timeout", type=float, default=_FEAST_TIMEOUT_S, metavar="SECONDS")
    args = parser.parse_args()
    timings = measure_cases(args.cases, args.orders, args.couriers, args.feast_timeout)
    print(format_timings(timings, args.feast_timeout))


if __name__ == "__main__":
    main()
