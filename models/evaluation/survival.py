"""The Kaplan-Meier estimate of a distribution from values of which some are only lower bounds."""

from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]


@dataclass(frozen=True)
class SurvivalCurve:
    """The estimated probability that a value exceeds a given one."""

    # The indexes of the observed values in the sample, by ascending value, and those values.
    indexes: Array
    values: Array
    # The probability before the first of `values`, which is 1, and after each.
    probabilities: Array

    @classmethod
    def fit(cls, values: Array, is_observed: Array) -> Self:
        """Return the curve of `values`. Where `is_observed` is false, the true value is greater than the given one."""
        sort_indexes = np.lexsort((~is_observed, values))
        ranks = np.flatnonzero(is_observed[sort_indexes])
        at_risk_counts = len(values) - ranks
        indexes = sort_indexes[ranks]
        return cls(indexes, values[indexes], np.concatenate([[1.0], np.cumprod(1 - 1 / at_risk_counts)]))

    def get_probability_above(self, value: Array | float, *, is_inclusive: bool = False) -> Any:
        """Return the probability of exceeding `value` or, with `is_inclusive`, of reaching it."""
        side: Literal["left", "right"] = "left" if is_inclusive else "right"
        return self.probabilities[self.values.searchsorted(value, side)]

    def draw_ranks(self, lower_bounds: Array, rng: np.random.Generator) -> Array:
        """Return a random index into `values` for each of `lower_bounds`, from the distribution above that bound.

        `len(values)` stands for a value beyond all observed ones.
        """
        levels = self.get_probability_above(lower_bounds) * rng.random(len(lower_bounds))
        ranks: Array = (-self.probabilities[1:]).searchsorted(-levels)
        return ranks
