"""Compares parking's BNR in a simulated busy city with and without the sampling of arrivals."""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import polars as pl

import curbcast
from benchmarks.formatting import format_table
from benchmarks.workload import build_workload_scenario
from curbcast.demo.scenario import DEMO_MODELS_DIRECTORY
from curbcast.features.operator import NEVER
from curbcast.features.parking import sampling
from curbcast.features.parking.cells import get_cell_token, get_s2_cell
from curbcast.models.parking.options import Options
from curbcast.models.parking.rewards import LEVELS, compute_bnr, debias_labels, parse_rewards
from curbcast.schemas.settings import HOUR, Settings
from curbcast.simulator.tables import write_tables


def compute_report_bnr(predictions: pl.DataFrame, reports: pl.DataFrame) -> tuple[float, int]:
    """Returns the BNR of the last earlier prediction for each report's cell, and the number of such reports."""
    cells = [get_cell_token(get_s2_cell(lat, lng)) for lat, lng in reports.select("lat", "lng").rows()]
    reports = reports.with_columns(pl.col("ts").dt.epoch("ms"), cell=pl.Series(cells)).sort("ts")
    rows = reports.join_asof(
        predictions.sort("ts"), on="ts", by="cell", allow_exact_matches=False, check_sortedness=False
    ).drop_nulls("level")
    options = Options()
    labels = debias_labels((rows["answer"] == "limited").to_numpy(), options.wrong_reports)
    levels = np.array(list(map(LEVELS.index, rows["level"])))
    return compute_bnr(levels, labels, parse_rewards(options.rewards)), len(rows)


def measure_bnr(courier_count: int, hours: float, models: str | None) -> dict[str, tuple[float, int]]:
    """Returns the BNR of `models`, or the fallback, in the second half of `hours`, and its label count, by case.

    The couriers' reports are only the labels, so the predictions depend on the arrivals alone.
    """
    scenario = replace(build_workload_scenario(courier_count), days=hours / 24, rides_per_day=0)
    results = {}
    with tempfile.TemporaryDirectory() as directory:
        paths = write_tables(scenario, Path(directory))
        print(f"{len(pl.read_parquet(paths['orders'])) / hours:,.0f} orders an hour")
        for case, limit in {"sampled by cell": sampling.MAX_ORDERS_PER_WINDOW, "not sampled": NEVER}.items():
            with patch.object(sampling, "MAX_ORDERS_PER_WINDOW", limit):
                result = curbcast.backtest(
                    pings=paths["pings"],
                    orders=paths["orders"],
                    start=scenario.start + round(hours / 2 * HOUR),
                    settings=Settings(models=models, predict="parking", timezone=scenario.timezone),
                )
            results[case] = compute_report_bnr(result.predictions["parking"], pl.read_parquet(paths["reports"]))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--couriers", type=int, default=5000)
    parser.add_argument("--hours", type=float, default=3)
    parser.add_argument("--fallback", action="store_true", help="measure the fallback, and not the demo's model")
    args = parser.parse_args()
    results = measure_bnr(args.couriers, args.hours, None if args.fallback else str(DEMO_MODELS_DIRECTORY))
    rows = [(case, f"{bnr:.3f}", f"{count:,}") for case, (bnr, count) in results.items()]
    print(format_table(("arrivals", "BNR", "labels"), rows))


if __name__ == "__main__":
    main()
