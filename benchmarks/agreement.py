"""Measures how the predictions of several workers differ from those of one worker, which equal `backtest`'s.

It also reports what `curbcast skew` finds in the feature log of each deployment.
"""

import argparse
import subprocess
import sys
from contextlib import ExitStack, closing
from typing import Any

import msgspec
import numpy as np

from benchmarks.environment import BenchmarkEnvironment, open_environment
from benchmarks.formatting import format_table
from benchmarks.workload import generate_workload_events, publish_workload
from curbcast.models.registry import PREDICTION_TOPICS
from curbcast.offline.skew import TaskSkew
from curbcast.schemas.settings import Settings, format_option_name
from curbcast.streams.kafka.topic_reader import TopicReader

ESTIMATE_FIELDS = {"pickup-etas": "eta_s", "trip-etas": "eta_s", "parking-difficulty": "p_limited"}
# A view on each kind of stream.
FEATURES_TEXT = """
[views.store]
source = "orders"
event = "picked_up"
key = "place_id"
aggregations = [{ name = "preparation_s", function = "mean", field = "duration_s", window = "2h" }]

[views.zone_requests]
source = "trips"
event = "requested"
key = "zone"
aggregations = [{ name = "count_15m", function = "count", window = "15m" }]

[views.courier_pings]
source = "pings"
key = "courier_id"
aggregations = [{ name = "count_5m", function = "count", window = "5m" }]

[views.zone_pings]
source = "pings"
key = "zone"
aggregations = [{ name = "count_5m", function = "count", window = "5m" }]
"""
_LOGGED_SHARE = "0.2"


def read_estimates(settings: Settings, topic: str) -> dict[str, float]:
    """Returns the first predicted value of each id in `topic`, excluding ETA updates."""
    estimates: dict[str, float] = {}
    with closing(TopicReader(settings, settings.topic(topic))) as reader:
        while not reader.is_finished:
            for record in reader.poll_messages(1):
                prediction = msgspec.json.decode(record.value() or b"", type=PREDICTION_TOPICS[topic])
                if getattr(prediction, "kind", "") != "update":
                    estimates.setdefault(prediction.id, getattr(prediction, ESTIMATE_FIELDS[topic]))
    return estimates


def measure_differences(
    environment: BenchmarkEnvironment,
    event_count: int,
    courier_count: int,
    worker_count: int,
    prefix: str = "agreement",
) -> list[list[str]]:
    """Returns one table row for each of `ESTIMATE_FIELDS`, comparing `worker_count` workers with one."""
    single_settings = environment.build_settings(f"{prefix}-single")
    group_settings = environment.build_settings(f"{prefix}-group")
    for settings in (single_settings, group_settings):
        publish_workload(settings, generate_workload_events(event_count, courier_count))
    features_path = environment.directory / "agreement.toml"
    features_path.write_text(FEATURES_TEXT)
    options: dict[str, Any] = {"features": str(features_path), "log_features": _LOGGED_SHARE}
    environment.drain_backlog(single_settings.prefix, **options)
    end_offsets = environment.get_end_offsets(group_settings.prefix)
    with ExitStack() as stack:
        workers = [environment.start_worker(group_settings.prefix, **options) for _ in range(worker_count)]
        for worker in workers:
            stack.callback(worker.stop)
        environment.measure_workers(workers, lambda: environment.is_checkpointed(group_settings.prefix, end_offsets))
    rows = []
    for topic, field in ESTIMATE_FIELDS.items():
        expected = read_estimates(single_settings, topic)
        actual = read_estimates(group_settings, topic)
        assert actual.keys() == expected.keys()
        differences = np.abs([actual[prediction_id] - value for prediction_id, value in expected.items()])
        statistics = (np.mean(list(expected.values())), differences.mean(), np.percentile(differences, 95))
        rows.append([f"`{topic}`, `{field}`", *(f"{value:.3g}" for value in statistics)])
    return rows


def measure_skew(environment: BenchmarkEnvironment, prefix: str) -> list[list[str]]:
    """Returns a row for each task in the feature log of `prefix`, and for each of its features with a mismatch."""
    settings = environment.build_settings(prefix, features=str(environment.directory / "agreement.toml"))
    names = ("kafka", "prefix", "zones", "models", "features")
    arguments = [f"{format_option_name(name)}={getattr(settings, name)}" for name in names]
    command = [sys.executable, "-m", "curbcast", "skew", "--json", *arguments]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    rows = []
    for task_name, result in msgspec.json.decode(output, type=dict[str, TaskSkew]).items():
        label = f"any of {len(result.features)}, in {result.compared_count:,} of {result.logged_count:,} logged"
        rows.append([task_name, label, f"{result.mismatch_count / result.compared_count:.1%}", ""])
        rows += [
            [task_name, f"`{name}`", f"{skew.mismatch_share:.1%}", f"{skew.mean_difference:.2g}"]
            for name, skew in result.features.items()
            if skew.mismatch_count
        ]
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=600_000)
    parser.add_argument("--couriers", type=int, default=300)
    parser.add_argument("--workers", type=int, default=3)
    args = parser.parse_args()
    with open_environment() as environment:
        rows = measure_differences(environment, args.events, args.couriers, args.workers)
        print(format_table(("prediction", "mean value", "mean difference", "p95"), rows))
        for worker_count, prefix in ((1, "agreement-single"), (args.workers, "agreement-group")):
            print(f"\nSkew with {worker_count} worker(s):\n")
            print(
                format_table(("model", "feature", "mismatches", "mean difference"), measure_skew(environment, prefix))
            )


if __name__ == "__main__":
    main()
