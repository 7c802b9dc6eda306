"""Trains a model of an order's ETA. It is scored on a validation set, then refitted on all rows."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from curbcast.models.eta.feature_batch import Array
from curbcast.models.evaluation.metrics import compute_mae
from curbcast.models.order_eta.augmentation import ColumnGroups
from curbcast.models.order_eta.boosting import MAX_TREES, compute_feature_group_gains, fit_trees
from curbcast.models.order_eta.dataset import OrderDataset, build_order_dataset
from curbcast.models.order_eta.ensemble import fit_ensemble
from curbcast.models.order_eta.mstn4pat import BASELINE_FEATURE_NAMES, Mstn4patConfig
from curbcast.models.order_eta.mstn4pat_fitting import Mstn4patInputs, fit_mstn4pat
from curbcast.models.order_eta.task import OrderEtaTask
from curbcast.models.training.export import export_to_onnx
from curbcast.models.training.job import TrainingJob, TrainingResult
from curbcast.models.training.trees import trees_to_onnx
from curbcast.schemas.errors import CurbcastError
from curbcast.schemas.settings import MINUTE, WEEK

MIN_ORDERS = 200

_MIN_ORDERS_PER_SPLIT = 20
_VALIDATION_FRACTION = 0.2
_PARITY_CHECK_ROW_COUNT = 256
# On a shorter history, the weekday would only identify individual days.
_MIN_WEEKDAY_HISTORY_MS = 2 * WEEK
# A candidate group is selected only if it lowers the validation MAE by more than this many standard errors.
_MIN_GAIN_STANDARD_ERRORS = 2
# A small validation set cannot resolve finer weights, nor justify dropping either model. The first wins a tie.
_TREE_BLEND_WEIGHTS = (0.5, 0.25, 0.75)
_PUBLISHED_VARIANT = "mstn4pat-published"
# For each MSTN4PAT variant, the arguments of `Mstn4patConfig` that differ from its defaults.
_MSTN4PAT_VARIANTS: dict[str, dict[str, bool]] = {
    "mstn4pat": {},
    _PUBLISHED_VARIANT: {"is_published": True},
    "no-order-task": {"use_order_task": False},
    "no-side-tasks": {"use_order_task": False, "use_time_task": False},
    "mlp-head": {"use_wide_head": False},
    "mstn4pat-rich": {},
}


@dataclass(frozen=True, kw_only=True)
class TrainerConfig:
    """What differs between the models that `train_order_model` trains."""

    # For messages: an adjective for the orders that have a label.
    outcome_name: str
    # The snapshot's columns that serving may lack although the history has them.
    optional_column_groups: ColumnGroups
    # Groups of features, by name, that the default variant takes only if they help. The cross-model groups follow.
    candidate_groups: Mapping[str, tuple[str, ...]]
    # The features of the target order in `mstn4pat-published`. The other MSTN4PAT variants add to them.
    paper_feature_names: tuple[str, ...]


def train_order_model(job: TrainingJob, config: TrainerConfig) -> TrainingResult:
    """Train the variant `job.variant`. Raise `CurbcastError` if the history has too few labelled orders."""
    is_mstn4pat = job.variant in _MSTN4PAT_VARIANTS
    task = job.task
    assert isinstance(task, OrderEtaTask)
    task.include_waiting_orders = is_mstn4pat
    # A model may be served with updates even if `refresh` is off in training.
    task.request_operator.refresh_ms = task.request_operator.refresh_ms or MINUTE
    if is_mstn4pat:
        dataset = build_order_dataset(job, config.optional_column_groups, updates_per_promise=0.5, max_rows=150_000)
    else:
        dataset = build_order_dataset(job, config.optional_column_groups, updates_per_promise=4, max_rows=400_000)
    # A categorical code has no order, so only MSTN4PAT's embedding can use it.
    dataset = dataset.mask_features(["poi_code"])
    if np.ptp(dataset.dataset.ts) < _MIN_WEEKDAY_HISTORY_MS:
        dataset = dataset.mask_features(["weekday"])
    train_set, validation_set = dataset.split_by_time(_VALIDATION_FRACTION)
    smaller_split_count = min(train_set.order_count, validation_set.order_count)
    if dataset.order_count < MIN_ORDERS or smaller_split_count < _MIN_ORDERS_PER_SPLIT:
        raise CurbcastError(
            f"{task.spec.name} needs {MIN_ORDERS} {config.outcome_name} orders, with {_MIN_ORDERS_PER_SPLIT} both "
            f"before and in the validation period (the last {_VALIDATION_FRACTION:.0%} of the rows); the history has "
            f"{dataset.order_count}, with {train_set.order_count} before it and {validation_set.order_count} in it"
        )
    if is_mstn4pat:
        target_feature_names = config.paper_feature_names
        if job.variant == "mstn4pat-rich":
            excluded_names = dataset.masked_features.union(*task.cross_model_groups.values())
            target_feature_names = tuple(name for name in task.feature_names if name not in excluded_names)
        elif job.variant != _PUBLISHED_VARIANT:
            target_feature_names += BASELINE_FEATURE_NAMES
        return _train_mstn4pat(job, target_feature_names, dataset, train_set, validation_set)
    return _train_ensemble(
        job, {**config.candidate_groups, **task.cross_model_groups}, dataset, train_set, validation_set
    )


def _train_ensemble(
    job: TrainingJob,
    candidate_groups: Mapping[str, tuple[str, ...]],
    dataset: OrderDataset,
    train_set: OrderDataset,
    validation_set: OrderDataset,
) -> TrainingResult:
    assert isinstance(job.task, OrderEtaTask)
    gains = compute_feature_group_gains(
        train_set.select_promises(),
        validation_set.select_promises(),
        groups=candidate_groups,
        seed=job.seed,
        report_progress=job.report_progress,
    )
    selected_groups = [
        group for group, gain in gains.items() if gain.mean_s > _MIN_GAIN_STANDARD_ERRORS * gain.standard_error_s
    ]
    rejected_names = [
        name for group, names in candidate_groups.items() if group not in selected_groups for name in names
    ]
    dataset = dataset.mask_features(rejected_names)
    train_set = train_set.mask_features(rejected_names)
    validation_set = validation_set.mask_features(rejected_names)

    network, epochs = fit_ensemble(train_set, validation_set, job.options.epochs, job.report_progress)
    eta_s = network.predict_eta_s(validation_set.x)
    network, _ = fit_ensemble(dataset, None, epochs, job.report_progress)
    parity_rows = dataset.dataset.features.x[-_PARITY_CHECK_ROW_COUNT:]
    files = {"network": export_to_onnx(network, {"x": torch.from_numpy(parity_rows)})}
    parameters: dict[str, Any] = {
        "neighbours": [group for group in selected_groups if group in job.task.cross_model_groups]
    }
    metrics: dict[str, float | str] = {
        "epochs": epochs,
        "inputs on trial that helped": ", ".join(selected_groups) or "none",
        **{f"gain from {group} (s)": round(gain.mean_s, 2) for group, gain in gains.items()},
    }
    if job.variant == "blend":
        job.report_progress("fitting trees")
        validation_promises = validation_set.select_promises()
        trees = fit_trees(train_set.select_promises(), validation_promises, MAX_TREES, job.seed)
        network_eta_s = eta_s[validation_set.is_promise]
        difference_s = trees.predict_eta_s(validation_promises.x) - network_eta_s
        blend_weight = min(
            _TREE_BLEND_WEIGHTS,
            key=lambda weight: validation_promises.compute_weighted_mae_s(network_eta_s + weight * difference_s),
        )
        eta_s[validation_set.is_promise] += blend_weight * difference_s
        tree_count = trees.booster.best_iteration
        trees = fit_trees(dataset.select_promises(), None, tree_count, job.seed)
        files["trees"] = trees_to_onnx(trees.booster, parity_rows - trees.feature_medians)
        metrics["trees"] = tree_count
        parameters["trees"] = {
            "share": blend_weight,
            "centres": trees.feature_medians.tolist(),
            "softening_s": trees.log_offset_s,
        }
    return _build_result(job, files, parameters, validation_set, eta_s, metrics)


def _train_mstn4pat(
    job: TrainingJob,
    target_feature_names: tuple[str, ...],
    dataset: OrderDataset,
    train_set: OrderDataset,
    validation_set: OrderDataset,
) -> TrainingResult:
    config = Mstn4patConfig(
        feature_names=train_set.feature_names,
        width=job.options.width,
        block_count=job.options.blocks,
        target_feature_names=target_feature_names,
        use_weekday=job.variant == _PUBLISHED_VARIANT or "weekday" not in dataset.masked_features,
        **_MSTN4PAT_VARIANTS[job.variant],
    )
    network, epochs = fit_mstn4pat(config, train_set, validation_set, job.options.epochs, job.report_progress)
    validation_inputs = Mstn4patInputs(validation_set)
    eta_s = validation_inputs.predict_eta_s(network)
    if not config.is_published:
        network, _ = fit_mstn4pat(config, dataset, None, epochs, job.report_progress)
    return _build_result(
        job,
        files={"network": validation_inputs.export_network(network, _PARITY_CHECK_ROW_COUNT)},
        parameters={"neighbours": [], "reads_orders": True},
        validation_set=validation_set,
        eta_s=eta_s,
        metrics={"epochs": epochs},
    )


def _build_result(
    job: TrainingJob,
    files: dict[str, bytes],
    parameters: dict[str, Any],
    validation_set: OrderDataset,
    eta_s: Array,
    metrics: dict[str, float | str],
) -> TrainingResult:
    return TrainingResult(
        files=files,
        feature_names=list(validation_set.feature_names),
        parameters=parameters,
        metric_name="MAE (s)",
        scores=validation_set.dataset.compute_mae_scores(eta_s),
        validation_rows=validation_set.dataset.build_validation_rows(eta_s, job.task),
        extra_metrics=metrics | _evaluate_updates(validation_set, eta_s),
    )


def _evaluate_updates(validation_set: OrderDataset, eta_s: Array) -> dict[str, float]:
    """Return the MAE of the updates in `eta_s`, and of their baseline: the promise minus the elapsed time."""
    order_ids = validation_set.dataset.key
    is_promise = validation_set.is_promise
    request_times_s = validation_set.dataset.ts / 1000
    outcome_times_s = request_times_s + eta_s
    promised_times_s = dict(zip(order_ids[is_promise].tolist(), outcome_times_s[is_promise].tolist(), strict=True))
    remaining_s = np.array([promised_times_s.get(key, np.nan) for key in order_ids.tolist()]) - request_times_s
    is_evaluated = ~is_promise & ~np.isnan(remaining_s)
    if not is_evaluated.any():
        return {}
    predictions_s = {"updates": eta_s, "the promise less elapsed time": remaining_s.clip(0)}
    return {
        f"MAE of {name} (s)": round(compute_mae(values_s[is_evaluated], validation_set.label_s[is_evaluated]), 1)
        for name, values_s in predictions_s.items()
    }
