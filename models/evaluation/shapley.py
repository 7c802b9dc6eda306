"""Shapley values of a function of a few groups of inputs, from one batch of its evaluations."""

from collections.abc import Callable
from math import comb

import numpy as np
from numpy.typing import NDArray

# Up to this many groups, every coalition is evaluated.
MAX_EXACT_GROUP_COUNT = 8
# Each is also used in reverse, which makes the estimate exact for interactions of two groups.
_PERMUTATION_COUNT = 8

# Takes coalitions, shaped (coalitions, groups) and true where a group has its real inputs. Returns each one's value.
type ValueFunction = Callable[[NDArray[np.bool_]], NDArray[np.float64]]


def compute_shapley_values(evaluate: ValueFunction, group_count: int) -> tuple[float, float, NDArray[np.float64]]:
    """Return the value of the empty coalition, that of the full one, and each group's share of their difference.

    `evaluate` is called once. Past `MAX_EXACT_GROUP_COUNT`, the shares are means over a fixed sample of permutations.
    """
    if group_count > MAX_EXACT_GROUP_COUNT:
        return _estimate_shapley_values(evaluate, group_count)
    coalitions = (np.arange(2**group_count)[:, None] >> np.arange(group_count) & 1).astype(bool)
    values = evaluate(coalitions)
    sizes = coalitions.sum(axis=1)
    shares = np.zeros(group_count)
    for group in range(group_count):
        indexes = np.flatnonzero(~coalitions[:, group])
        weights = [1 / (group_count * comb(group_count - 1, size)) for size in sizes[indexes].tolist()]
        shares[group] = (values[indexes + 2**group] - values[indexes]) @ weights
    return values.item(0), values.item(-1), shares


def _estimate_shapley_values(evaluate: ValueFunction, group_count: int) -> tuple[float, float, NDArray[np.float64]]:
    # For each permutation, the step at which each group joins the coalition.
    ranks = np.random.default_rng(0).permuted(np.tile(np.arange(group_count), (_PERMUTATION_COUNT, 1)), axis=1)
    ranks = np.concatenate((ranks, group_count - 1 - ranks))
    coalitions = ranks[:, None, :] < np.arange(group_count + 1)[:, None]
    values = evaluate(coalitions.reshape(-1, group_count)).reshape(len(ranks), -1)
    shares = np.take_along_axis(np.diff(values, axis=1), ranks, axis=1).mean(axis=0)
    return values.item(0), values.item(-1), shares
