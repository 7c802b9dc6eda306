"""The pure predictor of durations: a trained model, a user's own ONNX file, or the fallback."""

from abc import ABC, abstractmethod
from typing import NamedTuple, override

import numpy as np

from curbcast.models.eta.category_encoding import CATEGORIES_PARAMETER, encode_categories
from curbcast.models.eta.feature_batch import Array, EtaFeatureBatch
from curbcast.models.runtime.feature_batch import FeatureBatch
from curbcast.models.runtime.onnx_model import CUSTOM_VARIANT, ModelError, OnnxModel
from curbcast.models.runtime.predictor import Predictor
from curbcast.schemas.kernels import Float64Array, kernel

_MIN_SCALE_S = 1.0
_MAX_DURATION_S = 30 * 86_400.0


class EtaEstimates(NamedTuple):
    """Each row's uncalibrated estimate, and its scale: roughly its expected absolute error."""

    eta_s: Array
    scale_s: Array


class EtaPredictor(Predictor[EtaFeatureBatch, EtaEstimates], ABC):
    """`feature_names` names the built-in columns of `EtaFeatureBatch.x`. A subclass runs the task's trained models."""

    def __init__(self, feature_names: tuple[str, ...]) -> None:
        self._feature_names = feature_names

    @abstractmethod
    def run_model(self, model: OnnxModel, model_inputs: Array, features: EtaFeatureBatch) -> tuple[Array, Array]:
        """Return each row's estimate and scale in seconds, or raise `ModelError`.

        `model_inputs` has the columns of `features.x` that `model` takes, in the model's order.
        """

    @override
    def predict(self, model: OnnxModel | None, features: EtaFeatureBatch) -> EtaEstimates:
        if model is None:
            return clip_estimates(features.fallback_s, features.fallback_scale_s)
        names = self._feature_names + features.declared_names
        model_inputs = FeatureBatch(names, features.x).select_columns(model.input_names)
        if CATEGORIES_PARAMETER in model.parameters:
            model_inputs = encode_categories(model, model_inputs)
        if model.metadata.variant == CUSTOM_VARIANT:
            return clip_estimates(run_custom_model(model, model_inputs), features.fallback_scale_s)
        return clip_estimates(*self.run_model(model, model_inputs, features))


def run_custom_model(model: OnnxModel, model_inputs: Array) -> Array:
    """Return the seconds that a user's own `model` predicts for each row of `model_inputs`, or raise `ModelError`."""
    eta_s = model.run("model", {model.parameters["input"]: np.ascontiguousarray(model_inputs, np.float32)})
    row_count = len(model_inputs)
    if eta_s.shape not in ((row_count,), (row_count, 1)):
        raise ModelError(
            f"{model.model_id} must return one value a row, not the shape {eta_s.shape} for {row_count} rows"
        )
    return eta_s.reshape(-1)


def clip_estimates(eta_s: Array, scale_s: Array) -> EtaEstimates:
    """Return contiguous float64 copies of `eta_s` and `scale_s` within their valid ranges. NaN becomes the minimum."""
    estimates = EtaEstimates(eta_s.astype(np.float64), scale_s.astype(np.float64))
    _clip_in_place(*estimates)
    return estimates


@kernel
def _clip_in_place(eta_s: Float64Array, scale_s: Float64Array) -> None:
    for index in range(len(eta_s)):
        eta_s[index] = min(eta_s[index], _MAX_DURATION_S) if eta_s[index] > 0 else 0.0
        scale_s[index] = min(scale_s[index], _MAX_DURATION_S) if scale_s[index] > _MIN_SCALE_S else _MIN_SCALE_S
