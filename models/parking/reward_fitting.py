"""Fits the paper's parking models, which maximize the expected reward."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from curbcast.models.parking.dataset import ObservationRows
from curbcast.models.parking.labels import PRIOR_DIFFICULTY_SLOPE, LabeledRows, compute_difficulties
from curbcast.models.parking.networks import RewardNetwork, StandardizedStatistics, WindowMeans
from curbcast.models.parking.rewards import Array, compute_balanced_rewards, compute_limited_fraction
from curbcast.models.training.loop import TrainingConfig, train_network

# Without it a network converges to `medium` at once and stays there. It does not change which level is optimal.
_ENTROPY_BONUS = 0.3
# Rewards are rescaled to this largest magnitude, so that `_ENTROPY_BONUS` suits any reward matrix.
_REWARD_SCALE = 3
_REGRESSION_CONFIG = TrainingConfig(
    epochs=60,
    batch_size=32,
    learning_rate=0.003,
    early_stopping_epochs=10,
    weight_decay=0.1,
    weight_averaging_epochs=2,
    max_rows_per_epoch=4096,
)
_NETWORK_CONFIG = replace(
    _REGRESSION_CONFIG, batch_size=64, learning_rate=0.02, weight_decay=0.003, optimizer=torch.optim.Adagrad
)
# Brings the window means to about unit variance. It is common to all, so that a window with little signal stays small.
_WINDOW_MEAN_GAIN = 5.0
_WINDOW_MEAN_EPOCHS = 30
_WINDOW_MEAN_LEARNING_RATE = 0.01
# The number of arrivals that a minibatch samples for each label.
_ARRIVALS_PER_LABEL = 3

# Maps a network and the row indexes of a minibatch to its loss.
type _Loss = Callable[[RewardNetwork, Tensor], Tensor]


@dataclass(frozen=True, kw_only=True)
class RewardTrainer:
    """Fits networks of `hidden_sizes`, maximizing the expected value of `rewards`."""

    hidden_sizes: tuple[int, ...]
    rewards: Array
    report_progress: Callable[[str], None]

    def fit_on_statistics(
        self, train_set: LabeledRows, validation: LabeledRows | int, columns: list[int]
    ) -> tuple[RewardNetwork, int]:
        """Fit a network to the `columns` of the bucket statistics of `train_set`. Return it and its epoch count.

        `validation` is the rows for early stopping, or a fixed number of epochs.
        """
        encoder = StandardizedStatistics(torch.from_numpy(train_set.rows.statistics), columns)
        network = RewardNetwork(encoder, self.hidden_sizes)
        config = _NETWORK_CONFIG if self.hidden_sizes else _REGRESSION_CONFIG
        compute_loss = self._build_label_loss(train_set, train_set.rows.statistics)
        row_count = len(train_set.rows)
        if isinstance(validation, int):
            config = replace(config, epochs=validation)
            return train_network(network, row_count, compute_loss, None, config, self.report_progress)
        compute_validation_loss = self._build_label_loss(validation, validation.rows.statistics)
        validation_indexes = torch.arange(len(validation.rows))

        def validate_network(candidate: RewardNetwork) -> float:
            return float(compute_validation_loss(candidate, validation_indexes))

        return train_network(network, row_count, compute_loss, validate_network, config, self.report_progress)

    def fit_on_window_means(self, train_set: LabeledRows, arrivals: ObservationRows) -> RewardNetwork:
        """Fit a network to the window means of `train_set`, and of `arrivals` with their difficulty as a soft label."""
        encoder = WindowMeans(torch.from_numpy(np.concatenate((train_set.rows.sums, arrivals.sums))))
        network = RewardNetwork(encoder, self.hidden_sizes, input_gain=_WINDOW_MEAN_GAIN)
        config = _NETWORK_CONFIG
        if not self.hidden_sizes:
            config = replace(_REGRESSION_CONFIG, learning_rate=_WINDOW_MEAN_LEARNING_RATE)
        row_count = len(train_set.rows)
        arrival_weight = len(arrivals) / (len(arrivals) + row_count)
        compute_loss = self._build_label_loss(train_set, train_set.rows.sums, reward_weight=1 - arrival_weight)
        if len(arrivals):
            compute_loss = self._add_arrival_loss(compute_loss, train_set, arrivals, arrival_weight)
        config = replace(config, epochs=_WINDOW_MEAN_EPOCHS)
        network, _ = train_network(network, row_count, compute_loss, None, config, self.report_progress)
        return network

    def _build_label_loss(self, labeled_rows: LabeledRows, inputs: Array, reward_weight: float = 1.0) -> _Loss:
        x = torch.from_numpy(inputs)
        level_rewards = self._compute_level_rewards(labeled_rows.debiased_labels)

        def compute_loss(network: RewardNetwork, indexes: Tensor) -> Tensor:
            output = network(x[indexes])
            log_loss = labeled_rows.compute_log_loss(output[:, -1], indexes).mean()
            return log_loss - reward_weight * _compute_expected_reward(output, level_rewards[indexes])

        return compute_loss

    def _add_arrival_loss(
        self, compute_label_loss: _Loss, labeled_rows: LabeledRows, arrivals: ObservationRows, weight: float
    ) -> _Loss:
        x = torch.from_numpy(arrivals.sums)
        difficulties = compute_difficulties(arrivals)
        limited_fraction = compute_limited_fraction(labeled_rows.debiased_labels)
        soft_labels = limited_fraction + PRIOR_DIFFICULTY_SLOPE * (difficulties - difficulties.mean())
        level_rewards = self._compute_level_rewards(soft_labels)

        def compute_loss(network: RewardNetwork, indexes: Tensor) -> Tensor:
            sample = torch.randint(len(x), (_ARRIVALS_PER_LABEL * len(indexes),))
            expected_reward = _compute_expected_reward(network(x[sample]), level_rewards[sample])
            return compute_label_loss(network, indexes) - weight * expected_reward

        return compute_loss

    def _compute_level_rewards(self, limited: Array) -> Tensor:
        scaled_rewards = self.rewards / np.abs(self.rewards).max() * _REWARD_SCALE
        return torch.from_numpy(compute_balanced_rewards(limited, scaled_rewards)).float()


def _compute_expected_reward(output: Tensor, level_rewards: Tensor) -> Tensor:
    """Return the mean of `level_rewards` under the level probabilities in `output`, plus the entropy bonus."""
    level_probabilities = output[:, :-1]
    entropy_bonus = -_ENTROPY_BONUS * (level_probabilities + 1e-9).log()
    return (level_probabilities * (level_rewards + entropy_bonus)).sum(1).mean()
