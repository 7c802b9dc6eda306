from math import isfinite, sqrt

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from curbcast.features.parking.arrival import BLOCK_DTYPE, MEASURE_NAMES, add_isotonic_value, analyze_arrival
from curbcast.features.parking.mode_detection import (
    DEFAULT_THRESHOLDS,
    SEGMENT_DTYPE,
    build_gps_trace,
    find_driving_segments,
    find_parking_event,
    find_significant_drives,
)
from curbcast.features.parking.observations import pack_arrival
from tests.features.parking.synthetic_arrivals import (
    DESTINATION,
    NOON_MS,
    ArrivalBuilder,
    make_easy_arrival,
    make_hard_arrival,
)


def measure_arrival(builder, **trace_options):
    arrival = analyze_arrival(builder.build_trace(**trace_options), 0j, builder.duration_s)
    if isinstance(arrival, str):
        return arrival
    return dict(zip(MEASURE_NAMES, arrival.measures, strict=True), extra_s=arrival.extra_s)


def list_segments(find_segments, trace):
    segments = np.empty(len(trace), SEGMENT_DTYPE)
    return segments[: find_segments(trace, DEFAULT_THRESHOLDS, segments)].tolist()


def test_isotonic_regression_matches_paper_test_vector():
    blocks = np.empty(7, BLOCK_DTYPE)
    block_count = 0
    squared_error = 0
    for index, value in enumerate([480, 400, 430, 700, 580, 100, 0]):
        block_count, added_error = add_isotonic_value(blocks, block_count, value, weight=1 / (7 - index))
        squared_error += added_error
    fit = np.repeat(blocks["mean"][:block_count], blocks["size"][:block_count])
    assert [int(value) for value in fit] == [539, 539, 539, 539, 539, 100, 0]
    assert int(sqrt(squared_error)) == 114


@pytest.mark.parametrize("speeds", [True, False])
@pytest.mark.parametrize("gap_s", [1, 5, 15, 30])
def test_parking_event_is_found_at_any_ping_interval(gap_s, speeds):
    builder = ArrivalBuilder().drive_to(-600 + 0j).wait_seconds(45).drive_to(-180 + 0j).wait_seconds(20)
    walk_start_s = builder.duration_s
    trace = builder.walk_to(0j).build_trace(gap_s, speeds)
    _, drive_end_index = list_segments(find_significant_drives, trace)[-1]
    parked_index, parked_time_s = find_parking_event(trace, drive_end_index, DEFAULT_THRESHOLDS)
    assert abs(parked_time_s - walk_start_s) <= max(gap_s, 10)
    assert abs(trace["point"][parked_index] + 180) <= 1.35 * gap_s


def test_walk_splits_driving_segment_but_red_light_does_not():
    with_red_light = ArrivalBuilder().drive_to(-900 + 0j).wait_seconds(60).drive_to(0j)
    with_walk = ArrivalBuilder().drive_to(-900 + 0j).walk_to(-900 + 40j, -900 + 0j).drive_to(0j)
    assert len(list_segments(find_driving_segments, with_red_light.build_trace())) == 1
    assert len(list_segments(find_driving_segments, with_walk.build_trace())) == 2


def test_circling_and_walking_are_measured():
    measures = measure_arrival(make_hard_arrival(), gap_s=1)
    assert measures["walk_m"] == pytest.approx(200, abs=5)
    assert measures["circling_m"] == pytest.approx(700, abs=15)
    assert measures["circling_s"] == pytest.approx(70, abs=2)
    assert measures["extra_s"] == pytest.approx(70 + 200 / 1.35, abs=5)
    # 30 s to the destination, 70 s of circling, up to 15 s in the vehicle, and then 148 s on foot.
    assert measures["to_park_s_300"] == pytest.approx(115, abs=3)
    assert measures["to_door_s_300"] == pytest.approx(263, abs=3)
    assert measures["to_door_s_150"] == pytest.approx(248, abs=3)
    assert measures["arrival_deviation_s_300"] == pytest.approx(263 - 300 * 1.3 / 10, abs=3)
    assert measures["driving_deviation_s_300"] == pytest.approx(115 - 300 * 1.3 / 10, abs=3)
    assert measures["monotonicity_m"] > 20


