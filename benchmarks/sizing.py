"""Measures the resource use per event, courier, order and ride, and extrapolates the sizing table from it."""

import argparse
import time
import tracemalloc
from functools import partial
from itertools import batched
from math import ceil
from typing import NamedTuple

import msgspec
import psutil

from benchmarks.environment import (
    BenchmarkEnvironment,
    get_cpu_seconds,
    get_process_tree,
    get_resident_bytes,
    open_environment,
    wait_for_assignment,
)
from benchmarks.fleet_history import FleetGenerator
from benchmarks.formatting import format_table
from benchmarks.latency import encode_events, measure_latencies_ms
from benchmarks.workload import (
    ORDERS_PER_DAY,
    PING_INTERVAL_S,
    RIDES_PER_DAY,
    build_workload_scenario,
    generate_workload_events,
    publish_workload,
)
from curbcast.features.state.ownership import ShardOwnership
from curbcast.schemas.batch import EventBatch, build_envelope, get_timestamp
from curbcast.schemas.events import InputEvent, Ping
from curbcast.schemas.ping_columns import build_ping_columns
from curbcast.schemas.settings import DAY, HOUR, MINUTE, SECOND, Settings, parse_duration_ms
from curbcast.streams.engine import Engine
from curbcast.streams.kafka.topics import ensure_topics

ENTITIES = ("courier", "order", "ride")
# For each courier.
EVENTS_PER_DAY = DAY / SECOND / PING_INTERVAL_S + 3 * ORDERS_PER_DAY + 2 * RIDES_PER_DAY
MEASURED_EVENT_RATE = 10_000
# Leaves headroom below the rate at which the latency is measured.
EVENT_RATE_PER_WORKER = 8000
_EXPIRED_ORDER_BYTES = 24
_EXPIRED_RIDE_BYTES = 8
_ROWS_PER_COURIER = 10
_HALF_DURATION_MS = 4 * HOUR
_BATCH_SIZE = 1000
_START_MS = build_workload_scenario().start
_LAT = 41.88
_LNG = -87.75

# Lists of events, with a checkpoint after each.
type _Phases = list[list[InputEvent]]


class RowMemoryBytes(NamedTuple):
    """The size of one entity's state: in every worker, additionally in the worker that owns it, and in Redis."""

    replica: float
    owner: float
    redis: float


class SteadyStateUsage(NamedTuple):
    cores: float
    resident_bytes: int
    redis_cores: float
    redis_commands_per_s: float


