"""Reads views for the requests in one or two queues, each at its own event time."""

from collections.abc import Sequence

import numpy as np

from curbcast.features.context import ProcessingContext
from curbcast.features.eta.columns import Array, grow_array
from curbcast.features.eta.declared.category_texts import CategoryTexts
from curbcast.features.eta.request_queue import REQUEST_COUNT, EtaRequestQueue
from curbcast.features.eta.requests import RequestRows
from curbcast.features.fleet.rows import Order
from curbcast.features.operator import NEVER
from curbcast.features.views.cell_layout import Accumulators, Cells, Reads, SeriesRows
from curbcast.features.views.view_operator import ViewOperator
from curbcast.features.views.window_kernels import read_key_windows
from curbcast.schemas.definitions.model import AggregationDefinition
from curbcast.schemas.events import RideEvent
from curbcast.schemas.kernels import Float64Array, Float64Matrix, Int32Array, Int64Array, kernel

_NO_ROW = -1
# No event has this time.
_NO_TRIGGER_MS = 0
# Bounds the backlog of entities for which no request is queued.
_MAX_UNENCODED_SOURCES = 1024


class ViewColumns:
    """The values of `aggregations` for the first requests in each queue: those that `read_requests` has passed.

    Two `queues` must share their entities. Their requests for one entity at one time share a read, which halves the
    cost of a pickup and a delivery request.
    """

    def __init__(
        self,
        context: ProcessingContext,
        queues: Sequence[EtaRequestQueue],
        aggregations: Sequence[AggregationDefinition],
        includes_triggering_ping: bool,
    ) -> None:
        self.includes_triggering_ping = includes_triggering_ping
        self.reads_pings = any(aggregation.selection.source == "pings" for aggregation in aggregations)
        self.first_queue = queues[0]
        # Without a second queue, an empty one stands in.
        self._second_queue = queues[1] if len(queues) > 1 else EtaRequestQueue(queues[0].layout)
        self._first_counts = self.first_queue.counts.data
        self._second_counts = self._second_queue.counts.data
        self._views = context.get_operator(ViewOperator)
        self._texts = context.get_operator(CategoryTexts)
        self._reader = self._views.create_reader(aggregations)
        self._category_columns = [index for index, item in enumerate(aggregations) if item.kind == "category"]
        # The key codes, and then the index of the entity's last request in the first queue.
        self._keys_by_entity = np.empty((0, self._reader.key_count + 1))
        # Both by queue.
        self._values = [np.empty((0, len(aggregations))) for _ in range(2)]
        self._read_counts = np.zeros(2, np.int64)
        self._read_counts_view = self._read_counts.data
        # By queue: the end of the requests whose reads have run or are deferred.
        self._deferred_counts = [0, 0]
        # The arguments of `register_entity` that `_keys_by_entity` does not reflect yet.
        self._unencoded_sources: list[tuple[int, Order | RideEvent]] = []

    def register_entity(self, entity: int, source: Order | RideEvent) -> None:
        """Store the view keys of `source`, for the requests that refer to `entity`."""
        self._unencoded_sources.append((entity, source))
        if len(self._unencoded_sources) > _MAX_UNENCODED_SOURCES:
            self._encode_keys()

    def list_unread_times(self) -> list[int]:
        """Return the event time of each request that has no values yet."""
        times_ms: list[int] = []
        for queue, start in zip((self.first_queue, self._second_queue), self._read_counts_view, strict=True):
            times_ms += queue.rows["ts"][start : queue.counts[REQUEST_COUNT]].tolist()
        return times_ms

    def read_requests(self, trigger_ms: int = _NO_TRIGGER_MS, until_ms: int = NEVER) -> None:
        """Read the values of each queue's next requests, up to its first one after `until_ms` if they read pings.

        If the latest order or ride event is at `trigger_ms`, it triggered the requests, and is in no window.
        """
        first_end = self._first_counts[REQUEST_COUNT]
        second_end = self._second_counts[REQUEST_COUNT]
        deferred_counts = self._deferred_counts
        if self.reads_pings:
            # Pings are not queued with the other events, so a read of their views cannot be deferred.
            self._read_values(first_end, second_end, trigger_ms, until_ms)
        elif first_end > deferred_counts[0] or second_end > deferred_counts[1]:
            deferred_counts[:] = (first_end, second_end)
            self._reader.defer_read(self._read_values, first_end, second_end, trigger_ms, NEVER)

    def take_values(self, queue: EtaRequestQueue) -> Array:
        """Return a view of the values of all requests in `queue`, and start again at its first row."""
        self.read_requests()
        self._reader.run_deferred_reads()
        index = 0 if queue is self.first_queue else 1
        values = self._values[index][: self._read_counts_view[index]]
        self._read_counts_view[index] = 0
        self._deferred_counts[index] = 0
        return values

    def _encode_keys(self) -> None:
        for entity, source in self._unencoded_sources:
            if entity >= len(self._keys_by_entity):
                self._keys_by_entity = grow_array(self._keys_by_entity, entity + 1)
            self._keys_by_entity[entity] = (*self._reader.encode_keys(source), _NO_ROW)
        self._unencoded_sources.clear()

    def _read_values(self, first_end: int, second_end: int, trigger_ms: int, until_ms: int) -> None:
        """Read now, up to the queues' indexes `first_end` and `second_end`. See `read_requests` for the times."""
        first_start, second_start = self._read_counts_view
        if first_start == first_end and second_start == second_end:
            return
        if self._unencoded_sources:
            self._encode_keys()
        values = self._values
        if first_end > len(values[0]) or second_end > len(values[1]):
            values[:] = (grow_array(matrix, max(first_end, second_end)) for matrix in values)
        _read_requests(
            *self._reader.prepare_kernel_arguments(trigger_ms),
            self._keys_by_entity,
            until_ms,
            self._read_counts,
            self.first_queue.rows,
            first_end,
            values[0],
            self._second_queue.rows,
            second_end,
            values[1],
        )
        if self._category_columns:
            for matrix, start, end in zip(values, (first_start, second_start), self._read_counts_view, strict=True):
                self._remember_texts(matrix[start:end])

    def _remember_texts(self, values: Array) -> None:
        """A view forgets a text when its last cell expires, which may be before the request is scored."""
        for code in set(values[:, self._category_columns].ravel().tolist()):
            if text := self._views.decode_category(code):
                self._texts.add_text(code, text)


