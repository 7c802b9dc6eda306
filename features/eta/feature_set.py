"""Discovers a model's feature providers, and combines their features into one matrix."""

from collections.abc import Mapping, Sequence
from functools import cache
from importlib import import_module
from math import nan
from pkgutil import iter_modules
from types import ModuleType

import numpy as np

from curbcast.features.context import ProcessingContext
from curbcast.features.eta.columns import Array, ColumnLayout, RequestColumns
from curbcast.features.eta.provider import CapturedFeatures, FeatureProvider, FeatureReader


class FeatureSet[E, R: RequestColumns]:
    """All features of one model, whose entity type is `E` and whose batch type is `R`."""

    def __init__(
        self,
        package: ModuleType,
        first_modules: Sequence[str],
        inherited_providers: Sequence[FeatureProvider[R]] = (),
        inherited_module_names: Mapping[str, str] | None = None,
    ) -> None:
        """Collect `PROVIDERS` from every module in `package`. Raise `ValueError` if a feature name is repeated.

        The features of `inherited_providers` and `first_modules` come first. The other modules follow alphabetically.
        `inherited_module_names` is the `module_names` of the set that `inherited_providers` come from.
        """
        discovered_modules = sorted(module.name for module in iter_modules(package.__path__))
        self.providers = list(inherited_providers)
        # The module of each feature's provider, by feature name.
        self.module_names = dict(inherited_module_names or {})
        for name in dict.fromkeys([*first_modules, *discovered_modules]):
            module = import_module(f"{package.__name__}.{name}")
            self.providers += module.PROVIDERS
            for provider in module.PROVIDERS:
                self.module_names |= dict.fromkeys(provider.feature_names, module.__name__)
        self.captured_providers: list[CapturedFeatures[E]] = [
            provider for provider in self.providers if isinstance(provider, CapturedFeatures)
        ]
        # The columns of the feature matrix.
        self.layout = ColumnLayout(name for provider in self.providers for name in provider.feature_names)
        # The features that `FeatureCapture.read_values` returns.
        self.captured_names = tuple(name for provider in self.captured_providers for name in provider.feature_names)
        # Each provider that computes its features, with their columns in the matrix.
        self._computed_columns: list[tuple[FeatureProvider[R], slice]] = []
        start = 0
        for provider in self.providers:
            end = start + len(provider.feature_names)
            if not isinstance(provider, CapturedFeatures):
                self._computed_columns.append((provider, slice(start, end)))
            start = end
        self._get_source_indices = cache(self._compute_source_indices)

    def build_matrix(self, requests: R) -> Array:
        """Return the float32 feature matrix of `requests`, shaped (requests, features)."""
        matrix: Array = requests.values.astype(np.float32).take(self._get_source_indices(requests.layout), axis=1)
        for provider, columns in self._computed_columns:
            matrix[:, columns] = provider.get_features(requests).T
        return matrix

    def _compute_source_indices(self, layout: ColumnLayout) -> Array:
        """Return each captured feature's index in `layout`, so that one call copies them all, and 0 for the others."""
        return np.array([layout.index[name] if name in self.captured_names else 0 for name in self.layout.names])


class FeatureCapture[E]:
    """Reads captured features from the state of one worker."""

    def __init__(self, providers: Sequence[CapturedFeatures[E]], context: ProcessingContext) -> None:
        """Create this before the first event: it subscribes the operators of `providers` to `context`."""
        self._readers = [(provider, provider.create_reader(context)) for provider in providers]
        self._list_sources = cache(self._compute_sources)

    def read_values(self, entity: E, timestamp_ms: int, required_features: frozenset[str]) -> list[float]:
        """Return the providers' values for `entity` at `timestamp_ms`, in order.

        An on-demand provider is skipped unless `required_features` has one of its features.
        """
        values: list[float] = []
        for read_features, missing_values in self._list_sources(required_features):
            values += read_features(entity, timestamp_ms) if read_features else missing_values
        return values

    def couples_rides(self, required_features: frozenset[str]) -> bool:
        """Return whether a provider that is read for `required_features` has `couples_rides`."""
        sources = zip(self._readers, self._list_sources(required_features), strict=True)
        return any(provider.couples_rides for (provider, _), (read_features, _) in sources if read_features)

    def _compute_sources(self, required_features: frozenset[str]) -> list[tuple[FeatureReader[E] | None, list[float]]]:
        """Return each provider's reader, or None if it is skipped, and the values that it then has."""
        sources = []
        for provider, read_features in self._readers:
            is_skipped = provider.is_on_demand and required_features.isdisjoint(provider.feature_names)
            sources.append((None if is_skipped else read_features, [nan] * len(provider.feature_names)))
        return sources