def _generate_events(entity: str, row_count: int, half_index: int) -> list[InputEvent]:
    """Returns the events of `row_count` rows of `entity`, which begin within one hour."""
    start_ms = _START_MS + half_index * _HALF_DURATION_MS
    if entity == "courier":
        indexes = range(half_index * row_count, (half_index + 1) * row_count)
        return [Ping(f"courier-{index}", start_ms + index, _LAT + index / 1e7, _LNG) for index in indexes]
    generator = FleetGenerator(max(1, row_count // _ROWS_PER_COURIER), daily_count=row_count * DAY // HOUR)
    generate_events = generator.generate_order_events if entity == "order" else generator.generate_ride_events
    return sorted(generate_events(start_ms, start_ms + HOUR), key=get_timestamp)


def _generate_phases(entity: str, row_count: int, half_index: int) -> _Phases:
    """Returns the events of `_generate_events`, and then pings that advance the watermark until those are archived."""
    end_ms = _START_MS + (half_index + 1) * _HALF_DURATION_MS
    pings: list[InputEvent] = [
        Ping("clock", ts, _LAT, _LNG) for ts in range(end_ms - _HALF_DURATION_MS // 2, end_ms, MINUTE)
    ]
    return [_generate_events(entity, row_count, half_index), pings]


def measure_row_bytes(environment: BenchmarkEnvironment, entity: str, row_count: int, prefix: str) -> RowMemoryBytes:
    """Returns the memory per `entity` once it is finished, from the growth between `row_count` rows and twice as many.

    Taking the difference excludes fixed costs.
    """
    settings = environment.build_settings(prefix)
    halves = [_generate_phases(entity, row_count, half_index) for half_index in range(2)]
    replica_bytes = _measure_heap_growth(settings, ShardOwnership(frozenset({1}), 2), halves)
    total_bytes = _measure_heap_growth(settings, ShardOwnership(frozenset({0, 1}), 2), halves)
    return RowMemoryBytes(
        replica=replica_bytes / row_count,
        owner=(total_bytes - replica_bytes) / row_count,
        redis=_measure_redis_growth(environment, settings, halves) / row_count,
    )


def _measure_redis_growth(environment: BenchmarkEnvironment, settings: Settings, halves: list[_Phases]) -> int:
    """Returns the bytes that Redis gains while a worker processes the second of `halves`."""
    ensure_topics(settings)
    redis_bytes = []
    worker = environment.start_worker(settings.prefix)
    try:
        for phases in halves:
            for events in phases:
                publish_workload(settings, events)
                end_offsets = environment.get_end_offsets(settings.prefix)
                worker.wait_until(partial(environment.is_checkpointed, settings.prefix, end_offsets))
            redis_bytes.append(environment.get_redis_memory_bytes())
    finally:
        worker.stop()
    return redis_bytes[1] - redis_bytes[0]


def _measure_heap_growth(settings: Settings, ownership: ShardOwnership, halves: list[_Phases]) -> int:
    """Returns the bytes that an engine retains for the second of `halves`."""
    engine = Engine(settings, ownership)
    heap_bytes = []
    tracemalloc.start()
    for phases in halves:
        for events in phases:
            for batch_events in batched(events, _BATCH_SIZE, strict=False):
                engine.process_batch(_build_batch_from_copies(batch_events), {})
                engine.collect_online_store_updates()
                engine.discard_changes()
        current_bytes, _ = tracemalloc.get_traced_memory()
        heap_bytes.append(current_bytes)
    tracemalloc.stop()
    return heap_bytes[1] - heap_bytes[0]


def _build_batch_from_copies(events: tuple[InputEvent, ...]) -> EventBatch:
    """Copies `events` through JSON, so that tracemalloc counts the strings and numbers that the state retains."""
    copies = [msgspec.json.decode(msgspec.json.encode(event), type=type(event)) for event in events]
    copies.sort(key=get_timestamp)
    pings = [event for event in copies if isinstance(event, Ping)]
    envelopes = [build_envelope(event) for event in copies if not isinstance(event, Ping)]
    return EventBatch(build_ping_columns(pings), envelopes, copies[-1].ts)


def measure_steady_state_usage(
    environment: BenchmarkEnvironment, duration_s: float, events_per_s: int, prefix: str
) -> SteadyStateUsage:
    """Measures one worker with all four models, and Redis, at `events_per_s` for `duration_s`."""
    settings = environment.build_settings(prefix)
    ensure_topics(settings)
    records = encode_events(settings, generate_workload_events(int(duration_s * events_per_s)))
    worker = environment.start_worker(prefix)
    try:
        wait_for_assignment(worker)
        process = psutil.Process(worker.process.pid)
        started_at = time.perf_counter()
        cpu_start_s = get_cpu_seconds(process)
        redis_start = environment.get_redis_usage()
        measure_latencies_ms(settings, records, events_per_s)
        cpu_s = get_cpu_seconds(process) - cpu_start_s
        redis_end = environment.get_redis_usage()
        elapsed_s = time.perf_counter() - started_at
        return SteadyStateUsage(
            cores=cpu_s / elapsed_s,
            resident_bytes=get_resident_bytes(get_process_tree(process)),
            redis_cores=(redis_end.cpu_s - redis_start.cpu_s) / elapsed_s,
            redis_commands_per_s=(redis_end.command_count - redis_start.command_count) / elapsed_s,
        )
    finally:
        worker.stop()


def format_sizing_table(row_bytes: dict[str, RowMemoryBytes], usage: SteadyStateUsage, settings: Settings) -> str:
    """Extrapolates `row_bytes` and `usage` to several fleet sizes, with the retention periods of `settings`."""
    # The row counts and sizes here are for one courier.
    row_counts = {
        "courier": 1,
        "order": ORDERS_PER_DAY * parse_duration_ms(settings.keep_orders) / DAY,
        "ride": RIDES_PER_DAY * parse_duration_ms(settings.keep_requests) / DAY,
    }
    daily_expired_bytes = ORDERS_PER_DAY * _EXPIRED_ORDER_BYTES + RIDES_PER_DAY * _EXPIRED_RIDE_BYTES
    expired_id_bytes = daily_expired_bytes * parse_duration_ms(settings.keep_demand) / DAY
    replica_bytes = expired_id_bytes + sum(count * row_bytes[entity].replica for entity, count in row_counts.items())
    redis_bytes = expired_id_bytes + sum(count * row_bytes[entity].redis for entity, count in row_counts.items())
    owner_bytes = sum(count * row_bytes[entity].owner for entity, count in row_counts.items())
    rows = []
    for courier_count in (1000, 10_000, 100_000, 1_000_000):
        events_per_s = courier_count * EVENTS_PER_DAY * SECOND / DAY
        worker_count = ceil(events_per_s / EVENT_RATE_PER_WORKER)
        worker_bytes = usage.resident_bytes + courier_count * (replica_bytes + owner_bytes / worker_count)
        rows.append(
            (
                f"{courier_count:,}",
                f"{events_per_s:,.0f}",
                worker_count,
                max(settings.partitions, 2 * worker_count),
                f"{round(worker_count * usage.redis_commands_per_s, -2):,.0f}",
                f"{courier_count * redis_bytes / 1e9:.1f}",
                f"{worker_bytes / 1e9:.1f}",
            )
        )
    headings = ("couriers", "events/s", "workers", "partitions", "max Redis commands/s", "Redis, GB", "worker, GB")
    return format_table(headings, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=20_000)
    parser.add_argument("--seconds", type=float, default=20)
    args = parser.parse_args()
    with open_environment() as environment:
        row_bytes = {
            entity: measure_row_bytes(environment, entity, args.rows, f"sizing-{entity}") for entity in ENTITIES
        }
        usage = measure_steady_state_usage(environment, args.seconds, MEASURED_EVENT_RATE, "sizing-live")
    rows = [(entity, *(f"{size:,.0f}" for size in sizes)) for entity, sizes in row_bytes.items()]
    print(format_table(("bytes per", "in every worker", "additionally in its owner", "in Redis"), rows))
    print(
        f"\nAt {MEASURED_EVENT_RATE:,} events/s a worker uses {usage.cores:.2f} cores and "
        f"{usage.resident_bytes / 1e6:.0f} MB, and Redis uses {usage.redis_cores:.2f} cores for "
        f"{usage.redis_commands_per_s:,.0f} commands/s."
    )
    for settings in (Settings(), Settings(keep_orders="6h", keep_requests="3h")):
        print(f"\n`keep_orders` {settings.keep_orders}, `keep_requests` {settings.keep_requests}:\n")
        print(format_sizing_table(row_bytes, usage, settings))


if __name__ == "__main__":
    main()
