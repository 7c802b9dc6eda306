import numpy as np
import pytest

from curbcast.models.evaluation.survival import SurvivalCurve
from curbcast.models.training.dataset import build_dataset
from curbcast.offline.training import TrainingReplay
from curbcast.schemas.events import RideEvent
from curbcast.schemas.settings import HOUR, MINUTE, Settings
from tests.harness.engine_harness import build_batch
from tests.models.trip.helpers import START_MS, TASK_NAME, make_ride_request

TRIP_COUNT = 2000


def build_cut_dataset(median_minutes, history_hours, lost_fraction=0.0, cancelled_fraction=0.0):
    """Return the dataset of a history that is cut, and the durations in seconds that a complete one would give."""
    rng = np.random.default_rng(0)
    cut_ms = START_MS + history_hours * HOUR
    starts_ms = np.sort(rng.integers(START_MS, cut_ms, TRIP_COUNT))
    durations_ms = (median_minutes * MINUTE * rng.lognormal(0, 0.7, TRIP_COUNT)).astype(int)
    draws = rng.random(TRIP_COUNT)
    is_lost = draws < lost_fraction
    is_cancelled = (1 - draws < cancelled_fraction) & (durations_ms > median_minutes * MINUTE)
    events = []
    for index, (start_ms, duration_ms) in enumerate(zip(starts_ms.tolist(), durations_ms.tolist(), strict=True)):
        events.append(make_ride_request(str(index), start_ms))
        if start_ms + duration_ms < cut_ms and not is_lost[index]:
            outcome = "cancelled" if is_cancelled[index] else "completed"
            events.append(RideEvent(str(index), start_ms + duration_ms, outcome))
    dataset = build_dataset(TrainingReplay(TASK_NAME, [build_batch(events)], Settings()).create_job())
    return dataset, durations_ms[~is_lost & ~is_cancelled] / 1000


def test_kaplan_meier_curve_matches_a_worked_example():
    curve = SurvivalCurve.fit(np.array([4, 1, 2, 2, 3]), np.array([True, True, False, True, False]))
    assert curve.get_probability_above(np.array([0, 1, 2, 3.5, 4])).tolist() == pytest.approx([1, 0.8, 0.6, 0.6, 0])
    assert curve.get_probability_above(2, is_inclusive=True) == pytest.approx(0.8)


@pytest.mark.parametrize("cancelled_fraction", [0, 0.3])
def test_labels_of_a_short_history_are_unbiased(cancelled_fraction):
    dataset, durations_s = build_cut_dataset(127, history_hours=8, cancelled_fraction=cancelled_fraction)
    expected_s = np.median(durations_s)
    for rows in (dataset, dataset.split_by_time(0.2)[0]):
        assert np.median(rows.label_s[~rows.is_imputed]) < 0.9 * expected_s
        assert np.median(rows.label_s) == pytest.approx(expected_s, rel=0.05)
        imputed = rows.select_rows(rows.is_imputed)
        assert (imputed.ts + 1000 * imputed.label_s.astype(float) > imputed.label_ts - 1).all()
    train_set, validation_set = dataset.split_by_time(0.2)
    assert train_set.label_ts.max() < validation_set.ts.min()


def test_trips_whose_outcome_is_lost_do_not_become_long_labels():
    dataset, durations_s = build_cut_dataset(20, history_hours=8, lost_fraction=0.3)
    assert len(dataset) == pytest.approx(len(durations_s), rel=0.02)
    assert dataset.label_s.mean() == pytest.approx(durations_s.mean(), rel=0.03)
