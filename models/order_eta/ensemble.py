"""The network of the default variant: an ensemble of small MLPs whose outputs are averaged."""

from collections.abc import Callable
from dataclasses import replace
from typing import override

import torch
from torch import Tensor, nn
from torch.nn import functional

from curbcast.models.eta.feature_batch import Array
from curbcast.models.order_eta.dataset import OrderDataset
from curbcast.models.order_eta.duration_encoding import HUBER_DELTA, LogEncoding
from curbcast.models.training.layers import StackedLinear
from curbcast.models.training.loop import TrainingConfig, train_network
from curbcast.models.training.scaler import QuantileScaler

_MEMBER_COUNT = 2
_HIDDEN_WIDTH = 64
_DROPOUT_RATE = 0.1
_TRAINING_CONFIG = TrainingConfig(
    epochs=60,
    batch_size=256,
    learning_rate=3e-3,
    early_stopping_epochs=4,
    # Without this, a short validation set such as one evening can select an underfitted network.
    min_epochs=6,
    weight_decay=0.1,
    weight_averaging_epochs=2,
    max_rows_per_epoch=50_000,
)
_SCALE_LOSS_WEIGHT = 0.03
# The bound of the log error scale, whose unit is `HUBER_DELTA`.
_MAX_LOG_SCALE = 8
# Bounds the memory of the scaler's intermediate tensors.
_INFERENCE_BATCH_SIZE = 2048


class OrderEnsemble(nn.Module):
    """Each member predicts the duration in the log space of `encoding`."""

    def __init__(self, sample: Array, encoding: LogEncoding) -> None:
        """`sample` holds training rows, to which the scaler is fitted."""
        super().__init__()
        self.encoding = encoding
        self.scaler = QuantileScaler(sample)
        # The scaler gives a score and a missing-value indicator for each feature.
        self.first = nn.Linear(2 * sample.shape[1], _MEMBER_COUNT * _HIDDEN_WIDTH)
        self.second = StackedLinear(_MEMBER_COUNT, _HIDDEN_WIDTH, _HIDDEN_WIDTH)
        self.last = StackedLinear(_MEMBER_COUNT, _HIDDEN_WIDTH, output_size=2)

    def compute_member_outputs(self, scaled: Tensor) -> Tensor:
        """Map `scaled` features to (members, rows, 2): the encoded ETA, and its log error scale."""
        hidden = functional.dropout(functional.silu(self.first(scaled)), _DROPOUT_RATE, self.training)
        hidden = hidden.reshape(-1, _MEMBER_COUNT, _HIDDEN_WIDTH).transpose(0, 1)
        outputs: Tensor = self.last(functional.silu(self.second(hidden)))
        return outputs

    def predict_seconds(self, scaled: Tensor) -> Tensor:
        """Map `scaled` features to (rows, 2): the ETA and its expected absolute error, in seconds."""
        encoded_eta, log_scale = self.compute_member_outputs(scaled).mean(0).split(1, dim=1)
        scale = log_scale.clamp(-_MAX_LOG_SCALE, _MAX_LOG_SCALE).exp() * HUBER_DELTA
        return torch.cat(self.encoding.decode_estimates(encoded_eta, scale), 1)

    @override
    def forward(self, x: Tensor) -> Tensor:
        """Apply `predict_seconds` to the unscaled feature matrix `x`."""
        return self.predict_seconds(self.scaler(x))

    def predict_eta_s(self, x: Array) -> Array:
        """Return the ETA of each row of the feature matrix `x`, which may be large."""
        with torch.no_grad():
            outputs = torch.cat([self(batch) for batch in torch.from_numpy(x).split(_INFERENCE_BATCH_SIZE)])
        eta_s, _ = outputs.unbind(1)
        return eta_s.numpy()


def fit_ensemble(
    train_set: OrderDataset,
    validation_set: OrderDataset | None,
    epochs: int,
    report_progress: Callable[[str], None],
) -> tuple[OrderEnsemble, int]:
    """Return an ensemble fitted to `train_set`, and its number of epochs.

    Training stops early on `validation_set`; if that is None, it runs all `epochs`.
    """
    encoding = LogEncoding(train_set.median_label_s, train_set.log_offset_s)
    network = OrderEnsemble(train_set.sample_features(), encoding)
    scaled = _scale_features(network, train_set.x)
    weights = torch.from_numpy(train_set.sample_weights)
    targets = encoding.encode_durations(torch.from_numpy(train_set.label_s))

    def compute_loss(network: OrderEnsemble, row_indices: Tensor) -> Tensor:
        prediction, log_scale = network.compute_member_outputs(scaled[row_indices]).unbind(2)
        errors = prediction - targets[row_indices]
        laplace_loss = errors.detach().abs() / HUBER_DELTA * (-log_scale).exp() + log_scale
        return ((encoding.compute_loss(errors) + _SCALE_LOSS_WEIGHT * laplace_loss) * weights[row_indices]).mean()

    config = replace(_TRAINING_CONFIG, epochs=epochs)
    if validation_set is None:
        return train_network(network, len(scaled), compute_loss, None, config, report_progress)
    scaled_validation = _scale_features(network, validation_set.x)

    def compute_validation_loss(network: OrderEnsemble) -> float:
        eta_s, _ = network.predict_seconds(scaled_validation).unbind(1)
        return validation_set.compute_weighted_mae_s(eta_s.numpy())

    return train_network(network, len(scaled), compute_loss, compute_validation_loss, config, report_progress)


def _scale_features(network: OrderEnsemble, x: Array) -> Tensor:
    return torch.cat([network.scaler(batch) for batch in torch.from_numpy(x).split(_INFERENCE_BATCH_SIZE)])
