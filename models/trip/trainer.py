"""Trains the trip model: with early stopping and scoring on a validation set, then briefly on all rows."""

from dataclasses import dataclass
from functools import partial
from typing import NotRequired, TypedDict

import torch
from torch import Tensor

from curbcast.models.eta.feature_batch import Array
from curbcast.models.evaluation.metrics import compute_error_percentile, compute_mae
from curbcast.models.training.dataset import Dataset, build_dataset
from curbcast.models.training.export import export_to_onnx
from curbcast.models.training.job import TrainingJob, TrainingResult
from curbcast.models.training.loop import train_network
from curbcast.models.training.trees import trees_to_onnx
from curbcast.models.trip.augmentation import augment_batch
from curbcast.models.trip.blend import ETA_COLUMN, TREE_INPUT_COLUMNS, compute_blended_eta_s
from curbcast.models.trip.boosting import TREE_BLEND_WEIGHT, fit_trees
from curbcast.models.trip.deepreta import DeeprEta, DeeprEtaConfig
from curbcast.models.trip.ensemble import TripEnsemble
from curbcast.models.trip.geohashes import GeohashIndexer, build_geohash_vocabulary
from curbcast.models.trip.hyperparameters import build_fine_tuning_config, build_training_config
from curbcast.models.trip.losses import compute_asymmetric_huber_loss, compute_scale_loss
from curbcast.models.trip.options import PUBLISHED_VARIANT, Options
from curbcast.schemas.errors import CurbcastError

MIN_TRIPS = 200

# A longer trip is a forgotten meter or a wrong clock. It is scored like any other, but no model should learn from it.
_MAX_DURATION_OVER_MEDIAN = 30
_VALIDATION_FRACTION = 0.12
_HASHED_TABLE_SIZE = 2**15
_HASH_SEED_COUNT = 3
_MAX_VOCABULARY_SIZE = 100_000
# Bounds the time and memory of fitting the encoder and the quantile buckets.
_MAX_ENCODER_ROWS = 400_000
_INFERENCE_BATCH_SIZE = 4096
_PARITY_CHECK_ROW_COUNT = 256
_SYMMETRIC_OMEGA = 0.5
_SCALE_LOSS_WEIGHT = 0.02
# The ETA loss is divided by this, so that it is near 1.
_LOSS_UNIT_S = 500
# Above this `huber_delta` most errors are in the quadratic range, so the loss is normalized no further.
_MAX_NORMALIZING_DELTA_S = 300
# The sample weight is 1 at this fallback ETA, and is constant outside the bounds.
_REFERENCE_DURATION_S = 600
_WEIGHTED_DURATION_BOUNDS_S = (120, 3600)

type TripNetwork = TripEnsemble | DeeprEta


class _GeohashParameters(TypedDict):
    """The arguments of `GeohashIndexer`, as `model.json` stores them."""

    size: int
    seeds: int
    vocabulary: NotRequired[list[str]]


@dataclass(frozen=True, kw_only=True)
class _TensorDataset:
    x: Tensor
    # The network's inputs after `x`, by ONNX input name: `cells` for DeeprETA, and none for the ensemble.
    extra_inputs: dict[str, Tensor]
    label_s: Tensor
    weights: Tensor

    def select_rows(self, index: Tensor | slice) -> _TensorDataset:
        return _TensorDataset(
            x=self.x[index],
            extra_inputs={name: values[index] for name, values in self.extra_inputs.items()},
            label_s=self.label_s[index],
            weights=self.weights[index],
        )

    def compute_outputs(self, network: TripNetwork) -> Array:
        inputs = (self.x, *self.extra_inputs.values())
        batches = zip(*(values.split(_INFERENCE_BATCH_SIZE) for values in inputs), strict=True)
        with torch.no_grad():
            return torch.cat([network(*batch) for batch in batches]).numpy()


