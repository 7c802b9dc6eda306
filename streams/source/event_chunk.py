"""The events that were decoded from one record batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from curbcast.schemas.erasure import ErasureFilter
from curbcast.schemas.ping_columns import PingColumns
from curbcast.streams.kafka.records import RecordBatch


class EventChunk(Struct, gc=False):
    """`events` in offset order, with the offset in `records` of each."""

    records: RecordBatch
    # A list of events, or the `PingRows` of a ping partition.
    events: Any
    offsets: Sequence[int]
    # The list that ping rows index. None for other events.
    courier_ids: list[str] | None = None

    def get_times_ms(self) -> NDArray[np.int64]:
        times_ms = np.array([event.ts for event in self.events]) if self.courier_ids is None else self.events["ts"]
        return times_ms

    def slice_events(self, start: int, end: int | None = None) -> EventChunk:
        """Return the events from index `start` up to `end`."""
        return EventChunk(self.records, self.events[start:end], self.offsets[start:end], self.courier_ids)

    def remove_events(self, removed_indexes: set[int]) -> EventChunk:
        """Return the chunk without the events at `removed_indexes`."""
        if not removed_indexes:
            return self
        indexes = [index for index in range(len(self.offsets)) if index not in removed_indexes]
        events = [self.events[index] for index in indexes] if self.courier_ids is None else self.events.take(indexes)
        return EventChunk(self.records, events, [self.offsets[index] for index in indexes], self.courier_ids)

    def remove_erased_couriers(self, erasure_filter: ErasureFilter, topic_key: str) -> EventChunk:
        """Return the chunk, which is from the topic `topic_key`, as `erasure_filter` leaves it. It may be empty."""
        records = self.records

        def filter_event(index: int, event: Any) -> Any:
            offset = self.offsets[index]
            epoch = records.get_leader_epoch(offset)
            return erasure_filter.filter_event(event, topic_key, records.partition, offset, epoch)

        if self.courier_ids is None:
            if not erasure_filter.may_cover_events(self.events):
                return self
            events = [filter_event(index, event) for index, event in enumerate(self.events)]
            removed_indexes = {index for index, event in enumerate(events) if event is None}
            return EventChunk(records, events, self.offsets).remove_events(removed_indexes)
        courier_ids = map(self.courier_ids.__getitem__, self.events["courier_index"].tolist())
        indexes = erasure_filter.find_erased_ids(courier_ids)
        # The filter reads no extra field, so none is unpacked.
        pings = PingColumns(self.events.take(indexes), self.courier_ids).list_pings()
        return self.remove_events(
            {index for index, ping in zip(indexes, pings, strict=True) if filter_event(index, ping) is None}
        )
