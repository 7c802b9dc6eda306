"""The default top-pair network, and the smaller network that all other pairs share.

Both predict a multiplicative correction to the fallback forecast, which is 1 before training.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import override

import torch
from torch import Tensor, nn

from curbcast.models.demand.feature_definitions import HOLIDAY_FEATURES, FeatureSelection
from curbcast.models.demand.inputs import list_shared_zone_columns
from curbcast.models.demand.top_pairs import TopPairs

HIDDEN_SIZE = 64

_SHARED_ZONE_SIZE = 32
_SHARED_PAIR_SIZE = 16
_OUTPUT_GAIN = 0.3
_MAX_LOG_FACTOR = 2.0
# Embeddings are multiplied by this, so that they train as fast as the linear layers.
_EMBEDDING_GAIN = 2.0
_HOURS_PER_DAY = 24
_DAYS_PER_WEEK = 7
_HOURS_PER_WEEK = _HOURS_PER_DAY * _DAYS_PER_WEEK


def _to_bounded_factor(output: Tensor) -> Tensor:
    return torch.exp(_MAX_LOG_FACTOR * torch.tanh(_OUTPUT_GAIN * output / _MAX_LOG_FACTOR))


def create_output_layer(input_size: int) -> nn.Linear:
    """Return a layer from `input_size` features to one output, which is 0 before training."""
    layer = nn.Linear(input_size, 1)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def _create_holiday_aware_layer(input_names: Collection[str], output_size: int) -> nn.Linear:
    """The weights of the holiday inputs start at 0, because the training data may contain no holiday."""
    layer = nn.Linear(len(input_names), output_size)
    nn.init.zeros_(layer.bias)
    for index, name in enumerate(input_names):
        if name in HOLIDAY_FEATURES:
            nn.init.zeros_(layer.weight[:, index])
    return layer


def _create_embedding(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.zeros(*shape))


class RatioNetwork(nn.Module, ABC):
    """The input layer and the output of a top-pair network. A subclass defines the layers between them.

    The input layer sums projections of the features of each pair, its two zones and the city, and their embeddings.
    """

    origins: Tensor
    dests: Tensor

    def __init__(self, top_pairs: TopPairs, selection: FeatureSelection) -> None:
        super().__init__()
        zone_count = len(top_pairs.zones)
        self.register_buffer("origins", torch.tensor(top_pairs.origins))
        self.register_buffer("dests", torch.tensor(top_pairs.dests))
        self.pair_layer = nn.Linear(len(selection.top_pair), HIDDEN_SIZE)
        # Each zone has two vectors side by side: one as an origin and one as a destination.
        self.zone_layer = nn.Linear(len(selection.zone), 2 * HIDDEN_SIZE)
        self.city_layer = _create_holiday_aware_layer(selection.city, HIDDEN_SIZE)
        self.pair_embedding = _create_embedding(len(top_pairs), HIDDEN_SIZE)
        self.zone_embedding = _create_embedding(zone_count, 2 * HIDDEN_SIZE)
        self.hour_of_day_embedding = _create_embedding(_HOURS_PER_DAY, HIDDEN_SIZE)
        self.weekday_embedding = _create_embedding(_DAYS_PER_WEEK, HIDDEN_SIZE)
        self.hour_of_week_embedding = _create_embedding(_HOURS_PER_WEEK, HIDDEN_SIZE)
        self.zone_hour_embedding = _create_embedding(_HOURS_PER_DAY, zone_count, 2 * HIDDEN_SIZE)
        self.pair_hour_bias = _create_embedding(_HOURS_PER_WEEK, len(top_pairs))

    @abstractmethod
    def compute_outputs(self, hidden: Tensor, pairs: Tensor) -> Tensor:
        """Map the input layer's `hidden` vectors and the features `pairs` to one output for each interval and pair."""

    @override
    def forward(self, pairs: Tensor, zones: Tensor, city: Tensor, hour: Tensor, base: Tensor) -> Tensor:
        """Return expected counts, intervals by pairs.

        `pairs`, `zones` and `city` are features, `hour` is the hour of the week, and `base` is the fallback forecast.
        """
        # Integer division and `embedding[index]` would export to more and slower ONNX operators than these forms.
        weekday = (hour / _HOURS_PER_DAY).long()
        hour_of_day = hour - _HOURS_PER_DAY * weekday
        zone_vectors = self.zone_layer(zones) + _EMBEDDING_GAIN * (
            self.zone_embedding + self.zone_hour_embedding.index_select(0, hour_of_day)
        )
        time_embedding = (
            self.hour_of_day_embedding.index_select(0, hour_of_day)
            + self.weekday_embedding.index_select(0, weekday)
            + self.hour_of_week_embedding.index_select(0, hour)
        )
        hidden = torch.relu(
            self.pair_layer(pairs)
            + zone_vectors[..., :HIDDEN_SIZE].index_select(1, self.origins)
            + zone_vectors[..., HIDDEN_SIZE:].index_select(1, self.dests)
            + (self.city_layer(city) + _EMBEDDING_GAIN * time_embedding)[:, None]
            + _EMBEDDING_GAIN * self.pair_embedding
        )
        outputs = self.compute_outputs(hidden, pairs)[..., 0]
        return base * _to_bounded_factor(outputs + self.pair_hour_bias.index_select(0, hour))


