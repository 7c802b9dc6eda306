"""Measures the latency of trip and order quotes over HTTP, idle and under a constant event rate, and Feast's."""

import argparse
import multiprocessing
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from http.client import HTTPConnection
from itertools import chain, islice, takewhile
from random import Random
from urllib.parse import urlsplit

import msgspec
import numpy as np

from benchmarks.environment import PROJECT_ROOT, BenchmarkEnvironment, open_environment
from benchmarks.formatting import format_table
from benchmarks.latency import encode_events, measure_latencies_ms
from benchmarks.peers.catalog import FEAST_SERVER
from benchmarks.workload import build_workload_scenario, publish_workload
from curbcast.client import Client
from curbcast.local.process import LOOPBACK, find_free_port
from curbcast.schemas.events import InputEvent, OrderEvent, RideEvent
from curbcast.schemas.queries import ORDER_QUOTE_PATH, TRIP_QUOTE_PATH
from curbcast.schemas.settings import MINUTE, Settings
from curbcast.simulator.simulation import simulate_windows

TRIP_CASE = "trip quote"
ORDER_CASE = "order quote, 20 nearest"
FEAST_CASE = "trip quote, Feast and FastAPI"
_CANDIDATE_COUNT = 20
_QUERIES_PER_S = 60
_WARM_UP_FRACTION = 0.1
_SAMPLE_COUNT = 1000
_TRIP_FIELDS = ("origin_lat", "origin_lng", "dest_lat", "dest_lng", "route_eta_s")
_ORDER_FIELDS = ("lat", "lng", "dropoff_lat", "dropoff_lng", "poi_type", "place_id")
# Of the history, only this much has pings.
_PING_HISTORY_MS = MINUTE
_HTTP_TIMEOUT_S = 30


@dataclass
class QueryCase:
    """Posts one of `bodies` to `path` at `address`."""

    name: str
    address: str
    path: str
    bodies: Sequence[dict]


@dataclass
class CaseResult:
    """`latencies_ms` are those of the responses with status 200."""

    latencies_ms: list[float] = field(default_factory=list)
    status_counts: Counter[int] = field(default_factory=Counter)


def generate_events(courier_count: int, history_ms: int, live_count: int) -> tuple[list[InputEvent], list[InputEvent]]:
    """Returns a history in which the couriers accumulate orders, and the `live_count` events that follow it."""
    scenario = build_workload_scenario(courier_count)
    scenario = replace(scenario, start=scenario.start - history_ms)
    end_ms = scenario.start + history_ms
    windows = simulate_windows(scenario, pings_from_ms=end_ms - _PING_HISTORY_MS)
    events = chain.from_iterable(window.merge_events() for window in windows)
    history = list(takewhile(lambda event: event.ts < end_ms, events))
    return history, list(islice(events, live_count))


def sample_bodies(history: Sequence[InputEvent]) -> tuple[list[dict], list[dict]]:
    """Returns the bodies of trip quotes and of order quotes, without `ts`, from the requests in `history`."""
    rides = (event for event in history if isinstance(event, RideEvent) and event.type == "requested")
    orders = (event for event in history if isinstance(event, OrderEvent) and event.type == "assigned")
    return (
        [{name: getattr(ride, name) for name in _TRIP_FIELDS} for ride in islice(rides, _SAMPLE_COUNT)],
        [{name: getattr(order, name) for name in _ORDER_FIELDS} for order in islice(orders, _SAMPLE_COUNT)],
    )


def measure_cases(
    cases: Sequence[QueryCase], duration_s: float, get_event_time_ms: Callable[[], int]
) -> dict[str, CaseResult]:
    """Sends one query at a time, after random pauses and for a random case, on keep-alive connections."""
    rng = Random(0)
    results = {case.name: CaseResult() for case in cases}
    with ExitStack() as stack:
        connections = {
            case.name: stack.enter_context(closing(HTTPConnection(case.address, timeout=_HTTP_TIMEOUT_S)))
            for case in cases
        }
        started_at = time.perf_counter()
        while (elapsed_s := time.perf_counter() - started_at) < duration_s:
            time.sleep(rng.expovariate(_QUERIES_PER_S))
            case = rng.choice(cases)
            ts = get_event_time_ms()
            fields = rng.choice(case.bodies) | {"ts": ts}
            if case.path == ORDER_QUOTE_PATH:
                fields |= {"nearest": _CANDIDATE_COUNT, "pickup_by": ts + 30 * MINUTE, "deliver_by": ts + 60 * MINUTE}
            body = msgspec.json.encode(fields)
            connection = connections[case.name]
            sent_at = time.perf_counter()
            connection.request("POST", case.path, body, {"content-type": "application/json"})
            response = connection.getresponse()
            content = response.read()
            latency_ms = (time.perf_counter() - sent_at) * 1000
            if response.status == 200:
                _check_response(case, msgspec.json.decode(content))
            elif response.status != 503:
                sys.exit(f"{case.name}: status {response.status}, {content!r}")
            if elapsed_s >= duration_s * _WARM_UP_FRACTION:
                results[case.name].status_counts[response.status] += 1
                if response.status == 200:
                    results[case.name].latencies_ms.append(latency_ms)
    return results


