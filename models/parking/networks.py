"""The parking networks. Each outputs a score for each level, followed by the probability of `limited`."""

from typing import NamedTuple, override

import torch
from torch import Tensor, nn

from curbcast.features.parking.spatial_aggregates import (
    CHANNEL_NAMES,
    MAX_DIFFICULTY,
    RECENT_WINDOWS,
    WEIGHTED_SUM_NAMES,
    WINDOW_NAMES,
)
from curbcast.models.parking.rewards import LEVELS


class _ChannelMean(NamedTuple):
    """The ratio of two channels' sums, in units of `scale`, shrunk towards the city's mean with `prior_weight`."""

    sum_channel: str
    count_channel: str
    scale: float
    prior_weight: float


_CHANNEL_MEANS = (
    _ChannelMean(sum_channel="hard", count_channel="arrivals", scale=MAX_DIFFICULTY, prior_weight=2.0),
    _ChannelMean(sum_channel="limited", count_channel="reports", scale=1, prior_weight=4.0),
)
# A recent window's mean is measured against this window's.
_REFERENCE_WINDOW = "block_hours"
NEARBY_FEATURE_NAMES = tuple(
    name for name in WEIGHTED_SUM_NAMES if name.endswith(("_arrivals", "_hard", "_reports", "_limited"))
)
_MIN_STANDARD_DEVIATION = 0.05
_MAX_STANDARD_SCORE = 4
_INITIAL_OUTPUT_SCALE = 0.1


class WindowMeans(nn.Module):
    """Maps weighted sums to each window's means less the city's or, for a recent window, the reference window's."""

    # Matrices from the weighted sums to each mean's excess over the city's mean, and to its count.
    excess: Tensor
    counts: Tensor
    prior_weights: Tensor
    # Selects, for each recent window's mean, the same mean of `_REFERENCE_WINDOW`.
    references: Tensor

    def __init__(self, sums: Tensor) -> None:
        """The training rows `sums` give the city's means."""
        super().__init__()
        channel_totals = sums.double().reshape(-1, len(CHANNEL_NAMES)).sum(0).tolist()
        totals = dict(zip(CHANNEL_NAMES, channel_totals, strict=True))
        columns = [(window, mean) for window in WINDOW_NAMES for mean in _CHANNEL_MEANS]
        excess = torch.zeros(len(WEIGHTED_SUM_NAMES), len(columns))
        counts = torch.zeros(len(WEIGHTED_SUM_NAMES), len(columns))
        references = torch.zeros(len(columns), len(columns))
        for column, (window, mean) in enumerate(columns):
            sum_row = WEIGHTED_SUM_NAMES.index(f"{window}_{mean.sum_channel}")
            count_row = WEIGHTED_SUM_NAMES.index(f"{window}_{mean.count_channel}")
            city_mean = totals[mean.sum_channel] / mean.scale / max(totals[mean.count_channel], 1e-9)
            excess[sum_row, column] = 1 / mean.scale
            excess[count_row, column] = -city_mean
            counts[count_row, column] = 1
            if window in RECENT_WINDOWS:
                references[columns.index((_REFERENCE_WINDOW, mean)), column] = 1
        self.output_size = len(columns)
        self.register_buffer("references", references)
        self.register_buffer("excess", excess)
        self.register_buffer("counts", counts)
        self.register_buffer("prior_weights", torch.tensor([mean.prior_weight for _, mean in columns]))

    @override
    def forward(self, sums: Tensor) -> Tensor:
        counts = sums @ self.counts
        excess = sums @ self.excess / (counts + self.prior_weights)
        return excess - excess @ self.references * counts / (counts + self.prior_weights)


class StandardizedStatistics(nn.Module):
    """Maps the bucket statistics to standard scores of some of their logarithms, or to zeros without any arrival."""

    columns: Tensor
    center: Tensor
    scale: Tensor

    def __init__(self, statistics: Tensor, columns: list[int]) -> None:
        """The training rows `statistics` standardize the `columns`."""
        super().__init__()
        self.output_size = len(columns)
        self.register_buffer("columns", torch.tensor(columns))
        # Rows with no arrival nearby are all zeros, and would distort the scale.
        observed_rows = statistics[statistics.any(1)]
        scaling_rows = observed_rows if len(observed_rows) > 1 else statistics
        x = _compute_signed_log(scaling_rows[:, columns])
        self.register_buffer("center", x.mean(0))
        self.register_buffer("scale", x.std(0).clamp(min=_MIN_STANDARD_DEVIATION))

    @override
    def forward(self, statistics: Tensor) -> Tensor:
        x = (_compute_signed_log(statistics[:, self.columns]) - self.center) / self.scale
        has_arrivals = statistics.abs().sum(1, keepdim=True).sign()
        return x.clamp(-_MAX_STANDARD_SCORE, _MAX_STANDARD_SCORE) * has_arrivals


class NearbyRegression(nn.Module):
    """Logistic regression on each window's means. A level's score is its expected, class-balanced reward."""

    # By label, then by level.
    rewards: Tensor

    def __init__(self, sums: Tensor, rewards: Tensor, limited_fraction: float) -> None:
        """The training rows `sums` give the city's means. `limited_fraction` balances the classes of `rewards`."""
        super().__init__()
        self.window_means = WindowMeans(sums)
        class_fractions = torch.tensor([1 - limited_fraction, limited_fraction])
        self.register_buffer("rewards", (rewards / class_fractions).T / 2)
        self.linear = nn.Linear(self.window_means.output_size, 1)

    @override
    def forward(self, sums: Tensor) -> Tensor:
        p_limited = self.linear(self.window_means(sums)).sigmoid()
        easy_rewards = self.rewards[0]
        limited_rewards = self.rewards[1]
        return torch.cat((easy_rewards + p_limited * (limited_rewards - easy_rewards), p_limited), dim=1)


class RewardNetwork(nn.Module):
    """The paper's multiclass regression or ReLU network."""

    def __init__(
        self, encoder: WindowMeans | StandardizedStatistics, hidden_sizes: tuple[int, ...], input_gain: float = 1.0
    ) -> None:
        """The first layer receives `encoder`'s output times `input_gain`. Without `hidden_sizes` it is the only one."""
        super().__init__()
        self.encoder = encoder
        self.input_gain = input_gain
        layers: list[nn.Module] = []
        input_size = encoder.output_size
        for hidden_size in hidden_sizes:
            layers += [nn.Linear(input_size, hidden_size), nn.ReLU()]
            input_size = hidden_size
        output_layer = nn.Linear(input_size, len(LEVELS) + 1)
        with torch.no_grad():
            output_layer.weight.mul_(_INITIAL_OUTPUT_SCALE)
            output_layer.bias.zero_()
        self.layers = nn.Sequential(*layers, output_layer)

    @override
    def forward(self, x: Tensor) -> Tensor:
        logits = self.layers(self.encoder(x) * self.input_gain)
        return torch.cat((logits[:, : len(LEVELS)].softmax(1), logits[:, len(LEVELS) :].sigmoid()), dim=1)


def _compute_signed_log(x: Tensor) -> Tensor:
    return x.sign() * (x.abs() + 1).log()