class RatioMlp(RatioNetwork):
    """The default variant's residual MLP. Pairs interact only through the mean of their hidden vectors."""

    def __init__(self, top_pairs: TopPairs, selection: FeatureSelection) -> None:
        super().__init__(top_pairs, selection)
        self.first_hidden_layer = nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE)
        self.second_hidden_layer = nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE)
        self.pooled_layer = nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE)
        self.output_layer = create_output_layer(HIDDEN_SIZE)

    @override
    def compute_outputs(self, hidden: Tensor, pairs: Tensor) -> Tensor:
        hidden = hidden + torch.relu(self.first_hidden_layer(hidden) + self.pooled_layer(hidden.mean(1, keepdim=True)))
        hidden = hidden + torch.relu(self.second_hidden_layer(hidden))
        outputs: Tensor = self.output_layer(hidden)
        return outputs


class RatioEnsemble(nn.Module):
    """The mean prediction of `members`."""

    def __init__(self, members: list[RatioNetwork]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)

    @override
    def forward(self, pairs: Tensor, zones: Tensor, city: Tensor, hour: Tensor, base: Tensor) -> Tensor:
        return torch.stack([member(pairs, zones, city, hour, base) for member in self.members]).mean(0)


class SharedPairNetwork(nn.Module):
    """Has no per-zone parameters, so it also serves zones that were not in the training data."""

    def __init__(self, selection: FeatureSelection) -> None:
        super().__init__()
        self.zone_layer = _create_holiday_aware_layer(list_shared_zone_columns(selection), _SHARED_ZONE_SIZE)
        self.origin_layer = nn.Linear(_SHARED_ZONE_SIZE, _SHARED_PAIR_SIZE)
        self.dest_layer = nn.Linear(_SHARED_ZONE_SIZE, _SHARED_PAIR_SIZE)
        self.pair_layer = nn.Linear(len(selection.shared_pair), _SHARED_PAIR_SIZE)
        self.output_layer = create_output_layer(_SHARED_PAIR_SIZE)

    @override
    def forward(self, pairs: Tensor, zones: Tensor, origins: Tensor, dests: Tensor) -> Tensor:
        """Return a correction factor for each row of `pairs`. `origins` and `dests` index the rows of `zones`."""
        zone_vectors = torch.relu(self.zone_layer(zones))
        hidden = (
            self.pair_layer(pairs)
            + self.origin_layer(zone_vectors).index_select(0, origins)
            + self.dest_layer(zone_vectors).index_select(0, dests)
        )
        return _to_bounded_factor(self.output_layer(torch.relu(hidden))[:, 0])
