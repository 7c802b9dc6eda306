"""ST-ED-RMGC: an encoder-decoder of residual multi-graph convolutions, with an LSTM over the lags."""

from collections.abc import Iterable
from typing import override

import torch
from torch import Tensor, nn

from curbcast.models.demand.feature_definitions import FeatureSelection
from curbcast.models.demand.graph_convolution import BLOCK_SIZE, Adjacency, ResidualBlock
from curbcast.models.demand.graphs import PairGraph
from curbcast.models.demand.inputs import RMGC_LAGS
from curbcast.models.demand.networks import HIDDEN_SIZE, RatioNetwork, create_output_layer
from curbcast.models.demand.top_pairs import TopPairs

_FIRST_LSTM_SIZE = 128
_SECOND_LSTM_SIZE = 64
_SPATIAL_LATENT_SIZE = 90
_TEMPORAL_LATENT_SIZE = 30
# The features that hold `RMGC_LAGS` as log ratios to their seasonal means.
_LAG_RATIO_FEATURES = (
    "pair week 0 over usual 0",
    "pair yesterday 0 over usual 0",
    "pair last 2 over usual 2",
    "pair last 1 over usual 1",
)


class TemporalEncoder(nn.Module):
    """Two stacked LSTMs, for which each time step is one lag of all the pairs."""

    def __init__(self, pair_count: int) -> None:
        super().__init__()
        self.first_lstm = nn.LSTM(pair_count, _FIRST_LSTM_SIZE)
        self.second_lstm = nn.LSTM(_FIRST_LSTM_SIZE, _SECOND_LSTM_SIZE)
        self.projection = nn.Linear(len(RMGC_LAGS) * _SECOND_LSTM_SIZE, _TEMPORAL_LATENT_SIZE)

    @override
    def forward(self, lags: Tensor) -> Tensor:
        first_states, _ = self.first_lstm(lags.permute(2, 0, 1))
        second_states, _ = self.second_lstm(first_states)
        return torch.relu(self.projection(second_states.transpose(0, 1).flatten(1)))


class EncoderDecoder(nn.Module):
    """Encodes `pair_count` nodes of `input_size` features as one latent vector, and decodes that over `graphs`.

    With `use_skip`, the decoder also receives the spatial encoder's output for each node.
    """

    def __init__(
        self, graphs: Iterable[PairGraph], pair_count: int, input_size: int, *, use_lstm: bool, use_skip: bool
    ) -> None:
        super().__init__()
        adjacency = Adjacency(list(graphs))
        latent_size = _SPATIAL_LATENT_SIZE + (_TEMPORAL_LATENT_SIZE if use_lstm else 0)
        self.use_skip = use_skip
        self.spatial_encoder = nn.Sequential(ResidualBlock(adjacency, input_size), ResidualBlock(adjacency, BLOCK_SIZE))
        self.spatial_projection = nn.Linear(pair_count * BLOCK_SIZE, _SPATIAL_LATENT_SIZE)
        self.temporal_encoder = TemporalEncoder(pair_count) if use_lstm else None
        self.latent_to_nodes = nn.Linear(latent_size, pair_count * BLOCK_SIZE)
        self.decoder = nn.Sequential(ResidualBlock(adjacency, BLOCK_SIZE), ResidualBlock(adjacency, BLOCK_SIZE))
        # The layers around the latent vector hold most of the weights, and overfit beside a skip connection.
        self.latent_gain = pair_count**-0.5 if use_skip else 1.0

    @override
    def forward(self, nodes: Tensor, lags: Tensor) -> Tensor:
        """Return `BLOCK_SIZE` features for each of `nodes`. All three tensors are intervals by pairs by features."""
        encoded = self.spatial_encoder(nodes.transpose(0, 1).contiguous())
        latent = self.spatial_projection(encoded.transpose(0, 1).flatten(1)) * self.latent_gain
        if self.temporal_encoder is not None:
            latent = torch.cat([latent, self.temporal_encoder(lags)], dim=1)
        expanded = self.latent_to_nodes(latent * self.latent_gain).unflatten(1, (-1, BLOCK_SIZE)).transpose(0, 1)
        decoded: Tensor = self.decoder(encoded + expanded if self.use_skip else expanded.contiguous())
        return decoded.transpose(0, 1)


class StEdRmgc(RatioNetwork):
    """ST-ED-RMGC over `graphs`, with the inputs and the output of a `RatioNetwork`."""

    lag_columns: Tensor

    def __init__(
        self, top_pairs: TopPairs, selection: FeatureSelection, graphs: Iterable[PairGraph], *, use_lstm: bool = True
    ) -> None:
        super().__init__(top_pairs, selection)
        feature_names = list(selection.top_pair)
        self.register_buffer("lag_columns", torch.tensor([feature_names.index(name) for name in _LAG_RATIO_FEATURES]))
        self.encoder_decoder = EncoderDecoder(graphs, len(top_pairs), HIDDEN_SIZE, use_lstm=use_lstm, use_skip=True)
        self.output_layer = create_output_layer(BLOCK_SIZE)

    @override
    def compute_outputs(self, hidden: Tensor, pairs: Tensor) -> Tensor:
        outputs: Tensor = self.output_layer(self.encoder_decoder(hidden, pairs.index_select(2, self.lag_columns)))
        return outputs


class PublishedStEdRmgc(nn.Module):
    """ST-ED-RMGC over `graphs` as published. Each pair's lags and output are scaled by its entry in `mean_counts`."""

    scale: Tensor

    def __init__(self, graphs: Iterable[PairGraph], mean_counts: Tensor) -> None:
        super().__init__()
        self.register_buffer("scale", mean_counts + 1)
        self.encoder_decoder = EncoderDecoder(graphs, len(mean_counts), len(RMGC_LAGS), use_lstm=True, use_skip=False)
        self.output_layer = nn.Linear(BLOCK_SIZE, 1)

    @override
    def forward(self, lags: Tensor) -> Tensor:
        """Return expected counts, intervals by pairs. `lags` is intervals by pairs by `RMGC_LAGS`."""
        scaled_lags = lags / self.scale[:, None]
        outputs: Tensor = self.output_layer(self.encoder_decoder(scaled_lags, scaled_lags))[..., 0]
        return (outputs + 1) * self.scale
