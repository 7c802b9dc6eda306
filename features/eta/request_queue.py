"""`EtaRequestQueue`: the arrays to which an ETA operator, or its kernel, appends requests and labels."""

import struct
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from curbcast.features.eta.columns import Array, ColumnLayout, grow_array
from curbcast.features.eta.requests import (
    LABEL_DTYPE,
    NO_LABELS,
    NOT_ENDED,
    REQUEST_DTYPE,
    EtaEvents,
    EtaRequests,
    RequestRows,
)
from curbcast.schemas.kernels import Int64Array, kernel

# The indexes into `EtaRequestQueue.counts`.
REQUEST_COUNT = 0
RELATED_COUNT = 1

_INITIAL_CAPACITY = 64


class SnapshotExtension(Protocol):
    """Adds columns to the snapshots of one queue."""

    def register_entity(self, entity: int, source: Any) -> None:
        """Receive the order or the ride request `source`, to which the number `entity` now refers."""

    def extend_requests(self, requests: EtaRequests) -> None:
        """Replace the `values` and the `layout` of `requests`, which are about to leave the queue."""


class EtaRequestQueue:
    """The requests and labels of one ETA task, in event order. The engine drains it at least once for each batch.

    A kernel takes `rows`, `values`, `related` and `counts` as arguments. It calls `append_request`, then writes the
    request's row of `values`. If it adds rows to `related`, it also advances `counts[RELATED_COUNT]`.
    """

    def __init__(self, layout: ColumnLayout, related_width: int = 0) -> None:
        """`layout` names the columns of a snapshot, and `related_width` is the number of columns in a related row."""
        self.layout = layout
        # As in `EtaRequests`, but only the first rows, whose numbers are in `counts`, are in use.
        self.rows = np.empty(_INITIAL_CAPACITY, REQUEST_DTYPE)
        self.values = np.empty((_INITIAL_CAPACITY, len(layout.names)))
        self.related = np.empty((_INITIAL_CAPACITY, related_width))
        self.counts = np.zeros(2, np.int64)
        # Python reads and writes an item of a memory view faster than one of an array.
        self._counts = self.counts.data
        self._values_struct = struct.Struct(f"{len(layout.names)}d")
        # Rows of `LABEL_DTYPE`.
        self._labels: list[tuple[int, int, int, bool]] = []
        self._label_keys: list[str] = []
        # By entity.
        self._keys: list[str] = []
        self._attributes: list[Any] = []
        self._released_entities: list[int] = []
        self._free_entities: list[int] = []
        self._extension: SnapshotExtension | None = None
        # The extensions of all the queues that share these entities.
        self.entity_extensions: list[SnapshotExtension] = []

    def __len__(self) -> int:
        return self._counts[REQUEST_COUNT] + len(self._labels)

    def share_entities(self, other: EtaRequestQueue) -> None:
        """Use the entities of `other`. After draining either queue, drain both before registering another entity."""
        self._keys = other._keys
        self._attributes = other._attributes
        self._released_entities = other._released_entities
        self._free_entities = other._free_entities
        self.entity_extensions = other.entity_extensions

    def set_extension(self, extension: SnapshotExtension) -> None:
        """Have `extension` add its columns. Call this after `share_entities`, and before the first entity."""
        self._extension = extension
        self.entity_extensions.append(extension)

    def register_entity(self, key: str, attributes: object = None, source: object = None) -> int:
        """Return the number by which requests refer to `key` and `attributes`. It is not valid after a restart.

        The extensions receive `source`.
        """
        if self._free_entities:
            entity = self._free_entities.pop()
            self._keys[entity] = key
            self._attributes[entity] = attributes
        else:
            entity = len(self._keys)
            self._keys.append(key)
            self._attributes.append(attributes)
        for extension in self.entity_extensions:
            extension.register_entity(entity, source)
        return entity

    def release_entity(self, entity: int) -> None:
        """Allow the number `entity` to be reused, once the requests that are already queued have been taken."""
        self._released_entities.append(entity)

    def reserve(self, request_count: int, related_count: int = 0) -> None:
        """Ensure capacity for `request_count` more requests and `related_count` more related rows.

        This may replace `rows`, `values` and `related`.
        """
        if (capacity := self._counts[REQUEST_COUNT] + request_count) > len(self.rows):
            self.rows = grow_array(self.rows, capacity)
            self.values = grow_array(self.values, capacity)
        if (capacity := self._counts[RELATED_COUNT] + related_count) > len(self.related):
            self.related = grow_array(self.related, capacity)

    def add_request(
        self,
        key: str,
        ts: int,
        shard: int,
        values: Sequence[float],
        kind: int = 0,
        attributes: object = None,
        source: object = None,
    ) -> int:
        """Request a prediction of `kind` for `key` from the snapshot `values` at `ts`. Return its index in `rows`."""
        self.reserve(1)
        entity = self.register_entity(key, attributes, source)
        self._released_entities.append(entity)
        index = _append_one_request(self.rows, self.counts, entity, ts, shard, kind)
        self._values_struct.pack_into(self.values.data, index * self._values_struct.size, *values)
        return index

    def add_label(self, key: str, ts: int, ended_at_ms: int | None, *, is_time_missing: bool = False) -> None:
        """Report, at `ts`, that the duration of `key` ended at `ended_at_ms`. None means that it was cancelled.

        With `is_time_missing`, None means that it has ended at an unknown time.
        """
        self._labels.append((ts, ended_at_ms or NOT_ENDED, self._counts[REQUEST_COUNT], is_time_missing))
        self._label_keys.append(key)

    def take_events(self) -> list[EtaEvents]:
        """Return the queued requests and labels as one item, or no item if there are none, and empty the queue."""
        has_events = self._counts[REQUEST_COUNT] or self._labels
        events = [EtaEvents(self._take_requests(), *self._take_labels())] if has_events else []
        if self._released_entities:
            self._free_entities += self._released_entities
            self._released_entities.clear()
        return events

    def _take_requests(self) -> EtaRequests:
        counts = self._counts
        request_count = counts[REQUEST_COUNT]
        # `copy` is several times slower, since it copies a structured array field by field.
        rows = self.rows[:request_count].repeat(1)
        entities = rows["entity"].tolist()
        requests = EtaRequests(
            rows,
            list(map(self._keys.__getitem__, entities)),
            list(map(self._attributes.__getitem__, entities)),
            self.values[:request_count].copy(),
            self.layout,
            self.related[: counts[RELATED_COUNT]].copy(),
        )
        if self._extension:
            self._extension.extend_requests(requests)
        counts[REQUEST_COUNT] = 0
        counts[RELATED_COUNT] = 0
        return requests

    def _take_labels(self) -> tuple[Array, list[str]]:
        if not self._labels:
            return NO_LABELS, []
        labels = np.array(self._labels, LABEL_DTYPE)
        label_keys = self._label_keys
        self._labels = []
        self._label_keys = []
        return labels, label_keys


def append_request(rows: RequestRows, counts: Int64Array, entity: int, ts: int, shard: int, kind: int) -> int:
    """In a kernel: append an evaluated request with hysteresis and no related rows, and return its index."""
    index: int = counts[REQUEST_COUNT]
    row = rows[index]
    row["ts"] = ts
    row["tag"] = 0
    row["min_eta_s"] = 0.0
    row["entity"] = entity
    row["shard"] = shard
    row["related_start"] = 0
    row["related_count"] = 0
    row["kind"] = kind
    row["has_hysteresis"] = True
    row["is_evaluated"] = True
    counts[REQUEST_COUNT] = index + 1
    return index


_append_one_request = kernel(append_request)
