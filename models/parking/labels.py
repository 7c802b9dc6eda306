"""Parking labels with a known noise rate, and the graded difficulty of arrivals."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from curbcast.features.parking.spatial_aggregates import MAX_DIFFICULTY, compute_difficulty
from curbcast.models.parking.dataset import ObservationRows
from curbcast.models.parking.rewards import Array, debias_labels

# The assumed change in the labels for a unit change in the arrivals' difficulty, which understates it.
PRIOR_DIFFICULTY_SLOPE = 1.5

_MIN_PROBABILITY = 1e-6


@dataclass(frozen=True)
class LabeledRows:
    """`limited` is 0 or 1 for each of `rows`, and is flipped in a share `label_noise_rate` of them."""

    rows: ObservationRows
    limited: Array
    label_noise_rate: float

    def select_rows(self, mask: Array) -> LabeledRows:
        """Return the rows where `mask` is true."""
        return LabeledRows(self.rows.select_rows(mask), self.limited[mask], self.label_noise_rate)

    @property
    def debiased_labels(self) -> Array:
        return debias_labels(self.limited, self.label_noise_rate)

    def compute_log_loss(self, p_limited: Tensor, indexes: Tensor | slice = slice(None)) -> Tensor:
        """Return the negative log likelihood of each noisy label at `indexes`, given the probabilities `p_limited`."""
        p_labeled_limited = self.label_noise_rate + (1 - 2 * self.label_noise_rate) * p_limited
        p_labeled_limited = p_labeled_limited.clamp(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
        is_limited = torch.from_numpy(self.limited)[indexes] > 0
        return -torch.where(is_limited, p_labeled_limited, 1 - p_labeled_limited).log()


def compute_difficulties(arrivals: ObservationRows) -> Array:
    """Return the difficulty of each of `arrivals`, from 0 to 1."""
    return np.array([compute_difficulty(int(extra_s)) / MAX_DIFFICULTY for extra_s in arrivals.value], float)