def test_immediate_parking_has_little_extra_time():
    measures = measure_arrival(make_easy_arrival())
    assert measures["extra_s"] < 15
    assert measures["circling_m"] == measures["monotonicity_m"] == 0


def test_extra_time_excludes_red_lights_and_wait_at_destination():
    builder = (
        ArrivalBuilder()
        .drive_to(-200 + 0j)
        .wait_seconds(80)
        .drive_to(-15 + 0j)
        .wait_seconds(15)
        .walk_to(0j)
        .wait_seconds(900)
    )
    assert measure_arrival(builder, noise_m=2)["extra_s"] < 20
    assert measure_arrival(builder)["to_door_s_75"] < 30


@pytest.mark.parametrize("seed", range(10))
def test_parking_location_tolerates_gps_noise_without_speeds(seed):
    measures = measure_arrival(make_hard_arrival(), speeds=False, noise_m=3, seed=seed)
    assert measures["walk_m"] == pytest.approx(200, abs=30)


@pytest.mark.parametrize("is_persistent", [False, True])
def test_gps_jump_during_walk_is_not_classified_as_driving(is_persistent):
    builder = make_hard_arrival()
    trace = builder.build_trace(speeds=False)
    points = trace["point"]
    jump_index = len(points) - 25
    for index in range(jump_index, jump_index + (6 if is_persistent else 1)):
        points[index] += 90
    arrival = analyze_arrival(trace, 0j, builder.duration_s)
    assert abs(arrival.parking_location) == pytest.approx(200, abs=10)


def test_walk_is_estimated_if_phone_stays_in_vehicle():
    measures = measure_arrival(ArrivalBuilder().drive_to(-135 + 0j).wait_seconds(300))
    assert measures["extra_s"] == pytest.approx(100, abs=2)


def test_outcome_reported_after_departure_keeps_arrival():
    builder = (
        ArrivalBuilder()
        .drive_to(-100 + 0j)
        .wait_seconds(10)
        .walk_to(0j)
        .wait_seconds(40)
        .walk_to(-100 + 0j)
        .drive_to(-100 + 300j)
    )
    assert measure_arrival(builder)["walk_m"] == pytest.approx(100, abs=10)


@pytest.mark.parametrize(
    ("builder", "gap_s", "reason"),
    [
        (ArrivalBuilder().drive_to(-5 + 0j).wait_seconds(15), 5, "drop-off"),
        (ArrivalBuilder().drive_to(0j), 5, "drop-off"),
        (ArrivalBuilder(-300 + 0j).walk_to(0j), 5, "never drove"),
        (ArrivalBuilder(0j).wait_seconds(300), 5, "never drove"),
        (make_hard_arrival(), 300, "too few pings"),
        (make_hard_arrival(), 120, "too few pings"),
        (ArrivalBuilder().drive_to(-200 + 0j), 5, "too few pings"),
        (ArrivalBuilder().drive_to(-900 + 0j).walk_to(0j), 5, "parked elsewhere"),
    ],
)
def test_unusable_arrival_returns_skip_reason(builder, gap_s, reason):
    assert measure_arrival(builder, gap_s=gap_s) == reason


offsets_m = st.one_of(st.floats(-80, 80), st.floats(-1e5, 1e5), st.just(0.0))
steps = st.tuples(st.sampled_from([0.001, 4, 5, 30, 1e5]), offsets_m, offsets_m, st.sampled_from([-1, 0, 1, 9, 1e9]))


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(steps, max_size=25), st.floats(0, 100))
def test_any_trace_gives_skip_reason_or_packable_arrival(steps, after_s):
    times = [0.0]
    points = [0j]
    for seconds, east_m, north_m, _ in steps:
        times.append(times[-1] + seconds)
        points.append(points[-1] + complex(east_m, north_m))
    arrival = analyze_arrival(
        build_gps_trace(times, points, [0, *(step[3] for step in steps)]), points[-1], times[-1] + after_s
    )
    if not isinstance(arrival, str):
        assert arrival.extra_s >= 0 and all(map(isfinite, arrival.measures))
        assert len(pack_arrival("o", NOON_MS, *DESTINATION, arrival)) < 100
