"""The couriers' recent and long-term mean speeds, city-wide and by grid cell, from a sample of their pings."""

from math import exp, log
from typing import Protocol, override

import msgspec
import numpy as np
from msgspec import Struct

from curbcast.features.context import ProcessingContext
from curbcast.features.fleet.accepted_pings import AcceptedPings
from curbcast.features.fleet.courier_table import CourierTable
from curbcast.features.listeners import BroadcastListener, PingListener, WatermarkListener
from curbcast.features.operator import Operator
from curbcast.features.state.table import MutableStateTable
from curbcast.features.traffic.speed_sampling import (
    MAX_SAMPLE_DURATION_MS,
    SAMPLE_INTERVAL_MS,
    SAMPLE_START_LAYOUT,
    SPEED_SAMPLE_DTYPE,
    compute_grid_cell,
    sample_speeds,
)
from curbcast.schemas.settings import DAY, MINUTE, parse_duration_ms

CITYWIDE_KEY = "city"
# The time constants of the exponential decay.
_RECENT_DECAY_MS = 15 * MINUTE
_LONG_TERM_DECAY_MS = 7 * DAY
# Counts and sums are fixed-point integers, so that neither the number of shards nor their order changes a result.
_FIXED_POINT_ONE = 2**16
# The recent mean is shrunk towards the long-term mean with the weight of this many samples.
_PRIOR_WEIGHT = 10 * _FIXED_POINT_ONE
# With more recent samples than this in the city, each courier's sampling pauses after a sample.
_THROTTLE_COUNT = 1000 * _FIXED_POINT_ONE
# The upper bound of a pause at `_THROTTLE_COUNT`, and at any count.
_BASE_PAUSE_MS = 4 * SAMPLE_INTERVAL_MS
_MAX_PAUSE_MS = 40 * MINUTE


class SpeedSums(Struct, array_like=True, frozen=True, gc=False):
    """Fixed-point sample counts and sums of speeds, exponentially decayed to `updated_at_ms`."""

    updated_at_ms: int
    recent_count: int
    recent_sum: int
    long_term_count: int
    long_term_sum: int


class MinuteSpeedSums(Struct, array_like=True):
    """One shard's samples of the minute that starts at `minute_ms`."""

    shard: int
    minute_ms: int
    # For each cell, the number of samples and the fixed-point sum of their speeds.
    cells: dict[str, tuple[int, int]]


class _ReadOnlyMinute(Protocol):
    @property
    def minute_ms(self) -> int: ...


_EMPTY_SUMS = SpeedSums(0, 0, 0, 0, 0)
_decode_minute_sums = msgspec.msgpack.Decoder(MinuteSpeedSums).decode


def get_grid_cell(lat: float, lng: float) -> str:
    """Return the key of the cell that contains (`lat`, `lng`)."""
    return str(compute_grid_cell(lat, lng))


