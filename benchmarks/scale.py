"""Measures a large fleet's throughput, memory and restart time, and how the CPU time divides among workers."""

import argparse
import json
import time
from contextlib import ExitStack
from typing import NamedTuple

import msgspec
import psutil

from benchmarks.environment import (
    ETA_ONLY_OPTIONS,
    BenchmarkEnvironment,
    WorkerMeasurement,
    get_process_tree,
    get_resident_bytes,
    open_environment,
)
from benchmarks.fleet_history import build_fleet_history
from benchmarks.formatting import format_table
from benchmarks.workload import format_event_counts, generate_workload_events, publish_workload
from curbcast.schemas.events import OrderEvent
from curbcast.schemas.state import WorkerHealth

SHARD_COUNT = 4
_SLOWLOG_LENGTH = 100_000


class RestartMeasurement(NamedTuple):
    # From the start of the process until a new order is in Redis.
    elapsed_s: float
    # Of both processes: at the end, and the maximum of the samples.
    resident_bytes: int
    peak_bytes: int
    slowest_call_ms: float
    slowest_command: str


def measure_scale_out(environment: BenchmarkEnvironment, worker_count: int, prefix: str) -> WorkerMeasurement:
    """Measures `worker_count` workers on the backlog of `prefix`, whose topics must have `SHARD_COUNT` partitions."""
    end_offsets = environment.get_end_offsets(prefix)
    heartbeats_key = environment.build_settings(prefix).key("workers")

    def is_group_balanced() -> bool:
        heartbeats = [
            msgspec.json.decode(value, type=WorkerHealth) for value in environment.redis.hvals(heartbeats_key)
        ]
        return [len(heartbeat.shards) for heartbeat in heartbeats] == [SHARD_COUNT // worker_count] * worker_count

    with ExitStack() as stack:
        workers = [environment.start_worker(prefix, republishes=True) for _ in range(worker_count)]
        for worker in workers:
            stack.callback(worker.stop)
        workers[0].wait_until(is_group_balanced)
        # Without their state, the workers start again from the first offset, this time with a stable assignment.
        environment.redis.flushall()
        return environment.measure_workers(workers, lambda: environment.is_checkpointed(prefix, end_offsets))


def measure_restart(environment: BenchmarkEnvironment, prefix: str, settle_s: float = 0) -> RestartMeasurement:
    """Starts a worker on the existing state of `prefix`, and measures it until `settle_s` after it serves."""
    settings = environment.build_settings(prefix)
    redis = environment.redis
    courier_key = next(redis.scan_iter(settings.key("courier:*"), count=10_000))
    courier = json.loads(redis.get(courier_key))
    assignment = OrderEvent("assigned", "after-restart", courier["ts"] + 1, courier["courier_id"], 41.88, -87.75)
    publish_workload(settings, [assignment])
    # SLOWLOG lists the commands of a transaction singly. The latency monitor also has the whole EXEC.
    redis.config_set("slowlog-log-slower-than", 1000, "slowlog-max-len", _SLOWLOG_LENGTH)
    redis.config_set("latency-monitor-threshold", 1)
    redis.latency_reset()
    redis.slowlog_reset()
    started_at = time.perf_counter()
    worker = environment.start_worker(prefix)
    process = psutil.Process(worker.process.pid)
    resident_bytes = []

    def sample_memory_and_check_served() -> bool:
        resident_bytes.append(get_resident_bytes(get_process_tree(process)))
        return bool(redis.exists(settings.key("order:after-restart")))

    try:
        worker.wait_until(sample_memory_and_check_served)
        served_at = time.perf_counter()
        worker.wait_until(lambda: sample_memory_and_check_served() and time.perf_counter() >= served_at + settle_s)
    finally:
        worker.stop()
    calls = [(entry["duration"] / 1000, entry["command"].split()[0].decode()) for entry in redis.slowlog_get(-1)]
    calls += [(max_ms, "EXEC") for event, _, _, max_ms in redis.latency_latest() if event == b"command"]
    slowest_ms, slowest_command = max(calls, default=(0, "all under 1 ms"))
    return RestartMeasurement(
        served_at - started_at, resident_bytes[-1], max(resident_bytes), slowest_ms, slowest_command
    )


def measure_history_restart(
    environment: BenchmarkEnvironment, courier_count: int, prefix: str, settle_s: float = 5
) -> dict[str, str]:
    """Builds the full state of `courier_count` couriers, and returns a row of the restart table, by column heading."""
    environment.redis.flushall()
    started_at = time.perf_counter()
    size = build_fleet_history(environment, courier_count, prefix)
    print(f"{courier_count:,} couriers: built the state in {time.perf_counter() - started_at:.0f} s", flush=True)
    restart = measure_restart(environment, prefix, settle_s)
    return {
        "couriers": f"{courier_count:,}",
        "orders": f"{size.order_count:,}",
        "rides": f"{size.ride_count:,}",
        "worker, MB": f"{restart.resident_bytes / 1e6:,.0f}",
        "worker's peak, MB": f"{restart.peak_bytes / 1e6:,.0f}",
        "Redis, MB": f"{environment.get_redis_memory_bytes() / 1e6:,.0f}",
        "restart, s": f"{restart.elapsed_s:.1f}",
        "slowest Redis call, ms": f"{restart.slowest_call_ms:.0f} ({restart.slowest_command})",
    }


def measure_fleet(
    environment: BenchmarkEnvironment, event_count: int, courier_count: int, prefix: str
) -> dict[str, str]:
    """Returns one row of the fleet table, by column heading."""
    events = generate_workload_events(event_count, courier_count)
    event_counts = publish_workload(environment.build_settings(prefix), events)
    print(f"{courier_count:,} couriers, {format_event_counts(event_counts)}", flush=True)
    eta_models = environment.drain_backlog(prefix, **ETA_ONLY_OPTIONS)
    all_models = environment.drain_backlog(prefix)
    redis_bytes = environment.get_redis_memory_bytes()
    restart_s = measure_restart(environment, prefix).elapsed_s
    return {
        "couriers": f"{courier_count:,}",
        "events/s, two models": f"{event_count / eta_models.elapsed_s:,.0f}",
        "events/s, four models": f"{event_count / all_models.elapsed_s:,.0f}",
        "worker, MB": f"{all_models.peak_bytes / 1e6:,.0f}",
        "Redis, MB": f"{redis_bytes / 1e6:,.0f}",
        "Redis, µs per event": f"{all_models.redis_cpu_s / event_count * 1e6:.2f}",
        "restart, s": f"{restart_s:.1f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=2_000_000)
    parser.add_argument("--couriers", type=int, nargs="*", default=[5000, 100_000])
    parser.add_argument("--workers", type=int, nargs="*", default=[1, 2, 4], choices=[1, 2, 4])
    parser.add_argument(
        "--restart",
        type=int,
        nargs="+",
        metavar="COURIERS",
        help="only restart a worker that retains two days of orders",
    )
    args = parser.parse_args()
    with open_environment() as environment:
        if args.restart:
            restarts = [measure_history_restart(environment, count, f"history-{count}") for count in args.restart]
            print(format_table(list(restarts[0]), [list(restart.values()) for restart in restarts]))
            return
        fleets = [measure_fleet(environment, args.events, count, f"fleet-{count}") for count in args.couriers]
        if fleets:
            print(format_table(list(fleets[0]), [list(fleet.values()) for fleet in fleets]), end="\n\n", flush=True)
        settings = environment.build_settings("scale-out", partitions=SHARD_COUNT)
        publish_workload(settings, generate_workload_events(args.events))
        rows = []
        for worker_count in args.workers:
            measurement = measure_scale_out(environment, worker_count, settings.prefix)
            rows.append((worker_count, ", ".join(f"{cpu_s:.1f}" for cpu_s in measurement.cpu_s)))
        print(format_table(("workers", "CPU seconds of each"), rows))


if __name__ == "__main__":
    main()
