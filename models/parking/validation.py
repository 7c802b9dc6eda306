"""Scores parking predictions on the validation rows, by BNR and by log loss."""

from dataclasses import dataclass

import numpy as np
import torch

from curbcast.features.parking.parking_operator import ParkingFeatures
from curbcast.models.parking.labels import LabeledRows
from curbcast.models.parking.predictor import (
    ParkingFeatureBatch,
    ParkingPredictions,
    ParkingPredictor,
    needs_statistics,
)
from curbcast.models.parking.rewards import MEDIUM_LEVEL_INDEX, Array, compute_balanced_rewards, compute_bnr
from curbcast.models.runtime.onnx_model import ModelError, OnnxModel
from curbcast.models.training.job import ValidationRows

BNR = "BNR"
LOG_LOSS = "log loss"


@dataclass(frozen=True)
class ParkingValidator:
    """Scores predictions for the rows of `validation_set`, under the reward matrix `rewards`."""

    validation_set: LabeledRows
    rewards: Array

    def compute_metrics(self, predictions: dict[str, ParkingPredictions]) -> dict[str, dict[str, float]]:
        """Return both metrics of each source in `predictions`, by metric name and then by source."""
        labels = self.validation_set.debiased_labels
        levels = {source: prediction.levels for source, prediction in predictions.items()}
        levels["always medium"] = np.full(len(labels), MEDIUM_LEVEL_INDEX)
        return {
            BNR: {source: compute_bnr(levels[source], labels, self.rewards) for source in levels},
            LOG_LOSS: {
                source: float(self._compute_losses(predictions[source], LOG_LOSS).mean()) for source in predictions
            },
        }

    def build_validation_rows(self, predictions: ParkingPredictions, metric_name: str) -> ValidationRows:
        """Return the losses of `predictions` in `metric_name`, for the comparison with another version."""
        return ValidationRows(
            measure="negative BNR" if metric_name == BNR else metric_name,
            ts=self.validation_set.rows.ts,
            losses=self._compute_losses(predictions, metric_name),
            compute_losses=lambda model: self._compute_losses(self._run_model(model), metric_name),
        )

    def _compute_losses(self, predictions: ParkingPredictions, metric_name: str) -> Array:
        if metric_name == LOG_LOSS:
            return self.validation_set.compute_log_loss(torch.from_numpy(predictions.p_limited)).numpy()
        level_rewards = compute_balanced_rewards(self.validation_set.debiased_labels, self.rewards)
        losses: Array = -level_rewards[np.arange(len(level_rewards)), predictions.levels]
        return losses

    def _run_model(self, model: OnnxModel) -> ParkingPredictions:
        rows = self.validation_set.rows
        if needs_statistics(model) and not rows.statistics.size:
            raise ModelError(f"{model.model_id} reads bucket statistics, which the validation rows lack")
        features = [
            ParkingFeatures(cell=0, point=(0.0, 0.0), sums=sums, statistics=statistics)
            for sums, statistics in zip(rows.sums, rows.statistics, strict=True)
        ]
        return ParkingPredictor().predict(model, ParkingFeatureBatch(features))
