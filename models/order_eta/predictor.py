"""Runs a trained model of an order's ETA. This changes no state."""

from math import exp
from typing import Annotated, override

import numpy as np

from curbcast.features.eta.scheduled_orders import find_schedule_columns, raise_scheduled_estimates
from curbcast.models.eta.feature_batch import Array, EtaFeatureBatch
from curbcast.models.eta.predictor import EtaEstimates, EtaPredictor, clip_estimates
from curbcast.models.runtime.onnx_model import OnnxModel
from curbcast.schemas.kernels import ArrayType, Float32Matrix, ReadOnlyFloat32Matrix, kernel

# The fallback's expected error is linear in its ETA.
_FALLBACK_SCALE_SLOPE = 0.35
_FALLBACK_SCALE_INTERCEPT_S = 30.0

type _Kinds = Annotated[Array, ArrayType(np.int8, is_strided=True)]
type _Medians = Annotated[Array, ArrayType(np.float32)]


class OrderEtaPredictor(EtaPredictor):
    """Runs the network on every row. If the model has trees, they are blended in for promises only."""

    def __init__(self, feature_names: tuple[str, ...]) -> None:
        super().__init__(feature_names)
        self._schedule_columns = find_schedule_columns(feature_names)

    def build_fallback_estimates(self, fallback_s: Array, x: Array) -> EtaEstimates:
        """Return the estimates for the snapshots' `fallback_s`, whose requests have the feature matrix `x`."""
        estimates = EtaEstimates(fallback_s.copy(), fallback_s * _FALLBACK_SCALE_SLOPE + _FALLBACK_SCALE_INTERCEPT_S)
        raise_scheduled_estimates(*estimates, x, *self._schedule_columns)
        return estimates

    @override
    def predict(self, model: OnnxModel | None, features: EtaFeatureBatch) -> EtaEstimates:
        estimates = super().predict(model, features)
        x = np.ascontiguousarray(features.x, np.float32)
        if model and raise_scheduled_estimates(*estimates, x, *self._schedule_columns):
            return clip_estimates(*estimates)
        return estimates

    @override
    def run_model(self, model: OnnxModel, model_inputs: Array, features: EtaFeatureBatch) -> tuple[Array, Array]:
        output = model.run("network", {"x": model_inputs, **features.extra_inputs})
        if tree_parameters := model.parameters.get("trees"):
            kinds = features.kinds
            centered_inputs = np.empty(model_inputs.shape, np.float32)
            medians = model.get_constants(_load_feature_medians)
            if promise_count := _center_promises(np.ascontiguousarray(model_inputs), kinds, medians, centered_inputs):
                tree_output = model.run("trees", {"x": centered_inputs[:promise_count]})
                _blend_promises(output, kinds, tree_output, tree_parameters["softening_s"], tree_parameters["share"])
        return output[:, 0], output[:, 1]


@kernel
def _center_promises(
    inputs: ReadOnlyFloat32Matrix, kinds: _Kinds, medians: _Medians, centered_inputs: Float32Matrix
) -> int:
    """Write the promises' `inputs` minus `medians` to the first rows of `centered_inputs`, and return their number."""
    promise_count = 0
    for index in range(len(inputs)):
        if kinds[index] == 0:
            for column in range(inputs.shape[1]):
                centered_inputs[promise_count, column] = inputs[index, column] - medians[column]
            promise_count += 1
    return promise_count


@kernel
def _blend_promises(
    output: Float32Matrix, kinds: _Kinds, tree_output: Float32Matrix, log_offset_s: float, tree_weight: float
) -> None:
    """Move each promise's ETA in the network's `output` towards the one whose logarithm is in `tree_output`."""
    promise_index = 0
    for index in range(len(output)):
        if kinds[index] == 0:
            tree_eta_s = exp(tree_output[promise_index, 0]) - log_offset_s
            output[index, 0] += tree_weight * (tree_eta_s - output[index, 0])
            promise_index += 1


def _load_feature_medians(model: OnnxModel) -> Array:
    return np.array(model.parameters["trees"]["centres"], np.float32)
