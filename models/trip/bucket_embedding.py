"""DeeprETA's embedding of continuous features, through quantile buckets."""

from typing import override

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding

_BUCKET_COUNT = 32
# The largest difference expected between PyTorch's and ONNX Runtime's value of an encoded feature.
_ROUNDING_ERROR = 2e-5
# Scales the increments of a smooth table, whose sums would otherwise train faster than the other embeddings.
_INCREMENT_GAIN = 0.3
# The standard deviation of the noise that training adds to the bucket indices of a smooth table.
_INDEX_NOISE_STD = 1.5


class BucketEmbedding(nn.Module):
    """Maps (rows, features) to (rows, features, `size`).

    If `is_smooth`, adjacent buckets share their training rows: the parameters are the increments from one bucket to
    the next, and training perturbs the bucket indices.
    """

    def __init__(self, sample: Tensor, size: int, *, is_smooth: bool) -> None:
        """Fit the buckets to the quantiles of each column of `sample`."""
        super().__init__()
        row_count, feature_count = sample.shape
        self.is_smooth = is_smooth
        quantile_indices = torch.arange(1, _BUCKET_COUNT) * row_count // _BUCKET_COUNT
        # Many rows can share the value of an edge, and rounding errors must not decide their bucket.
        self.edges = sample.sort(0).values[quantile_indices].T.contiguous() + 10 * _ROUNDING_ERROR
        self.offsets = torch.arange(feature_count) * _BUCKET_COUNT
        # Adjacent buckets start with similar embeddings, so that their order need not be learned.
        ramp = torch.linspace(-1, 1, _BUCKET_COUNT)[:, None] * (1 if is_smooth else 0.5)
        self.initial_table = torch.randn(feature_count, 1, size) * ramp
        self.weight = nn.Parameter(torch.zeros_like(self.initial_table))

    @override
    def forward(self, features: Tensor) -> Tensor:
        indices = (features.unsqueeze(2) > self.edges).float().sum(2)
        learned_table: Tensor = self.weight
        if self.is_smooth:
            sums = self.weight.cumsum(1)
            learned_table = (sums - sums.mean(1, keepdim=True)) * _INCREMENT_GAIN
            if self.training:
                # The encoder maps a missing value to exactly 0, which keeps its bucket.
                noise = (torch.randn_like(features) * _INDEX_NOISE_STD).round() * (features != 0)
                indices = (indices + noise).clamp(0, _BUCKET_COUNT - 1)
        return embedding(indices.long() + self.offsets, (self.initial_table + learned_table).flatten(0, 1))

    def is_clear_of_edges(self, features: Tensor) -> Tensor:
        """Return the mask of the rows of `features` whose buckets do not depend on a runtime's rounding errors."""
        return (features.unsqueeze(2) - self.edges).abs().amin((1, 2)) > _ROUNDING_ERROR
