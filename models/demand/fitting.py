"""The losses and training configurations of the demand networks."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from curbcast.features.demand.od_matrix import Array
from curbcast.models.demand.networks import RatioNetwork, SharedPairNetwork
from curbcast.models.demand.rmgc import PublishedStEdRmgc, StEdRmgc
from curbcast.models.evaluation.metrics import compute_rmse
from curbcast.models.training.loop import TrainingConfig, train_network

RATIO_NETWORK_INPUTS = ("pairs", "zones", "city", "hour", "base")
PUBLISHED_RMGC_INPUTS = ("lags",)
_BLEND_WEIGHT_CANDIDATES = (1.0, 0.9, 0.75, 0.5, 0.25, 0.1)
# Above this deviance the loss grows only as its square root, so that unpredictable shocks such as storms do not
# dominate the fit.
_ROBUST_DEVIANCE_SCALE = 4.0
# Added to a pair's forecast in its loss weight, so that small pairs keep some weight.
_LOSS_WEIGHT_OFFSET = 5
_INTERVAL_BATCH_SIZE = 32
_PAIR_BATCH_SIZE = 8192
_EPSILON = 1e-6
_FUSED_ADAMW = partial(torch.optim.AdamW, fused=True)

type Tensors = dict[str, Tensor]
type ProgressCallback = Callable[[str], None]


def to_tensors(arrays: Mapping[str, Array]) -> Tensors:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def choose_blend_weight(predictions: Tensor, validation_set: Tensors) -> float:
    """Return the weight of `predictions` against the fallback with the lowest RMSE on `validation_set`.

    It is typically below 1 when the history is short.
    """

    def compute_blend_rmse(weight: float) -> float:
        return _compute_dataset_rmse(torch.lerp(validation_set["base"], predictions, weight), validation_set)

    return min(_BLEND_WEIGHT_CANDIDATES, key=compute_blend_rmse)


@torch.no_grad()
def predict_top_pairs(network: nn.Module, dataset: Tensors, input_names: tuple[str, ...]) -> Tensor:
    """Run `network` on the tensors `input_names` of `dataset`, in batches."""
    batches = zip(*(dataset[name].split(_INTERVAL_BATCH_SIZE) for name in input_names), strict=True)
    return torch.cat([network(*batch) for batch in batches])


@torch.no_grad()
def predict_shared_pairs(network: SharedPairNetwork, dataset: Tensors) -> Tensor:
    """Return the counts that `network` expects for all the rows of `dataset`."""
    batches = torch.arange(len(dataset["labels"])).split(_PAIR_BATCH_SIZE)
    return torch.cat([_predict_shared_rows(network, dataset, rows) for rows in batches])


def fit_ratio_network(
    network: RatioNetwork, train_set: Tensors, validation_set: Tensors, report_progress: ProgressCallback
) -> tuple[RatioNetwork, TrainingConfig]:
    """Fit `network` to `train_set` with early stopping on `validation_set`.

    Return the best epoch's network, and a configuration that ends at that epoch, for `refit_ratio_network`.
    """

    def compute_validation_rmse(candidate: RatioNetwork) -> float:
        return _compute_dataset_rmse(predict_top_pairs(candidate, validation_set, RATIO_NETWORK_INPUTS), validation_set)

    row_count = len(train_set["labels"])
    config = _build_ratio_config(network, row_count)
    compute_loss = _create_ratio_loss(train_set)
    network, best_epoch = train_network(
        network, row_count, compute_loss, compute_validation_rmse, config, report_progress
    )
    return network, replace(config, epochs=best_epoch)


def refit_ratio_network(
    network: RatioNetwork, dataset: Tensors, config: TrainingConfig, report_progress: ProgressCallback
) -> RatioNetwork:
    """Fit `network` to `dataset` for all the epochs of `config`, without validation."""
    compute_loss = _create_ratio_loss(dataset)
    network, _ = train_network(network, len(dataset["labels"]), compute_loss, None, config, report_progress)
    return network


def fit_published_rmgc(
    network: PublishedStEdRmgc, train_set: Tensors, validation_set: Tensors, report_progress: ProgressCallback
) -> PublishedStEdRmgc:
    """Fit `network` to `train_set` by squared error, with early stopping on `validation_set`."""
    labels = train_set["labels"]
    row_count, pair_count = labels.shape
    label_variance = labels.var().clamp(min=_EPSILON)

    def compute_loss(candidate: PublishedStEdRmgc, rows: Tensor) -> Tensor:
        predictions: Tensor = candidate(train_set["lags"][rows])
        return (predictions - labels[rows]).square().mean() / label_variance

    def compute_validation_rmse(candidate: PublishedStEdRmgc) -> float:
        predictions = predict_top_pairs(candidate, validation_set, PUBLISHED_RMGC_INPUTS)
        return _compute_dataset_rmse(predictions.clamp(min=0), validation_set)

    config = TrainingConfig(
        epochs=200,
        batch_size=32,
        learning_rate=3e-4,
        early_stopping_epochs=5,
        max_rows_per_epoch=320_000 // pair_count,
        optimizer=_FUSED_ADAMW,
    )
    network, _ = train_network(network, row_count, compute_loss, compute_validation_rmse, config, report_progress)
    return network


def fit_shared_network(
    network: SharedPairNetwork, train_set: Tensors, validation_set: Tensors, report_progress: ProgressCallback
) -> SharedPairNetwork:
    """Fit `network` to `train_set` by Poisson deviance, with early stopping on `validation_set`."""

    def compute_loss(candidate: SharedPairNetwork, rows: Tensor) -> Tensor:
        return _compute_deviance(_predict_shared_rows(candidate, train_set, rows), train_set["labels"][rows]).mean()

    def compute_validation_loss(candidate: SharedPairNetwork) -> float:
        predictions = predict_shared_pairs(candidate, validation_set)
        return float(_compute_deviance(predictions, validation_set["labels"]).mean())

    row_count = len(train_set["labels"])
    config = TrainingConfig(
        epochs=8,
        batch_size=min(512, max(64, row_count // 200)),
        learning_rate=5e-3,
        early_stopping_epochs=3,
        weight_decay=0.05,
        use_cosine_annealing=True,
        weight_averaging_epochs=0.5,
        optimizer=_FUSED_ADAMW,
    )
    network, _ = train_network(network, row_count, compute_loss, compute_validation_loss, config, report_progress)
    return network


def _build_ratio_config(network: RatioNetwork, row_count: int) -> TrainingConfig:
    """An epoch of ST-ED-RMGC takes ten times as long as the MLP's, so it gets fewer epochs and larger batches."""
    is_rmgc = isinstance(network, StEdRmgc)
    epochs = min(24, max(4 if is_rmgc else 8, 20_000 // row_count))
    return TrainingConfig(
        epochs=epochs,
        batch_size=16 if is_rmgc else 8,
        learning_rate=1.5e-3,
        early_stopping_epochs=epochs // 2,
        weight_decay=0.1,
        use_cosine_annealing=True,
        weight_averaging_epochs=0.0 if is_rmgc else 0.5,
        max_rows_per_epoch=8000,
        optimizer=_FUSED_ADAMW,
    )


def _create_ratio_loss(dataset: Tensors) -> Callable[[RatioNetwork, Tensor], Tensor]:
    # Large pairs dominate RMSE, and deviance alone would underweight them.
    weights = (dataset["base"] + _LOSS_WEIGHT_OFFSET).sqrt() * (dataset["base"] > 0)
    weights /= weights.mean().clamp(min=_EPSILON)

    def compute_loss(network: RatioNetwork, rows: Tensor) -> Tensor:
        predictions = network(*(dataset[name][rows] for name in RATIO_NETWORK_INPUTS))
        deviance = _compute_deviance(predictions, dataset["labels"][rows])
        return (weights[rows] * 2 * _ROBUST_DEVIANCE_SCALE * (1 + deviance / _ROBUST_DEVIANCE_SCALE).sqrt()).mean()

    return compute_loss


def _predict_shared_rows(network: SharedPairNetwork, dataset: Tensors, rows: Tensor) -> Tensor:
    """Pass `network` only the zone rows that `rows` refer to: their origins, then their destinations."""
    zones = dataset["zones"][torch.cat([dataset["origins"][rows], dataset["dests"][rows]])]
    origins = torch.arange(len(rows))
    factors: Tensor = network(pairs=dataset["pairs"][rows], zones=zones, origins=origins, dests=origins + len(rows))
    return dataset["base"][rows] * factors


def _compute_deviance(predictions: Tensor, labels: Tensor) -> Tensor:
    """Return half the Poisson deviance of each prediction."""
    return predictions - labels + torch.xlogy(labels, labels) - labels * predictions.clamp(min=_EPSILON).log()


def _compute_dataset_rmse(predictions: Tensor, dataset: Tensors) -> float:
    return compute_rmse(predictions.numpy().ravel(), dataset["labels"].numpy().ravel())
