import pytest
import torch

from curbcast.features.eta.pickup_features import FEATURE_INDEX, FEATURE_NAMES
from curbcast.models.order_eta.duration_encoding import LinearEncoding, LogEncoding
from curbcast.models.order_eta.mstn4pat import Mstn4pat, Mstn4patConfig

ROW_COUNT = 40
WAITING_COUNT = 3
WAITING_FEATURE_COUNT = 5


def create_network_and_inputs(**config):
    torch.manual_seed(0)
    x = torch.rand(ROW_COUNT, len(FEATURE_NAMES)) * 6
    waiting = torch.rand(ROW_COUNT, WAITING_COUNT, WAITING_FEATURE_COUNT) + 0.1
    config = Mstn4patConfig(feature_names=FEATURE_NAMES, width=16, block_count=2, **config)
    return Mstn4pat(config, x.numpy(), waiting.numpy(), LinearEncoding(median_label_s=600)), x, waiting


def test_mstn4pat_is_invariant_to_permutation_and_padding_of_waiting_orders():
    network, x, waiting = create_network_and_inputs()
    padded = torch.cat((waiting.flip(1), torch.zeros(ROW_COUNT, 2, WAITING_FEATURE_COUNT)), 1)
    assert torch.allclose(network(x, padded), network(x, waiting), atol=0.01)
    assert not torch.allclose(network(x, waiting[:, :2]), network(x, waiting), atol=0.01)


@pytest.mark.parametrize(("use_order_task", "use_time_task"), [(True, True), (False, True), (False, False)])
def test_each_auxiliary_task_adds_its_loss(use_order_task, use_time_task):
    network, x, waiting = create_network_and_inputs(use_order_task=use_order_task, use_time_task=use_time_task)

    def compute_loss(waiting_label_s):
        label_s = torch.full((ROW_COUNT,), 300.0)
        return network.compute_loss(x, waiting, label_s, torch.full((ROW_COUNT, WAITING_COUNT), waiting_label_s))

    # Rows are compared one by one, since their differences have both signs and can cancel in a mean.
    assert (compute_loss(5000.0) != compute_loss(9000.0)).any().item() == use_time_task
    assert ((compute_loss(299.99) - compute_loss(300.01)).abs() > 0.001).any().item() == use_order_task
    compute_loss(100.0).mean().backward()
    assert all(parameter.grad is not None for parameter in network.parameters())


@pytest.mark.parametrize("use_weekday", [False, True])
def test_weekday_has_an_effect_only_if_enabled(use_weekday):
    network, x, waiting = create_network_and_inputs(use_weekday=use_weekday)
    torch.nn.init.normal_(network.weekday.weight)
    next_day_x = x.clone()
    next_day_x[:, FEATURE_INDEX["weekday"]] += 1
    assert torch.equal(network(next_day_x, waiting), network(x, waiting)) != use_weekday


@pytest.mark.parametrize("encoding", [LinearEncoding(600), LogEncoding(600, offset_s=240)])
def test_encoding_is_invertible_and_its_scale_is_in_seconds(encoding):
    durations_s = torch.tensor([0.0, 600, 5000], dtype=torch.float64)
    encoded = encoding.encode_durations(durations_s)
    eta_s, scale_s = encoding.decode_estimates(encoded, encoding.encode_durations(durations_s + 1) - encoded)
    assert encoded[1] == 0
    assert eta_s.tolist() == pytest.approx(durations_s.tolist())
    assert scale_s.tolist() == pytest.approx([1, 1, 1], abs=0.01)
