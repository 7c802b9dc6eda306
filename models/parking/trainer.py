"""Trains a parking model on reports or, if there are too few, on the extra time of arrivals."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from curbcast.features.parking.bucket_statistics import COUNT_FEATURE_NAMES, FEATURE_GROUPS, STATISTIC_NAMES
from curbcast.models.parking.dataset import FEATURE_LAG_MS, ParkingDataset, build_parking_dataset
from curbcast.models.parking.labels import LabeledRows
from curbcast.models.parking.nearby_fitting import fit_nearby_regression
from curbcast.models.parking.networks import NEARBY_FEATURE_NAMES
from curbcast.models.parking.options import DEFAULT_VARIANT, WINDOW_MEAN_VARIANTS, Options
from curbcast.models.parking.predictor import ParkingPredictions, decode_output, predict_with_fallback
from curbcast.models.parking.reward_fitting import RewardTrainer
from curbcast.models.parking.rewards import MEDIUM_LEVEL_INDEX, parse_rewards
from curbcast.models.parking.validation import BNR, LOG_LOSS, ParkingValidator
from curbcast.models.training.export import export_to_onnx
from curbcast.models.training.job import TrainingJob, TrainingResult
from curbcast.schemas.errors import CurbcastError

MIN_LABELS = 200
_MIN_LABELS_PER_CLASS = 10
_MIN_TRAIN_LABELS = MIN_LABELS // 4
_VALIDATION_FRACTION = 0.5
_NETWORK_HIDDEN_SIZES = (20, 10)
_EXPORT_SAMPLE_SIZE = 256


def train_model(job: TrainingJob) -> TrainingResult:
    """Train the variant that `job` names. Raises `CurbcastError` if its history has too few labels."""
    options: Options = job.options
    rewards = parse_rewards(options.rewards)
    is_default = job.variant == DEFAULT_VARIANT
    uses_statistics = job.variant not in WINDOW_MEAN_VARIANTS
    dataset = build_parking_dataset(job.scoring_events, job.context.settings, include_statistics=uses_statistics)
    label_source, full_set = _select_labels(dataset, options)
    if uses_statistics and not len(dataset.arrivals):
        raise CurbcastError(f"the variant {job.variant} needs arrivals, and none was found: give --pings and --orders")
    ts = full_set.rows.ts
    validation_start_ms = ts[int(len(ts) * (1 - _VALIDATION_FRACTION))]
    train_end_ms = validation_start_ms - FEATURE_LAG_MS
    train_set = full_set.select_rows(ts < train_end_ms)
    validation_set = full_set.select_rows(ts >= validation_start_ms)
    if len(train_set.rows) < _MIN_TRAIN_LABELS:
        raise CurbcastError(
            f"cannot train parking: {len(train_set.rows):,} labels precede the validation set, and"
            f" {_MIN_TRAIN_LABELS} are needed. Give labels that span several hours."
        )

    # The metrics come from a network that never saw the validation set. The exported network is fitted to all rows.
    validated_network: nn.Module
    final_network: nn.Module
    hidden_sizes = _NETWORK_HIDDEN_SIZES if job.variant.startswith("network") else ()
    reward_trainer = RewardTrainer(hidden_sizes=hidden_sizes, rewards=rewards, report_progress=job.report_progress)
    if uses_statistics:
        feature_names = get_variant_feature_names(job.variant)
        columns = [STATISTIC_NAMES.index(name) for name in feature_names]
        validated_network, epoch_count = reward_trainer.fit_on_statistics(train_set, validation_set, columns)
        final_network, _ = reward_trainer.fit_on_statistics(full_set, epoch_count, columns)
        validation_x = torch.from_numpy(validation_set.rows.statistics)
    else:
        feature_names = list(NEARBY_FEATURE_NAMES)
        fit_network = (
            partial(fit_nearby_regression, rewards=rewards) if is_default else reward_trainer.fit_on_window_means
        )
        validated_network = fit_network(train_set, dataset.arrivals.select_rows(dataset.arrivals.ts < train_end_ms))
        final_network = fit_network(full_set, dataset.arrivals)
        validation_x = torch.from_numpy(validation_set.rows.sums)

    with torch.no_grad():
        output = validated_network(validation_x).numpy()
    predictions = {
        "model": decode_output(output, validation_set.rows.sums),
        "fallback": predict_with_fallback(validation_set.rows.sums),
    }
    validator = ParkingValidator(validation_set, rewards)
    metrics = validator.compute_metrics(predictions)
    # A model is compared with the fallback and with other versions by the objective that it is trained for.
    metric_name = LOG_LOSS if is_default else BNR
    return TrainingResult(
        files={"model": export_to_onnx(final_network, {"x": validation_x[-_EXPORT_SAMPLE_SIZE:]})},
        feature_names=feature_names,
        parameters={
            "statistics": uses_statistics,
            "rewards": rewards.tolist(),
            "wrong_reports": options.wrong_reports,
            "extra_limit_s": options.extra_limit_s,
        },
        metric_name=metric_name,
        scores=metrics.pop(metric_name),
        higher_is_better=not is_default,
        validation_rows=validator.build_validation_rows(predictions["model"], metric_name),
        extra_metrics=metrics | _describe_training(dataset, label_source, validation_set, predictions["model"]),
    )


def get_variant_feature_names(variant: str) -> list[str]:
    """Return the bucket statistics that `variant`, one of the paper's models as published, reads."""
    prefix, _, family = variant.partition("-")
    if prefix == "only":
        return list(FEATURE_GROUPS[family])
    feature_names = list(COUNT_FEATURE_NAMES)
    for group, names in FEATURE_GROUPS.items():
        if group != family:
            feature_names += names
    return feature_names


