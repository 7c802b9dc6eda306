"""Fits, evaluates and exports MSTN4PAT, with minibatches bucketed by their number of waiting orders."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from curbcast.models.eta.feature_batch import Array
from curbcast.models.order_eta.dataset import OrderDataset
from curbcast.models.order_eta.duration_encoding import DurationEncoding, LinearEncoding, LogEncoding
from curbcast.models.order_eta.mstn4pat import Mstn4pat, Mstn4patConfig, split_presence_flag
from curbcast.models.training.export import export_to_onnx
from curbcast.models.training.loop import TrainingConfig, train_network

_PUBLISHED_TRAINING_CONFIG = TrainingConfig(
    epochs=60,
    batch_size=128,
    learning_rate=1e-3,
    early_stopping_epochs=10,
    max_rows_per_epoch=12_000,
    optimizer=partial(torch.optim.Adam, fused=True),
)
_TRAINING_CONFIG = replace(
    _PUBLISHED_TRAINING_CONFIG,
    early_stopping_epochs=3,
    weight_decay=0.1,
    weight_averaging_epochs=2,
    optimizer=partial(torch.optim.AdamW, fused=True),
)
_TRAINING_BUCKET_SIZE = 96
_INFERENCE_BUCKET_SIZE = 512


class Mstn4patInputs:
    """A dataset's unmasked features and waiting orders, as tensors."""

    def __init__(self, dataset: OrderDataset) -> None:
        features = dataset.dataset.features
        self.x = torch.from_numpy(features.x)
        self.waiting = torch.from_numpy(features.extra_inputs["waiting"])
        is_present, _ = split_presence_flag(self.waiting)
        self._lengths = is_present.sum(1).clamp(min=1)

    def split_by_length(self, row_indices: Tensor, bucket_size: int) -> Iterator[tuple[Tensor, int]]:
        """Yield `row_indices` in buckets of similar length, each with its largest number of waiting orders.

        Most rows have few waiting orders, so computing the padding would otherwise take most of the time.
        """
        for bucket in row_indices[self._lengths[row_indices].argsort(stable=True)].split(bucket_size):
            yield bucket, int(self._lengths[bucket[-1]])

    def predict_eta_s(self, network: Mstn4pat) -> Array:
        """Return the ETA that `network` predicts for each row."""
        eta_s = torch.empty(len(self.x))
        with torch.no_grad():
            for bucket, length in self.split_by_length(torch.arange(len(self.x)), _INFERENCE_BUCKET_SIZE):
                eta_s[bucket], _ = network(self.x[bucket], self.waiting[bucket, :length]).unbind(1)
        return eta_s.numpy()

    def export_network(self, network: Mstn4pat, row_count: int) -> bytes:
        """Return `network` as an ONNX file, checked for parity on the last `row_count` rows."""
        example_inputs = {"x": self.x[-row_count:], "waiting": self.waiting[-row_count:]}
        return export_to_onnx(network, example_inputs, dynamic_axes={"waiting": [0, 1]})


def fit_mstn4pat(
    config: Mstn4patConfig,
    train_set: OrderDataset,
    validation_set: OrderDataset | None,
    epochs: int,
    report_progress: Callable[[str], None],
) -> tuple[Mstn4pat, int]:
    """Return a network fitted to `train_set`, and its number of epochs.

    Training stops early on `validation_set`; if that is None, it runs all `epochs`.
    """
    inputs = Mstn4patInputs(train_set)
    label_s = torch.from_numpy(train_set.label_s)
    waiting_labels_s = torch.from_numpy(train_set.compute_waiting_labels_s())
    weights = torch.from_numpy(train_set.sample_weights)

    def compute_loss(network: Mstn4pat, row_indices: Tensor) -> Tensor:
        total = torch.zeros(())
        for bucket, length in inputs.split_by_length(row_indices, _TRAINING_BUCKET_SIZE):
            losses = network.compute_loss(
                inputs.x[bucket], inputs.waiting[bucket, :length], label_s[bucket], waiting_labels_s[bucket, :length]
            )
            total = total + (losses * weights[bucket]).sum()
        return total / len(row_indices)

    encoding: DurationEncoding = LogEncoding(train_set.median_label_s, train_set.log_offset_s)
    training_config = replace(_TRAINING_CONFIG, epochs=epochs)
    if config.is_published:
        encoding = LinearEncoding(train_set.median_label_s)
        training_config = replace(_PUBLISHED_TRAINING_CONFIG, epochs=epochs)
    network = Mstn4pat(config, inputs.x.numpy(), inputs.waiting.numpy(), encoding)
    if validation_set is None:
        return train_network(network, len(label_s), compute_loss, None, training_config, report_progress)
    validation_inputs = Mstn4patInputs(validation_set)

    def compute_validation_loss(network: Mstn4pat) -> float:
        return validation_set.compute_weighted_mae_s(validation_inputs.predict_eta_s(network))

    return train_network(network, len(label_s), compute_loss, compute_validation_loss, training_config, report_progress)
