"""Bounds the memory of `distinct_count`, by keeping only a sample of the less recent values of a large series."""

import numpy as np

from curbcast.features.views.cell_kernels import ADD
from curbcast.features.views.cell_layout import DISTINCT
from curbcast.features.views.cell_store import CellStore

# A count up to this is exact. Above it, the standard error is below 0.5%.
MAX_EXACT_DISTINCT_COUNT = 32_768


def sample_distinct_values(store: CellStore) -> None:
    """Thin each large series of `store`: whenever the count of more recent values doubles, the sampling rate halves.

    A sampled value is weighted by the inverse of its rate, so the error stays relative as the window slides.
    """
    for series_slot in np.flatnonzero(store.series["cell_count"] > 2 * MAX_EXACT_DISTINCT_COUNT).tolist():
        if store.accumulator_rows["kind"][store.series["accumulator"][series_slot]] != DISTINCT:
            continue
        cells = store.cells
        slots = np.flatnonzero(cells["is_used"] & (cells["series"] == series_slot))
        # The low bits of an id decide whether it is sampled, so they must not order the values of a step.
        slots = slots[np.lexsort((cells["id"][slots], -cells["step"][slots]))]
        old_weights = cells["count"][slots]
        weights = np.maximum(old_weights, 2 ** np.ceil(np.log2(old_weights.cumsum() / MAX_EXACT_DISTINCT_COUNT)))
        is_changed = weights != old_weights
        is_sampled = cells["id"][slots] % weights.astype(np.int64) == 0
        records = store.build_records(slots[is_changed & is_sampled])
        records["count"] = weights[is_changed & is_sampled]
        store.remove_cells(slots[is_changed & ~is_sampled])
        store.merge_records(records, ADD)
