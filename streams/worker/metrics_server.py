"""Serves a worker's Prometheus metrics and its liveness and readiness probes over HTTP."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import override
from wsgiref.simple_server import WSGIRequestHandler, make_server
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from prometheus_client import CollectorRegistry, ProcessCollector, make_wsgi_app
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import ThreadingWSGIServer
from prometheus_client.registry import Collector

from curbcast.schemas.accuracy import Accuracy
from curbcast.schemas.settings import SECOND
from curbcast.streams.query.listener import bind_next_free_port
from curbcast.streams.worker.stats import WorkerStats

log = logging.getLogger("curbcast.worker")

# Longer than any client timeout, and than restoring a large state.
_LIVENESS_TIMEOUT_S = 90.0
_MAX_CHECKPOINT_AGE_S = 10.0
_ACCURACY_DESCRIPTIONS = {"n": "Labels", "mae": "Mean absolute error", "bias": "Bias", "coverage": "Coverage"}


def get_liveness_error(stats: WorkerStats) -> str | None:
    """Return why the worker needs a restart, or None. A server outage does not count: a restart would not fix it."""
    stall_s = time.monotonic() - stats.last_loop_time_s
    return f"the main loop has made no progress for {stall_s:.0f} s" if stall_s > _LIVENESS_TIMEOUT_S else None


def get_readiness_error(stats: WorkerStats) -> str | None:
    """Return why the worker is not ready, or None. A standby worker is ready."""
    if stats.stalled_partitions:
        stall_error = f"stalled partitions, which have no leader that responds: {', '.join(stats.stalled_partitions)}"
        return f"{stall_error}; {stats.last_error}" if stats.last_error else stall_error
    if stats.last_error or stats.is_standby:
        return stats.last_error or get_liveness_error(stats)
    if not stats.shards:
        return "waiting for shards, or restoring their state"
    age_s = time.monotonic() - stats.last_checkpoint_time_s
    return f"no checkpoint for {age_s:.0f} s" if age_s > _MAX_CHECKPOINT_AGE_S else None


class _WorkerCollector(Collector):
    def __init__(self, stats: WorkerStats, read_accuracy: Callable[[], Accuracy]) -> None:
        self._stats = stats
        self._read_accuracy = read_accuracy

    @override
    def collect(self) -> Iterator[Metric]:
        stats = self._stats
        yield _build_counter("events", "Events processed", ["topic"], stats.event_counts)
        yield _build_counter("predictions", "Predictions sent", ["topic", "model"], stats.prediction_counts)
        yield _build_counter("dead_letters", "Rejected records", ["reason"], stats.dead_letter_counts)
        engine_counts = stats.get_total_engine_counts()
        yield _build_counter("notices", "Expired rows, ignored pings and other diagnostics", ["what"], engine_counts)
        yield from stats.latency_histogram.collect()
        yield from stats.query_metrics.collect_metrics()
        checkpoint_age_s = 0 if stats.is_standby else time.monotonic() - stats.last_checkpoint_time_s
        yield GaugeMetricFamily("curbcast_checkpoint_age_seconds", "Time since the last checkpoint", checkpoint_age_s)
        yield GaugeMetricFamily("curbcast_lag_records", "Records not yet processed", stats.lag)
        yield GaugeMetricFamily("curbcast_watermark_seconds", "The event-time watermark", stats.watermark_ms / SECOND)
        yield GaugeMetricFamily("curbcast_shards", "Shards owned", len(stats.shards))
        yield GaugeMetricFamily("curbcast_ready", "1 if /readyz succeeds", float(get_readiness_error(stats) is None))
        yield _build_stalled_partition_metric(stats.stalled_partitions)
        if 0 in stats.shards:
            yield from _build_accuracy_metrics(self._read_accuracy())


def _build_stalled_partition_metric(partition_names: list[str]) -> Metric:
    gauge = GaugeMetricFamily(
        "curbcast_stalled_partition", "A partition has no leader that responds", labels=["topic", "partition"]
    )
    for name in partition_names:
        gauge.add_metric(name.split("/"), 1)
    return gauge


def _build_accuracy_metrics(accuracy: Accuracy) -> Iterator[Metric]:
    for name, description in _ACCURACY_DESCRIPTIONS.items():
        gauge = GaugeMetricFamily(
            f"curbcast_accuracy_{name}",
            f"{description} over the last day, across all shards",
            labels=["task", "version", "kind", "source"],
        )
        for score in accuracy.scores:
            if (value := getattr(score, name)) is not None:
                gauge.add_metric([score.task, score.version, score.kind, score.source], value)
        yield gauge
    drift = GaugeMetricFamily(
        "curbcast_drifting_input", "An input has left its training range", labels=["task", "input"]
    )
    for task_name, feature_names in accuracy.drifting.items():
        for feature_name in feature_names:
            drift.add_metric([task_name, feature_name], 1)
    yield drift


def _build_counter[K: (str, tuple[str, str])](
    name: str, description: str, label_names: list[str], counts: Mapping[K, int]
) -> Metric:
    counter = CounterMetricFamily(f"curbcast_{name}", description, labels=label_names)
    # Iterate over a copy, because the event loop may add a key meanwhile.
    for labels, count in dict(counts).items():
        counter.add_metric([labels] if isinstance(labels, str) else labels, count)
    return counter


class _UnloggedRequestHandler(WSGIRequestHandler):
    timeout = 10

    @override
    def log_message(self, format: str, *args: object) -> None:
        """Skip the access log, which would get a line for every probe."""


def _build_wsgi_app(stats: WorkerStats, read_accuracy: Callable[[], Accuracy]) -> WSGIApplication:
    registry = CollectorRegistry()
    registry.register(_WorkerCollector(stats, read_accuracy))
    ProcessCollector(registry=registry)
    metrics_app: WSGIApplication = make_wsgi_app(registry)
    probes = {"/livez": get_liveness_error, "/readyz": get_readiness_error}

    def handle_request(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        probe = probes.get(environ["PATH_INFO"])
        if probe is None:
            return metrics_app(environ, start_response)
        error = probe(stats)
        status = "503 Service Unavailable" if error else "200 OK"
        start_response(status, [("Content-Type", "text/plain; charset=utf-8")])
        return [f"{error or 'ok'}\n".encode()]

    return handle_request


def start_metrics_server(address: str, stats: WorkerStats, read_accuracy: Callable[[], Accuracy]) -> str:
    """Serve `stats` and the result of `read_accuracy` at `address`, or on the next free port. Returns the address.

    The server runs in a thread, because the probes must respond while the event loop is blocked.
    """
    app = _build_wsgi_app(stats, read_accuracy)
    server = bind_next_free_port(
        "metrics",
        address,
        lambda host, port: make_server(host, port, app, ThreadingWSGIServer, _UnloggedRequestHandler),
    )
    # The server is never shut down, so it need not wake up to poll for that.
    threading.Thread(target=server.serve_forever, kwargs={"poll_interval": None}, name="metrics", daemon=True).start()
    bound_address = f"{address.rpartition(':')[0]}:{server.server_port}"
    log.info("metrics and health checks at http://%s", bound_address)
    return bound_address
