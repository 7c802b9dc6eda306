from collections import Counter

import numpy as np
import pytest

from curbcast.features.operator import Label
from curbcast.features.parking.bucket_statistics import FEATURE_GROUPS
from curbcast.features.parking.observations import pack_report
from curbcast.models.parking import dataset
from curbcast.models.parking.options import FAMILY_NAMES, VARIANTS, Options
from curbcast.models.parking.rewards import LEVELS, compute_bnr, debias_labels, parse_rewards
from curbcast.models.parking.trainer import get_variant_feature_names
from curbcast.models.runtime.onnx_model import ModelError
from curbcast.models.task import DeployedModels
from curbcast.offline.release import find_better_baselines
from curbcast.schemas.errors import CurbcastError
from curbcast.schemas.events import Ping, Report
from curbcast.schemas.settings import MINUTE, Settings
from tests.features.parking.synthetic_arrivals import DESTINATION, NOON_MS
from tests.harness.engine_harness import EngineHarness
from tests.models.parking.scenario import (
    TEST_START_MS,
    generate_history,
    get_trained_model,
    is_limited,
    train_parking_model,
)

REWARDS = parse_rewards(Options().rewards)


def predict_test_day(model, events=None):
    """Return the last day's level indexes, probabilities and true labels."""
    harness = EngineHarness(["parking"], models={"parking": DeployedModels(model)})
    harness.process_events(events or generate_history(), checkpoint=False)
    predictions = [prediction for prediction in harness.predictions["parking"] if prediction.ts >= TEST_START_MS]
    assert {prediction.model for prediction in predictions} == {model.model_id}
    levels = np.array([LEVELS.index(prediction.level) for prediction in predictions])
    p_limited = np.array([prediction.p_limited for prediction in predictions])
    labels = np.array([is_limited(int(prediction.order_id[0]), prediction.ts) for prediction in predictions], float)
    return levels, p_limited, labels


def compute_true_bnr(model, events=None):
    levels, _, labels = predict_test_day(model, events)
    return compute_bnr(levels, labels, REWARDS)


def test_bnr_is_mean_of_class_means():
    bnr = compute_bnr(levels=np.array([0, 0, 1, 2, 2]), limited=np.array([0, 0, 0, 0, 1]), rewards=REWARDS)
    assert bnr == pytest.approx((-1 / 4 + 1) / 2)


def test_debiasing_cancels_label_noise():
    labels = np.repeat([0, 1], [700, 300])
    noisy_labels = np.where(np.arange(1000) % 20 < 3, 1 - labels, labels)
    perfect_levels = labels * LEVELS.index("limited")
    assert compute_bnr(perfect_levels, noisy_labels, REWARDS) < 0.5
    assert compute_bnr(perfect_levels, debias_labels(noisy_labels, 0.15), REWARDS) == pytest.approx(1)


@pytest.mark.parametrize("text", ["1,2,3", "a,b,c,d,e,f", "1,-3,0,0,-3,nan", "-3,1,0,0,1,-3"])
def test_invalid_reward_matrix_is_rejected(text):
    with pytest.raises(CurbcastError, match="--rewards"):
        parse_rewards(text)


def test_inter_rater_agreement_is_match_probability_within_bucket():
    report_counts = Counter({(1, 0, True): 2, (1, 0, False): 1, (1, 1, True): 2, (2, 0, False): 1})
    assert dataset.compute_inter_rater_agreement(report_counts) == pytest.approx((1 / 3 + 1) / 2)
    assert dataset.compute_inter_rater_agreement(Counter({(1, 0, True): 1})) is None


def test_features_lag_their_label_and_rows_are_sampled_evenly(monkeypatch):
    reports = [Report(str(index), NOON_MS + index * 4 * MINUTE, *DESTINATION, "limited") for index in range(200)]
    labels = [Label("", report.ts, pack_report(report)) for report in reports]
    rows = dataset.build_parking_dataset(labels[:5], Settings(), include_statistics=False).reports
    assert rows.sums.any(1).tolist() == [False, False, False, True, True]
    monkeypatch.setattr(dataset, "MAX_ROWS", 40)
    sample = dataset.build_parking_dataset(labels, Settings(), include_statistics=False).reports
    assert 10 < len(sample) <= 40
    assert sample.ts[0] < reports[50].ts
    assert sample.ts[-1] > reports[150].ts


