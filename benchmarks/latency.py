"""Measures the latency from publishing an assignment to consuming its first ETA, under a constant event rate."""

import argparse
import gc
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import msgspec
import numpy as np
import psutil
from confluent_kafka import TopicPartition

from benchmarks.environment import (
    ASSIGNMENT_LOG_MESSAGE,
    CURRENT_VERSION,
    FOUR_MODELS_OPTIONS,
    BenchmarkEnvironment,
    get_cpu_seconds,
    open_environment,
    wait_for_assignment,
)
from benchmarks.formatting import format_row, format_table
from benchmarks.release import RELEASE_VERSION, extract_release
from benchmarks.workload import TOPIC_BY_EVENT_TYPE, build_workload_scenario, generate_workload_events
from curbcast.demo.scenario import DEMO_MODELS_DIRECTORY
from curbcast.demo.train_models import write_od_counts
from curbcast.local.process import ChildProcess
from curbcast.models.runtime.repository import ModelRepository
from curbcast.schemas.events import KEY_FIELDS, PINGS_TOPIC, InputEvent
from curbcast.schemas.settings import HOUR, Settings
from curbcast.schemas.storage import open_directory
from curbcast.simulator.city_map import write_zones
from curbcast.simulator.simulation import simulate_events
from curbcast.streams.kafka.clients import KAFKA_TIMEOUT_S, make_consumer, make_producer
from curbcast.streams.kafka.topics import ensure_topics

ECHO_CASE = "echo baseline"
FOUR_MODELS_CASE = "four models"
RELEASE_CASE = f"release {RELEASE_VERSION}, four models"
_PUBLISH_INTERVAL_S = 0.002
_MIN_POLL_TIMEOUT_S = 0.001
_PREDICTION_TIMEOUT_S = 120
_MODEL_SWAP_INTERVAL_S = 5
_WARM_UP_FRACTION = 0.2


class EncodedRecord(NamedTuple):
    topic: str
    value: bytes
    key: bytes
    is_assignment: bool


def encode_events(settings: Settings, events: Iterable[InputEvent]) -> list[EncodedRecord]:
    """Encodes `events` in advance, so that encoding does not delay the publishing loop."""
    records = []
    for event in events:
        topic_name = TOPIC_BY_EVENT_TYPE[type(event)]
        record = EncodedRecord(
            topic=settings.topic(topic_name),
            value=msgspec.json.encode(event),
            key=getattr(event, KEY_FIELDS[topic_name]).encode(),
            is_assignment=getattr(event, "type", "") == "assigned",
        )
        records.append(record)
    return records


def measure_latencies_ms(
    settings: Settings,
    records: Sequence[EncodedRecord],
    events_per_s: int,
    warm_up_fraction: float = _WARM_UP_FRACTION,
    stop_event: threading.Event | None = None,
) -> list[float]:
    """Publishes `records` at `events_per_s`, and returns the latency of each assignment after the warm-up.

    One thread publishes and consumes, so both timestamps come from one clock. Pings have their own producer, with
    librdkafka's default linger of 5 ms; the other events are sent immediately. `stop_event` ends the publishing early.
    """
    ping_producer = make_producer(settings)
    event_producer = make_producer(settings, linger_ms=0)
    producers = {settings.topic(name): ping_producer if name == PINGS_TOPIC else event_producer for name in KEY_FIELDS}
    warm_up_count = int(len(records) * warm_up_fraction)
    sent_at_by_key: dict[bytes, float] = {}
    latencies_ms = []
    sent_count = 0
    with closing(make_consumer(settings, "latency")) as consumer:
        eta_partition = TopicPartition(settings.topic("pickup-etas"), partition=0)
        _, eta_partition.offset = consumer.get_watermark_offsets(eta_partition, KAFKA_TIMEOUT_S)
        consumer.assign([eta_partition])
        gc.disable()
        started_at = time.perf_counter()
        while sent_count < len(records) or sent_at_by_key:
            elapsed_s = time.perf_counter() - started_at
            if elapsed_s > len(records) / events_per_s + _PREDICTION_TIMEOUT_S:
                sys.exit(f"{len(sent_at_by_key)} assignments got no ETA within {_PREDICTION_TIMEOUT_S} s")
            if stop_event and stop_event.is_set():
                records = records[:sent_count]
            due_count = int(elapsed_s * events_per_s)
            for topic, value, key, is_assignment in records[sent_count:due_count]:
                if is_assignment and sent_count >= warm_up_count:
                    sent_at_by_key[key] = time.perf_counter()
                producers[topic].produce(topic, value, key)
                sent_count += 1
            ping_producer.poll(0)
            event_producer.poll(0)
            next_publish_at = started_at + elapsed_s + _PUBLISH_INTERVAL_S
            while (remaining_s := next_publish_at - time.perf_counter()) > 0:
                message = consumer.poll(max(remaining_s, _MIN_POLL_TIMEOUT_S))
                if message and b'"kind":"promise"' in (message.value() or b"") and message.key() in sent_at_by_key:
                    latencies_ms.append((time.perf_counter() - sent_at_by_key.pop(message.key())) * 1000)
        gc.enable()
    return latencies_ms


def measure_under_load(
    worker: ChildProcess, settings: Settings, records: Sequence[EncodedRecord], events_per_s: int
) -> list[float]:
    """Waits for `worker`, returns its latencies in milliseconds, and stops it."""
    try:
        wait_for_assignment(worker)
        return measure_latencies_ms(settings, records, events_per_s)
    finally:
        worker.stop()


