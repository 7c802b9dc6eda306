"""The kernel that applies an ETA task's requests and labels in event order."""

from math import isnan, nan
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from curbcast.features.eta.quotes import QuoteRows
from curbcast.features.eta.requests import NOT_ENDED, LabelRows, RequestRows
from curbcast.models.eta.error_sums import ErrorGroups, add_labelled_prediction
from curbcast.models.eta.label_join import NO_SLOT
from curbcast.models.eta.overdue_counts import count_overdue_predictions
from curbcast.models.eta.pending_predictions import (
    ACTIVE,
    FIRST,
    LATEST,
    SHADOW,
    TIMER_SAMPLE,
    DirtyFlags,
    Header,
    Headers,
    LoggedPrediction,
    Predictions,
    RowPredictions,
    clear_predictions,
    get_sample_weight,
    sample_latest_update,
    sample_timer_update,
)
from curbcast.models.evaluation.conformal import Calibrations, compute_interval, find_model_slot, update_calibration
from curbcast.models.evaluation.late_curve import compute_deadline_position, compute_late_probability, update_late_curve
from curbcast.schemas.kernels import ArrayType, Float64Array, Int64Array, kernel

# A model's uncalibrated output for a request, and its slot in `Calibrations`: `NO_SLOT` if it has no output.
ESTIMATE_DTYPE = np.dtype([("eta_s", np.float64), ("scale_s", np.float64), ("model_slot", np.int64)])
# NaN is a baseline that the request lacks.
BASELINE_DTYPE = np.dtype([("fallback_s", np.float64), ("current_eta_s", np.float64), ("router_s", np.float64)])

# The first index is `ACTIVE` or `SHADOW`, and the second is the request's. Without a shadow, its row may be absent.
type Estimates = Annotated[NDArray[np.void], ArrayType(ESTIMATE_DTYPE, ndim=2)]
type Baselines = Annotated[NDArray[np.void], ArrayType(BASELINE_DTYPE)]

_NO_INDEX = -1
# The minimum expected error of an ETA that was raised to the request's `min_eta_s`, as a fraction of that ETA.
_RAISED_ETA_SCALE_FRACTION = 0.5
_PUBLISHED_STEPS_PER_SECOND = 10
_PUBLISHED_PROBABILITY_STEPS = 1000


@kernel
def track_events(
    requests: RequestRows,
    labels: LabelRows,
    slots: Int64Array,
    estimates: Estimates,
    baselines: Baselines,
    deadlines_ms: Float64Array,
    quotes: QuoteRows,
    headers: Headers,
    predictions: Predictions,
    dirty_flags: DirtyFlags,
    calibrations: Calibrations,
    error_groups: ErrorGroups,
    group_count: int,
    hysteresis: float,
    label_ttl_ms: int,
    accepts_late_labels: bool,
) -> int:
    """Write the numbers of `quotes` for `requests`, learn from `labels`, and return the new `group_count`.

    `slots` has the slot in the `PendingTable` for each request and then for each label, or `NO_SLOT`. A request
    without a slot changes no state. `deadlines_ms` has each request's deadline or NaN, or else is empty.
    Without `accepts_late_labels`, a label more than `label_ttl_ms` after its key's last request is ignored.
    """
    label_index = 0
    for index in range(len(requests) + 1):
        while label_index < len(labels) and labels[label_index]["request_count"] == index:
            slot = slots[len(requests) + label_index]
            label = labels[label_index]
            label_index += 1
            if slot != NO_SLOT and (
                accepts_late_labels or label["ts"] - headers[slot]["updated_at_ms"] <= label_ttl_ms
            ):
                group_count = _evaluate_row(
                    headers[slot], predictions[slot], label, calibrations, error_groups, group_count
                )
                clear_predictions(headers[slot], predictions[slot])
                count_overdue_predictions(headers, predictions, calibrations, label["ts"], label_ttl_ms)
        if index == len(requests):
            break
        request = requests[index]
        deadline_s = (deadlines_ms[index] - request["ts"]) / 1000 if len(deadlines_ms) else nan
        slot = slots[index]
        previous_index = _NO_INDEX
        target_index = _NO_INDEX
        kind = np.int64(request["kind"])
        if slot != NO_SLOT:
            previous_index, target_index = _prepare_row(headers[slot], predictions[slot], request, label_ttl_ms)
            dirty_flags[slot] = True
            if not request["is_evaluated"] and kind > 0:
                # A timer fires only after an underestimate, so its updates have other errors than the rest.
                kind = np.int64(calibrations.shape[1] - 1)
        for role in range(SHADOW + 1):
            if role >= len(estimates) or estimates[role, index]["model_slot"] == NO_SLOT:
                if target_index != _NO_INDEX:
                    predictions[slot, role, target_index]["model_code_0"] = 0
                continue
            estimate = estimates[role, index]
            eta_s = estimate["eta_s"]
            scale_s = estimate["scale_s"]
            if previous_index != _NO_INDEX and hysteresis > 0:
                previous = predictions[slot, role, previous_index]
                eta_s = _apply_hysteresis(previous, request["ts"], eta_s, hysteresis * scale_s)
            if eta_s < request["min_eta_s"]:
                eta_s = request["min_eta_s"]
                scale_s = max(scale_s, eta_s * _RAISED_ETA_SCALE_FRACTION)
            calibration = calibrations[estimate["model_slot"], kind]
            if slot != NO_SLOT:
                calibration["prediction_count"] += 1
            low_s, high_s = compute_interval(calibration, eta_s, scale_s)
            lower_width_s = scale_s * calibration["lower_multiplier"]
            position = compute_deadline_position(deadline_s, eta_s, lower_width_s, high_s - eta_s)
            if role == ACTIVE:
                quotes[index]["late_probability"] = _compute_published_probability(calibration, deadline_s, position)
                quotes[index]["eta_s"] = _round_duration(eta_s)
                quotes[index]["low_s"] = _round_duration(low_s)
                quotes[index]["high_s"] = _round_duration(high_s)
            if target_index != _NO_INDEX:
                target = predictions[slot, role, target_index]
                _log_prediction(target, request, baselines[index], calibration, eta_s, low_s, high_s)
                target["kind"] = kind
                target["deadline_s"] = deadline_s if deadline_s > 0 else 0.0
                target["deadline_position"] = position if deadline_s > 0 else 0.0
        if target_index == LATEST:
            sample_latest_update(headers[slot], predictions[slot])
    return group_count


