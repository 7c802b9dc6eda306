"""Counts the open predictions that are past their interval. They are censored, but already known to be misses."""

from curbcast.models.eta.pending_predictions import SHADOW, Headers, Predictions, get_sample_weight
from curbcast.models.evaluation.conformal import Calibrations, find_model_slot, update_multipliers
from curbcast.schemas.settings import MINUTE

# A prediction that is open for more than this multiple of its `high_s` has probably lost its outcome event.
_LOST_OUTCOME_FACTOR = 2


def count_overdue_predictions(
    headers: Headers, predictions: Predictions, calibrations: Calibrations, ts: int, label_ttl_ms: int
) -> None:
    """In a kernel: set each `overdue_count` in `calibrations` for the time `ts`, at most once a minute.

    Call it only for a label, so that a feed that has no outcomes, or stops sending them, changes no interval.
    """
    model_slot_count = len(calibrations) - 1
    for model_slot in range(model_slot_count):
        if ts // MINUTE <= calibrations[model_slot, 0]["counted_at_minute"]:
            return
    for model_slot in range(model_slot_count):
        for kind in range(calibrations.shape[1]):
            calibrations[model_slot, kind]["counted_at_minute"] = ts // MINUTE
            calibrations[model_slot, kind]["overdue_count"] = 0
    for slot in range(len(headers)):
        # This skips the slots of expired rows, and those that were never used.
        if ts - headers[slot]["updated_at_ms"] > label_ttl_ms:
            continue
        for index in range(predictions.shape[2]):
            weight = get_sample_weight(headers[slot], index)
            for role in range(SHADOW + 1 if weight else 0):
                prediction = predictions[slot, role, index]
                elapsed_s = (ts - prediction["ts"]) / 1000
                high_s = prediction["high_s"]
                if prediction["model_code_0"] != 0 and high_s < elapsed_s <= _LOST_OUTCOME_FACTOR * high_s:
                    model_slot = find_model_slot(calibrations, prediction["model_code_0"], prediction["model_code_1"])
                    if model_slot >= 0:
                        calibrations[model_slot, prediction["kind"]]["overdue_count"] += weight
    for model_slot in range(model_slot_count):
        for kind in range(calibrations.shape[1]):
            if calibrations[model_slot, kind]["label_count"]:
                update_multipliers(calibrations[model_slot, kind])
