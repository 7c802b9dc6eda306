import numpy as np
import pytest

from curbcast.features.calendar import LocalCalendar
from curbcast.features.demand.lags import LAGS
from curbcast.models.demand.feature_definitions import HOLIDAY_DAY_OFFSETS, list_feature_names
from curbcast.models.demand.lag_features import LEVEL_FEATURE, compute_lag_features
from curbcast.schemas.settings import HOUR
from tests.features.demand.harness import parse_local_time


def test_feature_names_are_unique_across_tables():
    names = list_feature_names()
    assert len(set(names)) == len(names)


def test_constant_demand_gives_zero_log_ratios_for_any_lag_availability():
    rng = np.random.default_rng(0)
    for available_fraction in (0, 0.2, 0.8, 1):
        lag_available = rng.random(len(LAGS)) < available_fraction
        features = compute_lag_features(np.float32(50) * lag_available[:, None], lag_available, np.float32([50]))
        log_ratios = [values.item() for name, values in features.items() if name != LEVEL_FEATURE]
        assert np.array(log_ratios) == pytest.approx(0, abs=1e-4)


def test_outlier_week_affects_the_trimmed_mean_less_than_the_mean():
    lags = np.float32([[310 if lag.days == 14 else 50] for lag in LAGS])
    features = compute_lag_features(lags, np.ones(len(LAGS), bool), np.float32([50]))
    mean = 115
    trimmed_mean = 80
    expected = 4 * np.log((mean + 3) / (trimmed_mean + 3))
    assert features["weeks 0 over usual 0"].item() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("timezone", "local_time", "expected_offsets"),
    [
        ("America/Chicago", "2024-07-04 23:00", [0]),
        ("US/Central", "2024-07-11 00:00", [-7]),
        ("Europe/Berlin", "2024-10-02 12:00", [1]),
        ("Asia/Calcutta", "2024-08-15 12:00", [0]),
        ("UTC", "2024-12-25 12:00", []),
    ],
)
def test_holidays_are_those_of_the_time_zones_country(timezone, local_time, expected_offsets):
    calendar = LocalCalendar(timezone, HOUR)
    ts = parse_local_time(local_time, timezone)
    assert [offset for offset in HOLIDAY_DAY_OFFSETS if calendar.is_holiday(ts, offset)] == expected_offsets
