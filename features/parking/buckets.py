"""Stores the newest arrivals and reports of each S2 cell and time slot, as broadcast state.

A bucket's content depends neither on the order in which its observations arrive nor on repeats.
"""

from bisect import bisect_left
from collections.abc import Callable

from msgspec import Struct

from curbcast.features.context import ProcessingContext
from curbcast.features.parking.cells import get_s2_cell, get_time_slot
from curbcast.features.parking.observations import ARRIVAL, ID_BYTES, ParkingObservation
from curbcast.features.parking.spatial_aggregates import SpatialAggregator
from curbcast.schemas.settings import parse_duration_ms

# The limit applies to arrivals and to reports separately.
MAX_BUCKET_OBSERVATIONS = 16


class ObservationBucket(Struct, array_like=True, frozen=True, gc=False):
    """`updated_at_ms` is the newest observation's time. `arrivals` and `reports` are packed, and oldest first."""

    updated_at_ms: int
    cell: int
    slot: int
    arrivals: tuple[bytes, ...] = ()
    reports: tuple[bytes, ...] = ()

    @property
    def observations(self) -> tuple[bytes, ...]:
        return self.arrivals + self.reports


class ObservationStore:
    """The table of buckets, with two indexes derived from it: `cells` and `spatial_aggregator`."""

    def __init__(self, context: ProcessingContext) -> None:
        self._calendar = context.calendar
        self._ttl_ms = parse_duration_ms(context.settings.keep_places)
        self._change_callbacks: list[Callable[[int], None]] = []
        self.table = context.tables.create_table(
            "parking-buckets", ObservationBucket, ttl_ms=self._ttl_ms, on_expiry=self._on_expiry
        )
        # The buckets by cell, then by time slot.
        self.cells: dict[int, dict[int, ObservationBucket]] = {}
        self.spatial_aggregator = SpatialAggregator(context.calendar)
        self.latest_observation_ms = 0

    def subscribe_to_changes(self, callback: Callable[[int], None]) -> None:
        """Call `callback` with each cell that gains or loses an observation."""
        self._change_callbacks.append(callback)

    def rebuild_indexes(self) -> None:
        """Derive the indexes from the table, after it was loaded from a checkpoint."""
        self.cells = {}
        self.spatial_aggregator = SpatialAggregator(self._calendar)
        for bucket in self.table.values():
            self.cells.setdefault(bucket.cell, {})[bucket.slot] = bucket
            self.latest_observation_ms = max(self.latest_observation_ms, bucket.updated_at_ms)
        for cell, buckets in self.cells.items():
            self.spatial_aggregator.load_cell(cell, {slot: bucket.observations for slot, bucket in buckets.items()})

    def get_last_arrival_ms(self, lat: float, lng: float, ts: int) -> int:
        """Return the time of the newest arrival in the cell of `lat`, `lng` and the time slot of `ts`, or 0."""
        buckets = self.cells.get(get_s2_cell(lat, lng))
        bucket = buckets.get(get_time_slot(self._calendar, ts)) if buckets else None
        return ParkingObservation.from_bytes(bucket.arrivals[-1]).ts if bucket and bucket.arrivals else 0

    def add_observation(self, observation: bytes) -> ParkingObservation | None:
        """Store the packed `observation`, and return its header, or None if it is a repeat, or too old to keep."""
        header = ParkingObservation.from_bytes(observation)
        cell = header.cell
        slot = get_time_slot(self._calendar, header.ts)
        key = f"{cell:x}:{slot}"
        bucket = self.table.get(key) or ObservationBucket(header.ts, cell, slot)
        if header.ts < bucket.updated_at_ms - self._ttl_ms:
            return None
        arrivals: tuple[bytes, ...] | None = bucket.arrivals
        reports: tuple[bytes, ...] | None = bucket.reports
        if header.kind == ARRIVAL:
            arrivals = _insert_observation(bucket.arrivals, observation)
        else:
            reports = _insert_observation(bucket.reports, observation)
        if arrivals is None or reports is None:
            return None

        updated_at_ms = max(header.ts, bucket.updated_at_ms)
        arrival_start = _find_first_retained(arrivals, updated_at_ms - self._ttl_ms)
        report_start = _find_first_retained(reports, updated_at_ms - self._ttl_ms)
        bucket = ObservationBucket(updated_at_ms, cell, slot, arrivals[arrival_start:], reports[report_start:])
        self.table.put_row(key, bucket)
        self.cells.setdefault(cell, {})[slot] = bucket
        self.latest_observation_ms = max(self.latest_observation_ms, header.ts)
        self.spatial_aggregator.add_observation(slot, observation, header)
        if evicted := arrivals[:arrival_start] + reports[:report_start]:
            self._remove_from_aggregator(cell, slot, evicted)
        self._notify_change(cell)
        return header

    def _on_expiry(self, _key: str, bucket: ObservationBucket) -> None:
        buckets = self.cells[bucket.cell]
        del buckets[bucket.slot]
        self._remove_from_aggregator(bucket.cell, bucket.slot, bucket.observations)
        if not buckets:
            del self.cells[bucket.cell]
        self._notify_change(bucket.cell)

    def _remove_from_aggregator(self, cell: int, slot: int, observations: tuple[bytes, ...]) -> None:
        remaining = (observation for bucket in self.cells[cell].values() for observation in bucket.observations)
        self.spatial_aggregator.remove_observations(cell, slot, observations, remaining)

    def _notify_change(self, cell: int) -> None:
        for callback in self._change_callbacks:
            callback(cell)


def _insert_observation(observations: tuple[bytes, ...], observation: bytes) -> tuple[bytes, ...] | None:
    """Return None if `observation` is a repeat, or would be evicted at once."""
    identity = observation[:ID_BYTES]
    index = bisect_left(observations, identity)
    if index < len(observations) and observations[index].startswith(identity):
        return None
    if index == 0 and len(observations) == MAX_BUCKET_OBSERVATIONS:
        return None
    return (*observations[:index], observation, *observations[index:])


def _find_first_retained(observations: tuple[bytes, ...], min_ts: int) -> int:
    if not observations:
        return 0
    # A packed observation begins with its time as eight big-endian bytes.
    first_recent_index = bisect_left(observations, max(min_ts, 0).to_bytes(8))
    return max(first_recent_index, len(observations) - MAX_BUCKET_OBSERVATIONS)
