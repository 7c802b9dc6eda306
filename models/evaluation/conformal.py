"""Adaptive conformal prediction intervals: each label widens or narrows later intervals towards 80% coverage."""

from math import exp, log
from typing import Annotated, Any, override

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from curbcast.features.context import ProcessingContext
from curbcast.features.listeners import OnlineStoreListener, RestoreListener, Stage
from curbcast.features.state.online_store_updates import OnlineStoreUpdates
from curbcast.models.evaluation.late_curve import INITIAL_LOG_ODDS, INITIAL_PRECISION, KNOT_COUNT
from curbcast.models.evaluation.model_codes import encode_model_id
from curbcast.schemas.kernels import ArrayType

TARGET_COVERAGE = 0.8
_TARGET_MISS_RATE = 1 - TARGET_COVERAGE
_INITIAL_WIDTH = 1.5
_INITIAL_SKEW = 0.2
_MAX_LOG_WIDTH = 5.0
_MAX_SKEW = 1.25
# For its first labels, a calibration takes larger steps, which decay as `scale / (offset + label_count)`.
_WARM_UP_LABEL_COUNT = 100
_WARM_UP_STEP_SCALE = 2
_WARM_UP_STEP_OFFSET = 10
_STEP_SIZE = 0.02
_MAX_WEIGHTED_STEP_SIZE = 0.2
# This many overdue predictions are random variation, which would only make the intervals jitter.
_USUAL_OVERDUE_COUNT = 5
_MAX_PENDING_STEP = 1.0
_MAX_CALIBRATED_MODELS = 6

# The name and the initial value of each float64 field. A snapshot stores them by position, so add one only at the end.
_STORED_FIELDS = (
    # `log_width` alone controls the coverage; `skew` balances the misses between the two sides.
    ("log_width", log(_INITIAL_WIDTH)),
    ("skew", _INITIAL_SKEW),
    # An interval extends this many scales below and above the estimate.
    ("lower_multiplier", _INITIAL_WIDTH * exp(-_INITIAL_SKEW)),
    ("upper_multiplier", _INITIAL_WIDTH * exp(_INITIAL_SKEW)),
    ("prediction_count", 0),
    ("label_count", 0),
    # The moving average of the number of predictions made between a prediction and its label.
    ("mean_label_delay", 0.0),
    # The knots of the late curve.
    ("late_log_odds", INITIAL_LOG_ODDS),
    ("late_precisions", (INITIAL_PRECISION,) * KNOT_COUNT),
    # The number of predictions that had no label and were past their interval, at that minute since the epoch.
    ("overdue_count", 0),
    ("counted_at_minute", 0),
)
_INITIAL_VALUES = tuple(value for _, value in _STORED_FIELDS)
_STORED_VALUE_COUNT = sum(map(np.size, _INITIAL_VALUES))
_CALIBRATION_DTYPE = np.dtype(
    [
        *((name, np.float64, np.shape(value)) for name, value in _STORED_FIELDS),
        ("model_code_0", np.int64),
        ("model_code_1", np.int64),
    ]
)
# The slot of the initial calibration, which belongs to no model and never changes.
_INITIAL_SLOT = _MAX_CALIBRATED_MODELS

# By model slot, then by prediction kind.
type Calibrations = Annotated[NDArray[np.void], ArrayType(_CALIBRATION_DTYPE, ndim=2)]
# One item of `Calibrations`.
type Calibration = Any


def compute_interval(calibration: Calibration, estimate: float, scale: float) -> tuple[float, float]:
    """Return the (low, high) prediction interval of a non-negative `estimate` with the given `scale`."""
    low = estimate - scale * calibration["lower_multiplier"]
    return max(low, 0.0), estimate + scale * calibration["upper_multiplier"]


def update_calibration(calibration: Calibration, side: int, prediction_index: int, weight: int) -> None:
    """Adapt to the label of the prediction number `prediction_index`, which represents `weight` predictions.

    `side` is -1, 0 or 1 for a label below, inside or above the interval that was published.
    """
    label_count = calibration["label_count"] + 1
    calibration["label_count"] = label_count
    # After a takeover, `prediction_index` may come from another worker's higher count.
    delay = max(calibration["prediction_count"] - prediction_index, 0)
    mean_delay = calibration["mean_label_delay"]
    mean_delay += (delay - mean_delay) * (1 / min(label_count, _WARM_UP_LABEL_COUNT))
    calibration["mean_label_delay"] = mean_delay
    step_size = _compute_step_size(label_count, mean_delay, weight)
    log_width = calibration["log_width"]
    skew = calibration["skew"]
    if side != 0:
        log_width = min(log_width + step_size * TARGET_COVERAGE, _MAX_LOG_WIDTH)
        # Many overdue predictions mean that all durations have grown, which calls for more skew rather than width.
        skew_step = step_size * (1 / 2 + _compute_pending_step(calibration))
        skew = max(-_MAX_SKEW, min(skew + side * skew_step, _MAX_SKEW))
    elif log_width > -_MAX_LOG_WIDTH:
        log_width -= step_size * _TARGET_MISS_RATE
    calibration["log_width"] = log_width
    calibration["skew"] = skew
    update_multipliers(calibration)


