import random
from math import exp, log

import numpy as np
import pytest
import s2cell
from hypothesis import given, settings
from hypothesis import strategies as st

from curbcast.features.context import ProcessingContext
from curbcast.features.parking.arrival import MEASURE_NAMES, Arrival
from curbcast.features.parking.bucket_statistics import MIN_POOLED_ARRIVALS, STATISTIC_NAMES
from curbcast.features.parking.buckets import MAX_BUCKET_OBSERVATIONS
from curbcast.features.parking.cells import (
    ADJACENT_CELL_OFFSETS,
    S2_LEVEL,
    get_cell_corners,
    get_cell_token,
    get_s2_cell,
)
from curbcast.features.parking.observations import pack_arrival, pack_report
from curbcast.features.parking.parking_operator import TASK_NAME, ParkingOperator
from curbcast.features.parking.spatial_aggregates import WEIGHTED_SUM_NAMES
from curbcast.schemas.events import Report
from curbcast.schemas.settings import DAY, HOUR, MINUTE, Settings
from tests.features.parking.synthetic_arrivals import DESTINATION, NOON_MS, to_lat_lng


def make_observation(observation_id, ts=NOON_MS, destination=DESTINATION, parking_location=100j, extra_s=180):
    arrival = Arrival(parking_location, extra_s, measures=[abs(parking_location)] * len(MEASURE_NAMES))
    return pack_arrival(str(observation_id), ts, *destination, arrival)


def make_operator(observations, **setting_values):
    context = ProcessingContext(Settings(**setting_values))
    context.required_features[TASK_NAME] = frozenset(STATISTIC_NAMES)
    operator = context.get_operator(ParkingOperator)
    for observation in observations:
        operator.update_on_broadcast(observation)
    return operator


def get_features(operator, ts=NOON_MS + 30 * MINUTE, destination=DESTINATION):
    features = operator.build_features(*destination, ts)
    values = np.concatenate((features.sums, features.statistics)).tolist()
    return dict(zip(WEIGHTED_SUM_NAMES + STATISTIC_NAMES, values, strict=True))


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.floats(-90, 90), st.floats(-180, 180))
def test_cell_token_matches_s2_library(lat, lng):
    assert get_cell_token(get_s2_cell(lat, lng)) == s2cell.lat_lon_to_token(lat, lng, S2_LEVEL)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.floats(-89, 89), st.floats(-179, 179))
def test_corners_surround_the_cell_center_on_every_face(lat, lng):
    center = s2cell.cell_id_to_lat_lon(s2cell.lat_lon_to_cell_id(lat, lng, S2_LEVEL))
    assert np.mean(get_cell_corners(get_s2_cell(lat, lng)), 0) == pytest.approx(center, abs=1e-4)


def test_neighbors_and_corners_match_s2_library():
    cell = get_s2_cell(*DESTINATION)
    s2_id = s2cell.lat_lon_to_cell_id(*DESTINATION, S2_LEVEL)
    expected_ids = {s2_id, *s2cell.cell_id_to_neighbor_cell_ids(s2_id, corner=True)}
    tokens = {get_cell_token(cell + offset) for offset in ADJACENT_CELL_OFFSETS}
    assert tokens == set(map(s2cell.cell_id_to_token, expected_ids))
    assert np.mean(get_cell_corners(cell), 0) == pytest.approx(s2cell.cell_id_to_lat_lon(s2_id), abs=2e-6)


def test_weight_decays_with_distance_age_and_hour():
    operator = make_operator([make_observation(0)])
    at_destination = get_features(operator, NOON_MS + 25 * MINUTE)
    one_bandwidth_away = get_features(operator, destination=to_lat_lng(130 + 0j))
    next_afternoon = get_features(operator, NOON_MS + DAY + 3 * HOUR)
    saturday_noon = get_features(operator, NOON_MS + 5 * DAY + 30 * MINUTE)
    assert at_destination["door_now_arrivals"] == pytest.approx(exp(-0.5 / 0.6), rel=1e-3)
    assert at_destination["block_hours_hard"] == pytest.approx(100, rel=1e-3)
    assert one_bandwidth_away["block_always_arrivals"] == pytest.approx(exp(-0.5), rel=1e-2)
    assert next_afternoon["block_hours_arrivals"] == pytest.approx(exp(-0.5), abs=0.02)
    assert saturday_noon["block_hours_arrivals"] == pytest.approx(0.3, abs=0.01)
    assert not any(get_features(operator, destination=to_lat_lng(1000 + 0j)).values())


