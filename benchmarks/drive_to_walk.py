"""Measures the drive-to-walk detector on two public sets of real traces.

    python -m benchmarks.drive_to_walk --start2park DIRECTORY --goal FILE.zip [--tune]

start2park (ReLUT, BSD-3-Clause) is a directory with waypoints.csv; GOAL (Amazon; Eftelioglu et al. 2022, CC BY 4.0) is
a zip of CSV files. Traces are sorted by name: every other one is for tuning, and the rest are the test set.
"""

import argparse
import zipfile
from collections.abc import Sequence
from math import cos
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from curbcast.features.geo import METERS_PER_DEGREE, RADIANS_PER_DEGREE
from curbcast.features.parking.mode_detection import (
    DEFAULT_THRESHOLDS,
    SEGMENT_DTYPE,
    UNKNOWN_SPEED,
    DrivingSegments,
    GpsTrace,
    ModeThresholds,
    build_gps_trace,
    find_driving_segments,
    find_parking_event,
    find_significant_drives,
)
from curbcast.schemas.kernels import Float64Array, kernel

TOLERANCE_S = 30
# Pairs of the minimum gap between fixes in seconds, and whether the fixes include speeds.
SAMPLING_CONFIGS = ((0, True), (0, False), (15, False), (30, False))
PARAMETER_GRID = {
    # Walking speeds reach 1.9 m/s, so no lower threshold is tried.
    "walk_mps": (2.0, 2.2, 2.5, 3.0),
    # Both data sets have accurate GPS. With a smaller tolerance, a few metres of noise are classified as driving.
    "jitter_m": (2.0, 4.0),
    "drift_m": (15.0, 20.0, 30.0),
    "walking_pause_s": (10.0, 20.0, 30.0),
    "walking_pause_m": (1.0, 2.0, 3.0, 5.0, 8.0),
    "long_stop_s": (60.0, 90.0, 120.0, 240.0),
    "walk_start_mps": (0.6, 0.8, 1.0),
    "walk_start_s": (5.0, 10.0, 15.0, 20.0, 30.0),
    "vehicle_exit_s": (10.0, 20.0, 30.0, 45.0, 60.0),
}


class LabeledTrace(NamedTuple):
    trace: GpsTrace
    is_walking: NDArray[np.bool_]


def read_start2park(directory: Path) -> list[LabeledTrace]:
    points = pl.read_csv(directory / "waypoints.csv", schema_overrides={"TripID": pl.String}, try_parse_dates=True)
    trips = []
    for trip in points.sort("TripID", maintain_order=True).partition_by("TripID"):
        trip = trip.unique("time", keep="last").sort("time")
        lat = trip["lat"].to_numpy()
        lng = trip["lon"].to_numpy()
        points_m = ((lng - lng[0]) * cos(lat[0] * RADIANS_PER_DEGREE) + 1j * (lat - lat[0])) * METERS_PER_DEGREE
        trace = build_gps_trace(
            _compute_elapsed_seconds(trip["time"]), points_m.tolist(), (trip["speed_kmh"] / 3.6).to_list()
        )
        trips.append(LabeledTrace(trace, (trip["label"] == "walking").to_numpy()))
    return trips


def read_goal(path: Path) -> list[LabeledTrace]:
    traces = []
    with zipfile.ZipFile(path) as archive:
        for name in sorted(name for name in archive.namelist() if name.endswith(".csv")):
            rows = pl.read_csv(archive.read(name), try_parse_dates=True).unique("timestamp").sort("timestamp")
            points_m = rows["x"].to_numpy() + 1j * rows["y"].to_numpy()
            trace = build_gps_trace(
                _compute_elapsed_seconds(rows["timestamp"]), points_m.tolist(), [UNKNOWN_SPEED] * len(rows)
            )
            traces.append(LabeledTrace(trace, (rows["groundtruth"] != "Driving").to_numpy()))
    return traces


def _compute_elapsed_seconds(times: pl.Series) -> list[float]:
    return ((times - times[0]).dt.total_milliseconds() / 1000).to_list()


def downsample_trace(trace: GpsTrace, min_gap_s: float, has_speeds: bool) -> GpsTrace:
    """Returns fixes of `trace` that are at least `min_gap_s` apart, plus the last one."""
    times = trace["time_s"].tolist()
    kept_indices = [0]
    for index, time in enumerate(times):
        if index and (time - times[kept_indices[-1]] >= min_gap_s or index == len(times) - 1):
            kept_indices.append(index)
    sampled_trace = trace[kept_indices]
    if not has_speeds:
        sampled_trace["speed_mps"] = UNKNOWN_SPEED
    return sampled_trace


def _build_thresholds(values: Float64Array) -> ModeThresholds:
    return ModeThresholds(
        values[0], values[1], values[2], values[3], values[4], values[5], values[6], values[7], values[8]
    )


@kernel
def _detect_parking_time_s(trace: GpsTrace, threshold_values: Float64Array, drives: DrivingSegments) -> float:
    thresholds = _build_thresholds(threshold_values)
    drive_count = find_significant_drives(trace, thresholds, drives)
    return find_parking_event(trace, drives[drive_count - 1]["end"], thresholds)[1] if drive_count else np.inf


@kernel
def _detect_driving(trace: GpsTrace, threshold_values: Float64Array, segments: DrivingSegments) -> int:
    return find_driving_segments(trace, _build_thresholds(threshold_values), segments)


