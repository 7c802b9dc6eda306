"""Fits the target encoding of a categorical feature: each category's mean residual, shrunk towards zero."""

from typing import NamedTuple

import numpy as np

from curbcast.models.eta.feature_batch import Array

# The vocabulary holds at most this many of the most frequent categories.
MAX_VOCABULARY_SIZE = 10_000
MIN_CATEGORY_ROWS = 5
FOLD_COUNT = 5

# The weight of the prior, in rows.
_PRIOR_ROWS = 20
# In a rarer category, a row's own label would be a noticeable part of its encoding.
_MIN_IN_FOLD_ROWS = 200


class TargetEncoding(NamedTuple):
    # The vocabulary's sorted `codes`, and the value that replaces each.
    codes: Array
    values: Array
    # The encoded training column.
    column: Array


def fit_target_encoding(codes: Array, residuals: Array, folds: Array, is_fitted: Array) -> TargetEncoding:
    """Fit an encoding to the rows `is_fitted` of the column `codes`, and apply it to all rows.

    `residuals` are centered. A row with one of `folds` below `FOLD_COUNT` is a training row. If its category is rare,
    it is encoded without the rows of its own fold, so that its label does not leak into its features.
    """
    is_fitted = is_fitted & ~np.isnan(codes)
    vocabulary, counts = np.unique(codes[is_fitted], return_counts=True)
    frequent_indexes = np.argsort(-counts, kind="stable")[:MAX_VOCABULARY_SIZE]
    vocabulary = np.sort(vocabulary[frequent_indexes[counts[frequent_indexes] >= MIN_CATEGORY_ROWS]])
    is_known = np.isin(codes, vocabulary)
    indexes = vocabulary.searchsorted(codes)
    is_fitted &= is_known
    # By category and fold. The last fold stays empty.
    fold_sums = np.zeros((len(vocabulary), FOLD_COUNT + 1))
    fold_counts = np.zeros_like(fold_sums)
    np.add.at(fold_sums, (indexes[is_fitted], folds[is_fitted]), residuals[is_fitted])
    np.add.at(fold_counts, (indexes[is_fitted], folds[is_fitted]), 1)
    total_counts = fold_counts.sum(1, keepdims=True)
    is_rare = total_counts < _MIN_IN_FOLD_ROWS
    sums = fold_sums.sum(1, keepdims=True) - fold_sums * is_rare
    values = (sums / (total_counts - fold_counts * is_rare + _PRIOR_ROWS)).astype(np.float32)
    column = np.full(len(codes), np.nan, np.float32)
    column[is_known] = values[indexes[is_known], folds[is_known]]
    return TargetEncoding(vocabulary.astype(np.int64), values[:, FOLD_COUNT], column)
