"""Samples the features of a training history, from which a model's drift references are computed."""

from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

from curbcast.models.evaluation.drift_statistics import compute_drift_references
from curbcast.models.runtime.onnx_model import DriftReference
from curbcast.models.task import PredictionTask
from curbcast.schemas.settings import MINUTE

_TARGET_ROWS_PER_MINUTE = 10
# Bounds memory: only the newest chunks are kept.
_MAX_ROWS = 307_200


class DriftSampler:
    """Keeps a few of each minute's requests to `task`, spaced according to the previous minute's request count."""

    def __init__(self, task: PredictionTask) -> None:
        self._task = task
        # The times of the requests that were sampled from the current batch.
        self._sampled_times_ms: list[int] = []
        # The timestamps and the feature matrix of each chunk of sampled requests.
        self._chunks: deque[tuple[list[int], NDArray[Any]]] = deque()
        self._row_count = 0
        self._current_minute = 0
        self._current_minute_request_count = 0
        self._stride = 1

    def observe_events(self, events: list[Any]) -> None:
        """Sample from `events`, which are one batch's items of the task's `scoring_queue`."""
        if not self._task.drift_feature_names:
            return
        x = self._task.sample_drift_features(events, self._should_sample)
        if len(x):
            self._chunks.append((self._sampled_times_ms, np.asarray(x, np.float32)))
            self._sampled_times_ms = []
            self._row_count += len(x)
            while self._row_count - len(self._chunks[0][0]) >= _MAX_ROWS:
                self._row_count -= len(self._chunks.popleft()[0])

    def compute_references(self) -> dict[str, DriftReference]:
        """Return the drift references of the requests observed so far."""
        if not self._chunks:
            return {}
        timestamps_ms = np.concatenate([timestamps_ms for timestamps_ms, _ in self._chunks])
        return compute_drift_references(
            names=self._task.drift_feature_names,
            timestamps_ms=np.maximum.accumulate(timestamps_ms),
            x=np.concatenate([x for _, x in self._chunks]),
            min_rows=self._task.min_drift_rows,
            calendar=self._task.context.calendar,
        )

    def _should_sample(self, timestamp_ms: int) -> bool:
        if timestamp_ms // MINUTE > self._current_minute:
            self._stride = self._current_minute_request_count // _TARGET_ROWS_PER_MINUTE + 1
            self._current_minute = timestamp_ms // MINUTE
            self._current_minute_request_count = 0
        is_sampled = self._current_minute_request_count % self._stride == 0
        if is_sampled:
            self._sampled_times_ms.append(timestamp_ms)
        self._current_minute_request_count += 1
        return is_sampled
