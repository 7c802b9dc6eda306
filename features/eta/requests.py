"""The prediction requests and labels of an ETA task as columns. Serving, backtests and training all read them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray

from curbcast.features.eta.columns import Array, ColumnLayout
from curbcast.schemas.kernels import ArrayType

REQUEST_DTYPE = np.dtype(
    [
        ("ts", np.int64),
        # Any value that the operator needs for the prediction's id.
        ("tag", np.uint64),
        # The published ETA is at least this.
        ("min_eta_s", np.float64),
        # The result of `EtaRequestQueue.register_entity`. It has no meaning once the request has left the queue.
        ("entity", np.int32),
        ("shard", np.int32),
        # The request's range of `EtaRequests.related`.
        ("related_start", np.int32),
        ("related_count", np.int32),
        # An index into the task's `prediction_kinds`. Every kind but the first is an update.
        ("kind", np.int8),
        # Whether the task's hysteresis keeps the ETA close to the previous one.
        ("has_hysteresis", np.bool_),
        # Whether the prediction counts for training and live metrics. A timer's update does not.
        ("is_evaluated", np.bool_),
    ]
)
LABEL_DTYPE = np.dtype(
    [
        # The event time from which the label is known.
        ("ts", np.int64),
        # The time at which the duration ended, or `NOT_ENDED`.
        ("ended_at_ms", np.int64),
        # The number of requests that precede the label in its `EtaEvents`.
        ("request_count", np.int64),
        # With `NOT_ENDED`: the duration was not cancelled, but ended at a time that no event reported.
        ("is_time_missing", np.bool_),
    ]
)
NOT_ENDED = 0
NO_LABELS = np.empty(0, LABEL_DTYPE)

type RequestRows = Annotated[NDArray[np.void], ArrayType(REQUEST_DTYPE)]
type LabelRows = Annotated[NDArray[np.void], ArrayType(LABEL_DTYPE)]
# That of an order or trip whose label can still arrive.
type EntityStatus = Literal["open", "unassigned"]


@dataclass(slots=True)
class EtaRequests:
    """Requests with their point-in-time snapshots. They refer to no state, so they stay valid indefinitely."""

    rows: RequestRows
    # The key by which each request is joined with its label.
    keys: list[str]
    # The operator's own object for each request's entity, such as the ids that its record needs.
    attributes: list[Any]
    # The snapshots: a float64 row of `layout` for each request, with NaN for a missing value.
    values: Array
    layout: ColumnLayout
    # The float64 rows of which a snapshot has a variable number, such as the courier's other orders.
    related: Array

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, name: str) -> Array:
        """Return a view of the column `name` of `values`."""
        return self.values[:, self.layout.index[name]]

    def slice_rows(self, start: int, end: int) -> EtaRequests:
        """Return a view of the requests from the index `start` to before `end`."""
        rows = slice(start, end)
        return EtaRequests(
            self.rows[rows], self.keys[rows], self.attributes[rows], self.values[rows], self.layout, self.related
        )

    def select_rows(self, index: Array) -> EtaRequests:
        """Return a copy of the requests at `index`, a boolean mask or row indexes. No two share a related row."""
        indexes = np.arange(len(self))[index]
        rows = self.rows.take(indexes)
        counts = rows["related_count"]
        starts = counts.cumsum() - counts
        related = self.related[np.arange(counts.sum()) + (rows["related_start"] - starts).repeat(counts)]
        rows["related_start"] = starts
        index_list = indexes.tolist()
        return EtaRequests(
            rows=rows,
            keys=list(map(self.keys.__getitem__, index_list)),
            attributes=list(map(self.attributes.__getitem__, index_list)),
            values=self.values[indexes],
            layout=self.layout,
            related=related,
        )


@dataclass(slots=True)
class EtaEvents:
    """Consecutive requests and labels. A label gives the outcome of the earlier requests with its key."""

    requests: EtaRequests
    labels: LabelRows
    label_keys: list[str]

    def compute_ranks(self) -> tuple[Array, Array]:
        """Return the index of each request, and of each label, in the event order of both."""
        request_indexes = np.arange(len(self.requests))
        request_counts = self.labels["request_count"]
        request_ranks = request_indexes + request_counts.searchsorted(request_indexes, "right")
        return request_ranks, request_counts + np.arange(len(request_counts))

    def replace_requests(self, requests: EtaRequests, ranks: Array) -> EtaEvents:
        """Return these labels with `requests`, ordered by their `ranks` on the scale of `compute_ranks`.

        Requests with equal ranks keep their order, and precede a label with that rank.
        """
        sort_indexes = np.argsort(ranks, kind="stable")
        labels = self.labels.copy()
        labels["request_count"] = ranks[sort_indexes].searchsorted(self.compute_ranks()[1], "right")
        return replace(self, requests=requests.select_rows(sort_indexes), labels=labels)

    def split_chunks(self, max_request_count: int) -> list[EtaEvents]:
        """Return the events as consecutive chunks with at most `max_request_count` requests each."""
        if len(self.requests.keys) <= max_request_count:
            return [self]
        chunks = []
        label_start = 0
        for start in range(0, len(self.requests), max_request_count):
            end = start + max_request_count
            label_end = int(self.labels["request_count"].searchsorted(end, "right"))
            labels = self.labels[label_start:label_end].copy()
            labels["request_count"] -= start
            label_keys = self.label_keys[label_start:label_end]
            chunks.append(EtaEvents(self.requests.slice_rows(start, end), labels, label_keys))
            label_start = label_end
        return chunks


def concatenate_requests(parts: Sequence[EtaRequests]) -> EtaRequests:
    """Return a copy of the requests of all `parts`, which must not be empty."""
    rows = np.concatenate([part.rows for part in parts])
    related_counts = np.array([len(part.related) for part in parts])
    rows["related_start"] += (related_counts.cumsum() - related_counts).repeat(list(map(len, parts)))
    return EtaRequests(
        rows=rows,
        keys=list(chain.from_iterable(part.keys for part in parts)),
        attributes=list(chain.from_iterable(part.attributes for part in parts)),
        values=np.concatenate([part.values for part in parts]),
        layout=parts[0].layout,
        related=np.concatenate([part.related for part in parts]),
    )


def concatenate_events(parts: Sequence[EtaEvents]) -> EtaEvents:
    """Return a copy of the events of all `parts`, which are consecutive and must not be empty."""
    labels = np.concatenate([part.labels for part in parts])
    request_counts = np.array([len(part.requests) for part in parts])
    labels["request_count"] += (request_counts.cumsum() - request_counts).repeat([len(part.labels) for part in parts])
    label_keys = list(chain.from_iterable(part.label_keys for part in parts))
    return EtaEvents(concatenate_requests([part.requests for part in parts]), labels, label_keys)
