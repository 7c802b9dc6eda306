"""Applies a trained model's target encoding, which replaces each category's code with a number."""

from typing import NamedTuple

import numpy as np

from curbcast.features.eta.declared.columns import MAX_CATEGORY_CODE
from curbcast.models.eta.feature_batch import Array
from curbcast.models.runtime.onnx_model import OnnxModel

# The key in `ModelMetadata.parameters`. Its value maps each categorical feature to its `codes` and their `values`.
CATEGORIES_PARAMETER = "categories"


class _LookupTable(NamedTuple):
    """The vocabularies of all categorical `columns`. A key is a code plus its column's offset."""

    columns: Array
    offsets: Array
    # Sorted. The last key is NaN, so that a search for any value returns a valid index.
    keys: Array
    values: Array


def encode_categories(model: OnnxModel, model_inputs: Array) -> Array:
    """Return a copy of `model_inputs` with the categories encoded. One outside the vocabulary of `model` is NaN."""
    table = model.get_constants(_build_lookup_table)
    keys = model_inputs.take(table.columns, 1) + table.offsets
    indexes = table.keys.searchsorted(keys)
    encoded_inputs = model_inputs.copy()
    encoded_inputs[:, table.columns] = np.where(table.keys[indexes] == keys, table.values[indexes], np.nan)
    return encoded_inputs


def _build_lookup_table(model: OnnxModel) -> _LookupTable:
    vocabularies = model.parameters[CATEGORIES_PARAMETER]
    offsets = np.arange(len(vocabularies), dtype=np.float64) * MAX_CATEGORY_CODE
    pairs = sorted(
        (offset + code, value)
        for offset, vocabulary in zip(offsets, vocabularies.values(), strict=True)
        for code, value in zip(vocabulary["codes"], vocabulary["values"], strict=True)
    )
    keys, values = np.array([*pairs, (np.nan, np.nan)]).T.copy()
    return _LookupTable(np.array(list(map(model.input_names.index, vocabularies))), offsets, keys, values)
