"""Measures the longest wait for a promise while a worker joins and leaves, and a restart, with days of orders."""

import argparse
import random
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import count, islice
from threading import Event

import psutil

from benchmarks.environment import (
    BenchmarkEnvironment,
    get_process_tree,
    get_resident_bytes,
    open_environment,
    wait_for_assignment,
)
from benchmarks.formatting import format_table
from benchmarks.latency import encode_events, measure_latencies_ms
from benchmarks.workload import ORDERS_PER_DAY, PING_INTERVAL_S, publish_workload
from curbcast.local.process import ChildProcess
from curbcast.schemas.events import InputEvent, OrderEvent, Ping
from curbcast.schemas.settings import DAY, HOUR, MINUTE, SECOND, Settings
from curbcast.streams.source.wall_clock import get_wall_clock_ms

# The default `keep_orders`, less a margin so that no order expires during the run.
_HISTORY_DURATION_MS = 2 * DAY - HOUR
# Far more than a fleet's own rate, so that every shard gets several in any pause.
_ASSIGNMENTS_PER_S = 100
_LAT = 41.88
_LNG = -87.75
_AREA_DEGREES = 0.05
_REDIS_PROBE_INTERVAL_S = 0.005
_MAX_LOAD_DURATION_S = 90
_TIMEOUT_S = 3600


@dataclass(frozen=True, kw_only=True)
class RebalanceMeasurement:
    order_count: int
    # The longest time from publishing an assignment to consuming its promise.
    join_pause_s: float
    leave_pause_s: float
    # From the start of the process to its first checkpoint of new events.
    restart_s: float
    restarted_worker_bytes: int
    # The longest round trip of another client's PING, during the restart and the seconds after it.
    max_redis_latency_s: float


def _build_assignment(order_id: str, courier_index: int, ts: int, rng: random.Random) -> OrderEvent:
    lat, lng, dropoff_lat, dropoff_lng = (center + _AREA_DEGREES * rng.random() for center in (_LAT, _LNG) * 2)
    return OrderEvent(
        type="assigned",
        order_id=order_id,
        ts=ts,
        courier_id=f"courier-{courier_index}",
        lat=round(lat, 5),
        lng=round(lng, 5),
        pickup_by=ts + 15 * MINUTE,
        dropoff_lat=round(dropoff_lat, 5),
        dropoff_lng=round(dropoff_lng, 5),
    )


def generate_history(courier_count: int, order_count: int) -> Iterator[InputEvent]:
    """Yields `order_count` delivered orders that end now, and then a ping for each of `courier_count` couriers."""
    rng = random.Random(0)
    end_ms = get_wall_clock_ms() - MINUTE
    for index in range(order_count):
        ts = end_ms - _HISTORY_DURATION_MS * (order_count - index) // order_count
        assignment = _build_assignment(f"order-{index:012}", index % courier_count, ts, rng)
        yield assignment
        yield OrderEvent("picked_up", assignment.order_id, ts + 1, assignment.courier_id)
        yield OrderEvent("delivered", assignment.order_id, ts + 2, assignment.courier_id)
    for index in range(courier_count):
        yield Ping(f"courier-{index}", end_ms, _LAT, _LNG)


def generate_live_events(courier_count: int, events_per_s: int) -> Iterator[InputEvent]:
    """Yields pings and `_ASSIGNMENTS_PER_S` assignments without end, dated from now at `events_per_s`."""
    rng = random.Random(1)
    start_ms = get_wall_clock_ms()
    for index in count():
        ts = start_ms + index * SECOND // events_per_s
        if rng.random() < _ASSIGNMENTS_PER_S / events_per_s:
            yield _build_assignment(f"live-{start_ms}-{index}", rng.randrange(courier_count), ts, rng)
        else:
            yield Ping(f"courier-{index % courier_count}", ts, _LAT, _LNG)