def _select_labels(dataset: ParkingDataset, options: Options) -> tuple[str, LabeledRows]:
    reports = dataset.reports
    arrivals = dataset.arrivals
    is_slow = (arrivals.value > options.extra_limit_s).astype(np.float32)
    candidates = {
        "reports": LabeledRows(reports, limited=reports.value, label_noise_rate=options.wrong_reports),
        "extra-time": LabeledRows(arrivals, limited=is_slow, label_noise_rate=0.0),
    }
    for label_source, labeled_rows in candidates.items():
        row_count = len(labeled_rows.rows)
        limited_count = int(labeled_rows.limited.sum())
        is_sufficient = (
            row_count >= MIN_LABELS and min(limited_count, row_count - limited_count) >= _MIN_LABELS_PER_CLASS
        )
        if is_sufficient and options.labels in ("auto", label_source):
            return label_source, labeled_rows
    required = {"auto": "reports or arrivals", "reports": "reports", "extra-time": "arrivals"}[options.labels]
    raise CurbcastError(
        f"parking needs {MIN_LABELS} {required}, with {_MIN_LABELS_PER_CLASS} easy and {_MIN_LABELS_PER_CLASS} limited."
        f" There are {len(reports):,} reports ({int(reports.value.sum()):,} limited) and {len(arrivals):,} arrivals"
        f" ({int(is_slow.sum()):,} over --extra-limit-s). Arrivals come from --pings and --orders."
    )


def _describe_training(
    dataset: ParkingDataset, label_source: str, validation_set: LabeledRows, predictions: ParkingPredictions
) -> dict[str, Any]:
    row_count = len(validation_set.rows)
    metrics = {
        "labels": label_source,
        "share of medium": float((predictions.levels == MEDIUM_LEVEL_INDEX).mean()),
        "rows": {"reports": len(dataset.reports), "arrivals": len(dataset.arrivals), "validation": row_count},
    }
    if label_source == "reports":
        metrics["share of reports taken to be wrong"] = validation_set.label_noise_rate
    if dataset.inter_rater_agreement is not None:
        metrics["inter-rater agreement"] = dataset.inter_rater_agreement
    return metrics
