"""The `FeatureProvider` interface and its general implementations. See docs/adding-a-feature.md."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from curbcast.features.context import ProcessingContext
from curbcast.features.eta.columns import Array, RequestColumns

# Returns feature values for an entity (an order or a trip request) at an event time, from the current state.
type FeatureReader[E] = Callable[[E, int], Sequence[float]]


class FeatureProvider[R: RequestColumns](Protocol):
    """Computes a group of features for a whole batch. It changes no state, and reads nothing but the batch."""

    feature_names: tuple[str, ...]

    def get_features(self, requests: R) -> Array:
        """Return the features of `requests`, shaped (`feature_names`, requests), with NaN for a missing value."""
        ...


class DerivedFeatures[R: RequestColumns]:
    """Features that are vectorized functions of the requests' columns."""

    def __init__(self, functions: Mapping[str, Callable[[R], Array]]) -> None:
        """`functions` maps each feature's name to the function that computes its column."""
        self.feature_names = tuple(functions)
        self._functions = tuple(functions.values())

    def get_features(self, requests: R) -> Array:
        """Return the result of each function on `requests`."""
        return np.array([compute_column(requests) for compute_column in self._functions])


class KernelFeatures[R: RequestColumns]:
    """Features that one kernel computes, so that their cost for a small batch does not grow with their number."""

    def __init__(self, dtype: np.dtype[np.void], write_features: Callable[[R, Array], None]) -> None:
        """`dtype` comes from `build_feature_dtype`. `write_features` fills one such record for each request."""
        self.feature_names: tuple[str, ...] = dtype.names or ()
        self._dtype = dtype
        self._write_features = write_features

    def get_features(self, requests: R) -> Array:
        """Return what the kernel writes for `requests`."""
        matrix = np.empty((len(requests), len(self.feature_names)), np.float32)
        self._write_features(requests, np.frombuffer(matrix, self._dtype))
        return matrix.T


def build_feature_dtype(*feature_names: str) -> np.dtype[np.void]:
    """Return the record type of `KernelFeatures` with `feature_names`."""
    return np.dtype([(name, np.float32) for name in feature_names])


class CapturedFeatures[E]:
    """Features that are read from an entity or from operator state, and stored in the prediction request.

    A batch is scored after all its events are applied, when the state is already newer than most of its requests.
    Capturing the values at the request's event keeps them point-in-time correct, in serving and training alike.
    """

    def __init__[V: NamedTuple](
        self,
        values_type: type[V],
        create_reader: Callable[[ProcessingContext], Callable[[E, int], V] | None],
        *,
        is_on_demand: bool = False,
        couples_rides: bool = True,
    ) -> None:
        """The fields of `values_type` are the feature names.

        `create_reader` is called once, before the first event. It returns the function that reads the values for an
        entity and an event time, or None if the features are unavailable and so always missing. If `is_on_demand`,
        the features are also missing while no deployed model requires any of them. Clear `couples_rides` if an
        order's reader uses nothing that ride events change, or a trip's reader nothing that other events change.
        """
        self.feature_names: tuple[str, ...] = values_type._fields
        self.create_reader: Callable[[ProcessingContext], FeatureReader[E] | None] = create_reader
        self.is_on_demand = is_on_demand
        self.couples_rides = couples_rides

    def get_features(self, requests: RequestColumns) -> Array:
        """Return the values that were captured for `requests`."""
        return requests.select_columns(self.feature_names)