def measure_steady_latency(
    environment: BenchmarkEnvironment, duration_s: float, events_per_s: int, prefix: str = "latency"
) -> dict[str, list[float]]:
    """Returns the latencies of the echo baseline and of the current and the released worker, on the same events."""
    release = extract_release(environment.directory)
    options = FOUR_MODELS_OPTIONS | {"models": str(release.models_directory)}
    events = list(generate_workload_events(int(duration_s * events_per_s)))
    latencies_ms = {}
    for index, case in enumerate((ECHO_CASE, FOUR_MODELS_CASE, RELEASE_CASE)):
        settings = environment.build_settings(f"{prefix}-{index}")
        ensure_topics(settings)
        if case == ECHO_CASE:
            command = [sys.executable, "-m", "benchmarks.echo", settings.kafka, settings.prefix, ASSIGNMENT_LOG_MESSAGE]
            worker = environment.start_process("echo", command)
        else:
            version = release if case == RELEASE_CASE else CURRENT_VERSION
            worker = environment.start_worker(settings.prefix, version, **options)
        latencies_ms[case] = measure_under_load(worker, settings, encode_events(settings, events), events_per_s)
    return latencies_ms


def measure_latency_with_model_swaps(
    environment: BenchmarkEnvironment,
    duration_s: float,
    events_per_s: int,
    ring_count: int = 9,
    history_days: int = 28,
    prefix: str = "large",
) -> list[float]:
    """Returns the latencies while demand intervals close and the pickup model is replaced periodically.

    The city has `ring_count` rings of zones (9 make 271) and `history_days` of 600,000 rides a day. Its fleet is small,
    so that event time advances quickly at `events_per_s`.
    """
    scenario = build_workload_scenario(courier_count=400)
    scenario = replace(scenario, rings=ring_count, start=scenario.start // HOUR * HOUR)
    directory = environment.directory / "large"
    models_directory = directory / "models"
    shutil.copytree(DEMO_MODELS_DIRECTORY, models_directory, ignore=shutil.ignore_patterns("od-demand"))
    overrides = {"zones": str(write_zones(scenario, directory / "zones.geojson")), "models": str(models_directory)}
    settings = environment.build_settings(prefix, **overrides)
    od_counts_path = directory / "od.parquet"
    write_od_counts(replace(scenario, rides_per_day=600_000), scenario.start, history_days, od_counts_path)
    options = [f"--{name}={getattr(settings, name)}" for name in ("kafka", "redis", "prefix", *overrides)]
    for arguments in (["train", "od-demand", f"--until={scenario.start}"], ["seed"]):
        command = [sys.executable, "-m", "curbcast", *arguments, f"--od-counts={od_counts_path}", *options]
        subprocess.run(command, check=True, stdout=sys.stderr)
    ensure_topics(settings)
    records = encode_events(settings, islice(simulate_events(scenario), int(duration_s * events_per_s)))
    stop_event = threading.Event()
    repository = ModelRepository(open_directory(models_directory), "pickup-eta")
    threading.Thread(target=_swap_models_periodically, args=(repository, stop_event)).start()
    try:
        return measure_under_load(environment.start_worker(prefix, **overrides), settings, records, events_per_s)
    finally:
        stop_event.set()


def _swap_models_periodically(repository: ModelRepository, stop_event: threading.Event) -> None:
    metadata = repository.read_metadata(repository.list_versions()[0])
    while not stop_event.wait(_MODEL_SWAP_INTERVAL_S):
        new_version = repository.add_version(metadata, repository.read_onnx_files(metadata))
        with repository.edit_aliases() as aliases:
            aliases.promote_version(new_version)


def measure_idle_cpu_fraction(environment: BenchmarkEnvironment, duration_s: float, prefix: str = "idle") -> float:
    """Returns the fraction of a core that a worker without input uses over `duration_s`."""
    worker = environment.start_worker(prefix)
    try:
        wait_for_assignment(worker)
        time.sleep(duration_s * _WARM_UP_FRACTION)
        process = psutil.Process(worker.process.pid)
        cpu_start_s = get_cpu_seconds(process)
        time.sleep(duration_s)
        return (get_cpu_seconds(process) - cpu_start_s) / duration_s
    finally:
        worker.stop()


def build_percentile_row(case: str, latencies_ms: list[float]) -> list[str]:
    percentiles_ms = np.percentile(latencies_ms, (50, 95, 99, 100))
    return [case, f"{len(latencies_ms):,}", *(f"{value:.1f}" for value in percentiles_ms)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=40)
    parser.add_argument("--rate", type=int, default=10_000, help="events per second")
    parser.add_argument("--large", action="store_true", help="also measure with 271 zones and model swaps")
    args = parser.parse_args()
    with open_environment() as environment:
        # Lets the broker's JIT compiler finish before the measurement.
        measure_steady_latency(environment, args.seconds / 2, args.rate, prefix="warm-up")
        latencies_by_case = measure_steady_latency(environment, args.seconds, args.rate)
        rows = [build_percentile_row(case, latencies_ms) for case, latencies_ms in latencies_by_case.items()]
        print(format_table(("case", "assignments", "p50, ms", "p95", "p99", "max"), rows), flush=True)
        if args.large:
            latencies_ms = measure_latency_with_model_swaps(environment, args.seconds, args.rate)
            print(format_row(build_percentile_row("271 zones, with model swaps", latencies_ms)))
        print(f"An idle worker uses {measure_idle_cpu_fraction(environment, duration_s=15):.1%} of a core.")


if __name__ == "__main__":
    main()
