"""Sums of the parking observations around a destination, weighted by distance, time of day and age.

Everything here is derived from the buckets. The per-cell sums are integers and the lists are sorted, so the result is
bit-identical whether it was built one observation at a time or loaded from a checkpoint.
"""

import struct
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from math import cos, exp, sin
from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import NDArray

from curbcast.features.calendar import LocalCalendar
from curbcast.features.geo import METERS_PER_DEGREE, RADIANS_PER_DEGREE
from curbcast.features.parking.cells import (
    HOURS_PER_DAY,
    NEIGHBORHOOD_OFFSETS,
    TIME_SLOT_COUNT,
    get_s2_cell,
    get_time_slot,
)
from curbcast.features.parking.observations import ARRIVAL, LIMITED, MICRODEGREES_PER_DEGREE, ParkingObservation
from curbcast.schemas.kernels import ArrayType, Float64Matrix, kernel
from curbcast.schemas.settings import HOUR, MINUTE


class _RecentWindow(NamedTuple):
    """A Gaussian kernel in space, and the age at which a weight has decayed to 1/e."""

    bandwidth_m: float
    decay_hours: float


# What an observation adds to the sums. `hard` is an arrival's difficulty, from 0 to `MAX_DIFFICULTY`.
CHANNEL_NAMES = ("arrivals", "hard", "extra_s", "walk_m", "reports", "limited")
MAX_DIFFICULTY = 100
_MIN_DIFFICULTY_EXTRA_S = 30
_MAX_DIFFICULTY_EXTRA_S = 180
_MAX_EXTRA_S = 900

# A seasonal window combines a Gaussian kernel in space with one in the time of day. 1e7 weights everything equally.
_SEASONAL_BANDWIDTHS_M = {"door": 50.0, "block": 130.0, "all": 1e7}
_SEASONAL_BANDWIDTHS_HOURS = {"hours": 2.5, "always": 1e7}
# The weight of a weekend observation on a weekday, and the reverse, except in the `always` windows.
_OTHER_DAY_TYPE_WEIGHT = 0.3
RECENT_WINDOWS = {
    "door_now": _RecentWindow(bandwidth_m=30.0, decay_hours=0.6),
    "block_now": _RecentWindow(bandwidth_m=130.0, decay_hours=0.6),
    "block_today": _RecentWindow(bandwidth_m=130.0, decay_hours=3.0),
}
WINDOW_NAMES = (
    *(f"{area}_{period}" for area in _SEASONAL_BANDWIDTHS_M for period in _SEASONAL_BANDWIDTHS_HOURS),
    *RECENT_WINDOWS,
)
WEIGHTED_SUM_NAMES = tuple(f"{window}_{channel}" for window in WINDOW_NAMES for channel in CHANNEL_NAMES)
# Time advances in steps, so a destination's sums can be cached until the step ends or an observation changes them.
TIME_STEP_MS = 5 * MINUTE

type WeightedSums = NDArray[np.float32]
ZERO_SUMS: WeightedSums = np.zeros(len(WEIGHTED_SUM_NAMES), np.float32)
ZERO_SUMS.flags.writeable = False

_MAX_RECENT_PER_CELL = 8
_MAX_CACHED_SUMS = 1 << 14
# Smaller weights would be subnormal floats, which are slow.
_MIN_LOG_WEIGHT = -30.0
_CHANNEL_COUNT = len(CHANNEL_NAMES)
_NO_CHANNELS = (0,) * _CHANNEL_COUNT
_ARRIVALS_CHANNEL = CHANNEL_NAMES.index("arrivals")
_REPORTS_CHANNEL = CHANNEL_NAMES.index("reports")
_EARTH_RADIUS_M = METERS_PER_DEGREE / RADIANS_PER_DEGREE
_RADIANS_PER_MICRODEGREE = RADIANS_PER_DEGREE / MICRODEGREES_PER_DEGREE

# A point is x, y and z on the unit sphere, the time in hours, and the channels.
_POINT = struct.Struct(f"{4 + _CHANNEL_COUNT}d")
_POINT_DTYPE = np.dtype([*((name, "f8") for name in ("x", "y", "z", "hours")), ("channels", "f8", _CHANNEL_COUNT)])
# A window's log weight is its distance coefficient times the cosine of the angle between two locations less 1, minus
# its age coefficient times the age in hours.
_AREA_COEFFICIENTS = np.array([(_EARTH_RADIUS_M / meters) ** 2 for meters in _SEASONAL_BANDWIDTHS_M.values()])
_RECENT_COEFFICIENTS = np.array(
    [((_EARTH_RADIUS_M / window.bandwidth_m) ** 2, 1 / window.decay_hours) for window in RECENT_WINDOWS.values()]
)
_AREA_COUNT = len(_SEASONAL_BANDWIDTHS_M)
_PERIOD_COUNT = len(_SEASONAL_BANDWIDTHS_HOURS)
_RECENT_COUNT = len(RECENT_WINDOWS)
_WINDOW_COUNT = len(WINDOW_NAMES)

