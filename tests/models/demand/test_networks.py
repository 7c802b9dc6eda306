import numpy as np
import pytest
import shapely
import torch

from curbcast.features.demand.zone_file import ZoneGeometry
from curbcast.models.demand.graph_convolution import Adjacency, MultiGraphConvolution
from curbcast.models.demand.graphs import build_graphs
from curbcast.models.demand.rmgc import EncoderDecoder

# Three adjacent squares in a row, and a distant fourth with the same properties as the first.
GEOMETRIES = [
    ZoneGeometry(shapely.box(x, 0, x + 1, 1), name=None, numeric_properties={"people": people})
    for x, people in ((0, 1), (1, 5), (2, 9), (8, 1))
]
DISTANT_ZONE = 3
ORIGINS = np.array([0, 1, 2, 3, 0])
DESTS = np.array([1, 1, 3, 0, 2])
PAIR_COUNT = len(ORIGINS)
TREND = np.arange(6.0)
HISTORY = np.column_stack([TREND, 3 * TREND, -TREND, np.ones(6), TREND % 2])


def to_dense_matrix(graph):
    return graph.scatter if graph.gather is None else graph.scatter @ graph.gather


@pytest.fixture
def graphs():
    return build_graphs(GEOMETRIES, ORIGINS, DESTS, HISTORY)


def test_seven_graphs_connect_the_expected_pairs(graphs):
    assert len(graphs) == 7
    is_distant = ORIGINS == DISTANT_ZONE
    is_adjacent = (abs(ORIGINS[:, None] - ORIGINS) <= 1) & (is_distant[:, None] == is_distant)
    degrees = is_adjacent.sum(axis=1)
    expected = is_adjacent / np.sqrt(np.outer(degrees, degrees))
    assert to_dense_matrix(graphs["neighbourhood of origins"]) == pytest.approx(expected)

    first_pair_weights = {name: to_dense_matrix(graph)[0] for name, graph in graphs.items()}
    assert (first_pair_weights["neighbourhood of destinations"] > 0).tolist() == [True, True, False, True, True]
    assert (first_pair_weights["correlation of demand"] > 0).tolist() == [True, True, False, False, True]
    function_weights = first_pair_weights["function of origins"]
    assert function_weights[3] > function_weights[1] > function_weights[2]
    distance_weights = first_pair_weights["distance of origins"]
    assert distance_weights[1] > distance_weights[2] > distance_weights[3]


def test_graphs_without_inputs_are_omitted():
    points = [ZoneGeometry(geometry.shape.centroid, name=None, numeric_properties={}) for geometry in GEOMETRIES[:3]]
    assert list(build_graphs([None] * 4, ORIGINS, DESTS, HISTORY)) == ["correlation of demand"]
    assert len(build_graphs([*points, None], ORIGINS, DESTS, HISTORY)) == 3


def test_factored_convolution_equals_dense_concatenation(graphs):
    layer = MultiGraphConvolution(Adjacency(list(graphs.values())), input_size=3, output_size=2)
    nodes = torch.randn(4, PAIR_COUNT, 3)
    matrices = [*map(to_dense_matrix, graphs.values()), np.eye(PAIR_COUNT)]
    concatenated = torch.cat([torch.tensor(matrix).float() @ nodes for matrix in matrices], -1)
    expected = concatenated @ layer.weights.flatten(0, 1)
    assert torch.allclose(layer(nodes.transpose(0, 1)).transpose(0, 1), expected, atol=1e-5)


@pytest.mark.parametrize("use_skip", [False, True])
def test_every_rmgc_parameter_and_graph_receives_a_gradient(graphs, use_skip):
    torch.manual_seed(0)
    network = EncoderDecoder(graphs.values(), PAIR_COUNT, input_size=4, use_lstm=True, use_skip=use_skip)
    lags = torch.rand(3, PAIR_COUNT, 4) * 9
    network(lags, lags).square().sum().backward()
    assert all(parameter.grad.any() for parameter in network.parameters())
    convolution = network.spatial_encoder[1].layers[0]
    assert convolution.weights.grad.flatten(1).any(1).tolist() == [True] * 8


def test_convolution_without_graphs_keeps_pairs_independent():
    layer = MultiGraphConvolution(Adjacency([]), input_size=3, output_size=2)
    nodes = torch.randn(PAIR_COUNT, 4, 3)
    assert torch.allclose(layer(nodes), nodes @ layer.weights[0], atol=1e-6)
