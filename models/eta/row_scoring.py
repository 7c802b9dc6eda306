"""Scores a batch of ETA requests, with the fallback for each row that is outside the model's training area."""

from dataclasses import dataclass

import numpy as np

from curbcast.models.eta.feature_batch import Array, EtaFeatureBatch
from curbcast.models.eta.predictor import EtaEstimates, EtaPredictor
from curbcast.models.runtime.onnx_model import ModelError, OnnxModel
from curbcast.models.runtime.scorer import BatchScorer
from curbcast.models.runtime.training_area import find_distant_rows
from curbcast.schemas.predictions import FALLBACK


@dataclass(slots=True)
class ScoredRows:
    """Each row's uncalibrated estimate. The fallback made those of `distant_rows`, and `model_id` the others."""

    model_id: str
    estimates: EtaEstimates
    distant_rows: list[int]
    # By model id.
    errors: dict[str, ModelError]


def score_rows(
    predictor: EtaPredictor, model: OnnxModel | None, features: EtaFeatureBatch, points: Array
) -> ScoredRows:
    """Run `model` on `features`, or the fallback where `model` is None, fails or is far from a row of `points`."""
    scorer = BatchScorer(predictor, features)
    distant_rows = find_distant_rows(model, points) if model else []
    if not distant_rows:
        output = scorer.score_active(model)
        return ScoredRows(output.model_id, output.predictions, distant_rows, scorer.errors)
    estimates = scorer.score_fallback().predictions
    model_id = FALLBACK
    if (nearby_rows := np.delete(np.arange(len(features)), distant_rows)).size:
        scorer = BatchScorer(predictor, features.select_rows(nearby_rows))
        output = scorer.score_active(model)
        estimates.eta_s[nearby_rows] = output.predictions.eta_s
        estimates.scale_s[nearby_rows] = output.predictions.scale_s
        model_id = output.model_id
    return ScoredRows(model_id, estimates, distant_rows, scorer.errors)
