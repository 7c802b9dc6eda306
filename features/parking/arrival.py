"""Computes the measures of "Hard to Park?" (Arora et al., KDD 2019) for one arrival at a destination."""

from math import sqrt
from typing import Annotated, Literal

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from curbcast.features.parking.mode_detection import (
    DEFAULT_THRESHOLDS,
    SEGMENT_DTYPE,
    DrivingSegments,
    GpsTrace,
    find_parking_event,
    find_significant_drives,
    measure_step_m,
)
from curbcast.schemas.kernels import ArrayType, Float64Array, kernel

RADII_M = (300, 150, 75)
# A courier further than this from the destination is not searching for a space there.
SEARCH_RADIUS_M = 600.0
WALKING_SPEED_MPS = 1.35
MIN_FIX_COUNT = 3
# With a longer gap between the fixes around it, the time of parking is unknown.
_MAX_GAP_S = 100.0
_DESTINATION_RADIUS_M = 25.0
_PASSING_RADIUS_M = 60.0
_MAX_DROP_OFF_S = 30.0
_DECELERATING_SPEED_MPS = 5.0
_MAX_SEARCH_PAUSE_S = 180.0
_MIN_CRUISING_SPEED_MPS = 3.0
# The typical ratio of road distance to straight-line distance.
_DETOUR_FACTOR = 1.3
_MAX_MONOTONICITY_FIXES = 16

# Stored observations hold the measures in this order.
MEASURE_GROUPS = {
    "vicinity": tuple(f"to_{end}_s_{radius}" for radius in RADII_M for end in ("park", "door")),
    "deviation": tuple(f"{end}_deviation_s_{radius}" for radius in RADII_M for end in ("driving", "arrival")),
    "distance": ("walk_m",),
    "circling": ("circling_s", "circling_m"),
    "monotonicity": ("monotonicity_m",),
}
MEASURE_NAMES = tuple(name for names in MEASURE_GROUPS.values() for name in names)
_DEVIATION_INDEX = len(MEASURE_GROUPS["vicinity"])
_WALK_M_INDEX = MEASURE_NAMES.index("walk_m")
_CIRCLING_S_INDEX = MEASURE_NAMES.index("circling_s")
_CIRCLING_M_INDEX = MEASURE_NAMES.index("circling_m")
_MONOTONICITY_INDEX = MEASURE_NAMES.index("monotonicity_m")

# Why an arrival gives no parking evidence.
type SkipReason = Literal["not followed", "not sampled", "too few pings", "never drove", "drop-off", "parked elsewhere"]
# The kernel returns one of these instead of the index of the fix at the parking location.
_TOO_FEW_PINGS = -1
_NEVER_DROVE = -2
_DROP_OFF = -3
_PARKED_ELSEWHERE = -4
_SKIP_REASONS: dict[int, SkipReason] = {
    _TOO_FEW_PINGS: "too few pings",
    _NEVER_DROVE: "never drove",
    _DROP_OFF: "drop-off",
    _PARKED_ELSEWHERE: "parked elsewhere",
}

# `size` adjacent values of an isotonic regression, which are all fitted with `mean`.
BLOCK_DTYPE = np.dtype([("mean", "<f8"), ("weight", "<f8"), ("size", "<i8")])
type _Blocks = Annotated[NDArray[np.void], ArrayType(BLOCK_DTYPE)]


class Arrival(Struct, frozen=True, gc=False):
    """`parking_location` is relative to the destination. `extra_s` is the time spent circling and walking."""

    parking_location: complex
    extra_s: float
    # The values of `MEASURE_NAMES`.
    measures: list[float]


def analyze_arrival(trace: GpsTrace, destination: complex, end_time_s: float) -> Arrival | SkipReason:
    """Measure the arrival in `trace` whose outcome was reported at `destination` at `end_time_s`.

    Returns the reason instead if the arrival is no evidence of parking difficulty.
    """
    values = np.empty(len(MEASURE_NAMES))
    drives = np.empty(len(trace), SEGMENT_DTYPE)
    blocks = np.empty(_MAX_MONOTONICITY_FIXES, BLOCK_DTYPE)
    parked_index = _measure_arrival(
        trace, destination.real, destination.imag, end_time_s, drives, blocks, np.empty(len(trace)), values
    )
    if parked_index < 0:
        return _SKIP_REASONS[parked_index]
    measures = values.tolist()
    extra_s = measures[_CIRCLING_S_INDEX] + measures[_WALK_M_INDEX] / WALKING_SPEED_MPS
    return Arrival(trace["point"].item(parked_index) - destination, extra_s, measures)


