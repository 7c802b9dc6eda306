"""Sums the errors of labelled ETA predictions in an array, and adds the sums to the live metrics."""

from math import isnan
from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from curbcast.models.eta.feature_batch import CURRENT_ETA_BASELINE, ROUTER_BASELINE
from curbcast.models.eta.pending_predictions import LoggedPrediction
from curbcast.models.evaluation.conformal import ConformalCalibrator
from curbcast.models.evaluation.model_codes import decode_model_id
from curbcast.models.evaluation.online_metrics import OnlineMetrics
from curbcast.schemas.accuracy import MODEL_SOURCE, PUBLISHED_SOURCE, RETENTION_HOURS, ErrorAccumulator
from curbcast.schemas.kernels import ArrayType
from curbcast.schemas.predictions import FALLBACK
from curbcast.schemas.settings import HOUR

# In the order of the estimates in `add_labelled_prediction`.
_SOURCE_NAMES = (MODEL_SOURCE, FALLBACK, CURRENT_ETA_BASELINE, ROUTER_BASELINE, PUBLISHED_SOURCE)
_SOURCE_COUNT = len(_SOURCE_NAMES)
# The fields of `ErrorAccumulator` that every source has a value for.
_SUMS_DTYPE = np.dtype([(name, np.float64) for name in ("n", "error", "absolute", "squared", "model_absolute")])
# The sums for one hour of labels, model and prediction kind.
_GROUP_DTYPE = np.dtype(
    [
        *((name, np.int64) for name in ("hour", "model_code_0", "model_code_1", "kind")),
        ("covered", np.float64),
        ("sources", _SUMS_DTYPE, _SOURCE_COUNT),
    ]
)
# Bounds the search for a group. One that is not among the newest is added again, which changes no total.
_MAX_SEARCHED_GROUPS = 32
# The metrics of an hour that started this long before the watermark have expired.
_MAX_AGE_MS = (RETENTION_HOURS + 2) * HOUR

type ErrorGroups = Annotated[NDArray[np.void], ArrayType(_GROUP_DTYPE)]


class EtaErrorSums:
    """They are not checkpointed, so `flush_to_metrics` must run before every checkpoint."""

    def __init__(
        self,
        online_metrics: OnlineMetrics,
        task_name: str,
        prediction_kinds: tuple[str, ...],
        calibrator: ConformalCalibrator,
    ) -> None:
        self._calibrator = calibrator
        self._online_metrics = online_metrics
        self._task_name = task_name
        self._prediction_kinds = prediction_kinds
        # The rows from `group_count` on are zero.
        self.groups: ErrorGroups = np.zeros(0, _GROUP_DTYPE)
        self.group_count = 0

    def reserve(self, prediction_count: int) -> None:
        """Ensure capacity for `prediction_count` calls of `add_labelled_prediction`. This may replace `groups`."""
        if (capacity := self.group_count + prediction_count) > len(self.groups):
            groups = np.zeros(2 * capacity, _GROUP_DTYPE)
            groups[: self.group_count] = self.groups[: self.group_count]
            self.groups = groups

    def flush_to_metrics(self, watermark_ms: int) -> None:
        """Move the sums to the live metrics, except for hours that have expired at `watermark_ms`."""
        if not self.group_count:
            return
        groups = self.groups[: self.group_count]
        for hour, code_0, code_1, kind, covered, sources in groups.tolist():
            if watermark_ms - hour * HOUR > _MAX_AGE_MS:
                continue
            model_id = decode_model_id(self._task_name, (code_0, code_1))
            accumulators = self._online_metrics.get_accumulators(hour * HOUR, model_id, self._prediction_kinds[kind])
            for name, (*common_sums, model_absolute) in zip(_SOURCE_NAMES, sources.tolist(), strict=True):
                sums = ErrorAccumulator(*common_sums)
                if sums.n and name != model_id:
                    if name == MODEL_SOURCE:
                        sums.covered = covered
                    else:
                        sums.model_absolute = model_absolute
                    accumulators.setdefault(name, ErrorAccumulator()).add_accumulator(sums)
            accumulators[MODEL_SOURCE].overdue = self._calibrator.get_overdue_count(model_id, kind)
        groups.view(np.uint8).fill(0)
        self.group_count = 0


def add_labelled_prediction(
    groups: ErrorGroups,
    group_count: int,
    prediction: LoggedPrediction,
    label_ts: int,
    label_s: float,
    weight: int,
    published_eta_s: float,
) -> int:
    """Count `prediction` `weight` times, with the true duration `label_s` from `label_ts`. Return the new count.

    `published_eta_s` is the active model's estimate if `prediction` is a shadow's, else NaN.
    """
    group_index = _find_or_add_group(groups, group_count, prediction, label_ts // HOUR)
    group = groups[group_index]
    if prediction["low_s"] <= label_s <= prediction["high_s"]:
        group["covered"] += weight
    estimates_s = (
        prediction["eta_s"],
        prediction["fallback_s"],
        np.float64(prediction["current_eta_s"]),
        np.float64(prediction["router_s"]),
        published_eta_s,
    )
    for source in range(_SOURCE_COUNT):
        error = estimates_s[source] - label_s
        if not isnan(error):
            sums = group["sources"][source]
            sums["n"] += weight
            sums["error"] += weight * error
            sums["absolute"] += weight * abs(error)
            sums["squared"] += weight * error * error
            sums["model_absolute"] += weight * abs(prediction["eta_s"] - label_s)
    return max(group_count, group_index + 1)


def _find_or_add_group(groups: ErrorGroups, group_count: int, prediction: LoggedPrediction, hour: int) -> int:
    for index in range(max(group_count - _MAX_SEARCHED_GROUPS, 0), group_count):
        group = groups[index]
        if (
            group["hour"] == hour
            and group["kind"] == prediction["kind"]
            and group["model_code_0"] == prediction["model_code_0"]
            and group["model_code_1"] == prediction["model_code_1"]
        ):
            return index
    group = groups[group_count]
    group["hour"] = hour
    group["kind"] = prediction["kind"]
    group["model_code_0"] = prediction["model_code_0"]
    group["model_code_1"] = prediction["model_code_1"]
    return group_count
