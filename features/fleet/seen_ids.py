"""Deduplicates events that have an id but no lifecycle: parking reports, and the events of declared sources."""

from msgspec import Struct

from curbcast.features.context import ProcessingContext
from curbcast.features.state.deduplication import ExpiredIdFilter
from curbcast.schemas.settings import parse_duration_ms


class SeenId(Struct, array_like=True, frozen=True, gc=False):
    """The row of an id that was applied. `ts` is the event's time."""

    updated_at_ms: int
    ts: int


class SeenIds:
    """Keeps each id in the table `table_name` for `keep_requests`, and then its hash in the filter `filter_name`."""

    def __init__(self, context: ProcessingContext, *, table_name: str, filter_name: str) -> None:
        self._context = context
        ttl_ms = parse_duration_ms(context.settings.keep_requests)
        self._expired_ids = ExpiredIdFilter(
            context.tables,
            context.diagnostic_counts,
            name=filter_name,
            row_ttl_ms=ttl_ms,
            hash_ttl_ms=parse_duration_ms(context.settings.keep_demand),
        )
        self._rows = context.tables.create_table(table_name, SeenId, ttl_ms=ttl_ms, on_expiry=self._on_row_expiry)

    def add_id(self, event_id: str, ts: int) -> bool:
        """Record the event at `ts` with `event_id`. Return False if it is a duplicate."""
        watermark_ms = self._context.watermark_ms
        if event_id in self._rows or self._expired_ids.is_duplicate(event_id, ts, watermark_ms):
            return False
        self._rows.put_row(event_id, SeenId(max(ts, watermark_ms), ts))
        return True

    def _on_row_expiry(self, event_id: str, row: SeenId) -> None:
        self._expired_ids.add_expired_id(event_id, row.ts, self._context.watermark_ms)
