"""Stores the OD counters of the pairs with a zone that has no index in the `ZoneRegistry`."""

from collections import Counter
from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from curbcast.features.context import ProcessingContext
from curbcast.features.demand.online_keys import OdKeyRenderer
from curbcast.features.operator import NEVER
from curbcast.schemas.demand import escape_zone

# The initial row limit. Counters between zones with real traffic raise it.
MAX_OVERFLOW_ROWS = 50_000
_ROW_LIMIT_KEY = "rows"


class PairCounter(Struct, array_like=True, frozen=True, gc=False):
    """One pair's counter in the interval at `start`, with zone ids in place of indices."""

    start: int
    origin_id: str
    dest_id: str
    counted: int = 0
    # From `--od-counts` tables and seeds.
    lower_bound: int = 0

    @property
    def value(self) -> int:
        return max(self.counted, self.lower_bound)

    @property
    def field_name(self) -> str:
        """The pair's field in the `od:` hash."""
        return f"{escape_zone(self.origin_id)}|{escape_zone(self.dest_id)}"

    @property
    def row_key(self) -> str:
        return f"{self.start}:{self.field_name}"


class OverflowCounters:
    """These counters are published like all others, but no forecast uses them until both zones have an index."""

    def __init__(self, context: ProcessingContext, key_renderer: OdKeyRenderer) -> None:
        self._diagnostic_counts = context.diagnostic_counts
        self._key_renderer = key_renderer
        self.rows = context.tables.create_table("od-overflow", PairCounter)
        self._row_limits = context.tables.create_table("od-overflow-limit", int)
        # The sums of the counters by interval start and origin id, and by interval start alone. No entry is 0.
        self._outbound_counts: Counter[tuple[int, str]] = Counter()
        self._interval_totals: Counter[int] = Counter()

    def rebuild_index(self) -> None:
        """Rebuild the sums from the loaded table."""
        for counter in self.rows.values():
            self._add_to_sums(counter, counter.value)

    def count_outbound(self, start: int, origin_id: str) -> int:
        """Return the number of requests from `origin_id` in the interval at `start`."""
        return self._outbound_counts[start, origin_id]

    def has_interval(self, start: int) -> bool:
        return start in self._interval_totals

    def count_requests_by_zone(self, end_ms: int = NEVER) -> Counter[str]:
        """Return the number of requests from each zone plus the number to it, in the intervals before `end_ms`."""
        request_counts: Counter[str] = Counter()
        for counter in self.rows.values():
            if counter.start < end_ms:
                request_counts[counter.origin_id] += counter.value
                request_counts[counter.dest_id] += counter.value
        return request_counts

    def merge_counter(self, change: PairCounter) -> None:
        """Add `change.counted`, which may be negative, to its pair's counter, and raise its lower bound."""
        key = change.row_key
        old = self.rows.get(key) or replace(change, counted=0, lower_bound=0)
        counted = max(old.counted + change.counted, 0)
        new = replace(old, counted=counted, lower_bound=max(old.lower_bound, change.lower_bound))
        if new.value:
            self.rows.put_row(key, new)
        else:
            self.rows.remove_row(key)
        self._add_to_sums(new, new.value - old.value)
        self._key_renderer.set_field(new.start, new.field_name, new.value)

    def remove_counter(self, counter: PairCounter) -> None:
        """Remove the stored `counter`, and leave its field in the online store."""
        self.rows.remove_row(counter.row_key)
        self._add_to_sums(counter, -counter.value)

    def remove_interval(self, start: int) -> None:
        if self.has_interval(start):
            for counter in [counter for counter in self.rows.values() if counter.start == start]:
                self.remove_counter(counter)

    def republish_interval(self, start: int) -> None:
        if self.has_interval(start):
            for counter in self.rows.values():
                if counter.start == start:
                    self._key_renderer.set_field(start, counter.field_name, counter.value)

    def enforce_row_limit(self, find_isolated_zones: Callable[[], set[str]]) -> None:
        """Beyond the limit, drop all but the newest counters with a zone in `find_isolated_zones()`, and no others."""
        if len(self.rows) <= (self._row_limits.get(_ROW_LIMIT_KEY) or MAX_OVERFLOW_ROWS):
            return
        isolated_ids = find_isolated_zones()
        isolated_counters = [row for row in self.rows.values() if {row.origin_id, row.dest_id} & isolated_ids]

        def get_rank(counter: PairCounter) -> tuple[int, bool, str, str]:
            # The first request in a new real zone usually has a confirmed zone at its other end.
            has_confirmed_zone = not {counter.origin_id, counter.dest_id} <= isolated_ids
            return counter.start, has_confirmed_zone, counter.origin_id, counter.dest_id

        for counter in sorted(isolated_counters, key=get_rank)[: -(MAX_OVERFLOW_ROWS // 2)]:
            self.remove_counter(counter)
            self._key_renderer.set_field(counter.start, counter.field_name, 0)
            self._diagnostic_counts["requests dropped from the OD counters"] += counter.value
        # Doubling amortizes the scan. The limit is stored, so that a restart does not change which rows are dropped.
        self._row_limits.put_row(_ROW_LIMIT_KEY, max(2 * len(self.rows), MAX_OVERFLOW_ROWS))

    def _add_to_sums(self, counter: PairCounter, difference: int) -> None:
        _add_count(self._outbound_counts, (counter.start, counter.origin_id), difference)
        _add_count(self._interval_totals, counter.start, difference)


def _add_count[K](counts: Counter[K], key: K, difference: int) -> None:
    counts[key] += difference
    if not counts[key]:
        del counts[key]