def measure_max_pause_s(
    settings: Settings, courier_count: int, duration_s: float, change_workers: Callable[[], object]
) -> float:
    """Returns the longest latency of a promise, from `duration_s` before `change_workers` to as long after it."""
    events_per_s = courier_count // PING_INTERVAL_S + _ASSIGNMENTS_PER_S
    events = generate_live_events(courier_count, events_per_s)
    records = encode_events(settings, islice(events, int(_MAX_LOAD_DURATION_S * events_per_s)))
    stop_event = Event()
    with ThreadPoolExecutor() as executor:
        latencies_ms = executor.submit(
            measure_latencies_ms, settings, records, events_per_s, warm_up_fraction=0, stop_event=stop_event
        )
        try:
            time.sleep(duration_s)
            change_workers()
            time.sleep(duration_s)
            if latencies_ms.done():
                sys.exit(f"the rebalance outlasted the load of {_MAX_LOAD_DURATION_S} s")
        finally:
            stop_event.set()
        return max(latencies_ms.result()) / SECOND


def _measure_max_redis_latency_s(environment: BenchmarkEnvironment, stop_event: Event) -> float:
    max_latency_s = 0.0
    while not stop_event.wait(_REDIS_PROBE_INTERVAL_S):
        sent_at = time.perf_counter()
        environment.redis.ping()
        max_latency_s = max(max_latency_s, time.perf_counter() - sent_at)
    return max_latency_s


def _start_and_catch_up(environment: BenchmarkEnvironment, prefix: str, workers: ExitStack) -> ChildProcess:
    end_offsets = environment.get_end_offsets(prefix)
    worker = environment.start_worker(prefix)
    workers.callback(worker.stop)
    worker.wait_until(lambda: environment.is_checkpointed(prefix, end_offsets), _TIMEOUT_S)
    return worker


def measure_rebalance(
    environment: BenchmarkEnvironment, courier_count: int, duration_s: float, prefix: str = "rebalance"
) -> RebalanceMeasurement:
    """Builds the state of `courier_count` couriers and restarts its worker. Then another joins, and the first leaves.

    Each measurement goes on for `duration_s` after its event.
    """
    settings = environment.build_settings(prefix)
    order_count = 2 * ORDERS_PER_DAY * courier_count
    publish_workload(settings, generate_history(courier_count, order_count))
    with ExitStack() as workers, ThreadPoolExecutor() as executor:
        _start_and_catch_up(environment, prefix, workers).stop()
        publish_workload(settings, islice(generate_live_events(courier_count, _ASSIGNMENTS_PER_S), 10))
        stop_event = Event()
        max_redis_latency_s = executor.submit(_measure_max_redis_latency_s, environment, stop_event)
        try:
            started_at = time.perf_counter()
            first_worker = _start_and_catch_up(environment, prefix, workers)
            restart_s = time.perf_counter() - started_at
            time.sleep(duration_s)
        finally:
            stop_event.set()
        resident_bytes = get_resident_bytes(get_process_tree(psutil.Process(first_worker.process.pid)))

        def add_worker() -> None:
            worker = environment.start_worker(prefix)
            workers.callback(worker.stop)
            wait_for_assignment(worker)

        return RebalanceMeasurement(
            order_count=order_count,
            join_pause_s=measure_max_pause_s(settings, courier_count, duration_s, add_worker),
            leave_pause_s=measure_max_pause_s(settings, courier_count, duration_s, first_worker.stop),
            restart_s=restart_s,
            restarted_worker_bytes=resident_bytes,
            max_redis_latency_s=max_redis_latency_s.result(),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--couriers", type=int, default=10_000)
    parser.add_argument("--seconds", type=float, default=5, help="of load, before and after each rebalance")
    args = parser.parse_args()
    with open_environment() as environment:
        result = measure_rebalance(environment, args.couriers, args.seconds)
    rows = [
        ("longest pause in promises when a worker joins", f"{result.join_pause_s:.1f} s"),
        ("the same when the leader leaves", f"{result.leave_pause_s:.1f} s"),
        ("restart, from the process's start to its first checkpoint", f"{result.restart_s:.1f} s"),
        ("memory of the restarted worker", f"{result.restarted_worker_bytes / 1e6:,.0f} MB"),
        ("longest wait for Redis during the restart", f"{result.max_redis_latency_s * SECOND:.0f} ms"),
    ]
    print(format_table((f"{args.couriers:,} couriers and {result.order_count:,} orders", "value"), rows))


if __name__ == "__main__":
    main()
