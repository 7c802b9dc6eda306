"""The kernel that turns accepted pings into speed samples."""

from math import copysign, floor
from typing import Annotated
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from curbcast.features.fleet.accepted_pings import AcceptedPings
from curbcast.features.geo import compute_distance_m
from curbcast.features.state.array_table import RowLayout
from curbcast.schemas.kernels import ArrayType, kernel
from curbcast.schemas.settings import MINUTE

SAMPLE_INTERVAL_MS = 2 * MINUTE
MAX_SAMPLE_DURATION_MS = 10 * MINUTE
# A slower courier is standing or walking.
_MIN_SPEED_MPS = 1.5
# A faster sample comes from a bad GPS fix.
_MAX_SPEED_MPS = 50.0
_CELLS_PER_DEGREE = 100
_CELL_ROW_STRIDE = 100_000

_CRC_MASK = 0xFFFFFFFF
_CRC_TABLE = np.array([crc32(bytes([byte]), _CRC_MASK) ^ _CRC_MASK for byte in range(256)], np.int64)
_SPACE, _MINUS, _POINT, _ZERO = b" -.0"
_MICRO = 1_000_000
# Splits a double into two halves whose products with `_MICRO` are exact.
_SPLIT_FACTOR = 2.0**27 + 1

# The ping at which a courier's current sample began. If `is_paused`, `updated_at_ms` is when the next begins.
SAMPLE_START_LAYOUT = RowLayout((("lat", "<f8", 0.0), ("lng", "<f8", 0.0), ("is_paused", "?", False)))
SPEED_SAMPLE_DTYPE = np.dtype([("shard", "<i8"), ("ts", "<i8"), ("cell", "<i8"), ("speed_mps", "<f8")])

type _SampleStarts = Annotated[NDArray[np.void], ArrayType(SAMPLE_START_LAYOUT.dtype)]
type _SpeedSamples = Annotated[NDArray[np.void], ArrayType(SPEED_SAMPLE_DTYPE)]


@kernel
def sample_speeds(
    pings: AcceptedPings, start: int, end: int, max_pause_ms: int, sample_starts: _SampleStarts, samples: _SpeedSamples
) -> int:
    """Write to `samples` those that `pings[start:end]` complete, and return their number.

    After a sample, a courier pauses for a pseudo-random time below `max_pause_ms`, unless that is 0.
    """
    sample_count = 0
    for index in range(start, end):
        ping = pings[index]
        ts = ping["ts"]
        row = sample_starts[ping["slot"]]
        duration_ms = ts - row["updated_at_ms"]
        if row["is_used"] and duration_ms < (0 if row["is_paused"] else SAMPLE_INTERVAL_MS):
            continue
        lat = ping["lat"]
        lng = ping["lng"]
        pause_ms = 0
        if row["is_used"] and not row["is_paused"]:
            speed_mps = compute_distance_m(row["lat"], row["lng"], lat, lng) * 1000 / duration_ms
            if duration_ms <= MAX_SAMPLE_DURATION_MS and _MIN_SPEED_MPS <= speed_mps <= _MAX_SPEED_MPS:
                sample = samples[sample_count]
                sample["shard"] = ping["shard"]
                sample["ts"] = ts
                sample["cell"] = compute_grid_cell((lat + row["lat"]) / 2, (lng + row["lng"]) / 2)
                sample["speed_mps"] = speed_mps
                sample_count += 1
            if max_pause_ms:
                pause_ms = hash_ping(ts, lat + lng) % max_pause_ms
        row["updated_at_ms"] = ts + pause_ms
        row["lat"] = lat
        row["lng"] = lng
        row["is_paused"] = pause_ms > 0
        row["is_used"] = True
        row["is_dirty"] = True
    return sample_count


def compute_grid_cell(lat: float, lng: float) -> int:
    """Return the number of the cell that contains (`lat`, `lng`). Each side is 0.01 degrees, or about 1 km."""
    row = int(lat * _CELLS_PER_DEGREE + 90 * _CELLS_PER_DEGREE)
    column = int(lng * _CELLS_PER_DEGREE + 180 * _CELLS_PER_DEGREE)
    return row * _CELL_ROW_STRIDE + column


def hash_ping(ts: int, coordinate_sum: float) -> int:
    """Return `crc32(b"%d %f" % (ts, coordinate_sum))`, without the formatting that a kernel cannot do."""
    magnitude = abs(coordinate_sum)
    product = magnitude * _MICRO
    micro_count = floor(product)
    excess = product - micro_count - 0.5
    if excess == 0:
        # The product's rounding error decides an apparent tie.
        high_part = magnitude * _SPLIT_FACTOR - (magnitude * _SPLIT_FACTOR - magnitude)
        excess = (high_part * _MICRO - product) + (magnitude - high_part) * _MICRO
    if excess > 0 or (excess == 0 and micro_count & 1):
        micro_count += 1
    crc = _CRC_MASK
    # The text is three numbers, each with a minimum number of digits and a separator before it.
    for separator, number, divisor in (
        (0, ts, 1),
        (_SPACE, micro_count // _MICRO, 1),
        (_POINT, micro_count % _MICRO, _MICRO // 10),
    ):
        if separator:
            crc = _CRC_TABLE[(crc ^ separator) & 0xFF] ^ (crc >> 8)
        if separator == _SPACE and copysign(1.0, coordinate_sum) < 0:
            crc = _CRC_TABLE[(crc ^ _MINUS) & 0xFF] ^ (crc >> 8)
        while divisor * 10 <= number:
            divisor *= 10
        while divisor:
            crc = _CRC_TABLE[(crc ^ (_ZERO + number // divisor % 10)) & 0xFF] ^ (crc >> 8)
            divisor //= 10
    return crc ^ _CRC_MASK
