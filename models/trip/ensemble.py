"""The network of the default variant: an ensemble of small residual MLPs on Fourier features of the coordinates."""

from math import log, pi
from typing import override

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from curbcast.models.training.layers import StackedLinear
from curbcast.models.trip.encoding import EncodedFeatures, TripFeatureEncoder

_MEMBER_COUNT = 4
_HIDDEN_WIDTH = 96
_BLOCK_COUNT = 2
_FREQUENCY_COUNT = 48
_MAX_WAVELENGTH_KM = 20.0
# Successive frequencies differ in direction by this angle, which covers all directions evenly.
_GOLDEN_ANGLE = pi * (3 - 5**0.5)

# The shortest wavelength and the dropout rate suit this many trips. More trips resolve finer detail with less dropout.
_REFERENCE_TRIP_COUNT = 40_000
_REFERENCE_MIN_WAVELENGTH_KM = 1.57
_REFERENCE_DROPOUT_RATE = 0.2
_MIN_RESOLUTION = 0.25
_MAX_RESOLUTION = 3
_DROPOUT_EXPONENT = 0.7
_MAX_DROPOUT_RATE = 0.5

# The initial weights of these layers, relative to the default.
_SPATIAL_GAIN = 0.3
_OUTPUT_GAIN = 0.1
# The logarithm of the initial error scale over the initial ETA.
_INITIAL_LOG_SCALE = -1.5
_MAX_LOG_CORRECTION = 2.5
_MAX_GATE_OUTPUT = 6


class TripEnsemble(nn.Module):
    """Fourier features generalize between nearby locations, whereas each geohash embedding needs its own trips."""

    def __init__(self, x: Tensor, label_s: Tensor, weekend_days: list[int]) -> None:
        """The feature matrix `x` and its labels `label_s` set the encoder, the resolution and the initial output."""
        super().__init__()
        self.encoder = TripFeatureEncoder(x, weekend_days)
        encoded = self.encoder(x)
        # The initial ETA and error scale, as logarithms of their ratios to the base estimate.
        median_log_ratio = (label_s.log() - encoded.log_base.squeeze(1)).median()
        self.output_offset = median_log_ratio + torch.tensor([0, _INITIAL_LOG_SCALE])
        resolution = min(max((len(x) / _REFERENCE_TRIP_COUNT) ** 0.5, _MIN_RESOLUTION), _MAX_RESOLUTION)
        self.fourier_frequencies = _build_fourier_frequencies(_REFERENCE_MIN_WAVELENGTH_KM / resolution)
        self.dropout_rate = min(_REFERENCE_DROPOUT_RATE / resolution**_DROPOUT_EXPONENT, _MAX_DROPOUT_RATE)

        total_width = _MEMBER_COUNT * _HIDDEN_WIDTH
        self.first = nn.Linear(_concatenate_dense_inputs(encoded).shape[1], total_width)
        # The input layer of the Fourier features: a sine and a cosine for each frequency.
        self.places = nn.Linear(2 * self.fourier_frequencies.shape[1], total_width, bias=False)
        self.places.weight.data *= _SPATIAL_GAIN
        self.blocks = nn.ModuleList(
            StackedLinear(_MEMBER_COUNT, _HIDDEN_WIDTH, _HIDDEN_WIDTH) for _ in range(_BLOCK_COUNT)
        )
        self.last = StackedLinear(_MEMBER_COUNT, _HIDDEN_WIDTH, output_size=2, gain=_OUTPUT_GAIN)
        # The head that parameterizes `_blend_with_current_eta`.
        self.advice = None
        if self.encoder.has_current_eta:
            self.advice = StackedLinear(_MEMBER_COUNT, _HIDDEN_WIDTH, output_size=4, gain=_OUTPUT_GAIN)

    def compute_member_outputs(self, x: Tensor) -> Tensor:
        """Map the feature matrix `x` to (members, rows, 2): the ETA and its error scale, in seconds.

        If the history has `current_eta_s`, each member appears twice: before and after it is blended with that.
        """
        return torch.cat(self._compute_stage_outputs(self.encoder(x)))

    @override
    def forward(self, x: Tensor) -> Tensor:
        """Map the feature matrix `x` to the output columns that the module `blend` names."""
        encoded = self.encoder(x)
        prediction = self._compute_stage_outputs(encoded)[-1].mean(0)
        return torch.cat([prediction, encoded.log_base, encoded.build_tree_inputs()], 1)

    def _compute_stage_outputs(self, encoded: EncodedFeatures) -> list[Tensor]:
        phases = encoded.points @ self.fourier_frequencies
        spatial = torch.cat([phases.sin(), phases.cos()], 1)
        if self.training:
            spatial *= (torch.rand_like(spatial) > self.dropout_rate) / (1 - self.dropout_rate)
        hidden = self.first(_concatenate_dense_inputs(encoded)) + self.places(spatial)
        hidden = silu(hidden.reshape(-1, _MEMBER_COUNT, _HIDDEN_WIDTH).transpose(0, 1).contiguous())
        for block in self.blocks:
            hidden = hidden + silu(block(hidden))
        log_ratios = self.last(hidden).clamp(-_MAX_LOG_CORRECTION, _MAX_LOG_CORRECTION) + self.output_offset
        stages = [log_ratios]
        if self.advice is not None:
            stages.append(_blend_with_current_eta(log_ratios.detach(), self.advice(hidden), encoded.current_eta))
        return [(stage + encoded.log_base).exp() for stage in stages]


def _concatenate_dense_inputs(encoded: EncodedFeatures) -> Tensor:
    return torch.cat([encoded.numeric, encoded.cyclical, encoded.request_types], 1)


def _build_fourier_frequencies(min_wavelength_km: float) -> Tensor:
    """Return the matrix that maps `EncodedFeatures.points` to phases at the origin, destination and midpoint."""
    wavelengths_km = torch.linspace(log(_MAX_WAVELENGTH_KM), log(min_wavelength_km), _FREQUENCY_COUNT).exp()
    angles = torch.arange(_FREQUENCY_COUNT) * _GOLDEN_ANGLE
    wave_vectors = torch.stack([angles.cos(), angles.sin()]) * (2 * pi / wavelengths_km)
    return torch.kron(torch.tensor([[1, 0, 0.5], [0, 1, 0.5]]), wave_vectors)


def _blend_with_current_eta(log_ratios: Tensor, gate_outputs: Tensor, current_eta: Tensor) -> Tensor:
    """Move `log_ratios` towards the user's debiased ETA, by a learned weight that depends on their difference.

    As an ordinary input, `current_eta_s` would dominate so much that a request without it got a poor prediction.
    """
    gate_outputs = gate_outputs.clamp(-_MAX_GATE_OUTPUT, _MAX_GATE_OUTPUT)
    weight_logit, difference_penalty, bias, log_scale_change = gate_outputs.split(1, dim=2)
    current_log_ratio, is_present = current_eta.split(1, dim=1)
    predicted_log_ratio, _ = log_ratios.split(1, dim=2)
    difference = current_log_ratio + bias / 4 - predicted_log_ratio
    blend_weight = (2 * weight_logit - difference_penalty * difference.abs()).sigmoid()
    adjustment: Tensor = torch.cat([blend_weight * difference, log_scale_change], 2) * is_present
    return log_ratios + adjustment