@kernel
def _read_requests(
    accumulators: Accumulators,
    series: SeriesRows,
    series_buckets: Int32Array,
    cells: Cells,
    histogram: Float64Array,
    reads: Reads,
    keys_by_entity: Float64Matrix,
    until_ms: int,
    read_counts: Int64Array,
    first_requests: RequestRows,
    first_end: int,
    first_values: Float64Matrix,
    second_requests: RequestRows,
    second_end: int,
    second_values: Float64Matrix,
) -> None:
    """Advance each queue's item of `read_counts` to its end or to its first request after `until_ms`."""
    first_start = read_counts[0]
    for queue_index in range(2):
        requests = second_requests if queue_index else first_requests
        values = second_values if queue_index else first_values
        for index in range(read_counts[queue_index], second_end if queue_index else first_end):
            ts = requests[index]["ts"]
            if ts > until_ms:
                break
            keys = keys_by_entity[requests[index]["entity"]]
            read_counts[queue_index] = index + 1
            if not queue_index:
                keys[-1] = index
            elif first_start <= keys[-1] < read_counts[0]:
                first_request = first_requests[int(keys[-1])]
                if first_request["ts"] == ts and first_request["entity"] == requests[index]["entity"]:
                    for column in range(len(reads)):
                        values[index, column] = first_values[int(keys[-1]), column]
                    continue
            read_key_windows(
                accumulators, series, series_buckets, cells, histogram, reads, keys, ts, False, values[index]
            )
