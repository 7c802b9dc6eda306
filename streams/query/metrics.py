"""The query API's Prometheus metrics."""

from collections.abc import Iterator

from prometheus_client import Counter, Histogram
from prometheus_client.core import Metric


class QueryMetrics:
    def __init__(self) -> None:
        self._counts = Counter("curbcast_queries", "Responses of the query API", ["path", "status"], registry=None)
        self._durations = Histogram(
            "curbcast_query_duration_seconds",
            "From a query's arrival to its response",
            ["path"],
            buckets=(0.0005, 0.001, 0.002, 0.005, 0.01, 0.025, 0.1, 1),
            registry=None,
        )

    def record_response(self, path: str, status: int, duration_s: float) -> None:
        """`path` must be one of a fixed set, since each becomes a label."""
        self._counts.labels(path, int(status)).inc()
        self._durations.labels(path).observe(duration_s)

    def collect_metrics(self) -> Iterator[Metric]:
        yield from self._counts.collect()
        yield from self._durations.collect()