def _prepare_row(header: Header, predictions: RowPredictions, request: Any, label_ttl_ms: int) -> tuple[int, int]:
    """Return the index of the prediction that `request` stays close to, and the index at which its own is stored."""
    is_expired = request["ts"] - header["updated_at_ms"] > label_ttl_ms
    is_update = request["kind"] > 0
    previous_index = _NO_INDEX
    if is_update and request["has_hysteresis"] and not is_expired:
        previous_index = LATEST if predictions[ACTIVE, LATEST]["model_code_0"] != 0 else FIRST
    if not request["is_evaluated"]:
        return previous_index, TIMER_SAMPLE if is_update and sample_timer_update(header, request["ts"]) else _NO_INDEX
    if is_expired and not is_update:
        # Another order or trip has reused the key.
        clear_predictions(header, predictions)
    header["updated_at_ms"] = max(header["updated_at_ms"], request["ts"])
    if is_update:
        return previous_index, LATEST
    return previous_index, FIRST if predictions[ACTIVE, FIRST]["model_code_0"] == 0 else _NO_INDEX


def _apply_hysteresis(previous: LoggedPrediction, ts: int, eta_s: float, tolerance_s: float) -> float:
    """Return the ETA at `ts` within `tolerance_s` of `eta_s` that is closest to the arrival time of `previous`."""
    if previous["model_code_0"] == 0:
        return eta_s
    remaining_s: float = previous["eta_s"] - (ts - previous["ts"]) / 1000
    return max(0.0, eta_s - tolerance_s, min(remaining_s, eta_s + tolerance_s))


def _round_duration(duration_s: float) -> float:
    rounded_s: float = np.rint(duration_s * _PUBLISHED_STEPS_PER_SECOND) / _PUBLISHED_STEPS_PER_SECOND
    return rounded_s


def _compute_published_probability(calibration: Any, deadline_s: float, position: float) -> float:
    """Return NaN without a `deadline_s`, and 1 only if it has passed."""
    if isnan(deadline_s):
        return nan
    if deadline_s <= 0:
        return 1.0
    probability = compute_late_probability(calibration["late_log_odds"], position)
    step_count: float = min(np.rint(probability * _PUBLISHED_PROBABILITY_STEPS), _PUBLISHED_PROBABILITY_STEPS - 1)
    return step_count / _PUBLISHED_PROBABILITY_STEPS


def _log_prediction(
    target: LoggedPrediction, request: Any, baselines: Any, calibration: Any, eta_s: float, low_s: float, high_s: float
) -> None:
    target["model_code_0"] = calibration["model_code_0"]
    target["model_code_1"] = calibration["model_code_1"]
    target["ts"] = request["ts"]
    target["eta_s"] = eta_s
    target["low_s"] = low_s
    target["high_s"] = high_s
    target["prediction_index"] = int(calibration["prediction_count"])
    target["fallback_s"] = baselines["fallback_s"]
    target["current_eta_s"] = baselines["current_eta_s"]
    target["router_s"] = baselines["router_s"]


def _evaluate_row(
    header: Header,
    predictions: RowPredictions,
    label: Any,
    calibrations: Calibrations,
    error_groups: ErrorGroups,
    group_count: int,
) -> int:
    """Evaluate the first of `predictions` and the sampled updates on `label`. Return the new `group_count`."""
    if label["ended_at_ms"] == NOT_ENDED:
        return group_count
    for index in range(predictions.shape[1]):
        weight = get_sample_weight(header, index)
        for role in range(SHADOW + 1):
            prediction = predictions[role, index]
            label_s = (label["ended_at_ms"] - prediction["ts"]) / 1000
            if weight == 0 or prediction["model_code_0"] == 0 or label_s <= 0:
                continue
            model_slot = find_model_slot(calibrations, prediction["model_code_0"], prediction["model_code_1"])
            if model_slot >= 0:
                _learn_from_label(calibrations[model_slot, prediction["kind"]], prediction, label_s, weight)
            if index != TIMER_SAMPLE:
                published_eta_s = nan if role == ACTIVE else predictions[ACTIVE, index]["eta_s"]
                group_count = add_labelled_prediction(
                    error_groups, group_count, prediction, label["ts"], label_s, weight, published_eta_s
                )
    return group_count


def _learn_from_label(calibration: Any, prediction: LoggedPrediction, label_s: float, weight: int) -> None:
    side = 1 if label_s > prediction["high_s"] else -1 if label_s < prediction["low_s"] else 0
    update_calibration(calibration, side, prediction["prediction_index"], weight)
    if prediction["deadline_s"] > 0:
        update_late_curve(
            calibration["late_log_odds"],
            calibration["late_precisions"],
            np.float64(prediction["deadline_position"]),
            np.float32(label_s) > prediction["deadline_s"],
            weight,
            calibration["mean_label_delay"],
        )
