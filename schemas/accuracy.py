"""The values of the Redis hash `<prefix>:accuracy`, and their aggregation over shards and hours."""

from collections.abc import Iterable
from math import nan, sqrt
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from curbcast.schemas.settings import HOUR

ACCURACY_KEY = "accuracy"
RETENTION_HOURS = 24
# The source name of a model version's own predictions. Every other source is a baseline.
MODEL_SOURCE = "model"
# The baseline of a shadow version: the predictions that were published for the same requests.
PUBLISHED_SOURCE = "published"


class ErrorAccumulator(Struct, gc=False, omit_defaults=True):
    """Running sums over labelled predictions. An error is the prediction minus the label."""

    n: float = 0
    error: float = 0.0
    absolute: float = 0.0
    squared: float = 0.0
    # The number of labels inside their prediction interval.
    covered: float | None = None
    # For a baseline: the model's absolute error on the same requests.
    model_absolute: float | None = None
    reward: float = 0.0
    # Not a sum: the number of predictions that had no label and were past their interval, at the latest label.
    overdue: float = 0

    def add_error(self, error: float) -> None:
        """Add one `error` with weight 1."""
        self.n += 1
        self.error += error
        self.absolute += abs(error)
        self.squared += error * error

    def add_errors(self, errors: Any, weights: Any = None) -> None:
        """Add a numpy array of `errors`, optionally with an array of `weights` of the same shape."""
        weighted = errors if weights is None else errors * weights
        self.n += errors.size if weights is None else float(weights.sum())
        self.error += float(weighted.sum())
        self.absolute += float(abs(weighted).sum())
        self.squared += float((errors * weighted).sum())

    def add_accumulator(self, other: ErrorAccumulator) -> None:
        """Add the sums of `other`."""
        self.n += other.n
        self.error += other.error
        self.absolute += other.absolute
        self.squared += other.squared
        self.reward += other.reward
        if other.covered is not None:
            self.covered = (self.covered or 0) + other.covered
        if other.model_absolute is not None:
            self.model_absolute = (self.model_absolute or 0) + other.model_absolute

    @property
    def mae(self) -> float:
        """The mean absolute error; NaN if nothing was added."""
        return self.absolute / self.n if self.n else nan

    @property
    def rmse(self) -> float:
        """The root mean squared error; NaN if nothing was added."""
        return sqrt(self.squared / self.n) if self.n else nan

    @property
    def bias(self) -> float:
        """The mean error; NaN if nothing was added."""
        return self.error / self.n if self.n else nan


class HourlyErrors(Struct, tag="hour"):
    """One shard's errors for one model version in the hour from `start`, by source: `model` and its baselines."""

    task: str
    shard: int
    start: int
    version: str
    kind: str
    sources: dict[str, ErrorAccumulator]


class DriftCheck(Struct, tag="drift"):
    """One shard's latest drift check, made at `ts`. `inputs` maps each drifting feature to a description."""

    task: str
    shard: int
    ts: int
    version: str
    inputs: dict[str, str]


class Score(Struct):
    """The error metrics of `source` on the requests that `version` scored.

    If `source` is a baseline, `model_mae` is the version's own MAE on the same requests. `overdue` counts the open
    predictions that are already past their interval. They are misses in `coverage`, and in no other metric.
    """

    task: str
    version: str
    kind: str
    source: str
    n: int
    mae: float
    rmse: float
    bias: float
    coverage: float | None
    model_mae: float | None
    reward: float | None
    overdue: int = 0


class Accuracy(Struct):
    """Live error metrics. `drifting` maps each task to its drifting features, and each feature to a description."""

    scores: list[Score]
    drifting: dict[str, dict[str, str]]


class _ScoreKey(NamedTuple):
    task: str
    kind: str
    version: str
    source: str


# The start of an hour, and one shard's sums for it.
type _TimedAccumulator = tuple[int, ErrorAccumulator]

_ROW_DECODER = msgspec.json.Decoder(HourlyErrors | DriftCheck)


def decode_hourly_errors(values: Iterable[bytes | str]) -> list[HourlyErrors]:
    """Return the error sums among the hash's JSON `values`."""
    return [row for row in map(_ROW_DECODER.decode, values) if isinstance(row, HourlyErrors)]


def summarise(values: Iterable[bytes | str], hours: int = RETENTION_HOURS) -> Accuracy:
    """Aggregate the hash's JSON `values` over each task's latest hour and the `hours` before it."""
    rows = [_ROW_DECODER.decode(value) for value in values]
    groups = _group_accumulators([row for row in rows if isinstance(row, HourlyErrors)], hours)
    # Each version's own score precedes its baselines.
    keys = sorted(groups, key=lambda key: (key.task, key.kind, key.version, key.source != MODEL_SOURCE, key.source))
    return Accuracy(
        scores=[_compute_score(key, groups[key]) for key in keys],
        drifting=_merge_drift_checks([row for row in rows if isinstance(row, DriftCheck)]),
    )


def _group_accumulators(rows: list[HourlyErrors], hours: int) -> dict[_ScoreKey, list[_TimedAccumulator]]:
    rows = sorted(rows, key=lambda row: row.start)
    latest_start_ms = {row.task: row.start for row in rows}
    groups: dict[_ScoreKey, list[_TimedAccumulator]] = {}
    for row in rows:
        if row.start < latest_start_ms[row.task] - hours * HOUR:
            continue
        for source, accumulator in row.sources.items():
            if accumulator.n:
                key = _ScoreKey(task=row.task, kind=row.kind, version=row.version, source=source)
                groups.setdefault(key, []).append((row.start, accumulator))
    return groups


def _merge_drift_checks(checks: list[DriftCheck]) -> dict[str, dict[str, str]]:
    drifting: dict[str, dict[str, str]] = {}
    for check in sorted(checks, key=lambda check: check.ts):
        if check.inputs:
            drifting.setdefault(check.task, {}).update(check.inputs)
    return drifting


def _compute_score(key: _ScoreKey, timed_accumulators: list[_TimedAccumulator]) -> Score:
    """`timed_accumulators` is sorted by time."""
    accumulators = [accumulator for _, accumulator in timed_accumulators]
    latest_start_ms = timed_accumulators[-1][0]
    overdue = sum(accumulator.overdue for start_ms, accumulator in timed_accumulators if start_ms == latest_start_ms)
    total = ErrorAccumulator()
    for accumulator in accumulators:
        total.add_accumulator(accumulator)
    has_reward = any(accumulator.reward for accumulator in accumulators)
    return Score(
        task=key.task,
        version=key.version,
        kind=key.kind,
        source=key.source,
        n=round(total.n),
        mae=total.mae,
        rmse=total.rmse,
        bias=total.bias,
        coverage=None if total.covered is None else total.covered / (total.n + overdue),
        model_mae=None if total.model_absolute is None else total.model_absolute / total.n,
        reward=total.reward / total.n if has_reward else None,
        overdue=round(overdue),
    )