def train_model(job: TrainingJob) -> TrainingResult:
    """Train the variant `job.variant`. Raise `CurbcastError` if the history has too few completed trips."""
    dataset = build_dataset(job).remove_outliers(_MAX_DURATION_OVER_MEDIAN)
    train_set, validation_set = dataset.split_by_time(_VALIDATION_FRACTION)
    if len(dataset) < MIN_TRIPS or len(train_set) < MIN_TRIPS // 2:
        raise CurbcastError(
            f"trip-eta needs at least {MIN_TRIPS} completed trips with coordinates, {MIN_TRIPS // 2} of them completed "
            f"before the validation period (the last {_VALIDATION_FRACTION:.0%} of the requests); "
            f"the history has {len(dataset)}, with {len(train_set)} completed before it"
        )
    geohash_parameters = _build_geohash_parameters(job.variant, train_set)
    train_rows = _convert_dataset(train_set, job.variant, geohash_parameters)
    validation_rows = _convert_dataset(validation_set, job.variant, geohash_parameters)

    def compute_validation_loss(eta_s: Array) -> float:
        return float(_compute_eta_loss(torch.tensor(eta_s).float(), validation_rows.label_s, job.options).mean())

    config = build_training_config(len(train_set), job.variant)
    network, epochs = train_network(
        _create_network(job, train_rows, geohash_parameters),
        len(train_set),
        loss=partial(_compute_training_loss, train_rows, job.options),
        validate=lambda network: compute_validation_loss(validation_rows.compute_outputs(network)[:, ETA_COLUMN]),
        config=config,
        progress=job.report_progress,
    )
    outputs = validation_rows.compute_outputs(network)
    network_eta_s = outputs[:, ETA_COLUMN]
    eta_s = network_eta_s
    blend_weight = 0.0
    # The trees predict the median, so they would counteract an asymmetric loss.
    if job.variant == "blend" and job.options.huber_omega == _SYMMETRIC_OMEGA:
        job.report_progress("fitting trees")
        trees = fit_trees(network.encoder, train_rows.x, train_rows.label_s, job.seed)
        blended_eta_s = compute_blended_eta_s(outputs, trees.predict, TREE_BLEND_WEIGHT)
        if compute_validation_loss(blended_eta_s) < compute_validation_loss(network_eta_s):
            eta_s = blended_eta_s
            blend_weight = TREE_BLEND_WEIGHT

    all_rows = _convert_dataset(dataset, job.variant, geohash_parameters)
    network, _ = train_network(
        network,
        len(dataset),
        loss=partial(_compute_training_loss, all_rows, job.options),
        validate=None,
        config=build_fine_tuning_config(config, epochs),
        progress=job.report_progress,
    )
    files = {"model": _export_network(network, validation_rows)}
    if blend_weight:
        trees = fit_trees(network.encoder, all_rows.x, all_rows.label_s, job.seed)
        files["trees"] = trees_to_onnx(trees, outputs[:_INFERENCE_BATCH_SIZE, TREE_INPUT_COLUMNS])
    return TrainingResult(
        files=files,
        feature_names=list(job.task.feature_names),
        parameters={"routed": network.encoder.has_route_eta, "cells": geohash_parameters, "trees_share": blend_weight},
        metric_name="MAE (s)",
        scores=validation_set.compute_mae_scores(eta_s),
        validation_rows=validation_set.build_validation_rows(eta_s, job.task),
        extra_metrics={
            "trips": len(dataset),
            "epochs": epochs,
            "MAE without trees (s)": compute_mae(network_eta_s, validation_set.label_s),
            "p50 error (s)": compute_error_percentile(eta_s, validation_set.label_s, 50),
            "p95 error (s)": compute_error_percentile(eta_s, validation_set.label_s, 95),
        },
    )


def _build_geohash_parameters(variant: str, train_set: Dataset) -> _GeohashParameters | None:
    if not variant.startswith("deepreta"):
        return None
    if variant == "deepreta-exact-cells":
        vocabulary = build_geohash_vocabulary(train_set.features.x, _MAX_VOCABULARY_SIZE)
        return {"size": len(vocabulary) + 1, "seeds": 1, "vocabulary": vocabulary}
    return {"size": _HASHED_TABLE_SIZE, "seeds": _HASH_SEED_COUNT}


def _convert_dataset(dataset: Dataset, variant: str, geohash_parameters: _GeohashParameters | None) -> _TensorDataset:
    features = dataset.features
    extra_inputs = {}
    if geohash_parameters:
        indexer = GeohashIndexer(**geohash_parameters)
        extra_inputs["cells"] = torch.from_numpy(indexer.compute_embedding_indices(features.x))
    if variant == PUBLISHED_VARIANT:
        weights = torch.ones(len(dataset))
    else:
        # Long trips have the noisiest labels. A weight that depends only on features preserves the conditional median.
        duration_s = torch.from_numpy(features.fallback_s).clamp(*_WEIGHTED_DURATION_BOUNDS_S)
        weights = (_REFERENCE_DURATION_S / duration_s).sqrt()
    return _TensorDataset(
        x=torch.from_numpy(features.x),
        extra_inputs=extra_inputs,
        label_s=torch.from_numpy(dataset.label_s),
        weights=weights,
    )


def _create_network(
    job: TrainingJob, rows: _TensorDataset, geohash_parameters: _GeohashParameters | None
) -> TripNetwork:
    variant = job.variant
    weekend_days = job.context.calendar.list_weekend_days(job.context.watermark_ms)
    sample = rows.select_rows(torch.randperm(len(rows.x))[:_MAX_ENCODER_ROWS])
    if geohash_parameters:
        config = DeeprEtaConfig(
            cell_table_size=geohash_parameters["size"],
            use_calibration=variant != "deepreta-no-calibration",
            is_published=variant == PUBLISHED_VARIANT,
            weekend_days=weekend_days,
        )
        return DeeprEta(config, sample.x, **sample.extra_inputs)
    return TripEnsemble(sample.x, sample.label_s, weekend_days)


def _export_network(network: TripNetwork, rows: _TensorDataset) -> bytes:
    sample = rows.select_rows(slice(_PARITY_CHECK_ROW_COUNT))
    if isinstance(network, DeeprEta):
        sample = sample.select_rows(network.is_clear_of_bucket_edges(sample.x))
    return export_to_onnx(network, {"x": sample.x, **sample.extra_inputs})


def _compute_eta_loss(eta_s: Tensor, label_s: Tensor, options: Options) -> Tensor:
    """Return the asymmetric Huber loss, normalized to be near the absolute error in seconds for any `options`."""
    loss = compute_asymmetric_huber_loss(eta_s, label_s, options.huber_delta, options.huber_omega)
    return loss * 2 / min(options.huber_delta, _MAX_NORMALIZING_DELTA_S)


def _compute_training_loss(rows: _TensorDataset, options: Options, network: TripNetwork, row_indices: Tensor) -> Tensor:
    batch = rows.select_rows(row_indices)
    x, label_s = augment_batch(batch.x, batch.label_s)
    eta_s, scale_s = network.compute_member_outputs(x, **batch.extra_inputs).unbind(2)
    eta_loss = _compute_eta_loss(eta_s, label_s, options) * batch.weights / _LOSS_UNIT_S
    return (eta_loss + _SCALE_LOSS_WEIGHT * compute_scale_loss(scale_s, eta_s - label_s)).mean()