def compute_parking_errors(
    trips: Sequence[LabeledTrace], thresholds: ModeThresholds, min_gap_s: float = 0, has_speeds: bool = True
) -> NDArray[np.floating]:
    """Returns, for each trip that ends on foot, the seconds between the detected parking time and its first step."""
    errors = []
    for trace, is_walking in trips:
        if is_walking[-1]:
            sampled_trace = downsample_trace(trace, min_gap_s, has_speeds)
            parked_at = _detect_parking_time_s(sampled_trace, np.array(thresholds), np.empty(len(trace), SEGMENT_DTYPE))
            errors.append(abs(parked_at - trace["time_s"][is_walking.argmax()]))
    return np.array(errors)


def predict_walking(traces: Sequence[LabeledTrace], thresholds: ModeThresholds) -> NDArray[np.bool_]:
    predictions = []
    for trace, _ in traces:
        is_walking = np.ones(len(trace), bool)
        segments = np.empty(len(trace), SEGMENT_DTYPE)
        for first, last in segments[: _detect_driving(trace, np.array(thresholds), segments)].tolist():
            is_walking[first : last + 1] = False
        predictions.append(is_walking)
    return np.concatenate(predictions)


def compute_point_speeds(traces: Sequence[LabeledTrace]) -> dict[str, NDArray[np.floating]]:
    """Returns three definitions of each point's speed. The speed threshold baseline uses the best one."""
    steps = [np.abs(np.diff(trace["point"])) / np.diff(trace["time_s"]) for trace, _ in traces]
    before = np.concatenate([np.r_[speeds[0], speeds] for speeds in steps])
    after = np.concatenate([np.r_[speeds, speeds[-1]] for speeds in steps])
    return {"step before": before, "step after": after, "both steps": (before + after) / 2}


def concatenate_labels(traces: Sequence[LabeledTrace]) -> NDArray[np.bool_]:
    return np.concatenate([is_walking for _, is_walking in traces])


def tune_parameters(trips: Sequence[LabeledTrace], traces: Sequence[LabeledTrace]) -> ModeThresholds:
    """Runs coordinate descent over `PARAMETER_GRID`. 10% of `trips` weigh as much as 1% of the points in `traces`."""
    labels = concatenate_labels(traces)

    def compute_score(thresholds: ModeThresholds) -> float:
        errors = np.concatenate([compute_parking_errors(trips, thresholds, *config) for config in SAMPLING_CONFIGS])
        # A ramp instead of a hard cutoff, which would overfit so few trips.
        detection_rate = np.clip(1.5 - errors / TOLERANCE_S, 0, 1).mean()
        return float(detection_rate / 10 + (predict_walking(traces, thresholds) == labels).mean())

    best = DEFAULT_THRESHOLDS
    previous_best = None
    while best != previous_best:
        previous_best = best
        for name, values in PARAMETER_GRID.items():
            best = max([best, *(best._replace(**{name: value}) for value in values)], key=compute_score)
    return best


def print_report(
    trips: Sequence[LabeledTrace],
    traces: Sequence[LabeledTrace],
    tuning_traces: Sequence[LabeledTrace],
    thresholds: ModeThresholds,
) -> None:
    """Prints the detector's accuracy next to that of a speed threshold, which is fitted on `tuning_traces`."""
    for min_gap_s, has_speeds in SAMPLING_CONFIGS:
        errors = compute_parking_errors(trips, thresholds, min_gap_s, has_speeds)
        is_detected = errors <= TOLERANCE_S
        sampling = f"{min_gap_s} s gaps" if min_gap_s else "as recorded"
        print(
            f"  start2park, {'with' if has_speeds else 'without'} speeds, {sampling}:"
            f" {is_detected.sum()} of {len(errors)} ({is_detected.mean():.1%}) within {TOLERANCE_S} s,"
            f" median error {np.median(errors):.0f} s"
        )
    labels = concatenate_labels(traces)
    tuning_labels = concatenate_labels(tuning_traces)
    _, definition, cutoff_mps = max(
        (((speeds < cutoff_mps) == tuning_labels).mean(), definition, cutoff_mps)
        for definition, speeds in compute_point_speeds(tuning_traces).items()
        for cutoff_mps in np.arange(0.2, 6, 0.1)
    )
    predictions_by_method = {
        "detector": predict_walking(traces, thresholds),
        f"best threshold ({cutoff_mps:.1f} m/s, {definition})": compute_point_speeds(traces)[definition] < cutoff_mps,
    }
    for method, predictions in predictions_by_method.items():
        accuracy = (predictions == labels).mean()
        balanced_accuracy = (predictions[labels].mean() + (~predictions[~labels]).mean()) / 2
        print(f"  GOAL, {len(labels):,} points, {method}: accuracy {accuracy:.1%}, balanced {balanced_accuracy:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--start2park", type=Path, required=True, metavar="DIRECTORY")
    parser.add_argument("--goal", type=Path, required=True, metavar="FILE")
    parser.add_argument("--tune", action="store_true", help="search the thresholds; report only the tuning set")
    args = parser.parse_args()
    trips = read_start2park(args.start2park)
    traces = read_goal(args.goal)
    tuning_trips = trips[::2]
    tuning_traces = traces[::2]
    thresholds = tune_parameters(tuning_trips, tuning_traces) if args.tune else DEFAULT_THRESHOLDS
    print(thresholds, "Tuning set", sep="\n")
    print_report(tuning_trips, tuning_traces, tuning_traces, thresholds)
    if not args.tune:
        print("Test set")
        print_report(trips[1::2], traces[1::2], tuning_traces, thresholds)


if __name__ == "__main__":
    main()
