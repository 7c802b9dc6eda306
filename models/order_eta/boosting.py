"""The gradient-boosted trees of the default variant, which are trained on promises only."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import lightgbm
import numpy as np

from curbcast.models.eta.feature_batch import Array
from curbcast.models.order_eta.dataset import OrderDataset
from curbcast.models.training.trees import DETERMINISTIC_LIGHTGBM_PARAMETERS

# Each tree adds latency to every promise, so a long history gets larger trees rather than more.
MAX_TREES = 500
_MIN_LEAVES = 6
_MAX_LEAVES = 40
# Within those bounds, a tree has this many times fewer leaves than the square root of the row count.
_LEAF_COUNT_DIVISOR = 6
_EARLY_STOPPING_ROUNDS = 100
_PARAMETERS = {
    "objective": "huber",
    "alpha": 0.25,
    "learning_rate": 0.06,
    "min_data_in_leaf": 30,
    "feature_fraction": 0.4,
    "extra_trees": True,
    "max_bin": 63,
    "metric": "l1",
    **DETERMINISTIC_LIGHTGBM_PARAMETERS,
}


@dataclass(frozen=True)
class BoostedTrees:
    """Predicts log(seconds + `log_offset_s`) from the features minus `feature_medians`.

    The features are centered because LightGBM treats a missing value as zero if training had none.
    """

    booster: lightgbm.Booster
    feature_medians: Array
    log_offset_s: float

    def predict_eta_s(self, x: Array) -> Array:
        """Return the ETA of each row of the feature matrix `x`."""
        log_eta = np.asarray(self.booster.predict(x - self.feature_medians))
        eta_s: Array = np.exp(log_eta) - self.log_offset_s
        return eta_s


class FeatureGroupGain(NamedTuple):
    """The reduction of the validation MAE that a group of features brings."""

    mean_s: float
    standard_error_s: float


def fit_trees(train_set: OrderDataset, validation_set: OrderDataset | None, max_trees: int, seed: int) -> BoostedTrees:
    """Fit up to `max_trees` trees to `train_set`, with early stopping on `validation_set` unless it is None."""
    present_values = (column[~np.isnan(column)] for column in train_set.sample_features().T)
    medians = np.array([np.median(values) if len(values) else 0 for values in present_values], np.float32)
    log_offset_s = train_set.log_offset_s

    def convert_dataset(dataset: OrderDataset) -> lightgbm.Dataset:
        targets = np.log(dataset.label_s + log_offset_s)
        return lightgbm.Dataset(dataset.x - medians, targets, weight=dataset.sample_weights)

    leaf_count = int(np.clip(len(train_set.x) ** 0.5 / _LEAF_COUNT_DIVISOR, _MIN_LEAVES, _MAX_LEAVES))
    booster = lightgbm.train(
        _PARAMETERS | {"num_leaves": leaf_count, "seed": seed},
        convert_dataset(train_set),
        num_boost_round=max_trees,
        valid_sets=[convert_dataset(validation_set)] if validation_set else None,
        callbacks=[lightgbm.early_stopping(_EARLY_STOPPING_ROUNDS, verbose=False)] if validation_set else None,
    )
    return BoostedTrees(booster, medians, log_offset_s)


def compute_feature_group_gains(
    train_set: OrderDataset,
    validation_set: OrderDataset,
    groups: Mapping[str, Sequence[str]],
    seed: int,
    report_progress: Callable[[str], None],
) -> dict[str, FeatureGroupGain]:
    """Return the gain on `validation_set` from adding each of `groups` to trees that have none of them.

    `groups` maps a group's name to its feature names. A group that is constant in `train_set` is omitted.
    """
    candidate_names = {name for names in groups.values() for name in names}

    def compute_absolute_errors_s(included_names: Sequence[str]) -> Array:
        masked_names = candidate_names - set(included_names)
        masked_validation_set = validation_set.mask_features(masked_names)
        trees = fit_trees(train_set.mask_features(masked_names), masked_validation_set, MAX_TREES, seed)
        errors_s: Array = np.abs(trees.predict_eta_s(masked_validation_set.x) - validation_set.label_s)
        return errors_s

    baseline_errors_s = compute_absolute_errors_s(())
    gains = {}
    for group, names in groups.items():
        columns = train_set.select_features(names)
        if (np.fmax.reduce(columns) > np.fmin.reduce(columns)).any():
            report_progress(f"evaluating the {group} features")
            gains_s = baseline_errors_s - compute_absolute_errors_s(names)
            gains[group] = FeatureGroupGain(float(gains_s.mean()), float(gains_s.std() / len(gains_s) ** 0.5))
    return gains
