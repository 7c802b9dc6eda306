"""DeeprETA (Hu, Binaykiya, Frank and Cirit, 2022): embeddings, linear self-attention, a dense layer, calibration."""

from dataclasses import dataclass
from typing import override

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import elu, relu

from curbcast.models.trip.bucket_embedding import BucketEmbedding
from curbcast.models.trip.columns import select_column
from curbcast.models.trip.encoding import DAYS_PER_WEEK, MINUTES_PER_DAY, EncodedFeatures, TripFeatureEncoder
from curbcast.models.trip.geohashes import GEOHASH_KEY_COUNT

_EMBEDDING_SIZE = 8
_ATTENTION_SIZE = 4
_DENSE_WIDTH = 512
_PUBLISHED_DENSE_WIDTH = 2048
# The time slot of the week, the weekday and the request type.
_CATEGORICAL_FEATURE_COUNT = 3
# The candidate lengths of a time slot. A time slot or a geohash key is embedded only if it has this many trips.
_SLOT_MINUTES = (1, 5, 15, 60)
_MIN_ROWS_PER_SLOT = 200
_MIN_ROWS_PER_GEOHASH = 50
# The units of the predicted residual, in seconds and in log space, chosen so that the network's output is near 1.
_RESIDUAL_UNIT_S = 300.0
_LOG_RESIDUAL_UNIT = 0.3
_MAX_LOG_RESIDUAL = 2.5
# The logarithm of the initial error scale over the base estimate, and the bound of the learned change to it.
_INITIAL_LOG_SCALE = -1.5
_MAX_LOG_SCALE_CHANGE = 3
_MINUTES_PER_WEEK = DAYS_PER_WEEK * MINUTES_PER_DAY
_EPSILON = 1e-6


class LinearAttention(nn.Module):
    """Self-attention among the features, without positional encoding. The feature map elu + 1 makes it linear-time."""

    def __init__(self, width: int, attention_size: int) -> None:
        super().__init__()
        self.query = nn.Linear(width, attention_size)
        self.key = nn.Linear(width, attention_size)
        self.value = nn.Linear(width, width)

    @override
    def forward(self, features: Tensor) -> Tensor:
        """Return `features`, shaped (rows, features, width), plus the attention's output."""
        query = elu(self.query(features)) + 1
        key = elu(self.key(features)) + 1
        weighted: Tensor = query @ (key.transpose(1, 2) @ self.value(features))
        return features + weighted / (query @ key.sum(1).unsqueeze(2) + _EPSILON)


@dataclass(frozen=True, kw_only=True)
class DeeprEtaConfig:
    """The size of the geohash table, and the switches of the ablations."""

    cell_table_size: int
    # Whether each request type learns a bias.
    use_calibration: bool
    # If True, the network has the paper's sizes, features and additive output, for any amount of data.
    is_published: bool
    # 0 is Monday.
    weekend_days: list[int]