def add_isotonic_value(blocks: _Blocks, block_count: int, value: float, weight: float) -> tuple[int, float]:
    """Extend the non-increasing least-squares fit in `blocks[:block_count]` by `value`, by pooling adjacent violators.

    Return the new number of blocks, and the increase of the squared error, in which `value` has `weight`.
    """
    size = 1
    squared_error = 0.0
    while block_count and blocks[block_count - 1]["mean"] < value:
        block_count -= 1
        previous = blocks[block_count]
        previous_share = previous["weight"] / (weight + previous["weight"])
        difference = previous["mean"] - value
        squared_error += weight * previous_share * difference * difference
        value += previous_share * difference
        weight += previous["weight"]
        size += previous["size"]
    block = blocks[block_count]
    block["mean"] = value
    block["weight"] = weight
    block["size"] = size
    return block_count + 1, squared_error


@kernel
def _measure_arrival(
    trace: GpsTrace,
    east_m: float,
    north_m: float,
    end_time_s: float,
    drives: DrivingSegments,
    blocks: _Blocks,
    speeds_mps: Float64Array,
    measures: Float64Array,
) -> int:
    """Write the `measures` of the arrival at (`east_m`, `north_m`). The three arrays before them are scratch space.

    Return the index of the fix at the parking location, or a key of `_SKIP_REASONS`.
    """
    if len(trace) < MIN_FIX_COUNT:
        return _TOO_FEW_PINGS
    for index in range(len(trace)):
        trace[index]["distance_m"] = abs(trace[index]["point"] - complex(east_m, north_m))
    last_index = len(trace) - 1
    drive_index = find_significant_drives(trace, DEFAULT_THRESHOLDS, drives) - 1
    if drive_index < 0:
        return _NEVER_DROVE
    start_index = drives[drive_index]["start"]
    end_index = drives[drive_index]["end"]
    ends_driving = end_index >= last_index - 1 and trace[end_index]["distance_m"] > _DESTINATION_RADIUS_M
    if ends_driving and drive_index and _find_destination_fix(trace, drives[drive_index - 1]["end"]) <= start_index:
        # The courier reported the outcome after driving away again.
        end_time_s = trace[start_index]["time_s"]
        drive_index -= 1
        start_index = drives[drive_index]["start"]
        end_index = drives[drive_index]["end"]

    parked_index, parked_time_s = find_parking_event(trace, end_index, DEFAULT_THRESHOLDS)
    walk_m = trace[parked_index]["distance_m"]
    is_at_destination = walk_m < _DESTINATION_RADIUS_M
    # With sparse pings, the vehicle stopped well before the end of its last step.
    step_start_s = trace[end_index - 1]["time_s"]
    step_end_s = trace[end_index]["time_s"]
    stop_time_s = min(step_end_s, step_start_s + measure_step_m(trace, end_index - 1) / _DECELERATING_SPEED_MPS)
    if is_at_destination and end_time_s - stop_time_s < _MAX_DROP_OFF_S:
        return _DROP_OFF
    if step_end_s - step_start_s > _MAX_GAP_S or (end_index == last_index and not is_at_destination):
        return _TOO_FEW_PINGS
    if walk_m > SEARCH_RADIUS_M:
        return _PARKED_ELSEWHERE

    # The search continues through a long red light, or while the driver checks a space on foot.
    for index in range(drive_index - 1, -1, -1):
        if trace[start_index]["time_s"] - trace[drives[index]["end"]]["time_s"] >= _MAX_SEARCH_PAUSE_S:
            break
        start_index = drives[index]["start"]

    # Waiting at the destination does not count. A phone that stays in the vehicle never reaches it.
    arrival_time_s = parked_time_s + walk_m / WALKING_SPEED_MPS
    door_index = _find_destination_fix(trace, parked_index)
    if door_index <= last_index:
        parked_time_s = min(parked_time_s, trace[door_index]["time_s"])
        arrival_time_s = trace[door_index]["time_s"] + trace[door_index]["distance_m"] / WALKING_SPEED_MPS

    direct_mps = _compute_cruising_speed_mps(trace, start_index, end_index, speeds_mps) / _DETOUR_FACTOR
    _write_radius_measures(trace, start_index, parked_index, parked_time_s, arrival_time_s, direct_mps, measures)
    _write_circling_measures(trace, start_index, parked_index, measures)
    measures[_WALK_M_INDEX] = walk_m
    measures[_MONOTONICITY_INDEX] = _compute_monotonicity_error(trace, start_index, parked_index, blocks)
    return parked_index


