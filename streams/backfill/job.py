"""`BackfillJob`: what a backfill must read and compute."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from curbcast.features.views.catalog import Coverage, ViewCatalog
from curbcast.streams.checkpoint.contents import CheckpointOffsets


@dataclass(frozen=True, kw_only=True)
class BackfillJob:
    """The `coverages` of one `scope` that began at the same `end_offsets`, which are by `topic/partition`."""

    scope: int
    end_offsets: Mapping[str, int]
    coverages: list[Coverage]
    # As in `ViewCatalog`.
    seeded_ranges: Mapping[str, tuple[int, int]]


def record_end_offsets(catalog: ViewCatalog, stored_offsets: Mapping[int, CheckpointOffsets]) -> None:
    """Have each new accumulator of `catalog` begin at `stored_offsets`, which are by scope. Call it before events."""
    for coverage in catalog.list_pending_backfills():
        if coverage.end_offsets is None:
            end_offsets = tuple(sorted(stored_offsets[coverage.shard].offsets.items()))
            catalog.put_coverage(replace(coverage, end_offsets=end_offsets))


def list_backfill_jobs(catalog: ViewCatalog) -> list[BackfillJob]:
    """Return the jobs that complete every pending backfill of `catalog`."""
    groups: defaultdict[tuple[int, tuple[tuple[str, int], ...]], list[Coverage]] = defaultdict(list)
    for coverage in catalog.list_pending_backfills():
        groups[coverage.shard, coverage.end_offsets or ()].append(coverage)
    return [
        BackfillJob(
            scope=scope, end_offsets=dict(end_offsets), coverages=coverages, seeded_ranges=dict(catalog.seeded_ranges)
        )
        for (scope, end_offsets), coverages in groups.items()
    ]