class DeeprEta(nn.Module):
    """Takes the feature matrix `x` and `cells`, the result of `GeohashIndexer.compute_embedding_indices`."""

    def __init__(self, config: DeeprEtaConfig, x: Tensor, cells: Tensor) -> None:
        """Fit the encoder, the quantile buckets and the resolution of the tables to the rows `x` and `cells`."""
        super().__init__()
        self.is_published = config.is_published
        self.encoder = TripFeatureEncoder(x, config.weekend_days)
        continuous = self._concatenate_continuous_features(x, self.encoder(x))
        type_count = len(self.encoder.request_type_codes)
        self.slot_minutes = 1 if config.is_published else select_slot_minutes(len(x))
        self.key_indices = torch.arange(GEOHASH_KEY_COUNT) if config.is_published else select_frequent_keys(cells)
        self.buckets = BucketEmbedding(continuous, _EMBEDDING_SIZE, is_smooth=not config.is_published)
        self.time_slots = _create_zero_embedding(_MINUTES_PER_WEEK // self.slot_minutes)
        self.weekdays = _create_zero_embedding(DAYS_PER_WEEK)
        self.cells = _create_zero_embedding(config.cell_table_size)
        self.types = nn.Linear(type_count, _EMBEDDING_SIZE)
        self.attention = LinearAttention(_EMBEDDING_SIZE, _ATTENTION_SIZE)
        feature_count = continuous.shape[1] + _CATEGORICAL_FEATURE_COUNT + len(self.key_indices)
        dense_width = _PUBLISHED_DENSE_WIDTH if config.is_published else _DENSE_WIDTH
        self.dense = nn.Linear(feature_count * _EMBEDDING_SIZE, dense_width)
        self.last = nn.Linear(dense_width, 2)
        self.calibration = nn.Parameter(torch.zeros(type_count, 1)) if config.use_calibration else None

    @override
    def forward(self, x: Tensor, cells: Tensor) -> Tensor:
        """Return (rows, 2): the ETA and its error scale, in seconds."""
        encoded = self.encoder(x)
        minute_of_week = select_column(x, "minute_of_week")
        embeddings = [
            self.buckets(self._concatenate_continuous_features(x, encoded)),
            self.time_slots((minute_of_week / self.slot_minutes).long()),
            self.weekdays((minute_of_week / MINUTES_PER_DAY).long()),
            self.types(encoded.request_types).unsqueeze(1),
            self.cells(cells.index_select(1, self.key_indices)).mean(2),
        ]
        hidden = relu(self.dense(self.attention(torch.cat(embeddings, 1)).flatten(1)))
        residual, log_scale_change = self.last(hidden).split(1, dim=1)
        if self.calibration is not None:
            residual = residual + encoded.request_types @ self.calibration
        if self.is_published:
            eta_s = encoded.log_base.exp() + residual * _RESIDUAL_UNIT_S
        else:
            log_residual = (residual * _LOG_RESIDUAL_UNIT).clamp(-_MAX_LOG_RESIDUAL, _MAX_LOG_RESIDUAL)
            eta_s = (encoded.log_base + log_residual).exp()
        log_scale_change = log_scale_change.clamp(-_MAX_LOG_SCALE_CHANGE, _MAX_LOG_SCALE_CHANGE)
        scale_s = (encoded.log_base + _INITIAL_LOG_SCALE + log_scale_change).exp()
        # In training, a negative ETA must keep its gradient.
        return torch.cat([eta_s if self.training else relu(eta_s), scale_s], 1)

    def compute_member_outputs(self, x: Tensor, cells: Tensor) -> Tensor:
        """Return the result of `forward` as that of an ensemble with one member."""
        return self.forward(x, cells)[None]

    def is_clear_of_bucket_edges(self, x: Tensor) -> Tensor:
        """Return the mask of the rows of `x` whose buckets do not depend on a runtime's rounding errors."""
        return self.buckets.is_clear_of_edges(self._concatenate_continuous_features(x, self.encoder(x)))

    def _concatenate_continuous_features(self, x: Tensor, encoded: EncodedFeatures) -> Tensor:
        days = select_column(x, "minute_of_week") / MINUTES_PER_DAY
        features = [encoded.numeric, encoded.current_eta, days - days.floor()]
        if not self.is_published:
            features += [encoded.get_heading_features(), encoded.compute_rotated_points()]
        return torch.cat(features, 1)


def select_slot_minutes(row_count: int) -> int:
    """Return the shortest time slot of the week that gets enough of `row_count` trips, or else the longest."""
    min_minutes = _MIN_ROWS_PER_SLOT * _MINUTES_PER_WEEK / row_count
    return next((minutes for minutes in _SLOT_MINUTES if minutes >= min_minutes), _SLOT_MINUTES[-1])


def select_frequent_keys(cells: Tensor) -> Tensor:
    """Return the indices of the geohash keys for which half of the trips in `cells` have a frequent value.

    If no key has one, the result holds the keys that come closest.
    """
    median_counts = []
    for hashes in cells.unbind(1):
        _, value_indices, value_counts = np.unique(hashes.numpy(), axis=0, return_inverse=True, return_counts=True)
        median_counts.append(np.median(value_counts[value_indices]))
    min_count = min(_MIN_ROWS_PER_GEOHASH, max(median_counts))
    return torch.tensor([index for index, count in enumerate(median_counts) if count >= min_count])


def _create_zero_embedding(size: int) -> nn.Embedding:
    """With zero initialization, an index that training never saw has no effect."""
    embedding: nn.Embedding = nn.Embedding.from_pretrained(torch.zeros(size, _EMBEDDING_SIZE), freeze=False)
    return embedding
