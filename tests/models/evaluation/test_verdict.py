import numpy as np
import pytest

from curbcast.models.evaluation.verdict import build_verdict, group_by_time_of_day
from curbcast.offline.verdict_text import format_verdict, get_conclusion


def compute_mean(values, indexes):
    return float(values[indexes].mean())


def test_verdict_names_the_best_baseline_and_the_weakest_group():
    hours = np.arange(240) % 24
    model = np.where(hours < 3, 12.0, 8.0)
    values = {"model": model, "fallback": model, "poor": np.full(240, 20.0), "good": np.full(240, 10.0)}
    verdict = build_verdict("MAE", values, compute_mean, group_by_time_of_day(hours), unit="s")
    overall, _, weakest = format_verdict(verdict)
    assert get_conclusion(verdict) == "better"
    assert overall == "15.0% better than the best baseline (good), with MAE 8.500 s against 10.00."
    assert weakest.startswith("Weakest from 00:00 to 03:00 (n = 30): 20.0% worse")


def test_lower_reward_is_worse():
    values = {"model": np.full(40, 0.2), "fallback": np.full(40, 0.3), "always medium": np.zeros(40)}
    verdict = build_verdict("BNR", values, compute_mean, {}, higher_is_better=True)
    assert get_conclusion(verdict) == "worse"
    assert format_verdict(verdict)[0].startswith("0.100 worse than the best baseline (fallback)")


def test_confidence_interval_allows_for_errors_that_are_correlated_in_time():
    rng = np.random.default_rng(0)
    inconclusive_count = 0
    for _ in range(200):
        values = {name: 10 + rng.normal(size=100).repeat(10) for name in ("model", "baseline")}
        inconclusive_count += get_conclusion(build_verdict("MAE", values, compute_mean, {})) == "inconclusive"
    assert inconclusive_count / 200 == pytest.approx(0.95, abs=0.04)
