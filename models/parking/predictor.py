"""Predicts parking levels from a batch of features, with a model or with the fallback."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple, override

import numpy as np
from numpy.typing import NDArray

from curbcast.features.parking.bucket_statistics import STATISTIC_NAMES
from curbcast.features.parking.parking_operator import ParkingFeatures
from curbcast.features.parking.spatial_aggregates import MAX_DIFFICULTY, WEIGHTED_SUM_NAMES
from curbcast.models.parking.options import Options
from curbcast.models.parking.rewards import LEVELS, MEDIUM_LEVEL_INDEX, Array, parse_rewards
from curbcast.models.runtime.feature_batch import FeatureBatch
from curbcast.models.runtime.onnx_model import ModelError, OnnxModel
from curbcast.models.runtime.predictor import Predictor
from curbcast.schemas.kernels import ArrayType, Float64Matrix, Int64Array, kernel

# The sums over the whole neighborhood and all hours, which are about the plain counts.
OBSERVATION_COUNT_NAMES = ("all_always_arrivals", "all_always_reports")
_MIN_OBSERVATION_COUNT = 0.5
_MAX_BATCH_SIZE = 2048
_DEFAULT_REWARDS = parse_rewards(Options().rewards)
# The fallback counts an arrival without extra time as limited with this probability, and the most difficult with 1.
_EASIEST_ARRIVAL_P_LIMITED = 0.1
# The fallback shrinks its probability towards 0.5 with the weight of this many observations.
_FALLBACK_PRIOR_WEIGHT = 2.0
# What each feature adds to the fallback's weighted count of limited observations, and of all observations.
_FALLBACK_COEFFICIENTS = {
    "block_hours_arrivals": (_EASIEST_ARRIVAL_P_LIMITED, 1),
    "block_hours_hard": ((1 - _EASIEST_ARRIVAL_P_LIMITED) / MAX_DIFFICULTY, 0),
    "block_hours_reports": (0, 1),
    "block_hours_limited": (1, 0),
}
_FALLBACK_MATRIX = np.array(list(_FALLBACK_COEFFICIENTS.values()))
_FALLBACK_COLUMNS = np.array([WEIGHTED_SUM_NAMES.index(name) for name in _FALLBACK_COEFFICIENTS])
ARRIVAL_COUNT_COLUMN, REPORT_COUNT_COLUMN = map(WEIGHTED_SUM_NAMES.index, OBSERVATION_COUNT_NAMES)
_LEVEL_COUNT = len(LEVELS)

type _Sums = Annotated[NDArray[np.float32], ArrayType(np.float32, ndim=2, is_read_only=True, is_strided=True)]


class ParkingPredictions(NamedTuple):
    """For each row, an index into `LEVELS` and the probability of `limited`."""

    levels: Array
    p_limited: Array


class ParkingFeatureBatch:
    """The features of `rows`, as matrices with named columns."""

    def __init__(self, rows: Sequence[ParkingFeatures]) -> None:
        self._rows = rows
        # Shaped (rows, 1, 2), as `find_distant_rows` takes them.
        self.points = np.array([row.point for row in rows])[:, None]
        self.sums = FeatureBatch(WEIGHTED_SUM_NAMES, np.array([row.sums for row in rows]))

    def build_statistics(self) -> FeatureBatch:
        """Return the bucket statistics, which exist only if a deployed model requires them."""
        return FeatureBatch(STATISTIC_NAMES, np.array([row.statistics for row in self._rows]))


class ParkingPredictor(Predictor[ParkingFeatureBatch, ParkingPredictions]):
    """A model outputs a score for each level, followed by the probability of `limited`."""

    @override
    def predict(self, model: OnnxModel | None, features: ParkingFeatureBatch) -> ParkingPredictions:
        if model is None:
            return predict_with_fallback(features.sums.values)
        batch = features.build_statistics() if needs_statistics(model) else features.sums
        x = batch.select_common_columns(model.input_names)
        starts = range(0, len(x), _MAX_BATCH_SIZE)
        outputs = [model.run("model", {"x": x[start : start + _MAX_BATCH_SIZE]}) for start in starts]
        output = outputs[0] if len(outputs) == 1 else np.concatenate(outputs)
        if output.shape != (len(x), len(LEVELS) + 1):
            raise ModelError(f"{model.model_id} must give {len(LEVELS) + 1} values a row, not the shape {output.shape}")
        return decode_output(output, features.sums.values)


def needs_statistics(model: OnnxModel | None) -> bool:
    """Return whether `model` reads the paper's bucket statistics instead of the weighted sums."""
    return model is not None and model.parameters["statistics"]


def decode_output(output: Array, sums: Array) -> ParkingPredictions:
    """Convert a network's `output` for the rows whose weighted sums are `sums`."""
    output = np.ascontiguousarray(output, np.float64)
    levels = np.empty(len(output), np.int64)
    _select_levels(output, sums, levels)
    return ParkingPredictions(levels, p_limited=output[:, _LEVEL_COUNT])


def predict_with_fallback(sums: Array) -> ParkingPredictions:
    """Predict the share of difficult arrivals and `limited` reports in `sums`, around the block and near this hour."""
    output = np.empty((len(sums), _LEVEL_COUNT + 1))
    _compute_fallback_output(sums, output)
    return decode_output(output, sums)


@kernel
def _compute_fallback_output(sums: _Sums, output: Float64Matrix) -> None:
    """Write each level's expected reward and the probability of `limited` to `output`, as a network would."""
    for row in range(len(sums)):
        limited_count = _FALLBACK_PRIOR_WEIGHT / 2
        observation_count = _FALLBACK_PRIOR_WEIGHT
        for index in range(len(_FALLBACK_COLUMNS)):
            limited_count += sums[row, _FALLBACK_COLUMNS[index]] * _FALLBACK_MATRIX[index, 0]
            observation_count += sums[row, _FALLBACK_COLUMNS[index]] * _FALLBACK_MATRIX[index, 1]
        p_limited = limited_count / observation_count
        for level in range(_LEVEL_COUNT):
            easy_reward = _DEFAULT_REWARDS[level, 0]
            output[row, level] = easy_reward + p_limited * (_DEFAULT_REWARDS[level, 1] - easy_reward)
        output[row, _LEVEL_COUNT] = p_limited


@kernel
def _select_levels(output: Float64Matrix, sums: _Sums, levels: Int64Array) -> None:
    """Write each row's best level in `output` to `levels`, or `medium` if it has no observation nearby."""
    for row in range(len(output)):
        best_level = 0
        for level in range(1, _LEVEL_COUNT):
            if output[row, level] > output[row, best_level]:
                best_level = level
        has_observations = sums[row, ARRIVAL_COUNT_COLUMN] + sums[row, REPORT_COUNT_COLUMN] > _MIN_OBSERVATION_COUNT
        levels[row] = best_level if has_observations else MEDIUM_LEVEL_INDEX
