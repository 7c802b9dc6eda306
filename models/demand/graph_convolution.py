"""The residual multi-graph convolution (RMGC) block, whose nodes are origin-destination pairs."""

from typing import override

import numpy as np
import torch
from torch import Tensor, nn

from curbcast.models.demand.graphs import PairGraph

BLOCK_SIZE = 128

_BOTTLENECK_SIZE = 32


class Adjacency(nn.Module):
    """The matrices of `graphs`: the stacked factors of the zone-based ones, and the dense pair-to-pair one."""

    scatter: Tensor
    gather: Tensor
    dense: Tensor | None

    def __init__(self, graphs: list[PairGraph]) -> None:
        super().__init__()
        scatters = [graph.scatter for graph in graphs if graph.gather is not None]
        gathers = [graph.gather for graph in graphs if graph.gather is not None]
        dense = next((torch.tensor(graph.scatter).float() for graph in graphs if graph.gather is None), None)
        self.graph_count = len(graphs)
        self.factored_count = len(gathers)
        self.register_buffer("dense", dense)
        if gathers:
            self.register_buffer("scatter", torch.tensor(np.hstack(scatters)).float())
            self.register_buffer("gather", torch.tensor(np.vstack(gathers)).float())


class MultiGraphConvolution(nn.Module):
    """Concatenates each graph's aggregation of the nodes and the nodes themselves, and applies one weight matrix.

    For a factored graph, the weights are applied between the gather and the scatter, where the rows are zones and
    therefore far fewer.
    """

    def __init__(self, adjacency: Adjacency, input_size: int, output_size: int) -> None:
        super().__init__()
        self.adjacency = adjacency
        matrix_count = adjacency.graph_count + 1
        bound = (matrix_count * input_size) ** -0.5
        # One matrix for each factored graph, then one for the dense graph, and the last one for the identity graph.
        self.weights = nn.Parameter(torch.empty(matrix_count, input_size, output_size).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(output_size))

    @override
    def forward(self, nodes: Tensor) -> Tensor:
        """`nodes` and the result are pairs by intervals by features."""
        adjacency = self.adjacency
        _, input_size, output_size = self.weights.shape
        pair_count = nodes.shape[0]
        output = torch.addmm(self.bias, nodes.reshape(-1, input_size), self.weights[-1]).reshape(pair_count, -1)
        if adjacency.dense is not None:
            output = torch.addmm(output, adjacency.dense, (nodes @ self.weights[-2]).reshape(pair_count, -1))
        if factored_count := adjacency.factored_count:
            zones = (adjacency.gather @ nodes.reshape(pair_count, -1)).reshape(factored_count, -1, input_size)
            zones = zones @ self.weights[:factored_count]
            output = torch.addmm(output, adjacency.scatter, zones.reshape(len(adjacency.gather), -1))
        return output.reshape(pair_count, -1, output_size)


class ResidualBlock(nn.Module):
    def __init__(self, adjacency: Adjacency, input_size: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            MultiGraphConvolution(adjacency, input_size, _BOTTLENECK_SIZE),
            nn.ReLU(),
            MultiGraphConvolution(adjacency, _BOTTLENECK_SIZE, _BOTTLENECK_SIZE),
            nn.ReLU(),
            MultiGraphConvolution(adjacency, _BOTTLENECK_SIZE, BLOCK_SIZE),
        )
        self.shortcut = nn.Identity() if input_size == BLOCK_SIZE else nn.Linear(input_size, BLOCK_SIZE)

    @override
    def forward(self, nodes: Tensor) -> Tensor:
        return torch.relu(self.layers(nodes) + self.shortcut(nodes))
