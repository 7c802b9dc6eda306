"""`RequestColumns`: a batch of prediction requests as named columns, which is the input of a feature provider."""

from collections import Counter
from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]


class ColumnLayout:
    """An ordered set of column names."""

    def __init__(self, names: Iterable[str]) -> None:
        """Raise `ValueError` if one of `names` is repeated."""
        self.names = tuple(names)
        if duplicates := [name for name, count in Counter(self.names).items() if count > 1]:
            raise ValueError(f"feature and column names must be unique, but these are repeated: {duplicates}")
        self.index = {name: index for index, name in enumerate(self.names)}
        # Cached, because converting the names would otherwise dominate the selection from a small batch.
        self.get_indices = cache(self._compute_indices)

    def _compute_indices(self, names: tuple[str, ...]) -> Array:
        return np.array([self.index[name] for name in names], np.intp)


class RequestColumns:
    """The values that were captured for a batch of requests. Each column has one float64 for each request."""

    def __init__(self, rows: Array, layout: ColumnLayout) -> None:
        """`rows` holds the values of `layout` for one request after another, with NaN for a missing value."""
        self.values = rows.reshape(-1, len(layout.names))
        self.layout = layout

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, name: str) -> Array:
        column: Array = self.values[:, self.layout.index[name]]
        return column

    def select_columns(self, names: tuple[str, ...]) -> Array:
        """Return a copy of the columns `names`, shaped (columns, requests)."""
        columns: Array = self.values.T[self.layout.get_indices(names)]
        return columns


def view_records(matrix: Array, dtype: np.dtype[np.void]) -> NDArray[np.void]:
    """Return a view of the contiguous `matrix` with one record of `dtype` for each row, over its first columns."""
    return np.ndarray(len(matrix), dtype, matrix, 0, matrix.shape[1] * matrix.itemsize)


def grow_array(array: Array, min_capacity: int) -> Array:
    """Return a copy of `array` with at least `min_capacity` rows. The new rows are uninitialized."""
    grown_array = np.empty((max(min_capacity, 2 * len(array)), *array.shape[1:]), array.dtype)
    grown_array[: len(array)] = array
    return grown_array


def extend_array(array: Array, length: int) -> Array:
    """Return a copy of the one-dimensional `array`, padded with zeros to `length` items."""
    extended = np.zeros(length, array.dtype)
    # numpy copies a structured array field by field, which is many times slower.
    extended.view(np.uint8)[: array.nbytes] = array.view(np.uint8)
    return extended
