"""`EventBuffer`: queues events and the reads between them, and then handles them in one run.

In a run, their code and data stay in the CPU's caches.
"""

from collections.abc import Callable, Iterable

import numpy as np

from curbcast.features.operator import NEVER
from curbcast.features.views.cell_kernels import add_events
from curbcast.features.views.cell_layout import HEADER_COLUMN_COUNT, Reads
from curbcast.features.views.cell_store import CellStore
from curbcast.features.views.event_rows import RowPacker, RowSchema
from curbcast.features.views.summaries import BIN_COUNT
from curbcast.features.views.window_kernels import read_windows
from curbcast.schemas.kernels import Float64Matrix, Int64Array

_CAPACITY = 1024


class EventBuffer:
    """Call `flush_events` before any other use of the store."""

    def __init__(self, store: CellStore, schemas: Iterable[RowSchema]) -> None:
        """Each row has one of `schemas`."""
        schemas = list(schemas)
        self._store = store
        self._max_cells_per_row = max((len(schema.accumulator_indexes) for schema in schemas), default=0)
        column_count = max((schema.column_count for schema in schemas), default=HEADER_COLUMN_COUNT)
        self._events = np.zeros((_CAPACITY, column_count))
        self._memory = self._events.reshape(-1).view(np.uint8).data
        self._row_size = self._events.strides[0]
        self.histogram = np.zeros(BIN_COUNT)
        # The range of the rows that are not added yet.
        self._start = 0
        self._end = 0
        # The arguments of `append_event` for the last of those rows.
        self._unpacked_events: list[tuple[RowPacker, object, int, int, int]] = []
        # The time and the first row of the latest order or ride event.
        self._trigger_ms = NEVER
        self._trigger_start = 0
        # The arguments of each `defer_read`, then `_end`, `_trigger_ms` and `_trigger_start` as they were at that call.
        self._deferred_reads: list[tuple[Callable[..., None], tuple[int, ...], int, int, int]] = []
        self._is_running_deferred_reads = False

    def start_trigger(self, ts: int) -> None:
        """Hide the next rows from the reads at `ts`, which are those of the requests that their event triggers."""
        self._trigger_ms = ts
        self._trigger_start = self._end

    def append_event(self, packer: RowPacker, entity: object, ts: int, started_at_ms: int, weight: int) -> None:
        """Queue the row that `packer.pack_event` returns for the other arguments."""
        if self._end == _CAPACITY:
            self.flush_events()
        self._unpacked_events.append((packer, entity, ts, started_at_ms, weight))
        self._end += 1

    def defer_read(self, read: Callable[..., None], *arguments: int) -> None:
        """Have `read(*arguments)` called later, with this buffer showing it the events that it would show now."""
        self._deferred_reads.append((read, arguments, self._end, self._trigger_ms, self._trigger_start))

    def run_deferred_reads(self) -> None:
        """Call the functions that `defer_read` has queued."""
        offset = (self._end - len(self._unpacked_events)) * self._row_size
        for packer, entity, ts, started_at_ms, weight in self._unpacked_events:
            row = packer.pack_event(entity, ts, started_at_ms, weight)
            self._memory[offset : offset + len(row)] = row
            offset += self._row_size
        self._unpacked_events.clear()
        if not self._deferred_reads:
            return
        deferred_reads = self._deferred_reads
        self._deferred_reads = []
        position = (self._end, self._trigger_ms, self._trigger_start)
        self._is_running_deferred_reads = True
        for read, arguments, self._end, self._trigger_ms, self._trigger_start in deferred_reads:
            read(*arguments)
        self._is_running_deferred_reads = False
        self._end, self._trigger_ms, self._trigger_start = position

    def flush_events(self) -> None:
        """Run the deferred reads, and add every queued event to the store."""
        if self._end or self._deferred_reads:
            self.add_visible_events(None)
            self._start = 0
            self._end = 0
            self._trigger_start = 0

    def add_visible_events(self, ts: int | None) -> None:
        """Add the queued events that a read at `ts` must see, or all if it is None."""
        if not self._is_running_deferred_reads:
            self.run_deferred_reads()
        start = self._start
        end = self._trigger_start if ts == self._trigger_ms else self._end
        if end > start:
            self._start = end
            self._store.reserve_cells((end - start) * self._max_cells_per_row)
            add_events(*self._store.arrays, self._events, start, end)

    def read_windows(
        self,
        reads: Reads,
        keys: Float64Matrix,
        timestamps: Int64Array,
        values: Float64Matrix,
        includes_all_events: bool = False,
    ) -> None:
        """Call the kernel `read_windows`. With `includes_all_events`, no trigger or later step is hidden."""
        self.add_visible_events(None if includes_all_events else timestamps.item(0))
        read_windows(*self._store.arrays[:4], self.histogram, reads, keys, timestamps, includes_all_events, values)
