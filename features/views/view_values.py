"""Reads all of a view's values by key, in the form that the online store and the query API show."""

from typing import Any

import numpy as np

from curbcast.features.views.categories import CITY_CODE, encode_category
from curbcast.features.views.cell_layout import NO_SLOT
from curbcast.features.views.cell_store import CellStore
from curbcast.features.views.event_buffer import EventBuffer
from curbcast.features.views.reader import build_reads
from curbcast.schemas.definitions.model import ViewDefinition
from curbcast.schemas.queries import FeatureValues


class ViewValuesReader:
    def __init__(self, store: CellStore, buffer: EventBuffer, view: ViewDefinition) -> None:
        self.view = view
        self._codes = store.codes
        self._buffer = buffer
        self._names = [aggregation.name for aggregation in view.aggregations]
        # A read of each aggregation's value, then one of its series' slot.
        self._reads = np.concatenate([build_reads(store, view.aggregations, name) for name in (None, "series_slot")])

    def read_values(
        self, keys: list[str], ts: int, includes_all_events: bool
    ) -> tuple[list[FeatureValues], list[bool]]:
        """Return the values at `ts` of each of `keys`, and whether it has any cell. A missing number is NaN.

        `includes_all_events` is as in `EventBuffer.read_windows`.
        """
        view = self.view
        codes = np.array([[encode_category(key) if view.selection.key else CITY_CODE] for key in keys])
        values = np.empty((len(keys), len(self._reads)))
        self._buffer.flush_events()
        self._buffer.read_windows(self._reads, codes, np.full(len(keys), ts), values, includes_all_events)
        columns: list[list[Any]] = values.T[: len(self._names)].tolist()
        for index, aggregation in enumerate(view.aggregations):
            if aggregation.kind == "category":
                columns[index] = list(map(self._codes.decode_category, columns[index]))
            elif aggregation.function in ("count", "distinct_count"):
                columns[index] = list(map(int, columns[index]))
        rows = [dict(zip(self._names, row, strict=True)) for row in zip(*columns, strict=True)]
        return rows, (values[:, len(self._names) :] != NO_SLOT).any(axis=1).tolist()