def _find_destination_fix(trace: GpsTrace, index: int) -> int:
    """Return the first index from `index` on of a fix at the destination, or the length of `trace`."""
    while index < len(trace) and trace[index]["distance_m"] >= _DESTINATION_RADIUS_M:
        index += 1
    return index


def _compute_cruising_speed_mps(trace: GpsTrace, start_index: int, end_index: int, speeds_mps: Float64Array) -> float:
    """Return the upper tercile of the speeds of the steps from `start_index` to `end_index`, or the minimum speed."""
    step_count = end_index - start_index
    # An insertion sort, since `np.sort` takes seconds to compile.
    for count in range(step_count):
        index = start_index + count
        speed_mps = measure_step_m(trace, index) / (trace[index + 1]["time_s"] - trace[index]["time_s"])
        rank = count
        while rank and speeds_mps[rank - 1] > speed_mps:
            speeds_mps[rank] = speeds_mps[rank - 1]
            rank -= 1
        speeds_mps[rank] = speed_mps
    cruising_mps: float = max(speeds_mps[step_count * 2 // 3], _MIN_CRUISING_SPEED_MPS)
    return cruising_mps


def _write_radius_measures(
    trace: GpsTrace,
    start_index: int,
    parked_index: int,
    parked_time_s: float,
    arrival_time_s: float,
    direct_mps: float,
    measures: Float64Array,
) -> None:
    """Write the times from entering each radius until parking and until arrival, and each less a direct drive."""
    index = start_index
    for radius_index in range(len(RADII_M)):
        radius_m = RADII_M[radius_index]
        while index < parked_index and trace[index]["distance_m"] > radius_m:
            index += 1
        entry_time_s = trace[index]["time_s"]
        entry_distance_m = trace[index]["distance_m"]
        if index > start_index and entry_distance_m <= radius_m:
            # Interpolate the crossing of the radius between two fixes.
            previous = trace[index - 1]
            step_s = entry_time_s - previous["time_s"]
            entry_time_s -= step_s * (radius_m - entry_distance_m) / (previous["distance_m"] - entry_distance_m)
            entry_distance_m = radius_m
        direct_s = entry_distance_m / direct_mps
        column = 2 * radius_index
        measures[column] = parked_time_s - entry_time_s
        measures[column + 1] = arrival_time_s - entry_time_s
        measures[_DEVIATION_INDEX + column] = parked_time_s - entry_time_s - direct_s
        measures[_DEVIATION_INDEX + column + 1] = arrival_time_s - entry_time_s - direct_s


def _write_circling_measures(trace: GpsTrace, start_index: int, parked_index: int, measures: Float64Array) -> None:
    """Circling begins at the first fix at which the vehicle passed the destination, or else at its nearest fix."""
    passing_index = start_index
    for index in range(start_index, parked_index):
        distance_m = trace[index]["distance_m"]
        next_distance_m = trace[index + 1]["distance_m"]
        # With sparse pings, the destination can lie between two fixes.
        if distance_m <= next_distance_m and distance_m < _PASSING_RADIUS_M + measure_step_m(trace, index) / 2:
            passing_index = index
            break
        if next_distance_m < trace[passing_index]["distance_m"]:
            passing_index = index + 1
    measures[_CIRCLING_S_INDEX] = trace[parked_index]["time_s"] - trace[passing_index]["time_s"]
    circling_m = 0.0
    for index in range(passing_index, parked_index):
        circling_m += measure_step_m(trace, index)
    measures[_CIRCLING_M_INDEX] = circling_m


def _compute_monotonicity_error(trace: GpsTrace, start_index: int, parked_index: int, blocks: _Blocks) -> float:
    """Return the isotonic regression error of an even sample of the distances that ends at `parked_index`."""
    stride = 1 + (parked_index - start_index) // _MAX_MONOTONICITY_FIXES
    block_count = 0
    squared_error = 0.0
    # The weight of a distance is the inverse of its rank from the end.
    for rank in range(1 + (parked_index - start_index) // stride, 0, -1):
        distance_m = trace[parked_index - (rank - 1) * stride]["distance_m"]
        block_count, added_error = add_isotonic_value(blocks, block_count, distance_m, 1 / rank)
        squared_error += added_error
    return sqrt(squared_error)
