"""Shapley values, against their definition."""

from itertools import permutations

import numpy as np
import pytest

from curbcast.models.evaluation.shapley import MAX_EXACT_GROUP_COUNT, compute_shapley_values


@pytest.mark.parametrize("group_count", [0, 1, 4])
def test_exact_values_are_the_mean_marginal_gain_over_all_permutations(group_count):
    table = np.random.default_rng(1).normal(size=2**group_count)
    orderings = list(permutations(range(group_count)))
    expected = np.zeros(group_count)
    for ordering in orderings:
        index = 0
        for group in ordering:
            expected[group] += (table[index + 2**group] - table[index]) / len(orderings)
            index += 2**group
    base, total, shares = compute_shapley_values(lambda rows: table[rows @ 2 ** np.arange(group_count)], group_count)
    assert (base, total) == (table[0], table[-1])
    assert shares == pytest.approx(expected)


def test_estimate_for_many_groups_splits_a_pairwise_interaction_evenly():
    weights = np.arange(MAX_EXACT_GROUP_COUNT + 20, dtype=float)
    base, total, shares = compute_shapley_values(
        lambda rows: 7 + rows @ weights + 10 * (rows[:, 2] & rows[:, 5]), len(weights)
    )
    expected = weights.copy()
    expected[[2, 5]] += 5
    assert shares == pytest.approx(expected)
    assert (base, total) == (7, pytest.approx(7 + shares.sum()))
