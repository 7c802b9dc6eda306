"""The training hyperparameters of the trip networks, as a function of the number of training rows."""

from dataclasses import dataclass, replace
from functools import partial

import torch

from curbcast.models.training.loop import TrainingConfig
from curbcast.models.trip.options import PUBLISHED_VARIANT


@dataclass(frozen=True, kw_only=True)
class _BaseHyperparameters:
    epochs: int
    learning_rate: float
    # Summed over all steps, so that a long history is regularized no more than a short one.
    total_weight_decay: float


_ENSEMBLE = _BaseHyperparameters(epochs=12, learning_rate=4e-3, total_weight_decay=1.8)
_DEEPRETA = _BaseHyperparameters(epochs=12, learning_rate=2e-3, total_weight_decay=0.5)
# Its sparse tables overfit after a few epochs.
_PUBLISHED_DEEPRETA = _BaseHyperparameters(epochs=3, learning_rate=2e-3, total_weight_decay=1.0)
# The batch size for more than each row count, largest first.
_BATCH_SIZES = {100_000: 512, 20_000: 256, 0: 64}
# A history with fewer steps in an epoch gets more epochs, up to twice as many.
_TARGET_STEPS_PER_EPOCH = 100
_MAX_ROWS_PER_EPOCH = 200_000
_MAX_WEIGHT_DECAY = 3
_MIN_EARLY_STOPPING_EPOCHS = 2
_FINE_TUNING_EPOCH_DIVISOR = 4
_FINE_TUNING_LEARNING_RATE_DIVISOR = 3


def build_training_config(row_count: int, variant: str) -> TrainingConfig:
    """Return the configuration of the network of `variant`, for `row_count` rows."""
    base = _ENSEMBLE
    if variant.startswith("deepreta"):
        base = _PUBLISHED_DEEPRETA if variant == PUBLISHED_VARIANT else _DEEPRETA
    batch_size = next(size for threshold, size in _BATCH_SIZES.items() if row_count > threshold)
    target_epochs = _TARGET_STEPS_PER_EPOCH * base.epochs * batch_size // row_count
    epochs = max(base.epochs, min(target_epochs, 2 * base.epochs))
    rows_per_epoch = min(row_count, _MAX_ROWS_PER_EPOCH)
    step_count = epochs * rows_per_epoch / batch_size
    return TrainingConfig(
        epochs=epochs,
        batch_size=batch_size,
        learning_rate=base.learning_rate,
        early_stopping_epochs=max(_MIN_EARLY_STOPPING_EPOCHS, epochs // 2),
        weight_decay=min(base.total_weight_decay / (base.learning_rate * step_count), _MAX_WEIGHT_DECAY),
        use_cosine_annealing=True,
        max_rows_per_epoch=rows_per_epoch,
        optimizer=partial(torch.optim.AdamW, fused=True),
    )


def build_fine_tuning_config(config: TrainingConfig, best_epoch: int) -> TrainingConfig:
    """Return the configuration of the final pass over all rows, after a run with `config` selected `best_epoch`."""
    return replace(
        config,
        epochs=max(1, best_epoch // _FINE_TUNING_EPOCH_DIVISOR),
        learning_rate=config.learning_rate / _FINE_TUNING_LEARNING_RATE_DIVISOR,
    )
