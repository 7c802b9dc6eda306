"""Gives the registry's indices to the `MAX_ZONES` busiest zones, and moves the counters accordingly."""

from collections import Counter
from operator import attrgetter

import h3
import numpy as np

from curbcast.features.demand.counter_store import OdCounterStore
from curbcast.features.demand.od_matrix import ZONE_CAPACITY, OdMatrix, encode_pairs
from curbcast.features.demand.online_keys import OdKeyRenderer
from curbcast.features.demand.overflow import OverflowCounters, PairCounter
from curbcast.features.demand.zones import ZoneRegistry, is_h3_cell
from curbcast.features.operator import NEVER
from curbcast.schemas.events import MAX_ZONES

# Hexagons of about 1,800 square kilometres, the size of a metropolitan area.
_REGION_RESOLUTION = 4
# A zone has real traffic once this many requests begin or end in it, or in a region at or next to it.
# One request can count twice.
_MIN_ZONE_REQUESTS = 3
_MIN_REGION_REQUESTS = 20


class ZoneSelector:
    """The selection is a function of the retained counters, so it does not depend on which zones came first."""

    def __init__(
        self, zones: ZoneRegistry, store: OdCounterStore, overflow: OverflowCounters, key_renderer: OdKeyRenderer
    ) -> None:
        self._zones = zones
        self._store = store
        self._overflow = overflow
        self._key_renderer = key_renderer

    def select_zones(self, end_ms: int) -> set[int]:
        """Rank the zones by the intervals that start before `end_ms`, and return the starts of the changed ones."""
        if not self._overflow.rows:
            return set()
        selected_ids = select_busiest_zones(self._count_requests_by_zone(end_ms))
        changed_starts = self._evict_zones([zone_id for zone_id in self._zones.rows if zone_id not in selected_ids])
        return changed_starts | self._admit_zones(selected_ids)

    def find_isolated_zones(self) -> set[str]:
        """Return the zones that look like those of random coordinates or ids: no traffic confirms them."""
        request_counts = self._count_requests_by_zone(NEVER)
        region_counts = _count_region_requests(request_counts)
        busy_regions = {
            _get_region(zone_id) for zone_id, count in region_counts.items() if count >= _MIN_REGION_REQUESTS
        }
        # A city's outskirts can lie across the border of its region.
        served_regions = {other for region in busy_regions if is_h3_cell(region) for other in h3.grid_disk(region, 1)}
        return {
            zone_id
            for zone_id, request_count in request_counts.items()
            if request_count < _MIN_ZONE_REQUESTS
            and _get_region(zone_id) not in served_regions
            and zone_id not in self._zones.geometries
        }

    def _count_requests_by_zone(self, end_ms: int) -> Counter[str]:
        counts_by_index = np.zeros(ZONE_CAPACITY, np.int64)
        for start in (start for start in self._store.interval_starts if start < end_ms):
            marginals = self._store.get_matrix(start).marginals
            counts_by_index[: marginals.shape[1]] += marginals.sum(axis=0, dtype=np.int64)
        request_counts = self._overflow.count_requests_by_zone(end_ms)
        request_counts.update({zone_id: int(counts_by_index[row.index]) for zone_id, row in self._zones.rows.items()})
        return request_counts

    def _evict_zones(self, zone_ids: list[str]) -> set[int]:
        """Move the counters of `zone_ids` to the overflow, free their indices, and return the changed starts."""
        changed_starts: set[int] = set()
        if not zone_ids:
            return changed_starts
        self._key_renderer.resolve_changed_pairs()
        is_evicted = np.zeros(ZONE_CAPACITY, bool)
        is_evicted[[self._zones.rows[zone_id].index for zone_id in zone_ids]] = True
        for start in self._store.interval_starts:
            marginals = self._store.get_matrix(start).marginals
            if not marginals[:, is_evicted[: marginals.shape[1]]].any():
                continue
            changed_starts.add(start)
            counted, lower_bound = self._store.remove_zones(start, is_evicted)
            for origin_id, dest_id, count in counted.iter_named_pairs(self._zones.ids):
                self._overflow.merge_counter(PairCounter(start, origin_id, dest_id, counted=count))
            for origin_id, dest_id, count in lower_bound.iter_named_pairs(self._zones.ids):
                self._overflow.merge_counter(PairCounter(start, origin_id, dest_id, lower_bound=count))
        self._zones.remove_zones(zone_ids)
        return changed_starts

    def _admit_zones(self, zone_ids: set[str]) -> set[int]:
        """Move the overflow's counters between two of `zone_ids` to the store, and return the changed starts."""
        admitted_counters = [
            counter
            for counter in self._overflow.rows.values()
            if counter.origin_id in zone_ids and counter.dest_id in zone_ids
        ]
        counters_by_start: dict[int, list[PairCounter]] = {}
        # Sorting makes the new indices independent of the table's iteration order.
        for counter in sorted(admitted_counters, key=attrgetter("start", "origin_id", "dest_id")):
            self._overflow.remove_counter(counter)
            counters_by_start.setdefault(counter.start, []).append(counter)
        for start, counters in counters_by_start.items():
            origins = np.array([self._zones.register_zone(counter.origin_id, start) for counter in counters])
            dests = np.array([self._zones.register_zone(counter.dest_id, start) for counter in counters])
            pairs = encode_pairs(origins, dests)
            self._store.compact_interval(
                start,
                new_lower_bound=OdMatrix.from_pairs(pairs, np.array([counter.lower_bound for counter in counters])),
                new_counts=OdMatrix.from_pairs(pairs, np.array([counter.counted for counter in counters])),
            )
        return set(counters_by_start)


def select_busiest_zones(request_counts: Counter[str]) -> set[str]:
    """Return the `MAX_ZONES` zone ids with the highest `request_counts`.

    Among equal counts, an H3 cell in a busier region wins: random coordinates are isolated, and a city's cells are not.
    """
    region_counts = _count_region_requests(request_counts)
    ranked_ids = sorted(
        request_counts, key=lambda zone_id: (-request_counts[zone_id], -region_counts[zone_id], zone_id)
    )
    return set(ranked_ids[:MAX_ZONES])


def _count_region_requests(request_counts: Counter[str]) -> dict[str, int]:
    """Return, for each zone id in `request_counts`, the sum of the counts in its region."""
    regions = {zone_id: _get_region(zone_id) for zone_id in request_counts}
    region_counts: Counter[str] = Counter()
    for zone_id, request_count in request_counts.items():
        region_counts[regions[zone_id]] += request_count
    return {zone_id: region_counts[region] for zone_id, region in regions.items()}


def _get_region(zone_id: str) -> str:
    """Return the H3 cell at `_REGION_RESOLUTION` that contains `zone_id`, or `zone_id` itself if there is none."""
    if is_h3_cell(zone_id) and h3.get_resolution(zone_id) > _REGION_RESOLUTION:
        return str(h3.cell_to_parent(zone_id, _REGION_RESOLUTION))
    return zone_id
