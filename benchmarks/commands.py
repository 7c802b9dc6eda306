"""Measures the run time and peak memory of the batch commands, on a small history and on one ten times as long."""

import argparse
import os
import subprocess
import sys
import time

from benchmarks.environment import (
    CURRENT_VERSION,
    FOUR_MODELS_OPTIONS,
    BenchmarkEnvironment,
    WorkerVersion,
    open_environment,
)
from benchmarks.formatting import format_table
from benchmarks.release import RELEASE_VERSION, extract_release
from benchmarks.workload import DAILY_RIDES_PER_COURIER
from curbcast.demo.scenario import DEMO_SCENARIO

TABLES = ("pings", "orders", "trips", "reports")
_SETTING_NAMES = ("kafka", "redis", "prefix", "zones", "models", "predict")
_RELEASE_CASES = ("`backtest`", "`train pickup-eta --export-rows`", "`seed`")


def format_usage(elapsed_s: float, peak_bytes: float) -> str:
    return f"{elapsed_s:.2f} s, {peak_bytes / 1e6:,.0f} MB"


def time_command(
    environment: BenchmarkEnvironment, prefix: str, arguments: list[str], version: WorkerVersion = CURRENT_VERSION
) -> tuple[float, int]:
    """Runs `curbcast` of `version` with `arguments`, and returns its run time in seconds and its peak memory in bytes.

    Every version runs the release's four models.
    """
    models_directory = extract_release(environment.directory).models_directory
    settings = environment.build_settings(prefix, models=str(models_directory), **FOUR_MODELS_OPTIONS)
    options = [f"--{name}={getattr(settings, name)}" for name in _SETTING_NAMES]
    started_at = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "curbcast", *arguments, *options],
        env=os.environ | {"PYTHONPATH": str(version.source_directory)},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        stderr = process.stderr.read()
        # Unlike `Popen.wait`, `wait4` returns the process's resource usage.
        _, process.returncode, usage = os.wait4(process.pid, 0)
    if process.returncode:
        sys.exit(f"curbcast {arguments[0]} failed:\n{stderr}")
    return time.perf_counter() - started_at, usage.ru_maxrss * 1000


def measure_commands(environment: BenchmarkEnvironment, days: float, courier_count: int, prefix: str) -> dict[str, str]:
    """Returns one column of the result table, by row title, for a simulated history of `days`."""
    directory = environment.directory / prefix
    simulate_arguments = [
        "simulate",
        f"--days={days}",
        f"--couriers={courier_count}",
        f"--seed={DEMO_SCENARIO.seed}",
        f"--rides-per-day={DAILY_RIDES_PER_COURIER * courier_count}",
        f"--out={directory}",
    ]
    parquet_options = [f"--{table}={directory / table}.parquet" for table in TABLES]
    csv_options = [f"--{table}={directory / table}.csv" for table in TABLES]
    export_rows_option = f"--export-rows={directory / 'rows.parquet'}"
    cases = {
        "`--help`": ["backtest", "--help"],
        "`simulate`": simulate_arguments,
        "`simulate`, CSV": [*simulate_arguments, "--format=csv"],
        "`publish`": ["publish", *parquet_options],
        "`export`": ["export", f"--out={directory / 'export'}"],
        "`backtest`": ["backtest", *parquet_options, f"--out={directory / 'out'}"],
        "`backtest`, CSV": ["backtest", *csv_options, f"--out={directory / 'out'}"],
        "`train pickup-eta --export-rows`": ["train", "pickup-eta", *parquet_options, export_rows_option],
        "`seed`": ["seed", *parquet_options],
    }
    results = {}
    for case, arguments in cases.items():
        # A seed must not reach the worker that is timed below.
        case_prefix = f"{prefix}-seed" if arguments[0] == "seed" else prefix
        elapsed_s, peak_bytes = time_command(environment, case_prefix, arguments)
        results[case] = format_usage(elapsed_s, peak_bytes)
        if case in _RELEASE_CASES:
            release = extract_release(environment.directory)
            release_elapsed_s, _ = time_command(environment, f"{prefix}-release", arguments, release)
            results[case] += f"; {release_elapsed_s / elapsed_s:.1f} times as fast as {RELEASE_VERSION}"
    measurement = environment.drain_backlog(prefix, **FOUR_MODELS_OPTIONS)
    results["a worker"] = format_usage(measurement.startup_s + measurement.elapsed_s, measurement.peak_bytes)
    results["a worker, without startup"] = format_usage(measurement.elapsed_s, measurement.peak_bytes)
    event_count = sum(environment.get_end_offsets(prefix).values())
    return {"events": f"{event_count:,}"} | results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--days", type=float, default=1)
    parser.add_argument("--couriers", type=int, default=30)
    args = parser.parse_args()
    with open_environment() as environment:
        small = measure_commands(environment, args.days, args.couriers, prefix="small")
        large = measure_commands(environment, 10 * args.days, args.couriers, prefix="large")
    print(format_table(("", "small", "ten times as long"), [(case, small[case], large[case]) for case in small]))


if __name__ == "__main__":
    main()
