"""Fits the default parking model by penalized maximum likelihood."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from curbcast.models.parking.dataset import ObservationRows
from curbcast.models.parking.labels import PRIOR_DIFFICULTY_SLOPE, LabeledRows, compute_difficulties
from curbcast.models.parking.networks import NearbyRegression
from curbcast.models.parking.rewards import Array, compute_limited_fraction

# L2 penalties of the nearby regression. Its weights are a multiple (the slope) of the weights that predict arrivals'
# difficulty, plus a residual.
_ARRIVAL_WEIGHT_PENALTY = 1.0
_RESIDUAL_WEIGHT_PENALTY = 2.0
_SLOPE_PENALTY = 1.0


def fit_nearby_regression(train_set: LabeledRows, arrivals: ObservationRows, rewards: Array) -> NearbyRegression:
    """Fit the default model, whose levels maximize the expected value of `rewards`.

    `arrivals` are graded and outnumber reports, so they determine most of the weights. The labels of `train_set` scale
    and correct those weights.
    """
    sums = torch.from_numpy(train_set.rows.sums)
    arrival_sums = torch.from_numpy(arrivals.sums)
    network = NearbyRegression(
        sums=torch.cat((sums, arrival_sums)),
        rewards=torch.tensor(rewards).float(),
        limited_fraction=compute_limited_fraction(train_set.debiased_labels),
    )
    x = network.window_means(sums).double()
    arrival_x = network.window_means(arrival_sums).double()
    arrival_targets = torch.from_numpy(compute_difficulties(arrivals))

    arrival_weights = torch.zeros(x.shape[1], dtype=x.dtype, requires_grad=True)
    residual_weights = torch.zeros(x.shape[1], dtype=x.dtype, requires_grad=True)
    arrival_bias = torch.zeros((), dtype=x.dtype, requires_grad=True)
    bias = torch.zeros((), dtype=x.dtype, requires_grad=True)
    slope_offset = torch.zeros((), dtype=x.dtype, requires_grad=True)
    parameters = [arrival_weights, residual_weights, arrival_bias, bias, slope_offset]
    optimizer = torch.optim.LBFGS(parameters, max_iter=200, line_search_fn="strong_wolfe")

    def compute_weights() -> Tensor:
        return (PRIOR_DIFFICULTY_SLOPE + slope_offset) * arrival_weights + residual_weights

    def backpropagate_loss() -> Tensor:
        optimizer.zero_grad()
        arrival_logits = arrival_x @ arrival_weights + arrival_bias
        loss = (
            binary_cross_entropy_with_logits(arrival_logits, arrival_targets, reduction="sum")
            + train_set.compute_log_loss((x @ compute_weights() + bias).sigmoid()).sum()
            + _ARRIVAL_WEIGHT_PENALTY * arrival_weights.square().sum()
            + _RESIDUAL_WEIGHT_PENALTY * residual_weights.square().sum()
            + _SLOPE_PENALTY * slope_offset.square()
        ) / (len(x) + len(arrival_x))
        loss.backward()
        return loss

    optimizer.step(backpropagate_loss)
    with torch.no_grad():
        network.linear.weight.copy_(compute_weights())
        network.linear.bias.copy_(bias)
    return network.eval()
