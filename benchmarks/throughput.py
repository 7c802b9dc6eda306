"""Measures one worker's throughput on a backlog, relative to a consume-and-decode baseline or to release 0.1.0."""

import argparse
import sys
from collections import defaultdict
from pathlib import Path
from statistics import median

from benchmarks.consumer_baseline import measure_baseline_seconds
from benchmarks.environment import (
    CURRENT_VERSION,
    ETA_ONLY_OPTIONS,
    FOUR_MODELS_OPTIONS,
    PICKUP_ONLY_OPTIONS,
    BenchmarkEnvironment,
    WorkerMeasurement,
    open_environment,
)
from benchmarks.formatting import format_median_and_range, format_paired_ratios, format_table
from benchmarks.release import RELEASE_VERSION, extract_release
from benchmarks.workload import format_event_counts, generate_workload_events, publish_workload

BASELINE_CASE = "baseline"
TEN_VIEWS_PATH = Path(__file__).with_name("ten_views.toml")
# Each case's key strategy and worker settings.
CASES = {
    "pickup and trip models, `--refresh off`": ("ideal", ETA_ONLY_OPTIONS),
    "the same with parking": ("ideal", ETA_ONLY_OPTIONS | {"predict": "pickup-eta,trip-eta,parking"}),
    "the same without parking, random keys": ("random", ETA_ONLY_OPTIONS),
    "four models, default settings": ("ideal", FOUR_MODELS_OPTIONS),
    "five models, default settings": ("ideal", {}),
    "the same with ten views": ("ideal", {"features": str(TEN_VIEWS_PATH)}),
}
RELEASE_CASES = {
    "four models, default settings": FOUR_MODELS_OPTIONS,
    "the pickup model, `--refresh off`": PICKUP_ONLY_OPTIONS,
}

# One measurement for each round, by case and version name.
type ReleaseComparison = dict[str, dict[str, list[WorkerMeasurement]]]


def measure_throughput(
    environment: BenchmarkEnvironment, event_count: int, courier_count: int, round_count: int, prefix: str = "drain"
) -> dict[str, list[float]]:
    """Returns the events per second of the baseline and of each of `CASES`, with one value for each round."""
    for key_strategy in ("ideal", "random"):
        settings = environment.build_settings(f"{prefix}-{key_strategy}")
        events = generate_workload_events(event_count, courier_count)
        event_counts = publish_workload(settings, events, random_keys=key_strategy == "random")
    print(f"{courier_count:,} couriers, {format_event_counts(event_counts)}", flush=True)
    baseline_settings = environment.build_settings(f"{prefix}-ideal")
    end_offsets = environment.get_end_offsets(baseline_settings.prefix)
    rates = defaultdict(list)
    for _ in range(round_count):
        rates[BASELINE_CASE].append(event_count / measure_baseline_seconds(baseline_settings, end_offsets))
        for case, (key_strategy, options) in CASES.items():
            measurement = environment.drain_backlog(f"{prefix}-{key_strategy}", **options)
            rates[case].append(event_count / measurement.elapsed_s)
    return rates


def compare_with_release(
    environment: BenchmarkEnvironment, event_count: int, courier_count: int, round_count: int, prefix: str = "release"
) -> ReleaseComparison:
    """Measures the current code and the release on `RELEASE_CASES`, with the same topics and the release's models."""
    release = extract_release(environment.directory)
    versions = [CURRENT_VERSION, release]
    events = generate_workload_events(event_count, courier_count)
    event_counts = publish_workload(environment.build_settings(prefix), events)
    print(f"{courier_count:,} couriers, {format_event_counts(event_counts)}", flush=True)
    # An untimed read warms up the broker, which would otherwise slow down the first run.
    measure_baseline_seconds(environment.build_settings(prefix), environment.get_end_offsets(prefix))
    comparison: ReleaseComparison = {case: defaultdict(list) for case in RELEASE_CASES}
    for round_number in range(1, round_count + 1):
        for case, options in RELEASE_CASES.items():
            for version in versions:
                measurement = environment.drain_backlog(
                    prefix, version, models=str(release.models_directory), **options
                )
                comparison[case][version.name].append(measurement)
                rate = event_count / measurement.elapsed_s
                print(f"round {round_number}, {case}, {version.name}: {rate:,.0f}/s", file=sys.stderr, flush=True)
        # The versions alternate in running first.
        versions.reverse()
    return comparison


def format_throughput(rates: dict[str, list[float]]) -> str:
    baseline_rate = median(rates[BASELINE_CASE])
    rows = [
        (case, format_median_and_range(values), f"{median(values) / baseline_rate:.2f}")
        for case, values in rates.items()
    ]
    return format_table(("case", "events/s", "fraction of the baseline"), rows)


def format_release_comparison(comparison: ReleaseComparison, event_count: int) -> str:
    """Returns a table whose ratios are the current code's values divided by the release's."""
    rows = []
    for case, runs in comparison.items():
        rates = {version: [event_count / run.elapsed_s for run in runs[version]] for version in runs}
        cpu_s = {version: [sum(run.cpu_s) for run in runs[version]] for version in runs}
        rows.append(
            (
                case,
                format_median_and_range(rates[CURRENT_VERSION.name]),
                format_median_and_range(rates[RELEASE_VERSION]),
                format_paired_ratios(rates[CURRENT_VERSION.name], rates[RELEASE_VERSION]),
                format_paired_ratios(cpu_s[CURRENT_VERSION.name], cpu_s[RELEASE_VERSION]),
            )
        )
    headings = ("case", "events/s, current", f"events/s, {RELEASE_VERSION}", "throughput ratio", "CPU time ratio")
    return format_table(headings, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=1_500_000)
    parser.add_argument("--couriers", type=int, default=5000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--against-release", action="store_true", help=f"compare with release {RELEASE_VERSION}")
    args = parser.parse_args()
    with open_environment() as environment:
        if args.against_release:
            comparison = compare_with_release(environment, args.events, args.couriers, args.rounds)
            print(format_release_comparison(comparison, args.events))
        else:
            print(format_throughput(measure_throughput(environment, args.events, args.couriers, args.rounds)))


if __name__ == "__main__":
    main()