class CourierSpeedFeatures(Operator, PingListener, WatermarkListener, BroadcastListener):
    """Samples the owned couriers' speeds, and broadcasts each minute's sums to all workers.

    A sample is the straight-line distance between two pings about two minutes apart, divided by the time between them.
    It includes red lights and queues, is insensitive to GPS drift, and does not depend on the optional `speed_mps`.
    """

    name = "speeds"
    reads_orders = False

    def __init__(self, context: ProcessingContext) -> None:
        super().__init__(context)
        tables = context.tables
        self._sums = tables.create_table("speeds", SpeedSums, ttl_ms=parse_duration_ms(context.settings.keep_places))
        self._sample_starts = tables.register_table(
            CourierTable("speed-anchors", SAMPLE_START_LAYOUT, context.fleet.positions, ttl_ms=MAX_SAMPLE_DURATION_MS)
        )
        # The output buffer of `sample_speeds`.
        self._samples = np.empty(0, SPEED_SAMPLE_DTYPE)
        self._open_minutes: MutableStateTable[MinuteSpeedSums, _ReadOnlyMinute] = tables.create_mutable_table(
            "speed-summaries", MinuteSpeedSums, keyed=True
        )
        # For each shard, the last minute that was applied, which deduplicates its broadcasts.
        self._last_applied_minutes = tables.create_table("speed-minutes", int)

    def get_log_speed_ratio(self, cell: str, ts: int) -> float:
        """Return log(recent mean speed / long-term mean speed) at `ts`, or 0 without samples.

        `cell` is a key from `get_grid_cell`, or `CITYWIDE_KEY`.
        """
        sums = self._sums.get(cell)
        if sums is None:
            return 0.0
        decay = exp((sums.updated_at_ms - ts) / _RECENT_DECAY_MS) if ts > sums.updated_at_ms else 1.0
        relative_sum = sums.recent_sum * decay * sums.long_term_count / sums.long_term_sum
        return log((relative_sum + _PRIOR_WEIGHT) / (sums.recent_count * decay + _PRIOR_WEIGHT))

    @override
    def couples_rides(self) -> bool:
        return False

    @override
    def on_pings(self, pings: AcceptedPings, start: int, end: int, /) -> None:
        if end - start > len(self._samples):
            self._samples = np.empty(len(pings), SPEED_SAMPLE_DTYPE)
        max_pause_ms = self._compute_max_pause_ms()
        if sample_count := sample_speeds(pings, start, end, max_pause_ms, self._sample_starts.rows, self._samples):
            self._record_samples(self._samples[:sample_count].tolist())

    @override
    def on_watermark(self, watermark_ms: int) -> None:
        closed_minutes = [
            (sums.minute_ms, key) for key, sums in self._open_minutes.items() if sums.minute_ms < watermark_ms
        ]
        for minute_ms, key in sorted(closed_minutes):
            payload = msgspec.msgpack.encode(self._open_minutes.remove_row(key))
            self.context.broadcast_update(self, minute_ms + MINUTE, payload)

    @override
    def update_on_broadcast(self, payload: bytes) -> None:
        minute_sums = _decode_minute_sums(payload)
        shard_key = str(minute_sums.shard)
        if minute_sums.minute_ms <= self._last_applied_minutes.get(shard_key, 0):
            return
        self._last_applied_minutes.put_row(shard_key, minute_sums.minute_ms)
        end_ms = minute_sums.minute_ms + MINUTE
        citywide_count = 0
        citywide_sum = 0
        for cell, (sample_count, speed_sum) in minute_sums.cells.items():
            self._add_samples(cell, end_ms, sample_count, speed_sum)
            citywide_count += sample_count
            citywide_sum += speed_sum
        self._add_samples(CITYWIDE_KEY, end_ms, citywide_count, citywide_sum)

    def _compute_max_pause_ms(self) -> int:
        """The pause grows with the square of the recent sample count."""
        recent_count = self._sums.get(CITYWIDE_KEY, _EMPTY_SUMS).recent_count
        if recent_count < _THROTTLE_COUNT:
            return 0
        return min(int(_BASE_PAUSE_MS * (recent_count / _THROTTLE_COUNT) ** 2), _MAX_PAUSE_MS)

    def _record_samples(self, samples: list[tuple[int, int, int, float]]) -> None:
        """Add `samples`, the rows of a `SPEED_SAMPLE_DTYPE` array, to their shards' open minutes."""
        watermark_ms = self.context.watermark_ms
        cells_by_minute: dict[tuple[int, int], dict[str, tuple[int, int]]] = {}
        for shard, ts, cell, speed_mps in samples:
            # A late ping counts towards the open minute, since each minute is broadcast only once.
            minute = (shard, ts - ts % MINUTE if ts > watermark_ms else watermark_ms)
            if (cells := cells_by_minute.get(minute)) is None:
                cells = cells_by_minute[minute] = self._edit_open_minute(*minute).cells
            cell_key = str(cell)
            sample_count, speed_sum = cells.get(cell_key, (0, 0))
            cells[cell_key] = (sample_count + 1, speed_sum + int(speed_mps * _FIXED_POINT_ONE))

    def _edit_open_minute(self, shard: int, minute_ms: int) -> MinuteSpeedSums:
        key = f"{shard}:{minute_ms}"
        minute_sums = self._open_minutes.edit_row(key)
        if minute_sums is None:
            minute_sums = MinuteSpeedSums(shard, minute_ms, cells={})
            self._open_minutes.put_row(key, minute_sums)
        return minute_sums

    def _add_samples(self, cell: str, ts: int, sample_count: int, speed_sum: int) -> None:
        sums = self._sums.get(cell, _EMPTY_SUMS)
        if ts < sums.updated_at_ms - _RECENT_DECAY_MS:
            return
        updated_at_ms = max(ts, sums.updated_at_ms)
        recent_decay = exp((sums.updated_at_ms - updated_at_ms) / _RECENT_DECAY_MS)
        long_term_decay = exp((sums.updated_at_ms - updated_at_ms) / _LONG_TERM_DECAY_MS)
        added_count = sample_count * _FIXED_POINT_ONE
        new_sums = SpeedSums(
            updated_at_ms=updated_at_ms,
            recent_count=int(sums.recent_count * recent_decay) + added_count,
            recent_sum=int(sums.recent_sum * recent_decay) + speed_sum,
            long_term_count=int(sums.long_term_count * long_term_decay) + added_count,
            long_term_sum=int(sums.long_term_sum * long_term_decay) + speed_sum,
        )
        self._sums.put_row(cell, new_sums)
