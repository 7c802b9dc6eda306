"""A worker's statistics. The event loop writes them; the heartbeat and metrics threads only read."""

import os
import re
import socket
import time
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from prometheus_client import Histogram

from curbcast.schemas.predictions import Prediction
from curbcast.schemas.settings import SECOND
from curbcast.schemas.state import WorkerHealth
from curbcast.streams.query.metrics import QueryMetrics
from curbcast.streams.source.wall_clock import get_wall_clock_ms

# These two bound the cardinality and size of the `reason` label.
_MAX_REASON_COUNT = 100
_MAX_REASON_LENGTH = 200
_LATENCY_WINDOW_S = 10
_MAX_LATENCY_SAMPLE_COUNT = 2000


class _Totals(NamedTuple):
    time_s: float
    event_count: int
    prediction_count: int


def normalize_rejection_reason(reason: str) -> str:
    """Return a dead letter's `reason` without the values that it quotes, so that similar reasons count together."""
    return re.sub(r"""'.*'|".*"|(?<=byte )\d+""", "…", reason)[:_MAX_REASON_LENGTH]


class WorkerStats:
    """Counts run from the worker's start. Readers copy a counter with `dict`, which is atomic, before iterating."""

    def __init__(self) -> None:
        self.worker_id = f"{socket.gethostname()}-{os.getpid()}"
        # By source topic.
        self.event_counts: Counter[str] = Counter()
        # By output topic and model.
        self.prediction_counts: Counter[tuple[str, str]] = Counter()
        # By normalized reason.
        self.dead_letter_counts: Counter[str] = Counter()
        # The engine's diagnostic counts, of earlier tasks and of the current one.
        self.previous_engine_counts: Counter[str] = Counter()
        self.engine_counts: Counter[str] = Counter()
        # (monotonic time, milliseconds from the publishing of a batch's first event to its predictions).
        self.latency_samples: deque[tuple[float, int]] = deque(maxlen=_MAX_LATENCY_SAMPLE_COUNT)
        self.latency_histogram = Histogram(
            "curbcast_prediction_delay_seconds",
            "From the publishing of a batch's first event to its predictions",
            buckets=(0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, 30, 300),
            registry=None,
        )
        self.metrics_address: str | None = None
        self.query_metrics = QueryMetrics()
        self.api_address: str | None = None
        self.shards: list[int] = []
        self.is_standby = False
        self.watermark_ms = 0
        self.lag = 0
        self.is_live = False
        # As `topic/partition`.
        self.stalled_partitions: list[str] = []
        self.filling_features: list[str] = []
        # The error that ended the last task. The next successful checkpoint clears it.
        self.last_error: str | None = None
        # Monotonic times.
        self.last_loop_time_s = time.monotonic()
        self.last_checkpoint_time_s = time.monotonic()
        self._previous_totals = _Totals(time.monotonic(), event_count=0, prediction_count=0)

    def record_progress(self) -> None:
        """Record that the worker is not stuck, for the liveness probe."""
        self.last_loop_time_s = time.monotonic()

    def record_predictions(
        self, predictions_by_topic: Mapping[str, Sequence[Prediction]], published_at_ms: int
    ) -> None:
        """Count a batch's predictions. `published_at_ms` is its first event's Kafka timestamp, or 0 if unknown."""
        for topic, predictions in predictions_by_topic.items():
            if predictions:
                self.prediction_counts[topic, predictions[0].model] += len(predictions)
        if published_at_ms > 0:
            latency_ms = max(0, get_wall_clock_ms() - published_at_ms)
            self.latency_samples.append((time.monotonic(), latency_ms))
            self.latency_histogram.observe(latency_ms / SECOND)

    def record_rejection(self, reason: str) -> None:
        label = normalize_rejection_reason(reason)
        if label not in self.dead_letter_counts and len(self.dead_letter_counts) >= _MAX_REASON_COUNT:
            label = "other"
        self.dead_letter_counts[label] += 1

    def record_checkpoint(self, watermark_ms: int, is_live: bool) -> None:
        self.last_checkpoint_time_s = time.monotonic()
        self.last_error = None
        self.watermark_ms = watermark_ms
        self.is_live = is_live

    def record_task_start(self, shards: list[int], engine_counts: Counter[str]) -> None:
        """Record a new task that owns `shards`. Its engine goes on updating `engine_counts`."""
        self.previous_engine_counts = self.previous_engine_counts + self.engine_counts
        self.engine_counts = engine_counts
        self.shards = shards
        self.is_standby = False

    def record_task_end(self) -> None:
        self.shards = []

    def get_total_engine_counts(self) -> Counter[str]:
        return self.previous_engine_counts + Counter(dict(self.engine_counts))

    def build_heartbeat(self, model_ids: dict[str, str]) -> WorkerHealth:
        """Build a heartbeat with `model_ids` by task name. Its rates cover the time since the previous call."""
        previous = self._previous_totals
        totals = _Totals(
            time_s=time.monotonic(),
            event_count=sum(dict(self.event_counts).values()),
            prediction_count=sum(dict(self.prediction_counts).values()),
        )
        self._previous_totals = totals
        elapsed_s = totals.time_s - previous.time_s
        window_start_s = totals.time_s - _LATENCY_WINDOW_S
        latencies_ms = sorted(latency for time_s, latency in self.latency_samples.copy() if time_s > window_start_s)
        return WorkerHealth(
            worker=self.worker_id,
            written_at=get_wall_clock_ms(),
            shards=self.shards,
            owns_city=0 in self.shards,
            clock=self.watermark_ms,
            live=self.is_live,
            events_per_s=round((totals.event_count - previous.event_count) / elapsed_s, 1),
            predictions_per_s=round((totals.prediction_count - previous.prediction_count) / elapsed_s, 1),
            lag=self.lag,
            delay_p50_ms=_get_percentile(latencies_ms, 50),
            delay_p95_ms=_get_percentile(latencies_ms, 95),
            models=model_ids,
            dead_letters=dict(self.dead_letter_counts),
            counts=dict(self.get_total_engine_counts()),
            metrics=self.metrics_address,
            api=self.api_address,
            stalled_partitions=self.stalled_partitions,
            filling_features=self.filling_features,
        )


def _get_percentile(sorted_values: Sequence[int], percent: int) -> int | None:
    return sorted_values[len(sorted_values) * percent // 100] if sorted_values else None
