"""A fetcher for which each partition ends at a given offset, whatever is published after it."""

from bisect import bisect_left
from collections.abc import Mapping
from typing import override

from msgspec.structs import replace

from curbcast.schemas.settings import Settings
from curbcast.streams.kafka.records import PartitionKey, RecordBatch
from curbcast.streams.source.fetcher import PartitionFetcher


class BoundedFetcher(PartitionFetcher):
    def __init__(self, settings: Settings, end_offsets: Mapping[PartitionKey, int]) -> None:
        """Each partition's log must reach its one of `end_offsets`."""
        super().__init__(settings, {topic for topic, _ in end_offsets})
        self._end_offsets = end_offsets

    @override
    def fetch_batches(self, timeout_s: float) -> list[RecordBatch]:
        return list(map(self._truncate_batch, super().fetch_batches(timeout_s)))

    def _truncate_batch(self, batch: RecordBatch) -> RecordBatch:
        end_offset = self._end_offsets[batch.topic, batch.partition]
        record_count = bisect_left(batch.offsets, end_offset)
        return replace(
            batch,
            next_offset=min(batch.next_offset, end_offset),
            end_offset=end_offset,
            record_count=record_count,
            sparse_offsets=batch.sparse_offsets and batch.sparse_offsets[:record_count],
            messages=batch.messages and batch.messages[:record_count],
        )