@pytest.mark.parametrize("variant", ["nearby", "regression", "network", "regression-published", "network-published"])
def test_variant_learns_from_noisy_reports(variant):
    model = get_trained_model(variant)
    assert compute_true_bnr(model) > 0.5
    assert model.metadata.validation["measure"] == ("log loss" if variant == "nearby" else "BNR")
    assert find_better_baselines(model.metadata.validation) == []


def test_single_family_scores_only_if_informative():
    assert compute_true_bnr(get_trained_model("only-busyness")) < 0.1
    assert compute_true_bnr(get_trained_model("only-distance")) > 0.3


def test_every_family_has_both_ablation_variants():
    assert tuple(FEATURE_GROUPS) == FAMILY_NAMES
    assert len(VARIANTS) == 5 + 2 * len(FEATURE_GROUPS)
    all_names = set(get_variant_feature_names("regression-published"))
    for family, names in FEATURE_GROUPS.items():
        assert get_variant_feature_names(f"only-{family}") == list(names)
        assert all_names - set(get_variant_feature_names(f"no-{family}")) == set(names)


def test_training_is_deterministic_and_reports_metrics():
    _, result = train_parking_model(generate_history(), "network", seed=3)
    _, repeated_result = train_parking_model(generate_history(), "network", seed=3)
    assert result.files == repeated_result.files
    assert result.extra_metrics["labels"] == "reports"
    assert result.extra_metrics["inter-rater agreement"] == pytest.approx(0.85**2 + 0.15**2, abs=0.07)
    assert result.scores["model"] > result.scores["always medium"] == 0


@pytest.mark.parametrize(("variant", "sign"), [("nearby", 1), ("regression", -1)])
def test_validation_rows_compare_versions_by_the_training_objective(variant, sign):
    _, result = train_parking_model(generate_history(), variant)
    rows = result.validation_rows
    assert rows.losses.mean() == pytest.approx(sign * result.scores["model"], abs=1e-6)
    assert rows.compute_losses(get_trained_model("network")).mean() == pytest.approx(rows.losses.mean(), abs=0.15)
    with pytest.raises(ModelError, match="bucket statistics"):
        rows.compute_losses(get_trained_model("network-published"))


def test_extra_time_gives_labels_without_reports():
    model, result = train_parking_model(generate_history(reports=False))
    assert result.extra_metrics["labels"] == "extra-time"
    assert result.scores["model"] < result.scores["fallback"]
    assert compute_true_bnr(model, generate_history(reports=False)) > 0.5


@pytest.mark.parametrize("variant", ["nearby", "regression"])
def test_window_mean_variant_trains_without_pings(variant):
    events = [event for event in generate_history() if not isinstance(event, Ping)]
    model, _ = train_parking_model(events, variant)
    assert compute_true_bnr(model, events) > 0.5
    with pytest.raises(CurbcastError, match="needs arrivals"):
        train_parking_model(events, "network-published")


@pytest.mark.parametrize("variant", ["nearby", "regression"])
def test_reward_matrix_determines_levels(variant):
    def compute_medium_share(rewards):
        model, _ = train_parking_model(generate_history(), variant, options=Options(rewards=rewards))
        levels, _, _ = predict_test_day(model)
        return (levels == LEVELS.index("medium")).mean()

    assert compute_medium_share("1,-3,2,2,-3,1") > 0.9
    assert compute_medium_share("1,0,0,0,0,1") == 0


def test_noise_correction_reduces_probability_error():
    uncorrected_model, _ = train_parking_model(generate_history(), options=Options(wrong_reports=0))
    _, uncorrected_p_limited, labels = predict_test_day(uncorrected_model)
    _, p_limited, _ = predict_test_day(get_trained_model())
    assert np.abs(p_limited - labels).mean() < np.abs(uncorrected_p_limited - labels).mean() - 0.05


def test_insufficient_history_error_names_required_count():
    with pytest.raises(CurbcastError, match=r"needs 200 reports or arrivals.*There are \d+ reports"):
        train_parking_model(generate_history()[:1000])
    with pytest.raises(CurbcastError, match="needs 200 reports,"):
        train_parking_model(generate_history(reports=False), options=Options(labels="reports"))
