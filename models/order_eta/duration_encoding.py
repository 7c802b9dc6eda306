"""The scales on which the networks of order ETAs predict durations. Both map the median label to 0."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

# In log space.
HUBER_DELTA = 0.2

# The bound of an output before it is exponentiated.
_MAX_LOG_OUTPUT = 8


@dataclass(frozen=True)
class LinearEncoding:
    """Durations in units of `median_label_s`, with the absolute error as the loss."""

    median_label_s: float

    def encode_durations(self, durations_s: Tensor) -> Tensor:
        return durations_s / self.median_label_s - 1

    def decode_estimates(self, encoded_eta: Tensor, encoded_scale: Tensor) -> tuple[Tensor, Tensor]:
        """Return `encoded_eta` and its expected absolute error `encoded_scale`, in seconds."""
        return (encoded_eta + 1).relu() * self.median_label_s, encoded_scale * self.median_label_s

    def compute_loss(self, encoded_errors: Tensor) -> Tensor:
        return encoded_errors.abs()


@dataclass(frozen=True)
class LogEncoding:
    """The logarithm of a duration plus `offset_s`, which preserves the median, with a Huber loss."""

    median_label_s: float
    offset_s: float

    def encode_durations(self, durations_s: Tensor) -> Tensor:
        return ((durations_s + self.offset_s) / (self.median_label_s + self.offset_s)).log()

    def decode_estimates(self, encoded_eta: Tensor, encoded_scale: Tensor) -> tuple[Tensor, Tensor]:
        """Return `encoded_eta` and its expected absolute error `encoded_scale`, in seconds."""
        ratio = encoded_eta.clamp(-_MAX_LOG_OUTPUT, _MAX_LOG_OUTPUT).exp()
        shifted_eta_s = ratio * (self.median_label_s + self.offset_s)
        return (shifted_eta_s - self.offset_s).relu(), shifted_eta_s * encoded_scale

    def compute_loss(self, encoded_errors: Tensor) -> Tensor:
        zeros = torch.zeros_like(encoded_errors)
        return functional.smooth_l1_loss(encoded_errors, zeros, beta=HUBER_DELTA, reduction="none")


type DurationEncoding = LinearEncoding | LogEncoding