def _check_response(case: QueryCase, response: dict) -> None:
    etas = [quote["pickup"] for quote in response["quotes"]] if case.path == ORDER_QUOTE_PATH else [response]
    expected_count = _CANDIDATE_COUNT if case.path == ORDER_QUOTE_PATH else 1
    if len(etas) != expected_count or any(eta["model"] == "fallback" for eta in etas):
        sys.exit(f"{case.name}: expected {expected_count} ETAs from a trained model, not {response}")


def _publish_live_events(settings: Settings, records: list, events_per_s: int, started) -> list[float]:
    started.set()
    return measure_latencies_ms(settings, records, events_per_s)


def measure_under_load(
    cases: Sequence[QueryCase], settings: Settings, events: Sequence[InputEvent], events_per_s: int
) -> tuple[dict[str, CaseResult], list[float]]:
    """Measures `cases` while another process publishes `events`. Also returns the latencies of their promises."""
    with multiprocessing.Manager() as manager, ProcessPoolExecutor(1) as pool:
        started = manager.Event()
        future = pool.submit(_publish_live_events, settings, encode_events(settings, events), events_per_s, started)
        while not (started.wait(0.1) or future.done()):
            pass
        started_at = time.perf_counter()

        def get_event_time_ms() -> int:
            return events[min(int((time.perf_counter() - started_at) * events_per_s), len(events) - 1)].ts

        return measure_cases(cases, len(events) / events_per_s, get_event_time_ms), future.result()


@contextmanager
def run_feast_server(environment: BenchmarkEnvironment, settings: Settings) -> Iterator[str]:
    """Runs `feast_server` on the Redis of `settings`, and yields its address."""
    python = FEAST_SERVER.ensure_interpreter(PROJECT_ROOT)
    port = find_free_port()
    arguments = [str(port), urlsplit(settings.redis).netloc, environment.directory]
    server = environment.start_process("feast", [python, "-m", f"benchmarks.peers.{FEAST_SERVER.module}", *arguments])
    try:
        server.wait_until(lambda: "Uvicorn running" in server.read_log_tail())
        yield f"{LOOPBACK}:{port}"
    finally:
        server.stop()


def measure_queries(
    environment: BenchmarkEnvironment,
    *,
    duration_s: float,
    events_per_s: int,
    courier_count: int,
    history_ms: int,
    includes_feast: bool,
    prefix: str = "queries",
) -> tuple[dict[str, dict[str, CaseResult]], list[float]]:
    """Returns the results by load and case, for one worker with every model, and the promises' latencies."""
    settings = environment.build_settings(prefix)
    history, live_events = generate_events(courier_count, history_ms, int(duration_s * events_per_s))
    trip_bodies, order_bodies = sample_bodies(history)
    publish_workload(settings, history)
    end_offsets = environment.get_end_offsets(prefix)
    with ExitStack() as stack:
        worker = environment.start_worker(prefix, api=f"{LOOPBACK}:0")
        stack.callback(worker.stop)
        worker.wait_until(lambda: environment.is_checkpointed(prefix, end_offsets))
        with Client(settings) as client:
            (address,) = (heartbeat.api for heartbeat in client.state.workers())
        cases = [
            QueryCase(TRIP_CASE, address, TRIP_QUOTE_PATH, trip_bodies),
            QueryCase(ORDER_CASE, address, ORDER_QUOTE_PATH, order_bodies),
        ]
        if includes_feast:
            feast_address = stack.enter_context(run_feast_server(environment, settings))
            cases.append(QueryCase(FEAST_CASE, feast_address, TRIP_QUOTE_PATH, trip_bodies))
        idle_results = measure_cases(cases, duration_s, lambda: history[-1].ts)
        loaded_results, promise_latencies_ms = measure_under_load(cases, settings, live_events, events_per_s)
    return {"idle": idle_results, f"{events_per_s:,} events/s": loaded_results}, promise_latencies_ms


def format_results(results_by_load: dict[str, dict[str, CaseResult]]) -> str:
    rows = []
    for load, results in results_by_load.items():
        for case, result in results.items():
            percentiles_ms = np.percentile(result.latencies_ms or [np.nan], (50, 95, 99))
            error_count = result.status_counts.total() - len(result.latencies_ms)
            counts = (f"{result.status_counts.total():,}", error_count)
            rows.append([case, load, *counts, *(f"{value:.2f}" for value in percentiles_ms)])
    return format_table(("case", "load", "queries", "not 200", "p50, ms", "p95", "p99"), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=40, help="for each load")
    parser.add_argument("--rate", type=int, default=10_000, help="events per second")
    parser.add_argument("--couriers", type=int, default=5000)
    parser.add_argument("--no-feast", action="store_true")
    args = parser.parse_args()
    with open_environment() as environment:
        results_by_load, promise_latencies_ms = measure_queries(
            environment,
            duration_s=args.seconds,
            events_per_s=args.rate,
            courier_count=args.couriers,
            history_ms=60 * MINUTE,
            includes_feast=not args.no_feast,
        )
    print(format_results(results_by_load))
    print(f"Meanwhile the p95 from an assignment to its promise is {np.percentile(promise_latencies_ms, 95):.1f} ms.")


if __name__ == "__main__":
    main()