def test_time_slots_use_local_time():
    # New York's clocks went forward on 10 March, so a week later the same local hour is one hour earlier in UTC.
    operator = make_operator([make_observation(0)], timezone="America/New_York")
    assert [get_features(operator, NOON_MS + 7 * DAY - hours * HOUR)["count"] for hours in (0, 1)] == [0, 1]


def test_bucket_statistics_match_direct_computation():
    locations = [10j, 10j, 200j, -200 + 0j]
    at_noon = [make_observation(index, parking_location=location) for index, location in enumerate(locations)]
    in_evening = [
        make_observation(f"evening-{index}", NOON_MS + 9 * HOUR, parking_location=location)
        for index, location in enumerate(locations * 2)
    ]
    features = get_features(make_operator(at_noon + in_evening))
    assert (features["count"], features["pooled"]) == (4, 12)
    assert [features[f"walk_m_{name}"] for name in ("mean", "p10", "p50", "p90")] == [105, 10, 105, 200]
    assert features["collision"] == 0.5**2 + 2 * 0.25**2
    assert features["entropy"] == pytest.approx(1.5 * log(2))
    assert features["busyness_max"] == 0.5


def test_only_sparse_bucket_pools_adjacent_cells():
    adjacent_destination = to_lat_lng(125 + 0j)
    adjacent = [make_observation(f"adjacent-{index}", NOON_MS, adjacent_destination, 300j) for index in range(5)]
    own = [
        make_observation(index, NOON_MS + index % 2 * HOUR, parking_location=20j)
        for index in range(MIN_POOLED_ARRIVALS)
    ]
    assert get_s2_cell(*adjacent_destination) - get_s2_cell(*DESTINATION) in set(ADJACENT_CELL_OFFSETS) - {0}
    assert get_features(make_operator(own + adjacent))["walk_m_p90"] == 20
    assert get_features(make_operator(own[:5] + adjacent))["walk_m_p90"] == 300


def test_bucket_keeps_newest_observations():
    operator = make_operator([make_observation(index, NOON_MS + index, extra_s=index) for index in range(100)])
    features = get_features(operator)
    assert features["all_always_arrivals"] == pytest.approx(MAX_BUCKET_OBSERVATIONS)
    assert features["all_always_extra_s"] == pytest.approx(sum(range(100 - MAX_BUCKET_OBSERVATIONS, 100)))


@pytest.mark.parametrize("seed", range(5))
def test_features_are_invariant_to_order_duplicates_caching_restore_and_seeding(seed):
    rng = random.Random(seed)
    destinations = [to_lat_lng(point) for point in (0j, 20j, 150 + 0j, -200j)]
    observations = []
    for index in range(600):
        ts = NOON_MS + rng.randrange(5) * DAY + rng.randrange(3 * HOUR)
        destination = rng.choice(destinations)
        if index % 4:
            observations.append(make_observation(index, ts, destination, rng.randrange(300) * 1j, rng.randrange(400)))
        else:
            observations.append(pack_report(Report(str(index), ts, *destination, rng.choice(["easy", "limited"]))))
    now_ms = NOON_MS + 4 * DAY + 3 * HOUR
    ordered = make_operator(sorted(observations), keep_places="3d")
    shuffled = make_operator([], keep_places="3d")
    seeded = make_operator([], keep_places="3d")
    for observation in rng.sample(observations * 2, 1200):
        shuffled.update_on_broadcast(observation)
        if rng.random() < 0.05:
            get_features(shuffled, now_ms, rng.choice(destinations))
    for key, payload in [*ordered.export_seeds()] * 2:
        seeded.apply_seed(key, payload)
    expected = [get_features(ordered, now_ms, destination) for destination in destinations]
    ordered.on_restore()
    for operator in (ordered, shuffled, seeded):
        assert [get_features(operator, now_ms, destination) for destination in destinations] == expected


def test_observations_expire():
    operator = make_operator([make_observation(0), make_observation(1, NOON_MS + 10 * DAY + HOUR)])
    for days, expected_count in ((27, 2), (29, 1), (39, 0)):
        operator.observation_store.table.expire_rows(NOON_MS + days * DAY)
        assert get_features(operator, NOON_MS + 40 * DAY)["all_always_arrivals"] == pytest.approx(expected_count)
    assert not operator.observation_store.cells
