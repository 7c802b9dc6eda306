"""Separates driving from walking in a GPS trace, and finds the parking event between the two. Kernels call this."""

from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from curbcast.schemas.kernels import ArrayType

UNKNOWN_SPEED = -1.0


class ModeThresholds(NamedTuple):
    """The detector's parameters. `benchmarks/drive_to_walk.py --tune` searches them on its tuning split."""

    # A step between two fixes is fast if it is longer than `walk_mps` allows, plus `jitter_m`.
    walk_mps: float = 2.0
    jitter_m: float = 2.0
    # Consecutive fast steps are a drive only if they end `drift_m` further away than a walk would.
    drift_m: float = 15.0
    # The driver left the vehicle between two drives if the pause took `walking_pause_s` and included a detour of
    # `walking_pause_m`, or if it took `long_stop_s`.
    walking_pause_s: float = 30.0
    walking_pause_m: float = 1.0
    long_stop_s: float = 120.0
    # A walk starts where `walk_start_mps` is sustained for `walk_start_s`. If no walk is found, the driver is assumed
    # to have left the vehicle after `vehicle_exit_s`.
    walk_start_mps: float = 1.0
    walk_start_s: float = 30.0
    vehicle_exit_s: float = 60.0


DEFAULT_THRESHOLDS = ModeThresholds()
# The speeds reported at the ends of a longer step do not describe the step itself.
_SHORT_STEP_S = 12.0
# This many consecutive fast steps are not a GPS spike, even if they circle the block and end near their start.
_MIN_LOOP_STEP_COUNT = 4
# GPS noise can resemble a short drive, but not one with this displacement.
_MIN_DRIVE_DISPLACEMENT_M = 60.0

# `point` is meters east + meters north * 1j, and `speed_mps` is as reported. The analysis of an arrival writes the
# distance to its destination to `distance_m`.
FIX_DTYPE = np.dtype([("time_s", "<f8"), ("point", "<c16"), ("speed_mps", "<f8"), ("distance_m", "<f8")])
# The indexes of the first and the last fix in a vehicle.
SEGMENT_DTYPE = np.dtype([("start", "<i8"), ("end", "<i8")])

# Fixes in time order.
type GpsTrace = Annotated[NDArray[np.void], ArrayType(FIX_DTYPE)]
type DrivingSegments = Annotated[NDArray[np.void], ArrayType(SEGMENT_DTYPE)]


def build_gps_trace(times_s: ArrayLike, points: ArrayLike, speeds_mps: ArrayLike) -> GpsTrace:
    """Return the trace with the columns `times_s`, `points` and `speeds_mps`."""
    trace = np.zeros(np.size(times_s), FIX_DTYPE)
    trace["time_s"] = times_s
    trace["point"] = points
    trace["speed_mps"] = speeds_mps
    return trace


def find_driving_segments(trace: GpsTrace, thresholds: ModeThresholds, segments: DrivingSegments) -> int:
    """Write the parts of `trace` that were driven, by `thresholds`, to `segments`, and return their number.

    A stop at a red light ends no segment. `segments` needs at most as many rows as `trace`.
    """
    segment_count = 0
    # The first fix of the current run of fast steps.
    start_index = 0
    for index in range(len(trace)):
        if index + 1 < len(trace) and _is_fast_step(trace, index, thresholds):
            continue
        if index > start_index and not _is_gps_drift(trace, start_index, index, thresholds):
            if not segment_count or _has_left_vehicle(
                trace, segments[segment_count - 1]["end"], start_index, thresholds
            ):
                segments[segment_count]["start"] = start_index
                segment_count += 1
            segments[segment_count - 1]["end"] = index
        start_index = index + 1
    return segment_count


def find_significant_drives(trace: GpsTrace, thresholds: ModeThresholds, drives: DrivingSegments) -> int:
    """Like `find_driving_segments`, without what GPS noise can explain. The last drive ends at the parking location."""
    drive_count = 0
    for index in range(find_driving_segments(trace, thresholds, drives)):
        if _has_min_displacement(trace, drives[index]["start"], drives[index]["end"]):
            drives[drive_count] = drives[index]
            drive_count += 1
    return drive_count


