"""Prepares the declared features of an ETA model's dataset for any trainer, and measures each one's gain."""

from dataclasses import replace
from typing import Any
from zlib import crc32

import numpy as np

from curbcast.features.eta.declared.columns import format_failure_counter_name
from curbcast.models.eta.category_encoding import CATEGORIES_PARAMETER
from curbcast.models.eta.feature_batch import Array
from curbcast.models.order_eta.augmentation import AUGMENTED_ROW_SHARD
from curbcast.models.order_eta.boosting import compute_feature_group_gains
from curbcast.models.order_eta.dataset import OrderDataset
from curbcast.models.training.dataset import Dataset
from curbcast.models.training.job import TrainingJob, TrainingResult
from curbcast.models.training.target_encoding import FOLD_COUNT, fit_target_encoding

# At least every trainer's own fraction, so that no validation label is part of an encoding.
_VALIDATION_FRACTION = 0.2
# Bounds the time of the gains, each of which takes one fit of the trees.
_MAX_GAIN_ROWS = 20_000
# Added to both durations of a ratio, so that the ratio of two very short ones is not extreme.
_RATIO_OFFSET_S = 60.0


class DeclaredFeatureFitter:
    """Call `prepare_dataset` on the dataset of `job`, and `extend_result` on the model that was trained on it."""

    def __init__(self, job: TrainingJob) -> None:
        self._job = job
        self._declared = job.task.declared_features
        self._vocabularies: dict[str, dict[str, list[float]]] = {}
        self._gain_rows: Dataset | None = None

    def prepare_dataset(self, dataset: Dataset) -> Dataset:
        """Replace the category codes in `dataset` with their target encoding, in place, and return it."""
        is_original = (dataset.features.kinds == 0) & (np.asarray(dataset.features.shard) != AUGMENTED_ROW_SHARD)
        if self._declared.category_names:
            self._encode_categories(dataset, is_original)
        self._gain_rows = dataset.select_rows(is_original)
        return dataset

    def extend_result(self, result: TrainingResult) -> TrainingResult:
        """Return `result` with the encodings in its parameters, and the gains and failures in its metrics."""
        metrics = self._compute_gain_metrics()
        for feature in self._declared.derived_features:
            counter_name = format_failure_counter_name(self._job.task.spec.name, feature.name)
            if failure_count := self._job.context.diagnostic_counts[counter_name]:
                metrics[f"failed evaluations of {feature.name}"] = failure_count
        parameters = {CATEGORIES_PARAMETER: self._vocabularies} if self._vocabularies else {}
        return replace(result, parameters=result.parameters | parameters, extra_metrics=result.extra_metrics | metrics)

    def _encode_categories(self, dataset: Dataset, is_original: Array) -> None:
        validation_start_ms = dataset.ts[int(len(dataset) * (1 - _VALIDATION_FRACTION))]
        is_training_row = dataset.label_ts < validation_start_ms
        is_fitted = is_original & is_training_row
        residuals = np.log((dataset.label_s + _RATIO_OFFSET_S) / (dataset.features.fallback_s + _RATIO_OFFSET_S))
        residuals -= residuals[is_fitted].sum() / max(1, is_fitted.sum())
        # All rows of an order share a fold, since they share its outcome.
        key_hashes = np.fromiter(map(crc32, map(str.encode, dataset.key.tolist())), np.int64, len(dataset))
        folds = np.where(is_training_row, key_hashes // 2**16 % FOLD_COUNT, FOLD_COUNT)
        for name in self._declared.category_names:
            column = self._job.task.feature_names.index(name)
            dataset.category_codes[column] = dataset.features.x[:, column].copy()
            encoding = fit_target_encoding(dataset.category_codes[column], residuals, folds, is_fitted)
            dataset.features.x[:, column] = encoding.column
            self._vocabularies[name] = {"codes": encoding.codes.tolist(), "values": encoding.values.tolist()}

    def _compute_gain_metrics(self) -> dict[str, Any]:
        """Return the decrease in validation MAE from adding each feature to trees that have only the built-in ones."""
        if not self._gain_rows:
            return {}
        no_orders = np.empty(0, np.int64)
        train_set, validation_set = (
            OrderDataset(
                dataset=rows.select_rows(slice(None, None, 1 + len(rows) // _MAX_GAIN_ROWS)),
                feature_names=self._job.task.feature_names,
                order_hashes=no_orders,
                outcome_times_ms=no_orders,
            )
            for rows in self._gain_rows.split_by_time(_VALIDATION_FRACTION)
        )
        if not train_set.dataset:
            return {}
        groups: dict[str, tuple[str, ...]] = {f"feature {name}": (name,) for name in self._declared.names}
        if len(groups) > 1:
            groups["all declared features"] = self._declared.names
        gains = compute_feature_group_gains(
            train_set, validation_set, groups, self._job.seed, self._job.report_progress
        )
        metrics: dict[str, Any] = {}
        for group in groups:
            gain = gains.get(group)
            metrics[f"gain from {group} (s)"] = (
                {"mean": round(gain.mean_s, 2), "standard error": round(gain.standard_error_s, 2)}
                if gain
                else "none, since it is constant or missing in the training rows"
            )
        return metrics
