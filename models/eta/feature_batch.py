"""A batch of ETA prediction requests as arrays. Serving, training and exported rows all start from it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]

# The keys of `EtaFeatureBatch.baselines`: the user's own ETA, and the routing engine's.
CURRENT_ETA_BASELINE = "current_eta_s"
ROUTER_BASELINE = "router"


@dataclass
class EtaFeatureBatch:
    """One row for each request, computed from the request's snapshot alone."""

    # The feature matrix, whose columns are the task's `feature_names`. NaN is a missing value.
    x: Array
    # The fallback's estimate, and its scale: roughly its expected absolute error. Both are finite.
    fallback_s: Array
    fallback_scale_s: Array
    shard: Sequence[int] | Array
    # An index into the task's `prediction_kinds`. None means that every row has the first kind.
    kind: Sequence[int] | Array | None = None
    # Estimates that came with the requests. NaN is a missing value.
    baselines: dict[str, Array] = field(default_factory=dict)
    # Further ONNX inputs, by input name.
    extra_inputs: dict[str, Array] = field(default_factory=dict)
    # The names of the last columns of `x`, which follow the built-in features.
    declared_names: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.x)

    @property
    def kinds(self) -> Array:
        """`kind` as an array."""
        return np.zeros(len(self), np.int8) if self.kind is None else np.asarray(self.kind, np.int8)

    def select_rows(self, index: Array | slice) -> EtaFeatureBatch:
        """Return the rows at `index`, which is a slice, a boolean mask or an array of row indexes."""
        return EtaFeatureBatch(
            x=self.x[index],
            fallback_s=self.fallback_s[index],
            fallback_scale_s=self.fallback_scale_s[index],
            shard=np.asarray(self.shard)[index],
            kind=self.kinds[index],
            baselines={name: values[index] for name, values in self.baselines.items()},
            extra_inputs={name: values[index] for name, values in self.extra_inputs.items()},
            declared_names=self.declared_names,
        )


def concatenate_batches(batches: Sequence[EtaFeatureBatch]) -> EtaFeatureBatch:
    """Return the rows of all `batches`. Arrays in `extra_inputs` are zero-padded to the longest second axis."""
    return EtaFeatureBatch(
        x=np.concatenate([batch.x for batch in batches]),
        fallback_s=np.concatenate([batch.fallback_s for batch in batches]),
        fallback_scale_s=np.concatenate([batch.fallback_scale_s for batch in batches]),
        shard=np.concatenate([batch.shard for batch in batches]),
        kind=np.concatenate([batch.kinds for batch in batches]),
        baselines={name: np.concatenate([batch.baselines[name] for batch in batches]) for name in batches[0].baselines},
        extra_inputs={
            name: _concatenate_padded([batch.extra_inputs[name] for batch in batches])
            for name in batches[0].extra_inputs
        },
        declared_names=batches[0].declared_names,
    )


def _concatenate_padded(arrays: list[Array]) -> Array:
    if arrays[0].ndim < 2:
        return np.concatenate(arrays)
    row_count = sum(map(len, arrays))
    width = max(array.shape[1] for array in arrays)
    result = np.zeros((row_count, width, *arrays[0].shape[2:]), arrays[0].dtype)
    offset = 0
    for array in arrays:
        result[offset : offset + len(array), : array.shape[1]] = array
        offset += len(array)
    return result