def find_parking_event(trace: GpsTrace, drive_end_index: int, thresholds: ModeThresholds) -> tuple[int, float]:
    """Return the index of the fix where the vehicle stood after `drive_end_index`, and the time when walking began."""
    last_index = len(trace) - 1
    parked_index = drive_end_index
    # The last fix of a drive is often taken while the vehicle is still moving.
    is_decelerating = parked_index + 1 < last_index and (
        measure_step_m(trace, parked_index) > 2 * measure_step_m(trace, parked_index + 1)
    )
    if is_decelerating or (parked_index < last_index and trace[parked_index]["speed_mps"] > thresholds.walk_mps):
        parked_index += 1
    window_end_index = parked_index
    for index in range(parked_index, last_index):
        time_s = trace[index]["time_s"]
        while window_end_index < last_index and trace[window_end_index]["time_s"] < time_s + thresholds.walk_start_s:
            window_end_index += 1
        if measure_step_m(trace, index) < thresholds.walk_start_mps * (trace[index + 1]["time_s"] - time_s):
            continue
        window_s = max(trace[window_end_index]["time_s"] - time_s, thresholds.walk_start_s)
        if abs(trace[window_end_index]["point"] - trace[index]["point"]) >= thresholds.walk_start_mps * window_s:
            return parked_index, time_s
    return parked_index, min(trace[parked_index]["time_s"] + thresholds.vehicle_exit_s, trace[last_index]["time_s"])


def measure_step_m(trace: GpsTrace, index: int) -> float:
    """Return the distance from the fix at `index` of `trace` to the next."""
    step_m: float = abs(trace[index + 1]["point"] - trace[index]["point"])
    return step_m


def _is_fast_step(trace: GpsTrace, index: int, thresholds: ModeThresholds) -> bool:
    walk_mps = thresholds.walk_mps
    duration_s: float = trace[index + 1]["time_s"] - trace[index]["time_s"]
    start_mps = trace[index]["speed_mps"]
    end_mps = trace[index + 1]["speed_mps"]
    # If the speeds reported at both ends of a short step agree, they override its length.
    if duration_s < _SHORT_STEP_S:
        if start_mps > walk_mps and end_mps > walk_mps:
            return True
        if 0 <= start_mps < walk_mps and 0 <= end_mps < walk_mps:
            return False
    return measure_step_m(trace, index) > walk_mps * duration_s + thresholds.jitter_m


def _is_gps_drift(trace: GpsTrace, start_index: int, end_index: int, thresholds: ModeThresholds) -> bool:
    duration_s = trace[end_index]["time_s"] - trace[start_index]["time_s"]
    step_count = end_index - start_index
    # No vehicle starts and stops again within one short step.
    if step_count == 1 and duration_s < _SHORT_STEP_S and start_index > 0:
        return True
    displacement_m = abs(trace[end_index]["point"] - trace[start_index]["point"])
    if displacement_m >= thresholds.walk_mps * duration_s + thresholds.drift_m:
        return False
    return step_count < _MIN_LOOP_STEP_COUNT or not _has_min_displacement(trace, start_index, end_index)


def _has_min_displacement(trace: GpsTrace, start_index: int, end_index: int) -> bool:
    index = start_index
    while index < end_index and abs(trace[index]["point"] - trace[end_index]["point"]) < _MIN_DRIVE_DISPLACEMENT_M:
        index += 1
    return index < end_index


def _has_left_vehicle(trace: GpsTrace, stop_index: int, restart_index: int, thresholds: ModeThresholds) -> bool:
    pause_s = trace[restart_index]["time_s"] - trace[stop_index]["time_s"]
    if pause_s >= thresholds.long_stop_s:
        return True
    if pause_s < thresholds.walking_pause_s:
        return False
    # A vehicle in a queue only moves forward, whereas a driver on foot returns to the vehicle.
    stop_point = trace[stop_index]["point"]
    restart_point = trace[restart_index]["point"]
    for index in range(stop_index, restart_index):
        path_m = abs(trace[index]["point"] - stop_point) + abs(restart_point - trace[index]["point"])
        if path_m - abs(restart_point - stop_point) >= 2 * thresholds.walking_pause_m:
            return True
    return False