type _Points = Annotated[NDArray[np.void], ArrayType(_POINT_DTYPE, is_read_only=True)]
type _SlotSums = Annotated[NDArray[np.float32], ArrayType(np.float32, is_read_only=True)]
type _SlotWeights = Annotated[NDArray[np.float32], ArrayType(np.float32, ndim=2)]


def _build_slot_weights() -> NDArray[np.float32]:
    """Return the weights by the query's time step (a weekday's, then a weekend day's), period and observed slot."""
    step_hours = (np.arange(TIME_SLOT_COUNT * HOUR // TIME_STEP_MS) + 0.5)[:, None] * TIME_STEP_MS / HOUR
    slot_hours = np.arange(TIME_SLOT_COUNT) + 0.5
    difference_hours = (step_hours - slot_hours + HOURS_PER_DAY / 2) % HOURS_PER_DAY - HOURS_PER_DAY / 2
    is_same_day_type = step_hours // HOURS_PER_DAY == slot_hours // HOURS_PER_DAY
    weights = {
        period: np.exp(-0.5 * (difference_hours / bandwidth_hours) ** 2)
        for period, bandwidth_hours in _SEASONAL_BANDWIDTHS_HOURS.items()
    }
    weights["hours"] *= np.where(is_same_day_type, 1, _OTHER_DAY_TYPE_WEIGHT)
    return np.stack(list(weights.values()), axis=1).round(6).astype(np.float32)


_SLOT_WEIGHTS = _build_slot_weights()


class _CellAggregate:
    """One cell's channel sums by time slot, the centroid of its observations, and its most recent observations."""

    __slots__ = ("centroid_point", "count", "micro_lat_sum", "micro_lng_sum", "recent", "recent_points", "slot_sums")

    def __init__(self) -> None:
        self.slot_sums = array("f", [0.0]) * (TIME_SLOT_COUNT * _CHANNEL_COUNT)
        self.count = 0
        self.micro_lat_sum = 0
        self.micro_lng_sum = 0
        # Empty until `pack_centroid` is called after a change.
        self.centroid_point = b""
        # Packed observations, oldest first, and the point of each.
        self.recent: list[bytes] = []
        self.recent_points = b""

    def update_sums(self, slot: int, header: ParkingObservation, sign: int) -> None:
        """Add (`sign` 1) or subtract (`sign` -1) the observation `header` in `slot`."""
        self.count += sign
        self.micro_lat_sum += sign * header.micro_lat
        self.micro_lng_sum += sign * header.micro_lng
        self.centroid_point = b""
        for index, value in enumerate(_compute_channels(header), slot * _CHANNEL_COUNT):
            if value:
                self.slot_sums[index] += sign * value

    def insert_recent(self, observation: bytes, header: ParkingObservation) -> None:
        """Insert `observation`, whose header is `header`, and drop the oldest beyond the limit."""
        index = bisect_left(self.recent, observation)
        self.recent.insert(index, observation)
        offset = index * _POINT.size
        self.recent_points = self.recent_points[:offset] + _pack_observation(header) + self.recent_points[offset:]
        if len(self.recent) > _MAX_RECENT_PER_CELL:
            del self.recent[0]
            self.recent_points = self.recent_points[_POINT.size :]

    def rebuild_recent(self, observations: Iterable[bytes]) -> None:
        """Keep the most recent of `observations`."""
        self.recent = sorted(observations)[-_MAX_RECENT_PER_CELL:]
        self.recent_points = b"".join(map(_pack_observation, map(ParkingObservation.from_bytes, self.recent)))

    def pack_centroid(self) -> bytes:
        """Compute and cache the point of the centroid."""
        self.centroid_point = _pack_point(self.micro_lat_sum / self.count, self.micro_lng_sum / self.count)
        return self.centroid_point


class SpatialAggregator:
    """An index over the stored observations. `ObservationStore` reports every addition and removal to it."""

    def __init__(self, calendar: LocalCalendar) -> None:
        self._calendar = calendar
        self._aggregates: dict[int, _CellAggregate] = {}
        # By cell, then by latitude, longitude and time step.
        self._cached_sums: dict[int, dict[tuple[float, float, int], WeightedSums]] = {}
        self._cached_count = 0

    def get_weighted_sums(self, lat: float, lng: float, ts: int) -> WeightedSums:
        """Return the values of `WEIGHTED_SUM_NAMES` at `lat`, `lng` and `ts`. The array is shared: do not modify it."""
        cell = get_s2_cell(lat, lng)
        key = (lat, lng, ts // TIME_STEP_MS)
        if (cell_cache := self._cached_sums.get(cell)) and (cached_sums := cell_cache.get(key)) is not None:
            return cached_sums
        if self._cached_count == _MAX_CACHED_SUMS:
            self._cached_sums = {}
            self._cached_count = 0
        sums = self._compute_weighted_sums(cell, lat, lng, ts - ts % TIME_STEP_MS)
        self._cached_sums.setdefault(cell, {})[key] = sums
        self._cached_count += 1
        return sums

    def get_centroid(self, cell: int) -> tuple[float, float]:
        """Return the mean latitude and longitude of the observations in `cell`."""
        aggregate = self._aggregates[cell]
        return (
            aggregate.micro_lat_sum / aggregate.count / MICRODEGREES_PER_DEGREE,
            aggregate.micro_lng_sum / aggregate.count / MICRODEGREES_PER_DEGREE,
        )

    def add_observation(self, slot: int, observation: bytes, header: ParkingObservation) -> None:
        """Add the packed `observation`, whose header is `header`, in the time slot `slot`."""
        if (aggregate := self._aggregates.get(header.cell)) is None:
            aggregate = self._aggregates[header.cell] = _CellAggregate()
        aggregate.update_sums(slot, header, 1)
        aggregate.insert_recent(observation, header)
        self._invalidate_cache(header.cell)

    def remove_observations(
        self, cell: int, slot: int, observations: Sequence[bytes], remaining: Iterable[bytes]
    ) -> None:
        """Remove `observations` from `cell` and `slot`.

        `remaining` yields the cell's other observations. It is read only if one of the most recent is removed.
        """
        aggregate = self._aggregates[cell]
        for observation in observations:
            aggregate.update_sums(slot, ParkingObservation.from_bytes(observation), -1)
        if not aggregate.count:
            del self._aggregates[cell]
        elif max(observations) >= aggregate.recent[0]:
            aggregate.rebuild_recent(remaining)
        self._invalidate_cache(cell)

    def load_cell(self, cell: int, observations_by_slot: Mapping[int, Sequence[bytes]]) -> None:
        """Build the aggregate of `cell` from `observations_by_slot`, after a checkpoint was loaded."""
        aggregate = self._aggregates[cell] = _CellAggregate()
        all_observations: list[bytes] = []
        for slot, observations in observations_by_slot.items():
            all_observations += observations
            for observation in observations:
                aggregate.update_sums(slot, ParkingObservation.from_bytes(observation), 1)
        aggregate.rebuild_recent(all_observations)

    def _compute_weighted_sums(self, cell: int, lat: float, lng: float, step_start_ms: int) -> WeightedSums:
        get_aggregate = self._aggregates.get
        aggregates = [aggregate for offset in NEIGHBORHOOD_OFFSETS if (aggregate := get_aggregate(cell + offset))]
        if not aggregates:
            return ZERO_SUMS
        packed_points = [aggregate.centroid_point or aggregate.pack_centroid() for aggregate in aggregates]
        packed_points += [aggregate.recent_points for aggregate in aggregates]
        points = np.frombuffer(b"".join(packed_points), _POINT_DTYPE)
        slot_sums = np.frombuffer(b"".join([aggregate.slot_sums for aggregate in aggregates]), np.float32)
        slot = get_time_slot(self._calendar, step_start_ms)
        minute_of_hour = self._calendar.get_minute_of_week(step_start_ms) % 60
        slot_weights = _SLOT_WEIGHTS[(slot * HOUR + minute_of_hour * MINUTE) // TIME_STEP_MS]
        x, y, z = _compute_unit_vector(lat * RADIANS_PER_DEGREE, lng * RADIANS_PER_DEGREE)
        sums = np.zeros((_WINDOW_COUNT + _PERIOD_COUNT, _CHANNEL_COUNT))
        _add_weighted_sums(x, y, z, (step_start_ms + TIME_STEP_MS) / HOUR, points, slot_sums, slot_weights, sums)
        return sums[:_WINDOW_COUNT].astype(np.float32).ravel()

    def _invalidate_cache(self, cell: int) -> None:
        if cached_sums := self._cached_sums:
            for offset in NEIGHBORHOOD_OFFSETS:
                if cell + offset in cached_sums:
                    del cached_sums[cell + offset]


def compute_difficulty(extra_s: int) -> int:
    """Grade an arrival that took `extra_s` seconds of circling and walking, from 0 to `MAX_DIFFICULTY`."""
    excess_s = max(extra_s - _MIN_DIFFICULTY_EXTRA_S, 0)
    return min(excess_s * MAX_DIFFICULTY // (_MAX_DIFFICULTY_EXTRA_S - _MIN_DIFFICULTY_EXTRA_S), MAX_DIFFICULTY)


@kernel
def _add_weighted_sums(
    x: float,
    y: float,
    z: float,
    now_hours: float,
    points: _Points,
    slot_sums: _SlotSums,
    slot_weights: _SlotWeights,
    sums: Float64Matrix,
) -> None:
    """Add to `sums`, by window and channel, the observations around (`x`, `y`, `z`) as of `now_hours`.

    `slot_sums` is by cell, time slot and channel. `points` has those cells' centroids, then their recent observations.
    After the windows, `sums` has a scratch row for each period, which holds one cell's sums over the time slots.
    """
    cell_count = len(slot_sums) // (TIME_SLOT_COUNT * _CHANNEL_COUNT)
    for index in range(len(points)):
        point = points[index]
        closeness = x * point["x"] + y * point["y"] + z * point["z"] - 1
        if index >= cell_count:
            age_hours = now_hours - point["hours"]
            for window in range(_RECENT_COUNT):
                log_weight = _RECENT_COEFFICIENTS[window, 0] * closeness - _RECENT_COEFFICIENTS[window, 1] * age_hours
                weight = _convert_log_weight(log_weight)
                for channel in range(_CHANNEL_COUNT):
                    sums[_AREA_COUNT * _PERIOD_COUNT + window, channel] += weight * point["channels"][channel]
            continue
        for period in range(_PERIOD_COUNT):
            for channel in range(_CHANNEL_COUNT):
                sums[_WINDOW_COUNT + period, channel] = 0
        for slot in range(TIME_SLOT_COUNT):
            offset = (index * TIME_SLOT_COUNT + slot) * _CHANNEL_COUNT
            if slot_sums[offset + _ARRIVALS_CHANNEL] or slot_sums[offset + _REPORTS_CHANNEL]:
                for period in range(_PERIOD_COUNT):
                    for channel in range(_CHANNEL_COUNT):
                        sums[_WINDOW_COUNT + period, channel] += (
                            slot_weights[period, slot] * slot_sums[offset + channel]
                        )
        for area in range(_AREA_COUNT):
            weight = _convert_log_weight(_AREA_COEFFICIENTS[area] * closeness)
            for period in range(_PERIOD_COUNT):
                for channel in range(_CHANNEL_COUNT):
                    sums[area * _PERIOD_COUNT + period, channel] += weight * sums[_WINDOW_COUNT + period, channel]


def _convert_log_weight(log_weight: float) -> float:
    # An observation can be newer than a replayed request, which would give it a weight above 1.
    return exp(max(min(log_weight, 0.0), _MIN_LOG_WEIGHT))


def _compute_channels(header: ParkingObservation) -> tuple[int, ...]:
    """Return the values of `CHANNEL_NAMES`."""
    if header.kind != ARRIVAL:
        return 0, 0, 0, 0, 1, header.kind == LIMITED
    return 1, compute_difficulty(header.extra_s), min(header.extra_s, _MAX_EXTRA_S), header.walk_m, 0, 0


def _compute_unit_vector(lat_radians: float, lng_radians: float) -> tuple[float, float, float]:
    cos_lat = cos(lat_radians)
    return cos_lat * cos(lng_radians), cos_lat * sin(lng_radians), sin(lat_radians)


def _pack_observation(header: ParkingObservation) -> bytes:
    return _pack_point(header.micro_lat, header.micro_lng, header.ts, _compute_channels(header))


def _pack_point(micro_lat: float, micro_lng: float, ts: int = 0, channels: tuple[int, ...] = _NO_CHANNELS) -> bytes:
    unit_vector = _compute_unit_vector(micro_lat * _RADIANS_PER_MICRODEGREE, micro_lng * _RADIANS_PER_MICRODEGREE)
    return _POINT.pack(*unit_vector, ts / HOUR, *channels)
