"""Appends a model's declared features to its feature matrix, and computes the derived ones."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from curbcast.features.eta.columns import Array, ColumnLayout
from curbcast.features.eta.declared.selection import DeclaredFeatures
from curbcast.features.eta.requests import EtaRequests
from curbcast.schemas.definitions.derived import DerivedFeatureDefinition

log = logging.getLogger(__name__)

# In a feature matrix, a category is a code from 1 to this, which a float32 represents exactly.
MAX_CATEGORY_CODE = 2**24 - 1


class DeclaredColumnBuilder:
    """Builds the columns of `declared`, from requests whose last snapshot columns are `declared.captured_names`."""

    def __init__(
        self,
        model_name: str,
        built_in_names: tuple[str, ...],
        declared: DeclaredFeatures,
        decode_category: Callable[[float], str],
        diagnostic_counts: Counter[str],
    ) -> None:
        """`decode_category` returns the text of a snapshot's category. `diagnostic_counts` receives the failures."""
        self.layout = ColumnLayout((*built_in_names, *declared.names))
        self._model_name = model_name
        self._declared = declared
        self._decode_category = decode_category
        self._diagnostic_counts = diagnostic_counts
        self._built_in_count = len(built_in_names)
        self._captured_count = len(declared.captured_names)
        # The index of each categorical feature in a snapshot, counted from its end.
        self._category_indexes = {
            name: declared.captured_names.index(name) - self._captured_count for name in declared.category_names
        }
        self._category_columns = self.layout.get_indices(declared.category_names)
        self._category_sources = np.array(list(self._category_indexes.values()), np.intp)

    def append_columns(self, built_in_x: Array, requests: EtaRequests) -> Array:
        """Return the float32 matrix of `layout` for `requests`, whose built-in features are `built_in_x`."""
        x = np.empty((len(built_in_x), len(self.layout.names)), np.float32)
        derived_start = self._built_in_count + self._captured_count
        x[:, : self._built_in_count] = built_in_x
        with np.errstate(all="ignore"):
            if self._captured_count:
                x[:, self._built_in_count : derived_start] = requests.values[:, -self._captured_count :]
            if self._category_indexes:
                x[:, self._category_columns] = requests.values.take(self._category_sources, 1) % MAX_CATEGORY_CODE + 1
            for index, feature in enumerate(self._declared.derived_features, derived_start):
                x[:, index] = self._compute_derived_column(feature, x[:, :index], requests.values)
                # A later function must see a missing value, as the model does.
                x[np.isinf(x[:, index]), index] = np.nan
        # A float64 may overflow a float32.
        np.putmask(x, np.isinf(x), np.nan)
        return x

    def list_categories(self, name: str, snapshots: Array) -> list[str | None]:
        """Return the text of the categorical feature `name` in each of `snapshots`, or None where it is missing."""
        codes = snapshots[:, self._category_indexes[name]].tolist()
        return [None if code != code else self._decode_category(code) for code in codes]

    def _compute_derived_column(self, feature: DerivedFeatureDefinition, x: Array, snapshots: Array) -> Array:
        """Return the result of `feature` on the columns `x`. It is NaN for each request on which the function fails."""

        def get_column(name: str) -> Array:
            if name in self._category_indexes:
                return np.array(self.list_categories(name, snapshots), object)
            if (index := self.layout.index.get(name, x.shape[1])) >= x.shape[1]:
                raise KeyError(name)
            return x[:, index].astype(np.float64)

        row_count = len(x)
        try:
            column = np.asarray(
                feature.compute_column(_LazyColumns(self.layout.names[: x.shape[1]], get_column)), float
            )
        except (Exception, SystemExit) as error:
            if row_count <= 1:
                return self._record_failure(feature, row_count, f"raised {error!r}")
            # One bad request must not cost the others their value, or a prediction would depend on its batch.
            rows = [slice(index, index + 1) for index in range(row_count)]
            return np.concatenate([self._compute_derived_column(feature, x[row], snapshots[row]) for row in rows])
        if column.shape != (row_count,):
            return self._record_failure(feature, row_count, f"returned the shape {column.shape}, not ({row_count},)")
        return column

    def _record_failure(self, feature: DerivedFeatureDefinition, row_count: int, cause: str) -> Array:
        counter_name = format_failure_counter_name(self._model_name, feature.name)
        if not self._diagnostic_counts[counter_name]:
            log.error("the derived feature %s %s, so it is missing for %s", feature.name, cause, self._model_name)
        self._diagnostic_counts[counter_name] += row_count
        return np.full(row_count, np.nan)


def format_failure_counter_name(model_name: str, feature_name: str) -> str:
    """Return the name of the notice that counts the requests of `model_name` on which `feature_name` failed."""
    return f"{model_name} requests on which the derived feature {feature_name} failed"


class _LazyColumns(Mapping[str, Array]):
    """Each access returns a new array, so a function cannot alter another feature."""

    def __init__(self, names: tuple[str, ...], get_column: Callable[[str], Array]) -> None:
        self._names = names
        self._get_column = get_column

    def __getitem__(self, name: str) -> Array:
        return self._get_column(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