def update_multipliers(calibration: Calibration) -> None:
    """Derive the multipliers, as if the labels of the overdue predictions had arrived: each will be a miss."""
    pending_step = _compute_pending_step(calibration)
    log_width = calibration["log_width"] + pending_step * TARGET_COVERAGE
    skew = min(calibration["skew"] + pending_step / 2, _MAX_SKEW)
    calibration["lower_multiplier"] = exp(log_width - skew)
    calibration["upper_multiplier"] = exp(log_width + skew)


def find_model_slot(calibrations: Calibrations, model_code_0: int, model_code_1: int) -> int:
    """Return the slot of the model with that `ModelCode`, or -1 if its calibration was evicted."""
    for model_slot in range(len(calibrations)):
        calibration = calibrations[model_slot, 0]
        if calibration["model_code_0"] == model_code_0 and calibration["model_code_1"] == model_code_1:
            return model_slot
    return -1


def _compute_pending_step(calibration: Calibration) -> float:
    """Return the total step size of the overdue predictions."""
    step_size = _compute_step_size(calibration["label_count"], calibration["mean_label_delay"], 1)
    excess_count: float = max(calibration["overdue_count"] - _USUAL_OVERDUE_COUNT, 0.0)
    return min(step_size * excess_count, _MAX_PENDING_STEP)


def _compute_step_size(label_count: float, mean_label_delay: float, weight: int) -> float:
    is_warm = label_count > _WARM_UP_LABEL_COUNT
    step_size = _STEP_SIZE if is_warm else _WARM_UP_STEP_SCALE / (_WARM_UP_STEP_OFFSET + label_count)
    # Short durations are labelled first. Without this bound, a busy stream would overshoot on them and oscillate.
    if step_size * mean_label_delay > 1:
        step_size = 1 / mean_label_delay
    return min(step_size * weight, _MAX_WEIGHTED_STEP_SIZE) if weight > 1 else step_size


class _CalibrationSnapshot(Struct, array_like=True, frozen=True):
    shard: int
    updated_at_ms: int
    # Each model's id, and its values of `_STORED_FIELDS` for each kind. The least recently used model comes first.
    calibrations_by_model: tuple[tuple[str, tuple[tuple[float, ...], ...]], ...]


class ConformalCalibrator(RestoreListener, OnlineStoreListener):
    """One worker's calibrations for the task `task_name`: one for each model and each of `kind_count` kinds.

    They span the worker's shards, so the shard count does not affect them. Each shard checkpoints a snapshot, for
    the worker that takes it over.
    """

    stage = Stage.EVALUATION

    def __init__(self, context: ProcessingContext, task_name: str, kind_count: int) -> None:
        self.name = f"{task_name}-calibrator"
        self._context = context
        self._snapshots = context.tables.create_table(f"{task_name}-ranges", _CalibrationSnapshot, keyed=True)
        self.calibrations: Calibrations = np.zeros((_INITIAL_SLOT + 1, kind_count), _CALIBRATION_DTYPE)
        self.calibrations[_INITIAL_SLOT] = (*_INITIAL_VALUES, 0, 0)
        # A view of the stored fields, by model slot, kind and position.
        self._stored_values = self.calibrations[:, :, None].view(np.float64)[:, :, :_STORED_VALUE_COUNT]
        # The least recently used model comes first.
        self._slots_by_model: dict[str, int] = {}
        # The watermark at the latest change that no snapshot has yet.
        self._changed_at_ms: int | None = None
        context.topology.subscribe_listener(self)

    def get_slot(self, model_id: str) -> int:
        """Return the slot of `model_id`, or else that of the initial calibration, which must not be changed."""
        return self._slots_by_model.get(model_id, _INITIAL_SLOT)

    def get_or_create_slot(self, model_id: str) -> int:
        """Return the slot of `model_id`, as the most recently used. A new model may evict another."""
        slots = self._slots_by_model
        slot = slots.pop(model_id, None)
        if slot is None:
            slot = len(slots) if len(slots) < _MAX_CALIBRATED_MODELS else slots.pop(next(iter(slots)))
            self.calibrations[slot] = (*_INITIAL_VALUES, *encode_model_id(model_id))
        slots[model_id] = slot
        return slot

    def get_overdue_count(self, model_id: str, kind: int) -> float:
        """Return how many open predictions of `kind` by `model_id` were past their interval at the latest count."""
        return float(self.calibrations["overdue_count"][self.get_slot(model_id), kind])

    def mark_changed(self) -> None:
        """Have the next checkpoint store `calibrations`."""
        self._changed_at_ms = self._context.watermark_ms

    @override
    def collect_updates(self, updates: OnlineStoreUpdates) -> None:
        """Put the calibrations into each owned shard's snapshot row, if they have changed."""
        if self._changed_at_ms is None:
            return
        calibrations = tuple(
            (model_id, tuple(map(tuple, self._stored_values[slot].tolist())))
            for model_id, slot in self._slots_by_model.items()
        )
        for shard in self._context.ownership.shards:
            self._snapshots.put_row(str(shard), _CalibrationSnapshot(shard, self._changed_at_ms, calibrations))
        self._changed_at_ms = None

    @override
    def on_restore(self) -> None:
        """Continue from the newest snapshot among the restored shards."""
        if not self._snapshots:
            return
        newest = max(self._snapshots.values(), key=lambda snapshot: (snapshot.updated_at_ms, -snapshot.shard))
        for model_id, values_by_kind in newest.calibrations_by_model:
            slot = self.get_or_create_slot(model_id)
            for kind, values in enumerate(values_by_kind):
                self._stored_values[slot, kind, : len(values)] = values
